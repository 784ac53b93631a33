"""The times of a capture that moves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from splatkit.core.errors import InputError
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.scene import Scene
from splatkit.scenes.view import View

_FEWEST_SIMULTANEOUS = 3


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
        return times
    capture.notes.append(f"Times from {first:g} to {last:g} are taken as 0 to 1.")
    return [(time / 2 - first / 2) / (last / 2 - first / 2) for time in times]


def seeding_views(scene: Scene) -> Sequence[View]:
    """Of several cameras' clip, one instant: only there do the photos show the same world."""
    instants: dict[float | None, list[View]] = defaultdict(list)
    for view in scene.views if scene.is_clip else ():
        if view.split == "train":
            instants[view.camera.time].append(view)
    fullest = max(instants.values(), key=len, default=[])
    return fullest if len(fullest) >= _FEWEST_SIMULTANEOUS else scene.views
