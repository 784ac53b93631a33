"""Looking points up in a feature grid: dense, hashed, or hashed with learned probes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splatkit.fields import reference
from splatkit.fields.derivatives import Request, Tensors, differentiable
from splatkit.fields.operands import operand, run
from splatkit.fields.resolved import Resolver
from splatkit.fields.specs import GridSpec, Level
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
    _resolver: Resolver = field(default_factory=Resolver, init=False, repr=False)

    def __call__(self, points: Tensor, columns: int = 0) -> Tensor:
        """Points [N, D] in the unit cube to features, followed by zeros up to `columns`."""
        lookup = _Lookup(self, columns or self.spec.columns)
        return differentiable(lookup, points, self.table, self.shares)

    def struct(self, points: int = 0) -> Arguments:
        """`points` is about how many will be looked up with it, where that is for inference."""
        spec, resolved = self.spec, None
        if points and self.offsets is not None and not self.adds_to_grad:
            resolved = self._resolver.after(points, spec, self.table, self.offsets)
        return Arguments(
            "FieldGrid",
            levels=_levels(spec.layout, self.table.device),
            table=operand(self.table),
            offsets=self.offsets,
            resolved_levels=resolved and _levels(resolved.layout, self.table.device),
            resolved_table=resolved and resolved.table,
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
def _levels(layout: tuple[Level, ...], device: torch.device) -> Tensor:
    fields = [level._asdict() for level in layout]
    for each in fields:
        del each["resolution"]
    return torch.cat([Arguments("GridLevel", **each).to_tensor() for each in fields]).to(device)


def _arguments(grid: Grid, points: Tensor, encoded: Tensor | None, columns: int) -> Arguments:
    return Arguments(
        "EncodeArguments",
        grid=grid.struct(),
        points=operand(points),
        encoded=encoded,
        count=len(points),
        columns=columns,
    )


@dataclass(frozen=True)
class _Lookup:
    """An `Operation` on points, the table and the shares."""

    grid: Grid
    columns: int

    def forward(self, points: Tensor, table: Tensor, shares: Tensor | None) -> Tensor:
        make = torch.empty if self.columns == self.grid.spec.columns else torch.zeros
        encoded = make(len(points), self.columns, dtype=torch.float32, device=table.device)
        run("encode", _arguments(self.grid, points, encoded, self.columns), table)
        return encoded

    def backward(
        self, request: Request, points: Tensor, table: Tensor, shares: Tensor | None
    ) -> Tensors:
        def sums(like: Tensor | None, is_wanted: bool, in_place: bool) -> Tensor | None:
            if like is None or not is_wanted:
                return None
            return like.grad if in_place else like.new_zeros(like.shape, dtype=torch.float32)

        in_place = self.grid.adds_to_grad and request.is_final
        d_points = sums(points, request.wanted[0], False)
        d_table, d_shares = (sums(x, any(request.wanted[1:]), in_place) for x in (table, shares))
        arguments = Arguments(
            "EncodeBackwardArguments",
            forward=_arguments(self.grid, points, None, self.columns),
            encoded_gradients=operand(request.gradient),
            table_gradients=d_table,
            share_gradients=d_shares,
            point_gradients=d_points,
            directions=operand(request.directions),
            tangents=request.tangents,
        )
        run("encode_backward", arguments, table)
        return (d_points, None, None) if in_place else (d_points, d_table, d_shares)

    def twin(self, points: Tensor, table: Tensor, shares: Tensor | None) -> Tensor:
        encoded = reference.encode(self.grid.spec, table, points, self.grid.offsets, shares)
        return torch.nn.functional.pad(encoded, (0, self.columns - encoded.shape[1]))
