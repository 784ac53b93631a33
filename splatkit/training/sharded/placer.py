"""Setting one rank's part of a run up."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.formats.tensor_file import TensorFile
from splatkit.kernels.backend import choose_device
from splatkit.methods.context import Method
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.checkpoint import Record, open_checkpoint
from splatkit.placements.placement import Placement
from splatkit.placements.sharded.dealing import deal_checkpoint, read_own_rows
from splatkit.placements.sharded.partition import Partition
from splatkit.placements.sharded.placement import Sharded, round_size
from splatkit.placements.sharded.ranks import Ranks
from splatkit.training.config import Config
from splatkit.training.loop import Stepper, Trainer
from splatkit.training.placer import Placer, Start
from splatkit.training.schedule import Feed, ViewOrder
from splatkit.training.sharded.copies import check_same_model, check_same_scene
from splatkit.training.sharded.feed import RankFeed
from splatkit.training.step import StepView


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
        if start.continues:
            table = deal_checkpoint(self._ranks, self._file, self._record.shards)
            if self._file:
                self._file.close()
        else:
            table = start.method.initial_table()
        self.shards = Sharded(table, self._ranks, start.memory_limit, lambda: feed.promised_bytes)
        self.shards.adopt_leaders_shared()
        self.shards.facts = lambda: {"photos_decoded": self._feed.decodes, "load": self._load}
        return self.shards

    def step(self, start: Start, placement: Placement) -> Stepper:
        feed, method = self._feed, start.method

        def note(views: Sequence[StepView] = (), partition: Partition | None = None) -> None:
            feed.round_size = round_size(start.config.batch, self._ranks.size, len(placement))
            if partition:
                for view, load in zip(views, partition.view_loads, strict=True):
                    feed.note_load(view.sample.index, load)
                self._load += sum(share.load for share in partition.own)

        self.shards.note = note
        assert isinstance(method, SplatMethod)
        if not (start.additions.losses or method.overrides("render", "loss")):
            note()
        return super().step(start, placement)
