"""Looking through a capture's photos, and comparing each with the model's render of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from splatkit.core.images import to_bytes
from splatkit.core.photo import Photo
from splatkit.methods.drawing import Renderer
from splatkit.scenes import Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.training.evaluation import psnr
from splatkit.training.held_out import seen_by, unseen
from splatkit.training.run_folder import RunFolder, TrainedCameras
from splatkit.viewer.stage import Stage, Viewpoint
from splatkit.viewer.text import fact_table, plain

if TYPE_CHECKING:
    import viser

COMPARISONS = ("Side by side", "Photo", "Render", "Difference", "Off")
DIFFERENCE_GAIN = 4
_MOST_LISTED = 2000
_NO_PHOTO = "(choose one)"
_STEPS = {"Previous": -1, "Again": 0, "Next": 1}


def held_out_views(model: Path, scene: Scene) -> list[View]:
    """Those that a run folder or a model file is known not to have trained on."""
    if (trained := TrainedCameras.read(RunFolder(model).cameras)).positions:
        used = set(trained.views_in(scene))
        return [view for view in scene.views if view not in used]
    seen = seen_by(model, scene)
    return unseen(scene, [v for v in scene.views if v.split != "train"], seen) if seen else []


def photo_within(view: View, width: int, height: int) -> tuple[View, Photo]:
    """The view, shrunk to fit if it is larger, and its photo as its pinhole camera sees it."""
    camera = view.camera
    share = min(1.0, width / camera.width, height / camera.height)
    sides = (max(1, round(side * share)) for side in (camera.width, camera.height))
    view = replace(view, camera=camera.resized(*sides))
    return view, view.read()


# A tab asks for the same photo at each toggle, and again and again as the model trains.
_recent_photo = lru_cache(4)(photo_within)


def compared(
    renderer: Renderer, view: View, comparison: str, width: int, height: int
) -> tuple[np.ndarray, str]:
    """A picture [height, width, 3] of a photo, its render and their difference; and its score."""
    names = COMPARISONS[1:4] if comparison == COMPARISONS[0] else (comparison,)
    grids = [(columns, math.ceil(len(names) / columns)) for columns in range(len(names), 0, -1)]
    aspect = view.camera.width / view.camera.height
    columns, rows = max(grids, key=lambda grid: min(width / grid[0] / aspect, height / grid[1]))
    tile = max(1, width // columns), max(1, height // rows)

    view, photo = _recent_photo(view, *tile)
    render = renderer.draw(view.camera).as_bytes() / 255
    truth = photo.over(torch.tensor(renderer.background))
    weights = torch.ones_like(truth[..., :1]) if photo.mask is None else photo.mask[..., None] / 255
    error = ((render - truth).square() * weights).mean() / weights.mean().clamp_min(1e-12)
    difference = DIFFERENCE_GAIN * (render - truth).abs() * weights
    planes = {"Photo": truth, "Render": render, "Difference": difference}

    sheet = Image.new("RGB", (width, height))
    for index, name in enumerate(names):
        part = ImageOps.contain(Image.fromarray(to_bytes(planes[name]).numpy()), tile)
        label = f"{name} x {DIFFERENCE_GAIN}" if name == "Difference" else name
        style = {"font_size": max(10, height // 40), "stroke_width": 2, "stroke_fill": "black"}
        ImageDraw.Draw(part).text((6, 4), label, "white", **style)  # type: ignore[arg-type]
        row, column = divmod(index, columns)
        left, top = (width - columns * part.width) // 2, (height - rows * part.height) // 2
        sheet.paste(part, (left + column * part.width, top + row * part.height))
    size = f"{view.camera.width}x{view.camera.height}"
    return np.asarray(sheet), f"{psnr(error.item()):.2f} dB at {size}"


class Album:
    """`views` are some from all over a capture, by name, with their cameras in the world."""

    def __init__(self, scene: Scene, held_out: Sequence[View]) -> None:
        self.held_out = {plain(view.name) for view in held_out}
        views = _by_name(scene, [*scene.views, *held_out])
        self.views = {name: views[name] for name in self.some(sorted(views), _MOST_LISTED)}

    def some(self, names: Sequence[str], most: int) -> list[str]:
        """Of each kind its share. One stride for both could meet only held-out photos, or none."""
        stride = max(1, math.ceil(len(names) / most))
        held_out = [name for name in names if name in self.held_out]
        others = [name for name in names if name not in self.held_out]
        return sorted([*held_out[::stride], *others[::stride]])

    def take_cameras_of(self, scene: Scene) -> None:
        refined = _by_name(scene, scene.views)
        self.views = {name: refined.get(name, view) for name, view in self.views.items()}


def _by_name(scene: Scene, views: Sequence[View]) -> dict[str, View]:
    return {plain(view.name): replace(view, camera=world_camera(scene, view)) for view in views}


class PhotoControls:
    """Those of one tab. A photo is looked through for as long as the camera stands at its place.

    Attributes:
        name: of the photo that was looked through last, if any.
    """

    def __init__(
        self,
        gui: viser.GuiApi,
        album: Album,
        stage: Stage,
        go_to: Callable[[Viewpoint], None],
        on_change: Callable[[], None],
    ) -> None:
        self._album, self._stage, self._go_to = album, stage, go_to
        self.name: str | None = None
        with gui.add_folder("Photos", order=2):
            self._chosen = gui.add_dropdown("Look through", [_NO_PHOTO, *album.views])
            steps = gui.add_button_group("Photo", list(_STEPS))
            self.comparison = gui.add_dropdown("Compare", COMPARISONS)
            self._facts = gui.add_html("")

        @self._chosen.on_update
        async def _(event: viser.GuiEvent) -> None:
            if event.client is not None and self._chosen.value in album.views:
                self.look_through(self._chosen.value)

        @steps.on_click
        async def _(_: object) -> None:
            names = list(album.views)
            index = names.index(self.name) + _STEPS[steps.value] if self.name else 0
            self.look_through(names[index % len(names)])

        @self.comparison.on_update
        async def _(_: object) -> None:
            on_change()

    @property
    def is_looking(self) -> bool:
        return self._chosen.value != _NO_PHOTO

    def look_through(self, name: str) -> None:
        self.name = name
        self._go_to(self._stage.viewpoint(self._album.views[name].camera))

    def to_compare_from(self, viewpoint: Viewpoint) -> View | None:
        """The photo to show where the camera now is. The list names it, or none."""
        view = self._album.views.get(self.name or "")
        is_there = view is not None and viewpoint.looks_like(self._stage.viewpoint(view.camera))
        if (name := self.name if self.name and is_there else _NO_PHOTO) != self._chosen.value:
            self._chosen.value = name  # type: ignore[misc]
        return view if is_there and self.comparison.value != "Off" else None

    def show_score(self, score: str) -> None:
        kind = "Held-out PSNR" if self.name in self._album.held_out else "PSNR"
        self._facts.content = fact_table({kind: score} if score else {})
