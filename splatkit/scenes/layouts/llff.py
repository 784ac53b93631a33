"""LLFF: poses_bounds.npy, with a row for each photo in sorted order, or for each video."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.capture import Capture, Frame, from_camera_to_world
from splatkit.scenes.finder import files_in
from splatkit.scenes.layouts import videos
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import chosen_folder, photo_folders, photos_below
from splatkit.scenes.planes import load_array
from splatkit.scenes.text import EXPORT_AGAIN, reading

_NAME = "poses_bounds.npy"


def matches(path: Path) -> bool:
    return _NAME in files_in(path) or (path.name.lower() == _NAME and path.is_file())


def read(path: Path, options: SceneOptions) -> Capture:
    source = files_in(path).get(_NAME, path)
    table = load_array(source)
    if table.ndim != 2 or table.shape[1] not in (15, 17):
        raise InputError(source, f"has shape {table.shape}, not [photos, 17]", EXPORT_AGAIN)
    capture = Capture("llff", source, source.parent, [])
    try:
        photos, is_clip = _photos(source, len(table), options), False
    except InputError:
        photos, is_clip = videos.videos_in(source.parent), True
        if options.images or len(photos) < min(2, len(table)):
            raise
        videos.check_count(source, len(table), photos)
    for photo, row in zip(photos, np.array(table, np.float64), strict=True):
        with capture.leaving_out(photo.name), reading(source, f"the row of {photo.name}"):
            down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
            pose = from_camera_to_world(np.stack([right, -down, back, position], 1), opengl=True)
            centred = [float(value) for value in (focal, width / 2, height / 2)]
            lens = Intrinsics.from_colmap("SIMPLE_PINHOLE", round(width), round(height), centred)
            frame = Frame(photo.name, photo, pose, lens)
            if len(row) == 17 and 0 < row[15] < row[16] < np.inf:
                frame.depth_range = float(row[15]), float(row[16])
            capture.frames.append(frame)
    if is_clip and capture.frames:
        videos.add_frames(capture)
    return capture


def _photos(source: Path, count: int, options: SceneOptions) -> list[Path]:
    folders = [*photo_folders(source.parent), source.parent]
    if options.images:
        folders = [chosen_folder(source.parent, options.images, "images")]
    listings = [list(photos_below(folder, 0)) for folder in folders]
    for photos in listings:
        if len(photos) == count:
            return photos
    cause = f"has {count} poses, but {folders[0]} has {len(listings[0])} photos"
    raise InputError(source, cause, "Poses pair with photos by order: restore the original set")
