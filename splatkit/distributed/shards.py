"""The placement that gives each row, with its optimiser state, to one rank."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.table import ROW_GROUPS, SHARED_GROUPS, Table
from splatkit.distributed.dealing import block_rows, even_out, is_uneven
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.whole_frames import whole_frames
from splatkit.formats.native import write_native_parts
from splatkit.formats.ply import write_ply_parts
from splatkit.methods.context import Census, Sample
from splatkit.methods.splats.smoothness import GRID_ORDER
from splatkit.training.checkpoint import Record, write_checkpoint
from splatkit.training.evaluation import Drawing, render_bytes
from splatkit.training.protocols import Finish
from splatkit.training.run_folder import RunFolder
from splatkit.training.team import Team

MOST_PREVIEW_ROWS = 1_000_000
# It indexes one shard's rows, and is sorted again where it is missing.
_UNSHAREABLE = f"state/{GRID_ORDER}"


class Sharded:
    """`room` says how many more rows this rank can hold, and `facts` gives its own metrics."""

    def __init__(
        self,
        table: Table,
        ranks: Ranks,
        room: Callable[[Table], int],
        facts: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.table, self._ranks, self._room, self._facts = table, ranks, room, facts
        self.team: Team = ranks
        self._fetch = ranks.offer(self._send_to_leader)
        self._preview: Table | None = None
        table.part = ranks.rank
        table.state.pop(GRID_ORDER, None)
        self._recount()

    def __len__(self) -> int:
        return sum(self.counts)

    def resident(self, batch: Sequence[Sample]) -> AbstractContextManager[Table]:
        self._preview = None
        return nullcontext(self.table)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        ranks, table, before = self._ranks, self.table, self.counts
        # New rows fall on all ranks about alike, so the fullest one sets the limit.
        room = ranks.size * int(ranks.share([self._room(table)]).min())
        change(table, Census(len(self), room, ranks.total(survey(table))))
        self._recount()
        if self.counts != before and is_uneven(self.counts):
            even_out(ranks, table, self.counts)
            self._recount()

    def parts(self) -> Iterator[Table]:
        return self._parts(ROW_GROUPS, 1)

    def preview(self) -> Table:
        if self._preview is None:
            stride = math.ceil(len(self) / MOST_PREVIEW_ROWS) or 1
            self._preview = Table.joined(list(self._parts(["columns"], stride)))
        return self._preview

    def wants_checkpoint(self) -> bool:
        return False

    def write_checkpoint(self, path: Path, record: Record) -> None:
        record = dataclasses.replace(record, shards=self.counts)
        write_checkpoint(path, record, len(self), self.parts())

    def write_model(self, finish: Finish, folder: RunFolder) -> None:
        write_native_parts(map(finish, self.parts()), len(self), folder.model)
        write_ply_parts(map(finish, self.parts()), len(self), folder.ply)

    def drawing(self, finish: Finish) -> Drawing:
        self.own_model = model = finish(self.table)
        own = Drawing(lambda camera: render_bytes(model, camera), model.background, model.device)
        return self.shared_drawing(own)

    def shared_drawing(self, own: Drawing) -> Drawing:
        """What draws this rank's rows, made to draw those of all."""

        def draw(camera: Camera) -> Tensor:
            with whole_frames(self._ranks):
                return own.draw(camera)

        return dataclasses.replace(own, draw=self._ranks.offer(draw))

    def metrics(self) -> dict[str, Any]:
        ranks = self._ranks.gather({"gaussians": len(self.table), **self._facts()})
        peak = max(rank.get("peak_memory_bytes", 0) for rank in ranks)
        return {"peak_memory_bytes": peak, "transport": self._ranks.transport, "ranks": ranks}

    def _recount(self) -> None:
        self.counts: list[int] = self._ranks.share([len(self.table)])[:, 0].astype(int).tolist()
        self.table.rows_elsewhere = len(self) - len(self.table)

    def _parts(self, groups: Sequence[str], stride: int) -> Iterator[Table]:
        step = stride * block_rows(len(self))
        for rank, count in enumerate(self.counts):
            for start in range(0, count if rank else max(1, count), step):
                rows = slice(start, min(start + step, count), stride)
                tensors = self._fetch(rank, rows, groups) if rank else self._own(rows, groups)
                shared = self.table.flattened(SHARED_GROUPS)
                yield Table.from_flattened(tensors | shared, self.table.device)

    def _own(self, rows: slice, groups: Sequence[str]) -> dict[str, Tensor]:
        tensors = sorted(self.table.flattened(groups).items())
        return {key: tensor[rows].contiguous() for key, tensor in tensors if key != _UNSHAREABLE}

    def _send_to_leader(self, owner: int, rows: slice, groups: Sequence[str]) -> dict[str, Tensor]:
        ranks, count = self._ranks, len(range(rows.stop)[rows])
        if ranks.rank == owner:
            for tensor in self._own(rows, groups).values():
                ranks.send(tensor, 0)
        if ranks.rank:
            return {}
        return {
            key: ranks.receive(like.new_empty(count, *like.shape[1:], device="cpu"), owner)
            for key, like in self._own(slice(0), groups).items()
        }
