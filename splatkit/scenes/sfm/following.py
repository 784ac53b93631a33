"""Cameras for a video's frames, by following corners from each frame to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from splatkit.core.up import unit
from splatkit.scenes.capture import pose_matrix
from splatkit.scenes.lens import Intrinsics

# Frames are followed at up to this many pixels a side.
_SIDE = 960
_CORNERS, _FEWEST_CORNERS = 400, 12
# New corners are found once only this share is left.
_LEAST_FOLLOWED = 0.6
_ALIKE = 0.7
# In longer sides. A camera that does not turn says nothing of its lens, and gets a phone's.
_FOCALS, _USUAL_FOCAL = np.geomspace(0.4, 2.4, 41), 0.8


@dataclass(frozen=True, eq=False)
class Turning:
    """A camera that stays on one spot.

    Attributes:
        rotations: [N, 3, 3], from the first frame's axes to each frame's.
        fit: The share of the corners that turning alone explains. Parallax lowers it.
    """

    focal: float
    rotations: np.ndarray
    fit: float


def located(
    frames: Sequence[Path], lens: Intrinsics, solved: Mapping[int, tuple[np.ndarray, np.ndarray]]
) -> dict[int, np.ndarray]:
    """World-to-camera matrices, by the frames' places. Those that see too little have none.

    `solved` gives some frames' matrices, each with the points [P, 3] that it sees. These are
    followed into the frames before and after.
    """
    sightings, starts = defaultdict(list), {}
    for order in (range(len(frames)), range(len(frames))[::-1]):
        points, pixels, pose = np.zeros((0, 3)), np.zeros((0, 2)), np.eye(4)
        for place in order:
            if place in solved:
                pose, points = solved[place]
                pixels = _projected(lens, pose, points)
            elif len(points):
                pair = _Grey(frames[place - order.step]), _Grey(frames[place])
                pixels, is_found = _followed(*pair, pixels)
                points, pixels = points[is_found], pixels[is_found]
                sightings[place].append(np.hstack([points, pixels]))
                starts[place] = pose
    poses = {place: pose for place, (pose, _) in solved.items()}
    for place in sorted(sightings):
        start = poses.get(place - 1, starts[place])
        if (found := _fitted(lens, start, np.vstack(sightings[place]))) is not None:
            poses[place] = found
    return poses


def turning(frames: Sequence[Path]) -> Turning:
    """The best account of the frames by a camera that only turns."""
    size = _Grey(frames[0]).size
    side, stretches = max(size), list(_stretches(frames))

    def fit(focal: float) -> float:
        ends = (_turn(tracks[0], tracks[-1], focal, size)[1] for tracks in stretches)
        shares = [np.sum(1 / (1 + misses**4)) / max(1, len(misses)) for misses in ends]
        return float(np.average(shares, weights=[len(tracks) for tracks in stretches]))

    fits = np.array([fit(focal * side) for focal in _FOCALS])
    best = np.argmax(fits - 0.01 * np.abs(np.log(_FOCALS / _USUAL_FOCAL)))
    focal, rotations = float(_FOCALS[best] * side), [np.eye(3)]
    for first, *others in stretches:
        start = rotations[-1]
        rotations += [_turn(first, pixels, focal, size)[0] @ start for pixels in others]
    return Turning(focal, np.array(rotations), float(fits[best]))


class _Grey:
    """A frame's brightness. OpenCV's pixels have their centres at whole numbers."""

    def __init__(self, path: Path) -> None:
        with Image.open(path) as image:
            self.size, self._factor = image.size, -(-max(image.size) // _SIDE)
            self.pixels = np.asarray(image.convert("L").reduce(self._factor))

    def inward(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels / self._factor - 0.5).astype(np.float32)

    def outward(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.reshape(-1, 2).astype(float) + 0.5) * self._factor

    def patches(self, pixels: np.ndarray) -> np.ndarray:
        """[P, S]: what is around each, so that the product of two is their correlation."""
        places = self.inward(pixels).T[::-1, :, None] + np.indices((11, 11)).reshape(2, 1, -1) - 5
        values = map_coordinates(self.pixels, places, float, order=1)
        return unit(values - values.mean(1, keepdims=True))

    def corners(self) -> np.ndarray:
        """Spread out, so that a patterned shirt does not outvote a plain room."""
        found = cv2.goodFeaturesToTrack(self.pixels, _CORNERS, 0.003, max(self.pixels.shape) / 40)
        return np.zeros((0, 2)) if found is None else self.outward(found)


def _followed(before: _Grey, after: _Grey, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where `pixels` [P, 2] have gone, and which of them lead back to where they were."""
    if not len(pixels):
        return pixels, np.zeros(0, bool)
    start = before.inward(pixels)
    there, found, _ = cv2.calcOpticalFlowPyrLK(before.pixels, after.pixels, start, start.copy())
    back, returned, _ = cv2.calcOpticalFlowPyrLK(after.pixels, before.pixels, there, there.copy())
    is_back = np.linalg.norm(back - start, axis=1) < 1
    return after.outward(there), np.logical_and(found, returned).ravel() & is_back


def _stretches(frames: Sequence[Path]) -> Iterator[np.ndarray]:
    """Tracks [frames, corners, 2]. Each stretch begins with the last frame of the one before."""
    first = before = _Grey(frames[0])
    tracks = [before.corners()]
    is_alive = np.ones(len(tracks[0]), bool)
    for path in frames[1:]:
        after = _Grey(path)
        pixels, is_found = _followed(before, after, tracks[-1])
        tracks.append(pixels)
        before, is_alive = after, is_alive & is_found
        if path == frames[-1] or is_alive.sum() <= _LEAST_FOLLOWED * len(is_alive):
            # What passes in front of a corner drags it along, and then it looks otherwise.
            is_alive &= (first.patches(tracks[0]) * after.patches(pixels)).sum(1) > _ALIKE
            yield np.array(tracks)[:, is_alive]
            first, tracks = after, [after.corners()]
            is_alive = np.ones(len(tracks[0]), bool)


def _turn(
    first: np.ndarray, second: np.ndarray, focal: float, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The rotation between two frames' corners, and how far it misses each, in tolerances."""
    if len(first) < _FEWEST_CORNERS:
        return np.eye(3), np.zeros(0)
    rays = np.insert(np.stack([first, second]) - np.divide(size, 2), 2, focal, 2)
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    weights = np.ones(len(first))
    for _ in range(8):  # What moves by itself loses its say.
        left, _, right = np.linalg.svd((rays[1].T * weights) @ rays[0])
        rotation = left * [1, 1, np.linalg.det(left @ right)] @ right
        turned = rays[0] @ rotation.T
        misses = turned[:, :2] / turned[:, 2:].clip(1e-6) - rays[1, :, :2] / rays[1, :, 2:]
        misses = np.linalg.norm(misses, axis=1) * focal / _tolerance(size)
        weights = 1 / (max(0.2, np.quantile(misses, 0.3)) ** 2 + misses**2) ** 2
    return rotation, misses


def _tolerance(size: tuple[int, int]) -> float:
    """How many pixels a corner may be from where its camera puts it."""
    return max(1.2, 0.004 * max(size))


def _projected(lens: Intrinsics, pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.stack(lens.project(*(pose[:3, :3] @ points.T + pose[:3, 3:])), 1))


def _fitted(lens: Intrinsics, start: np.ndarray, sightings: np.ndarray) -> np.ndarray | None:
    """The pose near `start` that fits rows of a point and its pixel, if enough of them agree."""
    if len(sightings) < _FEWEST_CORNERS:
        return None
    points, pixels = sightings[:, :3], sightings[:, 3:]
    tolerance = _tolerance((lens.width, lens.height))
    distance = np.median(np.linalg.norm(points @ start[:3, :3].T + start[:3, 3], axis=1))

    def moved(step: np.ndarray) -> np.ndarray:
        return pose_matrix(Rotation.from_rotvec(step[:3]).as_matrix(), distance * step[3:]) @ start

    def misses(step: np.ndarray) -> np.ndarray:
        return (_projected(lens, moved(step), points) - pixels).ravel() / tolerance

    rough = least_squares(misses, np.zeros(6), loss="soft_l1", max_nfev=20)
    fine = least_squares(misses, rough.x, loss="cauchy", f_scale=0.3, max_nfev=20)
    agreeing = np.sum(np.linalg.norm(fine.fun.reshape(-1, 2), axis=1) < 1)
    return moved(fine.x) if agreeing >= _FEWEST_CORNERS else None
