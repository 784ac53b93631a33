"""LLFF and Neural 3D Video: poses_bounds.npy, with a row for each photo or video, sorted."""

from __future__ import annotations

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.scenes.capture import Capture, Frame, from_camera_to_world
from splatkit.scenes.finder import entries, files_in
from splatkit.scenes.images import load_array
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import chosen_folder, photo_folders, photos_below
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
        photos, is_clip = videos_in(source.parent), True
        if options.images or len(photos) < min(2, len(table)):
            raise
        check_count(source, len(table), photos)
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
        add_frames(capture)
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


def videos_in(folder: Path) -> list[Path]:
    """Numbers sort by value, so cam2 comes before cam10."""
    from splatkit.scenes.sfm.video import VIDEO_SUFFIXES

    def key(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name.lower())

    found = (Path(entry) for entry in entries(folder))
    return sorted((path for path in found if path.suffix.lower() in VIDEO_SUFFIXES), key=key)


def check_count(source: Path, rows: int, videos: list[Path]) -> None:
    if rows == len(videos):
        return
    cause = f"has {rows} poses, but there are {len(videos)} videos beside it"
    remedy = "Poses pair with videos by order: "
    if rows < len(videos):
        raise InputError(source, cause, remedy + "remove the extra videos, or add their rows")
    # The data set itself has gaps in its numbers, so a gap is only a hint.
    numbers = [int(match[1]) for v in videos if (match := re.search(r"(\d{1,4})\D*$", v.stem))]
    if gaps := sorted(set(range(max(numbers, default=0))) - set(numbers))[:8]:
        cause += f" (none has the number {' or '.join(map(str, gaps))})"
    raise InputError(source, cause, remedy + "restore the missing camera, or delete its row")


def add_frames(capture: Capture) -> None:
    """Replace each frame, whose photo is a video, by all of that video's. The first is held out.

    Frames are decoded once, into the cache, since a video cannot be read quickly out of order.
    """
    from splatkit.scenes.sfm.store import cached

    cameras, capture.frames, capture.cloud_folder = capture.frames, [], capture.root
    folders = [
        cached("clips", [camera.photo], partial(_unpack, camera.photo)) for camera in cameras
    ]
    records = [json.loads((folder / "clip.json").read_bytes()) for folder in folders]
    count = Counter(record["frames"] for record in records).most_common(1)[0][0]
    for camera, record in zip(cameras, records, strict=True):
        if record["frames"] != count:
            cause = f"has {record['frames']} frames, where the other videos have {count}"
            raise InputError(camera.photo, cause, "Cut all videos to the same synchronised frames")
    if count < 2:
        raise InputError(cameras[0].photo, "has under two frames", "Pass longer videos, or photos")
    capture.layout, capture.seconds = "videos", records[0]["seconds"]
    for number, (camera, folder) in enumerate(zip(cameras, folders, strict=True)):
        is_spared = number == 0 and len(cameras) > 1
        capture.frames += [
            Frame(
                f"{camera.photo.stem}/{index:06}.jpg",
                folder / f"{index:06}.jpg",
                camera.world_to_camera,
                camera.intrinsics,
                "test" if is_spared else "train",
                time=index / (count - 1),
                depth_range=camera.depth_range,
            )
            for index in range(count)
        ]


def _unpack(video: Path, folder: Path, _: Path) -> None:
    from splatkit.scenes.sfm.video import extract_all_frames

    log.info("Unpacking %s into the cache", video.name)
    frames, seconds = extract_all_frames(video, folder)
    (folder / "clip.json").write_text(json.dumps({"frames": frames, "seconds": seconds}))
