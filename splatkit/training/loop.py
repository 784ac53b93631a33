"""The training loop. There is one, whatever is learned, however, and wherever it lives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from splatkit.core.gaussians import Gaussians
from splatkit.core.seen import Seen
from splatkit.core.table import Table
from splatkit.methods.context import Clock
from splatkit.training.feed import Feed
from splatkit.training.protocols import Method, Optimizer, Placement
from splatkit.training.schedule import Schedule

# Steps are queued this many at a time before the host waits for the device.
SETTLE_INTERVAL = 20
_SETTLE_SECONDS = 0.1


@dataclass(frozen=True)
class Progress:
    step: int
    fraction: float
    loss: float
    gaussians: int
    seconds: float


@dataclass(eq=False)
class Trainer:
    method: Method
    optimizer: Optimizer
    placement: Placement
    feed: Feed
    schedule: Schedule
    seen: Seen = field(default_factory=Seen)

    def run(self, should_stop: Callable[[], bool] = bool) -> Iterator[Progress]:
        """Train to the end, or until `should_stop`. At each yield, the state is whole to save."""
        schedule = self.schedule
        while self._goes_on(should_stop):
            before = schedule.done
            try:
                last = self._queue_steps(should_stop)
            finally:
                outcome = self.optimizer.settle()
                schedule.done = before + outcome.steps
            if schedule.done == last.step and self.method.refines_at(last):
                self._refine(last)
            if outcome.steps:
                total = self.placement.team.total(torch.tensor(outcome.loss, dtype=torch.float64))
                loss, count = total.item() / outcome.steps, len(self.placement)
                yield Progress(schedule.done, schedule.progress, loss, count, schedule.seconds)

    def finish(self, table: Table) -> Gaussians:
        model = self.method.model(self.optimizer.up_to_date(table, self.schedule.done))
        return replace(model, seen=self.seen) if self.seen and hasattr(model, "seen") else model

    def preview(self) -> Gaussians:
        return self.method.model(self.placement.preview())

    def model(self) -> Gaussians:
        """The whole model, wherever it lives."""
        return self.finish(Table.joined(list(self.placement.parts())))

    def _goes_on(self, should_stop: Callable[[], bool]) -> bool:
        schedule = self.schedule
        schedule.now, stop = self.placement.team.agree(schedule.seconds, should_stop())
        return schedule.progress < 1 and not stop

    def _queue_steps(self, should_stop: Callable[[], bool]) -> Clock:
        schedule = self.schedule
        deadline = schedule.now + _SETTLE_SECONDS
        while True:
            stride = self.optimizer.stride(schedule.next_clock())
            clock = schedule.next_clock(stride.steps)
            views = math.ceil(stride.views * clock.batch / stride.steps)
            batch = self.feed.batch(max(clock.step, views), views)
            with self.placement.resident(batch) as table:
                self.optimizer.step(table, batch, clock)
            schedule.done = clock.step
            pause = clock.reaches(SETTLE_INTERVAL) or self.method.refines_at(clock)
            if not self._goes_on(should_stop) or pause or schedule.now >= deadline:
                return clock

    def _refine(self, clock: Clock) -> None:
        self.optimizer.release()
        self.placement.refine(
            lambda table: self.method.survey(table, clock),
            lambda table, census: self.method.refine(table, clock, census),
        )
