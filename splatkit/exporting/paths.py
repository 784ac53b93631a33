"""Camera paths: smooth motion through cameras."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from splatkit.core.camera import Camera
from splatkit.core.coverage import is_one_take, is_sparse_rig
from splatkit.scenes.scene import Scene, world_cameras

_ORBIT_SECONDS, _ORBIT_SIZE = 8, (1280, 720)
_RADIANS_A_SECOND = 0.6
_SAMPLES_A_STEP = 8
_MOST_TO_UNTANGLE = 2000
_WRAP = 4  # Key frames repeated at each end of a loop, so that its seam is as smooth as the rest.
_MOST_SPEEDUP = 2  # Up to 3, a cubic does not overshoot (Fritsch and Carlson).
MOST_FRAMES = 1_000_000


def through_key_frames(
    keys: Sequence[Camera], times: Sequence[float], frames: int, *, closed: bool = False
) -> list[Camera]:
    """A spline that meets each camera at its time. A closed one takes one more time: its end."""
    if len(keys) == 1:
        return [keys[0]] * frames
    knots, order = np.asarray(times, float), np.arange(len(keys))
    moments = np.linspace(knots[0], knots[-1], frames, endpoint=not closed)
    if closed:
        laps, order = np.divmod(np.arange(-_WRAP, len(keys) + _WRAP + 1), len(keys))
        knots = knots[order] + laps * (knots[-1] - knots[0])
    states = _states([keys[index] for index in order.tolist()])
    speeds = scipy.interpolate.CubicSpline(knots, states, bc_type="natural")(knots, 1)
    # A spline swings on through a pause. So at each key frame, the position, the turn and the zoom
    # may each change only a little faster than on the slower of the ways to it and from it.
    for part in (slice(0, 3), slice(3, 7), slice(7, 8)):
        ways = np.linalg.norm(np.diff(states[:, part], axis=0), axis=1) / np.diff(knots)
        ways = np.pad(ways, 1, "edge")
        most = _MOST_SPEEDUP * np.minimum(ways[:-1], ways[1:])
        now = np.linalg.norm(speeds[:, part], axis=1)
        speeds[now > most, part] *= (most[now > most] / now[now > most])[:, None]
    places = np.interp(moments, knots, np.arange(len(knots)))
    firsts = np.minimum(places.astype(int), len(knots) - 2).tolist()
    return [
        _between(camera, keys[order[first]], keys[order[first + 1]], place - first)
        for camera, first, place in zip(
            _cameras(scipy.interpolate.CubicHermiteSpline(knots, states, speeds)(moments), keys[0]),
            firsts,
            places.tolist(),
            strict=True,
        )
    ]


def _between(camera: Camera, before: Camera, after: Camera, share: float) -> Camera:
    """With the rest of a lens, from the key frames around it: all but its pose and its zoom."""
    K = torch.lerp(before.K.double(), after.K.double(), share)
    if camera.lens != "equirectangular":
        K[:2, :2] *= camera.K[1, 1] / K[1, 1]
    given = [key.distortion for key in (before, after) if key.distortion is not None]
    count = max(map(len, given), default=0)
    terms = [np.zeros(0) if key.distortion is None else key.distortion for key in (before, after)]
    first, second = (np.pad(each, (0, count - len(each))) for each in terms)
    nearest, end = after if share > 0.5 else before, None
    if nearest.end_pose is not None:
        moved = nearest.end_pose.double() @ torch.linalg.inv(nearest.world_to_camera.double())
        end = moved @ camera.world_to_camera
    distortion = first + share * (second - first) if count else None
    return camera.replace(K=K, distortion=distortion, end_pose=end, shutter=nearest.shutter)


def cameras_to_frame(scene: Scene | None, time: float | None = None) -> list[Camera]:
    """Those that default views keep to, in world coordinates. `time` holds a clip still.

    A clip from few cameras is right only beside one that it trained on, and was there at the time.
    """
    if scene is None:
        return []
    cameras = world_cameras(scene)
    if is_one_take(cameras) and time is not None:
        return [min(cameras, key=lambda camera: abs((camera.time or 0.0) - time))]
    trained = [view.camera for view in scene.train] if scene.is_clip else []
    return trained if is_sparse_rig(trained) else cameras


def orbit_format(scene: Scene | None, time: float | None) -> tuple[float, tuple[int, int]]:
    """An orbit's seconds and size. A clip from few cameras has their pace, and their shape, since
    they saw nothing beyond it."""
    cameras = cameras_to_frame(scene)
    if not (scene and (is_one_take(cameras) or is_sparse_rig(cameras))):
        return _ORBIT_SECONDS, _ORBIT_SIZE
    width, height = cameras[0].width, cameras[0].height
    scale = max(_ORBIT_SIZE) / max(width, height)
    seconds = scene.seconds if scene.seconds and time is None else _ORBIT_SECONDS
    return seconds, (round(scale * width), round(scale * height))


class Tour:
    """A steady flight along the way that photos were taken, without the photographer's shake.

    Args:
        distance: How far the cameras are from what they show. It weighs moving against turning.
    """

    def __init__(self, cameras: Sequence[Camera], names: Sequence[str], distance: float) -> None:
        by_name = sorted(range(len(names)), key=lambda index: _counting_order(names[index]))
        cameras = [cameras[index] for index in by_name]
        # One camera's clip is right only where that was at the time, so the tour keeps its pace.
        times = np.array([camera.time for camera in cameras]) if is_one_take(cameras) else None
        order = (
            _visiting_order(_places(_states(cameras), distance))
            if times is None
            else times.argsort()
        )
        self._first = cameras[0]
        states = _states([cameras[index] for index in order])
        knots = _lengths(_places(states, distance)) if times is None else times[order]
        even = np.linspace(knots[0], knots[-1], _SAMPLES_A_STEP * len(states))
        states = np.column_stack([np.interp(even, knots, column) for column in states.T])
        self._states = scipy.ndimage.gaussian_filter1d(
            states, _SAMPLES_A_STEP, axis=0, mode="nearest"
        )
        self._states[:, 7] = np.median(states[:, 7])  # One lens, so that the picture does not pump.
        self._knots = _lengths(_places(self._states, distance))
        if times is not None:
            self._knots = np.linspace(0, self._knots[-1], len(even))

    @property
    def seconds(self) -> float:
        """A comfortable duration."""
        return float(np.clip(self._knots[-1] / _RADIANS_A_SECOND, 2, 60))

    def cameras(self, frames: int) -> list[Camera]:
        moments = np.linspace(0, self._knots[-1], frames)
        columns = [np.interp(moments, self._knots, column) for column in self._states.T]
        return _cameras(np.column_stack(columns), self._first)


def at_size(camera: Camera, width: int, height: int) -> Camera:
    """The same view from top to bottom; another aspect ratio shows more or less at the sides."""
    if camera.lens == "equirectangular":
        return camera.resized(width, height)
    K = camera.K.double() * (height / camera.height)
    K[0, 2] += (width - camera.width * height / camera.height) / 2
    K[2, 2] = 1
    return camera.replace(K=K, width=width, height=height)


def _states(cameras: Sequence[Camera]) -> np.ndarray:
    """Rows of position, quaternion and log(focal length / height), which can be averaged."""
    poses = np.linalg.inv([camera.world_to_camera.double().numpy() for camera in cameras])
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    flips = np.where((quaternions[1:] * quaternions[:-1]).sum(1) < 0, -1, 1)
    quaternions[1:] *= np.cumprod(flips)[:, None]
    zooms = [math.log(camera.K[1, 1] / camera.height) for camera in cameras]
    return np.column_stack([poses[:, :3, 3], quaternions, zooms])


def _cameras(states: np.ndarray, like: Camera) -> list[Camera]:
    cameras = []
    for state, axes in zip(states, Rotation.from_quat(states[:, 3:7]).as_matrix(), strict=True):
        focal = math.exp(state[7]) * like.height
        K = np.array([[focal, 0, like.width / 2], [0, focal, like.height / 2], [0, 0, 1]])
        pose = np.column_stack([axes.T, -state[:3] @ axes])
        own = like.K if like.lens == "equirectangular" else K
        cameras.append(like.replace(world_to_camera=pose, K=own, end_pose=None))
    return cameras


def _places(states: np.ndarray, distance: float) -> np.ndarray:
    """Coordinates in which the gap between two cameras is about the angle the picture moves by."""
    axes = Rotation.from_quat(states[:, 3:7]).as_matrix().reshape(-1, 9)
    return np.hstack([(states[:, :3] - states[0, :3]) / distance, axes / math.sqrt(2)])


def _lengths(places: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(np.linalg.norm(np.diff(places, axis=0), axis=1) + 1e-9))


def _counting_order(name: str) -> list[str]:
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _visiting_order(places: np.ndarray) -> np.ndarray:
    """The given order where it is a walk; where photos are in no order, a short way round them."""
    count = len(places)
    if count < 4:
        return np.arange(count)
    nearest = np.asarray(KDTree(places).query(places, 3)[0])[:, 2]
    if _lengths(places)[-1] <= 2 * nearest.sum():
        return np.arange(count)
    order = np.arange(0, count, count // _MOST_TO_UNTANGLE + 1)
    for at in range(1, len(order)):
        closest = at + np.square(places[order[at:]] - places[order[at - 1]]).sum(1).argmin()
        order[[at, closest]] = order[[closest, at]]
    loop = np.append(order, order[0])
    for _ in range(3):  # Reversing a stretch takes out the long jumps that greed leaves.
        for at in range(1, len(order) - 1):
            rest = places[loop[at - 1 :]]
            steps = np.diff(_lengths(rest))
            gains = steps[0] - np.linalg.norm(rest[1:-1] - rest[0], axis=1)
            gains += steps[1:] - np.linalg.norm(rest[2:] - rest[1], axis=1)
            end = at + gains.argmax() + 1
            loop[at:end] = loop[at:end][::-1].copy()
    return np.roll(loop[1:], -np.diff(_lengths(places[loop])).argmax())
