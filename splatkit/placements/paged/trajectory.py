"""An order of the views in which each sees much of what those just before it saw."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import scipy

from splatkit.core.camera import Camera
from splatkit.placements.paged.directory import Frustum

_JUDGED_CAMERAS, _JUDGED_POINTS = 128, 8192
# What a camera sees depends more on where it looks than on where it stands.
_POSITION_WEIGHT = 0.3
_NEIGHBOURS = 12
# Distances are blurred by up to this factor, so that each epoch takes another route.
_BLUR = 1.5
# Views swap places within this many. A run of nearly equal views would be fitted at the cost of
# all others, by 2 dB on a real survey, while the working set holds such a stretch anyway.
_SHUFFLED_WITHIN = 32


class Trajectory:
    """Every view once per epoch, along a route that depends on the seed and the epoch alone."""

    def __init__(self, cameras: Sequence[Camera], points: np.ndarray, seed: int) -> None:
        """`points` are on the scene's surfaces."""
        poses = np.linalg.inv([camera.world_to_camera.double().numpy() for camera in cameras])
        positions, forwards = poses[:, :3, 3], poses[:, :3, 2]
        forwards /= np.linalg.norm(forwards, axis=1, keepdims=True)
        targets = positions + _typical_distance(cameras, positions, points) * forwards
        self._outlooks, self._seed = np.hstack([targets, _POSITION_WEIGHT * positions]), seed
        ranks = list(range(1, min(_NEIGHBOURS, len(cameras)) + 1))
        found = scipy.spatial.KDTree(self._outlooks).query(self._outlooks, ranks)
        self._distances, self._neighbours = map(np.asarray, found)
        self._route = functools.lru_cache(maxsize=4)(self._plan_route)

    def at(self, position: int) -> int:
        epoch, place = divmod(position, len(self._outlooks))
        return self._route(epoch)[place]

    def _plan_route(self, epoch: int) -> list[int]:
        """To the nearest view that is left, again and again, and then stirred."""
        # Raw bits, since numpy keeps those the same across versions.
        random = np.random.PCG64([self._seed, epoch])
        bits = random.random_raw(self._distances.size + 1)
        blur = _BLUR ** (bits[1:].reshape(self._distances.shape) / 2.0**64)
        ranked = np.argsort(self._distances * blur, axis=1, kind="stable")
        nearest = np.take_along_axis(self._neighbours, ranked, 1).tolist()
        route = [int(bits[0]) % len(nearest)]
        is_left = np.ones(len(nearest), bool)
        for _ in range(len(nearest) - 1):
            is_left[route[-1]] = False
            following = next((view for view in nearest[route[-1]] if is_left[view]), None)
            if following is None:
                left = np.flatnonzero(is_left)
                gaps = np.square(self._outlooks[left] - self._outlooks[route[-1]]).sum(1)
                following = int(left[gaps.argmin()])
            route.append(following)
        delays = _SHUFFLED_WITHIN * (random.random_raw(len(route)) / 2.0**64)
        return [route[i] for i in np.argsort(np.arange(len(route)) + delays, kind="stable")]


def _typical_distance(
    cameras: Sequence[Camera], positions: np.ndarray, points: np.ndarray
) -> float:
    points = points[:: max(1, len(points) // _JUDGED_POINTS)]
    distances = []
    for index in range(0, len(cameras), max(1, len(cameras) // _JUDGED_CAMERAS)):
        seen = points[Frustum(cameras[index]).holds(points)]
        if len(seen):
            distances.append(np.median(np.linalg.norm(seen - positions[index], axis=1)))
    return float(np.median(distances)) if distances else float(positions.std())
