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
from splatkit.offload.checks import paging_checks
from splatkit.offload.claim import (
    claim_to_resume,
    claim_to_start,
    finish_replacing,
    link_store,
    taken,
)
from splatkit.offload.directory import BLOCK, Directory
from splatkit.offload.gradients import PagedGradients
from splatkit.offload.history import History
from splatkit.offload.layout import Layout
from splatkit.offload.model import model_parts
from splatkit.offload.pager import Pager
from splatkit.offload.placement import Paged
from splatkit.offload.pointer import Pointer
from splatkit.offload.refusals import check_method, check_settings
from splatkit.offload.saved import Description, Saved, check_same_run
from splatkit.offload.seeding import Seeds
from splatkit.offload.store import Store, run_of, store_folder, stores_in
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
from splatkit.training.self_check import require

# Photos come in the same order as blocks, and are read ahead, so they need little cache.
_PHOTO_SHARE = 0.05
_FEW_ROWS = 8


class PagedPlacer(Placer):
    def __init__(self, request: Request) -> None:
        check_settings(request.config)
        self._request = request
        self._factory = request.method or find_method(request.config.method)
        self._resumed: Saved | None = None
        self._asked = Path(request.config.offload)
        self.team.lead(self._recover_pointer)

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
        require(paging_checks(start.setup.device), start.setup.device)
        if self._asked.exists() and not self._asked.is_dir():
            raise InputError(self._asked, "is not a folder", "Pass a folder as --offload")
        team, request = self.team, self._request
        self._claim = claim = team.lead(
            lambda: (
                claim_to_resume(request, team.size) if start.continues else claim_to_start(request)
            )
        )
        # A kill may have come just after the run's files replaced those of an older one.
        is_in_place = not (start.continues and claim.is_replacement)
        if claim.run and claim.source is None and is_in_place:
            self._finish_replacing(claim.run)
        folder = store_folder(claim.folder, team.rank, team.size)
        if claim.source:
            link_store(store_folder(claim.source, team.rank, team.size), folder)
        own = store_folder(claim.root, team.rank, team.size)
        if not start.continues and team.rank and run_of(own) not in (None, claim.run):
            raise taken(own)
        self._store = start.stack.enter_context(
            Store(folder, writable=True, fresh=not start.continues, commit=claim.commit)
        )
        trainer = super().trainer(start)
        self._placement.seen = lambda: trainer.seen
        if start.continues:
            team.total(torch.zeros(1))  # Every rank has its store.
            pointer = dataclasses.replace(self._pointer, commit=claim.commit)
            team.lead(lambda: pointer.write(start.folder.checkpoint))
        return trainer

    def replaced_run(self) -> None:
        if self._claim.is_replacement:
            self._store.close()
            self._finish_replacing(self._pointer.run, must=False)

    def restore(self, start: Start) -> Record:
        store = self._store
        saved = Saved.of(store.snapshot, start.setup.device) if store.snapshot else None
        self._resumed = check_same_run(self._claim.run, saved, store.folder, self._claim.commit)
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
            earlier=resumed.description.working_bytes if resumed else 0,
        )
        if not resumed:
            self._store.clear()
            self.team.lead(self._clear_stores_of_other_ranks)
        next_key = resumed.next_key if resumed else 0
        pager = start.stack.enter_context(
            closing(Pager(self._store, layout, history, budget, next_key))
        )
        log.info(
            f"Paging {rows:,} Gaussians from {self._store.folder}: up to "
            f"{budget.capacity * layout.block_rows:,} on the device, and "
            f"{format_size(pager.cache.arena.nbytes)} of blocks in the cache."
        )
        directory = resumed.directory if resumed else Directory(self.seed(start, pager))
        shared = resumed.shared if resumed else Table({}, shared=self._first_shared(template))
        model = self._method.model(template)
        names = "antialiased", "offset", "background", "method"
        run = resumed.description.run if resumed else self.team.lead(lambda: secrets.token_hex(8))
        attributes = {name: getattr(model, name) for name in names}
        description = Description(
            run,
            layout,
            attributes,
            limits,
            config.paging,
            tuple(model.shared),
            budget.working_bytes,
        )
        self._pointer = self.team.lead(
            lambda: Pointer.of(run, self._claim.root, self._asked, start.folder.home)
        )
        self._placement = self._paged(
            pager, directory, shared, description, self._pointer, self._method, self._order
        )
        if resumed:
            self._placement.resume(resumed)
        if setup.device.type == "cpu" and not config.time_limit:
            self._placement.exact_until = config.steps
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

    def _first_shared(self, template: Table) -> dict[str, torch.Tensor]:
        return template.shared

    def _paged(self, *parts: Any) -> Paged:
        return Paged(*parts)

    def _own_limits(self, limits: Limits) -> Limits:
        return limits

    def _recover_pointer(self) -> None:
        """After a kill between the first commit and the renaming of its pointer."""
        folder = self._request.folder
        if not folder.checkpoint.exists() and (
            late := Pointer.latest(folder.checkpoint, folder.home)
        ):
            late.write(folder.checkpoint)

    def _finish_replacing(self, run: str, must: bool = True) -> None:
        """In turns, since ranks may share a disk or not."""
        for rank in range(self.team.size):
            try:
                if rank == self.team.rank:
                    finish_replacing(self._claim.root, run)
            except InputError as error:
                if must:
                    raise
                log.warning(f"{error} The old store stays until this run is resumed or replaced.")
            self.team.total(torch.zeros(1))

    def _clear_stores_of_other_ranks(self) -> None:
        """Those of an earlier attempt, if it had another number of ranks."""
        claim, size = self._claim, self.team.size
        in_use = {store_folder(claim.folder, rank, size) for rank in range(size)}
        for folder in set(stores_in(claim.folder)) - in_use:
            if claim.is_replacement or (claim.run and run_of(folder) == claim.run):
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
