"""All that the server view knows of a model. Another kind of model is another `Subject`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from splatkit.api import render
from splatkit.core.camera import Camera
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians
from splatkit.methods.drawing import painter_of


class Rendering(Protocol):
    """On any device: `rgb` [H, W, 3], `alpha` [H, W], and camera z [H, W], 0 where empty."""

    @property
    def rgb(self) -> Tensor: ...
    @property
    def alpha(self) -> Tensor: ...
    @property
    def depth(self) -> Tensor: ...


class Subject(Protocol):
    """Called only on the thread that owns the model, and in world coordinates."""

    @property
    def extra_views(self) -> Sequence[str]:
        """What it can show besides colour, depth and alpha."""

    def framing(self, cameras: Sequence[Camera]) -> Framing:
        """Where to look first. `cameras` took the photos, and may be none."""

    def render(self, camera: Camera, extra_view: str | None = None) -> Rendering:
        """An extra view takes the place of `rgb`."""


class SplatSubject:
    """`model` is asked anew for each picture, since training replaces its tensors."""

    def __init__(self, model: Callable[[], Gaussians]) -> None:
        self._model = model

    @property
    def extra_views(self) -> Sequence[str]:
        return (*painter_of(self._model()).extra_views, "Base colour", "Centres")

    def framing(self, cameras: Sequence[Camera]) -> Framing:
        return frame_model(self._model(), cameras)

    def render(self, camera: Camera, extra_view: str | None = None) -> Rendering:
        model = self._model()
        if own_view := painter_of(model).extra_views.get(extra_view or ""):
            return own_view(model, camera)
        model = _as_dots(model) if extra_view == "Centres" else model
        return render(model, camera, sh_degree=0 if extra_view else None)


def _as_dots(model: Gaussians) -> Gaussians:
    """The rasterizer's own blur is all that is left of each Gaussian."""
    logits = torch.where(model.opacities > 0.02, 10.0, -20.0)
    return dataclasses.replace(
        model, log_scales=model.log_scales - 8, opacity_logits=logits, antialiased=False
    )
