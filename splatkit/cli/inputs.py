"""Opening a model and the scene that goes with it, for the commands that take both."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from splatkit.cli.parsing import given_settings
from splatkit.core.errors import InputError, log
from splatkit.scenes.options import SceneOptions

if TYPE_CHECKING:
    from splatkit.blocks.model import BlockedModel
    from splatkit.core.gaussians import Gaussians
    from splatkit.fields.radiance import RadianceField
    from splatkit.offload.model import PagedModel
    from splatkit.products.drawable import Drawable
    from splatkit.scenes import Scene


def open_drawable(model: Path, device: str) -> Drawable:
    """Any kind of model, for the commands that only draw it."""
    from splatkit.core.gaussians import Gaussians
    from splatkit.products.drawable import DrawableSplats
    from splatkit.products.drawable_field import DrawableField

    if (paged := paged_model(model, device)) is not None:
        return paged
    if blocked := blocked_model(model, device):
        return blocked
    loaded = load_viewable(model, device)
    return DrawableSplats(loaded) if isinstance(loaded, Gaussians) else DrawableField(loaded)


def load_viewable(model: Path, device: str) -> Gaussians | RadianceField:
    """A model that a camera can look at."""
    from splatkit.fields.fitted import FittedField
    from splatkit.formats import read_any
    from splatkit.kernels.backend import choose_device

    chosen = choose_device(device)
    loaded = read_any(model).to(chosen)
    if isinstance(loaded, FittedField):
        cause = f"is a fitted {loaded.method}, not a scene that cameras took"
        raise InputError(model, cause, "Look at its preview.png, or decode it with splatkit export")
    return loaded


def blocked_model(model: Path, device: str) -> BlockedModel | None:
    """None unless `model` is a run of --blocks."""
    if not model.is_dir():
        return None
    from splatkit.blocks.model import open_blocked
    from splatkit.kernels.backend import choose_device

    return open_blocked(model, choose_device(device))


def paged_model(model: Path, device: str) -> PagedModel | None:
    """None unless `model` is from --offload, and has to be read from its store."""
    if not model.is_dir():
        return None
    from splatkit.kernels.backend import choose_device
    from splatkit.offload.model import open_paged

    return open_paged(model, choose_device(device))


def optional_scene_for(
    model: Path,
    scene: Path | None,
    downscale: float | None,
    capture: SceneOptions,
    arguments: Sequence[str],
) -> Scene | None:
    """None where no scene is given, and `model` is no run whose own scene can still be read."""
    from splatkit.training.run_folder import RunFolder

    if scene is None and not RunFolder(model).config.is_file():
        return None
    try:
        return scene_for(model, scene, downscale, capture, arguments)
    except InputError as error:
        if scene is not None or error.subject == "downscale":
            raise
        log.warning(f"Going on without the run's photos and cameras. {error}")
        return None


def scene_for(
    model: Path,
    scene: Path | None,
    downscale: float | None,
    capture: SceneOptions,
    arguments: Sequence[str],
    *,
    seeds: bool = True,
) -> Scene:
    """Where `model` is a run folder, what the flags leave open is as it was in training."""
    from splatkit.products.poses import with_refined_poses
    from splatkit.scenes import load_scene
    from splatkit.training.config import Config
    from splatkit.training.config_file import read_stored_config, with_changes
    from splatkit.training.run_folder import RunFolder
    from splatkit.training.trained_cameras import TrainedCameras

    stored = RunFolder(model).config
    run = read_stored_config(stored) if stored.is_file() else Config()
    if scene is None and not run.scene:
        raise InputError("--scene", "is missing", "Pass the capture that the model was trained on")
    options = with_changes(run.capture, given_settings(capture, arguments, "capture."))
    if downscale is None and run.downscale > 1:
        log.info(f"Using the run's --downscale {run.downscale:g}.")
    path = scene or Path(run.scene)
    loaded = load_scene(path, options, hold_out=run.eval and scene is None, seeds=seeds)
    TrainedCameras.read(RunFolder(model).cameras).check_unmoved(loaded, model)
    loaded = with_refined_poses(loaded, model)
    if scene is None and RunFolder(model).manifest.is_file():
        from splatkit.blocks.updating import with_updates

        loaded = with_updates(loaded, RunFolder(model), run.eval)
    return loaded.downscaled((run.downscale or 1) if downscale is None else downscale)
