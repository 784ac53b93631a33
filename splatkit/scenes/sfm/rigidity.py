"""Which photos of a solve are fixed against each other.

Matches between two photos give a direction but no distance. Where only such links join two parts
of a capture, the global mapper still places both, each at any scale, and with small errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


_HOLDING_POINTS = 6


def rigid_photos(sightings: csr_array) -> np.ndarray:
    """The largest group in which each photo sees points that two earlier ones have fixed.

    `sightings` [photos, points] is 1 where a photo sees a point. Returns a mask of the photos.
    """
    counts, by_point = sightings.sum(1), sightings.T.tocsr()
    best, untried = np.zeros(len(counts), bool), counts > 0
    while untried.sum() > best.sum():
        first = int(np.where(untried, counts, 0).argmax())
        shared = sightings @ sightings[[first]].toarray()[0]
        shared[first] = 0
        group = _grown(sightings, by_point, np.array([first, shared.argmax()]))
        best, untried = max(best, group, key=np.count_nonzero), untried & ~group
    return best


def _grown(sightings: csr_array, by_point: csr_array, joining: np.ndarray) -> np.ndarray:
    photos, points = sightings.shape
    group, held_by, views = np.zeros(photos, bool), np.zeros(photos), np.zeros(points)
    while len(joining):
        group[joining], was_loose = True, views < 2
        views += sightings[joining].sum(0)
        held_by += by_point[np.flatnonzero(was_loose & (views >= 2))].sum(0)
        joining = np.flatnonzero((held_by >= _HOLDING_POINTS) & ~group)
    return group
