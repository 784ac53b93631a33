"""A model's held-out score: never from a photo that it has seen, and with its PLY's beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch

from splatkit.core import memory
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Vector
from splatkit.core.images import Rendering
from splatkit.core.photo import Photo
from splatkit.core.seen import Seen
from splatkit.core.table import Table
from splatkit.core.transforms import merge
from splatkit.core.vignette import Vignette
from splatkit.formats import read_field, read_model
from splatkit.formats.dispatch import read_model_parts
from splatkit.formats.tensor_file import read_tensor_file
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.drawing import FunctionRenderer, Renderer, draw_model, renderer_for
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.checkpoint import Checkpoint
from splatkit.raster.project import project
from splatkit.raster.render import Frame
from splatkit.scenes import Scene, View
from splatkit.scenes.identity import recognised, seen_in
from splatkit.scenes.text import read_record, reading
from splatkit.training.config import Config, read_stored_config
from splatkit.training.evaluation import Onlooker, conditions, evaluate
from splatkit.training.lpips import is_cheap
from splatkit.training.request import find_method
from splatkit.training.run_folder import RunFolder, TrainedCameras
from splatkit.training.run_scene import scene_of_run

# A model takes several times its own size to draw.
_PLY_SHARE_OF_MEMORY = 0.25
_NOTABLE_DECIBELS = 0.3


def seen_by(model: Path, scene: Scene | None, stored: Seen | None = None) -> Seen:
    """What the run folder or model file has seen. `stored` spares reading a file that is loaded.

    Runs of release 0.1 name their cameras only. Their photos are looked for in `scene`, and then
    in the run's own capture.
    """
    folder = RunFolder(model)
    if not folder.cameras.is_file():
        stored, folder = _stored_in(model) if stored is None else stored, RunFolder(model.parent)
        if (stored and not stored.is_sample) or model not in (folder.ply, folder.model):
            return stored
    return _recorded_in(folder, scene, set()) or stored or Seen()


def seen_after(config: Config, scene: Scene, resumed: Path | None) -> Seen:
    """What a run's model will have seen, by its start and by its own training photos."""
    start = resumed or config.init
    views, test_views = scene.split(config.eval)
    if not start:
        return seen_in(views)
    inherited = seen_by(Path(start), scene)
    if config.eval and not inherited:
        log.warning(f"{start} does not say which photos it trained on. They may be held-out ones.")
    elif count := len(recognised(test_views, inherited, views)):
        log.warning(
            f"{start} has trained on {count} of the {len(test_views)} test photos, so they will "
            "not count as held out. Start from a model that was trained with --eval."
        )
    return inherited | seen_in(views)


def unseen(scene: Scene, views: Sequence[View], seen: Seen) -> list[View]:
    """Those of the scene's `views` that may be scored as held out."""
    known = set(recognised(views, seen, scene.views))
    return [view for view in views if view not in known]


def score_held_out(
    model: Renderer,
    scene: Scene,
    test_views: Sequence[View],
    seen: Seen,
    ply: Path | None = None,
    *,
    background: Vector | None = None,
    vignettes: Sequence[Vignette] = (),
    per_view: bool = False,
    lpips: bool | None = None,
    onlooker: Onlooker | None = None,
) -> dict[str, Any]:
    """`evaluate` on the test photos that are not in `seen`. The others get a PSNR of their own.

    `ply` is the model as a plain PLY, where that does not hold all that `model` draws. No PLY
    holds `vignettes`. Unless `lpips` says, that score is measured only where it is cheap.
    """
    views = unseen(scene, test_views, seen)
    score = partial(evaluate, model, scene, background=background, vignettes=vignettes)
    lpips = bool(views) and is_cheap(model.device) if lpips is None else lpips
    scores = score(views, perceptual=lpips, onlooker=onlooker)
    if not per_view:
        del scores["per_view"]
    if scores["test_images"]:
        scores["known_held_out"] = bool(seen) and not seen.has_unknown
    if trained_on := sorted(set(test_views) - set(views), key=lambda view: view.name):
        log.warning(
            f"The model has trained on {len(trained_on)} of the {len(test_views)} test photos, so "
            "they do not count as held out. Train with --eval from the start to spare them."
        )
        fit = score(trained_on, perceptual=False)
        scores |= {"trained_on": len(trained_on), "trained_on_psnr": fit["psnr"]}
        scores["test_sizes"] = scores["test_sizes"] or fit["test_sizes"]
    if ply and ply.is_file() and scores["test_images"]:
        color = background or model.background
        plain = ply_renderer(ply, color, model.device)
        fit = evaluate(plain, scene, views, background=color, perceptual=False)
        scores["ply_psnr"] = fit["psnr"]
    elif vignettes and scores["test_images"]:
        scores["ply_psnr"] = score(views, vignettes=(), perceptual=False)["psnr"]
    return scores


def ply_to_score(method: Any, folder: RunFolder) -> Path | None:
    """A run's PLY, where a standard renderer does not draw it as the method does."""
    is_plain = getattr(type(method), "render", None) is SplatMethod.render
    return None if is_plain else folder.ply


def score_lines(scores: dict[str, Any]) -> list[str]:
    """What `score_held_out` found, for the terminal."""
    lines = []
    if scores["psnr"] is not None:
        lpips = "" if scores["lpips"] is None else f", LPIPS {scores['lpips']:.3f}"
        lines.append(
            f"On {scores['test_images']} held-out photos ({conditions(scores)}): "
            f"PSNR {scores['psnr']:.2f} dB, SSIM {scores['ssim']:.3f}{lpips}."
        )
        if scores["fitted_psnr"] >= scores["psnr"] + _NOTABLE_DECIBELS:
            fitted = f"{scores['fitted_psnr']:.2f} dB"
            lines.append(f"With each render's colours fitted to its held-out photo: {fitted}.")
        if not scores["known_held_out"]:
            lines.append("The model that it started from may have trained on them.")
    if scores.get("ply_psnr") is not None:
        lines.append(f"scene.ply holds less than was scored, and has {scores['ply_psnr']:.2f} dB.")
    if scores.get("trained_on_psnr") is not None:
        lines.append(
            f"On {scores['trained_on']} test photos that it has trained on ({conditions(scores)}): "
            f"PSNR {scores['trained_on_psnr']:.2f} dB, which is no held-out score."
        )
    return lines


def _stored_in(model: Path) -> Seen:
    try:
        for index in (model / "index.safetensors", model / "rank-000/index.safetensors"):
            if index.is_file():  # The store of a paged run.
                return Seen.from_lines(read_tensor_file(index, "block index", 1)[1].get("seen", ()))
        return getattr(read_field(model) or next(read_model_parts(model)), "seen", Seen())
    except InputError:
        return Seen()  # Whatever reads the model itself says what is wrong with it.


def _recorded_in(folder: RunFolder, scene: Scene | None, visited: set[Path]) -> Seen:
    if seen := TrainedCameras.read(folder.cameras).seen:
        return seen
    records = [folder.cameras, *folder.blocks.glob(f"*/{folder.cameras.name}")]
    trained = [TrainedCameras.read(path) for path in records]
    views = {view for cameras in trained for view in cameras.views_in(scene)} if scene else set()
    if len(views) < len(names := {name for cameras in trained for name in cameras.positions}):
        with suppress(InputError):
            if (config := read_stored_config(folder.config)).scene:
                own = scene_of_run(folder, config, seeds=False)
                views.update(view for view in own.views if view.name in names)
    seen = seen_in(list(views))
    visited.add(folder.path.resolve())
    with suppress(InputError):
        if init := read_stored_config(folder.config).init:
            start = Path(init) if Path(init).is_dir() else Path(init).parent
            is_run = Path(init) in (start, RunFolder(start).ply, RunFolder(start).model)
            is_new = is_run and start.resolve() not in visited
            seen |= _recorded_in(RunFolder(start), scene, visited) if is_new else Seen()
    return seen


def ply_renderer(path: Path, background: Vector, device: torch.device) -> Renderer:
    """Of a file that memory does not hold, each picture reads the Gaussians in view."""
    if path.stat().st_size < _PLY_SHARE_OF_MEMORY * memory.free_bytes(device):
        return renderer_for(read_model(path).to(device))

    def frames(camera: Camera) -> Rendering:
        parts = (part.to(device) for part in read_model_parts(path))
        shown = merge([part[project(part, camera).visible] for part in parts])
        return draw_model(shown, camera, background=background)

    return FunctionRenderer(frames, background, device)


# A held-out view has no row among what was learned for each photo.
_NO_INDEX = -1


def has_own_render(method: object) -> TypeGuard[SplatMethod]:
    """The models of splatkit's own methods are drawn by their `Renderer`."""
    return isinstance(method, SplatMethod) and not method.render.__module__.startswith("splatkit.")


def own_frames(method: SplatMethod, table: Table, steps: int) -> Callable[[Camera], Frame]:
    """`render` gets a black photo, so that it cannot learn the answer from its sample."""
    clock, way_back = Clock(steps, 1.0, is_scoring=True), method.way_back(table)

    @torch.no_grad()
    def draw(camera: Camera) -> Frame:
        camera = camera.with_origin(method.setup.scene.offset)
        if way_back is not None:  # The rows have drifted with the refined poses.
            pose = camera.world_to_camera[:3].numpy() @ way_back.cpu().numpy()
            camera = camera.replace(world_to_camera=pose / np.linalg.norm(pose[0, :3]))
        black = torch.zeros(camera.height, camera.width, 3, dtype=torch.uint8, device=table.device)
        return method.render(table, Sample(_NO_INDEX, camera, Photo(black)), clock)

    return draw


def stored_drawing(
    run: Path, name: str | None, device: torch.device, background: Vector | None
) -> Renderer | None:
    """A run as the method `name` draws its checkpoint. None where its model files are enough."""
    folder = RunFolder(run)
    if name is None:
        with reading(folder.metrics):
            name = read_record(folder.metrics).get("drawn_by") if folder.metrics.is_file() else None
        if name:
            cause = f"is drawn by the outside method {name}, which a file alone may not import"
            raise InputError(run, cause, "Pass it as --method, or score its scene.ply")
        return None
    if not folder.checkpoint.is_file():
        raise InputError(run, "has no checkpoint for --method to draw", "Pass the run's folder")
    config, saved = read_stored_config(folder.config), Checkpoint.read(folder.checkpoint, device)
    scene = scene_of_run(folder, config)
    scene = scene.downscaled(config.downscale or 1)
    scene = replace(scene, views=scene.split(config.eval)[0])
    settings = replace(config.splats, background=background or config.splats.background)
    method = find_method(name)(Setup(scene, settings, device, config.seed, dynamic=config.dynamic))
    saved.check_continues({"method": method.name}, folder.checkpoint)
    if not has_own_render(method):
        return None
    return FunctionRenderer(
        own_frames(method, saved.table, saved.steps), settings.background, device
    )
