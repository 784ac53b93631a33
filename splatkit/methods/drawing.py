"""Drawing a trained model as its method does. Renders, scores, videos and viewers all come here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.raster.render import Frame, render_view


@dataclass(frozen=True)
class Painter:
    """Attributes:
    draw: takes what `render_view` takes.
    extra_views: by the name that a viewer lists, frames whose `rgb` shows something else.
    """

    draw: Callable[..., Frame] = render_view
    extra_views: Mapping[str, Callable[[Gaussians, Camera], Frame]] = field(default_factory=dict)


# By the name of the method. The models of all others are drawn as plain splats.
_PAINTERS: dict[str, Painter] = {}


def painter_of(model: Gaussians) -> Painter:
    return _PAINTERS.get(model.method) or Painter()


def draw_model(model: Gaussians, camera: Camera, **options: Any) -> Frame:
    return painter_of(model).draw(model, camera, **options)
