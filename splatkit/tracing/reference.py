"""The tracer in plain torch, in any precision: every ray against every Gaussian."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import sh_basis
from splatkit.raster.reference import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE


def trace_rays(
    model: Gaussians,
    origins: Tensor,
    directions: Tensor,
    surfels: bool,
    near: float = 0.0,
    far: float = math.inf,
    tolerance: float = 0.0,
) -> Tensor:
    """Rays [3, R] to results [6, R], as `splatkit.tracing.trace.trace_rays` gives them."""
    axes = quaternion_to_matrix(model.quaternions)
    o = torch.einsum("rni,nij->rnj", origins.T[:, None] - model.means, axes) / model.scales
    d = torch.einsum("ir,nij->rnj", directions, axes) / model.scales
    if surfels:
        parallel = d[..., 2] == 0
        distances = torch.where(parallel, -1, -o[..., 2] / torch.where(parallel, 1, d[..., 2]))
    else:
        distances = -(o * d).sum(-1) / d.square().sum(-1)
    points = (o + distances[..., None] * d)[..., : 2 if surfels else 3]
    alphas = (model.opacities * torch.exp(-points.square().sum(-1) / 2)).clamp_max(MAX_ALPHA)
    alphas = alphas * (
        (alphas >= max(MIN_ALPHA, tolerance)) & (distances >= near) & (distances < far)
    )

    # Distances that single precision cannot tell apart are ties, which go by row.
    order = distances.float().argsort(dim=1, stable=True)
    behind = torch.cumprod(1 - alphas.gather(1, order), 1).gather(1, order.argsort(1))
    ahead = behind / (1 - alphas)
    weights = alphas * ahead * ((behind > MIN_TRANSMITTANCE) & (ahead >= tolerance))
    is_median = (ahead > 0.5) & (behind <= 0.5) & (weights > 0)

    basis = sh_basis(torch.nn.functional.normalize(directions.T), model.sh_degree)
    coefficients = torch.cat([model.sh0[:, None], model.sh_rest], 1)
    colors = (torch.einsum("rk,nkc->crn", basis, coefficients) + 0.5).clamp_min(0)
    sums = torch.stack([weights, weights * distances, is_median * distances])
    return torch.cat([weights * colors, sums]).sum(-1)
