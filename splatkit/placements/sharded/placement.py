"""Placements over ranks. Each projects its own rows, and draws bands with everyone's splats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.memory import free_bytes, peak_bytes
from splatkit.core.table import GRID_ORDER, ROW_GROUPS, SHARED_GROUPS, Census, Table
from splatkit.placements.checkpoint import Record, write_checkpoint
from splatkit.placements.placement import Drawer, Placement, Rates, StepStages
from splatkit.placements.sharded.dealing import block_rows, even_out, is_uneven
from splatkit.placements.sharded.partition import Partition
from splatkit.placements.sharded.ranks import Arrival, RankRoute, Ranks
from splatkit.placements.sharded.whole_frames import WholeFrames
from splatkit.raster.bands import LOSS_MARGIN, Band
from splatkit.raster.blend import substitute_blending
from splatkit.raster.buffers import Buffers
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS

T = TypeVar("T")
MOST_PREVIEW_ROWS = 1_000_000
_UNSHAREABLE = f"state/{GRID_ORDER}"
# Each view of a round keeps about 100 bytes for every row, so this many take a gigabyte.
_MOST_ROUND_ROWS = 10_000_000


def round_size(batch: int, ranks: int, rows: int) -> int:
    """How many views travel together. A batch has two rounds or more, so that they can overlap."""
    return max(1, min(math.ceil(batch / 2), ranks, _MOST_ROUND_ROWS * ranks // max(1, rows)))


@dataclass(eq=False)
class _Round:
    """`arrivals` are first the splats on their way out, and then the gradients coming back."""

    views: Sequence[Any]
    splats: list[Splats]
    partition: Partition
    arrivals: list[Arrival]


class OverRanks(Placement):
    """What placements over ranks have in common, wherever each rank keeps its rows.

    Attributes:
        counts: of each rank's rows.
        note: is told each round's views and their partition.
    """

    team: Ranks
    holds_all = False

    def _join(self, ranks: Ranks) -> None:
        self.team, self._buffers = ranks, Buffers(ranks.device)
        self.note: Callable[[Sequence[Any], Partition], None] = lambda *_: None
        self._recount()

    def __len__(self) -> int:
        return sum(self.counts)

    def whole_frames(self) -> AbstractContextManager[object]:
        return substitute_blending(WholeFrames(self.team, 1 / self.share))

    def carry(self, views: Sequence[T], step: StepStages) -> Iterator[tuple[T, Table, Splats]]:
        """While one round is drawn, the next one's splats and the last one's gradients travel."""
        table = self.table
        if step.needs_whole_frames:
            for view in views:
                with self.whole_frames():
                    splats = step.draw(view, table, None)
                yield view, table, splats
            return
        size = round_size(len(views), self.team.size, len(self))
        rounds = (
            self._send(views[start : start + size], step, start // size % 3)
            for start in range(0, len(views), size)
        )
        returning: _Round | None = None
        current: _Round | None = next(rounds)
        while current or returning:
            following = next(rounds, None)
            if current:
                self._draw(current, step)
            if returning:
                sums = [
                    each().unflatten(0, (len(returning.views), -1)) for each in returning.arrivals
                ]
                for number, splats in enumerate(returning.splats):
                    splats.set_gradients(*(each[number] for each in sums))
                    yield returning.views[number], table, splats
            returning, current = current, following

    def divide(self, splats: Tensor, width: int, height: int) -> tuple[Band | None, RankRoute]:
        partition = Partition(self.team, splats[None], [(width, height)], LOSS_MARGIN)
        return (partition.own[0].band if partition.own else None), partition.route

    def sum_gradients(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        pieces = [torch.zeros_like(t) if t.grad is None else t.grad for t in tensors]
        used = pieces[0].new_tensor([tensor.grad is not None for tensor in tensors])
        total = self.team.total(torch.cat([*(piece.flatten() for piece in pieces), used]))
        *sums, used = total.split([*(tensor.numel() for tensor in tensors), len(tensors)])
        for tensor, gradient, is_used in zip(tensors, sums, used.tolist(), strict=True):
            tensor.grad = gradient.view_as(tensor).to(tensor, copy=True) if is_used else None

    def adopt_leaders_shared(self) -> None:
        """A method may have drawn its shared tensors at random, or made them of its own rows."""
        ranks, table = self.team, self.table
        flat = ranks.lead(lambda: {n: t.cpu() for n, t in table.flattened(SHARED_GROUPS).items()})
        leaders = Table.from_flattened(flat if ranks.rank else {}, table.device)
        for group in SHARED_GROUPS if ranks.rank else ():
            getattr(table, group).clear()
            getattr(table, group).update(getattr(leaders, group))

    def drawing(self, drawer: Drawer[T]) -> Callable[[Camera], T]:
        own = super().drawing(drawer)

        @torch.no_grad()
        def draw(camera: Camera) -> T:
            with self.whole_frames():
                return own(camera)

        return self.team.offer(draw)

    def _metrics_of_ranks(self, own: dict[str, Any]) -> dict[str, Any]:
        team, peak = self.team, peak_bytes(self.team.device)
        common = {"gaussians": self.own_rows, "peak_memory_bytes": peak}
        ranks = team.gather(common | {"sent_bytes": team.sent_bytes} | own)
        peak = max(rank["peak_memory_bytes"] for rank in ranks)
        return {"peak_memory_bytes": peak, "transport": team.transport, "ranks": ranks}

    def _census(self, room: int, survey: Tensor) -> Census:
        """New rows fall on all ranks about alike, so the fullest one sets the limit."""
        ranks = self.team
        self._buffers.clear()
        room = ranks.size * int(ranks.share([room]).min())
        return Census(len(self), room, ranks.total(survey), sum(self.counts[: ranks.rank]))

    def _recount(self) -> None:
        self.counts: list[int] = self.team.share([self.own_rows])[:, 0].astype(int).tolist()
        weights = [count or 1e-3 for count in self.counts]  # A rank without rows still draws.
        self.share = weights[self.team.rank] / sum(weights)

    def _send(self, views: Sequence[Any], step: StepStages, slot: int) -> _Round:
        table = self.table
        rows = self._buffers(f"splats {slot}", len(views), len(table), SPLAT_FLOATS)
        colors = self._buffers(f"colors {slot}", len(views), len(table), 3)
        splats = [step.project(view, table, (rows[n], colors[n])) for n, view in enumerate(views)]
        sizes = [(each.width, each.height) for each in splats]
        partition = Partition(self.team, rows, sizes, LOSS_MARGIN)
        arrivals = [partition.route.begin_send(each.flatten(0, 1)) for each in (rows, colors)]
        self.note(views, partition)
        return _Round(views, splats, partition, arrivals)

    def _draw(self, this: _Round, step: StepStages) -> None:
        partition, table = this.partition, self.table
        rows, colors = (partition.per_share(arrival()) for arrival in this.arrivals)
        widths = SPLAT_FLOATS, 3, *[2] * step.wants_absolute(this.views[0], table)
        gradients: list[list[Tensor]] = [[torch.empty(0, n, device=table.device)] for n in widths]
        for share, its_rows, its_colors in zip(partition.own, rows, colors, strict=True):
            view, own = this.views[share.view], this.splats[share.view]
            drawn = step.draw(
                view, table, share.band, Splats(its_rows, its_colors, own.width, own.height)
            )
            found = drawn.rows.grad, drawn.features.grad, drawn.absolute_gradients
            for pieces, piece in zip(gradients, filter(torch.is_tensor, found), strict=True):
                pieces.append(piece)
        joined = (pieces[-1] if len(pieces) < 3 else torch.cat(pieces) for pieces in gradients)
        this.arrivals = [partition.route.begin_send_back(partition.as_arrived(g)) for g in joined]


class Sharded(OverRanks):
    """Each row, with its optimiser state, is in one rank's memory.

    Attributes:
        facts: gives further metrics of this rank.
    """

    def __init__(
        self, table: Table, ranks: Ranks, memory_limit: int = 0, promised: Callable[[], int] = int
    ) -> None:
        super().__init__(table, memory_limit, promised)
        self.facts: Callable[[], dict[str, Any]] = dict
        self._fetch = ranks.offer(self._send_to_leader)
        self._preview: Table | None = None
        table.part = ranks.rank
        table.state.pop(GRID_ORDER, None)
        self._join(ranks)

    def resident(self, cameras: Sequence[Camera], rates: Rates) -> AbstractContextManager[object]:
        self._preview = None
        return nullcontext()

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        before = self.counts
        super().refine(survey, change)
        self.adopt_leaders_shared()
        self._recount()
        if self.counts != before and is_uneven(self.counts):
            even_out(self.team, self.table, self.counts)
            self._recount()

    def parts(self) -> Iterator[Table]:
        return self._parts(ROW_GROUPS, 1)

    def preview(self) -> Table:
        if self._preview is None:
            stride = math.ceil(len(self) / MOST_PREVIEW_ROWS) or 1
            self._preview = Table.joined(list(self._parts(["columns"], stride)))
        return self._preview

    def write_checkpoint(self, path: Path, record: Record) -> None:
        record = dataclasses.replace(record, shards=self.counts)
        write_checkpoint(path, record, len(self), self.parts())

    def metrics(self) -> dict[str, Any]:
        return self._metrics_of_ranks(self.facts())

    def _free_bytes(self) -> int:
        return min(free_bytes(self.table.device) // self.team.neighbours, super()._free_bytes())

    def _recount(self) -> None:
        super()._recount()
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
        ranks, count = self.team, len(range(rows.stop)[rows])
        if ranks.rank == owner:
            for tensor in self._own(rows, groups).values():
                ranks.send(tensor, 0)
        if ranks.rank:
            return {}
        return {
            key: ranks.receive(like.new_empty(count, *like.shape[1:], device="cpu"), owner)
            for key, like in self._own(slice(0), groups).items()
        }
