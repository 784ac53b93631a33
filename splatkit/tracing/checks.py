"""The distance of the tracer's kernels from their float64 twin."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.raster.checks import relative_error
from splatkit.tracing import reference
from splatkit.tracing.trace import RAY_RESULTS, TraceSettings, trace_rays
from splatkit.tracing.tree import build_order


def sample_rays(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Rays [3, count] that start in and around `sample_model` and point near its middle."""
    origins, targets = torch.randn(2, 3, count, generator=torch.Generator().manual_seed(seed))
    return 1.5 * origins, torch.nn.functional.normalize(0.5 * targets - 1.5 * origins, dim=0)


def tracer_errors(
    model: Gaussians, rays: tuple[Tensor, Tensor], surfels: bool, device: torch.device
) -> dict[str, float]:
    """The relative error of every result and gradient."""
    weights = torch.randn(RAY_RESULTS, rays[0].shape[1], generator=torch.Generator().manual_seed(2))
    found = []
    for where, dtype in ((device, torch.float32), (torch.device("cpu"), torch.float64)):
        given = model.columns() | {"origins": rays[0], "directions": rays[1]}
        leaves = {n: t.to(where, dtype, copy=True).requires_grad_() for n, t in given.items()}
        traced = Gaussians.from_columns({name: leaves[name] for name in model.columns()})
        if dtype == torch.float64:
            results = reference.trace_rays(traced, leaves["origins"], leaves["directions"], surfels)
        else:
            order = build_order(traced.means, traced.log_scales)
            settings = TraceSettings(order, surfels)
            results = trace_rays(traced, leaves["origins"], leaves["directions"], settings)
        (results * weights.to(results)).sum().backward()
        named = {"rgb": results[:3], "alpha": results[3], "distances": results[4:]}
        found.append(named | {f"{n} gradient": t.grad for n, t in leaves.items() if t.numel()})
    return {name: relative_error(found[0][name], twin) for name, twin in found[1].items()}
