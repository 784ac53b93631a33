"""Which photos are held out: the layout's own, or those of every Nth camera."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splatkit.scenes.camera_checks import positions
from splatkit.scenes.capture import Capture, Frame, Split
from splatkit.scenes.options import SceneOptions

_TEST_EVERY = 8
# In extents and in radians. A clip's cameras may have been solved anew at each instant.
_STILL, _STILL_IN_A_CLIP = 1e-6, 5e-3


def choose_splits(
    capture: Capture, frames: Sequence[Frame], options: SceneOptions, extent: float, is_clip: bool
) -> list[Split]:
    """For frames in the order of their names."""
    own: list[Split] = [frame.split or "train" for frame in frames]
    if "test" not in own:
        own = ["test" if split == "val" else split for split in own]
    if "train" in own and "test" in own:
        return own
    every, numbers = options.test_every or _TEST_EVERY, list(range(len(frames)))
    if options.test_by == "camera":
        # Between a standing camera's other frames, one of them is no new view.
        stands = _stands(frames, extent, _STILL_IN_A_CLIP if is_clip else _STILL)
        if 2 <= (count := max(stands) + 1) <= len(frames) / 2:
            numbers = stands
            capture.notes.append(
                f"The photos are from {count} standing cameras, so --eval holds out whole cameras."
            )
    return ["train" if number % every else "test" for number in numbers]


def _stands(frames: Sequence[Frame], extent: float, reach: float) -> list[int]:
    """Numbers the frames' poses from 0, alike where they are within `reach` of the first such."""
    rotations = np.array([frame.world_to_camera[:3, :3].ravel() for frame in frames])
    poses = np.hstack([positions(frames) / extent, rotations])
    # Sorted along one direction, each pose need only be compared with a few.
    keys = poses.mean(1)
    order = keys.argsort()
    firsts, lasts = (np.searchsorted(keys[order], keys + end) for end in (-reach, reach))
    stands, count = np.full(len(frames), -1), 0
    for index, pose in enumerate(poses):
        if stands[index] < 0:
            near = order[firsts[index] : lasts[index]]
            stands[near[(np.abs(poses[near] - pose).max(1) <= reach) & (stands[near] < 0)]] = count
            stands[index], count = count, count + 1
    return stands.tolist()
