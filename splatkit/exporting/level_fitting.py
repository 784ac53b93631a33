"""Fitting a streamed scene's coarse levels to the photos, or to renders of the model."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from splatkit.compress.contribution import coverage
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.core.seen import Seen
from splatkit.core.transforms import merge, turned, turned_back
from splatkit.exporting.edits import EditedModel, is_shown_by
from splatkit.exporting.tuning import tuning
from splatkit.exporting.views import RenderedView, evenly
from splatkit.scenes import View
from splatkit.scenes.identity import seen_in

_STEPS = {"cpu": 400, "cuda": 1000}


class LevelFitter:
    """Levels come and go on the CPU, in the file's coordinates. Without views, none changes.

    Attributes:
        fitted: how many levels have been fitted.
        seen: the photos that they were fitted to.
    """

    def __init__(self, edited: EditedModel, steps: int | None, *, is_sample: bool) -> None:
        self.fitted, self.seen = 0, Seen()
        self._edited, self._steps, self._is_sample = edited, steps, is_sample
        self._views: list[View] = []

    def begin(self, finest: Gaussians, sky: Gaussians) -> None:
        """`finest` is the finest level that memory holds. It stands in for a larger model."""
        edited, self._sky = self._edited, sky
        if self._steps == 0 or (edited.scene is None and self._steps is None):
            return
        if self._is_sample:
            whole = self._drawn(finest)
            edited = replace(edited, model=whole, original=whole, whole=whole)
            if edited.scene and edited.use_photos and not is_shown_by(whole, edited.scene):
                log.warning(f"The model does not look like the photos of {edited.scene.path}.")
                return
        self._views = edited.training_views

    def importance(self, level: Gaussians) -> Tensor | None:
        if not self._views:
            return None
        model, total = self._drawn(level), torch.zeros(len(level))
        for view in evenly(self._views, max(64, len(self._views) // 4)):
            total += coverage(model, view.camera)[: len(level)].cpu()
        return total

    def fit(self, level: Gaussians) -> Gaussians:
        """The same rows in the same order."""
        if not self._views:
            return level
        model = self._drawn(level)
        steps = self._steps or max(_STEPS[model.device.type], len(self._views))
        with tuning(model, self._views, steps) as tuner:
            tuned = tuner.advance(1.0)[: len(level)]
        self.fitted += 1
        self.seen = seen_in([view for view in self._views if not isinstance(view, RenderedView)])
        return turned(replace(model, **tuned.columns()).to("cpu"), self._edited.turn)

    def _drawn(self, level: Gaussians) -> Gaussians:
        return turned_back(merge([level, self._sky])).to(self._edited.model.device)
