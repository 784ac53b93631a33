"""Noticing that a run has stopped learning because its numbers are no longer finite.

The kernels drop a gradient that is not finite and cull a row that is not, so that one stray row
harms no other. Without this watch, a run in which all are so would end as if it had trained.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from splatkit.core.errors import RunFailed

# More than this share of the rows, and more than this many, are no strays.
_STRAY_SHARE, _STRAY_ROWS = 0.01, 2
# A fault stays once it has lasted this many settles in a row, and this many steps.
_PATIENT_SETTLES, _PATIENT_STEPS = 3, 60


class NotFinite(RunFailed):
    """The loss, the gradients or the model's values stay NaN or infinite."""


class Health:
    """The present streak of bad steps. Every rank is told the same, so all stop together."""

    def __init__(self) -> None:
        self._settles = self._steps = 0
        self._has_learned, self._what = False, ""

    @property
    def is_suspect(self) -> bool:
        return self._settles > 0

    def note(self, steps: int, loss: float, lost_gradients: bool) -> None:
        if math.isfinite(loss) and not lost_gradients:
            self._settles, self._steps, self._has_learned = 0, 0, True
            return
        self._settles, self._steps = self._settles + 1, self._steps + steps
        self._what = "gradients have" if math.isfinite(loss) else "loss has"

    def check(self, done: int, is_last: bool) -> None:
        stays = self._settles >= _PATIENT_SETTLES and self._steps >= _PATIENT_STEPS
        # At the end there is no time to wait and see.
        if stays or (is_last and self._settles > self._has_learned):
            first = done - self._steps + 1
            raise NotFinite(f"The {self._what} not been finite in steps {first:,} to {done:,}")


def are_many(bad: int, rows: int, steps: int = 1) -> bool:
    """Both counts are sums over `steps` steps."""
    return bad > max(_STRAY_SHARE * rows, _STRAY_ROWS * steps)


@torch.no_grad()
def are_finite(tensors: Iterable[Tensor]) -> bool:
    """But for stray rows. If all is well, it reads each tensor once and waits once."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors or math.isfinite(total(tensors).item()):
        return True
    sums = (tensor.reshape(len(tensor) if tensor.ndim else 1, -1).sum(1) for tensor in tensors)
    counts = [(int((~each.isfinite()).sum()), len(each)) for each in sums]
    return not any(bad == rows or are_many(bad, rows) for bad, rows in counts)


def total(tensors: Iterable[Tensor]) -> Tensor:
    """A number that is finite only if all their values are."""
    return torch.stack([tensor.sum() for tensor in tensors]).sum()
