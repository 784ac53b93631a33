"""Counting the gradients that the kernels drop for not being finite."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_counts: ContextVar[Tensor | None] = ContextVar("gradient tally", default=None)


class GradientTally:
    """One bad row must harm no other, so its gradient becomes 0. That alone would hide a fault."""

    def __init__(self, device: torch.device) -> None:
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the backward passes of what this thread projects here, and of their replays."""
        token = _counts.set(self._counts)
        try:
            yield
        finally:
            _counts.reset(token)

    def take(self) -> tuple[int, int]:
        """Since the last call: the rows that got a gradient, and how many of those were dropped."""
        rows, dropped = self._counts.tolist()
        self._counts.zero_()
        return rows, dropped


def current_counts(device: torch.device) -> Tensor | None:
    counts = _counts.get()
    return counts if counts is not None and counts.device == device else None
