"""Mill-19 (Rubble, Building): Mega-NeRF's own files, or the COLMAP models added to them."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.capture import Capture, Frame, Split, from_camera_to_world
from splatkit.scenes.finder import Finder, entries, photos_in, subfolders, view_name
from splatkit.scenes.images import load_tensors
from splatkit.scenes.layouts import colmap
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import locate_photos
from splatkit.scenes.text import number, numbers, read_text, reading, whole

# Mega-NeRF's world is down, right, back. This returns it to the solve's; it is its own inverse.
_TO_SOLVED_WORLD = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
_PARTS: dict[str, Split] = {"train": "train", "val": "test"}


def matches(path: Path) -> bool:
    return bool(_split_models(path)) or _has_metadata(path)


def read(path: Path, options: SceneOptions) -> Capture:
    """COLMAP models come first, since they have points. Nothing is taken from two sources."""
    if options.sparse_model or (colmap.matches(path) and not _split_models(path)):
        capture = colmap.read(path, options)
        held_out = {photo.stem for photo in photos_in(path / "val" / "rgbs")}
        for frame in capture.frames:
            frame.split = "test" if frame.photo.stem in held_out else "train"
    elif folders := _split_models(path):
        capture = _read_split_models(path, folders, options)
    else:
        return _read_metadata(path, options)
    capture.layout = "mill19-colmap"
    return capture


def _has_metadata(path: Path) -> bool:
    return any(entry.name.endswith(".pt") for entry in entries(path / "train" / "metadata"))


def _split_models(path: Path) -> dict[Path, Split]:
    """CityGaussian's form: a model for training and one, in the same world, for testing."""
    train, val, test = (
        next(filter(colmap.matches, [path / part, *subfolders(path / part)[:1]]), None)
        for part in ("train", "val", "test")
    )
    if not train or not (val or test or _has_metadata(path)):
        return {}
    return {train: "train", held_out: "test"} if (held_out := val or test) else {train: "train"}


def _read_split_models(path: Path, folders: dict[Path, Split], options: SceneOptions) -> Capture:
    parts = [colmap.read(folder, options) for folder in folders]
    for part, (folder, split) in zip(parts, folders.items(), strict=True):
        prefix = folder.relative_to(path).parts[0]
        for frame in part.frames:
            frame.name, frame.split = f"{prefix}/{frame.name}", split
    capture, *others = parts
    capture.root = path
    for part in others:
        capture.frames += part.frames
        capture.left_out |= part.left_out
        capture.warnings += part.warnings
    return capture


def _read_metadata(path: Path, options: SceneOptions) -> Capture:
    source = path / "coordinates.pt"
    capture = Capture("mill19", path / "train" / "metadata", path, [])
    origin, scale = np.zeros(3), 1.0
    if source.exists():
        with reading(source):
            coordinates = load_tensors(source)
            origin = _array(coordinates["origin_drb"]).reshape(3)
            scale = number(coordinates["pose_scale_factor"])
            if not (np.isfinite(origin).all() and 0 < scale < np.inf):
                raise ValueError(f"its origin is {origin} and its scale {scale}")
    else:
        capture.warnings.append(f"{source} is missing, so positions stay normalised.")
    raw_photos = {} if (path / "train" / "rgbs").exists() else _raw_photos(path)
    finder = Finder()
    for part, split in _PARTS.items():
        for file in map(Path, entries(path / part / "metadata")):
            name = raw_photos.get(file.name, f"{part}/rgbs/{file.stem}")
            with capture.leaving_out(name), reading(file):
                if file.suffix == ".pt":
                    pose, lens = _camera(file, origin, scale, is_raw=file.name in raw_photos)
                    mask = finder.find(path / "masks" / file.name)
                    capture.frames.append(Frame(name, path / name, pose, lens, split, mask))
    locate_photos(capture.frames, path, options)
    return capture


def _raw_photos(path: Path) -> dict[str, str]:
    """Downloads of poses alone list the photo, still distorted, that each metadata file is for."""
    if not (path / "mappings.txt").is_file():
        cause = "is missing, and so is mappings.txt"
        raise InputError(path / "train" / "rgbs", cause, "Unpack the whole download")
    pairs = (line.rpartition(",") for line in read_text(path / "mappings.txt").split("\n"))
    return {metadata.strip(): view_name(photo.strip()) for photo, _, metadata in pairs if photo}


def _camera(
    file: Path, origin: np.ndarray, scale: float, *, is_raw: bool
) -> tuple[np.ndarray, Intrinsics]:
    metadata = load_tensors(file)
    matrix = _array(metadata["c2w"])[:3]
    matrix[:, 3] = matrix[:, 3] * scale + origin
    fx, fy, cx, cy = _array(metadata["intrinsics"]).reshape(4).tolist()
    # The photos in rgbs/ are undistorted already, whatever the coefficients say.
    distortion = _array(metadata.get("distortion", [])).tolist() if is_raw else []
    terms = dict(zip(("k1", "k2", "p1", "p2", "k3"), distortion, strict=False))
    lens = Intrinsics.brown((whole(metadata["W"]), whole(metadata["H"])), (fx, fy), (cx, cy), terms)
    return from_camera_to_world(_TO_SOLVED_WORLD @ matrix, opengl=True), lens


def _array(value: object) -> np.ndarray:
    return numbers(value.tolist() if hasattr(value, "tolist") else value)
