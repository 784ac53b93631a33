"""Both stages in one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import Rendering
from splatkit.raster.blend import Depth, blend
from splatkit.raster.project import Splats, project


@dataclass(frozen=True, eq=False)
class Frame(Rendering):
    """One view of Gaussians: `rgb`, `alpha`, `depth`, and these.

    Attributes:
        features: [H, W, C], the blend of the features asked for; C is 0 without any.
        splats: the projected Gaussians.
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
) -> Frame:
    splats = project(model, camera, sh_degree=sh_degree)
    color = background_color(model, background)
    check_features(model, features)
    if features is not None:
        splats.features = torch.cat([splats.features, features.to(splats.features)], 1)
    return blended_frame(splats, color, depth, absolute_gradients)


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
    color = torch.as_tensor(model.background if background is None else background)
    if color.shape != (3,):
        cause = f"has shape {tuple(color.shape)}"
        raise InputError("background", cause, "Pass red, green and blue")
    return color


def check_features(model: Gaussians, features: Tensor | None) -> None:
    if features is not None and (features.ndim != 2 or len(features) != len(model)):
        remedy = f"Pass one row for each of the {len(model)} Gaussians"
        raise InputError("features", f"have shape {tuple(features.shape)}", remedy)
