"""A reflective model as plain splats, with its reflections fitted into their harmonics.

It needs no cameras and leaves highlights out. `training/baking.py` goes on from here.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import sh_basis
from splatkit.core.transforms import even_directions
from splatkit.methods.reflective.parts import BLEND, environment_of
from splatkit.methods.reflective.shading import CLEARANCE, LEAST_BLEND, mirrored, trace_environment
from splatkit.methods.surface.shapes import normals_of
from splatkit.tracing.tree import build_order

_DIRECTIONS = 128
_ROWS_AT_ONCE = 8192
# Only the front is fitted. This keeps the higher harmonics from growing large behind it.
_DAMPING = 1e-3


@torch.no_grad()
def baked(model: Gaussians) -> Gaussians:
    plain = dataclasses.replace(model, extras={}, shared={}, method="splats")
    environment = environment_of(model)
    if environment is None or not len(model):
        return plain
    model = model.map_columns(Tensor.float)
    order = build_order(environment.means, environment.log_scales)
    sights = even_directions(_DIRECTIONS).to(model.means)
    basis = sh_basis(sights, model.sh_degree)
    products = (basis[:, :, None] * basis[:, None]).flatten(1)
    damping = _DAMPING * (torch.arange(basis.shape[1]) > 0).to(basis).diag()
    # The model's own size stands in for the depth at which it was seen.
    size = (model.means - model.means.nanmedian(0).values).norm(dim=1).nanmedian()

    coefficients = torch.cat([model.sh0[:, None], model.sh_rest], 1)
    blends = model.extras[BLEND].sigmoid()
    for rows in ((blends > LEAST_BLEND) & model.finite_rows()).nonzero()[:, 0].split(_ROWS_AT_ONCE):
        normals = normals_of(model.quaternions[rows])
        weights = (-normals @ sights.T).clamp_min(0)
        row, sight = weights.nonzero().unbind(1)
        directions = mirrored(sights[sight].T, normals[row].T)
        origins = model.means[rows[row]].T + 4 * CLEARANCE * size * directions
        colors = weights.new_zeros(*weights.shape, 3)
        colors[row, sight] = trace_environment(environment, origins, directions, order).T
        base = (basis @ coefficients[rows] + 0.5).clamp_min(0)
        colors = torch.lerp(base, colors, blends[rows, None, None])
        coefficients[rows] = _fitted(colors - 0.5, weights, basis, products, damping)
    coefficients = coefficients.to(plain.sh0)
    return dataclasses.replace(plain, sh0=coefficients[:, 0], sh_rest=coefficients[:, 1:])


def _fitted(
    colors: Tensor, weights: Tensor, basis: Tensor, products: Tensor, damping: Tensor
) -> Tensor:
    """Weighted least squares for each row: colours [N, D, 3] to coefficients [N, K, 3]."""
    weights = weights / weights.sum(1, keepdim=True)
    normal_matrices = (weights @ products).unflatten(1, damping.shape) + damping
    return torch.linalg.solve(normal_matrices, basis.T @ (colors * weights[..., None]))
