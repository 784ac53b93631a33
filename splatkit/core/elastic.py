"""Elastic models: rows in a ranking, and levels of adjustments for when only the first are kept.

A level has a row for each of the first Gaussians of the ranking. It fades in as the count falls
from the length of the level before it to its own, and then stays.
docs/formats/methods.md has the layout.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from splatkit.core.columns import GaussianColumns, Model, StoredModel
from splatkit.core.errors import InputError, log
from splatkit.core.geometry import morton_order
from splatkit.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


PREFIX = "elastic."
RANK, TOTAL, STEPS = (PREFIX + name for name in ("rank", "total", "steps"))
POSITION, SCALES, TURN, OPACITY, COLOR = slice(0, 3), slice(3, 6), slice(6, 9), 9, slice(10, 13)
WIDTH = COLOR.stop
# Files that round alpha say little of a logit beyond this, so adjustments start from within it.
_LARGEST_LOGIT = 3.0
_FINEST_STEP, _FINEST_POSITION_STEP = 1 / 32, 2.0**-13
_NEIGHBOURS = 256


def is_elastic(model: GaussianColumns) -> bool:
    return RANK in model.extras and TOTAL in model.shared


def level_names(level: int) -> tuple[str, str]:
    """The names of a level's int16 positions and of its other values, which are int8."""
    return f"{PREFIX}{level}.positions", f"{PREFIX}{level}.values"


def level_weights(count: int, total: int, lengths: Sequence[int]) -> list[float]:
    """How much of each level applies where `count` of `total` rows are kept."""
    return [_ramp(count, upper, lower) for upper, lower in itertools.pairwise([total, *lengths])]


def adjust(rows: GaussianColumns, change: Tensor, strength: float) -> None:
    """Apply `change` [n, WIDTH] to the first n rows, in place. `strength` is the first weight."""
    count = len(change)
    rows.means[:count] += change[:, POSITION]
    rows.log_scales[:count] += change[:, SCALES]
    rows.sh0[:count] += change[:, COLOR]
    logits = rows.opacity_logits[:count].clamp_(-20, 20)
    logits.lerp_(logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT), strength).add_(change[:, OPACITY])
    # The product with the quaternion (1, a, b, c).
    (w, x, y, z), (a, b, c) = (
        rows.quaternions[:count].T.contiguous(),
        change[:, TURN].T.contiguous(),
    )
    turned = [
        -x * a - y * b - z * c,
        w * a + y * c - z * b,
        w * b + z * a - x * c,
        w * c + x * b - y * a,
    ]
    rows.quaternions[:count] += torch.stack(turned).T


def change_gradient(quaternions: Tensor, gradients: dict[str, Tensor]) -> Tensor:
    """That of `adjust`'s change, from those of the columns. `quaternions` are from before it."""
    (w, x, y, z), (dw, dx, dy, dz) = (
        q.T.contiguous() for q in (quaternions, gradients["quaternions"])
    )
    turn = [
        w * dx - x * dw + z * dy - y * dz,
        w * dy - y * dw + x * dz - z * dx,
        w * dz - z * dw + y * dx - x * dy,
    ]
    parts = [gradients["means"], gradients["log_scales"], torch.stack(turn).T]
    return torch.cat([*parts, gradients["opacity_logits"][:, None], gradients["sh0"]], 1)


def stored_levels(levels: Sequence[Tensor], total: int, extent: float) -> dict[str, Tensor]:
    """The shared tensors of a model, from its levels' changes."""
    levels = [level.nan_to_num(0, 0, 0) for level in levels]
    largest = torch.stack([level.abs().amax(0) for level in levels])
    steps = (largest / 127).clamp_min(_FINEST_STEP)
    steps[:, POSITION] = (largest[:, POSITION] / 32767).clamp_min(_FINEST_POSITION_STEP * extent)
    shared = {TOTAL: torch.tensor([total], device=steps.device), STEPS: steps}
    for number, level in enumerate(levels):
        counts, (positions, values) = (level / steps[number]).round(), level_names(number)
        shared[positions] = counts[:, POSITION].to(torch.int16)
        shared[values] = counts[:, POSITION.stop :].to(torch.int8)
    return shared


def ordinary(model: Model) -> Model:
    """The whole model, without what makes it elastic."""
    if TOTAL not in model.shared:
        return model
    extras, shared = (
        {name: tensor for name, tensor in group.items() if not name.startswith(PREFIX)}
        for group in (model.extras, model.shared)
    )
    return dataclasses.replace(model, extras=extras, shared=shared, method="splats")


def subset(model: Model, count: int) -> Model:
    """An ordinary model of the first `count` rows of the ranking, in that order."""
    lengths = _level_lengths(model)
    ranks, order = (each[:count] for each in model.extras[RANK].sort(stable=True))
    rows = ordinary(model).map_columns(lambda column: column.detach().index_select(0, order))
    if not count:
        return rows
    # Where rows were cropped away, those that are left are adjusted as they would have been.
    weights = level_weights(int(ranks[-1]) + 1, int(model.shared[TOTAL]), lengths)
    if not any(weights):
        return rows
    change = rows.means.new_zeros(int(torch.searchsorted(ranks, lengths[0])), WIDTH)
    for number, weight in enumerate(filter(None, weights)):
        own = ranks[: int(torch.searchsorted(ranks, lengths[number]))]
        parts = [model.shared[name].index_select(0, own) for name in level_names(number)]
        change[: len(own)].addcmul_(torch.cat(parts, 1), model.shared[STEPS][number], value=weight)
    adjust(rows, change, weights[0])
    return rows


def with_levels_mapped(model: Model, linear: Tensor) -> Model:
    """For rows that have been through `linear` [3, 3]. Only a level's shifts have world axes."""
    shared, steps = dict(model.shared), model.shared[STEPS].clone()
    for number in range(len(_level_lengths(model))):
        name, step = level_names(number)[0], steps[number, POSITION]
        shifts = (shared[name] * step) @ linear.T.to(step)
        finest = step.min() * float(linear.det().abs()) ** (1 / 3)
        step[:] = torch.cat([shifts.abs() / 32767, finest.expand(1, 3)]).amax(0)
        shared[name] = (shifts / step).round().to(torch.int16)
    return dataclasses.replace(model, shared=shared | {STEPS: steps})


def without_ranks(model: Model) -> Model:
    """A model as files hold it: if elastic, in the order of its ranks, which then go unsaid."""
    if not is_elastic(model):
        return model
    lengths = _level_lengths(model)
    ranks, order = model.extras[RANK].sort(stable=True)
    model = model[order]
    del model.extras[RANK]
    model.shared = model.shared | {TOTAL: torch.tensor([len(model)], device=model.device)}
    for number, length in enumerate(lengths):
        for name in level_names(number):
            model.shared[name] = model.shared[name].index_select(0, ranks[ranks < length])
    return model


def with_ranks(model: StoredModel) -> StoredModel:
    """The inverse of `without_ranks`."""
    if TOTAL not in model.shared or RANK in model.extras:
        return model
    ranks = np.arange(len(model), dtype=np.int32)
    return dataclasses.replace(model, extras=model.extras | {RANK: ranks})


def level_tensors(model: GaussianColumns) -> list[str]:
    """The names of the shared tensors that have a row for each of the first Gaussians."""
    count = len(model.shared.get(STEPS, ()))
    return [name for number in range(count) for name in level_names(number)]


def largest_rows(model: Model, count: int) -> Model:
    """What stands in for `subset` where there is no ranking, and no camera to measure one from."""
    if count >= len(model):
        return model
    log.warning(
        f"The model had no elastic training, so it is pruned to the {count:,} Gaussians that "
        "cover most. --method elastic --init MODEL makes one that adapts."
    )
    return model[log_importance(model).argsort(descending=True, stable=True)[:count]]


def log_importance(model: GaussianColumns) -> Tensor:
    """Of opacity times size against the neighbours', so that finely captured parts stay too."""
    order = morton_order(model.means)
    sizes = (model.log_scales.sum(1) - model.log_scales.amin(1)).detach()[order] / 2
    groups = torch.nn.functional.pad(sizes, (0, -len(sizes) % _NEIGHBOURS), value=math.nan)
    groups = groups.view(-1, _NEIGHBOURS)
    relative = (groups - groups.nanmedian(1, keepdim=True).values).flatten()[order.argsort()]
    return (relative + model.opacities.log()).nan_to_num(-math.inf)


def _level_lengths(model: GaussianColumns) -> list[int]:
    """Checks all that `subset` relies on, since these tensors may have come from any file."""
    ranks, shared = model.extras[RANK], model.shared
    try:
        steps, total = shared[STEPS], int(shared[TOTAL])
        levels = [[shared[name] for name in level_names(number)] for number in range(len(steps))]
        lengths = [len(positions) for positions, _ in levels]
        is_sound = (
            ranks.dtype == torch.int32
            and ranks.ndim == 1
            and not (ranks < 0).any()
            and [total, *lengths] == sorted([total, *lengths], reverse=True)
            and steps.shape[1:] == (WIDTH,)
            and all(
                (positions.shape, values.shape) == ((len(values), 3), (len(values), WIDTH - 3))
                for positions, values in levels
            )
        )
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError):
        is_sound = False
    if not is_sound:
        cause = "has a ranking and levels that do not fit one another"
        raise InputError("The elastic model", cause, "Export it again from its run folder")
    return lengths


def _ramp(count: int, upper: int, lower: int) -> float:
    if count >= upper or not lower:
        return 0.0
    return 1.0 if count <= lower else math.log(upper / count) / math.log(upper / lower)
