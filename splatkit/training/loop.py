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
from splatkit.raster.tally import GradientTally
from splatkit.training.feed import Feed
from splatkit.training.health import Health, NotFinite, are_finite, are_many
from splatkit.training.protocols import Method, Optimizer, Outcome, Placement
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

    def __post_init__(self) -> None:
        self._health = Health()
        self._tally: GradientTally | None = None
        # The rows of the last step, for as long as the placement would keep them anyway.
        self._stepped: tuple[Table, Clock] | None = None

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
            if outcome.steps:
                loss = self._take_stock(outcome)
                if schedule.done == last.step and self.method.refines_at(last):
                    self._refine(last)
                count = len(self.placement)
                yield Progress(schedule.done, schedule.progress, loss, count, schedule.seconds)
        self._health.check(schedule.done, is_last=True)
        self.check_values()
        self._stepped = None

    def check_values(self) -> None:
        """Stop where much of the model is not finite. Every rank calls this."""
        if self.placement.team.total(torch.tensor(float(not self._has_finite_values()))):
            step = self.schedule.done
            raise NotFinite(f"The model's values are no longer finite at step {step:,}")

    def is_fit_to_save(self) -> bool:
        """As far as this rank can tell alone."""
        return not self._health.is_suspect and self._has_finite_values()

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
        return not (stop or schedule.is_over)

    def _queue_steps(self, should_stop: Callable[[], bool]) -> Clock:
        schedule = self.schedule
        deadline = schedule.now + _SETTLE_SECONDS
        while True:
            clock = schedule.next_clock()
            stride = self.optimizer.stride(clock)
            clock = clock if stride.steps == 1 else schedule.next_clock(stride.steps)
            views = math.ceil(stride.views * clock.batch / stride.steps)
            batch = self.feed.batch(max(clock.step, views), views)
            self._stepped = None
            with self.placement.resident(batch) as table:
                self._stepped = table, clock
                tally = self._tally = self._tally or GradientTally(table.device)
                with tally.counting():
                    self.optimizer.step(table, batch, clock)
            schedule.done = clock.step
            pause = clock.reaches(SETTLE_INTERVAL) or self.method.refines_at(clock)
            if not self._goes_on(should_stop) or pause or schedule.now >= deadline:
                return clock

    def _take_stock(self, outcome: Outcome) -> float:
        """The mean loss of these steps. Raises NotFinite on every rank, or on none."""
        assert self._tally is not None
        rows, dropped = self._tally.take()
        lost = not outcome.has_finite_gradients or are_many(dropped, rows, outcome.steps)
        own = torch.tensor([outcome.loss, lost], dtype=torch.float64)
        loss, lost = self.placement.team.total(own).tolist()
        self._health.note(outcome.steps, loss, lost)
        self._health.check(self.schedule.done, is_last=False)
        return float(loss / outcome.steps)

    def _has_finite_values(self) -> bool:
        if self._stepped is None:
            return True
        table, clock = self._stepped
        tensors = table.columns | table.shared
        return are_finite(tensors[name] for name in self.method.rates(clock) if name in tensors)

    def _refine(self, clock: Clock) -> None:
        self.check_values()  # The round would prune the evidence.
        self._stepped = None
        self.optimizer.release()
        self.schedule.allow_recovery(self.method.recovery_steps(clock))
        self.placement.refine(
            lambda table: self.method.survey(table, clock),
            lambda table, census: self.method.refine(table, clock, census),
        )
