"""Filling in the rasterizer's argument structs, for autograd and for the fused step alike."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.status import Status
from splatkit.raster.tally import current_counts

SPLAT_FLOATS = constant("SPLAT_FLOATS")
SSIM_PARTIALS = constant("SSIM_PARTIALS")
CAMERA_BYTES = ctypes.sizeof(struct_type("CameraState"))
_COLUMN_FIELDS = ("means", "scales", "quaternions", "opacities", "sh0", "sh_rest")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# The variance, in square pixels, that standard renderers add to every splat.
STANDARD_DILATION = 0.3


@dataclass(frozen=True)
class ProjectionSettings:
    sh_degree: int = 0
    antialiased: bool = False
    activated: bool = False  # scales and opacities come as they are, not as logarithms and logits
    dilation: float = STANDARD_DILATION
    min_radius: float = 0.0


class Batch(NamedTuple):
    """What ProjectArguments say of several views, and of cameras that are not plain."""

    views: int
    view_rows: int
    optics: Tensor | None = None
    order: Tensor | None = None


class LossWeights(NamedTuple):
    """Of the mean absolute error, of 1 - SSIM and of the mean squared error."""

    l1: float
    ssim: float
    squared: float = 0.0


def kernel_input(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` as contiguous float32, differentiably. It must already be on `device`."""
    if tensor.device != device:
        cause = f"is on {tensor.device}, but the Gaussians are on {device}"
        raise InputError(name, cause, "Move them to one device")
    return tensor.float().contiguous()


def aligned_rows(rows: Tensor) -> Tensor:
    """Splat rows, or their gradients, where kernels can load them 16 bytes at a time."""
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows


def camera_state(
    camera: Camera, origin: Sequence[float] = (0.0, 0.0, 0.0), pose: np.ndarray | None = None
) -> Tensor:
    """The bytes of a CameraState, on the host, for a model that is stored less `origin`.

    `pose` is a 4x4 from the model to the world. The kernels take the camera into the model's own
    axes, scale and all, so no row has to move and the harmonics turn by themselves.
    """
    return camera_arguments(camera, origin, pose).to_tensor()


def camera_arguments(
    camera: Camera, origin: Sequence[float] = (0.0, 0.0, 0.0), pose: np.ndarray | None = None
) -> Arguments:
    rows = camera.world_to_camera.tolist()[:3]
    if pose is not None:
        rows = (rows @ pose).tolist()
    for row in rows:
        row[3] += row[0] * origin[0] + row[1] * origin[1] + row[2] * origin[2]
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    return Arguments(
        "CameraState",
        pose=rows[0] + rows[1] + rows[2],
        position=_position(rows),
        focal=(fx, fy),
        principal=(cx, cy),
        near_plane=max(camera.near, -_LARGEST_FLOAT),
        far_plane=min(camera.far, _LARGEST_FLOAT),
    )


def _position(rows: list[list[float]]) -> list[float]:
    """The point that a pose takes to 0, by Cramer's rule: NumPy's inverse would take 35 µs."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z) = rows
    adjugate = (
        (e * i - f * h, c * h - b * i, b * f - c * e),
        (f * g - d * i, a * i - c * g, c * d - a * f),
        (d * h - e * g, b * g - a * h, a * e - b * d),
    )
    determinant = a * adjugate[0][0] + b * adjugate[1][0] + c * adjugate[2][0]
    return [-(p * x + q * y + r * z) / determinant for p, q, r in adjugate]


def pose_gradient(pose: Tensor, camera_gradients: Tensor) -> Tensor:
    """The gradient of a 4x4 pose, from the kernels' sums for its entries and for its position."""
    sums = camera_gradients.to(pose.device)
    inverse = torch.linalg.inv(pose.detach().double())
    gradient = -torch.outer(inverse[:3].T @ sums[12:15], inverse[:, 3])
    gradient[:3] += sums[:12].view(3, 4)
    return gradient.to(pose.dtype)


def camera_gradients(camera: Camera, sums: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Those of the pose and of K, from the kernels' sums if there are any."""
    if sums is None:
        return None, None
    fx, fy, cx, cy = sums[constant("FOCAL_GRADIENTS") :].tolist()
    d_intrinsics = camera.K.new_tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 0]])
    return pose_gradient(camera.world_to_camera, sums), d_intrinsics


def gaussian_columns(columns: Sequence[Tensor | None]) -> Arguments:
    return Arguments("GaussianColumns", **dict(zip(_COLUMN_FIELDS, columns, strict=True)))


def project_arguments(
    columns: Sequence[Tensor | None],
    camera: Camera,
    state: Tensor,
    settings: ProjectionSettings,
    splats: Tensor,
    colors: Tensor | None,
    batch: Batch | None = None,
) -> Arguments:
    """`columns` are in the order of STANDARD_COLUMNS, and `state` is on their device."""
    if batch is None and not camera.is_plain:
        remedy = "Use a pinhole here; render and Player draw any camera"
        raise InputError(str(camera), "is no plain pinhole or orthographic camera", remedy)
    means = columns[0]
    count = len(splats if batch is None or means is None else means)
    sh_rest = columns[-1]
    return Arguments(
        "ProjectArguments",
        gaussians=gaussian_columns(columns),
        camera=state,
        splats=splats,
        colors=colors,
        tally=current_counts(splats.device),
        count=count,
        **(batch or Batch(1, count))._asdict(),
        width=camera.width,
        height=camera.height,
        lens=constant(f"LENS_{camera.lens.upper()}"),
        sh_degree=settings.sh_degree,
        rest_floats=0 if sh_rest is None else 3 * sh_rest.shape[1],
        activated=settings.activated,
        antialiased=settings.antialiased,
        dilation=settings.dilation,
        min_radius=settings.min_radius,
    )


def blend_arguments(
    splats: Tensor,
    features: Tensor,
    background: Tensor | None,
    image: Tensor,
    alpha: Tensor,
    median_splats: Tensor | None = None,
    order: Tensor | None = None,
) -> Arguments:
    """An `image` with one more channel than `features` gets the accumulated depth there.

    That of a batch has a first axis of views.
    """
    *views, height, width, channels = image.shape
    return Arguments(
        "BlendArguments",
        splats=splats,
        features=features,
        order=order,
        background=background,
        image=image,
        alpha=alpha,
        median_splats=median_splats,
        count=len(splats),
        views=views[0] if views else 1,
        width=width,
        height=height,
        feature_count=features.shape[1],
        with_depth=channels - features.shape[1],
    )


def loss_arguments(
    image: Tensor,
    photo: Photo,
    background: Tensor,
    weights: Tensor,
    status: Status,
    gradients: Tensor | None,
    partials: Tensor | None,
    *,
    targets: Tensor | None = None,
    curvatures: Tensor | None = None,
    error_floor: float = 1.0,
    scale: float = 1.0,
) -> Arguments:
    """
    Args:
        weights: LossWeights, on the device.
        partials: scratch, SSIM_PARTIALS times the image's size. It goes with `gradients`.
    """
    return Arguments(
        "LossArguments",
        image=image,
        photo=photo.rgb,
        photo_alpha=photo.alpha,
        mask=photo.mask,
        background=background,
        targets=targets,
        weights=weights,
        partials=partials,
        gradients=gradients,
        curvatures=curvatures,
        status=status.tensor,
        width=image.shape[1],
        height=image.shape[0],
        channels=image.shape[2],
        scale=scale,
        error_floor=error_floor,
    )
