"""The plots of a training run, and the score that one of them shows."""

from __future__ import annotations

import math
import statistics
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import viser

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import to_bytes
from splatkit.core.photo import Photo
from splatkit.methods.drawing import renderer_for
from splatkit.scenes import Scene, View
from splatkit.training.evaluation import score_image, world_camera

_MOST_POINTS = 200
_PROBE_PHOTOS = 3


class History:
    """Values by step, averaged in ever wider bins so that a run of any length stays small."""

    def __init__(self) -> None:
        self._bins: list[np.ndarray] = []  # Of sums: steps, values and ones.
        self._width = 1

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        if self._bins and self._bins[-1][2] < self._width:
            self._bins[-1] += (step, value, 1)
            return
        if len(self._bins) == _MOST_POINTS:
            self._bins = list(np.reshape(self._bins, (-1, 2, 3)).sum(1))
            self._width *= 2
        self._bins.append(np.array([step, value, 1.0]))

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        steps, values, counts = np.reshape(self._bins, (-1, 3)).T
        return steps / counts, values / counts


class Curve(History):
    def __init__(self, gui: viser.GuiApi, title: str, color: str) -> None:
        super().__init__()
        self._plot = gui.add_uplot(
            self.points(),
            ({"label": "step"}, {"label": title, "stroke": color, "width": 2}),
            title=title,
            scales={"x": {"time": False}},
            axes=({"size": 30}, {"size": 48, "space": 20}),
            legend={"show": False},
            height=110,
            padding=(8, 16, 0, 0),
            visible=False,
        )

    def show(self) -> None:
        # A plot that starts without two points never finds its range of steps.
        if len((points := self.points())[0]) > 1:
            self._plot.data = points
            self._plot.visible = True


class PsnrProbe:
    """Always the same few photos, so that the curve shows the model and not the choice of view."""

    def __init__(self, scene: Scene, test_views: Sequence[View]) -> None:
        views = test_views or scene.views
        views = views[:: math.ceil(len(views) / _PROBE_PHOTOS)]
        kind = "held-out" if test_views else "training"
        self.title = f"PSNR on {len(views)} {kind} photo{'s' * (len(views) > 1)}"
        self._photos: list[tuple[Camera, Photo]] = []
        self._reader = threading.Thread(target=self._read, args=(scene, views), daemon=True)
        self._reader.start()

    @property
    def is_ready(self) -> bool:
        return bool(self._photos) and not self._reader.is_alive()

    def measure(self, model: Gaussians) -> float:
        """As `splatkit eval` would score them; NaN if there is no memory to spare for it."""
        renderer, scores = renderer_for(model), []
        for camera, photo in self._photos:
            try:
                image = to_bytes(renderer.draw(camera).rgb) / 255
                background = image.new_tensor(model.background)
                scores.append(score_image(image, photo.to(model.device), background))
            except (MemoryError, RuntimeError):
                return math.nan
        return statistics.fmean([one["psnr"] for one in scores], [one["weight"] for one in scores])

    def close(self) -> None:
        self._reader.join()

    def _read(self, scene: Scene, views: Sequence[View]) -> None:
        for view in views:
            with suppress(InputError):  # Training and scoring report a damaged photo themselves.
                photo = view.read()
                if photo.mask is None or photo.mask.any():
                    self._photos.append((world_camera(scene, view), photo))
