"""The three seams of the training loop. A new paper is a new method, optimiser or placement."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import Status
from splatkit.methods.context import Census, Clock, Sample
from splatkit.raster.step import AdamTensors, StepPlan
from splatkit.training.checkpoint import Record
from splatkit.training.evaluation import Drawing
from splatkit.training.run_folder import RunFolder
from splatkit.training.team import Team


class Method(Protocol):
    """What is learned. All that it must remember across a resume lives in the table."""

    name: str

    def initial_table(self) -> Table: ...

    def rates(self, clock: Clock) -> dict[str, float]:
        """The learning rate of every tensor that is learned."""

    def backward(self, table: Table, sample: Sample, clock: Clock, weight: float) -> Tensor:
        """Add `weight` times this view's gradients to the table's tensors, and return its loss."""

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        """A change to make after every update, unless `status` says that the update was void."""

    def refines_at(self, clock: Clock) -> bool: ...

    def recovery_steps(self, clock: Clock) -> int:
        """How long the model needs to get over the round that follows this step.

        The run does not end, change its optimiser or write its model on Ctrl-C before then.
        """

    def survey(self, table: Table, clock: Clock) -> Tensor:
        """What `refine` must know of all rows, as float64 on the host that adds up over parts."""

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        """Grow and prune these rows, which may be a part of all."""

    def model(self, table: Table) -> Any:
        """The Gaussians that are scored and saved, of these rows, which may be a part of all.

        Where the table has no columns, it is a neural field instead.
        """

    def attachments(self, table: Table) -> dict[str, Any]:
        """Further results from the shared tensors, as JSON by file name."""


@runtime_checkable
class FusableMethod(Protocol):
    """A method that can describe its step, so that an optimiser may run it as one."""

    @property
    def is_fusable(self) -> bool: ...

    def plan(self, table: Table, sample: Sample, clock: Clock) -> StepPlan: ...


@runtime_checkable
class SupplementedMethod(Protocol):
    """A method that learns more from each view than its own step does, which may stay fused."""

    def supplement(self, table: Table, sample: Sample, clock: Clock, weight: float) -> None:
        """Add `weight` times further gradients, to tensors other than the standard columns."""


@dataclass(frozen=True)
class Outcome:
    """The views that were trained on, and this rank's share of their summed losses.

    Any later steps did nothing. `has_finite_gradients` speaks for those that no `GradientTally`
    counts.
    """

    steps: int
    loss: float
    has_finite_gradients: bool = True


class Gradients(Protocol):
    """Where views become gradients: in this process, over ranks, or a part of a view at a time."""

    status: Status

    def fuse(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        tensors: AdamTensors,
        state: Callable[[StepPlan], Arguments],
    ) -> None:
        """One view of a fusable method, with Adam's update inside the backward pass."""

    def store(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        """Leave the batch's mean gradient in `grad` of the table's tensors that require one."""

    def settle(self) -> Outcome: ...

    def release(self) -> None: ...


class Stride(NamedTuple):
    """An update stands for `steps` of the schedule, and looks at `views` views."""

    steps: int
    views: int


class Optimizer(Protocol):
    """Turns a batch of views into an update."""

    def stride(self, clock: Clock) -> Stride:
        """The size of the update that begins at `clock`."""

    def step(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        """May only queue the step."""

    def settle(self) -> Outcome:
        """Wait for the steps since the last call. It must not wait for other ranks."""

    def release(self) -> None:
        """Let go of the table's tensors, which are about to be replaced."""

    def up_to_date(self, table: Table, steps: int) -> Table:
        """The table with all deferred updates applied. The given one stays as it is."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold beyond the table, as JSON."""

    def restore(self, state: dict[str, Any]) -> None: ...


# Makes any part of the rows into that part of the model, as it is scored and saved.
Finish = Callable[[Table], Gaussians]


class Placement(Protocol):
    """Where the rows live. `parts`, `preview` and the writers are called in a task that is led."""

    team: Team

    def __len__(self) -> int:
        """The count of all rows."""

    def resident(self, batch: Sequence[Sample]) -> AbstractContextManager[Table]:
        """The rows that this batch needs, on the device; changes to them are kept."""

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        """Sum `survey` over all parts of the rows, then call `change` on each part."""

    def parts(self) -> Iterator[Table]:
        """All rows, to read, in at least one part. Each part has the shared tensors too."""

    def preview(self) -> Table:
        """All rows, or as many as may be held at once, to look at."""

    def wants_checkpoint(self) -> bool:
        """Whether one should be written now, though it is not yet due."""

    def write_checkpoint(self, path: Path, record: Record) -> None: ...

    def write_model(self, finish: Finish, folder: RunFolder) -> None: ...

    def drawing(self, finish: Finish) -> Drawing:
        """The model as it stands, to score. Every rank calls this, and a led task may use it."""

    def metrics(self) -> dict[str, Any]:
        """Further entries of metrics.json, or better values for those it has."""


@runtime_checkable
class HoldsItsRows(Protocol):
    """A placement whose ranks each have their rows in one table, for a method to draw itself."""

    table: Table

    def shared_drawing(self, own: Drawing) -> Drawing:
        """The picture of all rows, given that of this rank's. Every rank calls this."""
