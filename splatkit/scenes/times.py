"""The times of a capture that moves."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.scene import Scene, View

Item = TypeVar("Item")

_FEWEST_SIMULTANEOUS = 3
# Two frames at i / N span this much.
_LEAST_SPAN = 0.5
_MOST_LAG = 0.4  # In frames.


def clip_times(capture: Capture, frames: Sequence[Frame]) -> Sequence[float | None]:
    """Each frame's time from 0 to 1, or None for all unless all have one, and they differ."""
    times = [frame.time for frame in frames if frame.time is not None]
    for frame in frames:
        if frame.time is not None and not math.isfinite(frame.time):
            raise InputError(
                capture.source, f"{frame.name} has the time {frame.time}", "Correct it"
            )
    if len(set(times)) < 2:
        return [None] * len(frames)
    if len(times) < len(frames):
        name = next(frame.name for frame in frames if frame.time is None)
        capture.warnings.append(
            f"{len(frames) - len(times)} of {len(frames)} frames, such as {name}, have no `time`, "
            "so the scene is taken to stand still."
        )
        return [None] * len(frames)
    first, last = min(times), max(times)
    if first >= 0 and last <= 1:
        if last - first < _LEAST_SPAN:
            capture.warnings.append(
                f"Times run only from {first:g} to {last:g}, but a clip plays from 0 to 1, so most "
                "of it would show nothing that was filmed. Scale the times to fill that range."
            )
        return times
    capture.notes.append(f"Times from {first:g} to {last:g} are taken as 0 to 1.")
    return [(time / 2 - first / 2) / (last / 2 - first / 2) for time in times]


def in_frame_range(
    capture: Capture, frames: list[Frame], options: SceneOptions
) -> tuple[list[Frame], Sequence[float | None]]:
    """The frames of the instants that `options.frames` names, and their times from 0 to 1."""
    times = clip_times(capture, frames)
    if not options.frames or capture.layout == "video":  # A video is cut as it is decoded.
        return frames, times
    if None in times:
        raise not_a_clip(capture.source)
    every = np.array(times)
    counted = [n for n, frame in enumerate(frames) if frame.split in ("", "train")]
    counted = counted or list(range(len(frames)))
    stands = [frames[n].world_to_camera.tobytes() for n in counted]
    beats = np.array([*_together(counted, every[counted].tolist(), stands)])
    wanted = range(len(beats))[options.frame_range]
    if len(wanted) < 2:
        cause = f"has {len(beats)} frames, and {len(wanted)} of them in the range {options.frames}"
        raise InputError(capture.source, cause, "Give --capture.frames a range of two or more")
    first, last, lag = beats[wanted[0]], beats[wanted[-1]], _MOST_LAG * np.median(np.diff(beats))
    capture.seconds *= float(last - first)
    kept = [
        n
        for n, time in enumerate(every)
        if first - lag <= time <= last + lag and int(np.abs(beats - time).argmin()) in wanted
    ]
    return [frames[n] for n in kept], ((every[kept] - first) / (last - first)).clip(0, 1).tolist()


def not_a_clip(path: Path) -> InputError:
    cause = "is neither a video nor a clip, which --capture.frames is for"
    return InputError(path, cause, "Leave it out")


def stand_of(view: View) -> bytes:
    """Equal for the frames of a camera that stands still."""
    return view.camera.world_to_camera.numpy().tobytes() + view.camera.K.numpy().tobytes()


def instants(views: Sequence[View]) -> dict[float, list[View]]:
    """The views of each instant, by rising time."""
    times = [view.camera.time or 0.0 for view in views]
    return _together(views, times, [stand_of(view) for view in views])


def _together(
    items: Sequence[Item], times: Sequence[float], cameras: Sequence[bytes]
) -> dict[float, list[Item]]:
    """Standing cameras whose clocks differ by a little share their instants."""
    exact, stands = defaultdict(list), defaultdict(set)
    for item, time, camera in sorted(zip(items, times, cameras, strict=True), key=lambda x: x[1]):
        exact[time].append(item)
        stands[camera].add(time)
    steps = [b - a for own in stands.values() for a, b in itertools.pairwise(sorted(own))]
    reach = _MOST_LAG * statistics.median(steps or [0])
    runs: list[list[float]] = []
    for time in exact:
        if not runs or time - runs[-1][-1] >= reach:
            runs.append([])
        runs[-1].append(time)
    if any(run[-1] - run[0] >= reach for run in runs):  # The cameras take turns.
        return dict(exact)
    return {statistics.median(run): [v for time in run for v in exact[time]] for run in runs}


def seeding_views(scene: Scene) -> Sequence[View]:
    """Of several cameras' clip, one instant: only there do the photos show the same world."""
    views = [view for view in scene.views if view.split == "train"] if scene.is_clip else []
    fullest = max(instants(views).values(), key=len, default=[])
    return fullest if len(fullest) >= _FEWEST_SIMULTANEOUS else scene.views
