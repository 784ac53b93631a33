"""transforms.json in the dialects of Blender, nerfstudio, instant-ngp and MatrixCity."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from splatkit.core.errors import InputError
from splatkit.scenes.capture import Z_UP, Capture, Frame, Split, from_camera_to_world
from splatkit.scenes.finder import files_in, posix_name, view_name
from splatkit.scenes.lens import BROWN_TERMS, Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import locate_photos
from splatkit.scenes.text import number, numbers, read_json, reading, starts_with, whole

_SPLITS: tuple[Split, ...] = ("train", "test", "val")
_POLYNOMIAL = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE")
_FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "FISHEYE")
_PANORAMAS = ("EQUIRECTANGULAR", "LATLONG", "SPHERICAL")
_OTHER_LENS_KEYS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_LISTED_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2")  # The order in `distortion_params`.


def matches(path: Path) -> bool:
    return bool(find_files(path))


def read(path: Path, options: SceneOptions) -> Capture:
    root = path if path.is_dir() else path.parent
    capture = read_files(find_files(path), root)
    locate_photos(capture.frames, root, options)
    return capture


def find_files(path: Path) -> dict[Path, Split]:
    """The files of frames that `path` is or holds, each with the split that its frames are in."""
    if not path.is_dir():
        is_named = path.name.lower().startswith("transforms") and path.suffix.lower() == ".json"
        return {path: ""} if is_named or _holds_frames(path) else {}
    files = files_in(path)
    if "transforms_train.json" in files:
        return {files[n]: split for split in _SPLITS if (n := f"transforms_{split}.json") in files}
    if "transforms.json" in files:
        return {files["transforms.json"]: ""}
    others = [file for file in files.values() if _holds_frames(file)]
    return {max(others, key=lambda file: file.stat().st_size): ""} if others else {}


def _holds_frames(path: Path) -> bool:
    return path.suffix.lower() == ".json" and starts_with(path, '"frames"', '"transform_matrix"')


def read_files(files: Mapping[Path, Split], root: Path, needs_photos: bool = True) -> Capture:
    """Unless it `needs_photos`, a frame that names none is called by its number."""
    source = next(iter(files))
    capture = Capture("transforms", source, root, [], cloud_folder=source.parent)
    for path, split in files.items():
        document = read_json(path)
        if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
            raise InputError(path, "has no list of `frames`", "Pass a NeRF-style transforms file")
        for index, entry in enumerate(() if needs_photos else document["frames"]):
            if isinstance(entry, dict) and "file_name" not in entry:
                entry.setdefault("file_path", f"{split or '.'}/{index:05}")
        with reading(path):
            _read_document(capture, path, document, split)
        # Blender's files give only a field of view, and come as one for each split.
        is_blender = split and "camera_angle_x" in document and "fl_x" not in document
        capture.up = Z_UP if is_blender or capture.layout == "matrixcity" else None
    return capture


def _read_document(capture: Capture, path: Path, document: dict[str, Any], split: Split) -> None:
    listed = {
        view_name(name): part
        for part in reversed(_SPLITS)
        for name in document.get(f"{part}_filenames") or ()
    }
    if document.get("ply_file_path") and not capture.cloud:
        capture.cloud = path.parent / posix_name(document["ply_file_path"])
    for key in ("integer_depth_scale", "depth_unit_scale_factor"):
        capture.depth_scale = number(document.get(key) or capture.depth_scale)
    for index, entry in _without_ocean(capture, path, document["frames"]):
        named = entry.get("file_path") if isinstance(entry, dict) else None
        name = view_name(named) if isinstance(named, str) else f"{path.name} frame {index}"
        with capture.leaving_out(name), reading(path, f"frame {index}"):
            frame = _read_frame(capture, path, document, entry, split)
            frame.split = (
                listed.get(frame.name, "val")
                if "train" in listed.values()
                else (listed.get(frame.name, split))
            )
            capture.frames.append(frame)


def _without_ocean(capture: Capture, path: Path, frames: list[Any]) -> list[tuple[int, Any]]:
    """MatrixCity's companion file flags, in the same order, the frames that show only water."""
    companion = path.with_name(f"{path.stem}_ocean_info.json")
    if not companion.is_file():
        return list(enumerate(frames))
    with reading(companion):
        is_ocean = [bool(entry["is_ocean"]) for entry in read_json(companion)["frames"]]
        if len(is_ocean) != len(frames):
            raise ValueError(f"it has {len(is_ocean)} frames and {path.name} has {len(frames)}")
    capture.notes.append(f"Skipping {sum(is_ocean)} frames that {companion.name} marks as ocean.")
    return [(index, frame) for index, frame in enumerate(frames) if not is_ocean[index]]


def _read_frame(
    capture: Capture, path: Path, document: dict[str, Any], entry: dict[str, Any], split: Split
) -> Frame:
    folder, pose_key = path.parent, "transform_matrix"
    if "rot_mat" in entry:  # MatrixCity as rendered: metres, with depth in centimetres.
        capture.layout, capture.depth_scale, pose_key = "matrixcity", 0.01, "rot_mat"
        photo = folder / f"{whole(entry['frame_index']):04}.png"
        name = photo.relative_to(capture.root).as_posix()
    else:
        if folder.parent.name == "pose":  # MatrixCity in units of 100 m.
            capture.layout, capture.depth_scale = "matrixcity", 0.0001
        if "file_name" in entry and "file_path" not in entry:
            part = split or ("test" if "test" in path.stem else "train")
            name = f"../../{part}/{posix_name(entry['file_name'])}"
        else:
            name = posix_name(entry["file_path"])
        photo = folder / name
    pose = from_camera_to_world(numbers(entry[pose_key]), opengl=True)
    frame = Frame(view_name(name), photo, pose, _intrinsics(entry, document))
    if entry.get("mask_path"):
        frame.mask = folder / posix_name(entry["mask_path"])
    if depth := entry.get("depth_file_path") or entry.get("depth_path"):
        frame.depth = folder / posix_name(depth)
    if entry.get("time") is not None:
        frame.time = number(entry["time"])
    return frame


def _intrinsics(
    entry: dict[str, Any], document: dict[str, Any]
) -> Intrinsics | Callable[[int, int], Intrinsics]:
    values = ChainMap(*({k: v for k, v in s.items() if v is not None} for s in (entry, document)))
    width, height = values.get("w", values.get("width")), values.get("h", values.get("height"))
    if width is None or height is None:
        return partial(_lens_of_photo, values)
    return _lens(values, whole(width), whole(height))


def _lens_of_photo(values: ChainMap[str, Any], width: int, height: int) -> Intrinsics:
    lens = _lens(values, width, height)
    if not (0 <= lens.cx <= width and 0 <= lens.cy <= height):
        raise ValueError("`w` and `h` are missing, and the intrinsics are for larger photos")
    return lens


def _lens(values: ChainMap[str, Any], width: int, height: int) -> Intrinsics:
    model = str(values.get("camera_model", "")).strip().upper() or "OPENCV"
    model = next((key.upper() for key in _OTHER_LENS_KEYS if values.get(key)), model)
    if model in _PANORAMAS:
        return Intrinsics.equirectangular(width, height)
    if model not in (*_POLYNOMIAL, *_FISHEYE, "FULL_OPENCV"):
        return Intrinsics.unusable(model, width, height)
    fx, fy = _focal(values, "x", width), _focal(values, "y", height)
    fx, fy = fy if fx is None else fx, fx if fy is None else fy
    if fx is None or fy is None:
        raise ValueError("the focal length (`fl_x` or `camera_angle_x`) is missing")
    centre = number(values.get("cx", width / 2)), number(values.get("cy", height / 2))
    terms = dict(zip(_LISTED_TERMS, map(number, values.get("distortion_params", ())), strict=False))
    terms |= {term: number(values[term]) for term in BROWN_TERMS[:8] if term in values}
    is_fisheye = model in _FISHEYE or bool(values.get("is_fisheye"))
    if model == "FULL_OPENCV" or (not is_fisheye and (terms.get("k5") or terms.get("k6"))):
        rational = [terms.get(k, 0.0) for k in ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")]
        return Intrinsics.from_colmap("FULL_OPENCV", width, height, [fx, fy, *centre, *rational])
    return Intrinsics.brown((width, height), (fx, fy), centre, terms, fisheye=is_fisheye)


def _focal(values: ChainMap[str, Any], axis: str, side: int) -> float | None:
    """A frame's own value, however it is expressed, overrides the file's."""
    for scope in values.maps:
        if f"fl_{axis}" in scope:
            return number(scope[f"fl_{axis}"])
        for key, to_radians in ((f"camera_angle_{axis}", 1.0), (f"{axis}_fov", math.pi / 180)):
            if key in scope:
                angle = number(scope[key]) * to_radians
                if not 0 < angle < math.pi:
                    raise ValueError(
                        f"`{key}` is {scope[key]}, not an angle below 180° (or π radians)"
                    )
                return side / (2 * math.tan(angle / 2))
    return None
