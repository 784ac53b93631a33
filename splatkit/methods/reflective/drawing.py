"""Drawing a trained reflective model, whole or a part at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rgb_to_sh0, sh_basis
from splatkit.methods.reflective.highlights import finishes, gains, log_gains, with_highlights
from splatkit.methods.reflective.parts import BLEND, dilation_of, environment_of, has_highlights
from splatkit.methods.reflective.shading import (
    CLEARANCE,
    LEAST_BLEND,
    mirrored,
    trace_environment,
    with_reflections,
)
from splatkit.methods.surface.shapes import normals_of
from splatkit.raster.blend import Depth
from splatkit.raster.render import background_color, check_features
from splatkit.raster.surfels.render import SurfelFrame, render_surfels
from splatkit.tracing.rays import trace_splats

# Its inverse is the cosine below which a surfel counts as edge-on. Rounding grows with it.
_STEEPNESS = 256


def render_reflective(
    model: Gaussians,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
) -> SurfelFrame:
    draw = partial(
        render_surfels,
        model,
        camera,
        background=background,
        sh_degree=sh_degree,
        dilation=dilation_of(model),
    )
    environment = environment_of(model)
    if environment is None:
        return draw(depth=depth, features=features)
    check_features(model, features)
    channels = [model.extras[BLEND].sigmoid()[:, None]]
    channels += [] if features is None else [features]
    channels += [finishes(model)] if has_highlights(model) else []
    frame = draw(features=torch.cat([each.to(model.device, torch.float32) for each in channels], 1))
    local, color = camera.with_origin(model.offset), background_color(model, background)
    if has_highlights(model):
        frame = with_highlights(frame, local, color, frame.alpha > 0, model.shared)
    traced = frame.features[..., 0] > LEAST_BLEND
    frame = with_reflections(frame, local, color, traced, partial(trace_environment, environment))
    depths = frame.depth if depth == "expected" else draw(depth=depth).depth
    return dataclasses.replace(frame, depth=depths, features=frame.features[..., 1:])


def reflection_view(model: Gaussians, camera: Camera) -> SurfelFrame:
    """The traced reflections alone, each times its blend weight."""
    black = dataclasses.replace(model, sh0=torch.full_like(model.sh0, -10))
    return render_reflective(black, camera, background=(0.0, 0.0, 0.0), sh_degree=0)


def base_view(model: Gaussians, camera: Camera) -> SurfelFrame:
    """What the reflections are added to."""
    frame = render_reflective(model, camera)
    return dataclasses.replace(frame, rgb=frame.rgb - reflection_view(model, camera).rgb)


def trace_reflective(
    model: Gaussians, origins: Tensor, directions: Tensor, near: float, far: float
) -> Tensor:
    """A `ModelTracer`. What else is blended takes further passes, in the guise of colours."""
    results = trace_splats(model, origins, directions, near, far, surfels=True)
    environment = environment_of(model)
    if environment is None:
        return results

    def blended(rays: Tensor | slice, values: Tensor, slopes: Tensor | None = None) -> Tensor:
        painted = _painted(model, values, slopes)
        return trace_splats(painted, origins[:, rays], directions[:, rays], near, far, True)[:3]

    if has_highlights(model):
        # Colours are clamped at 0, so the values are raised by a constant, which blends as alpha.
        values = finishes(model)
        floor = values.detach().nan_to_num(0, 0, 0).amin().clamp_max(0) if len(model) else 0
        triples = torch.nn.functional.pad(values - floor, (0, 2)).split(3, 1)
        finish = torch.cat([blended(slice(None), each) for each in triples])[: values.shape[1]]
        lit = gains(log_gains(model.shared, finish + floor * results[3], directions))
        results = torch.cat([results[:3] * lit, results[3:]])
    blends = blended(slice(None), model.extras[BLEND].sigmoid()[:, None].expand(-1, 3))[0]
    rays = (blends > LEAST_BLEND).nonzero()[:, 0]
    base, alphas, distances, _ = results[:, rays].split([3, 1, 1, 1])
    normals = _facing_normals(partial(blended, rays), normals_of(model.quaternions), alphas)
    leaving = mirrored(directions[:, rays], normals)
    points = origins[:, rays] + distances / alphas * (directions[:, rays] + CLEARANCE * leaving)
    change = blends[rays] * (trace_environment(environment, points, leaving) - base / alphas)
    return results.index_add(1, rays, torch.nn.functional.pad(change, (0, 0, 0, 3)))


def _facing_normals(blended: Callable[..., Tensor], normals: Tensor, alphas: Tensor) -> Tensor:
    """[3, R]: the blend of `normals` [N, 3], each turned toward the ray as the rasterizer does.

    Colours are clamped at 0, so a steep slope against the normal blacks out the surfels that a ray
    meets from behind. Less that slope's own share, it leaves the normals of the others.
    """
    slopes = -_STEEPNESS * normals.detach()
    from_the_front = blended(normals, slopes) - blended(torch.zeros_like(normals), slopes)
    from_behind = blended(normals + 1) - alphas - from_the_front
    return from_the_front - from_behind


def _painted(model: Gaussians, values: Tensor, slopes: Tensor | None) -> Gaussians:
    """Along a direction d, each row has the colour `values + slopes . d`. Both are [N, 3]."""
    painted = dataclasses.replace(model.with_sh_degree(0), sh0=rgb_to_sh0(values))
    if slopes is None:
        return painted
    along_axes = sh_basis(torch.eye(3), 1)[:, 1:]
    harmonics = slopes @ along_axes.inverse().T.to(slopes)
    return dataclasses.replace(painted, sh_rest=harmonics[..., None].expand(-1, -1, 3))
