"""The one way to draw a model. Scores, videos, meshes, maps and the server view use a Renderer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log, wrong_type
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import Rendering
from splatkit.core.transforms import checked_affine
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import frame_field, render_field
from splatkit.methods.dynamic.drawing import draw_clip, refuse_rays
from splatkit.methods.reflective import drawing as reflective
from splatkit.methods.reflective.baking import baked
from splatkit.methods.surface.drawing import normal_view
from splatkit.raster.blend import Depth as BlendedDepth
from splatkit.raster.playback import ClipSource, Placed, Playback, Source, StillSource
from splatkit.raster.render import Frame, background_color, only_frame, render_batch, render_view
from splatkit.raster.surfels.render import render_surfels
from splatkit.raster.views import check_batch
from splatkit.tracing.rays import ModelTracer, trace_splats

Depth = Literal["expected", "median", "surface"]
ExtraViews = Mapping[str, Callable[[Camera], Rendering]]
Poses = Sequence[Tensor | ArrayLike] | Tensor | np.ndarray
BLACK: Vector = (0.0, 0.0, 0.0)
_THICKENING = 3
_FORMATS_WITH_METHODS = (".safetensors", ".skz")
# Models that a method draws by a `render` of its own. A copy of one is plain splats again.
_OWN_FRAMES: WeakKeyDictionary[Gaussians, Callable[[Camera], Frame]] = WeakKeyDictionary()
_AnyModel = TypeVar("_AnyModel")
_AnyFrame = TypeVar("_AnyFrame", bound=Rendering)


class Renderer:
    """Draws one model, in memory or not, without gradients. Cameras are in world coordinates."""

    background: Vector
    device: torch.device

    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        """The camera's view, by default over the model's own background.

        `surface` depth is the median depth of the model made three times as dense. Training
        leaves many dark or plain surfaces less than half opaque, and the median falls through.
        """
        raise NotImplementedError

    def surface_depth(self, camera: Camera) -> Tensor:
        return self.draw(camera, depth="surface").depth

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        """Where to look first, as `cameras` saw the model. There may be none."""
        raise NotImplementedError

    def extra_views(self) -> ExtraViews:
        """By the name that a viewer lists, views whose `rgb` shows something else."""
        return {}

    def player(self, background: Vector | None) -> Callable[[Camera], Tensor]:
        """What draws RGB alone fastest. It differs from `draw` by less than a video codec does."""
        return lambda camera: self.draw(camera, background).rgb


class SplatRenderer(Renderer):
    """Plain Gaussians. A subclass says how a method's own differ.

    Attributes:
        rasterize: takes what `render_view` takes.
        tracer: follows a user's rays.
        lost: what `plain` lacks.
    """

    rasterize: Callable[..., Frame] = staticmethod(render_view)
    tracer: ModelTracer = staticmethod(trace_splats)
    lost = ""

    def __init__(self, model: Gaussians) -> None:
        self.model, self.background, self.device = model, model.background, model.device

    @staticmethod
    def of(model: Gaussians) -> SplatRenderer:
        return _BY_METHOD.get(model.method, SplatRenderer)(model)

    @torch.no_grad()
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        if depth == "median":
            return draw_model(self.model, camera, background=background, depth=depth)
        frame = draw_model(self.model, camera, background=background)
        if depth == "expected":
            return frame
        return replace(frame, depth=self.surface_depth(camera))

    @torch.no_grad()
    def surface_depth(self, camera: Camera) -> Tensor:
        return self.rasterize(self._thickened, camera, depth="median", sh_degree=0).depth

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        return frame_model(self.model, cameras, up=up)

    def extra_views(self) -> ExtraViews:
        base = partial(self.rasterize, sh_degree=0)
        return {
            "Base colour": partial(base, self.model),
            "Centres": lambda camera: base(_as_dots(self.model), camera),
        }

    def player(self, background: Vector | None) -> Callable[[Camera], Tensor]:
        if _can_play(self.model):
            return Player(self.model, background).draw
        return super().player(background)

    def plain(self) -> Gaussians:
        """The ordinary splats that look most like the model."""
        return self.model

    @cached_property
    def _thickened(self) -> Gaussians:
        return thickened(self.model)


class _ClipRenderer(SplatRenderer):
    rasterize = staticmethod(draw_clip)
    tracer = staticmethod(refuse_rays)


class _SurfelRenderer(SplatRenderer):
    rasterize: Callable[..., Frame] = staticmethod(render_surfels)
    tracer = staticmethod(partial(trace_splats, surfels=True))
    lost = "its surfels are drawn as thin 3D Gaussians, without exact perspective, depth or normals"

    def extra_views(self) -> ExtraViews:
        return {"Normals": partial(normal_view, self.model), **super().extra_views()}

    def plain(self) -> Gaussians:
        return replace(self.model, method="splats")


class _ReflectiveRenderer(_SurfelRenderer):
    rasterize = staticmethod(reflective.render_reflective)
    tracer = staticmethod(reflective.trace_reflective)
    lost = "its environment is left out, and reflections are blurred into view-dependent colour"

    def extra_views(self) -> ExtraViews:
        return {
            "Base": partial(reflective.base_view, self.model),
            "Reflections": partial(reflective.reflection_view, self.model),
            **super().extra_views(),
        }

    def plain(self) -> Gaussians:
        return baked(self.model)


_BY_METHOD: dict[str, type[SplatRenderer]] = {
    "dynamic": _ClipRenderer,
    "surface": _SurfelRenderer,
    "reflective": _ReflectiveRenderer,
}


class FieldRenderer(Renderer):
    def __init__(self, field: RadianceField) -> None:
        self.field, self.background, self.device = field, field.background, field.device

    @torch.no_grad()
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        return render_field(self.field, camera, background=background, depth=depth)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        return frame_field(self.field, cameras, up)


@dataclass(frozen=True, eq=False)
class FunctionRenderer(Renderer):
    """A model that only `frames` can draw, as while it trains. That serves for scoring."""

    frames: Callable[[Camera], Rendering]
    background: Vector
    device: torch.device

    @torch.no_grad()
    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        if depth != "expected" or (background and tuple(background) != tuple(self.background)):
            raise NotImplementedError("A function draws over its own background and depth")
        return self.frames(camera)


def renderer_for(model: Gaussians | RadianceField | Renderer) -> Renderer:
    if isinstance(model, Gaussians):
        return SplatRenderer.of(model)
    return FieldRenderer(model) if isinstance(model, RadianceField) else model


def draw_model(model: Gaussians, camera: Camera, **options: Any) -> Frame:
    """As `render_view`, and with its gradients, for the Gaussians of any method."""
    frames = _OWN_FRAMES.get(model)
    if frames and all(value is None or value is model.background for value in options.values()):
        return frames(camera)
    return SplatRenderer.of(model).rasterize(model, camera, **options)


def draw_batch(model: Gaussians, cameras: Sequence[Camera], **options: Any) -> Frame:
    """As `render_batch`. A method that has kernels of its own draws one camera at a time."""
    if SplatRenderer.of(model).rasterize is render_view and model not in _OWN_FRAMES:
        return render_batch(model, cameras, **options)
    return joined_frames([draw_model(model, camera, **options) for camera in cameras], torch.stack)


def joined_frames(frames: Sequence[_AnyFrame], join: Callable[[list[Tensor]], Tensor]) -> _AnyFrame:
    """One frame, each of whose planes joins theirs."""
    names = [name for name, value in vars(frames[0]).items() if isinstance(value, Tensor)]
    return replace(frames[0], **{name: join([vars(f)[name] for f in frames]) for name in names})


def drawn_by(frames: Callable[[Camera], Frame], model: Gaussians) -> Gaussians:
    """`model`, which `draw_model` now leaves to `frames` unless it is asked for something else."""
    _OWN_FRAMES[model] = frames
    return model


def as_plain_splats(model: Gaussians, path: Path) -> Gaussians:
    """The model for a file that standard renderers draw. It says what that file loses."""
    renderer = SplatRenderer.of(model)
    if renderer.lost:
        log.warning(f"{path.name} holds the {model.method} model as plain splats: {renderer.lost}.")
    return renderer.plain()


def for_format(model: _AnyModel, path: Path) -> _AnyModel | Gaussians:
    """The model as the format that `path` names can best hold it."""
    if isinstance(model, Gaussians) and path.suffix.lower() not in _FORMATS_WITH_METHODS:
        return as_plain_splats(model, path)
    return model


def thickened(model: Gaussians) -> Gaussians:
    """The model whose median depth is this one's `surface` depth."""
    clear = torch.sigmoid(-model.opacity_logits.detach()) ** _THICKENING
    return replace(model, opacity_logits=-clear.logit(1e-6))


def _as_dots(model: Gaussians) -> Gaussians:
    """The rasterizer's own blur is all that is left of each Gaussian."""
    logits = torch.where(model.opacities > 0.02, 10.0, -20.0)
    return replace(model, log_scales=model.log_scales - 8, opacity_logits=logits, antialiased=False)


class Player:
    """Draws the colours that `render` draws, a little less exactly, without gradients.

    It takes plain splats and lite clips, and keeps a copy: later changes to a model do not show.

    Args:
        model: what stands still.
        background: red, green and blue. The default is the model's own.
        objects: further models, which each frame places anew by its `poses`.
    """

    # Its buffers outlive the caller's mode, and those of inference mode are read-only outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        model: Gaussians,
        background: Tensor | Sequence[float] | None = None,
        *,
        objects: Sequence[Gaussians] = (),
    ) -> None:
        if not isinstance(objects, Sequence):
            raise wrong_type("objects", objects, "Pass a list of models")
        if not all(_can_play(each) for each in (model, *objects)):
            cause = "draws only plain splats and lite clips"
            raise InputError("Player", cause, "Draw this model with splatkit.render")
        self._sources = [_source(each.to(model.device)) for each in (model, *objects)]
        color = background_color(model, background).detach()
        self._playback = Playback(color.to(model.device, torch.float32, copy=True))

    @torch.inference_mode(False)
    def draw(self, camera: Camera | Sequence[Camera], poses: Poses | None = None) -> Tensor:
        """RGB [H, W, 3], at the camera's time.

        Args:
            camera: one, or a batch: B of one size and lens, drawn at once to [B, H, W, 3].
            poses: a 4x4 for each of the objects, as `Gaussians.transformed` takes it. Without
                them, the objects stand where they are.
        """
        placed = self._placed(poses)
        first, *more = (self._playback.draw(each, placed) for each in self._batches(camera))
        if isinstance(camera, Camera):
            return first[0]
        return torch.cat([first, *more]) if more else first

    @torch.inference_mode(False)
    def render(
        self,
        camera: Camera | Sequence[Camera],
        poses: Poses | None = None,
        *,
        depth: BlendedDepth = "expected",
    ) -> Frame:
        """As `draw`, but a `Frame`. Its `features` [H, W, K] are the K objects' soft masks.

        Args:
            depth: `expected`, `median` or `accumulated`, as for `splatkit.render`.
        """
        placed = self._placed(poses)
        frames = [self._playback.render(each, placed, depth) for each in self._batches(camera)]
        if isinstance(camera, Camera):
            return only_frame(frames[0])
        return joined_frames(frames, torch.cat) if frames[1:] else frames[0]

    def _batches(self, camera: Camera | Sequence[Camera]) -> list[Sequence[Camera]]:
        """A clip is posed once for each batch, so it needs one for each time."""
        if isinstance(camera, Camera):
            return [[camera]]
        if not (isinstance(camera, Sequence) and all(isinstance(each, Camera) for each in camera)):
            cause = f"was given a {type(camera).__name__}"
            raise InputError("Player.draw", cause, "Pass a splatkit.Camera, or a list of them")
        check_batch(camera)
        if not any(isinstance(source, ClipSource) for source in self._sources):
            return [camera]
        return [list(run) for _, run in groupby(camera, lambda each: each.time)]

    def _placed(self, poses: Poses | None) -> list[Placed]:
        still, *objects = self._sources
        if poses is None:
            return [(source, None) for source in self._sources]
        if not isinstance(poses, Sequence | Tensor | np.ndarray) or len(poses) != len(objects):
            remedy = f"Pass a list of {len(objects)} matrices, in the order of the Player's objects"
            raise InputError("poses", "are not one for each object", remedy)
        matrices = np.tile(np.eye(4), (len(objects), 1, 1))
        for number, pose in enumerate(poses):
            matrices[number, :3] = checked_affine(f"poses[{number}]", pose).detach().numpy()
        return [(still, None), *zip(objects, matrices, strict=True)]


def _source(model: Gaussians) -> Source:
    moves = model.method == "dynamic" and clip.is_clip(model)
    return ClipSource(model) if moves else StillSource(model)


def _can_play(model: object) -> bool:
    if not isinstance(model, Gaussians) or clip.FEATURES in model.extras:
        return False
    return SplatRenderer.of(model).rasterize in (render_view, draw_clip)
