"""A radiance field, as videos, meshes and the viewer ask for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing
from splatkit.core.gaussians import Vector
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import render_field
from splatkit.fields.surface import frame_field
from splatkit.products.drawable import Depth, Drawing


@dataclass(frozen=True, eq=False)
class DrawableField:
    field: RadianceField

    @torch.no_grad()
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Drawing:
        frame = render_field(self.field, camera, background=background, depth=depth)
        return Drawing(frame.rgb, frame.alpha, frame.depth)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        return frame_field(self.field, cameras, up)
