"""--ranks with --offload: each rank pages its share of the rows from a store of its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.files import WriteError
from splatkit.core.table import Census, Table
from splatkit.placements.checkpoint import Record
from splatkit.placements.paged.placement import Paged
from splatkit.placements.placement import Drawer
from splatkit.placements.sharded.placement import MOST_PREVIEW_ROWS, OverRanks
from splatkit.placements.sharded.ranks import Ranks

T = TypeVar("T")


class Pooled(Paged, OverRanks):
    """Rows stay on the rank that seeded them or their parent. Seeds are dealt in turn."""

    def __init__(self, ranks: Ranks, *parts: Any) -> None:
        self.counts = []
        super().__init__(*parts)
        self._outgoing: Iterator[Table] = iter(())
        self._is_due = self.pager.store.snapshot is None
        self._begin_all, self._fetch = ranks.offer(self._begin), ranks.offer(self._send_to_leader)
        self._prepare_all = ranks.offer(self._prepare)
        self._confirm_all = ranks.offer(self._confirm)
        self._join(ranks)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        super().refine(survey, change)
        self.adopt_leaders_shared()
        self._recount()

    def parts(self) -> Iterator[Table]:
        yield self._no_rows(with_state=False)
        yield from self._fetched(is_preview=False)

    def preview(self) -> Table:
        return self.with_shared(Table.joined(list(self._fetched(is_preview=True))))

    def wants_checkpoint(self) -> bool:
        return self._is_due

    def _commit(self, path: Path, record: Record, commit: str) -> None:
        record, store = dataclasses.replace(record, shards=self.counts), self.pager.store
        if failures := self._prepare_all(record, commit):
            raise WriteError(*failures[0])
        with self._pointer.around_commit(path, commit):
            store.confirm()
        self._confirm_all()

    def drawing(self, drawer: Drawer[T]) -> Callable[[Camera], T]:
        return self.team.offer(super().drawing(drawer))

    def metrics(self) -> dict[str, Any]:
        return self._metrics_of_ranks(super().metrics())

    def _drop_table(self) -> None:
        super()._drop_table()
        self._buffers.clear()

    def _fits_everywhere(self, fits: bool) -> bool:
        votes = self.team.share([not fits, super().wants_checkpoint()])
        is_split, self._is_due = bool(votes[:, 0].any()), bool(votes[:, 1].any())
        if is_split:
            self._set.release()
        return not is_split

    def _census(self, room: int, survey: Tensor) -> Census:
        """Ranks on one host are taken to share a disk."""
        return super()._census(room // self.team.neighbours, survey)

    def _prepare(self, record: Record, commit: str) -> list[tuple[Path, OSError]]:
        """What could not be written, on any rank."""
        failure = None
        try:
            with self._flushed(record, commit) as saved:
                self.pager.store.prepare(saved.snapshot())
        except WriteError as error:
            cause = error.__cause__
            failure = Path(error.subject), cause if isinstance(cause, OSError) else OSError(cause)
        return list(filter(None, self.team.gather(failure)))

    def _confirm(self) -> None:
        if self.team.rank:
            self.pager.store.confirm()
        self._is_due = False

    def _fetched(self, is_preview: bool) -> Iterator[Table]:
        self._begin_all(is_preview)
        yield from self._outgoing
        for owner in range(1, self.team.size):
            while (columns := self._fetch(owner)) is not None:
                yield self.with_shared(Table(columns))

    def _begin(self, is_preview: bool) -> None:
        if not is_preview:
            self._outgoing = super().parts()
            next(self._outgoing)
            return
        table = super().preview()
        stride = math.ceil(len(table) * self.team.size / MOST_PREVIEW_ROWS) or 1
        self._outgoing = iter([Table({name: t[::stride] for name, t in table.columns.items()})])

    def _send_to_leader(self, owner: int) -> dict[str, Tensor] | None:
        """The columns of `owner`'s next part, or None after its last."""
        ranks, columns = self.team, self._no_rows(with_state=False).columns
        if ranks.rank == owner:
            table = next(self._outgoing, None)
            ranks.send(torch.tensor([-1 if table is None else len(table)]), 0)
            for name in columns if table else ():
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
            for name, like in columns.items()
        }
