"""The first stage: surfels to splats, each with its plane and its normal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.raster import structs
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS, STANDARD_DILATION, ProjectionSettings

PLANE_FLOATS = constant("PLANE_FLOATS")
# The third scale that the kernels get, whatever is stored. Its square is still a normal float.
FLAT_LOG_SCALE = -40.0
_UNBOUNDED_SIDE = 2**30


@dataclass(eq=False, kw_only=True)
class Surfels(Splats):
    """`features` are RGB, then the normal in the camera's axes, facing it.

    Attributes:
        planes: [N, 4]; see cuda/arguments/surfels.h.
        outlines: [N, 8], splats that enclose the surfels. They are what is binned and sorted.
    """

    planes: Tensor
    outlines: Tensor


def project_surfels(
    model: Gaussians, camera: Camera, sh_degree: int, dilation: float = STANDARD_DILATION
) -> Surfels:
    """Differentiable in the columns, the pose and K. `camera` is a pinhole in the model's frame."""
    columns = [structs.kernel_input(n, getattr(model, n), model.device) for n in STANDARD_COLUMNS]
    settings = ProjectionSettings(sh_degree, model.antialiased, dilation=dilation)
    rows, colors, normals, planes, outlines = _Project.apply(
        camera, settings, camera.world_to_camera, camera.K, *columns
    )
    features = torch.cat([colors, normals], 1)
    return Surfels(rows, features, camera.width, camera.height, planes=planes, outlines=outlines)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        camera: Camera,
        settings: ProjectionSettings,
        pose: Tensor,
        K: Tensor,
        *given: Tensor,
    ) -> tuple[Tensor, ...]:
        means, log_scales = given[0], given[1].clone()
        log_scales[:, 2] = FLAT_LOG_SCALE
        widths = SPLAT_FLOATS, 3, 3, PLANE_FLOATS, SPLAT_FLOATS
        outputs = tuple(means.new_empty(len(means), width) for width in widths)
        # The outputs themselves would keep their own graph alive.
        rows, colors, normals, planes, outlines = map(Tensor.detach, outputs)
        state = structs.camera_state(camera).to(means.device, non_blocking=True)
        columns = [means, log_scales, *given[2:]]
        flat = structs.project_arguments(columns, camera, state, settings, rows, colors).values
        unbounded = flat | {"width": _UNBOUNDED_SIDE, "height": _UNBOUNDED_SIDE}
        ctx.arguments = Arguments(
            "ProjectSurfelsArguments",
            flat=Arguments("ProjectArguments", **unbounded),
            planes=planes,
            normals=normals,
            outlines=outlines,
            width=camera.width,
            height=camera.height,
        )
        ctx.backend, ctx.camera = backend_for(means.device), camera
        ctx.backend.run("project_surfels", ctx.arguments)
        ctx.mark_non_differentiable(outputs[-1])
        ctx.save_for_backward(pose, *given)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_rows: Tensor, d_colors: Tensor, d_normals: Tensor, d_planes: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        _, *columns = ctx.saved_tensors
        gradients = [torch.empty_like(column) for column in columns]
        sums = None
        if any(ctx.needs_input_grad[2:4]):
            sums = d_rows.new_zeros(constant("CAMERA_GRADIENTS"), dtype=torch.float64)
        targets = {"gradients": structs.gaussian_columns(gradients), "camera_gradients": sums}
        splats = Arguments(
            "ProjectBackwardArguments",
            forward=ctx.arguments.values["flat"],
            splat_gradients=structs.aligned_rows(d_rows),
            color_gradients=d_colors.contiguous(),
            accumulate=False,
            **targets,
        )
        planes = Arguments(
            "OrientBackwardArguments",
            forward=ctx.arguments,
            plane_gradients=d_planes.contiguous(),
            normal_gradients=d_normals.contiguous(),
            **targets,
        )
        ctx.backend.project_backward(splats)
        ctx.backend.run("orient_surfels_backward", planes)
        gradients[1][:, 2] = 0  # Adam would make a full step of the least remainder.
        return None, None, *structs.camera_gradients(ctx.camera, sums), *gradients
