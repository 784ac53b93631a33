"""The second stage: surfels to planes of features and of depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.kernels.arguments import Arguments, constant
from splatkit.raster.blend import (
    Report,
    absolute_gradients_setter,
    blend_all,
    blend_whole,
    workspaces,
)
from splatkit.raster.project import Splats
from splatkit.raster.surfels.project import PLANE_FLOATS, Surfels

DEPTH_CHANNELS = constant("DEPTH_CHANNELS")
_SUMS = constant("SURFEL_SUMS")


def blend_surfels(
    surfels: Surfels, median: bool, absolute_gradients: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns sums [C + 3, H, W], alpha [H, W], and on request the median depth [H, W].

    The sums are weighted: of the C features, and of the depth at which the pixel's ray meets each
    surfel, its inverse and that squared.
    """
    keep = absolute_gradients_setter(surfels) if absolute_gradients else None

    def draw(own: Splats, report: Report | None) -> list[Tensor]:
        assert isinstance(own, Surfels)
        inputs = own.rows, own.planes, own.features.float().contiguous(), own.outlines
        sums, alpha, medians = _Blend.apply(*inputs, (own.height, own.width), median, report)
        depths = [_depth_of(own, medians.long())] if median else []
        return [sums.permute(1, 2, 0), alpha, *depths]

    sums, alpha, *depths = blend_all(surfels, draw, keep)
    return sums.permute(2, 0, 1).contiguous(), alpha.contiguous(), depths[0] if median else None


def _depth_of(surfels: Surfels, chosen: Tensor) -> Tensor:
    """Where each pixel's ray meets the surfel `chosen` [H, W] for it; 0 where that is -1."""
    table = torch.cat([surfels.rows[:, :2], surfels.depths[:, None], surfels.planes], 1)
    table = torch.cat([table, table.new_tensor([[0, 0, 0, 0, 0, 1, 1]])])
    x, y, depth, per_x, per_y, least, most = table[chosen].unbind(-1)
    rows, columns = (torch.arange(side).to(table) + 0.5 for side in chosen.shape)
    nearness = 1 + per_x * (columns - x) + per_y * (rows[:, None] - y)
    return depth / nearness.clamp(least, most)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        planes: Tensor,
        features: Tensor,
        outlines: Tensor,
        size: tuple[int, int],
        median: bool,
        report_absolute: Callable[[Tensor], None] | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        sums, alpha = (
            rows.new_empty(features.shape[1] + DEPTH_CHANNELS, *size),
            rows.new_empty(size),
        )
        medians = rows.new_empty(size, dtype=torch.int32) if median else None
        frame = Arguments(
            "BlendArguments",
            splats=outlines,
            features=features,
            order=None,
            background=None,
            image=sums.detach(),  # The outputs themselves would keep their own graph alive.
            alpha=alpha.detach(),
            median_splats=medians,
            count=len(rows),
            views=1,
            width=size[1],
            height=size[0],
            feature_count=features.shape[1],
            with_depth=DEPTH_CHANNELS,
        )
        ctx.arguments = Arguments("BlendSurfelsArguments", frame=frame, splats=rows, planes=planes)
        workspace = workspaces.lend(rows.device, ctx.arguments)
        ctx.blender, ctx.report_absolute = workspace.blender, report_absolute
        blend_whole(workspace.blender, ctx.arguments, workspace.status)
        ctx.save_for_backward(features, sums, alpha)
        return sums, alpha, medians

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_alpha: Tensor, _: None) -> tuple[Tensor | None, ...]:
        count, channels = ctx.saved_tensors[0].shape
        sums = d_sums.new_empty(count, _SUMS + channels)
        arguments = Arguments(
            "BlendSurfelsBackwardArguments",
            forward=ctx.arguments,
            image_gradients=d_sums.contiguous(),
            alpha_gradients=d_alpha.contiguous(),
            sums=sums,
        )
        ctx.blender.blend_surfels_backward(arguments)
        d_shapes, absolute, d_depths, d_planes, _spare, d_features = sums.split(
            [6, 2, 1, PLANE_FLOATS, 1, channels], 1
        )
        if ctx.report_absolute:
            ctx.report_absolute(absolute)
        d_rows = torch.cat([d_shapes, d_depths, torch.zeros_like(d_depths)], 1)
        return d_rows, d_planes, d_features, None, None, None, None
