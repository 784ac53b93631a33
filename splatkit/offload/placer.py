"""Setting a run up for --offload."""

from __future__ import annotations

import dataclasses
import secrets
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.photo import Photo
from splatkit.core.sizes import format_size
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.offload import disk
from splatkit.offload.budget import Limits, share_out
from splatkit.offload.directory import BLOCK, Directory
from splatkit.offload.gradients import PagedGradients
from splatkit.offload.history import History
from splatkit.offload.layout import Layout
from splatkit.offload.model import model_parts
from splatkit.offload.pager import Pager
from splatkit.offload.placement import Paged
from splatkit.offload.refusals import check_method, check_settings
from splatkit.offload.saved import (
    Description,
    Saved,
    check_same_run,
    points_to,
    read_pointer,
    recover_pointer,
)
from splatkit.offload.seeding import Seeds
from splatkit.offload.store import Store, facts_of, first_store, run_of, store_folder, stores_in
from splatkit.offload.trajectory import Trajectory
from splatkit.training import memory
from splatkit.training.checkpoint import Record
from splatkit.training.config import Config
from splatkit.training.feed import Feed
from splatkit.training.loop import Trainer
from splatkit.training.placer import Placer, Start
from splatkit.training.protocols import Gradients, Method, Placement
from splatkit.training.registry import find_method
from splatkit.training.request import Request
from splatkit.training.schedule import Order, ViewOrder

# Photos come in the same order as blocks, and are read ahead, so they need little cache.
_PHOTO_SHARE = 0.05
_FEW_ROWS = 8


class PagedPlacer(Placer):
    def __init__(self, request: Request) -> None:
        check_settings(request.config)
        self._request = request
        self._factory = request.method or find_method(request.config.method)
        self._resumed: Saved | None = None
        self._root = Path(request.config.offload)
        self._folder = store_folder(self._root, self.team.rank, self.team.size)
        self.team.lead(lambda: recover_pointer(request.folder.checkpoint, self._root))

    def initial_model(self, path: Path) -> Gaussians:
        """Only its first rows, which say what kind of model it is."""
        with closing(model_parts(path)) as parts:  # type: ignore[type-var]
            first = next((part for part in parts if len(part)), None)
        if first is None:
            raise InputError(path, "holds no Gaussians", "Start from another model, or none")
        return first[:_FEW_ROWS].map_columns(torch.clone)

    def check(self, config: Config, method: Method) -> None:
        self._method: SplatMethod = check_method(method)

    def trainer(self, start: Start) -> Trainer:
        if self._root.exists() and not self._root.is_dir():
            raise InputError(self._root, "is not a folder", "Pass a folder as --offload")
        self._run, self._commit = self.team.lead(lambda: self._find_run(start))
        if not start.continues and self.team.rank and run_of(self._folder) not in (None, self._run):
            raise _taken(self._folder)
        self._store = start.stack.enter_context(
            Store(self._folder, writable=True, fresh=not start.continues, commit=self._commit)
        )
        return super().trainer(start)

    def restore(self, start: Start) -> Record:
        store = self._store
        saved = Saved.of(store.snapshot, start.setup.device) if store.snapshot else None
        self._resumed = check_same_run(self._run, saved, store.folder, self._commit)
        return self._resumed.record

    def photo_cache_bytes(self, start: Start) -> int:
        free = memory.free_bytes(start.setup.device, start.memory_limit)
        return start.config.bytes_of("photo_cache") or int(_PHOTO_SHARE * free)

    def feed(self, start: Start, done: int) -> Feed:
        scene, seed = start.setup.scene, start.config.seed
        self._order: Order = ViewOrder(len(scene.views), seed)
        if start.config.paging.order == "trajectory":
            cameras = [view.camera for view in scene.views]
            self._order = Trajectory(cameras, scene.points.numpy(), seed)
        return Feed(scene.views, self.photo_cache(start), self._order, done)

    def place(self, start: Start, feed: Feed) -> Placement:
        config, setup, resumed = start.config, start.setup, self._resumed
        template = self._template(start)
        layout = Layout.of(template, config.paging.block_rows, config.paging.precision == "half")
        if resumed:
            layout = _continued_layout(resumed.description.layout, layout, self._store.folder)
        history = resumed.history if resumed else History()
        rows = resumed.directory.rows if resumed else -(-self.count_seeds(start) // self.team.size)
        self._require_disk(start, layout, rows, history.steps)

        limits = Limits(config.bytes_of("host_memory"), config.bytes_of("gpu_memory"))
        budget = share_out(
            layout,
            config.paging,
            self._own_limits(limits),
            setup.device,
            rows=max(rows, config.max_gaussians // self.team.size),
            pixels=max(view.camera.width * view.camera.height for view in setup.scene.views),
            photo_bytes=feed.promised_bytes,
        )
        if not resumed:
            self._store.clear()
            self.team.lead(self._clear_stores_of_other_ranks)
        next_key = int(resumed.directory.blocks["key"].max(initial=-1)) + 1 if resumed else 0
        pager = start.stack.enter_context(
            closing(Pager(self._store, layout, history, budget, next_key))
        )
        log.info(
            f"Paging {rows:,} Gaussians from {self._store.folder}: up to "
            f"{budget.capacity * layout.block_rows:,} on the device, and "
            f"{format_size(pager.cache.arena.nbytes)} of blocks in the cache."
        )
        directory = resumed.directory if resumed else Directory(self.seed(start, pager))
        shared = resumed.shared if resumed else Table({}, shared=template.shared)
        model = self._method.model(template)
        names = "antialiased", "offset", "background", "method"
        run = resumed.description.run if resumed else self.team.lead(lambda: secrets.token_hex(8))
        attributes = {name: getattr(model, name) for name in names}
        description = Description(run, layout, attributes, limits, config.paging)
        self._placement = self._paged(
            pager, directory, shared, description, self._method, self._order
        )
        return self._placement

    def gradients(self, start: Start, placement: Placement) -> Gradients:
        return PagedGradients(self._method, self._placement)

    def count_seeds(self, start: Start) -> int:
        reads_cloud = not start.config.capture.max_points
        self._seeds = Seeds.of(start.setup, start.config.init, reads_cloud)
        return self._seeds.count

    def seed(self, start: Start, pager: Pager) -> np.ndarray:
        """Put the first rows into the store, and return their blocks."""
        row_bytes, memory = pager.layout.table_row_bytes(False), pager.budget.scratch_bytes
        tables = self._seeds.tables(
            start.setup, self._factory, row_bytes, memory, self._store.sort_folder
        )
        return np.concatenate([np.zeros(0, BLOCK), *map(pager.append, tables)])

    def _paged(self, *parts: Any) -> Paged:
        return Paged(*parts)

    def _own_limits(self, limits: Limits) -> Limits:
        return limits

    def _find_run(self, start: Start) -> tuple[str | None, str | None]:
        """The run to go on with or to replace, and its last commit."""
        root, first = self._root, first_store(self._root)
        if not start.continues:
            if first:
                _check_replaceable(root, self._request)
            return run_of(root), None
        run, facts = read_pointer(start.folder.checkpoint)[0], facts_of(root)
        if not first:
            check_same_run(run, None, root)
        ranks = len(facts.get("record", {}).get("shards", ())) or 1
        if facts.get("run") == run and ranks != self.team.size:
            remedy = f"Resume with --ranks {ranks}, or start a new run from it with --init"
            raise InputError(root, f"was not trained on {self.team.size} ranks", remedy)
        return run, facts.get("commit")

    def _clear_stores_of_other_ranks(self) -> None:
        """Those of the replaced run, if it had another number of ranks."""
        size = self.team.size
        in_use = {store_folder(self._root, rank, size) for rank in range(size)}
        for folder in set(stores_in(self._root)) - in_use:
            if self._run and run_of(folder) == self._run:
                with Store(folder, writable=True, fresh=True) as store:
                    store.clear()

    def _template(self, start: Start) -> Table:
        """A table of no rows, with every tensor that the method keeps."""
        setup, scene = start.setup, start.setup.scene
        few = dataclasses.replace(
            scene, points=scene.points[:_FEW_ROWS], colors=scene.colors[:_FEW_ROWS]
        )
        settings = dataclasses.replace(setup.settings, sky=False)
        method = self._factory(
            dataclasses.replace(setup, scene=few, settings=settings, part=0, parts=1)
        )
        table, clock = method.initial_table(), Clock(1, 0.0)
        table.take_rows(torch.zeros(0, dtype=torch.int64, device=setup.device))
        self._method.plan(table, Sample(0, scene.views[0].camera, Photo(torch.zeros(0))), clock)
        for name, tensor in (table.columns | table.state).items():
            is_learned = name not in STANDARD_COLUMNS and name in self._method.rates(clock)
            if is_learned or tensor.element_size() != 4:
                cause = f"has the column {name}, which --offload cannot page"
                raise InputError(f"--method {self._method.name}", cause, "Leave out --offload")
        return table

    def _require_disk(self, start: Start, layout: Layout, rows: int, done: int) -> None:
        config, scene = start.config, start.setup.scene
        share = disk.share_seen(scene, self._order, range(done, config.steps or 2**62))
        grows = config.splats.growth.strategy != "none"
        trained = share * rows + grows * max(0, config.max_gaussians // self.team.size - rows)
        needed = disk.needed_bytes(layout, rows, trained, grows)
        disk.require_room(self._store, needed, layout)


def _check_replaceable(store: Path, request: Request) -> None:
    """Only --overwrite on the store's own run may empty it."""
    if not (request.overwrite and points_to(request.folder.checkpoint, store)):
        raise _taken(store)
    if request.config.init and Path(request.config.init).resolve() == store.resolve():
        cause = "is the model to start from, and --overwrite would delete it before step 1"
        raise InputError(store, cause, "Pass another --offload")


def _taken(store: Path) -> InputError:
    remedy = "Pass another --offload, or delete that folder"
    return InputError(store, "already holds the blocks of a run", remedy)


def _continued_layout(stored: Layout, wanted: Layout, store: Path) -> Layout:
    differences = {
        "--paging.block-rows": stored.block_rows != wanted.block_rows,
        "--paging.precision": stored.half != wanted.half,
        "SH degree or kind of growth": not set(wanted.fields) <= set(stored.fields),
    }
    for name, differs in differences.items():
        if differs:
            remedy = "Resume with the same, or start a new run from its folder with --init"
            raise InputError(store, f"was made with another {name}", remedy)
    return stored
