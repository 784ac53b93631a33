"""The placement that keeps every row on one device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from splatkit.core.errors import log
from splatkit.core.table import Table
from splatkit.formats import write_model
from splatkit.methods.context import Census, Sample
from splatkit.methods.drawing import for_format
from splatkit.training.checkpoint import Record, write_checkpoint
from splatkit.training.evaluation import Drawing
from splatkit.training.memory import free_bytes
from splatkit.training.protocols import Finish
from splatkit.training.run_folder import RunFolder
from splatkit.training.team import Alone, Team

# Beyond the table, a row needs its splat, that splat's gradient and its share of the tile lists.
WORKING_BYTES_PER_ROW = 400
# Growing and saving copy one column at a time, and the largest is about a quarter of the table.
_COPIED_SHARE = 0.4
_USABLE_SHARE = 0.9


class InMemory:
    def __init__(
        self, table: Table, memory_limit: int = 0, promised: Callable[[], int] = int
    ) -> None:
        """`promised` gives the bytes that others, such as the photo cache, have yet to take."""
        self.team: Team = Alone()
        self.table, self._memory_limit, self._promised = table, memory_limit, promised

    def __len__(self) -> int:
        return len(self.table)

    def resident(self, batch: Sequence[Sample]) -> AbstractContextManager[Table]:
        return nullcontext(self.table)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        table = self.table
        room = room_for_rows(table, free_bytes(table.device, self._memory_limit), self._promised())
        change(table, Census(len(table), room, survey(table)))

    def parts(self) -> Iterator[Table]:
        yield self.table

    def preview(self) -> Table:
        return self.table

    def wants_checkpoint(self) -> bool:
        return False

    def write_checkpoint(self, path: Path, record: Record) -> None:
        if self.table.is_even:
            write_checkpoint(path, record, len(self), self.parts())
        else:
            log.warning("A round was cut short, so the run will resume from its last checkpoint.")

    def write_model(self, finish: Finish, folder: RunFolder) -> None:
        model = finish(self.table)
        write_model(model, folder.model)
        write_model(for_format(model, folder.ply), folder.ply)

    def drawing(self, finish: Finish) -> Drawing:
        return Drawing.of(finish(self.table))

    def shared_drawing(self, own: Drawing) -> Drawing:
        return own

    def metrics(self) -> dict[str, Any]:
        return {}


def room_for_rows(table: Table, free: int, promised: int) -> int:
    """How many rows `table` can gain in `free` bytes, of which others are `promised` some."""
    copied = _COPIED_SHARE * table.bytes_per_row
    usable = _USABLE_SHARE * free - promised - copied * len(table)
    return max(0, int(usable / (table.bytes_per_row + copied + WORKING_BYTES_PER_ROW)))
