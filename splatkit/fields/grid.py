"""Looking points up in a feature grid: dense, hashed, or hashed with learned probes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splatkit.fields import reference
from splatkit.fields.operands import operand, run
from splatkit.fields.specs import GridSpec
from splatkit.kernels.arguments import Arguments

_INITIAL_SIZE = 1e-4


@dataclass(frozen=True, eq=False)
class Grid:
    """Attributes:
    table: [rows, features].
    offsets: uint8 [slots], each slot's probe.
    shares: [slots, probes], the softmax of the probes' logits, where those are being learned.
    adds_to_grad: the backward pass adds straight to `grad` of the table and the shares, which
        must exist. That spares a step from making a second table.
    """

    spec: GridSpec
    table: Tensor
    offsets: Tensor | None = None
    shares: Tensor | None = None
    adds_to_grad: bool = False

    def __call__(self, points: Tensor, columns: int = 0) -> Tensor:
        """Points [N, D] in the unit cube to features, followed by zeros up to `columns`."""
        return _Encode.apply(self, points, self.table, self.shares, columns or self.spec.columns)

    def struct(self) -> Arguments:
        spec = self.spec
        return Arguments(
            "FieldGrid",
            levels=_levels(spec, self.table.device),
            table=operand(self.table),
            offsets=self.offsets,
            dimensions=spec.dimensions,
            level_count=spec.levels,
            features=spec.features,
            probes=spec.probes,
            is_smooth=spec.is_smooth,
        )


def initial_table(spec: GridSpec, generator: torch.Generator) -> Tensor:
    table = torch.empty(spec.rows, spec.features, device=generator.device)
    return table.uniform_(-_INITIAL_SIZE, _INITIAL_SIZE, generator=generator)


def initial_logits(spec: GridSpec, generator: torch.Generator) -> Tensor:
    """Random, so that the slots begin spread over their probes."""
    logits = torch.empty(spec.slots, spec.probes, device=generator.device)
    return logits.uniform_(0, 0.1, generator=generator)


@functools.lru_cache(maxsize=64)
def _levels(spec: GridSpec, device: torch.device) -> Tensor:
    structs = [Arguments("GridLevel", **level._asdict()) for level in spec.layout]
    return torch.cat([struct.to_tensor() for struct in structs]).to(device)


def _arguments(grid: Grid, points: Tensor, encoded: Tensor | None, columns: int) -> Arguments:
    return Arguments(
        "EncodeArguments",
        grid=grid.struct(),
        points=operand(points),
        encoded=encoded,
        count=len(points),
        columns=columns,
    )


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grid: Grid, points: Tensor, table: Tensor, shares: Tensor | None, columns: int
    ) -> Tensor:
        make = torch.empty if columns == grid.spec.columns else torch.zeros
        encoded = make(len(points), columns, dtype=torch.float32, device=table.device)
        run("encode", _arguments(grid, points, encoded, columns), table)
        ctx.grid = grid
        ctx.save_for_backward(points, table, shares)
        return encoded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grid, (points, table, shares) = ctx.grid, ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:4]
        if torch.is_grad_enabled():
            # A gradient that is to be differentiated again, as for an eikonal loss.
            encoded = reference.encode(grid.spec, table, points, grid.offsets, shares)
            used = gradient[:, : grid.spec.columns]
            return None, *twin_gradients(encoded, used, (points, table, shares), wanted), None

        def sums(like: Tensor | None, is_wanted: bool, in_place: bool) -> Tensor | None:
            if like is None or not is_wanted:
                return None
            return like.grad if in_place else like.new_zeros(like.shape, dtype=torch.float32)

        d_points = sums(points, wanted[0], False)
        d_table, d_shares = (sums(x, any(wanted[1:]), grid.adds_to_grad) for x in (table, shares))
        arguments = Arguments(
            "EncodeBackwardArguments",
            forward=_arguments(grid, points, None, gradient.shape[1]),
            encoded_gradients=operand(gradient),
            table_gradients=d_table,
            share_gradients=d_shares,
            point_gradients=d_points,
        )
        run("encode_backward", arguments, table)
        return None, d_points, *((None, None) if grid.adds_to_grad else (d_table, d_shares)), None


def twin_gradients(
    result: Tensor, gradient: Tensor, inputs: tuple[Any, ...], wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """A backward pass through a twin's graph, which can itself be differentiated."""
    asked = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, asked, gradient, create_graph=True, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
