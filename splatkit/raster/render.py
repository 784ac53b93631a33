"""Both stages in one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.images import Rendering
from splatkit.raster.blend import (
    Depth,
    absolute_gradients_setter,
    blend,
    blend_planes,
    check_depth,
    split_depth,
)
from splatkit.raster.pictures import Planes, draw_pictures
from splatkit.raster.project import Splats, degree_in_use, project, project_columns
from splatkit.raster.structs import ProjectionSettings
from splatkit.raster.views import Views


@dataclass(frozen=True, eq=False)
class Frame(Rendering):
    """One view of Gaussians: `rgb`, `alpha`, `depth`, and these.

    Attributes:
        features: [H, W, C], the blend of the features asked for; C is 0 without any.
        splats: the projected Gaussians. A batch has each camera's in turn, and a panorama two
            of each Gaussian, for the two sides of its seam.
    """

    features: Tensor
    splats: Splats


def render_view(
    model: Gaussians,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    absolute_gradients: bool = False,
    dilation: float = ProjectionSettings.dilation,
) -> Frame:
    if not camera.is_plain:
        batch = render_batch(
            model,
            [camera],
            background=background,
            depth=depth,
            features=features,
            sh_degree=sh_degree,
            absolute_gradients=absolute_gradients,
            dilation=dilation,
        )
        return only_frame(batch)
    splats = project(model, camera, sh_degree=sh_degree, dilation=dilation)
    color = background_color(model, background)
    check_features(model, features)
    if features is not None:
        splats.features = torch.cat([splats.features, features.to(splats.features)], 1)
    return blended_frame(splats, color, depth, absolute_gradients)


def render_batch(
    model: Gaussians,
    cameras: Sequence[Camera],
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    absolute_gradients: bool = False,
    dilation: float = ProjectionSettings.dilation,
) -> Frame:
    """As `render_view`, of cameras that pass `check_batch`. Planes get a first axis."""
    settings = ProjectionSettings(
        degree_in_use(model, sh_degree), model.antialiased, dilation=dilation
    )
    check_features(model, features)
    columns = [getattr(model, name) for name in STANDARD_COLUMNS]
    if any(model.offset):
        cameras = [camera.with_origin(model.offset) for camera in cameras]

    def splats_of(views: Views) -> Splats:
        splats = project_columns(columns, views, settings)
        if features is not None:
            repeated = features.to(splats.features).repeat(len(views), 1)
            splats.features = torch.cat([splats.features, repeated], 1)
        return splats

    color = background_color(model, background)
    return batch_frame(cameras, splats_of, model.device, color, depth, absolute_gradients)


def batch_frame(
    cameras: Sequence[Camera],
    splats_of: Callable[[Views], Splats],
    device: torch.device,
    color: Tensor,
    depth: Depth,
    absolute_gradients: bool = False,
) -> Frame:
    """As `blended_frame`, for any cameras of a batch."""
    check_depth(depth)
    drawn: list[Splats] = []

    def draw(views: Views) -> Planes:
        drawn.append(splats := splats_of(views))
        behind = torch.nn.functional.pad(color, (0, splats.features.shape[1] - 3))
        report = absolute_gradients_setter(splats) if absolute_gradients else None
        planes = blend_planes(splats, behind, depth, report)
        return Planes(*(planes if splats.pictures > 1 else (plane[None] for plane in planes)))

    image, alpha, median = draw_pictures(cameras, draw, color, device)
    assert alpha is not None
    out = split_depth(image, alpha, drawn[0].features.shape[1], depth if median is None else None)
    depths = median if out.depth is None else out.depth
    assert depths is not None
    return Frame(out.image[..., :3], alpha, depths, out.image[..., 3:], drawn[0])


def only_frame(batch: Frame) -> Frame:
    """Of a batch of one."""
    planes = {name: getattr(batch, name) for name in ("rgb", "alpha", "depth", "features")}
    return replace(batch, **{name: plane.squeeze(0) for name, plane in planes.items()})


def blended_frame(
    splats: Splats, color: Tensor, depth: Depth, absolute_gradients: bool = False
) -> Frame:
    """The splats' first three features are RGB, and `color` [3] lies behind those."""
    if others := splats.features.shape[1] - 3:
        color = torch.nn.functional.pad(color, (0, others))
    out = blend(splats, background=color, depth=depth, absolute_gradients=absolute_gradients)
    if out.depth is None:
        raise InputError("depth", "is None", "Use expected, accumulated or median")
    return Frame(out.image[..., :3], out.alpha, out.depth, out.image[..., 3:], splats)


def background_color(model: Gaussians, background: Tensor | Sequence[float] | None) -> Tensor:
    return checked_background(model.background if background is None else background)


def checked_background(background: Tensor | Sequence[float]) -> Tensor:
    remedy = "Pass red, green and blue"
    try:
        color = torch.as_tensor(background)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError("background", "is not three numbers", remedy) from error
    if color.shape != (3,):
        raise InputError("background", f"has shape {tuple(color.shape)}", remedy)
    return color


def check_features(model: Gaussians, features: Tensor | None) -> None:
    if features is not None and (features.ndim != 2 or len(features) != len(model)):
        remedy = f"Pass one row for each of the {len(model)} Gaussians"
        raise InputError("features", f"have shape {tuple(features.shape)}", remedy)
