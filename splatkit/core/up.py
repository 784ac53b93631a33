"""Which way is up: by how the cameras were held, or else by a model's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from splatkit.core.camera import Camera

_MOST_GAUSSIANS = 30_000
_MOST_CAMERAS = 128
# A plane that makes up less of the view is ground only if it lies as ground is expected to.
_GROUND_SHARE, _HABIT_LEAN = 1 / 3, 0.05
_Z = np.array([0.0, 0, 1])
_COLMAP_UP = np.array([0.0, -1, 0])  # Roughly: it is that of the first photo.


def up_by_cameras(cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """Which way is up, by how the cameras were held. `points` [N, 3] are some of what they see."""
    positions, rights, downs, forwards = camera_axes(cameras)
    few = slice(None, None, len(cameras) // _MOST_CAMERAS + 1)
    points = points[:: len(points) // _MOST_GAUSSIANS + 1]
    if _flies_level(points, positions[few], rights[few], forwards[few]):
        return _Z
    up = _up_by_horizons(rights, downs, forwards)
    # Hands and gimbals roll. Where z keeps the horizons about as level, the world was levelled.
    rolls, rolls_about_z = (np.linalg.norm(rights @ axis) for axis in (up, _Z))
    return _Z if up[2] > math.cos(math.radians(15)) and rolls_about_z < 1.6 * rolls else up


def _up_by_horizons(rights: np.ndarray, downs: np.ndarray, forwards: np.ndarray) -> np.ndarray:
    """People keep the horizon level, so up is at right angles to every camera's x axis."""
    spreads = [np.linalg.eigvalsh(axes.T @ axes / len(axes)) for axes in (rights, downs)]
    tops = -downs.mean(0)
    if spreads[1][1] > 0.1 and spreads[1][0] < 0.1 * spreads[0][0]:  # Photos stored on their side.
        rights, tops = downs, np.zeros(3)
    hint = tops if np.linalg.norm(tops) > 0.3 else tops - forwards.mean(0)
    # Where the cameras hardly turn, the hint decides among the directions that remain.
    stiffness = rights.T @ rights / len(rights) + 1e-3 * np.eye(3)
    up = np.linalg.solve(stiffness, np.linalg.solve(stiffness, hint))
    return _snapped(unit(up), 1) if up.any() else _Z


def _flies_level(
    points: np.ndarray, positions: np.ndarray, rights: np.ndarray, forwards: np.ndarray
) -> bool:
    """A drone that keeps its heading looks like a camera facing a wall, but for the world's z."""
    if np.median(np.abs(rights[:, 2])) > 0.05 or np.median(forwards[:, 2]) > -0.4:
        return False
    width, height = np.ptp(positions[:, :2], axis=0).max(), np.ptp(positions[:, 2])
    return bool(width > max(4 * height, np.median(depths_ahead(points, positions, forwards))))


def up_by_shape(points: np.ndarray, custom: Sequence[float] | None) -> np.ndarray:
    """The `custom` of a file's format or writer, unless the model's ground says otherwise.

    `points` are in radii from the subject's centre. The ground is the largest plane near the
    subject with little beneath it. viewer/src/core/up.js does the same, where there is no Python.
    """
    from scipy.spatial import KDTree

    usual = _COLMAP_UP if custom is None else np.array(custom, float)
    habits = np.array([usual, _Z] if custom is None else [usual])
    if len(points) < 100:
        return usual
    gaps, neighbours = map(np.asarray, KDTree(points).query(points[:: len(points) // 5000 + 1], 24))
    middles = points[neighbours].mean(1)
    patches = points[neighbours] - middles[:, None]
    normals = np.linalg.eigh(patches.transpose(0, 2, 1) @ patches)[1][:, :, 0]
    distances2 = np.square(middles).sum(1)
    # Each patch counts by the share of the view that it takes up from the orbit.
    areas = np.square(gaps[:, -1]) / (4 + distances2)
    areas = np.minimum(areas, np.quantile(areas, 0.8))
    thickness = 0.03 * np.sqrt(1 + distances2)

    best, ground = 0.0, None
    step = len(middles) // 300 + 1
    for origin, normal in zip(middles[::step], normals[::step], strict=True):
        for _ in range(3):
            near = np.abs((middles - origin) @ normal) < thickness
            on = near & (np.abs(normals @ normal) > 0.9)
            if on.sum() < 3:
                break
            origin = middles[on].mean(0)
            normal = np.linalg.eigh(np.cov(middles[on].T))[1][:, 0]
        heights = (middles - origin) @ normal
        sides = np.sign(heights) * (np.abs(heights) > thickness)
        # On bare ground, only habit tells one side from the other.
        lean = np.average(sides, weights=1 / (1 + distances2))
        if lean + _HABIT_LEAN * (habits @ normal).sum() < 0:
            normal, sides, heights = -normal, -sides, -heights
        habit = 1 + (1 if custom is None else 3) * max(*habits @ normal, 0) ** 4
        if (score := habit * areas[on].sum() * np.mean(sides >= 0) ** 2) > best:
            best, ground = score, (normal, on, heights)
    if ground is None:
        return usual

    normal, on, heights = ground
    up = _snapped(normal, 4 if custom is None else 8)
    is_tilted_usual = up @ usual > math.cos(math.radians(30))
    if is_tilted_usual and custom is None:
        return up
    # One face of a solid lies under the opposite one. Ground lies open.
    lid = (heights > 0.1) & (heights < 2) & (np.abs(normals @ normal) > 0.7)
    plan = middles - heights[:, None] * normal
    is_open = KDTree(plan[lid]).query(plan[on])[0] > 0.1
    if areas[on][is_open].sum() < 0.2 * areas[on].sum():
        return usual
    if is_tilted_usual or (custom is None and up[2] == 1):
        return up
    # Against a custom, a plane is a wall or a picture if nothing stands on it, or if it is plumb.
    is_plumb = abs(up @ usual) < math.sin(math.radians(8)) and abs(up[2]) < 1
    carries = custom is None or (np.mean(heights > 0.15) > 0.1 and not is_plumb)
    return up if carries and areas[on].sum() > _GROUND_SHARE * areas.sum() else usual


def _snapped(direction: np.ndarray, degrees: float) -> np.ndarray:
    """A direction this close to an axis is that axis, in a world that was levelled."""
    is_close = np.abs(direction).max() > math.cos(math.radians(degrees))
    return direction.round() + 0.0 if is_close else direction


def camera_axes(cameras: Sequence[Camera]) -> tuple[np.ndarray, ...]:
    """Each camera's position, and its right, down and forward directions."""
    poses = np.linalg.inv([c.world_to_camera.detach().cpu().double().numpy() for c in cameras])
    return poses[:, :3, 3], *unit(poses[:, :3, :3].transpose(2, 0, 1))


def depths_ahead(points: np.ndarray, positions: np.ndarray, forwards: np.ndarray) -> np.ndarray:
    """How far each camera is from the points in the middle of its view."""
    depths = np.full(len(positions), np.nan)
    for index, (position, forward) in enumerate(zip(positions, forwards, strict=True)):
        ahead = (points - position) @ forward
        central = ahead > 0.95 * np.linalg.norm(points - position, axis=1)
        if central.any():
            depths[index] = np.median(ahead[central])
    known = np.isfinite(depths)
    usual = np.median(depths[known]) if known.any() else np.ptp(positions, axis=0).max() or 1.0
    return np.where(known, np.minimum(depths, 3 * usual), usual)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)
