"""A radiance field's picture, and the surface that its own viewpoints show, as Gaussians."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.images import Rendering
from splatkit.fields.radiance import RadianceField
from splatkit.fields.samplers import ProposalSampler
from splatkit.raster.render import checked_background

# The light that is left where a depth is taken. A surface is where a field three times as dense
# would have its median.
_MEDIANS = {"expected": 0.5, "accumulated": 0.5, "median": 0.5, "surface": 0.5 ** (1 / 3)}
# Proposals are listed in memory, so these bound it. Marching through occupied cells lists nothing.
_PROPOSALS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
_RAYS_AT_ONCE = {"cpu": 2**16, "cuda": 2**22}
_OPACITY_LOGIT = 1.0
_FRAMING_PIXELS = 10_000


def render_field(
    field: RadianceField,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: str = "expected",
) -> Rendering:
    """Differentiable where the field or the pose asks for it; else the fused kernel draws it."""
    color = checked_background(field.background if background is None else background)
    if depth not in _MEDIANS:
        raise InputError("depth", f"is {depth!r}", "Use expected, accumulated or median")
    device, pixels = field.device, camera.width * camera.height
    at_once = _RAYS_AT_ONCE[device.type]
    if isinstance(field.sampler, ProposalSampler):
        at_once = max(1, _PROPOSALS_AT_ONCE[device.type] // max(field.sampler.counts))
    parts = [
        _trace(
            field, camera, torch.arange(first, min(first + at_once, pixels), device=device), depth
        )
        for first in range(0, pixels, at_once)
    ]
    traced = torch.cat(parts).view(camera.height, camera.width, -1)
    alpha = traced[..., 3]
    return Rendering(
        traced[..., :3] + (1 - alpha[..., None]) * color.to(traced), alpha, traced[..., 4]
    )


def _trace(field: RadianceField, camera: Camera, pixels: Tensor, depth: str) -> Tensor:
    """Colour, opacity and depth, [R, 5]."""
    rays, gains = field.space.rays(camera, pixels)
    traced = field.trace(rays, _MEDIANS[depth])
    color, opacity, distance, median = traced[:, :3], *traced[:, 3:].unbind(1)
    if depth == "expected":
        distance = distance / opacity.clamp_min(1e-6)
    elif depth != "accumulated":
        distance = median
    return torch.cat([color, opacity[:, None], (distance * gains)[:, None]], 1)


@torch.no_grad()
def surface_splats(field: RadianceField, pixels: int) -> Gaussians:
    """About one for each patch of surface that so many pixels in all can tell apart, on the CPU."""
    space, found = field.space, [torch.zeros(0, 7)]
    for camera in field.viewpoints:
        scale = min(1, pixels / len(field.viewpoints) / (camera.width * camera.height)) ** 0.5
        camera = camera.resized(*(max(1, round(s * scale)) for s in (camera.width, camera.height)))
        frame = render_field(field, camera, background=(0, 0, 0), depth="median")
        hits = frame.depth.flatten().nonzero()[:, 0]
        rays, gains = space.rays(camera, hits)
        depths, colors = (
            frame.depth.flatten()[hits],
            (frame.rgb / frame.alpha[..., None]).flatten(0, 1),
        )
        points = space.radius * (rays[:, :3] + (depths / gains)[:, None] * rays[:, 3:6])
        found.append(
            torch.column_stack([points, colors[hits], depths / camera.K[0, 0].item()]).cpu()
        )
    points, colors, footprints = torch.cat(found).split(3, 1)

    # Views overlap, so only one point is kept in each cell of about a pixel's size.
    octaves = footprints.log2().round()
    cells, cell_of = torch.cat([(points / 2**octaves).floor(), octaves], 1).unique(
        dim=0, return_inverse=True
    )
    numbers = torch.arange(len(points))
    kept = numbers.new_zeros(len(cells)).scatter_reduce_(0, cell_of, numbers, "amax")
    return Gaussians(
        means=points[kept],
        log_scales=(0.5 * 2 ** octaves[kept]).log().repeat(1, 3),
        quaternions=torch.eye(1, 4).repeat(len(kept), 1),
        opacity_logits=torch.full((len(kept),), _OPACITY_LOGIT),
        sh0=rgb_to_sh0(colors[kept]),
        sh_rest=torch.zeros(len(kept), 0, 3),
        offset=space.centre,
    )


def frame_field(
    field: RadianceField, cameras: Sequence[Camera], up: Vector | None = None
) -> Framing:
    return frame_model(surface_splats(field, _FRAMING_PIXELS), cameras or field.viewpoints, up=up)
