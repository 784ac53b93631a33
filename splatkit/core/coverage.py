"""How well a clip's cameras cover each instant, which decides where new views can be trusted."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.up import camera_axes

# Between frames of one camera, and between neighbours in a rig.
_WIDEST_STEP, _WIDEST_GAP = math.radians(12), math.radians(35)
_FEWEST_STANDS = 4


def stands_of(cameras: Sequence[Camera]) -> list[Camera]:
    """One camera for each pose."""
    return [
        *{tuple(camera.world_to_camera.flatten().tolist()): camera for camera in cameras}.values()
    ]


def is_one_take(cameras: Sequence[Camera]) -> bool:
    """Whether they are the frames of one video: one at each time, and each much like the last."""
    times = {camera.time for camera in cameras}
    if None in times or len(times) < max(2, len(cameras)):
        return False
    if 1 < len(stands_of(cameras)) <= len(cameras) / 2:  # A rig, whose clocks differ.
        return False
    forwards = camera_axes(sorted(cameras, key=lambda camera: camera.time or 0.0))[3]
    return bool(np.median((forwards[1:] * forwards[:-1]).sum(1)) > math.cos(_WIDEST_STEP))


def is_sparse_rig(cameras: Sequence[Camera]) -> bool:
    """Whether a clip's standing cameras are too few, or too far apart, for views between them."""
    if not cameras or any(camera.time is None for camera in cameras):
        return False
    if len(stands := stands_of(cameras)) == 1:
        return True
    if len(stands) > len(cameras) / 2:  # They do not stand.
        return False
    forwards = camera_axes(stands)[3]
    nearest = np.sort(forwards @ forwards.T)[:, -2]
    return len(stands) < _FEWEST_STANDS or bool(np.median(nearest) < math.cos(_WIDEST_GAP))
