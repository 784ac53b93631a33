"""Cutting a survey into blocks: its ground, a cell of it for each block, and each block's photos.

All is in the scene's local coordinates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.placements.paged.directory import Frustum
from splatkit.scenes import Scene, View
from splatkit.scenes.measures import extent_of, ground_plane

# With the overlap, a block then trains on about twice as many.
_PHOTOS_PER_BLOCK, _FEWEST_PHOTOS_PER_BLOCK = 150, 3
_FEWEST_POINTS = 16
_MOST_POINTS = 50_000
# Percentiles of the points' heights, and the share of their span that is added at both ends.
_HEIGHTS, _HEADROOM = (0.5, 99.5), 0.1
# Beyond this many times the usual distance, a photo shows too little of the ground to count.
_REACH = 3.0
# A photo trains each block in which this share of it lies.
_LEAST_SHARE = 0.12
_GRID = 12
_NEIGHBOURS = 12
_STARTS = 8
# Of a cell's width: how far a block's content counts beyond its cell.
_MARGIN = 0.1
# Outer cells have no end. This many times the survey's size stands for that.
_FAR = 100


def partition(scene: Scene, blocks: str) -> Cells:
    """Into so many blocks, or "auto", each of which gets some of the photos."""
    photos = len(scene.views)
    count = math.ceil(photos / _PHOTOS_PER_BLOCK) if blocks == "auto" else int(blocks)
    if count > (most := max(1, photos // _FEWEST_PHOTOS_PER_BLOCK)):
        cause = f"is too many for {photos} photos"
        raise InputError(f"--blocks {blocks}", cause, f"Choose at most {most}, or auto")
    cameras = [view.camera for view in scene.views]
    cells = Cells.clustered(Ground.of(scene), cameras, count)
    # Cameras that circle one spot give centres so near that a cell may get no photo.
    while not all(groups := members(cells, scene.views)):
        cells = Cells(cells.ground, cells.centres[[bool(group) for group in groups]])
    if len(cells) < count:
        log.warning(f"The photos look at too few places for {count} blocks, so there are fewer.")
    return cells


def members(cells: Cells, views: Sequence[View]) -> list[list[View]]:
    """The views that train each block."""
    found: list[list[View]] = [[] for _ in range(len(cells))]
    for view in views:
        for block in cells.trained_by(view.camera):
            found[block].append(view)
    return found


def part_for(scene: Scene, views: Sequence[View]) -> Scene:
    """With all the points that `views` show, since a block must explain its photos whole."""
    points, seen = scene.points.numpy(), np.zeros(len(scene.points), bool)
    for view in views:
        unseen = np.flatnonzero(~seen)
        seen[unseen] = Frustum(view.camera).holds(points[unseen])
    rows = torch.from_numpy(seen) if seen.sum() >= _FEWEST_POINTS else slice(None)
    positions = np.array([view.camera.position.tolist() for view in views])
    return replace(
        scene,
        views=[replace(view, split="train") for view in views],
        points=scene.points[rows],
        colors=scene.colors[rows],
        extent=extent_of(positions, scene.points[rows].double().numpy()),
        cloud=None,
    )


@dataclass(frozen=True, eq=False)
class Ground:
    """A plane through `origin`. Places on it are 2D, along the first two of `axes`.

    Attributes:
        axes: [3, 3], by rows. The last points up.
        low, high: the heights between which nearly all surfaces lie.
        distance: the usual one from a camera to the surface.
    """

    origin: np.ndarray
    axes: np.ndarray
    low: float
    high: float
    distance: float

    @classmethod
    def of(cls, scene: Scene) -> Ground:
        points = scene.points[:: 1 + len(scene.points) // _MOST_POINTS].double().numpy()
        positions = np.array([view.camera.position.tolist() for view in scene.views])
        origin, axes = ground_plane(points, positions)
        low, high = np.percentile((points - origin) @ axes[2], _HEIGHTS)
        distance = (
            float(np.median(scipy.spatial.KDTree(points).query(positions)[0])) or scene.extent
        )
        spare = _HEADROOM * (high - low)
        return cls(origin, axes, float(low - spare), float(high + spare), distance)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Ground:
        origin, axes = (np.array(stored[name], np.float64) for name in ("origin", "axes"))
        numbers = (float(stored[name]) for name in ("low", "high", "distance"))
        return cls(origin.reshape(3), axes.reshape(3, 3), *numbers)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"origin": self.origin.tolist(), "axes": self.axes.tolist()}

    def places(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ self.axes[:2].T

    def points(self, places: np.ndarray, height: float = 0.0) -> np.ndarray:
        return self.origin + places @ self.axes[:2] + height * self.axes[2]

    def looked_at(self, camera: Camera, columns: int, rows: int) -> np.ndarray:
        """[rows * columns, 2]: where a grid of rays meets the plane, or has gone too far to."""
        x, y = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
        origins, directions = rays(camera, np.stack([x.ravel(), y.ravel()], 1))
        height = abs((origins[0] - self.origin) @ self.axes[2])
        reach = _REACH * max(self.distance, height) / np.linalg.norm(directions, axis=1)
        lengths = np.minimum(self.lengths(origins, directions, 0.0), reach)
        return self.places(origins + lengths[:, None] * directions)

    def footprint(self, camera: Camera) -> np.ndarray | None:
        """[8, 2], whose hull holds all that is in view. None where the view reaches the horizon."""
        if not camera.is_plain:
            return None
        origins, directions = rays(camera, np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]]))
        if camera.lens == "orthographic":  # It may stand anywhere along its rays.
            origins = origins - directions * (np.abs(origins - self.origin).sum() + self.high)
        bottom = self.lengths(origins, directions, self.low)
        if not np.isfinite(bottom).all():
            return None
        top = np.nan_to_num(self.lengths(origins, directions, self.high), posinf=0)
        return self.places(
            np.concatenate([origins + t[:, None] * directions for t in (top, bottom)])
        )

    def lengths(self, origins: np.ndarray, directions: np.ndarray, height: float) -> np.ndarray:
        """How many directions each ray falls to `height`; infinity where it never does."""
        above, fall = (origins - self.origin) @ self.axes[2] - height, -directions @ self.axes[2]
        is_met = (above >= 0) & (fall > 1e-9)
        return np.where(is_met, above / np.where(is_met, fall, 1), np.inf)


def rays(camera: Camera, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Origins and directions through the image at `shares` [N, 2] of its width and height.

    A direction advances camera z by 1, except behind a fisheye, where it has unit length.
    """
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    flat = (shares * (camera.width, camera.height) - (cx, cy)) / (fx, fy)
    origins, directions = np.zeros((2, len(flat), 3))
    directions[:, 2] = 1
    if camera.lens == "orthographic":
        origins[:, :2] = flat
    elif camera.lens == "fisheye":
        angles = np.linalg.norm(flat, axis=1, keepdims=True)
        directions = np.hstack([flat * np.sinc(angles / np.pi), np.cos(angles)])
        directions /= np.where(directions[:, 2:] > 1e-6, directions[:, 2:], 1)
    else:
        directions[:, :2] = flat
    pose = np.linalg.inv(camera.world_to_camera.detach().cpu().double().numpy())
    return origins @ pose[:3, :3].T + pose[:3, 3], directions @ pose[:3, :3].T


def faded(beyond: Tensor, reach: float) -> Tensor:
    """Smoothly from 1 at `reach` inside a cell to 0 as far outside. Two neighbours' sum to 1."""
    inside = (0.5 - beyond / (2 * reach)).clamp(0, 1)
    return inside**2 * (3 - 2 * inside)


class Cells:
    """A block's cell is the places that are nearest to its centre."""

    def __init__(self, ground: Ground, centres: np.ndarray) -> None:
        self.ground, self.centres = ground, centres
        self._tree = scipy.spatial.KDTree(centres)
        ranks = list(range(1, min(_NEIGHBOURS + 1, len(centres)) + 1))
        gaps, nearest = map(np.asarray, self._tree.query(centres, ranks))
        self._neighbours = nearest[:, 1:]
        self.width = float(np.median(gaps[:, 1])) if len(centres) > 1 else ground.distance / _MARGIN
        self.margin = _MARGIN * self.width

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
        box = np.c_[np.vstack([np.eye(2), -np.eye(2)]), np.full(4, -far)]
        for cell, centre in enumerate(self.centres):
            across = self.centres[self._neighbours[cell]] - centre
            gaps = np.linalg.norm(across, axis=1, keepdims=True)
            borders = np.vstack([box, np.hstack([across / gaps, -gaps / 2 - self.margin])])
            outline = (
                centre + scipy.spatial.HalfspaceIntersection(borders, np.zeros(2)).intersections
            )
            corners = np.vstack([ground.points(outline, h) for h in (ground.low, ground.high)])
            bounds[cell, :6] = np.hstack([-corners, corners]).max(0)
        return bounds
