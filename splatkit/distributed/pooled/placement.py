"""The placement whose rows lie in one store for each rank."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.files import WriteError
from splatkit.core.table import Table
from splatkit.distributed.pooled.view import PooledView
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.shards import MOST_PREVIEW_ROWS
from splatkit.methods.context import Census
from splatkit.offload.placement import Paged
from splatkit.offload.split_view import PartedView
from splatkit.training import memory
from splatkit.training.checkpoint import Record
from splatkit.training.evaluation import Drawing
from splatkit.training.protocols import Finish


class Pooled(Paged):
    """Rows stay on the rank that seeded them or their parent. Seeds are dealt in turn."""

    def __init__(self, ranks: Ranks, *parts: Any) -> None:
        super().__init__(*parts)
        self.team = self._ranks = ranks
        self._outgoing: Iterator[Table] = iter(())
        self._is_due = self.pager.store.snapshot is None
        self._begin_all, self._fetch = ranks.offer(self._begin), ranks.offer(self._send_to_leader)
        self._prepare_all = ranks.offer(self._prepare)
        self._confirm_all = ranks.offer(self._confirm)
        self._recount()

    def __len__(self) -> int:
        return sum(self._counts)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        super().refine(survey, change)
        self._recount()

    def parts(self) -> Iterator[Table]:
        yield self.with_shared(Table(self._no_rows.columns))
        yield from self._fetched(is_preview=False)

    def preview(self) -> Table:
        return self.with_shared(Table.joined(list(self._fetched(is_preview=True))))

    def wants_checkpoint(self) -> bool:
        return self._is_due

    def _commit(self, path: Path, record: Record, commit: str) -> None:
        record, store = dataclasses.replace(record, shards=self._counts), self.pager.store
        if failures := self._prepare_all(record, commit):
            raise WriteError(*failures[0])
        with self._pointer.around_commit(path, commit):
            store.confirm()
        self._confirm_all()

    def drawing(self, finish: Finish) -> Drawing:
        own = super().drawing(finish)
        return dataclasses.replace(own, draw=self._ranks.offer(own.draw))

    def metrics(self) -> dict[str, Any]:
        peak = memory.peak_bytes(self._ranks.device)
        own = {"gaussians": self.directory.rows, "peak_memory_bytes": peak}
        ranks = self._ranks.gather(own | {"sent_bytes": self._ranks.sent_bytes} | super().metrics())
        peak = max(rank["peak_memory_bytes"] for rank in ranks)
        return {"peak_memory_bytes": peak, "transport": self._ranks.transport, "ranks": ranks}

    def view_of(self, camera: Camera) -> PartedView:
        return PooledView(self._ranks, camera)

    def _fits_everywhere(self, fits: bool) -> bool:
        votes = self._ranks.share([not fits, super().wants_checkpoint()])
        is_split, self._is_due = bool(votes[:, 0].any()), bool(votes[:, 1].any())
        if is_split:
            self._set.release()
        return not is_split

    def _census(self, room: int, survey: Tensor) -> Census:
        # Ranks on one host are taken to share a disk.
        least = int(self._ranks.share([room // self._ranks.neighbours]).min())
        return Census(len(self), self._ranks.size * least, self._ranks.total(survey))

    def _recount(self) -> None:
        self._counts: list[int] = (
            self._ranks.share([self.directory.rows])[:, 0].astype(int).tolist()
        )

    def _prepare(self, record: Record, commit: str) -> list[tuple[Path, OSError]]:
        """What could not be written, on any rank."""
        failure = None
        try:
            with self._flushed(record, commit) as saved:
                self.pager.store.prepare(saved.snapshot())
        except WriteError as error:
            cause = error.__cause__
            failure = Path(error.subject), cause if isinstance(cause, OSError) else OSError(cause)
        return list(filter(None, self._ranks.gather(failure)))

    def _confirm(self) -> None:
        if self._ranks.rank:
            self.pager.store.confirm()
        self._is_due = False

    def _fetched(self, is_preview: bool) -> Iterator[Table]:
        self._begin_all(is_preview)
        yield from self._outgoing
        for owner in range(1, self._ranks.size):
            while (columns := self._fetch(owner)) is not None:
                yield self.with_shared(Table(columns))

    def _begin(self, is_preview: bool) -> None:
        if not is_preview:
            self._outgoing = super().parts()
            next(self._outgoing)
            return
        table = super().preview()
        stride = math.ceil(len(table) * self._ranks.size / MOST_PREVIEW_ROWS) or 1
        self._outgoing = iter([Table({name: t[::stride] for name, t in table.columns.items()})])

    def _send_to_leader(self, owner: int) -> dict[str, Tensor] | None:
        """The columns of `owner`'s next part, or None after its last."""
        ranks = self._ranks
        if ranks.rank == owner:
            table = next(self._outgoing, None)
            ranks.send(torch.tensor([-1 if table is None else len(table)]), 0)
            for name in self._no_rows.columns if table else ():
                assert table is not None
                ranks.send(table[name].contiguous(), 0)
        if ranks.rank or (count := int(ranks.receive(torch.tensor([0]), owner))) < 0:
            return None
        return {
            name: ranks.receive(like.new_empty(count, *like.shape[1:], device="cpu"), owner).to(
                like
            )
            if count
            else like
            for name, like in self._no_rows.columns.items()
        }
