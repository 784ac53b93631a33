"""Adding traced reflections to a frame of base surfels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.rays import camera_rays
from splatkit.raster.surfels.render import SurfelFrame
from splatkit.tracing.trace import TraceSettings, trace_rays
from splatkit.tracing.tree import order_of

# A pixel with a lower blend weight shows its base colour alone, and costs no ray.
LEAST_BLEND = 0.02
# A reflected ray starts this share of its depth away, since the environment holds surfaces too.
CLEARANCE = 0.01
# Most hits are fainter than this, and training makes up for their absence.
_TOLERANCE = 0.02

# Origins and unit directions [3, R], to the colours [3, R] that they see.
Tracer = Callable[[Tensor, Tensor], Tensor]


def trace_environment(
    environment: Gaussians,
    origins: Tensor,
    directions: Tensor,
    order: Tensor | None = None,
    report: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """A `Tracer`, given its first argument. The last two are as in `TraceSettings`."""
    order = order_of(environment) if order is None else order
    settings = TraceSettings(order, surfels=True, tolerance=_TOLERANCE, report=report)
    return trace_rays(environment, origins, directions, settings)[:3]


def mirrored(directions: Tensor, normals: Tensor) -> Tensor:
    """Unit directions. Both arguments are [3, R], of any length."""
    along = (directions * normals).sum(0) / normals.square().sum(0).clamp_min(1e-12)
    return (directions - 2 * along * normals) * directions.square().sum(0).rsqrt()


def with_reflections(
    frame: SurfelFrame, camera: Camera, background: Tensor, traced: Tensor, tracer: Tracer
) -> SurfelFrame:
    """The blend weights are the frame's first feature, and `traced` [H, W] picks the pixels.

    `camera` is in the coordinates that `tracer` takes.
    """
    pixels = traced.flatten().nonzero()[:, 0]

    def picked(planes: Tensor) -> Tensor:
        return planes.reshape(-1, traced.numel()).index_select(1, pixels)

    rgb = frame.rgb.permute(2, 0, 1)
    starts, sights = map(picked, camera_rays(camera, rgb.device))
    depths, alphas, blends = map(picked, (frame.depth, frame.alpha, frame.features[..., 0]))
    directions = mirrored(sights, picked(frame.normals.permute(2, 0, 1)))
    origins = starts + depths.abs() * (sights + CLEARANCE * directions)
    to_world = torch.linalg.inv(camera.world_to_camera).to(rgb)
    turn, position = to_world[:3, :3], to_world[:3, 3:]
    reflected = tracer(turn @ origins + position, turn @ directions)

    # The background shows through the surface, and takes no part in the blend.
    base = (picked(rgb) - (1 - alphas) * background.to(rgb)[:, None]) / alphas
    shaded = rgb.flatten(1).index_add(1, pixels, blends * (reflected - base))
    return dataclasses.replace(frame, rgb=shaded.view_as(rgb).permute(1, 2, 0))
