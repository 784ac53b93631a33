"""The first stage for a clip: its Gaussians at one time to 2D splats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.raster import structs
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings

# A clip's colours do not depend on the view, so it has no use for the higher harmonics.
COLUMNS = (*STANDARD_COLUMNS[:-1], *clip.TEMPORAL_COLUMNS)
_CLIP_FIELDS = ("times", "log_durations", "motions", "spins")
_TIME_BYTES = 4


def project_clip(model: Gaussians, camera: Camera, rows: Tensor | None = None) -> Splats:
    """At the camera's time, differentiably in the model's columns and in the camera.

    `rows` is int32 and names no row twice. Only those are read, and there is a splat for each.
    """
    clip.check(model)
    if any(model.offset):
        camera = camera.with_origin(model.offset)
    columns = model.columns()
    inputs = [structs.kernel_input(name, columns[name], model.device) for name in COLUMNS]
    splats, colors = _Project.apply(
        camera, model.antialiased, rows, camera.world_to_camera, camera.K, *inputs
    )
    return Splats(splats, colors, camera.width, camera.height)


def moment_state(
    camera: Camera, origin: Sequence[float] = (0.0, 0.0, 0.0), pose: np.ndarray | None = None
) -> Tensor:
    """The bytes of a CameraState and then of the time, on the host."""
    time = torch.tensor([camera.time or 0.0], dtype=torch.float32).view(torch.uint8)
    return torch.cat([structs.camera_state(camera, origin, pose), time])


def clip_arguments(
    camera: Camera,
    state: Tensor,
    antialiased: bool,
    rows: Tensor | None,
    columns: Sequence[Tensor],
    splats: Tensor,
    colors: Tensor,
) -> Arguments:
    """`columns` are in the order of COLUMNS, and `state` is `moment_state` on their device."""
    settings = ProjectionSettings(antialiased=antialiased, activated=True)
    still, temporal = _parted(columns)
    return Arguments(
        "ProjectClipArguments",
        project=structs.project_arguments(still, camera, state, settings, splats, colors),
        clip=temporal,
        rows=rows,
        time=state[-_TIME_BYTES:].view(torch.float32),
    )


def _parted(columns: Sequence[Tensor]) -> tuple[list[Tensor | None], Arguments]:
    still, temporal = columns[: -len(_CLIP_FIELDS)], columns[-len(_CLIP_FIELDS) :]
    fields = dict(zip(_CLIP_FIELDS, temporal, strict=True))
    return [*still, None], Arguments("ClipColumns", **fields)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        camera: Camera,
        antialiased: bool,
        rows: Tensor | None,
        pose: Tensor,
        K: Tensor,
        *columns: Tensor,
    ) -> tuple[Tensor, Tensor]:
        means = columns[0]
        count = len(means if rows is None else rows)
        splats, colors = means.new_empty(count, SPLAT_FLOATS), means.new_empty(count, 3)
        state = moment_state(camera).to(means.device, non_blocking=True)
        # The outputs themselves would keep their own graph alive.
        outputs = splats.detach(), colors.detach()
        ctx.arguments = clip_arguments(camera, state, antialiased, rows, columns, *outputs)
        ctx.backend, ctx.camera = backend_for(means.device), camera
        ctx.backend.run("project_clip", ctx.arguments)
        ctx.save_for_backward(splats, colors, pose, *columns)
        return splats, colors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_splats: Tensor, d_colors: Tensor) -> tuple[Tensor | None, ...]:
        splats, _, _, *columns = ctx.saved_tensors
        gradients, sums = [torch.zeros_like(column) for column in columns], None
        if any(ctx.needs_input_grad[3:5]):
            sums = splats.new_zeros(constant("CAMERA_GRADIENTS"), dtype=torch.float64)
        still, temporal = _parted(gradients)
        arguments = Arguments(
            "ProjectClipBackwardArguments",
            forward=ctx.arguments,
            splat_gradients=structs.aligned_rows(d_splats),
            color_gradients=d_colors.contiguous(),
            gradients=structs.gaussian_columns(still),
            clip_gradients=temporal,
            camera_gradients=sums,
        )
        ctx.backend.run("project_clip_backward", arguments)
        return None, None, None, *structs.camera_gradients(ctx.camera, sums), *gradients
