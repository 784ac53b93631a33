"""The ground cut into one cell for each block: the places that are nearest to its centre."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from splatkit.blocks.ground import Ground
from splatkit.core.camera import Camera
from splatkit.offload.directory import Frustum

# A photo trains each block in which this share of it lies.
_LEAST_SHARE = 0.12
_GRID = 12
_NEIGHBOURS = 12
_STARTS = 8
# Of the distance between neighbouring centres: how far a block's content counts beyond its cell.
_MARGIN = 0.1
# Outer cells have no end. This many times the survey's size stands for that.
_FAR = 100


class Cells:
    def __init__(self, ground: Ground, centres: np.ndarray) -> None:
        self.ground, self.centres = ground, centres
        self._tree = KDTree(centres)
        ranks = list(range(1, min(_NEIGHBOURS + 1, len(centres)) + 1))
        gaps, nearest = map(np.asarray, self._tree.query(centres, ranks))
        self._neighbours = nearest[:, 1:]
        self.margin = (
            _MARGIN * float(np.median(gaps[:, 1])) if len(centres) > 1 else ground.distance
        )

    @classmethod
    def clustered(cls, ground: Ground, cameras: Sequence[Camera], count: int) -> Cells:
        """By k-means on where the cameras look. Those that look at one place give one block."""
        from scipy.cluster.vq import kmeans

        looks = np.array([ground.looked_at(camera, 3, 3).mean(0) for camera in cameras])
        random, size = np.random.default_rng(0), np.ptp(looks, axis=0).max()
        tolerance = 1e-6 * (size or 1)
        centres = kmeans(looks, count, _STARTS, tolerance, rng=random)[0] if size else looks[:1]
        return cls(ground, centres[np.lexsort(centres.T)])

    def __len__(self) -> int:
        return len(self.centres)

    def owners(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self._tree.query(places)[1])

    def beyond(self, cell: int, places: np.ndarray) -> np.ndarray:
        """How far places lie outside a cell; negative inside."""
        if len(self) == 1:
            return np.full(len(places), -np.inf)
        return self._past_borders(np.array([cell]), self._neighbours[[cell]], places)[0].max(0)

    def crossed(self, cell: int, starts: np.ndarray, ends: np.ndarray, slack: float) -> np.ndarray:
        """Whether each line between two places [..., 2] comes within `slack` of a cell."""
        first, last = (
            self._past_borders(np.array([cell]), self._neighbours[[cell]], each.reshape(-1, 2))[0]
            - slack
            for each in (starts, ends)
        )
        shares = first / np.where(first == last, 1, first - last)
        entries = np.where(first > 0, np.where(last > 0, np.inf, shares), 0).max(0, initial=0)
        exits = np.where(last > 0, shares, 1).min(0, initial=1)
        return (entries <= exits).reshape(starts.shape[:-1])

    def trained_by(self, camera: Camera) -> np.ndarray:
        owners = self.owners(self.ground.looked_at(camera, _GRID, _GRID))
        cells, counts = np.unique(owners, return_counts=True)
        return cells[counts >= min(counts.max(), _LEAST_SHARE * len(owners))]

    def needed_by(self, camera: Camera) -> np.ndarray:
        """By the view's footprint, or, where that has no end, by its frustum."""
        footprint = self.ground.footprint(camera)
        if footprint is None:
            return np.flatnonzero(Frustum(camera).meets(self._bounds))
        rivals = np.unique(self.owners(np.vstack([footprint, footprint.mean(0)])))
        cells = np.arange(len(self))
        past = self._past_borders(cells, np.tile(rivals, (len(self), 1)), footprint)
        return cells[~(past.min(2) > self.margin).any(1)]

    def _past_borders(
        self, cells: np.ndarray, others: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """[cells, others, places]: the signed distance from the line between two centres."""
        own, theirs = self.centres[cells, None], self.centres[others]
        across = theirs - own
        normals = across / np.maximum(np.linalg.norm(across, axis=2, keepdims=True), 1e-300)
        return normals @ places.T - (normals * (own + theirs) / 2).sum(2, keepdims=True)

    @cached_property
    def _bounds(self) -> np.ndarray:
        """Around each cell, between the ground's heights, as `Frustum.meets` takes them."""
        ground, bounds = self.ground, np.zeros((len(self), 7))
        far = _FAR * (np.ptp(self.centres, axis=0).max() + ground.distance)
        for cell, centre in enumerate(self.centres):
            outline = centre + far * np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
            for other in self._neighbours[cell]:
                past = self._past_borders(np.array([cell]), np.array([[other]]), outline)[0, 0]
                outline = _clipped(outline, past - self.margin)
            corners = np.vstack([ground.points(outline, h) for h in (ground.low, ground.high)])
            bounds[cell, :6] = np.hstack([-corners, corners]).max(0)
        return bounds


def _clipped(outline: np.ndarray, past: np.ndarray) -> np.ndarray:
    """The part of a convex polygon where a linear function, given at its corners, is negative."""
    kept = []
    for this in range(len(outline)):
        if (past[this - 1] > 0) != (past[this] > 0):
            share = past[this - 1] / (past[this - 1] - past[this])
            kept.append(outline[this - 1] + share * (outline[this] - outline[this - 1]))
        if past[this] <= 0:
            kept.append(outline[this])
    return np.array(kept)
