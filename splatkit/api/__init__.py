"""The public functions."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.blocks.model import BlockedModel, open_blocked
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, wrong_type
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import Rendering
from splatkit.fields.field import FittedField
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import render_field
from splatkit.kernels.backend import choose_device
from splatkit.methods.drawing import (
    SplatRenderer,
    draw_batch,
    draw_model,
    for_format,
    joined_frames,
)
from splatkit.raster.blend import Depth
from splatkit.raster.render import Frame
from splatkit.raster.views import check_batch
from splatkit.scenes.scene import Scene
from splatkit.tracing.rays import Traced, trace_world_rays

if TYPE_CHECKING:
    from splatkit.methods.context import Setup
    from splatkit.methods.splats.densification import Densification
    from splatkit.training.additions import Loss, Penalty
    from splatkit.training.reporting import StepReport
    from splatkit.training.request import MethodFactory

PathLike = str | os.PathLike[str]
Model = Gaussians | RadianceField | FittedField
Color = Tensor | Sequence[float]


def load(path: PathLike, device: str | torch.device = "cpu") -> Model | BlockedModel:
    """Read a run folder or a model file. `device` may also be `auto`: a GPU where there is one."""
    from splatkit.formats import read_any
    from splatkit.training.paged.model import read_from_store

    chosen = choose_device(device)
    if (blocked := open_blocked(Path(path), chosen)) and not blocked.is_splats:
        return blocked
    paged = read_from_store(Path(path))
    return (read_any(Path(path)) if paged is None else paged).to(chosen)


def save(model: Model, path: PathLike) -> None:
    """Write a model, atomically, in the format that the suffix names."""
    from splatkit.formats import write_model

    if isinstance(model, BlockedModel):
        raise InputError(path, "cannot hold a field in blocks", "Copy its run folder instead")
    write_model(for_format(model, Path(path)), Path(path))


@overload
def render(
    model: Gaussians,
    camera: Camera,
    *,
    background: Color | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    time: float | None = None,
) -> Frame: ...
@overload
def render(
    model: Gaussians,
    camera: Sequence[Camera],
    *,
    background: Color | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    time: float | None = None,
    stack: Literal[False] = False,
) -> list[Frame]: ...
@overload
def render(
    model: Gaussians,
    camera: Sequence[Camera],
    *,
    background: Color | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    time: float | None = None,
    stack: Literal[True],
) -> Frame: ...
@overload
def render(
    model: RadianceField | BlockedModel,
    camera: Camera,
    *,
    background: Color | None = None,
    depth: Depth = "expected",
) -> Rendering: ...
@overload
def render(
    model: RadianceField | BlockedModel,
    camera: Sequence[Camera],
    *,
    background: Color | None = None,
    depth: Depth = "expected",
    stack: Literal[False] = False,
) -> list[Rendering]: ...
@overload
def render(
    model: RadianceField | BlockedModel,
    camera: Sequence[Camera],
    *,
    background: Color | None = None,
    depth: Depth = "expected",
    stack: Literal[True],
) -> Rendering: ...
def render(
    model: Gaussians | RadianceField | BlockedModel,
    camera: Camera | Sequence[Camera],
    *,
    stack: bool = False,
    **options: Any,
) -> Any:
    """Render one camera to a Frame, or a list of them, of any sizes, to a list.

    Gradients reach the model's columns, the camera's poses, K and distortion, the background and
    the features.

    Args:
        background: red, green and blue. The default is the model's own.
        depth: `expected`, `median` or `accumulated` camera z. A panorama's is the distance.
        features: [N, C] further values to blend, for any C.
        sh_degree: leaves out the harmonics above it.
        time: the instant of a clip, from 0 to 1. The default is each camera's own, or 0.
        stack: draw B cameras of one size and lens as a batch, to one Frame whose `rgb` is
            [B, H, W, 3]. Plain splats then take one set of launches for all.
    """
    cameras = list(camera) if isinstance(camera, Sequence) else [camera]
    if not isinstance(model, Gaussians | RadianceField | BlockedModel) or not all(
        isinstance(one, Camera) for one in cameras
    ):
        cause = f"was given a {type(model).__name__} and a {type(camera).__name__}"
        raise InputError("render", cause, "Pass a model from splatkit.load and a splatkit.Camera")
    if not isinstance(model, Gaussians) and (
        extra := sorted(options.keys() - {"background", "depth"})
    ):
        raise InputError(extra[0], "is for Gaussians, and this is a radiance field", "Leave it out")
    if (time := options.pop("time", None)) is not None:
        cameras = [one.replace(time=time) for one in cameras]
    if stack:
        check_batch(cameras)
        if isinstance(model, Gaussians):
            return draw_batch(model, cameras, **options)
    draw: Any = draw_model if isinstance(model, Gaussians) else render_field
    draw = BlockedModel.draw if isinstance(model, BlockedModel) else draw
    frames = [draw(model, one, **options) for one in cameras]
    if stack:
        return joined_frames(frames, torch.stack)
    return frames[0] if isinstance(camera, Camera) else frames


def trace(
    model: Gaussians,
    origins: Tensor | ArrayLike,
    directions: Tensor | ArrayLike,
    *,
    background: Color | None = None,
    distance: Depth = "expected",
    near: float = 0.0,
    far: float = math.inf,
) -> Traced:
    """Follow rays [..., 3] in world coordinates through a model, blending their hits in order.

    Gradients reach the model's columns, the origins, the directions and the background.

    Args:
        origins: one for all rays, or any shape that broadcasts with `directions`.
        directions: of any length but 0.
        distance: `expected`, `median` or `accumulated`, as for the depth of `render`.
        near, far: the distances between which hits count.
    """
    if not isinstance(model, Gaussians):
        cause = f"was given a {type(model).__name__}"
        raise InputError("trace", cause, "Pass a splat model from splatkit.load")
    tracer = SplatRenderer.of(model).tracer
    return trace_world_rays(tracer, model, origins, directions, background, distance, near, far)


def train(
    scene: PathLike | Scene | None = None,
    *,
    losses: Sequence[Loss] = (),
    penalties: Sequence[Penalty] = (),
    densification: Callable[[Setup], Densification] | None = None,
    callback: Callable[[StepReport], object] | None = None,
    out: PathLike | None = None,
    config: PathLike | Sequence[PathLike] | None = None,
    method: str | MethodFactory | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Model | BlockedModel:
    """Train as `splatkit train` does, write the run folder, and return the model.

    A model in shards or blocks is read from the folder, onto the CPU. Under torchrun that is on
    rank 0, and the other ranks get their own rows.

    Args:
        scene: a capture's path, or a scene from `load_scene` or `make_scene`.
        losses: functions of a whole frame and its view, whose scalars add to the method's loss.
        penalties: functions of some Gaussians that give a value for each. Those of the rows in
            view are summed, divided by the model's count, and added too.
        densification: a rule's class, in place of the built-in ones.
        callback: called after every update, on rank 0. If it returns True, the run ends early.
        config: a preset's name or a TOML file, or a list of them in which the later win.
        method: a method's name, or its class.
        settings: any setting of config.toml, such as `steps=7000` or `splats={"sh_degree": 1}`.
    """
    from splatkit.api.launch import start_run
    from splatkit.training.additions import Additions

    if not isinstance(scene, str | os.PathLike | Scene | None):
        raise wrong_type("scene", scene, "Pass a capture's path, or a scene from load_scene")
    path, loaded = (None, scene) if isinstance(scene, Scene) else (scene, None)
    if isinstance(settings.get("device"), torch.device):
        settings["device"] = str(settings["device"])
    given = {"scene": path, "method": method if isinstance(method, str) else None, **settings}
    result = start_run(
        {name: value for name, value in given.items() if value is not None},
        config=config,
        out=None if out is None else Path(out),
        resume=resume,
        overwrite=overwrite,
        method=None if isinstance(method, str) else method,
        scene=loaded,
        additions=Additions(losses, penalties, densification, callback),
    )
    return load(result.folder) if result.held is None else result.held
