"""What the methods that learn neural fields have in common. Their tables have no rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.kernels.backend import Status
from splatkit.methods.context import Census, Clock

_WARM_UP_STEPS = 20
_FINAL_SHARE = 0.02


class FieldMethod:
    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        pass

    def refines_at(self, clock: Clock) -> bool:
        return False

    def recovery_steps(self, clock: Clock) -> int:
        return 0

    def survey(self, table: Table, clock: Clock) -> Tensor:
        return torch.zeros(0).double()

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        pass

    def attachments(self, table: Table) -> dict[str, Any]:
        return {}


def annealing(clock: Clock) -> float:
    """The share of the rates to use: a short rise, and then half a cosine."""
    fall = _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + math.cos(math.pi * clock.progress)) / 2
    return min(1.0, clock.step / _WARM_UP_STEPS) * fall
