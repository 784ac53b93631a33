"""A posed camera in OpenCV axes: x right, y down, z forward."""

from __future__ import annotations

import math
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core.clip import checked_time
from splatkit.core.errors import InputError
from splatkit.core.geometry import rotation_fault
from splatkit.core.limits import MAX_IMAGE_SIDE

Lens = Literal["pinhole", "orthographic", "fisheye"]
LENSES: tuple[Lens, ...] = get_args(Lens)


class Camera:
    """Pose, intrinsics and image size. Pixel (i, j) is sampled at (i + 0.5, j + 0.5).

    Args:
        world_to_camera: a rotation and a translation as 4x4 (or its top 3x4), numpy or torch. A
            tensor that requires a gradient receives one. Float64 is kept, so that geo-referenced
            poses stay exact.
        K: 3x3 intrinsics in pixels; for an orthographic lens, in pixels per world unit. It too
            can receive a gradient.
        lens: `fisheye` is the equidistant model, radius = focal length * angle.
        near, far: Gaussians whose centre lies outside this range of camera z are not drawn.
        time: when it looks at a clip, from 0 to 1. Without one, a clip is at its start.
    """

    def __init__(
        self,
        world_to_camera: Tensor | ArrayLike,
        K: Tensor | ArrayLike,
        width: int,
        height: int,
        *,
        lens: Lens = "pinhole",
        near: float = 0.01,
        far: float = math.inf,
        time: float | None = None,
    ) -> None:
        self.world_to_camera = _checked_pose(_matrix("world_to_camera", world_to_camera))
        self.K = _checked_intrinsics(_matrix("K", K).cpu())
        self.width, self.height = _checked_side("width", width), _checked_side("height", height)
        if lens not in LENSES:
            raise InputError("Camera lens", f"{lens!r} is unknown", f"Use {', '.join(LENSES)}")
        if not (near < far and (near > 0 or lens == "orthographic")):
            cause = f"near is {near} and far is {far}"
            raise InputError("Camera range", cause, "Choose 0 < near < far")
        self.lens, self.near, self.far = lens, float(near), float(far)
        self.time = None if time is None else checked_time("time", time)

    @property
    def position(self) -> Tensor:
        """The camera's centre in world coordinates, [3]."""
        return torch.linalg.inv(self.world_to_camera)[:3, 3]

    @property
    def intrinsics(self) -> tuple[Any, Any, Any, Any]:
        """fx, fy, cx and cy: numbers, or tensors where K requires a gradient."""
        (fx, _, cx), (_, fy, cy), _ = self.K if self.K.requires_grad else self.K.tolist()
        return fx, fy, cx, cy

    def replace(self, **changes: Any) -> Camera:
        """A copy with some of the constructor's arguments changed."""
        return Camera(**(vars(self) | changes))

    def resized(self, width: int, height: int) -> Camera:
        """The same view at another resolution, with the intrinsics scaled per axis."""
        scale = self.K.new_tensor([[width / self.width], [height / self.height], [1.0]])
        return self.replace(K=self.K * scale, width=width, height=height)

    def with_origin(self, origin: ArrayLike) -> Camera:
        """This camera in coordinates whose origin is the world point `origin`."""
        shift = torch.eye(4, dtype=torch.float64)
        shift[:3, 3] = torch.tensor(np.asarray(origin, dtype=np.float64))
        pose = self.world_to_camera.double()
        return self.replace(world_to_camera=pose @ shift.to(pose.device))

    def __repr__(self) -> str:
        return f"Camera({self.width}x{self.height}, {self.lens})"


def _matrix(name: str, value: Tensor | ArrayLike) -> Tensor:
    try:
        matrix = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"Camera {name}", "is not a matrix", "Pass an array") from error
    return matrix if matrix.dtype in (torch.float32, torch.float64) else matrix.double()


def _finite_rows(name: str, matrix: Tensor) -> list[list[float]]:
    """The one time that a matrix is read, wherever it lives."""
    rows = matrix.tolist()
    if not math.isfinite(sum(map(sum, rows))):
        raise InputError(f"Camera {name}", "holds NaN or infinity", "Pass finite numbers")
    return rows


def _checked_pose(pose: Tensor) -> Tensor:
    subject = "Camera world_to_camera"
    if pose.shape == (3, 4):
        pose = torch.cat([pose, pose.new_tensor([[0, 0, 0, 1]])])
    if pose.shape != (4, 4):
        raise InputError(subject, f"has shape {tuple(pose.shape)}", "Pass a 4x4 matrix")
    *rows, (x, y, z, one) = _finite_rows("world_to_camera", pose)
    if max(abs(x), abs(y), abs(z), abs(one - 1)) > 0.01:
        raise InputError(subject, "does not end in the row 0 0 0 1", "Check if it is transposed")
    if fault := rotation_fault([row[:3] for row in rows]):
        remedy = "Pass a rotation and a translation, with x right, y down and z forward"
        raise InputError(subject, f"is {fault}", remedy)
    return pose


def _checked_intrinsics(K: Tensor) -> Tensor:
    remedy = "Pass [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"
    if K.shape != (3, 3):
        raise InputError("Camera K", f"has shape {tuple(K.shape)}", remedy)
    (fx, skew, _), (lower_skew, fy, _), last_row = _finite_rows("K", K)
    if min(fx, fy) <= 0 or max(abs(skew), abs(lower_skew)) > 1e-6 * fx or any(last_row[:2]):
        raise InputError("Camera K", f"is {K.tolist()}", remedy)
    return K


def _checked_side(name: str, pixels: int) -> int:
    if not (1 <= pixels <= MAX_IMAGE_SIDE and pixels == int(pixels)):
        remedy = f"Pass a whole number from 1 to {MAX_IMAGE_SIDE}"
        raise InputError(f"Camera {name}", f"is {pixels}", remedy)
    return int(pixels)
