"""The coordinates that the page works in.

Viser's speeds, clipping planes and depth range suit a subject a few units across, near the origin,
with z up. Scenes are of any size and may lie millions of metres out, so the page gets its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing

HOME_DISTANCE = 3.0
_NEAR = 0.01


@dataclass(frozen=True)
class Viewpoint:
    """A camera on the stage, in OpenCV axes. `fov` is vertical, in radians."""

    wxyz: tuple[float, ...]
    position: tuple[float, ...]
    fov: float

    @property
    def axes(self) -> np.ndarray:
        """Its columns point right, down and forward."""
        return Rotation.from_quat(np.roll(self.wxyz, -1)).as_matrix()

    @property
    def is_valid(self) -> bool:
        numbers = (*self.wxyz, *self.position)
        return all(abs(n) < 1e12 for n in numbers) and any(self.wxyz) and 0 < self.fov < math.pi

    def is_close_to(self, other: Viewpoint) -> bool:
        """The page's damping goes on reporting moves long after they can be seen."""
        mine, theirs = ((*each.wxyz, *each.position, each.fov) for each in (self, other))
        return math.dist(mine, theirs) < 2e-5

    def looks_like(self, other: Viewpoint) -> bool:
        """Whether the page, told to go to one, may have gone to the other."""
        turn, shift = np.abs(self.axes - other.axes).max(), math.dist(self.position, other.position)
        return max(float(turn), shift, abs(self.fov - other.fov)) < 1e-3


class Stage:
    """`unit` is the length in the world of one unit on the stage."""

    def __init__(self, framing: Framing) -> None:
        first, self._centre = framing.camera(), framing.target
        self.unit = math.dist(first.position.tolist(), self._centre) / HOME_DISTANCE
        self._axes = np.column_stack(
            [framing.front, np.cross(framing.up, framing.front), framing.up]
        )
        self.home = self.viewpoint(first)

    def viewpoint(self, camera: Camera) -> Viewpoint:
        """Where a camera in the world stands on the stage."""
        pose = np.linalg.inv(camera.world_to_camera.detach().cpu().double().numpy())
        wxyz = np.roll(Rotation.from_matrix(self._axes.T @ pose[:3, :3]).as_quat(), 1)
        position = self._axes.T @ (pose[:3, 3] - self._centre) / self.unit
        fov = 2 * math.atan(camera.height / 2 / camera.K[1, 1].item())
        return Viewpoint(tuple(wxyz.tolist()), tuple(position.tolist()), fov)

    def camera(self, viewpoint: Viewpoint, width: int, height: int) -> Camera:
        """The camera in the world that sees what `viewpoint` does."""
        rotation = (self._axes @ viewpoint.axes).T
        position = self._centre + self.unit * self._axes @ viewpoint.position
        pose = np.column_stack([rotation, -rotation @ position])
        focal = height / 2 / math.tan(viewpoint.fov / 2)
        K = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        return Camera(pose, K, width, height, near=_NEAR * self.unit)
