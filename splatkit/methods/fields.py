"""What the methods that learn neural fields have in common. Their tables have no rows."""

from __future__ import annotations

import math

from torch import Tensor

from splatkit.core.table import Table
from splatkit.methods.context import Clock, Method, Sample

_WARM_UP_STEPS = 20
_FINAL_SHARE = 0.02


class FieldMethod(Method):
    def backward(self, table: Table, sample: Sample, clock: Clock, weight: float) -> Tensor:
        """Add `weight` times this view's gradients to the table's tensors, and return its loss."""
        raise NotImplementedError


def annealing(clock: Clock) -> float:
    """The share of the rates to use: a short rise, and then half a cosine."""
    fall = _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + math.cos(math.pi * clock.progress)) / 2
    return min(1.0, clock.step / _WARM_UP_STEPS) * fall
