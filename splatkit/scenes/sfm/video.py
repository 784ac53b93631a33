"""Sharp, well-spaced frames from a video."""

from __future__ import annotations

from collections.abc import Collection, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from splatkit.core.errors import InputError, log
from splatkit.core.terminal import Progress
from splatkit.scenes.sfm.photos import MIN_PHOTOS
from splatkit.scenes.sfm.video_pictures import (
    as_shown,
    as_stored,
    check_colours,
    is_mirrored_or_ycgco,
    shown_size,
    small_grey,
)

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv"}
    | {".3gp", ".flv", ".mxf", ".ogv", ".ts"}
)
_FEWEST_FRAMES, _MOST_FRAMES = 60, 300
_MOST_CLIP_FRAMES, _USUAL_RATE = 600, 30
_SPACING = 0.04  # Between chosen frames the picture moves by this share of its width.
_THUMBNAIL = 48
_SHARPNESS_WIDTH = 640
_NO_FRAME = "holds no frame that can be decoded", "Export the video again"


def extract_frames(video: Path, folder: Path, first: int = 0, stop: int | None = None) -> None:
    """Save frames chosen from that range upright as JPEG files, named after their numbers."""
    chosen = {first + index for index in choose_frames(*_measure(video, first, stop))}
    folder.mkdir(parents=True)
    log.info("Keeping %d frames of %s", len(chosen), video.name)
    for index, (frame, stretch, _) in enumerate(_frames(video, "Saving frames")):
        if index in chosen:
            _save(as_shown(frame, stretch), folder, index)
        if index == max(chosen):
            break


def extract_clip(video: Path, folder: Path, wanted: slice) -> dict[str, float]:
    """Save those frames likewise, or of too many every Nth. Returns their seconds, by name."""
    seconds: dict[str, float] = {}
    step = wanted.step
    for index, (frame, stretch, count) in islice(
        enumerate(_frames(video, "Saving frames")), wanted.start, wanted.stop
    ):
        if not seconds:
            check_colours(video, frame)
            step = step or max(1, -(-len(range(count)[wanted]) // _MOST_CLIP_FRAMES))
        if (index - wanted.start) % step == 0:
            seconds[_save(as_shown(frame, stretch), folder, index)] = frame.time or 0.0
    if len(seconds) < MIN_PHOTOS:
        raise _too_few(video, len(seconds), wanted != slice(0, None))
    if (np.diff(list(seconds.values())) <= 0).any():  # A bare stream has no timestamps.
        return {name: place * step / _USUAL_RATE for place, name in enumerate(seconds)}
    return seconds


def _too_few(video: Path, count: int, is_cut: bool) -> InputError:
    if is_cut:
        cause = f"has {count} frames in the range of --capture.frames"
        return InputError(video, cause, "Choose a wider range; `splatkit info` counts the frames")
    if count:
        return InputError(video, f"has only {count} frames", "Pass a longer video")
    return InputError(video, *_NO_FRAME)


def release_misread(video: Path) -> bool:
    """Whether the frames that release 0.1 saved from it are wrong."""
    first = islice(_frames(video, "Reading a frame"), 1)
    return any(is_mirrored_or_ycgco(frame) for frame, *_ in first)


def extract_all_frames(video: Path, folder: Path) -> tuple[int, float]:
    """Save every frame likewise. Returns their count, and the seconds from first to last."""
    count, first, last = 0, 0.0, 0.0
    for frame, stretch, _ in _frames(video, "Saving frames"):
        last = frame.time or 0.0
        if not count:
            check_colours(video, frame)
            first = last
        _save(as_shown(frame, stretch), folder, count)
        count += 1
    return count, max(0.0, last - first)


def extract_stored_frames(video: Path, folder: Path, indices: Collection[int]) -> None:
    """Save these frames as they are stored, not upright, since recorded poses refer to that."""
    last = max(indices)
    # Stray Scanner's first frame lies before time zero, where players skip it. It has a pose too.
    for index, (frame, _, _) in enumerate(_frames(video, "Saving frames", ignore_editlist="1")):
        if not index:
            check_colours(video, frame)
        if index in indices:
            _save(as_stored(frame), folder, index)
        if index == last:
            break


def _save(picture: Image.Image, folder: Path, index: int) -> str:
    picture.save(folder / (name := f"{index:06}.jpg"), quality=97, subsampling=0)
    return name


def frame_sizes(video: Path) -> dict[str, int]:
    """About how many frames there are, by their upright size. Refuses what a solve would."""
    with closing(_frames(video, "Reading frames")) as frames:
        for frame, stretch, count in frames:
            check_colours(video, frame)
            return {"{}x{}".format(*shown_size(frame, stretch)): count}
    raise InputError(video, *_NO_FRAME)


def choose_frames(sharpness: np.ndarray, motion: np.ndarray) -> list[int]:
    """The sharpest frame from each stretch of equal motion, so that a pause yields just one.

    `motion` is how far the picture moved since the frame before, as a share of its width.
    """
    travelled = np.cumsum(motion)
    count = int(np.clip(travelled[-1] / _SPACING, _FEWEST_FRAMES, _MOST_FRAMES))
    place = travelled / max(travelled[-1], 1e-9) * (count - 1) + 0.5
    stretches = np.split(np.arange(len(place)), np.flatnonzero(np.diff(place.astype(int))) + 1)
    # Of equally sharp frames, the one in the middle of its stretch is the better spaced.
    merit = sharpness * (1 - 0.2 * np.abs(place % 1 - 0.5))
    best = np.array([stretch[merit[stretch].argmax()] for stretch in stretches])
    # SciPy 1.15.0's median_filter writes outside its memory.
    usual = np.median(sliding_window_view(np.pad(sharpness[best], 3, "reflect"), 7), axis=1)
    return [int(frame) for frame in best[sharpness[best] >= 0.3 * usual]]


def _measure(video: Path, first: int, stop: int | None) -> tuple[np.ndarray, np.ndarray]:
    sharpness, motion, previous = [], [], None
    for frame, *_ in islice(_frames(video, "Reading frames"), first, stop):
        if previous is None:
            check_colours(video, frame)
            width = min(frame.width, _SHARPNESS_WIDTH)
            height = max(round(width * frame.height / frame.width), 2)
        grey = small_grey(frame, width, height)
        sharpness.append(scipy.ndimage.laplace(grey.astype(np.float32)).var())
        small = np.array(Image.fromarray(grey).convert("F").resize((_THUMBNAIL, _THUMBNAIL)))
        small -= small.mean()
        # Change in time over change in space is speed. Half a grey level is only noise.
        change = 0 if previous is None else np.maximum(np.abs(small - previous) - 0.5, 0).mean()
        motion.append(change / (np.abs(np.gradient(small)).mean() + 0.5) / _THUMBNAIL)
        previous = small
    if previous is None:
        raise _too_few(video, 0, is_cut=first > 0)
    return np.array(sharpness), np.array(motion)


def _frames(
    video: Path, task: str, **options: str
) -> Generator[tuple[VideoFrame, float, int], None, None]:
    """Each frame, with the width of its pixels over their height, and about how many there are."""
    import av

    decoded = 0
    try:
        # A playlist can pose as a video and name addresses to fetch.
        local = {"protocol_whitelist": "file", **options}
        with av.open(str(video.resolve()), options=local, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise InputError(video, "has no picture", "Pass a video or a folder of photos")
            stream.thread_type = "AUTO"
            seconds = (container.duration or 0) / av.time_base
            count = stream.frames or round(seconds * float(stream.average_rate or 0))
            progress = Progress(task, stream.frames)
            for frame in container.decode(stream):
                yield frame, float(stream.sample_aspect_ratio or 1), count
                decoded += 1
                progress.advance()
    except (av.FFmpegError, OSError) as error:
        if not decoded:
            cause = f"cannot be read as a video ({error.strerror})"
            raise InputError(video, cause, "Check that it plays, or export it again") from error
        log.warning("%s is damaged after frame %d. The rest is left out.", video, decoded)
