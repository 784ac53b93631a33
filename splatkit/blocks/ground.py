"""The ground of a survey, and where cameras look on it. All is in the scene's local coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from splatkit.core.camera import Camera
from splatkit.scenes import Scene
from splatkit.scenes.ground_plane import ground_plane

_MOST_POINTS = 50_000
# Percentiles of the points' heights, and the share of their span that is added at both ends.
_HEIGHTS, _HEADROOM = (0.5, 99.5), 0.1
# Beyond this many times the usual distance, a photo shows too little of the ground to count.
_REACH = 3.0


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
        from scipy.spatial import KDTree

        points = scene.points[:: 1 + len(scene.points) // _MOST_POINTS].double().numpy()
        positions = np.array([view.camera.position.tolist() for view in scene.views])
        origin, axes = ground_plane(points, positions)
        low, high = np.percentile((points - origin) @ axes[2], _HEIGHTS)
        distance = float(np.median(KDTree(points).query(positions)[0])) or scene.extent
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
        if camera.lens == "fisheye":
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
