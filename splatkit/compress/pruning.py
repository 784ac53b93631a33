"""Pruning: keeping the Gaussians that matter most, and finding floaters, which touch nothing."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from splatkit.compress.contribution import measure_sensitivity
from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians

_KEPT_PER_ROUND, _MOST_ROUNDS = 0.55, 5
_NEIGHBOURS = 12
_SPACING_NEIGHBOUR = 3
_SPACINGS_APART = 4.0
_DEVIATIONS_APART = 2.0
_LARGEST_CLUMP, _LARGEST_SHARE = 100, 0.01


def most_important(importance: Tensor, count: int) -> Tensor:
    """The indices of `count` rows, rising. Ties go to the earlier row."""
    return importance.argsort(descending=True, stable=True)[:count].sort().values


def rounds_between(count: int, wanted: int) -> int:
    """Rows that cover for one another all seem spare, so only so many may go at a time."""
    return min(max(math.ceil(math.log(wanted / count, _KEPT_PER_ROUND)), 1), _MOST_ROUNDS)


def next_count(count: int, wanted: int, rounds_left: int) -> int:
    return round(count * (min(wanted, count) / count) ** (1 / rounds_left))


def ranking(
    model: Gaussians, cameras: Sequence[Camera], count: int, *, made_up: bool = False
) -> Tensor:
    """All rows' indices, the most important first, found in rounds that narrow down to `count`."""
    # Importance hardly depends on the harmonics, and they take a third of the time.
    model, kept = model.with_sh_degree(0), len(model)

    def at_camera_time(rows: Gaussians, index: int) -> Gaussians:
        time = cameras[index].time
        return clip.posed(rows, index / max(1, len(cameras) - 1) if time is None else time)

    posing = at_camera_time if clip.is_clip(model) else None
    order = torch.arange(len(model), device=model.device)
    for rounds_left in range(rounds_between(len(model), count), 0, -1):
        rows = order[:kept].sort().values
        measured = measure_sensitivity(left := model[rows], cameras, posing)
        importance = (measured.evened(left) if made_up else measured).importance
        order[:kept] = rows[importance.argsort(descending=True, stable=True)]
        kept = next_count(kept, count, rounds_left)
    return order


def prune(
    model: Gaussians, cameras: Sequence[Camera], count: int, *, made_up: bool = False
) -> Gaussians:
    """Exactly `count` rows, or all if there are no more, unchanged and in their order."""
    if count >= len(model):
        return model
    return model[ranking(model, cameras, count, made_up=made_up)[:count].sort().values]


def say_pruned(count: int, available: int) -> None:
    log.info(
        f"The model had no elastic training, so it is pruned to the {count:,} most important of "
        f"{available:,} Gaussians."
    )


def find_floaters(model: Gaussians) -> Tensor:
    """A mask [N]. Distances count against the local spacing, so a sparse background stays.

    Two neighbours are joined if they overlap, or lie as close as is usual around both of them.
    """
    floaters = torch.zeros(len(model), dtype=torch.bool)
    rows = model.means.isfinite().all(1).nonzero()[:, 0].cpu()
    if len(rows) > _NEIGHBOURS:
        means = model.means.detach().cpu()[rows].double().numpy()
        sizes = model.scales.detach().cpu()[rows].amax(1).nan_to_num(0, 0).numpy()
        gaps, others = scipy.spatial.KDTree(means).query(
            means, _NEIGHBOURS + 1, workers=torch.get_num_threads()
        )
        gaps, others = np.asarray(gaps), np.asarray(others)
        spacing = gaps[:, _SPACING_NEIGHBOUR]
        usual = gaps <= _SPACINGS_APART * np.minimum(spacing[:, None], spacing[others])
        joined = usual | (gaps <= _DEVIATIONS_APART * (sizes[:, None] + sizes[others]))
        ends = joined.nonzero()[0], others[joined]
        links = scipy.sparse.coo_array(
            (np.ones(len(ends[0]), bool), ends), shape=(len(rows), len(rows))
        )
        _, clumps = scipy.sparse.csgraph.connected_components(links, directed=False)
        counts = np.bincount(clumps)[clumps]
        # Against the clump that a typical row is in, since a model may be many small things.
        largest = min(_LARGEST_CLUMP, _LARGEST_SHARE * np.median(counts))
        floaters[rows] = torch.from_numpy(counts <= largest)
    return floaters.to(model.device)
