"""A posed camera in OpenCV axes: x right, y down, z forward."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core.clip import checked_time
from splatkit.core.errors import InputError
from splatkit.core.geometry import rotation_fault
from splatkit.core.limits import MAX_IMAGE_SIDE

Lens = Literal["pinhole", "orthographic", "fisheye", "equirectangular"]
LENSES: tuple[Lens, ...] = get_args(Lens)
Shutter = Literal["top_to_bottom", "bottom_to_top", "left_to_right", "right_to_left"]
_SHUTTERS: tuple[Shutter, ...] = get_args(Shutter)
_DISTORTIONS = {
    "pinhole": ((4, 5, 8, 12), "k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3, s4]]]"),
    "fisheye": ((4,), "k1, k2, k3, k4"),
}
_MOST_READOUT_DEGREES = 45


class Camera:
    """Pose, intrinsics and image size. Pixel (i, j) is sampled at (i + 0.5, j + 0.5).

    Args:
        world_to_camera: a rotation and a translation as 4x4 (or its top 3x4), numpy or torch. A
            tensor that requires a gradient receives one. Float64 is kept, so that geo-referenced
            poses stay exact.
        K: 3x3 intrinsics in pixels; for an orthographic lens, in pixels per world unit. It too
            can receive a gradient. OpenCV puts a pixel's centre at (i, j), so add 0.5 to its cx
            and cy. For a whole panorama pass None, and for part of one, pixels per radian.
        lens: `fisheye` is the equidistant model, radius = focal length * angle, up to 360 degrees
            across. `equirectangular` is a panorama with +z in its middle and -y at its top.
        distortion: OpenCV's coefficients, in its order. A pinhole takes (k1, k2, p1, p2), and then
            k3, (k4, k5, k6) and (s1, s2, s3, s4) if it has them. A fisheye takes (k1, k2, k3, k4).
            A tensor can receive a gradient.
        end_pose: makes a rolling shutter. It is the world-to-camera as the last row is read, and
            `world_to_camera` is that at the first. In between, the camera moves in a straight line
            and turns at an even rate.
        shutter: the order in which a rolling shutter reads the picture.
        near, far: Gaussians whose centre lies outside this range of camera z are not drawn. For
            a panorama, and a fisheye over 150 degrees across, it is a range of distances.
        time: when it looks at a clip, from 0 to 1. Without one, a clip is at its start.
    """

    def __init__(
        self,
        world_to_camera: Tensor | ArrayLike,
        K: Tensor | ArrayLike | None,
        width: int,
        height: int,
        *,
        lens: Lens = "pinhole",
        distortion: Tensor | ArrayLike | None = None,
        end_pose: Tensor | ArrayLike | None = None,
        shutter: Shutter = "top_to_bottom",
        near: float = 0.01,
        far: float = math.inf,
        time: float | None = None,
    ) -> None:
        self.world_to_camera = _checked_pose("world_to_camera", world_to_camera)
        self.width, self.height = _checked_side("width", width), _checked_side("height", height)
        if lens not in LENSES:
            raise InputError("Camera lens", f"{lens!r} is unknown", f"Use {', '.join(LENSES)}")
        if lens == "equirectangular":
            self.K = _panorama_intrinsics(K, self.width, self.height)
        else:
            self.K = _checked_intrinsics(K)
        self.distortion = None if distortion is None else _checked_distortion(distortion, lens)
        if shutter not in _SHUTTERS:
            raise InputError(
                "Camera shutter", f"{shutter!r} is unknown", f"Use {', '.join(_SHUTTERS)}"
            )
        self.end_pose, self.shutter = None, shutter
        if end_pose is not None:
            self.end_pose = _checked_end_pose(end_pose, self.world_to_camera, lens)
        if not (near < far and (near > 0 or lens == "orthographic")):
            cause = f"near is {near} and far is {far}"
            raise InputError("Camera range", cause, "Choose 0 < near < far")
        self.lens, self.near, self.far = lens, float(near), float(far)
        self.time = None if time is None else checked_time("time", time)

    @classmethod
    def from_opengl(
        cls,
        camera_to_world: Tensor | ArrayLike,
        K: Tensor | ArrayLike | None,
        width: int,
        height: int,
        *,
        end_pose: Tensor | ArrayLike | None = None,
        **options: Any,
    ) -> Camera:
        """From a pose as OpenGL, Blender and NeRF have it: x right, y up, and looking along -z.

        Args:
            camera_to_world: 4x4, or its top 3x4. It can receive a gradient.
            end_pose: for a rolling shutter, the same kind of matrix as the last row is read.
            options: any other argument of `Camera`.
        """
        end = None if end_pose is None else _from_opengl("end_pose", end_pose)
        start = _from_opengl("camera_to_world", camera_to_world)
        return cls(start, K, width, height, end_pose=end, **options)

    @property
    def is_plain(self) -> bool:
        """Whether straight lines stay straight: an ideal pinhole or orthographic camera."""
        is_ideal = self.distortion is None and self.end_pose is None
        return is_ideal and self.lens in ("pinhole", "orthographic")

    @property
    def is_pinhole(self) -> bool:
        """Whether it is a pinhole with neither distortion nor a rolling shutter."""
        return self.is_plain and self.lens == "pinhole"

    @property
    def has_learned_distortion(self) -> bool:
        """Whether the distortion requires a gradient."""
        return self.distortion is not None and self.distortion.requires_grad

    @property
    def kind(self) -> str:
        """In words, such as `distorted fisheye with a rolling shutter`."""
        lens = "distorted " * (self.distortion is not None) + self.lens
        return lens + " with a rolling shutter" * (self.end_pose is not None)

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
        return self.map_poses(lambda pose: pose.double() @ shift.to(pose.device))

    def map_poses(self, change: Callable[[Tensor], Tensor | ArrayLike]) -> Camera:
        """A copy in which `change` has replaced its pose, and any rolling shutter's `end_pose`."""
        end = None if self.end_pose is None else change(self.end_pose)
        return self.replace(world_to_camera=change(self.world_to_camera), end_pose=end)

    def __repr__(self) -> str:
        return f"Camera({self.width}x{self.height}, {self.kind})"


def _matrix(name: str, value: Tensor | ArrayLike) -> Tensor:
    try:
        matrix = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, float))
    except (TypeError, ValueError, RuntimeError) as error:
        remedy = "Pass one; for gradients, join its parts with torch.stack"
        raise InputError(f"Camera {name}", "is not an array of numbers", remedy) from error
    return matrix if matrix.dtype in (torch.float32, torch.float64) else matrix.double()


def _finite_rows(name: str, matrix: Tensor) -> list[list[float]]:
    """The one time that a matrix is read, wherever it lives."""
    rows = matrix.tolist()
    if not math.isfinite(sum(map(sum, rows))):
        raise InputError(f"Camera {name}", "holds NaN or infinity", "Pass finite numbers")
    return rows


def _checked_pose(
    name: str, given: Tensor | ArrayLike, axes: str = "y down and z forward"
) -> Tensor:
    subject, pose = f"Camera {name}", _matrix(name, given)
    if pose.shape == (3, 4):
        pose = torch.cat([pose, pose.new_tensor([[0, 0, 0, 1]])])
    if pose.shape != (4, 4):
        raise InputError(subject, f"has shape {tuple(pose.shape)}", "Pass a 4x4 matrix")
    *rows, (x, y, z, one) = _finite_rows(name, pose)
    if max(abs(x), abs(y), abs(z), abs(one - 1)) > 0.01:
        raise InputError(subject, "does not end in the row 0 0 0 1", "Check if it is transposed")
    if fault := rotation_fault([row[:3] for row in rows]):
        remedy = f"Pass a rotation and a translation, with x right, {axes}"
        raise InputError(subject, f"is {fault}", remedy)
    return pose


def _from_opengl(name: str, camera_to_world: Tensor | ArrayLike) -> Tensor:
    pose = _checked_pose(name, camera_to_world, "y up and z backward").double()
    return torch.linalg.inv(pose * pose.new_tensor([1, -1, -1, 1]))


def _checked_end_pose(given: Tensor | ArrayLike, start: Tensor, lens: Lens) -> Tensor:
    if lens == "equirectangular":
        raise InputError("Camera end_pose", "is given for a panorama", "Leave it out")
    end = _checked_pose("end_pose", given)
    trace = np.vdot(*(np.array(pose.tolist())[:3, :3] for pose in (start, end)))
    if (
        degrees := math.degrees(math.acos(np.clip((trace - 1) / 2, -1, 1)))
    ) > _MOST_READOUT_DEGREES:
        cause = f"is turned by {degrees:.0f} degrees, and the most is {_MOST_READOUT_DEGREES}"
        remedy = "Pass the pose as this frame's last row is read, in the same form as the first"
        raise InputError("Camera end_pose", cause, remedy)
    return end


def _checked_distortion(given: Tensor | ArrayLike, lens: Lens) -> Tensor | None:
    """None where it changes nothing."""
    subject = "Camera distortion"
    if lens not in _DISTORTIONS:
        raise InputError(subject, f"is given for an {lens} lens", "Leave it out")
    counts, names = _DISTORTIONS[lens]
    remedy = f"Pass OpenCV's ({names}) for a {lens}"
    terms = _matrix("distortion", given).cpu()
    if terms.squeeze().ndim != 1:
        raise InputError(subject, f"has shape {tuple(terms.shape)}", remedy)
    terms = terms.flatten()
    (values,) = _finite_rows("distortion", terms[None])
    if lens == "pinhole" and len(values) == 14:
        if any(values[12:]):
            raise InputError(subject, "has a tilted sensor, which is not drawn", remedy)
        terms = terms[:12]
    if len(terms) not in counts:
        raise InputError(subject, f"has {len(terms)} coefficients", remedy)
    return terms if terms.requires_grad or any(values) else None


def _panorama_intrinsics(given: Tensor | ArrayLike | None, width: int, height: int) -> Tensor:
    whole = [[width / math.tau, 0, width / 2], [0, height / math.pi, height / 2], [0, 0, 1]]
    K = _checked_intrinsics(np.array(whole) if given is None else given)
    (fx, _, cx), (_, fy, cy), _ = K.tolist()
    if K.requires_grad:
        raise InputError("Camera K", "of a panorama takes no gradient", "Pass None, or detach it")
    if max(max(cx, width - cx) / fx, 2 * max(cy, height - cy) / fy) > 1.0001 * math.pi:
        cause = "takes a panorama beyond 180 degrees to a side or 90 up or down"
        raise InputError("Camera K", cause, "Pass None for the whole sphere")
    return K


def _checked_intrinsics(given: Tensor | ArrayLike | None) -> Tensor:
    remedy = "Pass [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"
    if given is None:
        raise InputError("Camera K", "is None, which only a panorama's may be", remedy)
    K = _matrix("K", given).cpu()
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
