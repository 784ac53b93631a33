"""Fitting a streamed scene's coarse levels to the photos, or else to renders of a finer level."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from splatkit.compress.cameras import made_up_cameras
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.core.seen import Seen
from splatkit.core.transforms import merge, turned, turned_back
from splatkit.exporting.edits import EditedModel, is_shown_by
from splatkit.exporting.tuning import tuning
from splatkit.exporting.views import rendered_views
from splatkit.scenes import View
from splatkit.scenes.identity import seen_in

_STEPS = {"cpu": 300, "cuda": 1000}
# Without a capture, the cameras that a level needs grow with it, and so would the wait.
_MOST_ROWS_WITHOUT_SCENE = {"cpu": 1 << 17, "cuda": 1 << 19}
_MADE_UP_CAMERAS, _VIEWS_OF_EACH_PATCH = 100, 2
# A merged Gaussian has farther to go than one that was only rounded.
_RATE_FACTORS = {"means": 3, "log_scales": 1.5, "quaternions": 1.5, "sh0": 1.5, "sh_rest": 0.3}


class LevelFitter:
    """Levels come and go on the CPU and in the file's coordinates, from fine to coarse.

    Attributes:
        fitted: how many levels have been fitted.
        seen: the photos that they were fitted to.
    """

    def __init__(self, edited: EditedModel, steps: int | None) -> None:
        self.fitted, self.seen = 0, Seen()
        self._edited, self._steps, self._device = edited, steps, edited.model.device
        self._known = edited.scene.in_world("train") if edited.scene else []
        self._views: list[View] = []

    def fit(self, level: Gaussians, finer: Gaussians | None, sky: Gaussians) -> Gaussians:
        """The same rows in the same order. `finer` is the level before, if memory holds that."""
        is_wanted = self._known or len(level) <= _MOST_ROWS_WITHOUT_SCENE[self._device.type]
        if self._steps == 0 or not (is_wanted or self._steps):
            return level
        model = self._drawn(level, sky)
        teacher = None if finer is None or self._views else self._drawn(finer, sky)
        self._views = self._views or self._photos(teacher or model) or self._renders(teacher)
        if not self._views:
            return level
        steps = self._steps or max(_STEPS[self._device.type], len(self._views))
        with tuning(model, self._views, steps, _RATE_FACTORS) as tuner:
            tuned = tuner.advance(1.0)[: len(level)]
        self.fitted += 1
        columns: dict[str, Any] = tuned.columns()
        return turned(replace(model, **columns).to("cpu"), self._edited.turn)

    def _photos(self, model: Gaussians) -> list[View]:
        """The training photos, if the model is meant to look like them."""
        edited = self._edited
        if not (edited.scene and edited.use_photos and edited.tune_on_photos):
            return []
        if not is_shown_by(model, edited.scene):
            log.warning(f"The model does not look like the photos of {edited.scene.path}.")
            self._known = []
        self.seen = seen_in(self._known)
        return self._known

    def _renders(self, teacher: Gaussians | None) -> list[View]:
        if teacher is None:
            return []
        cameras = [view.camera for view in self._known]
        if not cameras or self._edited.merged:
            cameras += made_up_cameras(teacher, _MADE_UP_CAMERAS, _VIEWS_OF_EACH_PATCH)
        return rendered_views(teacher, cameras, with_alpha=True)

    def _drawn(self, level: Gaussians, sky: Gaussians) -> Gaussians:
        return turned_back(merge([level, sky])).to(self._device)
