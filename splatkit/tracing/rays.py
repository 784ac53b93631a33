"""Tracing any rays that a user brings: of any shape, length and precision, in world coordinates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.raster.blend import Depth, check_depth
from splatkit.raster.render import background_color
from splatkit.tracing.trace import TraceSettings, trace_rays
from splatkit.tracing.tree import order_of

# Takes and returns what `trace_splats` does.
ModelTracer = Callable[[Gaussians, Tensor, Tensor, float, float], Tensor]


@dataclass(frozen=True, eq=False)
class Traced:
    """What rays of shape [..., 3] saw.

    Attributes:
        rgb: [..., 3], in front of the background. Not clamped: it can pass 1.
        alpha: [...].
        distance: [...] along each ray, in world units; 0 where it hit nothing.
    """

    rgb: Tensor
    alpha: Tensor
    distance: Tensor


def trace_splats(
    model: Gaussians,
    origins: Tensor,
    directions: Tensor,
    near: float,
    far: float,
    surfels: bool = False,
) -> Tensor:
    """`trace_rays`, with the tree that the model had last."""
    return trace_rays(
        model, origins, directions, TraceSettings(order_of(model), surfels, near, far)
    )


def trace_world_rays(
    tracer: ModelTracer,
    model: Gaussians,
    origins: Tensor | ArrayLike,
    directions: Tensor | ArrayLike,
    background: Tensor | Sequence[float] | None,
    distance: Depth,
    near: float,
    far: float,
) -> Traced:
    color = background_color(model, background)
    check_depth(distance, "distance")
    if not 0 <= near < far:
        raise InputError("trace", f"near is {near} and far is {far}", "Choose 0 <= near < far")
    origins, directions = (
        _vectors("origins", origins, model),
        _vectors("directions", directions, model),
    )
    try:
        shape = torch.broadcast_shapes(origins.shape, directions.shape)
    except RuntimeError:
        cause = f"have shape {tuple(origins.shape)}, and the directions {tuple(directions.shape)}"
        raise InputError("origins", cause, "Pass one origin, or one for each direction") from None
    if any(model.offset):
        origins = origins.double() - origins.new_tensor(model.offset, dtype=torch.float64)
    origins, directions = (
        v.expand(shape).reshape(-1, 3).T.contiguous() for v in (origins, directions)
    )
    # Dividing by the largest entry first keeps the squares of tiny and huge vectors finite.
    largest = directions.detach().abs().amax(0)
    if not largest.all():
        raise InputError("directions", "hold a vector of length 0", "Give every ray a direction")
    directions = directions / largest
    directions = directions * directions.square().sum(0).rsqrt()

    results = tracer(model, origins.float(), directions.float(), near, far)
    rgb, alpha, accumulated, median = results.split([3, 1, 1, 1])
    if distance == "expected":
        accumulated = accumulated / alpha.clamp_min(1e-10)
    return Traced(
        (rgb + (1 - alpha) * color.to(rgb)[:, None]).T.reshape(shape),
        alpha.view(shape[:-1]),
        (median if distance == "median" else accumulated).view(shape[:-1]),
    )


def _vectors(name: str, value: Tensor | ArrayLike, model: Gaussians) -> Tensor:
    remedy = "Pass finite numbers of shape [..., 3]"
    try:
        vectors = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, float))
    except (TypeError, ValueError) as error:
        raise InputError(name, "are not an array of numbers", remedy) from error
    if vectors.shape[-1:] != (3,):
        raise InputError(name, f"have shape {tuple(vectors.shape)}", remedy)
    if not vectors.isfinite().all():
        raise InputError(name, "hold NaN or infinity", remedy)
    return vectors.to(
        model.device, torch.float64 if vectors.dtype == torch.float64 else torch.float32
    )
