"""Clips: models whose Gaussians move, turn and fade as time runs from 0 to 1.

With d the time since a row's centre, its position gains b1 d + b2 d^2 + b3 d^3, its quaternion
gains spin * d, and its opacity is scaled by exp(-(d / duration)^2).
docs/formats/methods.md has the layout.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from splatkit.core.columns import GaussianColumns, Model
from splatkit.core.errors import InputError
from splatkit.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


PREFIX = "clip."
TIME, LOG_DURATION, MOTION, SPIN = TEMPORAL_COLUMNS = (
    "clip.time",
    "clip.log_duration",
    "clip.motion",
    "clip.spin",
)
# Bit k of a row's four bytes says whether it shows in the k-th of the clip's equal intervals.
MASK, INTERVALS, MOST_INTERVALS = "clip.mask", "clip.intervals", 32
SECONDS = "clip.seconds"
FEATURES, HIDDEN, OUTPUT = "clip.features", "clip.decoder.hidden", "clip.decoder.output"
_SHAPES = {TIME: (), LOG_DURATION: (), MOTION: (3, 3), SPIN: (4,), MASK: (4,), FEATURES: (6,)}
_SHARED_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    MASK: {INTERVALS: (1,)},
    FEATURES: {HIDDEN: (13, 6), OUTPUT: (6, 3)},
}
_LEAST_LOGIT = -30.0
_FAINTEST = 1 / 255


def is_clip(model: GaussianColumns) -> bool:
    return TIME in model.extras


def check(model: GaussianColumns) -> None:
    """Kernels trust these shapes, and the tensors may have come from any file."""
    extras, shared = model.extras, model.shared
    for name, shape in _SHAPES.items():
        if name not in extras and name not in TEMPORAL_COLUMNS:
            continue
        wanted = [(extras.get(name), (len(model), *shape))]
        wanted += [(shared.get(n), own) for n, own in _SHARED_SHAPES.get(name, {}).items()]
        if any(tensor is None or tensor.shape != own for tensor, own in wanted):
            remedy = "Export it again from its run folder"
            raise InputError("The clip", f"has no usable {name}", remedy)


def interval_at(time: float, intervals: int) -> int:
    return max(0, min(math.floor(time * intervals), intervals - 1, MOST_INTERVALS - 1))


def active_in(masks: Tensor, interval: int) -> Tensor:
    """[N] bool, from the column MASK."""
    return (masks[:, interval // 8].byte() & 1 << interval % 8) != 0


def posed(model: Model, time: float) -> Model:
    """Every row at `time`, as an ordinary model, differentiably. The kernels' plain twin."""
    check(model)
    centres, log_durations, motions, spins = (model.extras[name] for name in TEMPORAL_COLUMNS)
    since = (time - centres)[:, None]
    first, second, third = motions.unbind(1)
    lived = (since[:, 0] / log_durations.exp()).square()
    log_opacities = torch.nn.functional.logsigmoid(model.opacity_logits) - lived
    logits = log_opacities - torch.expm1(log_opacities).neg().clamp_min(1e-12).log()
    if MASK in model.extras:
        interval = interval_at(time, int(model.shared[INTERVALS]))
        logits = logits.where(active_in(model.extras[MASK], interval), _LEAST_LOGIT)
    extras, shared = (
        {name: tensor for name, tensor in group.items() if not name.startswith(PREFIX)}
        for group in (model.extras, model.shared)
    )
    return dataclasses.replace(
        model,
        means=model.means + since * (first + since * (second + since * third)),
        quaternions=model.quaternions + since * spins,
        opacity_logits=logits.clamp_min(_LEAST_LOGIT),
        extras=extras,
        shared=shared,
        method="splats",
    )


def instant(model: Model, time: float) -> Model:
    """`posed`, with only the rows that show."""
    rows = posed(model, time)
    return rows[rows.opacities >= _FAINTEST]


def checked_time(subject: str, time: float) -> float:
    try:
        if 0 <= (number := float(time)) <= 1:
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(subject, f"is {time!r}", "Pass a time from 0, the clip's start, to 1, its end")
