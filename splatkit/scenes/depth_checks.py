"""Whether depth maps that nobody asked for are measured depth, and in which unit.

A folder called `depths` may hold millimetres, some other unit, metres beside a solve that has no
scale, or a network's guess at inverse depth. Only the cameras can tell which.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.camera_checks import sample
from splatkit.scenes.capture import Capture
from splatkit.scenes.images import read_depth
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.shots import Shot

_VIEWS, _SIDE, _SAMPLES = 6, 128, 400
_TOLERANCE = 0.03  # Two depths agree within this share.
_FEWEST_COMPARED = 100
# The least share that must agree. Most of a scene's points may be hidden from a camera.
_OF_POINTS, _OF_PIXELS = 0.2, 0.4
_AS_GOOD = 0.8
# Millimetres taken for metres and the like, KITTI's 1/256 m, Matterport's 1/4000, TUM's 1/5000
# and Replica's 1/6553.5: as factors on a thousandth.
_USUAL_FACTORS = np.array([1e-3, 1e-2, 0.1, 10, 100, 1000, 1000 / 256, 0.25, 0.2, 1 / 6.5535])
_STEP = 0.01  # Between the factors that are tried, as a logarithm.


def with_checked_depths(
    shots: list[Shot], points: np.ndarray, capture: Capture, options: SceneOptions
) -> list[Shot]:
    """The shots with their depth in the cameras' unit, or without it if no unit fits.

    Depth that the user names, or whose unit the user or the layout states, is taken as it is.
    """
    measured = [shot for shot in shots if shot.source.depth]
    if not measured or options.depths != "checked" or measured[0].source.depth_scale:
        return shots
    factor = _fitting_factor(measured, points)
    first = measured[0].source.depth
    assert first is not None
    if factor is None:
        capture.warnings.append(
            f"The depth maps in {first.path.parent} are not used, since they do not agree with "
            "the cameras in any unit. To use them as they are, pass --capture.depths auto."
        )
        return [shot.with_source(depth=None) for shot in shots]
    if factor == 1:
        return shots
    scale = float(f"{factor * _assumed_scale(first.path):.5g}")
    capture.notes.append(f"Depth maps agree with the cameras at {scale:g} units a stored value.")
    return [shot.with_source(depth_scale=scale) for shot in shots]


def _assumed_scale(path: Path) -> float:
    """The scale that a depth map is read with when none is given."""
    return 1.0 if np.array_equal(read_depth(path, 0), read_depth(path, 1)) else 0.001


@dataclass(frozen=True, eq=False)
class _Map:
    """A small copy of a shot's depth, with its intrinsics and pose."""

    depth: np.ndarray
    K: np.ndarray
    world_to_camera: np.ndarray
    position: np.ndarray

    @classmethod
    def of(cls, shot: Shot) -> _Map:
        lens = shot.source.pinhole
        shrink = max(lens.width, lens.height, _SIDE) / _SIDE
        lens = lens.resized(*(max(1, round(side / shrink)) for side in (lens.width, lens.height)))
        depth = shot.source.read_depth((lens.width, lens.height))
        assert depth is not None
        return cls(depth, lens.matrix, shot.world_to_camera, shot.position)

    def log_ratios(self, points: np.ndarray) -> np.ndarray:
        """Of the depths of points [..., 3] to the map's. NaN where it has none for them."""
        seen = (points @ self.world_to_camera[:3, :3].T + self.world_to_camera[:3, 3]) @ self.K.T
        z = seen[..., 2]
        (height, width), x, y = self.depth.shape, seen[..., 0] / z, seen[..., 1] / z
        inside = (z > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        own = self.depth[np.where(inside, y, 0).astype(int), np.where(inside, x, 0).astype(int)]
        return np.where(inside & (own > 0), np.log(z / own), np.nan)

    def offsets(self) -> np.ndarray:
        """From the camera to some of the points that it measured."""
        y, x = sample(np.argwhere(self.depth > 0), _SAMPLES).T
        rays = np.linalg.solve(self.K, np.stack([x + 0.5, y + 0.5, np.ones(len(x))]))
        return (rays * self.depth[y, x]).T @ self.world_to_camera[:3, :3]


@np.errstate(all="ignore")
def _fitting_factor(shots: Sequence[Shot], points: np.ndarray) -> float | None:
    """What the depths must be multiplied by: 1 where nothing speaks against it."""
    maps = {}
    for shot in (shots[index] for index in sample(np.arange(len(shots)), _VIEWS)):
        with suppress(InputError):  # Training names a damaged file when it gets there.
            maps[shot] = _Map.of(shot)
    fit = _by_points(list(maps.values()), points)
    if fit is None or fit[1].max() < 1:  # In a building, walls hide nearly all points.
        fit = _by_neighbours(maps, shots) or fit
    if fit is None:
        return 1.0
    logs, agreement = fit
    if agreement.max() < 1:
        return None
    for factor in (1.0, *_USUAL_FACTORS):
        if np.interp(np.log(factor), logs, agreement, 0, 0) > _AS_GOOD * agreement.max():
            return float(factor)
    return float(np.exp(np.median(logs[agreement > 0.9 * agreement.max()])))


def _by_points(maps: Sequence[_Map], points: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Logarithms of factors, and how many points then lie on the maps, over how many must."""
    ratios = np.concatenate([[], *(own.log_ratios(sample(points, 20_000)) for own in maps)])
    ratios = np.sort(ratios[np.isfinite(ratios)])
    if len(ratios) < _FEWEST_COMPARED:
        return None
    logs = np.arange(ratios[0] - _TOLERANCE, ratios[-1] + _TOLERANCE, _STEP / 4)
    counts = np.searchsorted(ratios, logs + _TOLERANCE) - np.searchsorted(ratios, logs - _TOLERANCE)
    return logs, counts / len(ratios) / _OF_POINTS


def _by_neighbours(
    maps: dict[Shot, _Map], shots: Sequence[Shot]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Likewise for the maps' pixels, each seen from a camera nearby."""
    poses = np.array([shot.world_to_camera for shot in shots])
    centres = np.array([shot.position for shot in shots])
    spread = float(np.linalg.norm(centres.std(0)))
    pairs = []
    for own in maps.values():
        # From too close by, all units look alike.
        away = np.linalg.norm(centres - own.position, axis=1) / spread
        turned = np.linalg.norm(poses[:, 2, :3] - own.world_to_camera[2, :3], axis=1)
        unlike = np.where(away > 0.05, np.abs(away - 0.3) + turned, np.inf)
        with suppress(InputError):
            if (away > 0.05).any() and own.depth.any():
                pairs.append((own, _Map.of(shots[int(unlike.argmin())])))
    if not pairs:
        return None
    # Scenes lie between a tenth and thirty times as far away as their cameras spread.
    usual = np.median([np.median(own.depth[own.depth > 0]) for own, _ in pairs])
    logs = np.log(spread / usual) + np.arange(np.log(0.1), np.log(30), _STEP)
    agreeing, compared = np.zeros((2, len(logs)))
    for own, other in pairs:
        moved = own.position + np.exp(logs)[:, None, None] * own.offsets()
        misses = np.abs(other.log_ratios(moved) - logs[:, None])
        agreeing += (misses < _TOLERANCE).sum(1)
        compared += np.isfinite(misses).sum(1)
    if compared.max() < _FEWEST_COMPARED:
        return None
    return logs, agreeing / np.maximum(compared, 0.3 * compared.max()) / _OF_PIXELS
