"""Finding walls, floors and table tops, so that they come out flat.

Training matches colours, and leaves a plain wall at any depth that looks right. Nearness to a plane
cannot tell such blisters from real relief, so the pictures decide: a place is flat unless they
agree better about its colour at the model's own height than on the plane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.exporting.meshing.pictures import Picture, pixels_of, sampled
from splatkit.exporting.region import Region, back_project

_MOST_PLANES, _TRIALS, _POINTS = 12, 128, 30_000
_LEAST_SHARE = 0.025  # Of all that the cameras see.
# In depths: how near a plane the points that define it lie, and those that it may flatten.
_NEAR, _MOST_REACH = 0.005, 0.06
_RIPPLE, _REACH = 2, 16  # In standard deviations of those points' heights.
_PARALLEL = 0.8  # The cosine between a plane's normal and those of its points.
_MOST_CELLS = 400  # A side.
# Standard deviations of a colour: one that means nothing, and one that no plane explains.
_NOISE, _MOST_DISAGREEMENT = 0.003, 0.07
_LOW = 2.5  # In ripples.


@dataclass(frozen=True, eq=False)
class Plane:
    """A grid of cells from `origin` along the first two `axes`. The third faces the cameras.

    Attributes:
        flat: the cells in which the surface is the plane.
        reach: what lies further in front of it is another thing.
    """

    origin: np.ndarray
    axes: np.ndarray
    cell: float
    reach: float
    flat: np.ndarray

    def local(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ self.axes.T

    def is_flat_at(self, local: np.ndarray) -> np.ndarray:
        """The outermost cells are never flat, and stand for all beyond."""
        rows, columns = (
            (local[..., axis] / self.cell).clip(0, side - 1).astype(int)
            for axis, side in enumerate(self.flat.shape)
        )
        return self.flat[rows, columns]


def flattened_depth(planes: Sequence[Plane], camera: Camera, depth: np.ndarray) -> np.ndarray:
    """Rays that end just before a flat place, or fall through it, end on it."""
    if not planes:
        return depth
    eye = camera.position.numpy()
    rays = (back_project(camera, np.ones_like(depth)) - eye).astype(np.float32).reshape(-1, 3)
    own, found = depth.ravel(), np.full(depth.size, np.inf, np.float32)
    for plane in planes:
        start, descent = plane.local(eye), -rays @ plane.axes[2].astype(np.float32)
        if start[2] <= plane.reach:
            continue
        height = start[2] - descent * own
        near = np.flatnonzero((own > 0) & (height < plane.reach))
        along, hit = rays[near] @ plane.axes[:2].T, start[2] / descent[near]
        takes = plane.is_flat_at(start[:2] + along * hit[:, None])
        takes &= (height[near] < 0) | plane.is_flat_at(start[:2] + along * own[near, None])
        found[near[takes]] = np.minimum(found[near[takes]], hit[takes])
    return np.where(np.isfinite(found), found, own).reshape(depth.shape)


def flattened_vertices(
    planes: Sequence[Plane], vertices: np.ndarray, within: float
) -> tuple[np.ndarray, np.ndarray]:
    """The vertices without the ripples that voxels leave, and which of them lie on a plane."""
    vertices, is_flat = vertices.copy(), np.zeros(len(vertices), bool)
    for plane in reversed(planes):  # The largest has the last word.
        local = plane.local(vertices)
        takes = (np.abs(local[:, 2]) < within) & plane.is_flat_at(local)
        vertices[takes] -= local[takes, 2:] * plane.axes[2]
        is_flat |= takes
    return vertices, is_flat


def find_planes(pictures: Sequence[Picture], region: Region) -> list[Plane]:
    """The large planes in `region`, the largest first."""
    points, normals, depths = _oriented_points(pictures, region)
    least = max(_LEAST_SHARE * len(points), 50)
    pixel = 1 / np.median([picture.camera.intrinsics[0] for picture in pictures])
    planes = []
    for _ in range(_MOST_PLANES):
        if (found := _largest_plane(points, normals, depths, least)) is None:
            break
        centre, axes, on = found
        local = (points - centre) @ axes.T
        near = (np.abs(local[:, 2]) < 3 * _NEAR * depths) & (normals @ axes[2] > _PARALLEL)
        depth, roughness = np.median(depths[on]), 1.48 * np.median(np.abs(local[near, 2]))
        # A curtain or a hillside passes through a plane without gathering at it.
        if roughness < _NEAR * depth and not _is_curved(local[on]):
            reach = np.clip(_REACH * roughness, 2 * pixel * depth, _MOST_REACH * depth)
            low, high = np.quantile(local[near, :2], [0.001, 0.999], axis=0)
            low, high = low - 0.15 * (high - low), high + 0.15 * (high - low)
            cell = max(1.5 * pixel * depth, (high - low).max() / _MOST_CELLS)
            blank = np.zeros(np.ceil((high - low) / cell).astype(int) + 2, bool)
            plane = Plane(region.middle + centre + low @ axes[:2], axes, cell, reach, blank)
            ripple = max(_RIPPLE * roughness, 0.25 * pixel * depth)
            if (flat := _flat_cells(plane, pictures, ripple)).any():
                planes.append(replace(plane, flat=flat))
                near |= (np.abs(local[:, 2]) < reach) & planes[-1].is_flat_at(local[:, :2] - low)
        points, normals, depths = points[~near], normals[~near], depths[~near]
    return planes


def _largest_plane(
    points: np.ndarray, normals: np.ndarray, depths: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """By RANSAC: its centre, its axes, and which points are on it. None if under `least` are."""
    if len(points) < least:
        return None

    def are_on(centres: np.ndarray, facing: np.ndarray) -> np.ndarray:
        heights = facing @ points.T - (centres * facing).sum(-1, keepdims=True)
        return (np.abs(heights) < _NEAR * depths) & (facing @ normals.T > _PARALLEL)

    trials = np.random.default_rng(0).choice(len(points), _TRIALS)
    fits = are_on(points[trials], normals[trials])
    on = fits[fits.sum(1).argmax()]
    for _ in range(5):
        if on.sum() < 3:
            return None
        centre = points[on].mean(0)
        axes = np.linalg.eigh(np.cov(points[on].T))[1].T[::-1]
        axes[2] *= np.copysign(1, axes[2] @ normals[on].mean(0))
        on = are_on(centre, axes[2])
    return (centre, axes, on) if on.sum() >= least else None


def _oriented_points(pictures: Sequence[Picture], region: Region) -> list[np.ndarray]:
    """Points about the region's middle, their normals and their depths."""
    found = []
    for picture in pictures:
        step = max(1, min(picture.depth.shape) // 32)  # Wide enough to span the ripples.
        depth = picture.depth[::step, ::step]
        points = back_project(picture.camera, picture.depth)[::step, ::step]
        normals = np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1))
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True).clip(1e-300)
        rows = np.dstack([points - region.middle, normals, depth])
        found.append(rows[(depth > 0) & region.holds(points)])
    rows = np.concatenate(found)
    rows = rows[:: len(rows) // _POINTS + 1]
    return [rows[:, :3], rows[:, 3:6], rows[:, 6]]


def _is_curved(local: np.ndarray) -> bool:
    """Whether these are a cap of a ball or a strip of a pillar, which a quadric fits far better."""
    x, y, height = (local / np.abs(local).max()).T
    terms = np.column_stack([x * x, x * y, y * y, x, y, np.ones_like(x)])
    rest = height - terms @ np.linalg.lstsq(terms, height, rcond=None)[0]
    return rest.std() < 0.75 * height.std() - 1e-4


def _flat_cells(plane: Plane, pictures: Sequence[Picture], ripple: float) -> np.ndarray:
    """Each bump that is higher or deeper than `ripple` is judged as a whole, so that the plain top
    of a book stays with its edges. The rest is judged together."""
    from scipy import ndimage

    heights = _heights(plane, pictures)
    on_plane, on_model, is_there = _disagreements(plane, pictures, heights)
    raised, count = ndimage.label(heights > ripple)
    sunken, _ = ndimage.label(heights < -ripple)
    parts = np.where(sunken, sunken + count, raised)
    sizes = np.bincount(parts[is_there], None, parts.max() + 1)
    height, plane_mean, model_mean = (
        np.bincount(parts[is_there], values[is_there], len(sizes)) / sizes.clip(1)
        for values in (np.abs(heights), on_plane, on_model)
    )
    # The pictures are the model's and favour its surface, so a low bump must win clearly to stay.
    # A deep dent may be where depth fell through the surface; a high bump is a thing.
    is_low, is_dent = height < _LOW * ripple, np.arange(len(sizes)) > count
    most = np.where(is_low, 1.4 * model_mean + 0.2 * plane_mean[0], 0.9 * model_mean)
    most[0] = min(1.05 * model_mean[0], _MOST_DISAGREEMENT**2)
    is_flat = (is_low | is_dent) & (plane_mean <= most + _NOISE**2)
    flat = is_there & is_flat[parts] & is_flat[0]
    flat = ndimage.uniform_filter(flat.astype(float), 5) > 0.5
    flat[[0, -1]] = flat[:, [0, -1]] = False
    return flat


def _disagreements(
    plane: Plane, pictures: Sequence[Picture], heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell: the variance of its colour among the pictures, on the plane and at its
    height, and whether most of them show a surface there."""
    shape = heights.shape
    middles = plane.cell * (np.indices(shape).reshape(2, -1).T + 0.5)
    feet = plane.origin + middles @ plane.axes[:2]
    places = np.stack([feet, feet + heights.reshape(-1, 1) * plane.axes[2]])
    sums, squares = np.zeros((2, 2, heights.size, 3))
    shown, missed = np.zeros((2, heights.size))
    for picture in pictures:
        if (above := plane.local(picture.camera.position.numpy())[2]) <= plane.reach:
            continue
        pixels, z, inside = pixels_of(picture.camera, places)
        cells = np.flatnonzero(inside.all(0))
        pixels, z = pixels[:, cells], z[:, cells]
        # How high over each place lies what the picture shows there.
        over = above * (1 - picture.depth_at(pixels) / z)
        missed[cells] += over[0] < -plane.reach
        counts = (np.abs(over[0]) <= plane.reach) & (np.abs(over[1]) < plane.reach / 4)
        cells, pixels = cells[counts], pixels[:, counts]
        shares = torch.from_numpy(pixels / picture.depth.shape[::-1]).flatten(0, 1)
        colors = sampled(picture.rgb, shares).T.reshape(2, -1, 3).numpy()
        sums[:, cells] += colors
        squares[:, cells] += colors**2
        shown[cells] += 1
    count = shown.clip(1)[:, None]
    on_plane, on_model = (squares / count - (sums / count) ** 2).mean(-1).reshape(2, *shape)
    return on_plane, on_model, ((shown >= 2) & (shown > missed)).reshape(shape)


def _heights(plane: Plane, pictures: Sequence[Picture]) -> np.ndarray:
    """Of the model's surface over each cell."""
    from scipy import ndimage

    shape, size = plane.flat.shape, plane.flat.size
    sums = np.zeros((2, size))
    for picture in pictures:
        local = plane.local(back_project(picture.camera, picture.depth)[picture.depth > 0])
        local = local[np.abs(local[:, 2]) < plane.reach]
        cells = np.ravel_multi_index(
            tuple((local[:, :2] / plane.cell).astype(int).T), shape, "clip"
        )
        sums += np.bincount(cells, local[:, 2], size), np.bincount(cells, None, size)
    total, count = ndimage.gaussian_filter(sums.reshape(2, *shape), (0, 0.7, 0.7))
    return total / count.clip(1e-9)
