"""COLMAP models, as COLMAP, hloc, RealityCapture and Metashape export and arrange them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.scenes.capture import Capture, Frame, pose_matrix
from splatkit.scenes.finder import Finder, files_in, subfolders, view_name
from splatkit.scenes.georeference import checked_georeference
from splatkit.scenes.layouts import colmap_files
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import (
    chosen_folder,
    count_unposed,
    holds_only_images,
    locate_photos,
    photo_folders,
)
from splatkit.scenes.text import EXPORT_AGAIN, read_json, reading

FILE_STEMS = ("cameras", "images", "points3d")
_ON_THE_WAY = re.compile(
    r"\d+|(sparse|colmap|dense|models?|sfm|hloc|outputs?|(un)?distorted).*", re.IGNORECASE
)
_DEEPEST = 5
GEOREFERENCE_FILE = "georeference.json"
_SIGHTINGS = 32


@dataclass(frozen=True)
class Model:
    folder: Path
    cameras_file: Path
    images_file: Path
    points_file: Path | None

    @cached_property
    def cameras(self) -> dict[int, Intrinsics | InputError]:
        return colmap_files.read_cameras(self.cameras_file)

    @cached_property
    def images(self) -> list[colmap_files.ImageRecord]:
        return colmap_files.read_images(self.images_file)

    @property
    def is_pinhole(self) -> bool:
        lenses = (lens for lens in self.cameras.values() if isinstance(lens, Intrinsics))
        return all(lens.is_pinhole for lens in lenses)


def model_in(folder: Path) -> Model | None:
    """The model whose files lie directly in `folder`. Binary files come before text ones."""
    files = files_in(folder)
    cameras, images, points = (
        files.get(f"{stem}.bin") or files.get(f"{stem}.txt") for stem in FILE_STEMS
    )
    return Model(folder, cameras, images, points) if cameras and images else None


def find_models(folder: Path, depth: int = _DEEPEST) -> list[Model]:
    """Models in and below `folder`. The search does not enter what looks like another scene."""
    found = [model] if (model := model_in(folder)) else []
    for child in subfolders(folder) if depth else []:
        if _ON_THE_WAY.fullmatch(child.name):
            found += find_models(child, depth - 1)
        elif not holds_only_images(child.name) and not photo_folders(child):
            found += find_models(child, depth - 1 if _ON_THE_WAY.fullmatch(folder.name) else 0)
    return found


def lone_file(folder: Path) -> Path | None:
    """A model's file whose companions are missing, in one of the usual places."""
    for place in (folder / "sparse" / "0", folder / "sparse", folder):
        for name, path in files_in(place).items():
            suffixes = (".bin",) if place == folder else (".bin", ".txt")
            if name[:-4] in FILE_STEMS and name.endswith(suffixes):
                return path
    return None


def choose(models: list[Model], root: Path, warnings: list[str]) -> tuple[Model, list[Model]]:
    """The model to train from, and all the readable ones.

    Most photos wins. Among equals an undistorted model does, then one with more points.
    """
    readable, errors = [], []
    for model in models:
        try:
            if model.cameras and model.images:
                readable.append(model)
        except InputError as error:
            errors.append(error)
    if not readable:
        if errors:
            raise errors[0]
        return models[0], []
    warnings += [f"A COLMAP model was passed over. {error}" for error in errors]

    def rank(model: Model) -> tuple[bool, int, bool, int]:
        points = model.points_file
        point_bytes = points.stat().st_size if points and points.exists() else 0
        has_photos = photo_folder(model, readable, root) is not None
        return has_photos, len(model.images), model.is_pinhole, point_bytes

    return (max(readable, key=rank) if readable[1:] else readable[0]), readable


def photo_folder(model: Model, models: list[Model], root: Path) -> Path | None:
    """The nearest folder with the model's photos: undistorted with undistorted, raw with raw."""
    finder = Finder()
    rivals = [other for other in models if other.is_pinhole != model.is_pinhole]
    for parent in _places(model, root):
        folders = [*photo_folders(parent), parent]
        if any(_steps(other, parent) < _steps(model, parent) for other in rivals):
            # These photos are the nearer model's, except the raw ones that 3DGS keeps in input/.
            folders = [f for f in folders if f.name == "input" and not model.is_pinhole]
        elif not model.is_pinhole:
            folders.sort(key=lambda folder: folder.name != "input")
        elif rivals:
            folders = [folder for folder in folders if folder.name != "input"]
        for folder in folders:
            if any(finder.photo(folder / view_name(image.name)) for image in model.images):
                return folder
    return None


def _places(model: Model, root: Path) -> list[Path]:
    """From the model's folder up to `root`, and on to the scene if `root` is the model's own."""
    places = [model.folder]
    while root in places[-1].parents or _ON_THE_WAY.fullmatch(places[-1].name):
        places.append(places[-1].parent)
    return places if root in places else [*places, root]


def _steps(model: Model, parent: Path) -> float:
    folder = model.folder
    return len(folder.relative_to(parent).parts) if folder.is_relative_to(parent) else float("inf")


def matches(path: Path) -> bool:
    if path.is_dir():
        return bool(find_models(path) or lone_file(path))
    return path.stem.lower() in FILE_STEMS and path.suffix in (".bin", ".txt")


def read(path: Path, options: SceneOptions) -> Capture:
    root = path if path.is_dir() else path.parent
    models = find_models(root)
    if not models and not options.sparse_model:
        cause = "is part of a COLMAP model whose cameras or images file is missing"
        raise InputError(lone_file(root) or path, cause, EXPORT_AGAIN)
    warnings: list[str] = []
    if options.sparse_model:
        folder = chosen_folder(root, options.sparse_model, "sparse-model")
        if not (named := find_models(folder)):
            raise InputError(folder, "holds no COLMAP model", "Correct --capture.sparse-model")
        model, _ = choose(named[:1] if named[0].folder == folder else named, root, [])
        _, readable = choose([model, *models], root, [])
    else:
        model, readable = choose(models, root, warnings)
    photos = photo_folder(model, readable, root)
    capture = read_model(model, photos or model.folder / "images", root)
    has_rival = any(other.is_pinhole != model.is_pinhole for other in readable)
    if not photos and not has_rival:
        for frame in capture.frames:
            frame.photo = root / "images" / frame.name
    locate_photos(capture.frames, root, options, [] if has_rival else [*photo_folders(root), root])
    capture.unposed = count_unposed(capture.frames)
    capture.warnings += warnings
    if readable[1:] and not options.sparse_model:
        names = {
            m: f"{m.folder.relative_to(root).as_posix()} ({len(m.images)} photos)" for m in readable
        }
        used = names.pop(model)
        capture.notes.append(
            f"Using the COLMAP model {used}, not {', '.join(names.values())}. "
            "--capture.sparse-model picks another."
        )
    return capture


def read_model(model: Model, photos: Path, root: Path) -> Capture:
    """The model's frames, with their photos expected in the folder `photos`."""
    capture = Capture("colmap", model.images_file, root, [], cloud_folder=model.folder)
    if (record := model.folder / GEOREFERENCE_FILE).is_file():
        with reading(record):
            capture.georeference = checked_georeference(read_json(record))
    point_ids = np.zeros(0)
    if model.points_file:
        point_ids, capture.points, colors = colmap_files.read_points(model.points_file)
        capture.colors = np.nan_to_num(colors).clip(0, 255).astype(np.float32) / 255
    by_id = np.argsort(point_ids, kind="stable")
    sorted_ids = point_ids[by_id].astype(np.float64)

    quaternions = np.array([image.pose[:4] for image in model.images]).reshape(-1, 4)
    with np.errstate(all="ignore"):
        rotations = quaternion_to_matrix(quaternions)
        lengths = np.linalg.norm(quaternions, axis=1)
    rotations[~((lengths > 1e-6) & (lengths < 1e6))] = np.nan
    for image, rotation in zip(model.images, rotations, strict=True):
        name = view_name(image.name)
        lens = image.error or model.cameras.get(image.camera)
        if not isinstance(lens, Intrinsics):
            cause = f"has no camera {image.camera}, which {name} needs"
            capture.left_out[name] = lens or InputError(model.cameras_file, cause, EXPORT_AGAIN)
            continue
        frame = Frame(name, photos / name, pose_matrix(rotation, image.pose[4:]), lens)
        if len(sorted_ids):
            rows = np.searchsorted(sorted_ids, image.keypoints[:, 2]).clip(max=len(by_id) - 1)
            known = np.flatnonzero(sorted_ids[rows] == image.keypoints[:, 2])[:_SIGHTINGS]
            points = capture.points[by_id[rows[known]]]
            frame.sightings = np.hstack([points, image.keypoints[known, :2]])
        capture.frames.append(frame)
    return capture
