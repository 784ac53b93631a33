"""Both stages in one call, and the two losses that make surfels into a surface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.rays import camera_rays
from splatkit.raster.blend import Depth, check_depth
from splatkit.raster.project import Splats, degree_in_use
from splatkit.raster.render import Frame, background_color, check_features, render_view
from splatkit.raster.structs import STANDARD_DILATION
from splatkit.raster.surfels.blend import DEPTH_CHANNELS, blend_surfels
from splatkit.raster.surfels.project import FLAT_LOG_SCALE, project_surfels


@dataclass(frozen=True, eq=False)
class SurfelFrame(Frame):
    """`depth` is where each pixel's ray meets the surfels.

    Attributes:
        normals: [H, W, 3] in the camera's axes. They are blended like colours, so they are
            shorter than 1 where alpha is, and where surfels disagree.
        distortion: [H, W], the sum over pairs of surfels of both weights times the squared
            difference of their inverse depths.
    """

    normals: Tensor
    distortion: Tensor


def render_surfels(
    model: Gaussians,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    absolute_gradients: bool = False,
    dilation: float = STANDARD_DILATION,
) -> SurfelFrame:
    """As `render_view`. Images are views of planar tensors, on which torch is much faster.

    `dilation` is the variance of the low-pass filter, in square pixels.
    """
    color, degree = background_color(model, background), degree_in_use(model, sh_degree)
    check_features(model, features)
    check_depth(depth)
    local = camera.with_origin(model.offset) if any(model.offset) else camera
    splats: Splats
    if camera.is_pinhole:
        splats = project_surfels(model, local, degree, dilation)
        if features is not None:
            splats.features = torch.cat([splats.features, features.to(splats.features)], 1)
        sums, alpha, median = blend_surfels(splats, depth == "median", absolute_gradients)
    else:
        flat = _render_flat(model, local, degree, features, depth, absolute_gradients, dilation)
        splats, alpha, median = flat.splats, flat.alpha, flat.depth if depth == "median" else None
        sums = torch.cat([plane.permute(2, 0, 1) for plane in (flat.rgb, flat.features)])
    widths = [3, 3, len(sums) - 6 - DEPTH_CHANNELS, *[1] * DEPTH_CHANNELS]
    rgb, normals, blended, summed, inverse, inverse_square = sums.split(widths)
    if median is not None:
        summed = median
    elif depth == "expected":
        summed = summed / alpha.clamp_min(1e-10)
    return SurfelFrame(
        rgb=torch.addcmul(rgb, 1 - alpha, color.to(rgb)[:, None, None]).permute(1, 2, 0),
        alpha=alpha,
        depth=summed.view_as(alpha),
        features=blended.permute(1, 2, 0),
        splats=splats,
        normals=normals.permute(1, 2, 0),
        distortion=(alpha * inverse_square - inverse * inverse).view_as(alpha),
    )


def normal_inconsistency(frame: SurfelFrame, camera: Camera) -> Tensor:
    """[H - 2, W - 2]: the blend of 1 - cosine between each surfel's normal and the depth map's."""
    x, y, _ = camera_rays(camera, frame.depth.device)[1]
    x, y = x[1:-1, 1:-1], y[1:-1, 1:-1]
    # Inverse depth is linear on a plane, so its differences give a plane's normal exactly.
    inverse = 1 / torch.where(frame.depth > 0, frame.depth, torch.inf)
    fx, fy, _, _ = camera.intrinsics
    along_x = (inverse[1:-1, :-2] - inverse[1:-1, 2:]) * (fx / 2)
    along_y = (inverse[:-2, 1:-1] - inverse[2:, 1:-1]) * (fy / 2)
    along_z = -(inverse[1:-1, 1:-1] + x * along_x + y * along_y)
    length = (along_x * along_x + along_y * along_y + along_z * along_z).clamp_min(1e-30).sqrt()
    nx, ny, nz = frame.normals.permute(2, 0, 1)[:, 1:-1, 1:-1]
    return frame.alpha[1:-1, 1:-1] - (nx * along_x + ny * along_y + nz * along_z) / length


def _render_flat(
    model: Gaussians,
    camera: Camera,
    degree: int,
    features: Tensor | None,
    depth: Depth,
    absolute_gradients: bool,
    dilation: float,
) -> Frame:
    """As thin 3D Gaussians over black, for any camera. Each then has the depth of its centre.

    The frame's features are the channels that `blend_surfels` has after the colours.
    """
    log_scales = torch.nn.functional.pad(model.log_scales[:, :2], (0, 1), value=FLAT_LOG_SCALE)
    pose = camera.world_to_camera.to(model.device, torch.float32)
    normals = quaternion_to_matrix(model.quaternions)[..., 2].to(pose) @ pose[:3, :3].T
    points = model.means.to(pose) @ pose[:3, :3].T + pose[:3, 3]
    away = normals[:, 2] if camera.lens == "orthographic" else (normals * points).sum(1)
    depths = points.norm(dim=1, keepdim=True) if camera.lens == "equirectangular" else points[:, 2:]
    inverse = 1 / torch.where(depths > 0, depths, torch.inf)
    channels = [torch.where(away[:, None] > 0, -normals, normals).nan_to_num()]
    channels += [] if features is None else [features.to(pose)]
    return render_view(
        replace(model, log_scales=log_scales, offset=(0.0, 0.0, 0.0)),
        camera,
        background=(0.0, 0.0, 0.0),
        depth="median" if depth == "median" else "accumulated",
        features=torch.cat([*channels, depths, inverse, inverse * inverse], 1),
        sh_degree=degree,
        absolute_gradients=absolute_gradients,
        dilation=dilation,
    )
