"""The placement that keeps rows on disk, and on the device only while they are in view."""

from __future__ import annotations

import dataclasses
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.seen import Seen
from splatkit.core.sizes import format_size
from splatkit.core.table import Table
from splatkit.formats.native import write_native_parts
from splatkit.formats.ply import write_ply_parts
from splatkit.methods.context import Census, Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.offload import disk, drawing
from splatkit.offload.directory import Directory, Frustum
from splatkit.offload.growth import regrown, surveyed
from splatkit.offload.pager import Pager
from splatkit.offload.pointer import Pointer
from splatkit.offload.refusals import refusal
from splatkit.offload.saved import Description, Saved
from splatkit.offload.split_view import PartedView, SplitView
from splatkit.offload.store import store_folder
from splatkit.offload.working_set import WorkingSet
from splatkit.training.checkpoint import Record
from splatkit.training.evaluation import Drawing
from splatkit.training.protocols import Finish
from splatkit.training.run_folder import RunFolder
from splatkit.training.schedule import Order
from splatkit.training.team import Alone, Team

_VIEWS_AHEAD = 16
# Fewer dead bytes than this share of the live ones are not worth a checkpoint.
_LEAST_SHARE_FREED = 0.1


class Paged:
    """
    Attributes:
        is_split: whether the present view's blocks do not fit on the device together.
        let_go: called before the working set's table is dropped.
        seen: gives the photos that the model has trained on.
        exact_until: checkpoints before this step also keep the working set as it is.
    """

    def __init__(
        self,
        pager: Pager,
        directory: Directory,
        shared: Table,
        description: Description,
        pointer: Pointer,
        method: SplatMethod,
        order: Order,
    ) -> None:
        self.team: Team = Alone()
        self.pager, self.is_split = pager, False
        self.let_go: Callable[[], None] = lambda: None
        self.seen: Callable[[], Seen] = Seen
        self._set = WorkingSet(pager, directory, lambda: self.let_go())
        self._shared, self._description, self._pointer = shared, description, pointer
        self._method, self._order = method, order
        self._no_rows = pager.layout.empty_table(0, pager.budget.device)
        self._needed = np.zeros(0, np.int64)
        self._is_torn, self.exact_until = False, 0
        self._views = self._split_views = self._rows_in_view = self._bytes_in_view = 0
        self._before = self._traffic()

    @property
    def directory(self) -> Directory:
        return self._set.directory

    def __len__(self) -> int:
        return self.directory.rows

    def resume(self, saved: Saved) -> None:
        self._set.restore(saved.working_set)

    def with_shared(self, rows: Table) -> Table:
        shared = self._shared
        elsewhere = len(self) - len(rows)
        return dataclasses.replace(
            rows, shared=shared.shared, shared_state=shared.shared_state, rows_elsewhere=elsewhere
        )

    @contextmanager
    def resident(self, batch: Sequence[Sample]) -> Iterator[Table]:
        """A split view gets a table of no rows, and its step streams `parts_in_view`."""
        with self._changing():
            clock = Clock(self.pager.history.steps + 1, 0.0)
            with torch.no_grad():
                camera = self._method.plan(self.with_shared(self._no_rows), batch[0], clock).camera
            self._needed, fits = self._set.hold(Frustum(camera))
            self.is_split = not self._fits_everywhere(fits)
            self._count_view()
            yield self.with_shared(self._set.slots.table if self._set.slots else self._no_rows)

    def parts_in_view(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each as indices into the directory, and as blocks."""
        return [(part, self.directory.blocks[part]) for part in self.pager.in_parts(self._needed)]

    def rows_in_view(self) -> Table:
        """A copy of the columns of the present view's blocks."""
        if not self.is_split:
            return self.with_shared(self._set.columns_of(self._needed))
        layout, blocks = self.pager.layout, self.directory.blocks[self._needed]
        # Joining holds them twice.
        size = 2 * int(blocks["rows"].sum()) * layout.table_row_bytes(False)
        if size > self.pager.budget.splat_bytes:
            cause = f"has a `supplement`, which needs {format_size(size)} for the rows of one view"
            remedy = "Raise the memory limits or --paging.working-set, or leave out --offload"
            raise InputError(f"--method {self._method.name}", cause, remedy)
        parts = self.pager.tables(self.pager.in_parts(blocks), with_state=False)
        none = layout.empty_table(0, self.pager.budget.device, with_state=False)
        return self.with_shared(Table.joined([none, *parts]))

    def look_ahead(self) -> None:
        """From within a step, start to fetch the blocks of those after it."""
        views, first = self._method.setup.scene.views, self.pager.history.steps + 1
        known = self._set.upcoming
        upcoming = {
            position: known[position]
            if position in known
            else self.directory.visible(Frustum(views[self._order.at(position)].camera))
            for position in range(first, first + _VIEWS_AHEAD)
        }
        self._set.expect(upcoming)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        def change_part(rows: Table, census: Census) -> None:
            known = {*rows.columns, *rows.state}
            rows.shared, rows.shared_state = self._shared.shared, self._shared.shared_state
            rows.rows_elsewhere = census.rows - len(rows)
            change(rows, census)
            if added := sorted({*rows.columns, *rows.state} - known):
                raise refusal(self._method, f"its `refine` adds {added[0]} to the table")

        self._release()
        with self._changing():
            room = disk.room_for_rows(self.pager.store, self.pager.layout, self.directory.blocks)
            total = surveyed(self.pager, self.directory, lambda t: survey(self.with_shared(t)))
            census = self._census(room, total)
            self._set.use(regrown(self.pager, self.directory, census, change_part, self.team))

    def parts(self) -> Iterator[Table]:
        """The first has no rows, and so costs nothing."""
        yield self.with_shared(Table(self._no_rows.columns))
        self._release()
        for table in self.pager.tables(self.pager.in_parts(self.directory.blocks), False):
            yield self.with_shared(table)

    def preview(self) -> Table:
        """The working set, or where there is none, a part of the last view."""
        if self._set.slots:
            return self.with_shared(self._set.slots.table)
        is_known = len(self._needed) and self._needed[-1] < len(self.directory)
        blocks = self.directory.blocks[self._needed if is_known else slice(None)]
        tables = self.pager.tables(self.pager.in_parts(blocks)[:1], with_state=False)
        return self.with_shared(next(tables, self._no_rows))

    def wants_checkpoint(self) -> bool:
        """Once the seeds are in, and when the last one holds space that the disk is short of."""
        store = self.pager.store
        if store.snapshot is None:
            return True
        held = store.log.waste(committed=True)
        is_worthwhile = held > _LEAST_SHARE_FREED * store.log.live_bytes
        return is_worthwhile and store.free_bytes() < held + 2 * self.pager.cache.arena.nbytes

    def write_checkpoint(self, path: Path, record: Record) -> None:
        if self._is_torn:
            log.warning("The step was cut short, so the run will resume from its last checkpoint.")
        else:
            self._commit(path, record, secrets.token_hex(8))

    def _commit(self, path: Path, record: Record, commit: str) -> None:
        with self._flushed(record, commit) as saved, self._pointer.around_commit(path, commit):
            self.pager.store.commit(saved.snapshot())

    def write_model(self, finish: Finish, folder: RunFolder) -> None:
        size = len(self) * (self.pager.layout.table_row_bytes(False) + 12)
        for path, write in ((folder.ply, write_ply_parts), (folder.model, write_native_parts)):
            # The store has the model, and a file of an earlier step must not pass for it.
            path.unlink(missing_ok=True)
            if not self._description.settings.model_files:
                continue
            if size < shutil.disk_usage(folder.path).free - self.pager.cache.arena.nbytes:
                write(map(finish, self.parts()), len(self), path)
            else:
                log.warning(
                    f"No room for {path} ({format_size(size)}). The run works without it, and "
                    "splatkit export can write it elsewhere."
                )

    def drawing(self, finish: Finish) -> Drawing:
        def with_shared(rows: Table) -> Gaussians:
            return finish(self.with_shared(rows))

        def draw(camera: Camera) -> Tensor:
            self._release()
            sources = [(self.pager, self.directory)]
            with closing(self.view_of(camera)) as view:
                image = drawing.draw_into(view, sources, with_shared, camera).image
            return image.clamp_(0, 1).mul_(255).round_().byte()

        return Drawing(draw, self._description.attributes["background"], self.pager.budget.device)

    def metrics(self) -> dict[str, Any]:
        """Of the steps since the run was last started, as they stood after the last of those."""
        pager, blocks, views = self.pager, self.directory.blocks, max(1, self._views)
        used = {name: count - self._before[name] for name, count in self._latest.items()}
        offload = {
            "store": str(store_folder(self._pointer.store, self.team.rank, self.team.size)),
            "blocks": len(blocks),
            "share_trained": float(blocks["trained"].mean()) if len(blocks) else 0.0,
            "bytes_per_row": pager.store.log.live_bytes / max(1, self.directory.rows),
            "split_views": self._split_views,
            "rows_in_view": self._rows_in_view / views,
            "bytes_in_view": self._bytes_in_view / views,
            "device_hit_rate": self._set.hits / max(1, self._set.hits + self._set.misses),
            "cache_hit_rate": used["hits"] / max(1, used["hits"] + used["misses"]),
            "stalled_seconds": used["stalled"],
        }
        per_step = {name: count / views for name, count in used.items() if name.startswith("bytes")}
        return {"offload": offload | per_step}

    def view_of(self, camera: Camera) -> PartedView:
        return SplitView(camera, self.pager.budget, self.pager.store.folder)

    def _fits_everywhere(self, fits: bool) -> bool:
        return fits

    def _census(self, room: int, survey: Tensor) -> Census:
        return Census(len(self), room, survey)

    @contextmanager
    def _flushed(self, record: Record, commit: str) -> Iterator[Saved]:
        """Around a commit."""
        directory = self._set.saved_directory()
        self.pager.flush()
        try:
            yield Saved(
                self._description,
                directory,
                self.pager.history,
                self._shared,
                record,
                self._method.way_back(self._shared),
                commit,
                working_set=self._set.stash() if record.steps < self.exact_until else {},
                next_key=self.pager.next_key,
                seen=self.seen(),
            )
        finally:
            self._set.drop_stash()

    def _count_view(self) -> None:
        rows = self.directory.blocks["rows"][self._needed]
        self._views += 1
        self._split_views += self.is_split
        self._rows_in_view += int(rows.sum())
        self._bytes_in_view += int(self.pager.layout.record_bytes(rows, np.array(True)).sum())

    def _traffic(self) -> dict[str, float]:
        pager, cache, records = self.pager, self.pager.cache, self.pager.store.log
        self._latest: dict[str, float] = {
            "bytes_to_device": pager.bytes_in,
            "bytes_from_device": pager.bytes_out,
            "bytes_read": records.bytes_read + records.bytes_compacted,
            "bytes_written": records.bytes_written,
            "hits": cache.hits,
            "misses": cache.misses,
            "stalled": cache.stalled_seconds,
        }
        return self._latest

    def _release(self) -> None:
        with self._changing(is_training=False):
            self._set.release()

    @contextmanager
    def _changing(self, is_training: bool = True) -> Iterator[None]:
        """After an error in here, some blocks are a step ahead of others, or lost."""
        was_torn, self._is_torn = self._is_torn, True
        yield
        self._is_torn = was_torn
        if is_training:
            self._traffic()
