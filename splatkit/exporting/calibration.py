"""Taking a capture, and its place on the map, along with a model that is calibrated or moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core import transforms
from splatkit.core.camera import Camera
from splatkit.core.framing import Framing
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.geometry import matrix_to_quaternion
from splatkit.core.images import Rendering
from splatkit.core.survey import Calibration, Similarity, Survey
from splatkit.exporting.geotiff import LocalProjection, georeferenced_frame
from splatkit.exporting.whereabouts import map_position
from splatkit.methods.drawing import Depth, Renderer
from splatkit.scenes import Scene
from splatkit.scenes.georeference import LOCAL
from splatkit.scenes.poses import recorded_georeference

Georeference = Mapping[str, Any]


def calibrated_with(model: Gaussians, scene: Scene | None) -> tuple[Gaussians, Scene | None]:
    """Both at the scale and the level that were set for the model."""
    if (known := model.survey.calibration) is None:
        return model, scene
    model = transforms.calibrated(model)
    if scene is not None:
        georeference = calibrated_georeference(scene.georeference, scene.offset, known)
        scene = moved_scene(scene, known.matrix, known.scale, model.offset)
        scene = replace(scene, georeference=georeference, up=model.up)
    return model, scene


def uncalibrated_scene(scene: Scene, applied: Calibration) -> Scene:
    """Back in its capture's coordinates."""
    matrix = np.linalg.inv(applied.matrix)
    offset = tuple(matrix[:3] @ [*scene.offset, 1]) if any(scene.offset) else scene.offset
    return moved_scene(scene, matrix, 1 / applied.scale, offset)


def moved_scene(scene: Scene, matrix: np.ndarray, scale: float, offset: Vector) -> Scene:
    """Each camera sees the moved model as it saw the original."""
    local = matrix.copy()
    local[:3, 3] += matrix[:3, :3] @ scene.offset - offset
    views = [replace(view, camera=_moved_camera(view.camera, local, scale)) for view in scene.views]
    points = torch.from_numpy(scene.points.numpy() @ local[:3, :3].T + local[:3, 3]).float()
    extent = scene.extent * scale
    scene = replace(scene, views=views, points=points, offset=offset, extent=extent)
    return replace(scene, georeference=None, up=None)


def _moved_camera(camera: Camera, matrix: np.ndarray, scale: float) -> Camera:
    inverse = np.linalg.inv(matrix)
    camera = camera.map_poses(lambda pose: scale * (pose.double().numpy() @ inverse)[:3])
    return camera.replace(near=camera.near * scale, far=camera.far * scale)


class CalibratedRenderer(Renderer):
    """Draws a model of any kind for cameras in its calibrated coordinates."""

    def __init__(self, model: Renderer, calibration: Calibration) -> None:
        self._model, self._known = model, calibration
        self.background, self.device = model.background, model.device

    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        frame = self._model.draw(self._in_capture(camera), background, depth)
        return Rendering(frame.rgb, frame.alpha, frame.depth * self._known.scale)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        known = self._known
        up = tuple(up @ known.axes) if up else Survey(known).up
        own = self._model.framing([self._in_capture(camera) for camera in cameras], up)
        turned = {"up": known.axes @ own.up, "front": known.axes @ own.front}
        return replace(
            own, centre=known.placed(own.centre), radius=known.scale * own.radius, **turned
        )

    def _in_capture(self, camera: Camera) -> Camera:
        return _moved_camera(camera, np.linalg.inv(self._known.matrix), 1 / self._known.scale)


def place_of(
    model: Gaussians | None, scene: Scene | None, source: Path | None
) -> tuple[Georeference | None, Vector]:
    """The scene's geo-reference, the run's, or the model's own, and the offset it goes with."""
    if scene and scene.georeference:
        return scene.georeference, scene.offset
    if model is None:
        return None, (0.0, 0.0, 0.0)
    own = {"crs": model.crs, "origin": [0.0, 0.0, 0.0]} if model.crs else None
    return recorded_georeference(source) or own, model.offset


def calibrated_georeference(
    record: Georeference | None, offset: Vector, known: Calibration | None
) -> dict[str, Any] | None:
    """That of calibrated coordinates, which have the record's scale and rotation in them."""
    if record is None or known is None:
        return None if record is None else dict(record)
    if not known.on_map:
        return None
    crs = georeferenced_frame(record, np.array(offset)).crs
    if "ECEF" in record["crs"] and isinstance(crs, LocalProjection):
        return {"crs": LOCAL, "latitude": crs.latitude, "longitude": crs.longitude}
    unturned = {"scale": 1.0, "rotation": np.eye(3).tolist()} if "rotation" in record else {}
    return {**record, **unturned}


def page_map(record: Georeference | None, offset: Vector) -> dict[str, Any] | None:
    """A geo-reference as viewer/src/app/survey/frame.js takes it.

    `start` leads from the capture's coordinates to east, north and up, and a calibration takes its
    place. With `origin` added, those are on the map. `metres` is the length of the map's unit.
    """
    if not record:
        return None
    frame = georeferenced_frame(record, np.array(offset))
    rotation = tuple(matrix_to_quaternion(torch.from_numpy(frame.axes)).tolist())
    shift, origin = frame.shift.tolist(), [0.0, 0.0, 0.0]
    if "ECEF" not in record["crs"]:
        shift, origin = origin, shift
    return {
        "start": asdict(Similarity(frame.scale, rotation, tuple(shift))),
        "metres": _metres_in_unit(frame.crs),
        "place": {"crs": frame.crs_name or str(record["crs"]), "origin": origin},
    }


def shared_map(
    model: Gaussians | None, scene: Scene | None, source: Path | None, with_place: bool
) -> dict[str, Any] | None:
    """The `page_map` of a page that may be handed on. Without its place, it still tells the scale
    and the level. A model that is in map coordinates has no place to hide."""
    record, offset = place_of(model, scene, source)
    reference = page_map(record, offset)
    if reference and not (
        with_place or (model and model.crs) or map_position([offset]) is not None
    ):
        del reference["place"]
    return reference


def _metres_in_unit(crs: int | LocalProjection | None) -> float | None:
    if not isinstance(crs, int):
        return None if crs is None else 1.0
    import pyproj

    try:
        system = pyproj.CRS.from_epsg(crs)
    except pyproj.exceptions.CRSError:
        return None
    return system.axis_info[0].unit_conversion_factor if system.is_projected else None
