"""The training loop. There is one, whatever is learned, however, and wherever it lives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatkit.core.errors import RunFailed
from splatkit.core.gaussians import Gaussians
from splatkit.core.seen import Seen
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Method, Sample
from splatkit.placements.placement import Placement
from splatkit.raster.tally import GradientTally
from splatkit.training.schedule import Feed, Schedule

_SETTLE_SECONDS = 0.1


class Stride(NamedTuple):
    """An update stands for `steps` of the schedule, and looks at `views` views."""

    steps: int
    views: int


class Outcome(NamedTuple):
    """The views that were trained on, and this rank's share of their summed losses.

    Any later steps were void. `is_finite` speaks for gradients that no `GradientTally` counts.
    """

    steps: int
    loss: float
    is_finite: bool = True


class Stepper:
    """Turns batches of views into updates: `Step`, Levenberg-Marquardt around it, or a field's."""

    method: Method
    placement: Placement

    def __call__(self, batch: Sequence[Sample], clock: Clock) -> None:
        """May only queue the update."""
        raise NotImplementedError

    def settle(self) -> Outcome:
        """Wait for the steps since the last call. It must not wait for other ranks."""
        raise NotImplementedError

    def stride(self, clock: Clock) -> Stride:
        """The size of the update that begins at `clock`."""
        return Stride(1, 1)

    def release(self) -> None:
        """Let go of the rows' tensors, which are about to be replaced."""

    def up_to_date(self, table: Table, steps: int) -> Table:
        """The table with all deferred updates applied. The given one stays as it is."""
        return table

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold beyond the table, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class Progress:
    step: int
    fraction: float
    loss: float
    gaussians: int
    seconds: float


@dataclass(eq=False)
class Trainer:
    """`settle_interval` is how many steps are queued before the host waits for the device."""

    step: Stepper
    feed: Feed
    schedule: Schedule
    seen: Seen = field(default_factory=Seen)
    settle_interval: int = 20

    def __post_init__(self) -> None:
        self.method, self.placement = self.step.method, self.step.placement
        self._health, self._tally = Health(), GradientTally(self.placement.table.device)
        # That of the last step, until a round has changed the rows.
        self._stepped: Clock | None = None

    def run(self, should_stop: Callable[[], bool] = bool) -> Iterator[Progress]:
        """Train to the end, or until `should_stop`. At each yield, the state is whole to save."""
        schedule = self.schedule
        while self._goes_on(should_stop):
            before = schedule.done
            try:
                last = self._queue_steps(should_stop)
            finally:
                outcome = self.step.settle()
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
        model = self.method.model(self.step.up_to_date(table, self.schedule.done))
        return replace(model, seen=self.seen) if self.seen and hasattr(model, "seen") else model

    def preview(self) -> Gaussians:
        return self.method.model(self.placement.preview())

    def model(self) -> Gaussians:
        """The whole model, wherever it lives."""
        return self.finish(Table.joined(list(self.placement.parts())))

    def _goes_on(self, should_stop: Callable[[], bool]) -> bool:
        schedule = self.schedule
        schedule.now, stop = self.placement.team.agree(schedule.seconds, should_stop())
        schedule.began = schedule.began if schedule.done else schedule.now
        return not (stop or schedule.is_over)

    def _queue_steps(self, should_stop: Callable[[], bool]) -> Clock:
        schedule = self.schedule
        deadline = schedule.now + _SETTLE_SECONDS
        while True:
            clock = schedule.next_clock()
            stride = self.step.stride(clock)
            clock = clock if stride.steps == 1 else schedule.next_clock(stride.steps)
            views = math.ceil(stride.views * clock.batch / stride.steps)
            batch = self.feed.batch(max(clock.step, views), views)
            self._stepped = clock
            with self._tally.counting():
                self.step(batch, clock)
            schedule.done = clock.step
            pause = clock.reaches(self.settle_interval) or self.method.refines_at(clock)
            if not self._goes_on(should_stop) or pause or schedule.now >= deadline:
                return clock

    def _take_stock(self, outcome: Outcome) -> float:
        """The mean loss of these steps. Raises NotFinite on every rank, or on none."""
        rows, dropped = self._tally.take()
        lost = not outcome.is_finite or are_many(dropped, rows, outcome.steps)
        own = torch.tensor([outcome.loss, lost], dtype=torch.float64)
        loss, lost = self.placement.team.total(own).tolist()
        self._health.note(outcome.steps, loss, lost)
        self._health.check(self.schedule.done, is_last=False)
        return float(loss / outcome.steps)

    def _has_finite_values(self) -> bool:
        if self._stepped is None:
            return True
        table, clock = self.placement.table, self._stepped
        tensors = table.columns | table.shared
        return are_finite(tensors[name] for name in self.method.rates(clock) if name in tensors)

    def _refine(self, clock: Clock) -> None:
        recovery = self.method.recovery_steps(clock)
        if recovery and clock.progress >= 1:
            return  # The run is past its end, which further rounds could put off for ever.
        self.check_values()  # The round would prune the evidence.
        self._stepped = None
        self.step.release()
        self.schedule.allow_recovery(recovery)
        self.placement.refine(
            lambda table: self.method.survey(table, clock),
            lambda table, census: self.method.refine(table, clock, census),
        )


# More than this share of the rows, and more than this many, are no strays.
_STRAY_SHARE, _STRAY_ROWS = 0.01, 2
# A fault stays once it has lasted this many settles in a row, and this many steps.
_PATIENT_SETTLES, _PATIENT_STEPS = 3, 60


class NotFinite(RunFailed):
    """The loss, the gradients or the model's values stay NaN or infinite."""


class Health:
    """The present streak of bad steps. Every rank is told the same, so all stop together.

    The kernels drop a gradient that is not finite and cull a row that is not, so that one stray row
    harms no other. Without this watch, a run in which all are so would end as if it had trained.
    """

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
