"""Neural 3D Video: poses_bounds.npy, with a row for each camera's video in sorted order."""

from __future__ import annotations

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

from splatkit.core.errors import InputError, log
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.finder import entries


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
