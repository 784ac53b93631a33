"""The distance of the products with J from a dense Jacobian of the float64 twin."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.kernels.backend import backend_for
from splatkit.raster import reference
from splatkit.raster.buffers import Buffers
from splatkit.raster.checks import relative_error
from splatkit.raster.jacobian import BlendJacobian, ProjectionJacobian
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings


def dense_jacobian(model: Gaussians, camera: Camera, background: Tensor) -> list[Tensor]:
    """For each standard column, [H * W * 3, the column's values], by autograd in float64."""
    leaves = model.map_columns(lambda column: column.detach().cpu().double()).requires_grad_()
    columns = [getattr(leaves, name) for name in STANDARD_COLUMNS]
    rows, colors = reference.project(leaves, camera)
    splats = torch.cat([rows[:, :6], colors], 1)
    # A splat depends on its own Gaussian alone, so one pass serves all rows.
    by_column = [
        torch.autograd.grad(entry, columns, retain_graph=True, materialize_grads=True)
        for entry in splats.sum(0)
    ]

    # Likewise, one pass serves all pixels if each has its own copy of the splats.
    own = splats.detach().expand(camera.height, camera.width, -1, -1).clone().requires_grad_()
    depths = rows[:, 6].detach()
    weights = reference.weights_of(own[..., :6], depths, camera.width, camera.height)
    image = (weights[..., None] * own[..., 6:]).sum(2) + (1 - weights.sum(2))[
        ..., None
    ] * background
    by_splat = torch.stack(
        [torch.autograd.grad(channel, own, retain_graph=True)[0] for channel in image.sum((0, 1))],
        2,
    ).flatten(0, 2)
    return [
        torch.einsum("pnk,kn...->pn...", by_splat, torch.stack(entries)).flatten(1)
        for entries in zip(*by_column, strict=True)
    ]


def jacobian_errors(model: Gaussians, camera: Camera, device: torch.device) -> dict[str, float]:
    """The relative errors of J v, Jᵀu and the diagonal, column by column, and of their duality."""
    generator = torch.Generator().manual_seed(4)
    size, background = (camera.height, camera.width), torch.tensor([0.2, 0.5, 0.9])
    u, weights = (draw(*size, 3, generator=generator) for draw in (torch.randn, torch.rand))
    columns = [getattr(model, name).to(device) for name in STANDARD_COLUMNS]
    v = [torch.randn(column.shape, generator=generator).to(device) for column in columns]

    def zeros() -> list[Tensor]:
        return [torch.zeros_like(column) for column in columns]

    scratch, settings = Buffers(device), ProjectionSettings(model.sh_degree, model.antialiased)
    splats, colors = scratch("splats", len(model), SPLAT_FLOATS), scratch("colors", len(model), 3)
    rows = ProjectionJacobian(columns, camera, settings, splats, colors)
    frame = scratch("image", *size, 3), scratch("alpha", *size)
    blender = backend_for(device).blender()
    pixels = BlendJacobian(splats, colors, background.to(device), *frame, blender)

    def times(direction: Sequence[Tensor]) -> Tensor:
        return pixels.image_tangents(rows.tangents(direction, scratch), None, scratch)

    transposed, diagonal = zeros(), zeros()
    rows.add_gradients(*pixels.gradients(u.to(device), None, scratch), transposed)
    rows.add_diagonal(pixels.curvatures(weights.to(device), scratch), diagonal)

    terms = torch.cat([(a.double() * b).flatten() for a, b in zip(v, transposed, strict=True)])
    gap = (times(v).cpu().double() * u).sum() - terms.sum().cpu()
    errors = {"<Jv, u> - <v, J^T u>": abs(gap.item()) / terms.norm().item()}
    dense = dense_jacobian(model, camera, background)
    for index, (name, part) in enumerate(zip(STANDARD_COLUMNS, dense, strict=True)):
        if not part.numel():
            continue
        alone = zeros()
        alone[index] = v[index]
        found_and_expected = {
            "J v": (times(alone), part @ v[index].cpu().double().flatten()),
            "J^T u": (transposed[index], u.double().flatten() @ part),
            "diagonal": (diagonal[index], weights.double().flatten() @ part.square()),
        }
        for product, (found, expected) in found_and_expected.items():
            errors[f"{name} {product}"] = relative_error(found.flatten(), expected)
    return errors
