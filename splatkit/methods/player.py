"""Drawing many frames of one model, as fast as can be."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.methods.drawing import painter_of
from splatkit.methods.dynamic.drawing import draw_clip
from splatkit.raster.playback import ClipSource, Playback, StillSource
from splatkit.raster.render import background_color, render_view


class Player:
    """Draws the colours that `render` draws, a little less exactly, without depth or gradients.

    It takes plain splats and lite clips, and keeps a copy: later changes to the model do not show.
    """

    # Its buffers outlive the caller's mode, and those of inference mode are read-only outside it.
    @torch.inference_mode(False)
    def __init__(
        self, model: Gaussians, background: Tensor | Sequence[float] | None = None
    ) -> None:
        if not can_play(model):
            cause = "draws only plain splats and lite clips"
            raise InputError("Player", cause, "Draw this model with splatkit.render")
        moves = painter_of(model).draw is draw_clip and clip.is_clip(model)
        source = ClipSource(model) if moves else StillSource(model)
        color = background_color(model, background).detach()
        self._playback = Playback(source, color.to(model.device, torch.float32, copy=True))

    @torch.inference_mode(False)
    def draw(self, camera: Camera) -> Tensor:
        """RGB [H, W, 3], at the camera's time."""
        if not isinstance(camera, Camera):
            cause = f"was given a {type(camera).__name__}"
            raise InputError("Player.draw", cause, "Pass one splatkit.Camera")
        return self._playback.draw(camera)


def can_play(model: object) -> bool:
    if not isinstance(model, Gaussians):
        return False
    return painter_of(model).draw in (render_view, draw_clip) and clip.FEATURES not in model.extras
