"""Highlights: the blurred reflection of a few distant lights, on rough or embossed surfaces.

Such a surface shows no picture to trace. It glints where some facet faces halfway between a light
and the eye, and a surfel's shape tells which facets it has: those across its long axes. So a round
surfel has a round highlight, and one that lies along a ridge shines wherever the half vector is
across the ridge (Kajiya and Kay, 1989). Highlights multiply the base colour, which tints them as
a metal does.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.rays import camera_rays
from splatkit.core.transforms import LIGHT_DIRECTIONS, even_directions
from splatkit.methods.reflective.parts import (
    GLOSS,
    LIGHT_COLORS,
    LIGHT_SHARPNESS,
)
from splatkit.raster.surfels.render import SurfelFrame

# The six entries of a symmetric matrix, and the gloss.
FINISH_CHANNELS = 7
_FIRST_SHARPNESS = 30.0
# The power of a surfel's axes, by which a slightly long one already counts as a ridge.
_ELONGATION = 2
# Added to the squared length of a half vector, which is 0 for a light straight ahead.
_SOFTENING = 0.05
_LEAST_EXPONENT, _MOST_LOG_GAIN = -20.0, 3.0
_RAYS_AT_ONCE = 2**18


def dark_lights(count: int, device: torch.device) -> dict[str, Tensor]:
    """Shared tensors for lights all round, which change nothing yet."""
    return {
        LIGHT_DIRECTIONS: even_directions(count).to(device, torch.float32).contiguous(),
        LIGHT_SHARPNESS: torch.full((count,), math.log(_FIRST_SHARPNESS), device=device),
        LIGHT_COLORS: torch.zeros(count, 3, device=device),
    }


def finishes(model: Gaussians) -> Tensor:
    """[N, 7], to blend: a covariance along each surfel's axes, the longer as 1, and its gloss."""
    with torch.no_grad():  # The photos' detail decides the shapes.
        sizes = model.log_scales[:, :2].float().T.contiguous()
        lengths = ((sizes - sizes.amax(0)) * _ELONGATION).exp()
        rotations = quaternion_to_matrix(model.quaternions.float())
        axes = rotations[..., :2].permute(1, 2, 0).contiguous() * lengths
        covariances = _products(axes).sum(1)
    return torch.cat([covariances.T, model.extras[GLOSS][:, None].float()], 1)


def log_gains(lights: Mapping[str, Tensor], finish: Tensor, sights: Tensor) -> Tensor:
    """[3, R]: what the lights do to colours, of blended `finishes` [7, R] seen along [3, R]."""
    sights = sights * sights.square().sum(0).rsqrt()
    if sights.shape[1] <= _RAYS_AT_ONCE:
        return _log_gains(lights, finish, sights)
    # Each ray has a value for each light, which is too much to keep for a large photo.
    parts = zip(finish.split(_RAYS_AT_ONCE, 1), sights.split(_RAYS_AT_ONCE, 1), strict=True)
    return torch.cat([checkpoint(_log_gains, lights, *p, use_reentrant=False) for p in parts], 1)


def gains(logarithms: Tensor) -> Tensor:
    return logarithms.clamp(-_MOST_LOG_GAIN, _MOST_LOG_GAIN).exp()


def with_highlights(
    frame: SurfelFrame,
    camera: Camera,
    background: Tensor,
    shown: Tensor,
    lights: Mapping[str, Tensor],
    ignore_exposure: bool = False,
) -> SurfelFrame:
    """The frame's last features are its `finishes`, which it loses.

    Args:
        shown: [H, W], the pixels to shade.
        ignore_exposure: pass no gradient for the frame's mean gain. A light could otherwise learn
            the exposure of the one photo that it shines in.
    """
    pixels = shown.flatten().nonzero()[:, 0]

    def picked(planes: Tensor) -> Tensor:
        return planes.reshape(-1, shown.numel()).index_select(1, pixels)

    rgb, features = frame.rgb.permute(2, 0, 1), frame.features.permute(2, 0, 1)
    others, finish = features.split([len(features) - FINISH_CHANNELS, FINISH_CHANNELS])
    sights = camera.world_to_camera[:3, :3].T.to(rgb) @ picked(camera_rays(camera, rgb.device)[1])
    logarithms = log_gains(lights, picked(finish), sights)
    if ignore_exposure:
        mean = logarithms.mean(1, keepdim=True)
        logarithms = logarithms - (mean - mean.detach())
    base = picked(rgb) - (1 - picked(frame.alpha)) * background.to(rgb)[:, None]
    shaded = rgb.flatten(1).index_add(1, pixels, base * (gains(logarithms) - 1))
    return dataclasses.replace(
        frame, rgb=shaded.view_as(rgb).permute(1, 2, 0), features=others.permute(1, 2, 0)
    )


def _log_gains(lights: Mapping[str, Tensor], finish: Tensor, sights: Tensor) -> Tensor:
    """A light counts by exp(-sharpness h'Ch), for the covariance C and the unit half vector h.

    With h along light - sight, that expands into one matrix product for all lights and rays.
    """
    towards = torch.nn.functional.normalize(lights[LIGHT_DIRECTIONS].float())
    xx, yy, zz, xy, xz, yz, gloss = finish
    x, y, z = sights
    bent = [xx * x + xy * y + xz * z, xy * x + yy * y + yz * z, xz * x + yz * y + zz * z]
    along_sight = bent[0] * x + bent[1] * y + bent[2] * z
    of_rays = torch.stack([xx, yy, zz, 2 * xy, 2 * xz, 2 * yz, *bent, along_sight])
    of_lights = torch.cat(
        [_products(towards.T).T, -2 * towards, torch.ones_like(towards[:, :1])], 1
    )
    of_lights = of_lights * -lights[LIGHT_SHARPNESS].float().exp()[:, None]
    squared_lengths = torch.addmm(sights.new_tensor(2 + _SOFTENING), towards, sights, alpha=-2)
    lobes = (of_lights @ of_rays / squared_lengths).clamp_min(_LEAST_EXPONENT).exp()
    return gloss * (lights[LIGHT_COLORS].float().T @ lobes)


def _products(vectors: Tensor) -> Tensor:
    """[3, ...] to [6, ...]: the entries of each vector's outer product with itself."""
    x, y, z = vectors
    return torch.stack([x * x, y * y, z * z, x * y, x * z, y * z])
