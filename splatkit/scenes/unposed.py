"""Photos or a video without cameras: solving them, or only looking them over."""

from __future__ import annotations

import importlib.util
import os
import shutil
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.scenes import images
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.finder import files_in, is_photo
from splatkit.scenes.layouts import colmap
from splatkit.scenes.layouts.unread import EXPORT_AS_COLMAP, unread_poses, why_unread
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_checks import find_masks
from splatkit.scenes.photo_folders import chosen_folder
from splatkit.scenes.scene import View
from splatkit.scenes.seeds import Seeds
from splatkit.scenes.source import PhotoSource
from splatkit.scenes.times import not_a_clip

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".xz")
_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".gpr", ".hdr")
_SPHERICAL = (".insv", ".insp", ".360", ".osv")
_FEWEST_SEEDS = 100
_STITCH = "Export it with the camera's program as a 360° (equirectangular) photo or video"


def solve(path: Path, options: SceneOptions, kept: Path | None = None) -> Capture:
    place, photos, videos = _pictures(path, options)
    if photos and options.frames:
        raise not_a_clip(path)
    as_still = partial(_solve, path, place, photos, options, kept)
    if photos or not options.clip:
        return as_still()
    if videos[1:]:
        cause = f"holds {len(videos)} videos, and nothing says where their cameras stood"
        raise InputError(path, cause, "For a clip, pass one video, or add a poses_bounds.npy")
    from splatkit.scenes.video_clip import read_clip

    return read_clip(videos[0], options, as_still, is_solved=kept is not None)


def _solve(
    path: Path, place: Path, photos: list[Path], options: SceneOptions, kept: Path | None
) -> Capture:
    from splatkit.scenes import sfm

    for warning in unread_poses(path, options):
        log.warning("%s", warning)
    masks = {} if kept else _masks(path, photos, options)
    solved = sfm.solve_capture(place, options, masks, kept=kept)
    model = colmap.model_in(solved.model_folder)
    if model is None:
        raise InputError(solved.model_folder, "has lost its model", "Delete it and try again")
    capture = colmap.read_model(model, solved.image_folder, path if path.is_dir() else path.parent)
    capture.layout, capture.georeference = "photos" if photos else "video", solved.georeference
    capture.up, capture.solve = (0.0, 0.0, 1.0), solved.model_folder.parent
    capture.unposed = max(len(photos) - len(capture.frames), 0)
    capture.passed_over = [photo.relative_to(solved.image_folder).as_posix() for photo in photos]
    return capture


def seeds_of(capture: Capture, views: list[View]) -> Seeds | None:
    """The points of splatkit's own solve as these views give them, if they give enough."""
    if capture.layout == "video" and not capture.solve:  # A backdrop, from training frames.
        return Seeds(capture.points, capture.colors, "the frames")
    if not capture.solve or any(view.source.depth for view in views):
        return None
    from splatkit.scenes.sfm.triangulation import retriangulate

    try:
        points, colors = retriangulate(capture.solve / "sparse", views)
    except InputError:
        return None  # Without pycolmap, other seeds are made.
    return Seeds(points, colors, "triangulated") if len(points) >= _FEWEST_SEEDS else None


def holds_video(path: Path) -> bool:
    from splatkit.scenes.sfm import VIDEO_SUFFIXES

    return any(file.suffix.lower() in VIDEO_SUFFIXES for file in (path, *files_in(path).values()))


def cached_solve(path: Path, options: SceneOptions) -> Path | None:
    from splatkit.scenes import sfm

    place, photos, _ = _pictures(path, options)
    with suppress(InputError):  # `describe` says more.
        return sfm.cached_solve(place, options, _masks(path, photos, options))
    return None


def _masks(root: Path, photos: list[Path], options: SceneOptions) -> dict[Path, PhotoSource]:
    """Those that training will find. The cameras are stand-ins, since there are none yet."""
    if not (photos and options.mask_solve):
        return {}
    folder = Path(os.path.commonpath(photos))
    frames = [
        Frame(photo.relative_to(folder).as_posix(), photo, np.eye(4), Intrinsics.equirectangular)
        for photo in photos
    ]
    return find_masks(Capture("photos", root, root, frames), options)


def describe(path: Path, options: SceneOptions) -> dict[str, Any]:
    """`images` counts every frame of a video, of which a solve keeps some."""
    from splatkit.scenes.sfm.video import frame_sizes

    place, photos, videos = _pictures(path, options)
    sizes: Counter[str] = Counter()
    capture = Capture("photos" if photos else "video", place, path, [])
    with warnings.catch_warnings(action="ignore"):
        for photo in photos:
            with capture.leaving_out(photo.relative_to(place).as_posix()):
                sizes["{}x{}".format(*images.read_header(photo).size)] += 1
    for video in videos:
        sizes.update(frame_sizes(video))
    if capture.left_out and sizes.total() < min(3, len(photos)):
        raise next(iter(capture.left_out.values()))
    capture.warnings += [f"Left out: {error}" for error in capture.left_out.values()]
    capture.warnings += unread_poses(path, options)
    if not (importlib.util.find_spec("pycolmap") or shutil.which("colmap")):
        capture.warnings.append("Solving the cameras needs pycolmap, or a `colmap` program.")
    return {
        "path": str(path),
        "layout": capture.layout,
        "images": sizes.total(),
        "sizes": dict(sizes.most_common()),
        "points": 0,
        "left_out": {name: str(error) for name, error in capture.left_out.items()},
        "notes": ["There are no cameras yet. Training solves them first, and keeps the result."],
        "warnings": capture.warnings,
    }


def _pictures(path: Path, options: SceneOptions) -> tuple[Path, list[Path], list[Path]]:
    """What to solve, and either the photos or the videos there. Anything else is refused."""
    from splatkit.scenes.sfm import VIDEO_SUFFIXES
    from splatkit.scenes.sfm.photos import MIN_PHOTOS, find_photos

    if options.images:
        path = chosen_folder(path, options.images, "images")
    photos = find_photos(path) if path.is_dir() else []
    if len(photos) >= MIN_PHOTOS:
        return path, photos, []
    files = files_in(path).values() if path.is_dir() else [path]
    if videos := [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]:
        return path, [], videos
    for file in files:
        if file.suffix.lower() in _RAW:
            raise InputError(file, "is a raw photo", "Develop the photos to JPEG, PNG or TIFF")
        if file.suffix.lower() in _SPHERICAL:
            raise InputError(file, "is unstitched 360° footage", _STITCH)
    if path.suffix.lower() in _ARCHIVES:
        raise InputError(path, "is an archive", "Unpack it and pass the folder")
    if path.is_file() and (cause := why_unread(path)):
        raise InputError(path, cause, EXPORT_AS_COLMAP)
    if photos or is_photo(path.name):
        cause = f"has too few photos ({max(len(photos), 1)}) and no cameras"
        raise InputError(path, cause, f"Pass a folder with at least {MIN_PHOTOS} photos")
    remedy = "Pass a folder of photos, a video, or a layout of docs/reference/captures.md"
    raise InputError(path, "holds no photos, video or cameras that splatkit knows", remedy)
