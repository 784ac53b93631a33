"""Setting one rank's part of a run up."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.distributed.copies import check_same_model, check_same_scene
from splatkit.distributed.dealing import deal_checkpoint, read_own_rows
from splatkit.distributed.feed import RankFeed
from splatkit.distributed.gradients import ShardedGradients, round_size
from splatkit.distributed.partition import Partition
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.shards import Sharded
from splatkit.formats.tensor_file import TensorFile
from splatkit.kernels.backend import choose_device
from splatkit.methods.context import Sample
from splatkit.training import memory
from splatkit.training.checkpoint import Record, open_checkpoint
from splatkit.training.config import Config
from splatkit.training.feed import Feed
from splatkit.training.loop import Trainer
from splatkit.training.placement import room_for_rows
from splatkit.training.placer import Placer, Start
from splatkit.training.protocols import Gradients, Method, Placement
from splatkit.training.schedule import ViewOrder


def device_of(local_rank: int, config: Config) -> torch.device:
    """Unless a GPU is named, each rank of a host takes the next one."""
    device = choose_device(config.device)
    if device.type == "cuda" and ":" not in config.device:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return device


class RankPlacer(Placer):
    """What all placements over ranks have in common."""

    def __init__(self, ranks: Ranks, local_rank: int) -> None:
        self.team = self._ranks = ranks
        self._local_rank = local_rank

    def device(self, config: Config) -> torch.device:
        device = device_of(self._local_rank, config)
        self._ranks.use(device)
        return device

    def trainer(self, start: Start) -> Trainer:
        check_same_scene(self._ranks, start.setup.scene)
        if start.config.init and not start.continues:
            check_same_model(self._ranks, Path(start.config.init))
        return super().trainer(start)

    def leaders_shared(self, table: Table) -> dict[str, torch.Tensor]:
        """Rank 0's shared tensors, since a method may have drawn them at random."""
        shared = self._ranks.lead(lambda: {name: t.cpu() for name, t in table.shared.items()})
        return {name: tensor.to(table.device) for name, tensor in shared.items()}

    def photo_cache_bytes(self, start: Start) -> int:
        sharers = 1 if start.config.photo_cache or start.memory_limit else self._ranks.neighbours
        return super().photo_cache_bytes(start) // sharers


class ShardPlacer(RankPlacer):
    def __init__(self, ranks: Ranks, local_rank: int) -> None:
        super().__init__(ranks, local_rank)
        self._file: TensorFile | None = None
        self._load = 0.0

    def initial_model(self, path: Path) -> Gaussians:
        return read_own_rows(path, self._ranks.rank, self._ranks.size)

    def check(self, config: Config, method: Method) -> None:
        if not getattr(method, "splits_over_ranks", False):
            cause = "needs all of its model in one process"
            raise InputError(
                f"--ranks with the method {method.name}", cause, "Train it on one rank"
            )

    def restore(self, start: Start) -> Record:
        def read() -> Record:
            self._file = start.stack.enter_context(
                closing(open_checkpoint(start.folder.checkpoint))
            )
            return Record(**self._file.metadata)

        self._record = self._ranks.lead(read)
        return self._record

    def feed(self, start: Start, done: int) -> Feed:
        views, cache = start.setup.scene.views, self.photo_cache(start)
        order = ViewOrder(len(views), start.config.seed)
        self._feed = RankFeed(views, cache, order, done, self._ranks)
        return self._feed

    def place(self, start: Start, feed: Feed) -> Placement:
        ranks, device = self._ranks, start.setup.device
        if start.continues:
            table = deal_checkpoint(ranks, self._file, self._record.shards)
            if self._file:
                self._file.close()
        else:
            table = start.method.initial_table()
            table.shared = self.leaders_shared(table)

        def room(table: Table) -> int:
            own_share = memory.free_bytes(device) // ranks.neighbours
            free = min(own_share, memory.free_bytes(device, start.memory_limit))
            return room_for_rows(table, free, feed.promised_bytes)

        self.shards = Sharded(table, ranks, room, lambda: self._facts(device))
        return self.shards

    def gradients(self, start: Start, placement: Placement) -> Gradients:
        ranks, feed = self._ranks, self._feed

        def note(samples: Sequence[Sample], partition: Partition) -> None:
            feed.round_size = round_size(start.config.batch, ranks.size, len(placement))
            for sample, load in zip(samples, partition.view_loads, strict=True):
                feed.note_load(sample.index, load)
            self._load += sum(share.load for share in partition.own)

        gradients = ShardedGradients(start.method, ranks, note)
        if gradients.is_staged:
            feed.round_size = round_size(start.config.batch, ranks.size, len(placement))
        return gradients

    def _facts(self, device: torch.device) -> dict[str, Any]:
        return {
            "peak_memory_bytes": memory.peak_bytes(device),
            "photos_decoded": self._feed.decodes,
            "sent_bytes": self._ranks.sent_bytes,
            "load": self._load,
        }
