"""Drawing a trained model as its method does. Renders, scores, videos and viewers all come here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.methods.dynamic.drawing import draw_clip, refuse_rays
from splatkit.methods.reflective.baking import baked
from splatkit.methods.reflective.drawing import (
    base_view,
    reflection_view,
    render_reflective,
    trace_reflective,
)
from splatkit.methods.surface.drawing import normal_view
from splatkit.raster.render import Frame, render_view
from splatkit.raster.surfels.render import render_surfels
from splatkit.tracing.rays import ModelTracer, trace_splats


@dataclass(frozen=True)
class Painter:
    """Attributes:
    draw: takes what `render_view` takes.
    extra_views: by the name that a viewer lists, frames whose `rgb` shows something else.
    trace: follows a user's rays.
    plain: the ordinary splats that look most like the model, where its own rows do not.
    lost: what those lack.
    """

    draw: Callable[..., Frame] = render_view
    extra_views: Mapping[str, Callable[[Gaussians, Camera], Frame]] = field(default_factory=dict)
    trace: ModelTracer = trace_splats
    plain: Callable[[Gaussians], Gaussians] | None = None
    lost: str = ""


# By the name of the method. The models of all others are drawn as plain splats.
_PAINTERS: dict[str, Painter] = {
    "dynamic": Painter(draw_clip, trace=refuse_rays),
    "surface": Painter(
        render_surfels,
        {"Normals": normal_view},
        partial(trace_splats, surfels=True),
        partial(replace, method="splats"),
        "its surfels are drawn as thin 3D Gaussians, without exact perspective, depth or normals",
    ),
    "reflective": Painter(
        render_reflective,
        {"Base": base_view, "Reflections": reflection_view, "Normals": normal_view},
        trace_reflective,
        baked,
        "its environment is left out, and reflections are blurred into view-dependent colour",
    ),
}
_FORMATS_WITH_METHODS = (".safetensors", ".skz")
# Models that a method draws by a `render` of its own. A copy of one is plain splats again.
_OWN_FRAMES: WeakKeyDictionary[Gaussians, Callable[[Camera], Frame]] = WeakKeyDictionary()
_AnyModel = TypeVar("_AnyModel")


def painter_of(model: Gaussians) -> Painter:
    return _PAINTERS.get(model.method) or Painter()


def drawn_by(frames: Callable[[Camera], Frame], model: Gaussians) -> Gaussians:
    """`model`, which `draw_model` now leaves to `frames` unless it is asked for something else."""
    _OWN_FRAMES[model] = frames
    return model


def draw_model(model: Gaussians, camera: Camera, **options: Any) -> Frame:
    frames = _OWN_FRAMES.get(model)
    if frames and all(value is None or value is model.background for value in options.values()):
        return frames(camera)
    return painter_of(model).draw(model, camera, **options)


def as_plain_splats(model: Gaussians, path: Path) -> Gaussians:
    """The model for a file that standard renderers draw. It says what that file loses."""
    painter = painter_of(model)
    if painter.plain is None:
        return model
    log.warning(f"{path.name} holds the {model.method} model as plain splats: {painter.lost}.")
    return painter.plain(model)


def for_format(model: _AnyModel, path: Path) -> _AnyModel | Gaussians:
    """The model as the format that `path` names can best hold it."""
    if isinstance(model, Gaussians) and path.suffix.lower() not in _FORMATS_WITH_METHODS:
        return as_plain_splats(model, path)
    return model
