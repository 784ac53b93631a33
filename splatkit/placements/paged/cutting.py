"""Cutting points into compact groups, by a k-d tree whose leaves are all about full.

A run along a space-filling curve can jump across the scene, which a leaf of the tree cannot.
"""

import numpy as np

_MOST_JUDGED = 512
_FEWEST_FOR_OUTSIZED = 8


def cut(points: np.ndarray, most: int) -> list[np.ndarray]:
    """The sorted indices of each of as few groups as possible. Neighbours in the list are near."""
    if not len(points):
        return []
    axes = np.ascontiguousarray(np.nan_to_num(points, posinf=0, neginf=0).T)
    groups, pending = [], [np.arange(len(points))]
    while pending:
        members = pending.pop()
        leaves = -(-len(members) // most)
        if leaves == 1:
            groups.append(np.sort(members))
            continue
        axis = widest_axis(axes[:, members[:: max(1, len(members) // _MOST_JUDGED)]])
        middle = len(members) * (leaves // 2) // leaves
        members = members[np.argpartition(axes[axis].take(members), middle)]
        pending += [members[middle:], members[:middle]]
    return groups


def cut_gaussians(means: np.ndarray, reaches: np.ndarray, most: int) -> list[np.ndarray]:
    """Gaussians that reach far past their group get their own, so as not to widen its bounds."""
    groups = cut(means, most)
    if len(groups) < _FEWEST_FOR_OUTSIZED:
        return groups
    fitting, outsized = [], []
    for members in groups:
        judged = members[:: max(1, len(members) // _MOST_JUDGED)]
        with np.errstate(invalid="ignore", over="ignore"):
            limit = np.ptp(means[judged], axis=0).max() + 2 * np.median(reaches[judged])
        is_outsized = reaches[members] > limit
        fitting.append(members[~is_outsized])
        outsized.append(members[is_outsized])
    rest = np.sort(np.concatenate(outsized))
    return [*filter(len, fitting), *(rest[members] for members in cut(means[rest], most))]


def widest_axis(axes: np.ndarray) -> int:
    """Of coordinates [3, N]. Quantiles are used, so that a few strays do not decide."""
    ordered = np.sort(axes, axis=1).astype(np.float64)
    margin = axes.shape[1] // 10
    return int((ordered[:, -1 - margin] - ordered[:, margin]).argmax())
