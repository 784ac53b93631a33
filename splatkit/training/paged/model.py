"""A stored model that is drawn and read without ever being in memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import Rendering
from splatkit.core.memory import free_bytes
from splatkit.core.sizes import format_size
from splatkit.core.survey import Survey, box_under
from splatkit.core.table import Table
from splatkit.core.transforms import merge
from splatkit.formats.dispatch import read_model_parts
from splatkit.formats.survey_file import read_survey, with_survey
from splatkit.methods.drawing import Depth, Renderer, draw_model, thickened
from splatkit.methods.splats.corrections import settled
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.paged.budget import Budget, share_out
from splatkit.placements.paged.directory import Frustum
from splatkit.placements.paged.pager import Pager
from splatkit.placements.paged.pointer import Pointer
from splatkit.placements.paged.saved import open_stores
from splatkit.placements.paged.split_view import SplitView, draw_in_parts
from splatkit.placements.paged.store import first_store, holding
from splatkit.placements.placement import WORKING_BYTES_PER_ROW
from splatkit.training.request import BUILT_IN
from splatkit.training.run_folder import RunFolder

_CPU = torch.device("cpu")
_USUAL_PIXELS = 1024 * 768
# Drawing needs a fraction of the memory per pixel that training does.
_DRAWING_SHARE = 0.25
_SAMPLED_BLOCKS, _SAMPLED_ROWS = 256, 200_000


class PagedModel(Renderer):
    """It keeps to the memory limits that it was trained with, and holds the store until closed.

    Threads take turns at it.

    Attributes:
        most_rows: how many rows could be loaded, and worked on, within those limits.
    """

    def __init__(
        self, root: Path, device: torch.device, run: str | None = None, survey: Survey | None = None
    ) -> None:
        self._survey = survey
        with ExitStack() as stack:
            self._stores = open_stores(root, device, run, stack)
            saved = self._stores[0][1]
            described = saved.description
            self._blocks = np.concatenate([each.directory.blocks for _, each in self._stores])
            self._in_use: tuple[int, Pager] | None = None
            layout, self._look = described.layout, saved.look
            self._saved, self.device = saved, device
            self._pixels, self._pagers = _USUAL_PIXELS, stack.enter_context(ExitStack())
            self._budget = budget = self._budget_for(_USUAL_PIXELS)
            self.close: Callable[[], object] = weakref.finalize(self, stack.pop_all().close)
        self._lock = threading.Lock()
        self.steps, self.seen = saved.record.steps, saved.look.seen
        self.empty = self._finish(layout.empty_table(0, device, with_state=False))
        self.background, self.vignettes = self.empty.background, self.empty.vignettes
        held = budget.capacity * layout.block_rows
        working = layout.table_row_bytes(True) + WORKING_BYTES_PER_ROW
        self.most_rows = (
            held * working // (2 * layout.table_row_bytes(False) + WORKING_BYTES_PER_ROW)
        )

    def __len__(self) -> int:
        return int(self._blocks["rows"].sum())

    def parts(self, box: np.ndarray | None = None) -> Iterator[Gaussians]:
        """All rows, in at least one part, or those of the blocks near a world `box` [2, 3]."""
        if box is None:
            return self._parts(lambda blocks: blocks)
        low, high = np.sort(box, axis=0) - self.empty.offset
        least = np.concatenate([-high, low])
        return self._parts(lambda blocks: blocks[(blocks["bounds"][:, :6] >= least).all(1)])

    def sample(self) -> Gaussians:
        """A few rows from all over the model."""
        step = -(-max(1, len(self._blocks)) // _SAMPLED_BLOCKS)
        rows = int(self._blocks["rows"][::step].sum())
        stride = -(-max(1, rows) // min(_SAMPLED_ROWS, self.most_rows))
        parts = self._parts(lambda blocks: blocks[::step])
        return merge([part[::stride].map_columns(torch.clone) for part in parts])

    def describe(self) -> dict[str, Any]:
        """Ready for JSON. The bounds include each Gaussian's extent."""
        empty, blocks = self.empty, self._blocks
        bounds = blocks["bounds"].max(0, initial=-np.inf)
        box = np.stack([-bounds[:3], bounds[3:6]])
        if empty.survey.calibration and len(blocks):
            box = box_under(empty.survey.calibration.matrix, box + empty.offset)
        return {
            "method": empty.method,
            "gaussians": len(self),
            "sh_degree": empty.sh_degree,
            "antialiased": empty.antialiased,
            "background": list(empty.background),
            "offset": [0.0] * 3 if empty.survey.calibration else list(empty.offset),
            "bounds": box.tolist() if len(blocks) else None,
            **empty.survey.describe(),
            "steps": self.steps,
            "blocks": len(blocks),
            "trained_blocks": int(blocks["trained"].sum()),
            "stored_bytes": sum(store.log.live_bytes for store, _ in self._stores),
        }

    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        if depth != "surface":
            return self._draw(self._finish, camera, background=background, depth=depth)
        surface = self._draw(lambda rows: thickened(self._finish(rows)), camera, depth="median")
        return replace(self.draw(camera, background), depth=surface.depth)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        return frame_model(self.sample(), cameras, up=up)

    def _draw(
        self, finish: Callable[[Table], Gaussians], camera: Camera, **options: Any
    ) -> Rendering:
        if camera.lens == "equirectangular":
            cause = "is not drawn from a model that is paged from the disk"
            raise InputError("A panorama", cause, "Export the model to a file, and draw that")

        def parts() -> Iterator[Table]:
            frustum = Frustum(camera.with_origin(self.empty.offset))
            for number, (_, saved) in enumerate(self._stores):
                pager, blocks = self._pager(number), saved.directory.blocks
                yield from pager.padded_tables(
                    pager.in_parts(blocks[saved.directory.visible(frustum)])
                )

        with self._lock:
            self._make_room_for(camera)
            view = SplitView(camera, self._budget, self._stores[0][0].folder)
            no_rows = self._saved.description.layout.empty_table(0, self.device, with_state=False)
            frame = draw_in_parts(
                view,
                parts(),
                no_rows,
                lambda rows: partial(draw_model, finish(rows), **options),
                camera,
            )
        return Rendering(frame.rgb, frame.alpha, frame.depth)

    def _pager(self, number: int) -> Pager:
        """One at a time, since each takes the whole budget, and a GPU's pins its cache."""
        if self._in_use is None or self._in_use[0] != number:
            self._close_pager()
            store, saved = self._stores[number]
            pager = Pager(store, saved.description.layout, saved.history, self._budget)
            self._in_use = number, self._pagers.enter_context(closing(pager))
        return self._in_use[1]

    def _close_pager(self) -> None:
        self._pagers.close()
        self._in_use = None

    def _budget_for(self, pixels: int) -> Budget:
        described = self._saved.description
        budget = share_out(
            described.layout,
            described.settings,
            described.limits,
            self.device,
            rows=len(self),
            pixels=int(_DRAWING_SHARE * pixels),
            photo_bytes=0,
        )
        return replace(budget, cache_slots=min(budget.cache_slots, len(self._blocks) + 2))

    def _make_room_for(self, camera: Camera) -> None:
        if camera.width * camera.height <= self._pixels:
            return
        self._pixels = camera.width * camera.height
        self._close_pager()
        try:
            self._budget = self._budget_for(self._pixels)
        except InputError:
            size = f"{camera.width}x{camera.height}"
            log.warning(f"A {size} frame takes more memory than the run's limit leaves.")

    def _parts(self, pick: Callable[[np.ndarray], np.ndarray]) -> Iterator[Gaussians]:
        if not len(pick(self._blocks)):
            yield self.empty
            return
        for number, (_, saved) in enumerate(self._stores):
            left = pick(saved.directory.blocks)
            while len(left):
                with self._lock:
                    pager = self._pager(number)
                    part, left = np.split(left, [pager.budget.part_blocks])
                    table = next(pager.tables([part], with_state=False))
                    pager.announce(left)
                yield self._finish(table)

    def _finish(self, table: Table) -> Gaussians:
        look = self._look
        columns = BUILT_IN.get(look.attributes["method"], SplatMethod).model_columns(table.columns)
        kept = {name: column for name, column in columns.items() if name not in look.left_out}
        model = Gaussians.from_columns(kept, shared=look.shared, **look.attributes)
        return with_survey(replace(settled(model, look.way_back), seen=look.seen), self._survey)


def open_paged(path: Path, device: torch.device) -> PagedModel | None:
    """None unless `path` is a store, or a run with one, that cannot be loaded the ordinary way.

    That way is taken where the run's own model file is current, and fits within the run's limits.
    """
    folder, store = RunFolder(path), path
    pointer = Pointer.latest(folder.checkpoint, path)
    run = pointer.run if pointer else None
    if pointer and not first_store(path):
        store = pointer.store_from(path)
    if not first_store(holding(store, run)):
        if run and not folder.model.is_file():
            remedy = "Put the store back, or pass its new folder in place of the run"
            raise InputError(path, f"keeps its Gaussians in {store}, which is gone", remedy)
        return None
    has_file = folder.model.is_file() and folder.metrics.is_file()
    if pointer:
        if has_file and not pointer.is_current(store):
            return None
        pointer.check_current(path, store)
    model = PagedModel(holding(store, run), device, run, read_survey(path))
    if has_file and len(model) <= model.most_rows:
        model.close()
        return None
    return model


def read_from_store(path: Path) -> Gaussians | None:
    """All of a paged model that has no model file, on the CPU. None for any other."""
    if not path.is_dir() or RunFolder(path).model.is_file():
        return None
    if (model := open_paged(path, _CPU)) is None:
        return None
    with closing(model):
        # Merging holds the rows twice.
        size = 2 * len(model) * Table(model.empty.columns()).bytes_per_row
        if size > free_bytes(_CPU):
            cause = f"is safe in its store, and would need {format_size(size)} of memory to load"
            raise InputError(path, cause, "Use splatkit eval, render or export, which page it")
        return merge(list(model.parts()))


def model_parts(path: Path) -> Iterator[Gaussians]:
    """Any model, paged or not, in one or more parts on the CPU."""
    model = None if RunFolder(path).model.is_file() else open_paged(path, _CPU)
    if model is None:
        yield from read_model_parts(path)
        return
    with closing(model):
        yield from model.parts()
