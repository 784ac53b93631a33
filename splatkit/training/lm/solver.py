"""Preconditioned conjugate gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from splatkit.training.lm.vectors import Space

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
