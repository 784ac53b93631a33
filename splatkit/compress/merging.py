"""Fewer Gaussians that cover what all of them did: neighbours merge, the cheapest pairs first.

A pair becomes the Gaussian with its mean and covariance (Kerbl et al., "A Hierarchical 3D Gaussian
Representation"). Neighbours are rows that lie near each other along a Z-order curve, so a round
compares slices of arrays and builds no tree. Each round turns the curve, to meet other neighbours.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import matrix_to_quaternion, morton_order, quaternion_to_matrix
from splatkit.core.harmonics import SH_C0

# The lines of a table [14 + 3K, N] of moments. A mass is opacity times area.
_MASS, _IMPORTANCE, _MEAN, _COVARIANCE, _COLOUR = 0, 1, slice(2, 5), slice(5, 11), slice(11, 14)
# The axes of a covariance's six entries.
_FIRST, _SECOND = [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]
_NEIGHBOURS = 4
_SHARE_PER_ROUND = 0.4
_COLOUR_COST = 60
# At this many times the spread of their centres, even tiles overlap alike at every level.
_MOST_STRETCH = 3
# In median sizes. Areas take fourth powers of lengths, which float32 must hold.
_SHORTEST, _LONGEST = 1e-5, 1e8
_BLOCK_ROWS = 1 << 13  # Fits the cache.


def merge_down(model: Gaussians, groups: Tensor, count: int) -> tuple[Gaussians, Tensor]:
    """At most `count` Gaussians, and their groups. Those that are not merged are unchanged.

    Args:
        model: finite plain splats on the CPU.
        groups: [N] small whole numbers. Rows merge only within a group, so each keeps one at
            least, whatever `count` is.
    """
    if count >= len(model):
        return model, groups
    unit = model.log_scales.amax(1).median().exp().item()
    group, source = groups.numpy(), np.arange(len(model))
    table = _moments(model, group, unit)
    count, random = max(count, len(np.unique(group))), np.random.default_rng(0)
    left = source
    while len(left) > count:
        turn = Rotation.random(rng=random).as_matrix().astype(np.float32)
        left = left[morton_order(torch.from_numpy(table[_MEAN, left].T @ turn)).numpy()]
        left = left[group[left].argsort(kind="stable")]
        table, group, source = table.take(left, 1), group[left], source[left]
        first, second = _cheapest_pairs(_costs(table, group), len(left) - count)
        table[:, first], source[first] = _joined(table.take(first, 1), table.take(second, 1)), -1
        left = np.delete(np.arange(len(left)), second)
    result, is_new = model[torch.from_numpy(source[left])], source[left] < 0
    for name, column in _gaussians(table.take(left[is_new], 1), unit).columns().items():
        getattr(result, name)[torch.from_numpy(is_new)] = column
    return result, torch.from_numpy(group[left])


def _moments(model: Gaussians, group: np.ndarray, unit: float) -> np.ndarray:
    scales = (model.scales / unit).clamp(_SHORTEST, _LONGEST)
    axes = quaternion_to_matrix(model.quaternions) * scales[:, None]
    lines = axes.permute(1, 2, 0).contiguous().numpy()
    covariance = np.stack(
        [(lines[i] * lines[j]).sum(0) for i, j in zip(_FIRST, _SECOND, strict=True)]
    )
    area, opacity = _area(covariance), model.opacities.numpy() + 1e-6
    # Where all Gaussians are large the cameras were far, so there size counts for less.
    usual = np.exp(np.bincount(group, np.log(area)) / np.bincount(group).clip(1)).astype(area.dtype)
    shares = opacity**2 * np.sqrt(area) * usual[group] ** -0.3
    means = ((model.means / unit).clamp(-_LONGEST, _LONGEST)).T.numpy()
    colours = torch.cat([model.sh0, model.sh_rest.flatten(1)], 1).T.numpy()
    return np.vstack([opacity * area, shares, means, covariance, colours])


def _area(covariance: np.ndarray) -> np.ndarray:
    """The root of the summed squared products of two scales. Needles count as slightly wide."""
    xx, yy, zz, xy, xz, yz = covariance
    squared = xx * yy + (xx + yy) * zz - xy * xy - xz * xz - yz * yz
    return np.sqrt(np.maximum(squared, 0) + 1e-5 * (xx + yy + zz) ** 2)


def _joint_covariance(
    a: np.ndarray, b: np.ndarray, share: np.ndarray, stretch: float = 1
) -> np.ndarray:
    gap = b[_MEAN] - a[_MEAN]
    spread = (gap * (stretch * share * (1 - share)))[_FIRST] * gap[_SECOND]
    return a[_COVARIANCE] + share * (b[_COVARIANCE] - a[_COVARIANCE]) + spread


def _joined(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    share = b[_MASS] / (a[_MASS] + b[_MASS])
    both = a + share * (b - a)
    both[:2] = a[:2] + b[:2]
    # No opacity exceeds 1, so moments alone would tear a surface open after a few levels. A pair
    # that lies side by side stretches until its mass fits; the squared area is linear in that.
    tight, wide = _joint_covariance(a, b, share), _joint_covariance(a, b, share, _MOST_STRETCH)
    least, most = _area(tight), _area(wide)
    room = ((most / least) ** 2 - 1).clip(1e-6)
    needed = np.minimum(both[_MASS] / least, 1e6) ** 2 - 1
    both[_COVARIANCE] = tight + (needed / room).clip(0, 1) * (wide - tight)
    return both


def _costs(table: np.ndarray, group: np.ndarray) -> np.ndarray:
    """[neighbours, N]: what the pictures lose if row n merges with row n + 1, n + 2, and so on."""
    costs = np.full((_NEIGHBOURS, len(group)), np.inf, np.float32)
    areas = _area(table[_COVARIANCE])
    for start in range(0, len(group), _BLOCK_ROWS):
        for step in range(1, min(_NEIGHBOURS + 1, len(group) - start)):
            own = slice(start, min(start + _BLOCK_ROWS, len(group) - step))
            other = slice(own.start + step, own.stop + step)
            a, b = table[:, own], table[:, other]
            share = b[_MASS] / (a[_MASS] + b[_MASS])
            area = _area(_joint_covariance(a, b, share))
            tint = _COLOUR_COST * SH_C0**2 * np.square(a[_COLOUR] - b[_COLOUR]).mean(0)
            cost = a[_IMPORTANCE] * (abs(np.log(area / areas[own])) + tint * share**2)
            cost += b[_IMPORTANCE] * (abs(np.log(area / areas[other])) + tint * (1 - share) ** 2)
            costs[step - 1, own] = np.where(group[own] == group[other], np.fmin(cost, 1e30), np.inf)
    return costs


def _cheapest_pairs(costs: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The two rows of at least one and at most `most` pairs, of which no two share a row."""
    best = costs.min(0)
    limit = np.quantile(best[np.isfinite(best)], _SHARE_PER_ROUND)
    steps, first = np.nonzero(costs <= limit)
    # Ties are broken at random, or a regular grid would give one pair for each round.
    noise = np.random.default_rng(0).random(len(first), np.float32)
    order = ((costs[steps, first] + 1e-20) * (1 + 1e-3 * noise)).argsort()
    first, second = first[order], (first + steps + 1)[order]
    is_taken, is_chosen = np.zeros(len(best), bool), np.zeros(len(first), bool)
    for _ in range(2):  # A pair is chosen if neither of its rows has a cheaper one that is open.
        pairs = np.flatnonzero(~(is_taken[first] | is_taken[second]))
        a, b, cheapest = first[pairs], second[pairs], np.full(len(best), len(first))
        np.minimum.at(cheapest, a, pairs)
        np.minimum.at(cheapest, b, pairs)
        wins = (cheapest[a] == pairs) & (cheapest[b] == pairs)
        is_chosen[pairs[wins]] = is_taken[a[wins]] = is_taken[b[wins]] = True
    return first[is_chosen][:most], second[is_chosen][:most]


def _gaussians(moments: np.ndarray, unit: float) -> Gaussians:
    table = torch.from_numpy(moments)
    matrices = table[_COVARIANCE].T[:, [0, 3, 4, 3, 1, 5, 4, 5, 2]].view(-1, 3, 3)
    variances, axes = torch.linalg.eigh(matrices)
    axes[..., 0] = torch.linalg.cross(axes[..., 1], axes[..., 2])  # A rotation does not mirror.
    scales = variances.maximum(1e-7 * variances[:, 2:]).sqrt() * unit
    opacities = table[_MASS] / torch.from_numpy(_area(moments[_COVARIANCE]))
    colours = table[_COLOUR.start :].T.unflatten(1, (-1, 3))
    shapes = scales.log(), matrix_to_quaternion(axes), opacities.logit(1e-3)
    return Gaussians(table[_MEAN].T * unit, *shapes, colours[:, 0], colours[:, 1:])
