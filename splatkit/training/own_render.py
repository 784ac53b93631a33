"""Scoring a user's method through its own `render`, which no model file can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Vector
from splatkit.core.images import to_bytes
from splatkit.core.photo import Photo
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.method import SplatMethod
from splatkit.raster.render import Frame
from splatkit.scenes import load_scene
from splatkit.scenes.text import read_json, reading
from splatkit.training.checkpoint import Checkpoint
from splatkit.training.config_file import read_stored_config
from splatkit.training.evaluation import Drawing
from splatkit.training.registry import find_method
from splatkit.training.run_folder import RunFolder

# A held-out view has no row among what was learned for each photo.
_NO_INDEX = -1


def has_own_render(method: object) -> TypeGuard[SplatMethod]:
    """The models of splatkit's own methods are drawn by their `Renderer`."""
    return isinstance(method, SplatMethod) and not method.render.__module__.startswith("splatkit.")


def own_drawing(method: SplatMethod, table: Table, steps: int) -> Drawing:
    frames = own_frames(method, table, steps)
    return Drawing(
        lambda camera: to_bytes(frames(camera).rgb), method.settings.background, table.device
    )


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
) -> Drawing | None:
    """A run as the method `name` draws its checkpoint. None where its model files are enough."""
    folder = RunFolder(run)
    if name is None:
        with reading(folder.metrics):
            name = read_json(folder.metrics).get("drawn_by") if folder.metrics.is_file() else None
        if name:
            cause = f"is drawn by the outside method {name}, which a file alone may not import"
            raise InputError(run, cause, "Pass it as --method, or score its scene.ply")
        return None
    if not folder.checkpoint.is_file():
        raise InputError(run, "has no checkpoint for --method to draw", "Pass the run's folder")
    config, saved = read_stored_config(folder.config), Checkpoint.read(folder.checkpoint, device)
    scene = load_scene(Path(config.scene), config.capture, hold_out=config.eval)
    scene = scene.downscaled(config.downscale or 1)
    scene = replace(scene, views=scene.split(config.eval)[0])
    settings = replace(config.splats, background=background or config.splats.background)
    method = find_method(name)(Setup(scene, settings, device, config.seed, dynamic=config.dynamic))
    saved.check_continues({"method": method.name}, folder.checkpoint)
    return own_drawing(method, saved.table, saved.steps) if has_own_render(method) else None
