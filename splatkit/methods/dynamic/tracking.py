"""A first guess at how seeds move, since gradients find only motion smaller than a Gaussian."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

_NEIGHBOURS, _ROUNDS = 24, 6
# A difference of 1 in a colour counts as this many of the seeds' sizes.
_COLOR_REACH = 25.0


def velocities(sightings: Tensor) -> Tensor:
    """[N, 3] per unit of time: the mean of each seed's steps to the instants before and after."""
    points, colors, sizes, times = np.split(sightings.double().numpy(), [3, 6, 7], 1)
    instants = [np.flatnonzero(times == time) for time in np.unique(times)]
    sums, counts = np.zeros_like(points), np.zeros_like(times)
    for pair in itertools.pairwise(instants):
        if min(map(len, pair)) < _NEIGHBOURS:
            continue
        looks = [colors[rows] * _COLOR_REACH * np.median(sizes[pair[0]]) for rows in pair]
        for side in (1, -1):
            (own, other), (own_looks, other_looks) = pair[::side], looks[::side]
            steps = _steps(points[own], own_looks, points[other], other_looks)
            sums[own] += steps / (times[other[0]] - times[own[0]])
            counts[own] += 1
    return torch.from_numpy(sums / counts.clip(1)).float()


def _steps(
    points: np.ndarray, looks: np.ndarray, targets: np.ndarray, target_looks: np.ndarray
) -> np.ndarray:
    """Iterated closest points, in which each point moves as its neighbourhood does."""
    from scipy.spatial import KDTree

    own = np.hstack([points, looks])
    neighbours = KDTree(own).query(own, _NEIGHBOURS)[1]
    tree, steps = KDTree(np.hstack([targets, target_looks])), np.zeros_like(points)
    for _ in range(_ROUNDS):
        nearest = tree.query(np.hstack([points + steps, looks]))[1]
        steps = (targets[nearest] - points)[neighbours].mean(1)
    return steps
