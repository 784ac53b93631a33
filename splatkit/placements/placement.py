"""The placement that keeps every row on one device, which is also the base of the others.

A placement moves rows, splats and gradients between the stages of a step. It restates no stage, and
knows no method.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.memory import free_bytes
from splatkit.core.table import Census, Table
from splatkit.placements.checkpoint import Record, write_checkpoint
from splatkit.raster.bands import Band
from splatkit.raster.project import Splats

T = TypeVar("T")
# Given some rows, the function that draws them. It calls `blend` once for each picture.
Drawer = Callable[[Table], Callable[[Camera], T]]

# Beyond the table, a row needs its splat, that splat's gradient and its share of the tile lists.
WORKING_BYTES_PER_ROW = 400
# Densifying and saving copy one column at a time, and the largest is about a quarter of the table.
_COPIED_SHARE = 0.4
_USABLE_SHARE = 0.9


class Team:
    """The ranks that train one model together. This one is a single process; see `Ranks`.

    Every rank makes the same calls in the same order, except inside a task that rank 0 leads.
    """

    rank, size = 0, 1

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks, with the same bits on each. It may overwrite `values`."""
        return values

    def agree(self, seconds: float, stop: bool) -> tuple[float, bool]:
        """Rank 0's seconds, and whether any rank wants to stop."""
        return seconds, stop

    def lead(self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0 alone. Every rank gets its result, or its InputError."""
        return task()


class Rates(NamedTuple):
    """Adam's rates in one update, by name: as the method gives them, and as they are applied."""

    given: Mapping[str, float]
    applied: Mapping[str, float]
    betas: tuple[float, float] | None = None


class StepStages(Protocol):
    """What a placement may ask of the step. All it reads of a view is its `camera`."""

    needs_whole_frames: bool

    def wants_absolute(self, view: Any, rows: Table) -> bool: ...

    def project(self, view: Any, rows: Table, out: Sequence[Tensor] | None = None) -> Splats: ...

    def draw(
        self, view: Any, rows: Table, band: Band | None, splats: Splats | None = None
    ) -> Splats: ...


class Placement:
    """`parts`, `preview` and the writers are called in a task that is led.

    Attributes:
        table: the rows that are on this device now, and the shared tensors.
        holds_all: whether those are always all rows.
        culls: whether `resident` reads its cameras.
        share: this rank's share of the rows, which is its weight in a loss that every rank takes.
    """

    team, holds_all, culls, share = Team(), True, False, 1.0

    def __init__(
        self, table: Table, memory_limit: int = 0, promised: Callable[[], int] = int
    ) -> None:
        """`promised` gives the bytes that others, such as the photo cache, have yet to take."""
        self.table, self._memory_limit, self._promised = table, memory_limit, promised

    def __len__(self) -> int:
        """The count of all rows."""
        return self.own_rows

    @property
    def own_rows(self) -> int:
        """The count of this rank's."""
        return len(self.table)

    def resident(self, cameras: Sequence[Camera], rates: Rates) -> AbstractContextManager[object]:
        """Around one update, in which `table` has the rows that these cameras need, if they fit."""
        return nullcontext()

    def rows_in_view(self) -> AbstractContextManager[Table]:
        """At least those, whether they fit or not, to read and to change the state of."""
        return nullcontext(self.table)

    def whole_frames(self) -> AbstractContextManager[object]:
        """Have `blend` add the splats of all other ranks, for a loss weighted by `share`."""
        return nullcontext()

    def carry(self, views: Sequence[T], step: StepStages) -> Iterator[tuple[T, Table, Splats]]:
        """Have each view drawn. Yields it with some rows, and their splats with gradients."""
        for view in views:
            band = Band.whole(view.camera.height)  # type: ignore[attr-defined]
            yield view, self.table, step.draw(view, self.table, band)

    def divide(self, splats: Tensor, width: int, height: int) -> tuple[Band | None, Any]:
        """The band of one view that this rank draws, and any route that brings its splats."""
        return Band.whole(height), None

    def sum_gradients(self, tensors: Sequence[Tensor]) -> None:
        """Of shared tensors, over the ranks."""

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        """Sum `survey` over all parts of the rows, then call `change` on each part."""
        row_bytes = self.table.bytes_per_row
        copied = _COPIED_SHARE * row_bytes
        usable = _USABLE_SHARE * self._free_bytes() - self._promised() - copied * len(self.table)
        room = max(0, int(usable / (row_bytes + copied + WORKING_BYTES_PER_ROW)))
        change(self.table, self._census(room, survey(self.table)))

    def parts(self) -> Iterator[Table]:
        """All rows, to read, in at least one part. Each part has the shared tensors too."""
        yield self.table

    def preview(self) -> Table:
        """All rows, or as many as may be held at once, to look at."""
        return self.table

    def drawing(self, drawer: Drawer[T]) -> Callable[[Camera], T]:
        """What draws all rows, from the world. Every rank calls this, and a led task may use it."""
        return drawer(self.table)

    def wants_checkpoint(self) -> bool:
        """Whether one should be written now, though it is not yet due."""
        return False

    def write_checkpoint(self, path: Path, record: Record) -> None:
        if self.table.is_even:
            write_checkpoint(path, record, len(self), self.parts())
        else:
            log.warning("A round was cut short, so the run will resume from its last checkpoint.")

    def makes_way_for(self, model_file: Path) -> bool:
        """Whether the model is to be written there."""
        return True

    def metrics(self) -> dict[str, Any]:
        """Further entries of metrics.json, or better values for those it has."""
        return {}

    def _free_bytes(self) -> int:
        return free_bytes(self.table.device, self._memory_limit)

    def _census(self, room: int, survey: Tensor) -> Census:
        return Census(len(self), room, survey)
