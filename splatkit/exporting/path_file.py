"""Camera-path files: nerfstudio's, in which a frame may also have whole intrinsics."""

from __future__ import annotations

import json
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.camera import Camera, Lens
from splatkit.core.errors import InputError, log
from splatkit.core.limits import MAX_IMAGE_SIDE
from splatkit.exporting.paths import MOST_FRAMES, at_size, through_key_frames
from splatkit.scenes.capture import from_camera_to_world, is_rotation
from splatkit.scenes.text import number, numbers, read_json, reading, whole

_LENSES: dict[str, Lens] = {
    "perspective": "pinhole",
    "pinhole": "pinhole",
    "simple_pinhole": "pinhole",
    "opencv": "pinhole",
    "full_opencv": "pinhole",
    "fisheye": "fisheye",
    "opencv_fisheye": "fisheye",
    "equirectangular": "equirectangular",
    "orthographic": "orthographic",
}
# As a transforms.json spells them. A `camera_model` is pasted into files that have a `camera_type`,
# so of two names for one thing, the later here wins.
_ALIASES = {"fl_x": "fx", "fl_y": "fy", "camera_type": "lens", "camera_model": "lens"}
_TERMS = {
    "pinhole": ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4"),
    "fisheye": ("k1", "k2", "k3", "k4"),
}
_SECONDS_A_KEY_FRAME = 2.0


@dataclass(frozen=True, eq=False)
class PathFile:
    """Cameras in the model's coordinates, and the second at which each is reached.

    A closed path has one more time, at which it is back at its first camera.
    """

    path: Path
    keys: list[Camera]
    times: np.ndarray
    seconds: float
    fps: float
    has_every_frame: bool

    def cameras(self, frames: int) -> list[Camera]:
        if self.has_every_frame and frames == len(self.keys):
            return self.keys
        if len({key.lens for key in self.keys}) > 1:
            cause = "changes from one kind of lens to another, so no frames fit in between"
            raise InputError(self.path, cause, "List every frame, and leave out --frames and --fps")
        closed = len(self.times) > len(self.keys)
        return through_key_frames(self.keys, self.times.tolist(), frames, closed=closed)


def read_path_file(path: Path, near: float) -> PathFile:
    """The frames in `camera_path`, or else the `keyframes`."""
    record = read_json(path)
    if not isinstance(record, dict) or not (record.get("camera_path") or record.get("keyframes")):
        remedy = "Export one from nerfstudio or splatkit view; a capture goes in --scene"
        raise InputError(path, "is no camera path: it has no camera_path or keyframes", remedy)
    with reading(path):
        if record.get("crop"):
            log.warning(f"{path} has a crop box, which is ignored; splatkit export can crop.")
        width, height = _side(record, "w", 1920), _side(record, "h", 1080)
        size = _side(record, "render_width", width), _side(record, "render_height", height)
        has_every_frame = bool(record.get("camera_path"))
        section = "camera_path" if has_every_frame else "keyframes"
        keys = []
        for index, entry in enumerate(record[section]):
            with reading(path, f"{section}[{index}]"):
                pose_key = "camera_to_world" if has_every_frame else "matrix"
                keys.append(_camera(entry, record, pose_key, size, near))
        fps, seconds = _positive(record, "fps"), _positive(record, "seconds")
        if has_every_frame:
            fps = fps or (len(keys) / seconds if seconds else 30.0)
            return PathFile(path, keys, np.arange(len(keys)) / fps, len(keys) / fps, fps, True)
        times = _key_times(record)
        return PathFile(path, keys, times, seconds or float(times[-1]), fps or 30.0, False)


def _key_times(record: dict[str, Any]) -> np.ndarray:
    """A key frame's own transition time is that of the way to it."""
    usual = _positive(record, "default_transition_sec") or _SECONDS_A_KEY_FRAME
    gaps = [
        (key.get("override_transition_enabled") and _positive(key, "override_transition_sec"))
        or usual
        for key in record["keyframes"]
    ]
    return np.cumsum([0, *gaps[1:], *(gaps[:1] if record.get("is_cycle") else [])])


def _pose(values: Any) -> np.ndarray:
    is_text = isinstance(values, str)  # The first viewer kept key frames so, by columns.
    matrix = numbers(json.loads(values) if is_text else values)
    if matrix.size not in (12, 16):
        raise ValueError(f"the pose has {matrix.size} numbers, not 16")
    matrix = matrix.reshape(-1, 4)
    pose = from_camera_to_world(matrix.T if is_text else matrix, opengl=True)
    if not (np.abs(pose).max() < 1e15 and is_rotation(pose[:3, :3])):
        raise ValueError("the pose is no rotation and translation")
    return pose


def _camera(
    entry: dict[str, Any], record: dict[str, Any], pose_key: str, size: tuple[int, int], near: float
) -> Camera:
    """What a frame does not say of its camera, the file may say for all."""
    pose, end = _pose(entry[pose_key]), entry.get(f"{pose_key}_end")
    values = ChainMap(_spelled_out(entry), _spelled_out(record))
    # Intrinsics are in the pixels of the size that they were calibrated at, where that is given.
    own_size = _side(values, "w", size[0]), _side(values, "h", size[1])
    if (kind := str(values.get("lens", "pinhole")).strip().lower()) not in _LENSES:
        raise ValueError(f"the lens {kind:.40} is none of {', '.join(_LENSES)}")
    try:
        camera = Camera(
            pose,
            _intrinsics(values, _LENSES[kind], *own_size),
            *own_size,
            lens=_LENSES[kind],
            distortion=_distortion(values, _LENSES[kind]),
            end_pose=None if end is None else _pose(end),
            shutter=values.get("shutter", "top_to_bottom"),
            near=near,
        )
    except InputError as error:
        raise ValueError(f"{error.subject.removeprefix('Camera ')} {error.cause}") from error
    return camera if own_size == size else at_size(camera, *size)


def _spelled_out(scope: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in scope.items() if value not in (None, "")}
    return {name: given[alias] for alias, name in _ALIASES.items() if alias in given} | given


def _intrinsics(values: ChainMap[str, Any], lens: Lens, width: int, height: int) -> Any:
    """A field of view is vertical. nerfstudio takes a fisheye's focal length the same way."""
    if focal := next((scope for scope in values.maps if scope.keys() & {"K", "fx", "fy"}), None):
        if "K" in focal:
            return numbers(focal["K"]).reshape(3, 3)
        fx, fy = (number(focal.get(a, focal.get(b))) for a, b in (("fx", "fy"), ("fy", "fx")))
    elif lens == "equirectangular":
        return None
    elif lens == "orthographic":
        raise ValueError("an orthographic lens needs fx, in pixels per unit")
    else:
        degrees = number(
            values["default_fov" if "default_fov" in values and "fov" not in values else "fov"]
        )
        if not 0.01 <= degrees < 180:
            raise ValueError(f"fov is {degrees:g}, not between 0 and 180 degrees")
        fx = fy = height / 2 / math.tan(math.radians(degrees) / 2)
    cx, cy = number(values.get("cx", width / 2)), number(values.get("cy", height / 2))
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _distortion(values: ChainMap[str, Any], lens: Lens) -> Any:
    """A list in OpenCV's order, or terms by their names."""
    if "distortion" in values.maps[0] or (
        "distortion" in values and values.maps[0].keys().isdisjoint(_TERMS["pinhole"])
    ):
        return numbers(values["distortion"]) if values["distortion"] else None
    named = {term: number(values.get(term, 0)) for term in _TERMS["pinhole"]}
    if others := [term for term in named if named[term] and term not in _TERMS.get(lens, ())]:
        raise ValueError(f"{others[0]} is given, which the {lens} lens does not have")
    return [named[term] for term in _TERMS[lens]] if any(named.values()) else None


def _side(record: Mapping[str, Any], key: str, default: int) -> int:
    if (
        not 1
        <= (side := whole(default if record.get(key) is None else record[key]))
        <= MAX_IMAGE_SIDE
    ):
        raise ValueError(f"{key} is {side}, not from 1 to {MAX_IMAGE_SIDE}")
    return side


def _positive(record: dict[str, Any], key: str) -> float:
    """0 where the file does not say."""
    value = number(record.get(key) or 0)
    if value and not 1e-3 <= value <= MOST_FRAMES:
        raise ValueError(f"{key} is {value:g}")
    return value
