"""Opening a model of any kind, and the scene that goes with it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from splatkit.api import PathLike
from splatkit.blocks.model import BlockedModel, open_blocked
from splatkit.blocks.updating import with_updates
from splatkit.core import clip, elastic
from splatkit.core.errors import InputError, log, wrong_type
from splatkit.core.gaussians import Gaussians
from splatkit.core.sizes import Keep
from splatkit.exporting.calibration import uncalibrated_scene
from splatkit.fields.field import FittedField
from splatkit.fields.radiance import RadianceField
from splatkit.formats import read_any, read_model
from splatkit.formats.dispatch import calibration_between, read_model_parts
from splatkit.kernels.backend import choose_device
from splatkit.scenes import Scene, load
from splatkit.scenes.poses import with_refined_poses
from splatkit.scenes.unposed import holds_video
from splatkit.training.config import Config, read_stored_config, with_changes
from splatkit.training.paged.model import PagedModel, open_paged
from splatkit.training.run_folder import RunFolder, TrainedCameras
from splatkit.training.run_scene import no_scene, require_photos, scene_of_run

Settings = Mapping[str, Any]
Viewable = Gaussians | RadianceField | BlockedModel | PagedModel


def load_scene(
    path: PathLike, *, downscale: float = 1, eval: bool = False, capture: Settings | None = None
) -> Scene:
    """Read a capture in any layout, solving its cameras and points where it has none.

    Args:
        downscale: box-filters the photos to round(size / downscale), which is what trains.
        eval: holds out `scene.test`. Without it, all views train.
        capture: how it is read, as in config.toml: `{"masks": "sky"}`.
    """
    if not isinstance(path, str | os.PathLike):
        raise wrong_type("path", path, "Pass the folder of a capture, or a video")
    given = {"downscale": downscale, "eval": eval, "capture": capture or {}}
    config = with_changes(Config(), given)
    scene = load.load_scene(Path(path), config.capture, hold_out=config.eval)
    scene = scene.downscaled(config.downscale)
    scene.split(config.eval)  # Refuses a split that leaves nothing to train on.
    views = scene.views if config.eval else [replace(view, split="train") for view in scene.views]
    return replace(scene, views=views, settings={name: getattr(config, name) for name in given})


@contextmanager
def opened(
    model: Viewable | PathLike, device: str | torch.device
) -> Iterator[tuple[Viewable, Path | None]]:
    """A model that is given or named, and its file or run folder where that is known."""
    if not isinstance(model, str | os.PathLike):
        if not isinstance(model, Viewable):
            raise wrong_type("model", model, "Pass a model from splatkit.train or load, or a path")
        yield model, model.folder if isinstance(model, BlockedModel) else None
        return
    found = open_viewable(Path(model), device)
    with closing(found) if isinstance(found, PagedModel) else nullcontext():
        yield found, Path(model)


def open_viewable(path: Path, device: str | torch.device) -> Viewable:
    """A model that a camera can look at. One in blocks or in a store is not read whole."""
    chosen = choose_device(device)
    if (unloaded := open_unloaded(path, chosen)) is not None:
        return unloaded
    model = read_any(path).to(chosen)
    if isinstance(model, FittedField):
        cause = f"is a fitted {model.method}, not a scene that cameras took"
        raise InputError(path, cause, "Look at its preview.png, or decode it with splatkit export")
    return model


def open_unloaded(path: Path, device: torch.device) -> PagedModel | BlockedModel | None:
    """None unless `path` is a run of --blocks, or has to be read from its store."""
    if not path.is_dir():
        return None
    paged = open_paged(path, device)
    return open_blocked(path, device) if paged is None else paged


def capture_for(
    model: object, scene: Scene | PathLike | None, capture: Settings | None
) -> Settings | None:
    """Beside a clip, a video is read as a clip. A run folder knows that by itself."""
    if not (isinstance(scene, str | os.PathLike) and holds_video(Path(scene))):
        return capture
    if isinstance(model, str | os.PathLike) and (path := Path(model)).is_file():
        with suppress(InputError):  # Whatever reads the model itself says what is wrong with it.
            model = next(read_model_parts(path))
    is_clip = isinstance(model, Gaussians) and clip.is_clip(model)
    return {"clip": True, **(capture or {})} if is_clip else capture


def scene_for(
    model: Path | None,
    scene: Scene | PathLike | None,
    downscale: float | None = None,
    capture: Settings | None = None,
    *,
    seeds: bool = True,
    needs_photos: bool = False,
) -> Scene:
    """Where `model` is a run folder, what the others leave open is as it was in training."""
    folder = RunFolder(model) if model else None
    run = Config()
    if isinstance(scene, Scene):
        if capture:
            raise InputError("capture", "is for a scene that is not yet loaded", "Leave it out")
        loaded = scene
    elif isinstance(scene, str | os.PathLike | None):
        run = read_stored_config(folder.config) if folder and folder.config.is_file() else run
        if downscale is None and run.downscale > 1:
            log.info(f"Using the run's --downscale {run.downscale:g}.")
        asked = with_changes(run, {"capture": capture or {}, "eval": run.eval and scene is None})
        given = None if scene is None else Path(scene)
        if folder:
            loaded = scene_of_run(folder, asked, given, seeds=seeds)
        elif given:
            loaded = load.load_scene(given, asked.capture, seeds=seeds)
        else:
            raise no_scene()
        if needs_photos:
            require_photos(loaded, run)
    else:
        raise wrong_type("scene", scene, "Pass a scene from splatkit.load_scene, or its path")
    if folder:
        if applied := calibration_between(folder.path, loaded.path):
            loaded = uncalibrated_scene(loaded, applied)
        TrainedCameras.read(folder.cameras).check_unmoved(loaded, folder.path)
        if scene is None and folder.manifest.is_file():
            loaded = with_updates(loaded, folder, run.eval)
        loaded = with_refined_poses(loaded, folder.path)
    return loaded.downscaled((run.downscale or 1) if downscale is None else downscale)


def optional_scene_for(
    model: Path | None,
    scene: Scene | PathLike | None,
    downscale: float | None = None,
    capture: Settings | None = None,
) -> Scene | None:
    """None where no scene is given, and `model` is no run whose own scene can still be read."""
    if scene is None and not (model and RunFolder(model).config.is_file()):
        return None
    try:
        return scene_for(model, scene, downscale, capture)
    except InputError as error:
        if scene is not None or error.subject == "downscale":
            raise
        log.warning(f"Going on without the run's photos and cameras. {error}")
        return None


def kept(model: Viewable, keep: float | str | None, scene: Scene | None) -> Viewable:
    """What `splatkit export --keep` would write to a PLY."""
    if keep is None:
        return model
    from splatkit.compress.pruning import prune, say_pruned
    from splatkit.exporting.edits import EditedModel

    if isinstance(model, BlockedModel) and model.is_splats:
        model = read_model(model.folder).to(model.device)
    if not isinstance(model, Gaussians):
        remedy = "Write the part with splatkit export --keep, and pass that file"
        raise InputError("--keep", "needs a model of Gaussians that memory holds", remedy)
    wanted = Keep.parse("--keep", keep)
    if not len(model):
        return model
    count = wanted.rows(len(model), model.sh_degree, model.seen)
    if elastic.is_elastic(model):
        return elastic.subset(model, count)
    say_pruned(count, len(model))
    edited = EditedModel(model, model, model, scene)
    return prune(model, edited.cameras, count, made_up=edited.needs_made_up_cameras)
