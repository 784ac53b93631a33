"""Which solver serves --optimizer lm, and what neither can train."""

from __future__ import annotations

from splatkit.core.errors import InputError, log
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.training.additions import Additions
from splatkit.training.config import Config, LmSettings
from splatkit.training.lm.block_step import BlockStep
from splatkit.training.lm.joint import JointSolver
from splatkit.training.loop import Stepper
from splatkit.training.step import Step


def lm_stepper(
    config: Config, method: SplatMethod, placement: Placement, additions: Additions
) -> Stepper:
    _check(method, additions)
    # The blocks are solved inside the fused step, which has no room for these hooks.
    if config.lm != LmSettings() or method.overrides("penalty", "image_loss"):
        return JointSolver(config, Step(method, placement, config.batch, additions))
    if config.batch > 1:
        log.info("Levenberg-Marquardt steps after every view, whatever --batch is.")
    return BlockStep(method, placement, additions)


def _check(method: SplatMethod, additions: Additions) -> None:
    """Refuse all that its Jacobian of plain RGB splats leaves out."""
    additions.refuse(("losses", "penalties"), "--optimizer lm", "whose model is of L1 + SSIM alone")
    if method.overrides("render", "loss", "supplement"):
        cause = f"cannot train the method {method.name}, which has a render or loss of its own"
        raise InputError("--optimizer lm", cause, "Use --optimizer adam")
    if method.settings.smoothness:
        flag = "--splats.smoothness"
        raise InputError("--optimizer lm", f"cannot go with {flag}", f"Pass {flag} 0")
