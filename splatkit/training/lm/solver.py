"""Preconditioned conjugate gradients, on vectors of all stored values of this rank's rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.placements.placement import Team

# Each column starts on a multiple of this, as kernels load up to 16 bytes at a time.
_ALIGNMENT = 4
_SUMMED_AT_ONCE = 1 << 18


class Space:
    """A vector is flat, so that arithmetic on it is one operation, and its gaps hold zero."""

    def __init__(self, table: Table, team: Team) -> None:
        self.team, self._device = team, table.device
        self._shapes = [table[name].shape for name in STANDARD_COLUMNS]
        self._lengths = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in self._shapes]
        self._vectors: dict[str, Tensor] = {}

    def zeros(self, name: str) -> Tensor:
        """The vector of this name, cleared. It keeps its memory from one iteration to the next."""
        if name not in self._vectors:
            self._vectors[name] = torch.empty(sum(self._lengths), device=self._device)
        return self._vectors[name].zero_()

    def columns(self, vector: Tensor) -> list[Tensor]:
        """Views in the order, and the shapes, of STANDARD_COLUMNS."""
        runs = zip(vector.split(self._lengths), self._shapes, strict=True)
        return [run[: shape.numel()].view(shape) for run, shape in runs]

    def dot(self, a: Tensor, b: Tensor) -> float:
        """Over all ranks. A float32 sum of millions would lose its small terms."""
        pieces = map(torch.dot, a.split(_SUMMED_AT_ONCE), b.split(_SUMMED_AT_ONCE))
        return self.team.total(torch.stack(list(pieces)).double().sum()).item()


# Of the preconditioned residual's norm.
_TOLERANCE = 0.05


def solve(
    space: Space,
    multiply: Callable[[Tensor, Tensor], None],
    right_side: Tensor,
    diagonal: Tensor,
    steps: int,
    into: Sequence[Tensor],
) -> float:
    """Solve A x = b, given `multiply(p, out)` and a positive stand-in for A's diagonal.

    Adds x to the columns `into`, and returns b·x, which equals x·Ax after every step, or NaN
    where a product is not finite.
    `right_side` becomes the residual.
    """
    residual, direction, product = right_side, space.zeros("direction"), space.zeros("product")
    first = size = space.dot(residual, torch.div(residual, diagonal, out=direction))
    gain = curvature = 0.0
    for step in range(steps):
        if not size > _TOLERANCE**2 * first:
            break
        multiply(direction, product)
        if not (curvature := space.dot(direction, product)) > 0:
            break
        length = size / curvature
        for column, along in zip(into, space.columns(direction), strict=True):
            column.add_(along, alpha=length)
        gain += length * size
        if step + 1 < steps:
            residual.sub_(product, alpha=length)
            preconditioned = torch.div(residual, diagonal, out=product)
            before, size = size, space.dot(residual, preconditioned)
            torch.add(preconditioned, direction, alpha=size / before, out=direction)
    return gain if math.isfinite(size + curvature) else math.nan
