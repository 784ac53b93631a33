"""Poses that have no photos, for a model to be drawn from."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.scenes import camera_checks, measures, times
from splatkit.scenes.capture import Capture, Frame, is_rotation
from splatkit.scenes.finder import Finder, absolute
from splatkit.scenes.layouts import read_posed, transforms
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_checks import check_lens
from splatkit.scenes.scene import Scene, View
from splatkit.scenes.shots import float32
from splatkit.scenes.source import ImageFile, PhotoSource, Size
from splatkit.scenes.text import reading

_FEWEST_PHOTOS = 3
# The models whose coefficients are the first of OpenCV's.
_AS_OPENCV = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_AS_OPENCV_FISHEYE = (
    "SIMPLE_FISHEYE",
    "FISHEYE",
    "SIMPLE_RADIAL_FISHEYE",
    "RADIAL_FISHEYE",
    "OPENCV_FISHEYE",
)


@np.errstate(all="ignore")
def scene_of_poses(
    path: Path, options: SceneOptions, size: Size | None, *, alone: bool = False
) -> Scene | None:
    """The poses at `path` whose photos are missing, each with its own lens. None if there are none.

    Args:
        size: serves where the layout leaves that to the photos.
        alone: all poses, but only if too few have photos for the capture to be loaded.
    """
    capture = read_posed(absolute(path), options) if path.exists() else None
    if capture and capture.layout == "transforms" and capture.left_out:
        files = transforms.find_files(capture.root if path.is_dir() else capture.source)
        capture = transforms.read_files(files, capture.root, needs_photos=False)
    if alone and capture and capture.left_out and not capture.frames:
        raise next(iter(capture.left_out.values()))
    finder = Finder()
    frames = [f for f in capture.frames if not finder.photo(f.photo)] if capture else []
    if not (capture and frames) or (alone and len(capture.frames) - len(frames) >= _FEWEST_PHOTOS):
        return None
    frames = sorted(capture.frames if alone else frames, key=lambda frame: frame.name)
    instants = dict(zip(capture.frames, times.clip_times(capture, capture.frames), strict=True))
    for frame in frames:
        pose = frame.world_to_camera
        if not (np.abs(pose).max() < 1e15 and is_rotation(pose[:3, :3])):
            cause = f"the pose of {frame.name} is no rotation and translation"
            raise InputError(capture.source, cause, "Correct it")
    for error in capture.left_out.values() if alone else ():
        log.warning(f"Left out: {error}")
    centres = camera_checks.positions(frames)
    points = capture.points[np.abs(capture.points).max(1) < 1e15]
    extent = measures.extent_of(centres, points)
    near, views = measures.near_plane(centres, points, extent), []
    for frame in frames:
        lens = _lens_of(capture, frame, size)
        camera = _camera(capture, frame, lens).replace(near=near, time=instants[frame])
        views.append(View(frame.name, camera, PhotoSource(ImageFile(frame.photo), lens)))
    none = float32(np.zeros((0, 3)))
    return Scene(path, capture.layout, views, none, none, (0.0, 0.0, 0.0), extent, up=capture.up)


def with_poses(scene: Scene, poses: Scene) -> Scene:
    """With those of `poses` that it lacks, undistorted and downscaled as its own views are."""
    first = scene.views[0]
    poses = poses.downscaled(max(1, first.source.pinhole.width / first.camera.width))
    known = {view.photo_name for view in scene.views}
    added = [view for view in poses.views if view.name not in known]
    if added:
        log.info(f"The {len(added)} poses that have no photo are drawn too.")
    added = [
        replace(view, camera=view.camera.with_origin(scene.offset).replace(distortion=None))
        for view in added
    ]
    return replace(scene, views=sorted([*scene.views, *added], key=lambda view: view.name))


def _lens_of(capture: Capture, frame: Frame, size: Size | None) -> Intrinsics:
    lens = frame.intrinsics
    if not isinstance(lens, Intrinsics):
        if size is None:
            cause = f"gives no size for {frame.name}, whose photo is missing"
            raise InputError(capture.source, cause, "Pass --width and --height")
        with reading(capture.source, frame.name):
            lens = lens(*size)
    check_lens(capture.source, frame.name, lens)
    return lens


def _camera(capture: Capture, frame: Frame, lens: Intrinsics) -> Camera:
    given, terms = (frame.world_to_camera, lens.matrix, lens.width, lens.height), lens.coefficients
    if lens.is_panorama:
        return Camera(*given, lens="equirectangular")
    if not lens.skew:
        if lens.model in _AS_OPENCV:
            return Camera(*given, distortion=np.pad(terms, (0, 8 - len(terms))))
        if lens.model in _AS_OPENCV_FISHEYE or (
            lens.model == "BROWN_FISHEYE" and not any(terms[4:])
        ):
            return Camera(*given, lens="fisheye", distortion=(*terms, 0, 0, 0, 0)[:4])
        if lens.model == "BROWN":
            k1, k2, k3, k4, k5, k6, p1, p2, p3, p4, *prism = terms
            if not any((k4, k5, k6, p3, p4)):
                return Camera(*given, distortion=(k1, k2, p1, p2, k3, 0, 0, 0, *prism))
    cause = f"the {lens.model} lens of {frame.name} has terms that OpenCV's lenses lack"
    raise InputError(capture.source, cause, "Put its photo back, or give it an OPENCV lens")
