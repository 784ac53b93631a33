"""The placement that gives each tile of a radiance field, with its moments, to one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatkit.core.table import SHARED_GROUPS, Table
from splatkit.distributed.placer import RankPlacer
from splatkit.distributed.ranks import Ranks
from splatkit.formats import write_model
from splatkit.methods.context import Census, Sample
from splatkit.methods.nerf.tiled import TiledNerfMethod, tile_of
from splatkit.training import memory
from splatkit.training.checkpoint import Checkpoint, Record, write_checkpoint
from splatkit.training.evaluation import Drawing, render_bytes
from splatkit.training.feed import Feed
from splatkit.training.field_adam import FieldAdam
from splatkit.training.placer import Start
from splatkit.training.protocols import Finish, Optimizer, Placement
from splatkit.training.run_folder import RunFolder
from splatkit.training.team import Team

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

    def optimizer(self, start: Start, placement: Placement) -> Optimizer:
        return FieldAdam(start.method, start.setup.device)


class Tiles:
    """To save and to score, rank 0 collects all tiles in its host's memory."""

    def __init__(self, table: Table, ranks: Ranks, method: TiledNerfMethod) -> None:
        self.table, self._ranks, self._method = table, ranks, method
        self.team: Team = ranks
        self._whole = cache(ranks.offer(self._collect))

    def __len__(self) -> int:
        return 0

    def resident(self, batch: Sequence[Sample]) -> AbstractContextManager[Table]:
        self._whole.cache_clear()
        return nullcontext(self.table)

    def refine(
        self, survey: Callable[[Table], Tensor], change: Callable[[Table, Census], None]
    ) -> None:
        """A field does not grow."""

    def parts(self) -> Iterator[Table]:
        yield self._whole()

    def preview(self) -> Table:
        return self._whole()

    def wants_checkpoint(self) -> bool:
        return False

    def write_checkpoint(self, path: Path, record: Record) -> None:
        write_checkpoint(path, record, 0, self.parts())

    def write_model(self, finish: Finish, folder: RunFolder) -> None:
        write_model(finish(self._whole()), folder.model)

    def drawing(self, finish: Finish) -> Drawing:
        device, settings = self.table.device, self._method.settings
        model = cache(lambda: finish(self._whole()).to(device))
        return Drawing(lambda camera: render_bytes(model(), camera), settings.background, device)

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
