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
from splatkit.raster.views import Views


@dataclass(eq=False)
class Splats:
    """Gaussians as one camera sees them. The row of a culled Gaussian is all zeros.

    Attributes:
        rows: [N, 8]: x and y in pixels, the conic (xx, xy, yy), opacity, depth, radius in pixels.
        features: [N, C], what is blended. `project` fills in RGB.
        absolute_gradients: [N, 2], the sum over pixels of each pixel's absolute gradient to x and
            y. The backward pass of `blend` sets it on request.
        order: [N, 1], what they are sorted by where that is not their depth, as for a wide fisheye.
        pictures: how many they are for. Each of a batch's pictures has an equal run of the rows.
    """

    rows: Tensor
    features: Tensor
    width: int
    height: int
    absolute_gradients: Tensor | None = None
    order: Tensor | None = None
    pictures: int = 1

    @property
    def visible(self) -> Tensor:
        return self.rows[:, constant("SPLAT_OPACITY")] > 0

    def set_gradients(self, rows: Tensor, features: Tensor, absolute: Tensor | None = None) -> None:
        """Leave them where autograd would."""
        self.rows.grad, self.features.grad, self.absolute_gradients = rows, features, absolute

    @property
    def depths(self) -> Tensor:
        return self.rows[:, constant("SPLAT_DEPTH")]


def project(
    model: Gaussians,
    camera: Camera,
    *,
    sh_degree: int | None = None,
    dilation: float = ProjectionSettings.dilation,
) -> Splats:
    """Project and colour a model, differentiably in its columns and in the camera's pose and K.

    `camera` is in world coordinates. `sh_degree` leaves out the harmonics above it, and
    `dilation` is the variance that each splat gains on screen, in square pixels.
    """
    if camera.lens == "equirectangular":
        cause = "was given a panorama, which is drawn in three parts"
        raise InputError("project", cause, "Use splatkit.render")
    degree = degree_in_use(model, sh_degree)
    if any(model.offset):
        camera = camera.with_origin(model.offset)
    columns = [getattr(model, name) for name in STANDARD_COLUMNS]
    return project_columns(
        columns, camera, ProjectionSettings(degree, model.antialiased, dilation=dilation)
    )


def degree_in_use(model: Gaussians, sh_degree: int | None) -> int:
    if sh_degree not in (None, *range(model.sh_degree + 1)):
        remedy = f"Choose 0 to {model.sh_degree}, the model's degree"
        raise InputError("sh_degree", f"is {sh_degree}", remedy)
    return model.sh_degree if sh_degree is None else sh_degree


def project_columns(
    columns: Sequence[Tensor], camera: Camera | Views, settings: ProjectionSettings
) -> Splats:
    """`columns` are in the order of STANDARD_COLUMNS. Without the last two there are no colours."""
    device, views = columns[0].device, Views([camera]) if isinstance(camera, Camera) else camera
    named = zip(STANDARD_COLUMNS, columns, strict=False)
    inputs = [structs.kernel_input(name, column, device) for name, column in named]
    views.check_room(len(inputs[0]))
    rows, colors, order = _Project.apply(views, settings, len(inputs), *inputs, *views.tensors())
    return Splats(rows, colors, views.width, views.height, None, order, len(views.cameras))


def _padded(columns: Sequence[Tensor]) -> list[Tensor | None]:
    return [*columns, *[None] * (len(STANDARD_COLUMNS) - len(columns))]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, views: Views, settings: ProjectionSettings, count: int, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`tensors` are `count` columns, and then the views' own."""
        columns, means, colored = tensors[:count], tensors[0], count == len(STANDARD_COLUMNS)
        rows = means.new_empty(len(views) * len(means), SPLAT_FLOATS)
        colors = means.new_empty(len(rows), 3 if colored else 0)
        order = means.new_empty(len(rows), 1) if views.has_order else None
        state = views.state().to(means.device, non_blocking=True)
        # The outputs themselves would keep their own graph alive.
        outputs = rows.detach(), colors.detach() if colored else None, order
        ctx.arguments = views.project_arguments(
            _padded(columns), state, settings, *outputs, view_rows=len(means)
        )
        ctx.backend, ctx.views, ctx.count = backend_for(means.device), views, count
        ctx.backend.project(ctx.arguments)
        ctx.save_for_backward(rows, colors, *tensors)
        if order is not None:
            ctx.mark_non_differentiable(order)
        return rows, colors, order

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_colors: Tensor, _: None) -> tuple[Tensor | None, ...]:
        rows, _, *tensors = ctx.saved_tensors
        gradients = [torch.empty_like(column) for column in tensors[: ctx.count]]
        needed = ctx.needs_input_grad[3 + ctx.count :]
        sums = ctx.views.gradient_sums(rows.device) if any(needed) else None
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
        of_views = [None] * len(needed) if sums is None else ctx.views.gradients(sums)
        return None, None, None, *gradients, *of_views
