"""The placement that gives each tile of a radiance field, with its moments, to one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from splatkit.core import memory
from splatkit.core.camera import Camera
from splatkit.core.table import SHARED_GROUPS, Table
from splatkit.methods.nerf.tiled import TiledNerfMethod, tile_of
from splatkit.placements.checkpoint import Checkpoint, Record
from splatkit.placements.placement import Drawer, Placement, Rates
from splatkit.placements.sharded.ranks import Ranks
from splatkit.training.placer import Start
from splatkit.training.schedule import Feed
from splatkit.training.sharded.placer import RankPlacer

T = TypeVar("T")
_CPU = torch.device("cpu")


class TilePlacer(RankPlacer):
    def restore(self, start: Start) -> Record:
        self._stored: dict[str, Tensor] = {}

        def read() -> Record:
            saved = Checkpoint.read(start.folder.checkpoint, _CPU)
            self._stored = saved.table.flattened(SHARED_GROUPS)
            return Record(saved.optimizer, saved.steps, saved.seconds, saved.identity)

        return self._ranks.lead(read)

    def place(self, start: Start, feed: Feed) -> Placement:
        ranks, method = self._ranks, start.method
        assert isinstance(method, TiledNerfMethod)
        if not start.continues:
            return Tiles(method.initial_table(), ranks, method)
        own: Mapping[str, Tensor] = {}
        for rank in range(ranks.size):
            theirs = {n: t for n, t in self._stored.items() if _owner(n, ranks) in (None, rank)}
            own = _carry(ranks, theirs, 0, rank) or own
        self._stored = {}
        return Tiles(Table.from_flattened(own, start.setup.device), ranks, method)


class Tiles(Placement):
    """To save and to score, rank 0 collects all tiles in its host's memory."""

    holds_all = False

    def __init__(self, table: Table, ranks: Ranks, method: TiledNerfMethod) -> None:
        super().__init__(table)
        self.team, self._ranks, self._method = ranks, ranks, method
        self._whole = cache(ranks.offer(self._collect))

    def resident(self, cameras: Sequence[Camera], rates: Rates) -> AbstractContextManager[object]:
        self._whole.cache_clear()
        return nullcontext()

    def parts(self) -> Iterator[Table]:
        yield self._whole()

    def preview(self) -> Table:
        return self._whole()

    def drawing(self, drawer: Drawer[T]) -> Callable[[Camera], T]:
        draw = cache(lambda: drawer(self._whole()))
        return lambda camera: draw()(camera)

    def metrics(self) -> dict[str, Any]:
        peak, method = memory.peak_bytes(self.table.device), self._method
        own = {"tiles": len(method.own_tiles), "exchanged_bytes": method.exchanged_bytes}
        ranks = self._ranks.gather(own | {"peak_memory_bytes": peak})
        peak = max(rank["peak_memory_bytes"] for rank in ranks)
        return {"peak_memory_bytes": peak, "transport": self._ranks.transport, "ranks": ranks}

    def _collect(self) -> Table:
        ranks = self._ranks
        held = {name: t.detach() for name, t in self.table.flattened(SHARED_GROUPS).items()}
        own = {name: tensor for name, tensor in held.items() if tile_of(name) is not None}
        for rank in range(1, ranks.size):
            held |= _carry(ranks, own, rank, 0)
        return Table.from_flattened({} if ranks.rank else dict(sorted(held.items())), _CPU)


def _owner(name: str, ranks: Ranks) -> int | None:
    return None if (tile := tile_of(name)) is None else tile % ranks.size


def _carry(
    ranks: Ranks, tensors: Mapping[str, Tensor], source: int, target: int
) -> Mapping[str, Tensor]:
    """The source's `tensors` on the target's host, and nothing elsewhere. Every rank calls it."""
    if source == target:
        return tensors if ranks.rank == target else {}
    shapes = ranks.gather({name: (t.shape, t.dtype) for name, t in tensors.items()})[source]
    if ranks.rank == source:
        for name in shapes:
            ranks.send(tensors[name], target)
    if ranks.rank != target:
        return {}
    return {
        name: ranks.receive(torch.empty(shape, dtype=dtype), source)
        for name, (shape, dtype) in shapes.items()
    }
