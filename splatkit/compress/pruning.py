"""Keeping the Gaussians that matter most."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.compress.contribution import measure_sensitivity
from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians

_KEPT_PER_ROUND, _MOST_ROUNDS = 0.55, 5


def most_important(importance: Tensor, count: int) -> Tensor:
    """The indices of `count` rows, rising. Ties go to the earlier row."""
    return importance.argsort(descending=True, stable=True)[:count].sort().values


def rounds_between(count: int, wanted: int) -> int:
    """Rows that cover for one another all seem spare, so only so many may go at a time."""
    return min(max(math.ceil(math.log(wanted / count, _KEPT_PER_ROUND)), 1), _MOST_ROUNDS)


def next_count(count: int, wanted: int, rounds_left: int) -> int:
    return round(count * (min(wanted, count) / count) ** (1 / rounds_left))


def ranking(model: Gaussians, cameras: Sequence[Camera], count: int) -> Tensor:
    """All rows' indices, the most important first, found in rounds that narrow down to `count`."""
    kept = len(model)

    def at_camera_time(rows: Gaussians, index: int) -> Gaussians:
        time = cameras[index].time
        return clip.posed(rows, index / max(1, len(cameras) - 1) if time is None else time)

    posing = at_camera_time if clip.is_clip(model) else None
    order = torch.arange(len(model), device=model.device)
    for rounds_left in range(rounds_between(len(model), count), 0, -1):
        rows = order[:kept].sort().values
        importance = measure_sensitivity(model[rows], cameras, posing).importance
        order[:kept] = rows[importance.argsort(descending=True, stable=True)]
        kept = next_count(kept, count, rounds_left)
    return order


def prune(model: Gaussians, cameras: Sequence[Camera], count: int) -> Gaussians:
    """Exactly `count` rows, or all if there are no more, unchanged and in their order."""
    if count >= len(model):
        return model
    return model[ranking(model, cameras, count)[:count].sort().values]


def say_pruned(count: int, available: int) -> None:
    log.info(
        f"The model had no elastic training, so it is pruned to the {count:,} most important of "
        f"{available:,} Gaussians."
    )
