"""The first stage: 3D Gaussians to 2D splats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.raster import structs
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings


@dataclass(eq=False)
class Splats:
    """Gaussians as one camera sees them. The row of a culled Gaussian is all zeros.

    Attributes:
        rows: [N, 8]: x and y in pixels, the conic (xx, xy, yy), opacity, depth, radius in pixels.
        features: [N, C], what is blended. `project` fills in RGB.
        absolute_gradients: [N, 2], the sum over pixels of each pixel's absolute gradient to x and
            y. The backward pass of `blend` sets it on request.
    """

    rows: Tensor
    features: Tensor
    width: int
    height: int
    absolute_gradients: Tensor | None = None

    @property
    def visible(self) -> Tensor:
        return self.rows[:, constant("SPLAT_OPACITY")] > 0

    def set_gradients(self, rows: Tensor, features: Tensor, absolute: Tensor | None = None) -> None:
        """Leave them where autograd would."""
        self.rows.grad, self.features.grad, self.absolute_gradients = rows, features, absolute

    @property
    def depths(self) -> Tensor:
        return self.rows[:, constant("SPLAT_DEPTH")]


def project(model: Gaussians, camera: Camera, *, sh_degree: int | None = None) -> Splats:
    """Project and colour a model, differentiably in its columns and in the camera's pose and K.

    `camera` is in world coordinates. `sh_degree` leaves out the harmonics above it.
    """
    degree = degree_in_use(model, sh_degree)
    if any(model.offset):
        camera = camera.with_origin(model.offset)
    columns = [getattr(model, name) for name in STANDARD_COLUMNS]
    return project_columns(columns, camera, ProjectionSettings(degree, model.antialiased))


def degree_in_use(model: Gaussians, sh_degree: int | None) -> int:
    if sh_degree not in (None, *range(model.sh_degree + 1)):
        remedy = f"Choose 0 to {model.sh_degree}, the model's degree"
        raise InputError("sh_degree", f"is {sh_degree}", remedy)
    return model.sh_degree if sh_degree is None else sh_degree


def project_columns(
    columns: Sequence[Tensor], camera: Camera, settings: ProjectionSettings
) -> Splats:
    """`columns` are in the order of STANDARD_COLUMNS. Without the last two there are no colours."""
    device = columns[0].device
    named = zip(STANDARD_COLUMNS, columns, strict=False)
    inputs = [structs.kernel_input(name, column, device) for name, column in named]
    rows, colors = _Project.apply(camera, settings, camera.world_to_camera, camera.K, *inputs)
    return Splats(rows, colors, camera.width, camera.height)


def _padded(columns: Sequence[Tensor]) -> list[Tensor | None]:
    return [*columns, *[None] * (len(STANDARD_COLUMNS) - len(columns))]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        camera: Camera,
        settings: ProjectionSettings,
        pose: Tensor,
        K: Tensor,
        *columns: Tensor,
    ) -> tuple[Tensor, Tensor]:
        means, colored = columns[0], len(columns) == len(STANDARD_COLUMNS)
        rows = means.new_empty(len(means), SPLAT_FLOATS)
        colors = means.new_empty(len(means), 3 if colored else 0)
        state = structs.camera_state(camera).to(means.device, non_blocking=True)
        # The outputs themselves would keep their own graph alive.
        outputs = rows.detach(), colors.detach() if colored else None
        ctx.arguments = structs.project_arguments(
            _padded(columns), camera, state, settings, *outputs
        )
        ctx.backend, ctx.camera = backend_for(means.device), camera
        ctx.backend.project(ctx.arguments)
        ctx.save_for_backward(rows, colors, pose, *columns)
        return rows, colors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_colors: Tensor) -> tuple[Tensor | None, ...]:
        rows, _, _, *columns = ctx.saved_tensors
        gradients = [torch.empty_like(column) for column in columns]
        sums = None
        if any(ctx.needs_input_grad[2:4]):
            sums = rows.new_zeros(constant("CAMERA_GRADIENTS"), dtype=torch.float64)
        arguments = Arguments(
            "ProjectBackwardArguments",
            forward=ctx.arguments,
            splat_gradients=structs.aligned_rows(d_rows),
            color_gradients=d_colors.contiguous(),
            gradients=structs.gaussian_columns(_padded(gradients)),
            camera_gradients=sums,
            accumulate=False,
        )
        ctx.backend.project_backward(arguments)
        return None, None, *structs.camera_gradients(ctx.camera, sums), *gradients
