"""How long a run is, and which view each step trains on."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch

from splatkit.kernels.loading import loading_seconds
from splatkit.methods.context import Clock


class Schedule:
    """A run ends after `steps` steps or `time_limit` seconds, whichever comes first; 0 is no limit.

    Methods leave out a round that the model could not recover from by then. Where the end comes
    sooner than they foresaw, the run goes on until it has recovered.

    Attributes:
        done: steps so far, those of earlier sittings included.
        now: the seconds that `progress` goes by. The loop sets it, alike on every rank.
        recovered_at: the step by which the model is over the rounds and resets so far.
    """

    def __init__(
        self,
        steps: int,
        time_limit: float,
        done: int = 0,
        seconds: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        """The time that `device`'s kernels take to compile and load is not counted."""
        self.steps, self.time_limit, self.done, self._device = steps, time_limit, done, device
        self.earlier_seconds = self.now = seconds
        self.recovered_at = 0
        self._started = self._clock() - seconds

    @property
    def seconds(self) -> float:
        return self._clock() - self._started

    @property
    def progress(self) -> float:
        by_steps = self.done / self.steps if self.steps else 0.0
        return min(1.0, max(by_steps, self.now / self.time_limit if self.time_limit else 0.0))

    @property
    def is_recovering(self) -> bool:
        return self.done < self.recovered_at

    @property
    def is_over(self) -> bool:
        return self.progress >= 1 and not self.is_recovering

    def allow_recovery(self, steps: int) -> None:
        self.recovered_at = max(self.recovered_at, self.done + steps)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._started += self._clock() - began

    def next_clock(self, batch: int = 1) -> Clock:
        """The last batch of a run has only the views that are left."""
        if self.steps:
            batch = max(1, min(batch, max(self.steps, self.recovered_at) - self.done))
        return Clock(self.done + batch, self.progress, batch, is_recovering=self.is_recovering)

    def _clock(self) -> float:
        return time.perf_counter() - (loading_seconds(self._device) if self._device else 0.0)


class Order(Protocol):
    def at(self, position: int) -> int:
        """The index of the view that is trained on after `position` others."""


class ViewOrder:
    """Every view once per epoch, shuffled by the seed and the epoch alone."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._seed = count, seed

    def at(self, position: int) -> int:
        epoch, place = divmod(position, self.count)
        return _shuffled(self.count, self._seed, epoch)[place]


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    # A sort of raw bits, since numpy keeps those the same across versions but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(count), kind="stable").tolist()
