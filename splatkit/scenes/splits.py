"""Which photos are held out: the layout's own, or those of every Nth camera."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.camera_checks import positions
from splatkit.scenes.capture import Capture, Frame, Split
from splatkit.scenes.finder import is_photo
from splatkit.scenes.options import SceneOptions

_TEST_EVERY, _NAMES_SHOWN = 8, 4
# In extents and in radians. A clip's cameras may have been solved anew at each instant.
_STILL, _STILL_IN_A_CLIP = 1e-6, 5e-3


def choose_splits(
    capture: Capture, frames: Sequence[Frame], options: SceneOptions, extent: float, is_clip: bool
) -> list[Split]:
    """For frames in the order of their names."""
    reach = _STILL_IN_A_CLIP if is_clip else _STILL
    if options.test_camera:
        return _by_named_camera(
            capture, frames, _stands(frames, extent, reach), options.test_camera
        )
    own: list[Split] = [frame.split or "train" for frame in frames]
    if "test" not in own:
        own = ["test" if split == "val" else split for split in own]
    if "train" in own and "test" in own:
        return own
    # Counted among all that the capture lists, so that losing a photo moves no other.
    names = _listed(capture, frames) if options.reader_version > 1 else [f.name for f in frames]
    numbers = {name: number for number, name in enumerate(names)}
    if options.test_by == "camera":
        # Between a standing camera's other frames, one of them is no new view.
        stands = _stands(frames, extent, reach)
        if 2 <= (count := max(stands) + 1) <= len(frames) / 2:
            by_name = {frame.name: stand for frame, stand in zip(frames, stands, strict=True)}
            numbers = _camera_numbers(names, by_name)
            capture.notes.append(
                f"The photos are from {count} standing cameras, so --eval holds out whole cameras."
            )
    every = options.test_every or _TEST_EVERY
    return ["train" if numbers[frame.name] % every else "test" for frame in frames]


def split_in_time(count: int, options: SceneOptions) -> list[Split]:
    """For one camera's clip. A held-out frame lies between two that train, never at an end."""
    every = max(2, options.test_every or _TEST_EVERY)
    held_out = range(min(every, count) // 2, count - 1, every)
    return ["test" if place in held_out else "train" for place in range(count)]


def _by_named_camera(
    capture: Capture, frames: Sequence[Frame], stands: list[int], name: str
) -> list[Split]:
    """The layout's own test camera then trains. Its `val` frames stay as they are."""
    photos = defaultdict(list)
    for frame, stand in zip(frames, stands, strict=True):
        photos[stand].append(frame.name)
    if capture.layout == "video" or not 2 <= len(photos) <= len(frames) / 2:
        cause = "is no rig of standing cameras, which --capture.test-camera is for"
        raise InputError(capture.source, cause, "Leave it out; --capture.test-every picks frames")
    word = re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])")
    named = [stand for stand, own in photos.items() if all(map(word.search, own))]
    if len(named) != 1:
        firsts = ", ".join(own[0] for own in list(photos.values())[:_NAMES_SHOWN])
        cause = f"has {len(named) or 'no'} cameras named {name!r}"
        remedy = f"Give --capture.test-camera the part of a name that tells these apart: {firsts}"
        raise InputError(capture.source, cause, remedy)
    return [
        "val" if frame.split == "val" else "test" if stand == named[0] else "train"
        for frame, stand in zip(frames, stands, strict=True)
    ]


def _listed(capture: Capture, frames: Sequence[Frame]) -> list[str]:
    """The names of the usable photos and of those that are left out, sorted."""
    usable = {frame.name for frame in frames}
    others = {*(frame.name for frame in capture.frames), *capture.left_out, *capture.passed_over}
    # Some layouts name photos without a suffix, which only those that were found have gained.
    suffix = PurePosixPath(frames[0].name).suffix
    return sorted(usable | {name + suffix * (not is_photo(name)) for name in others - usable})


def _camera_numbers(names: Sequence[str], stands: dict[str, int]) -> dict[str, int]:
    """Numbers a rig's cameras in the order of their first photos, even if those are left out."""
    sizes = Counter(stands.values())
    fullest, order = max(sizes.values()), dict[int | str, int]()
    for name in names:
        stand: int | str | None = stands.get(name)
        if stand is None:
            # A lost photo is of a camera that is one short. If none is, a whole camera is lost.
            short = [s for s in sizes if sizes[s] < fullest]
            stand = min(short, key=lambda s: s in order, default=None)
            sizes.update([] if stand is None else [stand])
        order.setdefault("lost" if stand is None else stand, len(order))
    return {name: order[stand] for name, stand in stands.items()}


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
