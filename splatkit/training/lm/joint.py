"""Adam until the model has grown and recovered, and from then on Levenberg-Marquardt on all
Gaussians at once (Höllein et al., "3DGS-LM", 2024).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from splatkit.core import memory
from splatkit.core.errors import InputError, log
from splatkit.core.table import Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Rates
from splatkit.training.config import Config
from splatkit.training.lm.iteration import Iteration, Verdict
from splatkit.training.lm.solver import Space
from splatkit.training.lm.system import Problem, System
from splatkit.training.loop import Outcome, Stepper, Stride
from splatkit.training.step import Step

_MOST_DAMPING = 1e4
_CACHE_SHARE_OF_PEAK, _CACHE_SHARE_OF_FREE = 1 / 6, 1 / 4
# What one view costs in steps of Adam, apart from the solver's steps, which cost about one each.
_STEPS_TO_PREPARE = 2.5
_TIME_SHARE = 0.4


@dataclasses.dataclass
class _Stage:
    """What a checkpoint holds. The last iteration began at `progress`, on `views` views."""

    damping: float
    iterations: int = 0
    progress: float = 0.0
    views: int = 0


class JointSolver(Stepper):
    method: SplatMethod

    def __init__(self, config: Config, adams_step: Step) -> None:
        self.method, self.placement, self._adam = (
            adams_step.method,
            adams_step.placement,
            adams_step,
        )
        self._config, self._settings, self._team = config, config.lm, self.placement.team
        photos = len(self.method.setup.scene.views)
        self._views = min(config.lm.views, photos) * config.lm.subsets
        self._steps_per_view = _STEPS_TO_PREPARE + config.lm.solver_steps
        growth = config.splats.growth
        self._start = max(config.lm.start, growth.end * (growth.strategy != "none"))
        check_start(self._start, self.method)
        self._stage = _Stage(config.lm.damping)
        self._workspace: tuple[Space, System] | None = None
        self._steps, self._loss, self._is_finite = 0, 0.0, True

    def stride(self, clock: Clock) -> Stride:
        if self._is_adams(clock):
            return self._adam.stride(clock)
        views = self._views_in_time(clock) if self._config.time_limit else self._views
        if not self._config.steps:
            return Stride(views, views)
        # By the steps that are left, so that a resumed run may have another length.
        left = self._config.steps - clock.step + 1
        wanted = _TIME_SHARE * left / (self._views * self._steps_per_view)
        if self._settings.iterations:
            wanted = self._settings.iterations * left / (self._config.steps * (1 - self._start))
            wanted = max(wanted, self._settings.iterations - self._stage.iterations)
        return Stride(math.ceil(left / max(1, round(wanted))), views)

    def __call__(self, batch: Sequence[Sample], clock: Clock) -> None:
        if self._is_adams(clock):
            self._adam(batch, clock)
        elif not self._adam.is_void():
            with self.placement.resident([], Rates({}, {})):
                self._iterate(self.placement.table, batch, clock)

    def _iterate(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        space, system = self._workspace = self._workspace or self._begin(table, clock)
        stage, settings = self._stage, self._settings
        count = min(settings.subsets, len(batch))
        # Each view has the clock of a step of its own, so that it gets its own random background.
        problems = [
            Problem(
                self.method,
                table,
                self.method.passers.masked(table, sample),
                Clock(clock.step + number, 1.0),
                1 / len(batch[number % count :: count]),
            )
            for number, sample in enumerate(batch)
        ]
        iteration = Iteration(
            space, system, table, stage.damping, settings.solver_steps, settings.momentum
        )
        with torch.no_grad():
            verdict = iteration.run([problems[first::count] for first in range(count)])
        # The walk of MCMC is for Adam alone, but a method's own rule, such as a clamp, must hold.
        if self.method.overrides("after_update"):
            self.method.after_update(table, Clock(clock.step, 1.0), Status(table.device))
        damping = min(max(stage.damping * _factor(verdict), settings.damping), _MOST_DAMPING)
        self._stage = _Stage(damping, stage.iterations + 1, clock.progress, len(batch))
        self._steps += clock.batch
        self._is_finite &= verdict.is_finite
        self._loss += verdict.loss * clock.batch / self._team.size

    def settle(self) -> Outcome:
        adams = self._adam.settle()
        outcome = Outcome(adams.steps + self._steps, adams.loss + self._loss, self._is_finite)
        self._steps, self._loss, self._is_finite = 0, 0.0, True
        return outcome

    def release(self) -> None:
        self._adam.release()
        self._workspace = None

    def up_to_date(self, table: Table, steps: int) -> Table:
        return self._adam.up_to_date(table, steps)

    def state(self) -> dict[str, Any]:
        return self._adam.state() | {"lm": dataclasses.asdict(self._stage)}

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.restore(state)
        if state.get("lm", {}).get("iterations"):
            self._stage = _Stage(**state["lm"])

    def _is_adams(self, clock: Clock) -> bool:
        """A few short steps near the optimum could not mend what a round has just done."""
        return clock.progress < self._start or clock.is_recovering

    def _begin(self, table: Table, clock: Clock) -> tuple[Space, System]:
        """The solver's vectors take the place of Adam's moments."""
        self._adam.stages.release(buffers=True)
        self._adam.adam.retire(table, clock.step - clock.batch)
        device, cache = table.device, self._settings.cache_bytes()
        if cache is None:
            limit = self._config.bytes_of("gpu_memory" if device.type == "cuda" else "host_memory")
            by_peak = _CACHE_SHARE_OF_PEAK * memory.peak_bytes(device)
            cache = int(min(by_peak, _CACHE_SHARE_OF_FREE * memory.free_bytes(device, limit)))
        space = Space(table, self._team)
        return space, System(space, self.placement.divide, device, cache)

    def _views_in_time(self, clock: Clock) -> int:
        stage = self._stage
        if stage.views:
            share_per_view = (clock.progress - stage.progress) / stage.views
        else:
            share_per_view = (
                self._steps_per_view * clock.progress / clock.step if clock.step > 1 else 0.0
            )
        fitting = (1 - clock.progress) / max(share_per_view, 1e-9)
        return max(1, min(self._views, math.ceil(fitting)))


def _factor(verdict: Verdict) -> float:
    """Of the damping: Nielsen's rule for a whole step, and more for one shortened or undone."""
    if verdict.length == 1:
        return max(1 / 3, 1 - (2 * min(verdict.agreement, 1) - 1) ** 3)
    return 1 / verdict.length if verdict.length else 8


def check_start(start: float, method: SplatMethod) -> None:
    """`start` is the share of the run that Adam takes. Says what only that share has."""
    if start >= 1:
        cause = "begins when growth ends, and growth takes the whole run"
        raise InputError("--optimizer lm", cause, "Pass a --splats.growth.end below 1")
    if method.settings.depth_weight and any(view.source.depth for view in method.setup.scene.views):
        log.info("Levenberg-Marquardt runs without the depth loss, which only Adam's steps have.")
    if not start and method.corrections.names:
        method.corrections.names.clear()
        log.info(
            "Photos are not corrected, since only Adam learns that. --lm.start gives it a share."
        )
