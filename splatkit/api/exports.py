"""Files from a model. Each function does all that its command does, and returns what that prints.

Their options are the command's flags. A model is one in memory, a file, or a run folder, which
knows its own scene.
"""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from splatkit.api import PathLike
from splatkit.api.inputs import (
    Settings,
    Viewable,
    capture_for,
    kept,
    open_unloaded,
    opened,
    optional_scene_for,
    scene_for,
)
from splatkit.blocks.model import BlockedModel
from splatkit.core.errors import InputError, wrong_type
from splatkit.core.gaussians import Gaussians
from splatkit.core.mesh import open3d
from splatkit.exporting.export import Facts, export_scene, export_splats
from splatkit.exporting.frames import check_frames, write_frames
from splatkit.exporting.las import LAS_SUFFIXES
from splatkit.exporting.mesh import write_mesh
from splatkit.exporting.options import (
    Budget,
    Edits,
    FileOptions,
    FrameOptions,
    LodOptions,
    MapOptions,
    MeshOptions,
    PageOptions,
    from_keywords,
)
from splatkit.exporting.paged import can_stream, export_paged, stream_parts
from splatkit.exporting.request import COLMAP_SUFFIX, Request, check_request
from splatkit.exporting.whereabouts import check_coordinates, map_position
from splatkit.fields.field import FittedField
from splatkit.fitting.run import DECODERS
from splatkit.formats import is_model, read_field, read_model, write_model
from splatkit.formats.dispatch import rows_in_parts
from splatkit.formats.field_file import Field
from splatkit.formats.mesh import mesh_writer
from splatkit.formats.survey_file import read_survey
from splatkit.kernels.backend import choose_device
from splatkit.methods.drawing import renderer_for
from splatkit.scenes import Scene
from splatkit.scenes.bare_poses import scene_of_poses, with_poses
from splatkit.training.config import Config, with_changes
from splatkit.training.held_out import seen_by
from splatkit.training.paged.model import PagedModel
from splatkit.training.paged.selection import FileModel

Device = str | torch.device


def export(
    model: Gaussians | Field | BlockedModel | Scene | PathLike,
    out: PathLike,
    *,
    scene: Scene | PathLike | None = None,
    downscale: float | None = None,
    device: Device = "auto",
    capture: Settings | None = None,
    **options: Any,
) -> Facts:
    """`splatkit export`, as in `export(model, "a.skz", size="5MB")`.

    A scene gives its cameras as a .colmap, or its points as .las or .laz.
    """
    started = time.perf_counter()
    model = model.folder if isinstance(model, BlockedModel) else model
    source = Path(model) if isinstance(model, str | os.PathLike) else None
    request = _request(source, _path(out), options)
    if isinstance(field := read_field(source) if source else model, Field):
        given = {"scene": scene, "downscale": downscale, "capture": capture or None}
        return _export_field(field, request, device, given)
    check_request(request)
    wants_cameras = request.out.suffix.lower() == COLMAP_SUFFIX
    is_of_a_scene = request.out.suffix.lower() in (COLMAP_SUFFIX, *LAS_SUFFIXES)
    # Exported photos keep their size, whatever size the run trained at.
    downscale = downscale or (1 if wants_cameras else None)
    capture = capture_for(model, scene, capture)
    find_scene = partial(optional_scene_for, source, scene, downscale, capture)
    if isinstance(model, Gaussians):
        facts = export_splats(model.map_columns(torch.Tensor.detach), request, find_scene)
    elif source and isinstance(paged := open_unloaded(source, choose_device(device)), PagedModel):
        with closing(paged):
            facts = export_paged(paged, request, find_scene)
    elif is_of_a_scene and (isinstance(model, Scene) or (source and not is_model(source))):
        if request.edits != Edits() or scene:
            remedy = "To edit, or with --scene, pass the model that was trained on it"
            raise InputError(source or "The scene", "is no model", remedy)
        found = scene_for(None, model if isinstance(model, Scene) else source, downscale, capture)
        facts = export_scene(found, request)
    elif source and (large := _too_large_to_load(source, request, device)):
        facts = stream_parts(large, request, find_scene)
    elif source:
        facts = export_splats(read_model(source).to(choose_device(device)), request, find_scene)
    else:
        raise wrong_type("model", model, "Pass a model from splatkit.train or load, or a path")
    return {"file": str(request.out), **facts, "seconds": time.perf_counter() - started}


def export_mesh(
    model: Viewable | PathLike,
    out: PathLike,
    *,
    scene: Scene | PathLike | None = None,
    downscale: float | None = None,
    device: Device = "auto",
    capture: Settings | None = None,
    **options: Any,
) -> Facts:
    """`splatkit mesh`: a triangle mesh of what the scene's cameras see.

    A .glb or an .obj gets a texture, as in `export_mesh(run, "a.glb", triangles=10_000)`.
    """
    chosen, out = from_keywords(MeshOptions, options), _path(out)
    mesh_writer(out)  # These two refuse before any work is done.
    open3d()
    with opened(model, device) as (model, source):
        scene = scene_for(source, scene, downscale, capture_for(source or model, scene, capture))
        beside = read_survey(source) if source else None
        survey = model.survey if isinstance(model, Gaussians) else beside
        seen = getattr(model, "seen", None)
        seen = seen_by(source, scene, seen) if source else seen
        return write_mesh(renderer_for(model), scene, out, chosen, survey, seen)


def export_frames(
    model: Viewable | PathLike,
    out: PathLike,
    *,
    scene: Scene | PathLike | None = None,
    downscale: float | None = None,
    keep: float | str | None = None,
    device: Device = "auto",
    capture: Settings | None = None,
    **options: Any,
) -> Facts:
    """`splatkit render`: a video, or a folder of pictures."""
    chosen, out = from_keywords(FrameOptions, options), _path(out)
    check_frames(out, chosen)
    with opened(model, device) as (model, source):
        capture = capture_for(source or model, scene, capture)
        found = _scene_to_draw(source, scene, downscale, capture, chosen)
        is_plain = found and all(view.camera.is_plain for view in found.views)
        part = renderer_for(kept(model, keep, found if is_plain else None))
        is_of_a_run = source is not None and source.name in ("scene.ply", "model.safetensors")
        if source and is_of_a_run and found is None and chosen.path in (None, "orbit"):
            # Only the run's cameras can keep the orbit out of walls.
            found, chosen = optional_scene_for(source.parent, None), replace(chosen, path="orbit")
        return write_frames(renderer_for(model), found, out, chosen, part)


def _scene_to_draw(
    model: Path | None,
    scene: Scene | PathLike | None,
    downscale: float | None,
    capture: Settings | None,
    chosen: FrameOptions,
) -> Scene | None:
    """A capture that is named also gives its poses that have no photo."""
    find_scene = scene_for if chosen.path in ("photos", "cameras") else optional_scene_for
    if not isinstance(scene, str | os.PathLike):
        return find_scene(model, scene, downscale, capture)
    options = with_changes(Config(), {"capture": capture or {}}).capture
    size = (chosen.width, chosen.height) if chosen.width and chosen.height else None
    try:
        found = scene_for(model, scene, downscale, capture)
    except InputError:
        if not (poses := scene_of_poses(Path(scene), options, size, alone=True)):
            raise
        return poses.downscaled(downscale or 1)
    # Placing a capture on the map moves the cameras that have photos, and no others.
    if not found.findings.get("left_out") or found.georeference:
        return found
    lens = found.views[0].source.lens
    with suppress(InputError):  # Loading has already said that those poses are left out.
        if poses := scene_of_poses(Path(scene), options, (lens.width, lens.height)):
            return with_poses(found, poses)
    return found


def _too_large_to_load(source: Path, request: Request, device: Device) -> FileModel | None:
    if not request.is_streamed or (rows := rows_in_parts(source)) <= request.lod.memory:
        return None
    model = FileModel(source, rows, choose_device(device))
    return model if can_stream(model.empty, request) else None


def _path(out: PathLike) -> Path:
    if not isinstance(out, str | os.PathLike):
        raise wrong_type("out", out, "Pass the name of the file to write")
    return Path(out)


@dataclass(frozen=True)
class _Options(Budget, Edits, FileOptions, PageOptions):
    """Those of `export` that have no prefix."""

    time: float | None = None
    photo_names: bool = False


def _request(source: Path | None, out: Path, options: dict[str, Any]) -> Request:
    chart = from_keywords(MapOptions, options.pop("map", None) or {}, "map.")
    lod = from_keywords(LodOptions, options.pop("lod", None) or {}, "lod.")
    given = vars(from_keywords(_Options, options))

    def group(kind: type[Any]) -> Any:
        return kind(**{name: given[name] for name in vars(kind())})

    groups = group(Budget), group(Edits), group(FileOptions), chart, lod, group(PageOptions)
    return Request(source, out, given["time"], given["photo_names"], *groups)


def _export_field(model: Field, request: Request, device: Device, given: Settings) -> Facts:
    """Its own file, or what a fitted one stands for."""
    out, plain = request.out, vars(Request(request.source, request.out))
    for name, value in {**vars(request), **given}.items():
        if value != plain.get(name):
            is_group = name in ("budget", "edits", "map", "lod", "file", "capture")
            what = f"The flags for {name}" if is_group else f"--{name.replace('_', '-')}"
            remedy = "Leave that out; a field's size is chosen when it is trained"
            raise InputError(what, "cannot go with a neural field", remedy)
    if isinstance(model, FittedField) and out.suffix.lower() != ".safetensors":
        DECODERS[model.method](model.to(choose_device(device)), out)
    else:
        write_model(model, out)
    position = None if isinstance(model, FittedField) else map_position([model.space.centre])
    shows_place = check_coordinates(out, position)
    return {"file": str(out), "bytes": out.stat().st_size, "shows_place": shows_place}
