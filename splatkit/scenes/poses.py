"""What a run knows of its scene beyond the capture itself."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.scenes.capture import is_rotation
from splatkit.scenes.georeference import checked_georeference
from splatkit.scenes.scene import Scene
from splatkit.scenes.text import numbers, read_record, reading

_VERSION = 1
_LARGEST_CORRECTION = 0.1  # In radians, and in extents.


def with_refined_poses(scene: Scene, model: Path) -> Scene:
    """The scene as the run of `model` last had it, if that refined its poses."""
    if (path := _run_file(model, "poses.json")) is None:
        return scene
    refined, zoom, views, changes = read_poses(path), _read_zoom(path), [], []
    for view in scene.views:
        camera = zoomed(view.camera, zoom)
        if view.name in refined:
            camera = camera.replace(world_to_camera=refined[view.name]).with_origin(scene.offset)
            turn = (camera.world_to_camera - view.camera.world_to_camera)[:3, :3].abs().max()
            shift = (camera.position - view.camera.position).norm() / scene.extent
            changes.append(max(turn.item(), shift.item()))
        views.append(replace(view, camera=camera))
    if not changes or np.median(changes) > _LARGEST_CORRECTION:
        log.warning(f"{path} is of other cameras than those of {scene.path}, so it is not used.")
        return scene
    return replace(scene, views=views)


def zoomed(camera: Camera, zoom: float) -> Camera:
    """With its focal length multiplied by `zoom`."""
    return camera.replace(K=camera.K * camera.K.new_tensor([zoom, zoom, 1]))


def recorded_georeference(model: Path | None) -> dict[str, Any] | None:
    """That of the scene that the run of `model` was trained on."""
    if model is None or (path := _run_file(model, "metrics.json")) is None:
        return None
    with reading(path):
        return checked_georeference(read_record(path).get("georeference"))


def _run_file(model: Path, name: str) -> Path | None:
    """The file `name` of the run that `model` is, or is one of the results of."""
    is_result = model.name in ("scene.ply", "model.safetensors")
    path = (model.parent if is_result else model) / name
    return path if path.is_file() else None


def _read_zoom(path: Path) -> float:
    with reading(path):
        zoom = float(read_record(path).get("focal_scale", 1))
        if not 0 < zoom < np.inf:
            raise ValueError("focal_scale is no positive number")
        return zoom


def read_poses(path: Path) -> dict[str, np.ndarray]:
    record = read_record(path)
    with reading(path):
        if record["version"] != _VERSION:
            raise InputError(path, f"has version {record['version']!r:.20}", "Update splatkit")
        poses = {name: numbers(pose) for name, pose in record["world_to_camera"].items()}
        for name, pose in poses.items():
            if pose.shape != (4, 4) or not (np.isfinite(pose).all() and is_rotation(pose[:3, :3])):
                raise ValueError(f"the pose of {name} is no rotation and translation")
        return poses
