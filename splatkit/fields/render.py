"""A radiance field's picture."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.images import Rendering
from splatkit.fields.radiance import RadianceField
from splatkit.fields.samplers import ProposalSampler

# The light that is left where a depth is taken. A surface is where a field three times as dense
# would have its median.
_MEDIANS = {"expected": 0.5, "accumulated": 0.5, "median": 0.5, "surface": 0.5 ** (1 / 3)}
# Proposals are listed in memory, so these bound it. Marching through occupied cells lists nothing.
_PROPOSALS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
_RAYS_AT_ONCE = {"cpu": 2**16, "cuda": 2**22}


def render_field(
    field: RadianceField,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: str = "expected",
) -> Rendering:
    """Differentiable where the field or the pose asks for it; else the fused kernel draws it."""
    color = torch.as_tensor(field.background if background is None else background)
    if color.shape != (3,):
        raise InputError(
            "background", f"has shape {tuple(color.shape)}", "Pass red, green and blue"
        )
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
