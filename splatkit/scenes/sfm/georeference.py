"""Levelling cameras, and scaling and placing them by GPS.

Consumer GPS is metres off and its altitude drifts, so one 3D fit would tilt the scene. Which way
is up is settled first, from the best evidence there is; GPS then only turns, scales and shifts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from splatkit.core.errors import log
from splatkit.scenes.georeference import ECEF, reprojected

_MIN_FIXES = 4
_MIN_SPREAD_METRES = 3
_MAX_TILT_DOUBT = 0.05  # radians
_SAME_PLACE = 200  # Metres, which allow for poor GPS and for the geoid.


@dataclass(frozen=True, eq=False)
class Placement:
    """A point p of the solve belongs at `scale * rotation @ p + shift`, with z up."""

    scale: float
    rotation: np.ndarray
    shift: np.ndarray
    georeference: dict[str, Any] | None = None


def to_utm(fixes: np.ndarray) -> tuple[np.ndarray, str]:
    """Rows of latitude, longitude and altitude as metres in one UTM zone, and its EPSG code.

    Rows come back as NaN if they are missing or far from the others.
    """
    metres = np.full_like(fixes, np.nan)
    known = (fixes[:, 0] > -80) & (fixes[:, 0] < 84) & (np.abs(fixes[:, 1]) <= 180)
    if not known.any():
        return metres, ""
    latitude, longitude = np.quantile(fixes[known, :2], 0.5, axis=0, method="lower")
    zone = int((longitude + 180) // 6) % 60 + 1
    known &= np.abs(fixes[:, 0] - latitude) < 0.5
    known &= np.abs((fixes[:, 1] - longitude + 180) % 360 - 180) < 0.5
    crs = f"EPSG:{(32700 if latitude < 0 else 32600) + zone}"
    metres[known, :2], metres[known, 2] = reprojected(fixes[known, 1::-1], crs), fixes[known, 2]
    return metres, crs


def upright(rotations: np.ndarray, quarter_turns: Sequence[int]) -> np.ndarray:
    """Cameras [N, 3, 3] as if their photos had been turned clockwise so often."""
    turns = scipy.spatial.transform.Rotation.from_rotvec(np.outer(quarter_turns, [0, 0, np.pi / 2]))
    return turns.as_matrix() @ rotations


def place(
    rotations: np.ndarray, centres: np.ndarray, points: np.ndarray, fixes: np.ndarray
) -> Placement:
    """Where a solve belongs, given its upright cameras [N, 3, 3], [N, 3] and their GPS [N, 3]."""
    gps = _Gps.of(centres, fixes)
    up, cue = _up(rotations, centres, points, (gps.cameras, gps.metres) if gps.is_usable else None)
    if placement := _by_gps(gps, up, cue, points):
        return placement
    if len(gps.metres):
        log.warning("The photos' GPS is too sparse or too rough to give the scene a scale.")
    return Placement(1.0, _levelling(up), -np.median(points @ _levelling(up).T, axis=0))


def place_posed(
    rotations: np.ndarray,
    centres: np.ndarray,
    points: np.ndarray,
    fixes: np.ndarray,
    known_up: Sequence[float] | None,
) -> dict[str, Any] | None:
    """The georeference of cameras that keep their coordinates, or None if GPS cannot tell it.

    Whoever made them may have had better evidence, so what GPS cannot fault is left as it is.
    """
    if not (gps := _Gps.of(centres, fixes)).is_usable:
        return None
    geocentric = reprojected(np.nan_to_num(gps.metres), "EPSG:4978", gps.crs)
    for crs, places in (gps.crs, gps.metres[:, :2]), (ECEF, geocentric):
        misses = np.linalg.norm(gps.cameras[:, : places.shape[1]] - places, axis=1)
        if np.median(misses) < _SAME_PLACE:
            facts = {"photos_with_gps": len(misses), "horizontal_residual": _summary(misses)}
            return {"version": 1, "crs": crs, **facts}
    points = points if len(points) else centres
    if known_up is None:
        up, cue = _up(rotations, centres, points, (gps.cameras, gps.metres))
        axis = np.where(np.abs(up) == np.abs(up).max(), np.sign(up), 0)
        reach = 10 if cue in ("ground plane", "camera tops") else 2
        if up @ axis > np.cos(np.radians(reach)) * np.linalg.norm(up):
            up, cue = axis, "the capture's axes"
    else:
        up, cue = np.array(known_up), "the capture's axes"
    placement = _by_gps(gps, up, cue, points, keeps_near=cue == "the capture's axes")
    if placement is None or (record := placement.georeference) is None:
        return None
    similarity = {"scale": placement.scale, "rotation": placement.rotation.tolist()}
    origin = (record["origin"] + placement.shift).tolist()
    return record | similarity | {"version": 2, "origin": origin}


@dataclass(frozen=True, eq=False)
class _Gps:
    """The centres of the cameras that have a fix, and those fixes in UTM."""

    cameras: np.ndarray
    metres: np.ndarray
    crs: str

    @classmethod
    def of(cls, centres: np.ndarray, fixes: np.ndarray) -> _Gps:
        metres, crs = to_utm(fixes)
        located = np.isfinite(metres[:, 0])
        return cls(centres[located], metres[located], crs)

    @property
    def is_usable(self) -> bool:
        return len(self.metres) >= _MIN_FIXES and _spread(self.metres[:, :2]) >= _MIN_SPREAD_METRES


def _levelling(up: np.ndarray) -> np.ndarray:
    return scipy.spatial.transform.Rotation.align_vectors([[0, 0, 1]], [up])[0].as_matrix()


def _by_gps(
    gps: _Gps, up: np.ndarray, cue: str, points: np.ndarray, keeps_near: bool = False
) -> Placement | None:
    """With `keeps_near`, a scale of nearly 1 and a turn of nearly 0 are taken as exact."""
    if not gps.is_usable:
        return None
    metres, level, spread = gps.metres, _levelling(up), _spread(gps.metres[:, :2])
    origin, flat = np.round(np.median(metres[:, :2], axis=0)), gps.cameras @ level.T
    source, target = flat[:, :2] @ (1, 1j), (metres[:, :2] - origin) @ (1, 1j)
    factor, offset, misses = _plane_fit(source, target)
    if not np.median(misses) < 0.4 * spread:
        return None
    scale, angle = abs(factor), float(np.angle(factor))
    if keeps_near and abs(np.log(scale)) < (doubt := np.median(misses) / spread / 2):
        scale, angle = 1.0, angle * (abs(angle) > doubt)
        offset += (factor - scale * np.exp(1j * angle)) * source.mean()

    ground = float(np.median(points @ level[2]))
    heights = metres[:, 2] - scale * (flat[:, 2] - ground)
    heights = heights[np.isfinite(heights)]
    altitude = float(np.median(heights)) if len(heights) else 0.0
    record = {
        "version": 1,
        "crs": gps.crs,
        "origin": [*origin.tolist(), altitude],
        "units": "metres",
        "levelled_by": cue,
        "photos_with_gps": len(metres),
        "horizontal_residual": _summary(misses),
        "vertical_residual": _summary(np.abs(heights - altitude)) if len(heights) else None,
    }
    turn = scipy.spatial.transform.Rotation.from_rotvec([0, 0, angle]).as_matrix()
    return Placement(
        scale, turn @ level, np.array([offset.real, offset.imag, -scale * ground]), record
    )


def _summary(misses: np.ndarray) -> dict[str, float]:
    return {"median": float(np.median(misses)), "max": float(misses.max())}


def _spread(positions: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(positions - np.median(positions, axis=0), axis=1)))


def _plane_fit(source: np.ndarray, target: np.ndarray) -> tuple[complex, complex, np.ndarray]:
    """The factor and offset from complex `source` to `target`, and how far each point misses."""
    # Least median over pairs survives almost half of the fixes being wild; reweighting polishes it.
    a, b = np.random.default_rng(0).integers(len(source), size=(2, 300))
    factors = (target[a] - target[b]) / (source[a] - source[b] + 1e-12)
    guesses = np.abs(factors[:, None] * (source - source[a, None]) + target[a, None] - target)
    misses = guesses[np.quantile(guesses, 0.6, axis=1).argmin()]
    for _ in range(20):
        weights = _weights(misses)
        design = np.column_stack([source, np.ones(len(source))])
        fit = np.linalg.lstsq(design * weights[:, None], target * weights, rcond=None)[0]
        misses = np.abs(design @ fit - target)
    return complex(fit[0]), complex(fit[1]), misses


def _weights(misses: np.ndarray) -> np.ndarray:
    """Factors on rows that turn least squares into a fit with a Cauchy loss."""
    return 1 / np.hypot(1, misses / (3 * np.median(np.abs(misses)) + 1e-12))


def _thinnest(vectors: np.ndarray) -> tuple[np.ndarray, float]:
    """The direction in which most vectors reach least, and that reach over the next smallest."""
    weights = np.ones(len(vectors))
    for _ in range(10):
        weighted = vectors * weights[:, None]
        squares, axes = np.linalg.eigh(weighted.T @ weighted)
        weights = _weights(vectors @ axes[:, 0])
    # Vectors along one line fit many planes, however exactly.
    in_line = squares[1] <= 0.02 * squares[2]
    return axes[:, 0], np.inf if in_line else float(np.sqrt(abs(squares[0]) / squares[1]))


def _up(
    rotations: np.ndarray,
    centres: np.ndarray,
    points: np.ndarray,
    gps: tuple[np.ndarray, np.ndarray] | None,
) -> tuple[np.ndarray, str]:
    rights, downs, forwards = rotations.transpose(1, 0, 2)
    roughly_up = -(downs + forwards).mean(0)  # People point cameras ahead or down.
    normal, wobble = _thinnest(rights)
    horizon = np.copysign(1, normal @ roughly_up) * normal
    if wobble < _MAX_TILT_DOUBT:
        return horizon, "camera horizons"
    if gps is not None:
        up, doubt, scale = _up_by_gps(*gps)
        if doubt < _MAX_TILT_DOUBT:
            return up, "GPS altitude"
        middle = np.median(points, axis=0)
        normal, roughness = _thinnest(points - middle)
        height = float(np.median((centres - middle) @ normal))
        ground = np.copysign(1, height) * normal
        # A flat scene seen from afar is the ground, unless it stands upright between the cameras.
        is_wall = (wobble < 0.25 and abs(ground @ horizon) < 0.7) or (
            doubt < 0.3 and ground @ up < 0.5
        )
        if roughness < 0.25 and scale * abs(height) > 20 and not is_wall:
            return ground, "ground plane"
    if wobble < 0.25:
        return horizon, "camera horizons"
    tops = -downs.mean(0)
    return (tops if np.linalg.norm(tops) > 0.3 else roughly_up), "camera tops"


def _up_by_gps(cameras: np.ndarray, metres: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Up by a 3D fit, how many radians that may be off, and the metres in a unit of the solve."""
    scale = _spread(metres[:, :2]) / max(_spread(cameras), 1e-12)
    known = np.isfinite(metres[:, 2])
    if known.sum() < _MIN_FIXES:
        return np.array([0.0, 0.0, 1.0]), np.inf, scale
    cameras, metres = cameras[known], metres[known]
    weights = _weights(np.linalg.norm(metres - np.median(metres, axis=0), axis=1)) ** 2
    for _ in range(20):
        source = cameras - np.average(cameras, axis=0, weights=weights)
        target = metres - np.average(metres, axis=0, weights=weights)
        left, sizes, right = np.linalg.svd((target.T * weights) @ source)
        signs = np.array([1, 1, np.linalg.det(left @ right)])
        rotation = left * signs @ right
        factor = sizes @ signs / max(weights @ np.square(source).sum(1), 1e-24)
        misses = factor * source @ rotation.T - target
        weights = _weights(np.linalg.norm(misses, axis=1)) ** 2
    # GPS errors drift together, so more photos do not average them out.
    lever = factor * np.linalg.svd(source, compute_uv=False)[1] / np.sqrt(len(source))
    return rotation[2], max(1.5 * np.median(np.abs(misses[:, 2])), 0.5) / max(lever, 1e-9), scale
