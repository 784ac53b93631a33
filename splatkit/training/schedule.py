"""How long a run is, which view each step trains on, and the feed of their photos."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch

from splatkit.core.errors import InputError, log
from splatkit.kernels.loading import loading_seconds
from splatkit.methods.context import Clock, Sample
from splatkit.scenes import PhotoCache, View


class Schedule:
    """A run ends after `steps` steps or `time_limit` seconds, whichever comes first; 0 is no limit.

    Methods leave out a round that the model could not recover from by then. Where the end comes
    sooner than they foresaw, the run goes on until it has recovered.

    Attributes:
        done: steps so far, those of earlier sittings included.
        now: the seconds that `progress` goes by. The loop sets it, alike on every rank.
        began: the seconds that seeding took. Training gets the rest of a time limit, and at least
            half of it, so that it goes through its whole schedule.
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
        self.recovered_at, self.began = 0, 0.0
        self._started = self._clock() - seconds

    @property
    def seconds(self) -> float:
        return self._clock() - self._started

    @property
    def progress(self) -> float:
        by_steps = self.done / self.steps if self.steps else 0.0
        allowed = max(self.time_limit - self.began, self.time_limit / 2)
        by_time = (self.now - self.began) / allowed if self.time_limit else 0.0
        return min(1.0, max(by_steps, by_time))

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


class Feed:
    def __init__(
        self, views: Sequence[View], cache: PhotoCache, order: Order, done: int = 0
    ) -> None:
        self._views, self._cache, self._order = views, cache, order
        self._unreadable: set[int] = set()
        self._announce(done)

    @property
    def wait_seconds(self) -> float:
        return self._cache.wait_seconds

    @property
    def promised_bytes(self) -> int:
        """What the photo cache has yet to take."""
        return max(0, self._cache.limit_bytes - self._cache.used_bytes)

    @property
    def cache_bytes(self) -> int:
        """The most that the photo cache takes."""
        return self._cache.limit_bytes

    def close(self) -> None:
        """Free the photos, after the last step."""
        self._cache.close()

    def batch(self, step: int, views: int = 1) -> list[Sample]:
        """The views of the update that ends at `step`."""
        return [self._sample(position) for position in range(step - views, step)]

    def _sample(self, position: int) -> Sample:
        """The view at `position` of the order, or the next one whose photo can be read."""
        if position not in self._announced:
            self._announce(position)
        while True:
            index = self._order.at(position)
            position += 1
            if index in self._unreadable:
                continue
            try:
                return Sample(index, self._views[index].camera, self._cache.get(index))
            except InputError as error:
                self._unreadable.add(index)
                if 2 * len(self._unreadable) >= len(self._views):
                    raise
                log.warning(f"Training without {error.subject}: {error.cause}.")

    def _announce(self, position: int) -> None:
        epoch = len(self._views)
        self._announced = range(position, position + epoch)
        self._cache.prefetch(map(self._order.at, range(position, position + 2 * epoch)))
