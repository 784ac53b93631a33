"""What an export writes, by its file's suffix and the kind of model, and what that has cost."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.compress.cameras import made_up_cameras
from splatkit.compress.pruning import prune, say_pruned
from splatkit.core import clip, elastic
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import is_same_file
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.harmonics import sh0_to_rgb
from splatkit.core.sizes import format_size
from splatkit.core.transforms import turned, turned_back
from splatkit.exporting.accuracy import solved_points
from splatkit.exporting.calibration import (
    calibrated_georeference,
    calibrated_with,
    place_of,
    shared_map,
)
from splatkit.exporting.colmap import write_colmap
from splatkit.exporting.edits import EditedModel, apply_edits, is_shown_by
from splatkit.exporting.geotiff import MapFrame
from splatkit.exporting.las import LAS_SUFFIXES, on_map, write_las
from splatkit.exporting.maps import write_map
from splatkit.exporting.page import model_bytes_within, page_settings, write_page, write_page_beside
from splatkit.exporting.paths import cameras_to_frame
from splatkit.exporting.request import COLMAP_SUFFIX, MAP_SUFFIXES, UNSIZED_SUFFIXES, Request
from splatkit.exporting.sequence import is_sequence, write_sequence
from splatkit.exporting.streamed import Rows, write_streamed
from splatkit.exporting.upright import up_of_model, upright_rotation, with_up
from splatkit.exporting.whereabouts import check_model, say_place
from splatkit.exporting.writing import write_within
from splatkit.formats import read_model
from splatkit.methods.drawing import SplatRenderer, as_plain_splats
from splatkit.methods.splats.dome import is_sky
from splatkit.scenes import Scene
from splatkit.scenes.scene import world_camera, world_cameras
from splatkit.scenes.text import read_record, reading
from splatkit.scenes.up import up_of
from splatkit.training.baking import baked_for
from splatkit.training.config import read_stored_config
from splatkit.training.held_out import seen_by, unseen
from splatkit.training.run_folder import RunFolder

Facts = dict[str, Any]
SceneFinder = Callable[[], Scene | None]
# The formats that keep a method's own tensors.
_WHOLE_SUFFIXES = (".skz", ".safetensors", ".html")
_PROBING_CAMERAS = 32
_EVEN_STOPS = 0.3


def export_splats(model: Gaussians, request: Request, find_scene: SceneFinder) -> Facts:
    if not len(model):
        raise InputError(request.name, "holds no Gaussians", "Pass another model")
    scene, suffix = find_scene(), request.out.suffix.lower()
    if scene and suffix not in UNSIZED_SUFFIXES and not is_shown_by(model, scene):
        cause = "The model does not look like its photos, as after a move or a crop"
        log.warning(f"Going on without {scene.path}. {cause}.")
        scene = None
    if is_sequence(request):
        return write_sequence(
            model, request, scene, lambda instant: _stood_up(*_prepared(instant, request, scene))
        )
    edited, request = _prepared(model, request, scene)
    if edited.scene and suffix not in (*UNSIZED_SUFFIXES, ".skz", ".safetensors"):
        edited = _baked(edited, edited.scene, request.out)
    write = _write_levels if request.is_streamed else _PRODUCTS.get(suffix, _write_model)
    return write(edited, request)


def export_rows(
    sample: Gaussians, rows: Rows, request: Request, scene: Scene | None, is_cropped: bool
) -> Facts:
    """A streamed scene of edited `rows` that memory does not hold. Their `sample` is not edited."""
    edited, request = _prepared(sample, request, scene)
    edited = _stood_up(replace(edited, use_photos=edited.use_photos and not is_cropped), request)
    facts = _write_site(edited, request, rows)
    facts["shows_place"] |= check_model(request.out, edited.model)
    return facts


def _baked(edited: EditedModel, scene: Scene, out: Path) -> EditedModel:
    """A reflective model as plain splats. They are not fitted at the cameras that score them."""
    if edited.model.method != "reflective":
        return edited
    held_out = {view.name for view in unseen(scene, scene.test, edited.whole.seen)}
    views = [view for view in scene.views if view.name not in held_out] or scene.views
    return replace(edited, model=baked_for(out, edited.model, replace(scene, views=views)))


def _prepared(
    model: Gaussians, request: Request, scene: Scene | None
) -> tuple[EditedModel, Request]:
    source, suffix = request.source, request.out.suffix.lower()
    if source and suffix not in UNSIZED_SUFFIXES:
        model = replace(model, seen=seen_by(source, scene, model.seen))
    if suffix != ".safetensors":  # No other file holds them, so they are no loss of the export's.
        model = replace(model, vignettes=())
    if scene:
        model = replace(model, up=model.survey.up or up_of(scene))
    elif suffix not in UNSIZED_SUFFIXES and not any(request.edits.rotate) and not request.file.up:
        model = with_up(model)
    edited, request = _chosen(model, request, scene)
    return replace(edited, tune_on_photos=not (source and _learned_exposure(source))), request


def _chosen(model: Gaussians, request: Request, scene: Scene | None) -> tuple[EditedModel, Request]:
    """The edited model, or one size or instant of it, and what is still to be followed."""
    edits, budget = request.edits, request.budget
    if clip.is_clip(model):
        return _of_clip(model, request, scene), request
    if request.time is not None:
        raise InputError(
            "--time", f"is for a clip, and {request.name} stands still", "Leave it out"
        )
    if not elastic.is_elastic(model):
        return apply_edits(model, edits, scene), request
    if (count := budget.count(len(model))) is not None:
        if budget.steps and not budget.size:
            raise InputError("--steps", "is needless for an elastic model's subset", "Leave it out")
        whole = apply_edits(elastic.ordinary(model), replace(edits, drop_floaters=False)).whole
        edited = apply_edits(elastic.subset(model, count), edits, scene)
        remaining = replace(request, budget=replace(budget, keep=None))
        return replace(edited, whole=whole, is_subset=True), remaining
    if request.out.suffix.lower() not in _WHOLE_SUFFIXES and not budget.most_bytes():
        model = elastic.ordinary(model)
    elif edits.merge:
        cause = "is elastic, and its levels cannot follow --merge"
        raise InputError(request.name, cause, "Choose one size with --keep, such as 100%")
    return apply_edits(model, edits, scene), request


def _of_clip(model: Gaussians, request: Request, scene: Scene | None) -> EditedModel:
    edits, suffix = request.edits, request.out.suffix.lower()
    is_whole = request.time is None and suffix in _WHOLE_SUFFIXES
    if clip.FEATURES in model.extras and (suffix == ".html" or not is_whole):
        log.warning(f"{request.out} will show the full model's base colours, without its decoder.")
    if is_whole:
        if edits.drop_floaters or request.budget.steps:
            cause = "is a clip, which cannot be rid of floaters or tuned"
            raise InputError(request.name, cause, "Choose one instant with --time")
        return apply_edits(model, edits, scene)
    if request.time is None:
        log.info(f"A {suffix} file holds one instant. This is the first; --time chooses another.")
    instant = clip.instant(model, clip.checked_time("--time", request.time or 0.0))
    if not len(instant):
        raise InputError(request.name, "shows nothing at that time", "Choose another --time")
    return replace(apply_edits(instant, edits, scene), use_photos=False)


def _learned_exposure(model: Path) -> bool:
    """Such a run has left each photo's exposure behind, and tuning must not bring it back."""
    folder = RunFolder(model)
    if not (folder.config.is_file() and read_stored_config(folder.config).splats.exposure):
        return False
    with reading(folder.metrics):
        found = read_record(folder.metrics).get("corrections") if folder.metrics.is_file() else None
        return found is None or bool(
            max(found.get(name, 0) for name in ("exposure_stops", "vignette_stops")) > _EVEN_STOPS
        )


def _write_model(edited: EditedModel, request: Request, path: Path | None = None) -> Facts:
    """Write a model file at `path`, by default the request's, and measure it as it decodes."""
    path = path or request.out
    edited = _stood_up(edited, request)
    write_within(edited, path, request.budget, request.file.spz_version)
    decoded, size = read_model(path).to(edited.model.device), path.stat().st_size
    if path.suffix.lower() == ".splat":  # It has no room to record a turn.
        stored = turned(edited.model[:0], edited.turn)
        decoded = turned_back(replace(decoded, turn=stored.turn, baked=stored.baked))
    source_size = sum(map(_stored_size, request.sources))
    if request.source is None:
        source_size = sum(column.nbytes for column in edited.whole.columns().values())
    return {
        "bytes": size,
        "bytes_before": source_size,
        "ratio": source_size / size,
        "gaussians": len(decoded),
        "gaussians_before": len(edited.whole),
        "sh_degree": decoded.sh_degree,
        "up": request.up,
        **edited.score(decoded, has_fixed_steps=path.suffix.lower() not in (".skz", ".sog")),
        "shows_place": check_model(request.out, decoded),
    }


def _write_levels(edited: EditedModel, request: Request) -> Facts:
    """A streamed scene. Its finest level is measured as it decodes."""
    edited = _stood_up(edited, request)
    if (count := request.budget.count(len(edited.model))) is not None:
        say_pruned(count, len(edited.model))
        kept = prune(edited.model, edited.cameras, count, made_up=edited.needs_made_up_cameras)
        edited = replace(edited, model=kept)
    facts = _write_site(edited, request) | {"gaussians_before": len(edited.whole)}
    decoded = read_model(request.out).to(edited.model.device)
    facts["shows_place"] |= check_model(request.out, decoded)
    return facts | edited.score(decoded)


def _stood_up(edited: EditedModel, request: Request) -> EditedModel:
    if request.up == "keep":
        return edited
    up = up_of_model(edited.whole)
    turn = upright_rotation(edited.model.survey.direction(up), request.up, request.out)
    return replace(edited, model=replace(edited.model, up=up), turn=turn)


def _stored_size(model: Path) -> int:
    """A run folder counts as its PLY, and a loose SOG as all of its images."""
    for file in (model / "scene.ply", model / "model.safetensors", model):
        if file.is_file() and file.suffix != ".json":
            return file.stat().st_size
    images = (model if model.is_dir() else model.parent).rglob("*.webp")
    return sum(image.stat().st_size for image in images) or model.stat().st_size


def _first_view(edited: EditedModel, request: Request) -> tuple[Framing, dict[str, Camera]]:
    """Where a page looks first, and the cameras by their photos' names."""
    scene = edited.scene
    cameras = {view.name: world_camera(scene, view) for view in scene.views} if scene else {}
    # After a crop or a merge, the cameras may look at something other than the model.
    framing = frame_model(edited.model, cameras_to_frame(scene, request.time))
    if (
        scene
        and not edited.use_photos
        and (not scene.is_clip or edited.merged or request.edits.crop)
    ):
        framing = frame_model(edited.model, up=framing.up.tolist())
    return framing, cameras


def _write_site(edited: EditedModel, request: Request, rows: Rows | None = None) -> Facts:
    """A streamed scene and its page."""
    framing, cameras = _first_view(edited, request)
    settings = _settings(edited, request, framing, cameras)  # It may refuse, so it comes first.
    facts = write_streamed(edited, request, rows)
    write_page_beside(request.out, framing, settings)
    shows_place = _say_if_placed(request.out.with_name("index.html"), request, settings)
    return facts | {"shows_place": shows_place}


def _settings(
    edited: EditedModel, request: Request, framing: Framing, cameras: dict[str, Camera]
) -> dict[str, Any]:
    settings = page_settings(request.page, framing, cameras)
    if not request.edits.moves:
        with_place = request.page.map_coordinates
        settings["map"] = shared_map(edited.model, edited.scene, request.source, with_place)
    return settings


def _say_if_placed(page: Path, request: Request, settings: dict[str, Any]) -> bool:
    if is_placed := bool(request.page.map_coordinates and settings.get("map")):
        say_place(page, f"it shows coordinates in {settings['map']['place']['crs']}")
    return is_placed


def _write_page(edited: EditedModel, request: Request) -> Facts:
    """The model as a .skz, inside the viewer."""
    edited = replace(edited, model=as_plain_splats(edited.model, request.out))
    framing, cameras = _first_view(edited, request)
    settings = _settings(edited, request, framing, cameras)
    if not request.photo_names:
        cameras = {f"Camera {number}": each for number, each in enumerate(cameras.values(), 1)}
    with tempfile.TemporaryDirectory() as scratch:
        model_file, bare = Path(scratch, "model.skz"), Path(scratch, request.out.name)
        if most := request.budget.most_bytes():
            model_file.touch()
            write_page(bare, model_file, framing, cameras, settings)
            room = model_bytes_within(most - bare.stat().st_size)
            if room <= 0:
                cause = f"is too small: the viewer alone takes {format_size(bare.stat().st_size)}"
                raise InputError(request.budget.size_flag, cause, "Pass a larger size")
            given: dict[str, Any] = {request.budget.size_flag.removeprefix("--"): f"{room}B"}
            request = replace(request, budget=replace(request.budget, **given))
        facts = _write_model(edited, request, model_file)
        write_page(request.out, model_file, framing, cameras, settings)
    facts["shows_place"] |= _say_if_placed(request.out, request, settings)
    size = request.out.stat().st_size
    return facts | {"bytes": size, "ratio": facts["bytes_before"] / size}


def _write_map(edited: EditedModel, request: Request) -> Facts:
    splats, scene = calibrated_with(edited.model, edited.scene)
    if scene and any(is_same_file(request.out, view.path) for view in scene.views):
        raise InputError(request.out, "is one of the scene's photos", "Pass another name")
    georeference, model = _georeference(edited, request), SplatRenderer.of(splats)
    if scene is None or edited.merged:
        made_up = made_up_cameras(splats, _PROBING_CAMERAS, views=1)
        return write_map(request.out, model, [], georeference, request.map, made_up=made_up)
    points = solved_points(scene)
    return write_map(request.out, model, world_cameras(scene), georeference, request.map, points)


def _georeference(edited: EditedModel, request: Request) -> dict[str, Any] | None:
    """That of the calibrated model. One that is moved leaves its map."""
    if request.edits.moves:
        return None
    place = place_of(edited.model, edited.scene, request.source)
    return calibrated_georeference(*place, edited.model.survey.calibration)


def _write_points(edited: EditedModel, request: Request) -> Facts:
    """The Gaussians' centres, with their base colours. The sky is no part of the ground."""
    model = as_plain_splats(edited.model, request.out).to("cpu")
    model, scene = calibrated_with(model[model.finite_rows()], edited.scene)
    if scene and len(scene.points) and not edited.merged:
        shift = model.means.new_tensor(np.subtract(model.offset, scene.offset))
        model = model[~is_sky(model.means + shift, scene)]
    points = model.means.double().numpy() + model.offset
    frame = _frame_of(points, _georeference(edited, request), partial(up_of_model, model), request)
    colors = sh0_to_rgb(model.sh0).numpy()
    return write_las(request.out, points, colors, frame, model.opacities.numpy())


def export_scene(scene: Scene, request: Request) -> Facts:
    """A capture's own cameras or points."""
    if request.out.suffix.lower() == COLMAP_SUFFIX:
        return write_colmap(request.out, scene)
    points = scene.points.double().numpy() + scene.offset
    frame = _frame_of(points, scene.georeference, partial(up_of, scene), request)
    return write_las(request.out, points, scene.colors.numpy(), frame)


def _frame_of(
    points: np.ndarray,
    georeference: dict[str, Any] | None,
    find_up: Callable[[], Vector],
    request: Request,
) -> MapFrame:
    """The map's, unless there is none or --up asks for another."""
    if not len(points):
        raise InputError(request.name, "has no finite points", "Pass another model")
    if georeference and request.file.up in (None, "z"):
        return on_map(points, georeference)
    turn = None if request.up == "keep" else upright_rotation(find_up(), request.up, request.out)
    return MapFrame() if turn is None else MapFrame(turn)


def _write_colmap(edited: EditedModel, request: Request) -> Facts:
    if (scene := calibrated_with(edited.model, edited.scene)[1]) is None:
        raise InputError("--scene", "is missing", "Pass the capture whose cameras to export")
    return write_colmap(request.out, scene, edited.model.survey.calibration)


# What is not a model file, by its suffix.
_PRODUCTS: dict[str, Callable[[EditedModel, Request], Facts]] = {
    **dict.fromkeys(MAP_SUFFIXES, _write_map),
    **dict.fromkeys(LAS_SUFFIXES, _write_points),
    COLMAP_SUFFIX: _write_colmap,
    ".html": _write_page,
}
