"""Blending over ranks for code that knows nothing of them: each rank gets the whole frame.

This serves scoring, a user's losses, and methods with a `render` or `loss` of their own. Blending
is shared out, but pixels travel and every rank takes the whole loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.placements.packing import fields_of, unpacked
from splatkit.placements.sharded.partition import Partition
from splatkit.placements.sharded.ranks import RankRoute, Ranks
from splatkit.raster.bands import Band
from splatkit.raster.blend import Draw, Report
from splatkit.raster.project import Splats


@dataclass(eq=False)
class WholeFrames:
    """A `Substitute`. Every rank must take the same loss, up to a weight that `gain` undoes."""

    ranks: Ranks
    gain: float = 1.0

    def __call__(self, splats: Splats, draw: Draw, report: Report | None) -> Sequence[Tensor]:
        fields, width, height = fields_of(splats), splats.width, splats.height
        partition = Partition(self.ranks, fields[0].contiguous()[None], [(width, height)], margin=0)
        # A rank without a band draws a row for nothing, so that all make the same backward pass.
        band = partition.own[0].band if partition.own else Band(0, 0, 0, 1, 1, height)
        route = partition.route
        arrived = _Send.apply(torch.cat(fields, 1), route)
        planes = draw(
            unpacked(arrived, splats, 0, band.first, width, band.last - band.first),
            (lambda absolute: report(route.send_back(absolute))) if report else None,
        )
        layers = [torch.atleast_3d(plane) for plane in planes]
        whole = _Assemble.apply(torch.cat(layers, 2), band, self)
        pieces = whole.split([layer.shape[2] for layer in layers], 2)
        return [p if own.ndim == 3 else p[..., 0] for p, own in zip(pieces, planes, strict=True)]


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: RankRoute) -> Tensor:
        ctx.route = route
        return route.send(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_arrived: Tensor) -> tuple[Tensor, None]:
        return ctx.route.send_back(d_arrived), None


class _Assemble(torch.autograd.Function):
    """All ranks' bands, as one frame."""

    @staticmethod
    def forward(ctx: Any, drawn: Tensor, band: Band, frames: WholeFrames) -> Tensor:
        ctx.band, ctx.gain, ctx.shape = band, frames.gain, drawn.shape
        whole = drawn.new_zeros(band.height, *drawn.shape[1:])
        whole[band.top : band.bottom] = drawn[band.own_rows]
        return frames.ranks.total(whole)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Tensor, None, None]:
        band, d_drawn = ctx.band, d_whole.new_zeros(ctx.shape)
        d_drawn[band.own_rows] = d_whole[band.top : band.bottom] * ctx.gain
        return d_drawn, None, None
