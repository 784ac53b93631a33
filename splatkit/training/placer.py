"""Setting a run up for its placement. This one keeps all rows in memory; others subclass it."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from splatkit.core import memory
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rest_count
from splatkit.core.sizes import format_size
from splatkit.formats import read_model
from splatkit.kernels.backend import choose_device
from splatkit.methods.context import Method, Setup
from splatkit.methods.fields import FieldMethod
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.checkpoint import Checkpoint, Record
from splatkit.placements.placement import Placement, Team
from splatkit.scenes import PhotoCache
from splatkit.training.additions import Additions
from splatkit.training.config import Config
from splatkit.training.field_step import FieldStep
from splatkit.training.lm.optimizer import lm_stepper
from splatkit.training.loop import Stepper, Trainer
from splatkit.training.run_folder import RunFolder
from splatkit.training.schedule import Feed, Schedule, ViewOrder
from splatkit.training.step import Step

_CACHE_SHARE = 0.25
# A clip is streamed, so that its length does not decide the memory.
_CACHED_FRAMES = 128
_FLOATS_AT_DEGREE_0 = 14
_STEPS_AFTER_THINNING = 100


@dataclass(frozen=True, eq=False)
class Start:
    """A run that is about to train. Its folder is locked, and nothing in it has changed yet.

    Attributes:
        continues: whether it goes on from the folder's checkpoint.
        stack: closed once the run is saved and scored.
    """

    config: Config
    setup: Setup
    method: Method
    folder: RunFolder
    continues: bool
    identity: dict[str, Any]
    stack: ExitStack
    additions: Additions

    @property
    def memory_limit(self) -> int:
        on_gpu = self.setup.device.type == "cuda"
        return self.config.bytes_of("gpu_memory" if on_gpu else "host_memory")


class Placer:
    """Serves one run, which calls `device`, `initial_model`, `check` and `trainer` in turn."""

    team: Team = Team()

    def device(self, config: Config) -> torch.device:
        return choose_device(config.device)

    def initial_model(self, path: Path) -> Gaussians:
        """What the method's Setup gets of the model that --init names."""
        model = read_model(path)
        if not len(model):
            raise InputError(path, "holds no Gaussians", "Start from another model, or none")
        return model

    def check(self, config: Config, method: Method) -> None:
        """Refuse, by name, what this placement cannot train."""

    def trainer(self, start: Start) -> Trainer:
        config, record = start.config, self.restore(start) if start.continues else None
        if record:
            record.check_continues(start.identity, start.folder.checkpoint)
            if config.steps and record.steps > max(config.steps, record.recovered_at):
                cause = f"has trained {record.steps:,} steps already"
                raise InputError(start.folder.path, cause, "Pass more --steps, or none")
            log.info(f"Resuming {start.folder.path} from step {record.steps:,}.")
        done, seconds = (record.steps, record.seconds) if record else (0, 0.0)
        schedule = Schedule(config.steps, config.time_limit, done, seconds, start.setup.device)
        if record:
            schedule.recovered_at, schedule.began = record.recovered_at, record.began
        # Photos are decoded while the rows are seeded.
        feed = self.feed(start, done)
        placement = self.place(start, feed)
        if 0 < config.max_gaussians < len(placement) and record:
            _lower_the_count(start, record, placement, schedule)
        step = self.step(start, placement)
        if record:
            step.restore(record.optimizer)
        return Trainer(step, feed, schedule)

    def replaced_run(self) -> None:
        """Called on every rank, once this run's files have taken the place of an older run's."""

    def restore(self, start: Start) -> Record:
        """Open the checkpoint. `place` then takes its rows."""
        self._saved = Checkpoint.read(start.folder.checkpoint, start.setup.device)
        return self._saved

    def photo_cache_bytes(self, start: Start) -> int:
        free = memory.free_bytes(start.setup.device, start.memory_limit)
        return start.config.bytes_of("photo_cache") or int(_CACHE_SHARE * free)

    def photo_cache(self, start: Start) -> PhotoCache:
        views = start.setup.scene.views
        limit = min(self.photo_cache_bytes(start), sum(view.nbytes for view in views))
        if start.setup.scene.is_clip and not start.config.photo_cache:
            limit = min(limit, _CACHED_FRAMES * max(view.nbytes for view in views))
        return start.stack.enter_context(PhotoCache(views, limit, start.setup.device))

    def feed(self, start: Start, done: int) -> Feed:
        views = start.setup.scene.views
        return Feed(views, self.photo_cache(start), ViewOrder(len(views), start.config.seed), done)

    def place(self, start: Start, feed: Feed) -> Placement:
        if not start.continues and isinstance(start.method, SplatMethod):
            _require_room(start)
        table = self._saved.table if start.continues else start.method.initial_table()
        return Placement(table, start.memory_limit, lambda: feed.promised_bytes)

    def step(self, start: Start, placement: Placement) -> Stepper:
        if isinstance(start.method, FieldMethod):
            return FieldStep(start.method, placement)
        assert isinstance(start.method, SplatMethod)
        if start.config.optimizer == "lm":
            return lm_stepper(start.config, start.method, placement, start.additions)
        return Step(start.method, placement, start.config.batch, start.additions)


def _lower_the_count(
    start: Start, record: Record, placement: Placement, schedule: Schedule
) -> None:
    """For a run that is resumed with more Gaussians than its limit. It loses some only in need."""
    method, count, limit = start.method, len(placement), start.config.max_gaussians
    if record.lacked_memory and placement.holds_all and isinstance(method, SplatMethod):
        log.info(f"Dropping the {count - limit:,} faintest Gaussians, to keep {limit:,}.")
        method.thin(placement.table, limit)
        schedule.allow_recovery(_STEPS_AFTER_THINNING)
    else:
        log.warning(
            f"The run keeps its {count:,} Gaussians, and only stops growing. For fewer, start a "
            "new run from it with --init and --max-gaussians."
        )


def _require_room(start: Start) -> None:
    setup = start.setup
    rows = len(setup.scene.points if setup.initial is None else setup.initial)
    rows = min(rows, setup.max_gaussians or rows)
    # Each number has two moments beside it.
    needed = rows * 3 * 4 * (_FLOATS_AT_DEGREE_0 + 3 * rest_count(setup.settings.sh_degree))
    if needed > (free := memory.free_bytes(setup.device)):
        cause = f"starts with {rows:,} Gaussians, which need {format_size(needed)}"
        remedy = "Pass a lower --max-gaussians, or page them from a disk with "
        remedy += "--offload DIR, --host-memory SIZE and --gpu-memory SIZE"
        raise InputError(setup.scene.path, f"{cause} where {format_size(free)} is free", remedy)
