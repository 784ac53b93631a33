"""All that videos, meshes and maps ask of a model. Another kind of model needs only this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.methods.drawing import draw_model
from splatkit.methods.player import Player, can_play
from splatkit.training import evaluation

Depth = Literal["expected", "median", "surface"]
BLACK: Vector = (0.0, 0.0, 0.0)
_THICKENING = 3


@dataclass(frozen=True, eq=False)
class Drawing:
    """Float32 `rgb` [H, W, 3], `alpha` [H, W] and `depth` [H, W], which is 0 where empty."""

    rgb: Tensor
    alpha: Tensor
    depth: Tensor

    def as_bytes(self) -> Tensor:
        return to_bytes(self.rgb)

    def as_rgba_bytes(self) -> Tensor:
        """Of a drawing over black. Colours are not multiplied by alpha, as PNG and TIFF expect."""
        alpha = self.alpha[..., None]
        return to_bytes(torch.cat([self.rgb / alpha.clamp_min(1e-6), alpha], -1))


class Drawable(Protocol):
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Drawing:
        """The view of a camera in world coordinates, by default over the model's own background.

        `surface` depth is the median depth of the model made three times as dense. Training
        leaves many dark or plain surfaces less than half opaque, and the median falls through.
        """

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        """As `cameras` saw the model. There may be none."""


@dataclass(frozen=True, eq=False)
class DrawableSplats:
    model: Gaussians

    @torch.no_grad()
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Drawing:
        if depth != "surface":
            frame = draw_model(self.model, camera, background=background, depth=depth)
            return Drawing(frame.rgb, frame.alpha, frame.depth)
        surface = draw_model(self._thickened, camera, depth="median", sh_degree=0).depth
        return replace(self.draw(camera, background), depth=surface)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        return frame_model(self.model, cameras, up=up)

    @cached_property
    def _thickened(self) -> Gaussians:
        return thickened(self.model)


def video_drawer(model: Drawable, background: Vector | None) -> Callable[[Camera], Tensor]:
    """What draws RGB alone fastest. It may differ from `draw`, by less than a video codec does."""
    if isinstance(model, DrawableSplats) and can_play(model.model):
        return Player(model.model, background).draw
    return lambda camera: model.draw(camera, background).rgb


def thickened(model: Gaussians) -> Gaussians:
    """The model whose median depth is this one's `surface` depth."""
    clear = torch.sigmoid(-model.opacity_logits.detach()) ** _THICKENING
    return replace(model, opacity_logits=-clear.logit(1e-6))


def to_bytes(values: Tensor) -> Tensor:
    """On the host."""
    return evaluation.to_bytes(values).cpu()
