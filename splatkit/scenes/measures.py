"""What cameras and points say of a scene: its size and origin, its empty space and its ground."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from splatkit.core.lazy import torch
from splatkit.scenes.camera_checks import sample

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.camera import Camera


# Beyond this many extents from the origin, float32 cannot hold a Gaussian's last small steps.
_TOO_FAR = 100
_NEAR_PER_EXTENT = 0.002
_FEW_POINTS, _MOST_POINTS = 512, 50_000
_FEWEST_SEEN = 30
# A few of a solve's points are astray.
_STRAY_SHARE = 0.005
_LEAST_AGREEMENT = 0.7
_FITS = 5


def extent_of(centres: np.ndarray, points: np.ndarray) -> float:
    """1.1 times the cameras' radius. Cameras that hardly move take it from the points."""
    middle = centres.mean(0)
    radius = float(np.linalg.norm(centres - middle, axis=1).max())
    if len(points):
        distance = float(np.median(np.linalg.norm(sample(points, 4096) - middle, axis=1)))
        if radius < 0.01 * distance:
            return 0.5 * distance
    return 1.1 * radius if radius > 1e-11 * np.abs(middle).max() else 1.0


def offset_of(centres: np.ndarray, extent: float) -> np.ndarray:
    """Zero, or a round point amid the cameras where float32 needs one."""
    middle = centres.mean(0)
    if np.abs(middle).max() <= _TOO_FAR * extent:
        return np.zeros(3)
    return middle.round(1 - int(np.floor(np.log10(extent)))) + 0.0


def near_plane(centres: np.ndarray, points: np.ndarray, extent: float) -> float:
    """In proportion to the extent, but closer where a long walk or drive passes near things."""
    near = _NEAR_PER_EXTENT * extent
    if len(points):
        points = sample(points, 20_000)
        gaps = [np.linalg.norm(points - centre, axis=1).min() for centre in sample(centres, 16)]
        return float(np.clip(0.1 * np.median(gaps), 0.01 * near, near))
    return near


def usual_distance(cameras: Sequence[Camera], points: Tensor) -> float:
    """The median distance from a point to the nearest camera, or 0 where there are none."""
    if not (len(cameras) and len(points)):
        return 0.0
    centres = torch.stack([camera.position.double() for camera in cameras])
    few = torch.from_numpy(sample(points.cpu().numpy(), _FEW_POINTS)).double()
    return float(torch.cdist(few, centres).amin(1).median())


def face_one_way(cameras: Sequence[Camera]) -> bool:
    """As in a survey from the air, where no photo looks at the space in front of another."""
    ahead = torch.stack([camera.world_to_camera[2, :3] for camera in cameras])
    return bool(ahead.mean(0).norm() > _LEAST_AGREEMENT)


def clearances(cameras: Sequence[Camera], points: Tensor) -> Tensor:
    """The depth of the nearest points in each camera's picture, or 0 where it shows too few."""
    points, found = points[:: len(points) // _MOST_POINTS + 1].double(), []
    for camera in cameras:
        pose = camera.K.double() @ camera.world_to_camera[:3].double()
        u, v, z = (points @ pose[:, :3].T + pose[:, 3]).unbind(1)
        seen = z[(u > 0) & (u < z * camera.width) & (v > 0) & (v < z * camera.height)]
        found.append(float(seen.quantile(_STRAY_SHARE)) if len(seen) >= _FEWEST_SEEN else 0.0)
    return torch.tensor(found)


def ground_plane(points: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An origin, and axes as rows. The last is the normal, on the side of the cameras."""
    # Each fit drops the half that is farthest from the last, such as roofs and strays.
    origin = np.median(points, 0)
    inliers = points[_nearer_half(np.linalg.norm(points - origin, axis=1), 0.95)]
    for _ in range(_FITS):
        origin = inliers.mean(0)
        axes = np.linalg.eigh(np.cov(inliers.T))[1].T[::-1]
        inliers = points[_nearer_half(np.abs((points - origin) @ axes[2]))]
    up = axes[2] * (1 if np.median((positions - origin) @ axes[2]) >= 0 else -1)
    return origin, np.stack([axes[0], np.cross(up, axes[0]), up])


def _nearer_half(distances: np.ndarray, share: float = 0.5) -> np.ndarray:
    return distances <= np.quantile(distances, share)
