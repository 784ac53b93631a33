"""Closed routes for a camera that keep to where photos were taken, and out of walls.

A route is an array [STEPS, 2, 3]: at even times, where the camera stands and what it looks at.
"""

from __future__ import annotations

import math

import numpy as np

from splatkit.core.sights import Sights
from splatkit.core.up import unit

STEPS = 240
TURN = np.arange(STEPS) * 2 * math.pi / STEPS
# Between photos, for an orbit still to go all the way round. It is wider where they are few.
_WIDEST_GAP = math.radians(50), math.radians(120)
_LEAST_ARC, _SWING_SHARE = math.radians(40), 0.85
_AZIMUTH_BLUR, _ELEVATION_BLUR = math.radians(18), math.radians(12)
_PLEASANT_ELEVATIONS = math.radians(10), math.radians(35)
# A way is blocked where it has less than this share of the clearance that the photographer had.
_TIGHT = 0.5
# These are about the angle by which the picture moves, in radians.
_LONGEST_WALK, _LONGEST_STEP, _SAME_VIEW, _LEAST_WALK = 3.4, 1.3, 0.01, 0.07
_SHAKE_FRAMES = 1.5
_NEIGHBOURS, _RETRACING_COST, _LONGEST_DETOUR = 10, 6, 1.7


def level_circle(up: np.ndarray, front: np.ndarray, azimuths: np.ndarray = TURN) -> np.ndarray:
    """Unit vectors [N, 3], anticlockwise from `front`."""
    return np.outer(np.cos(azimuths), front) + np.outer(np.sin(azimuths), np.cross(up, front))


def round_subject(
    sights: Sights, positions: np.ndarray, centre: np.ndarray, up: np.ndarray, front: np.ndarray
) -> np.ndarray | None:
    """On each side, as far out and as high as the cameras there. None if they hardly went round."""
    from scipy.spatial.distance import cdist

    backs = positions - centre
    distances = np.maximum(np.linalg.norm(backs, axis=1), 1e-300)
    azimuths = np.arctan2(backs @ np.cross(up, front), backs @ front) % (2 * math.pi)
    elevations = np.arcsin(np.clip(unit(backs) @ up, -0.9, 0.9))
    # Of several rings, it keeps to one. Photos from above say nothing of the side they are on.
    usual = np.clip(np.median(elevations), *_PLEASANT_ELEVATIONS)
    aside = np.square((elevations - usual) / _ELEVATION_BLUR) / 2
    weights = np.exp((np.cos(TURN[:, None] - azimuths) - 1) / _AZIMUTH_BLUR**2) / (1 + aside) ** 2
    weights /= weights.sum(1, keepdims=True)
    distance, elevation = (_smooth(weights @ each, 8) for each in (distances, elevations))
    level = np.cos(elevation)[:, None] * level_circle(up, front)
    ring = centre + distance[:, None] * (level + np.outer(np.sin(elevation), up))

    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * math.pi)
    widest = np.clip(2.2 * np.quantile(gaps, 0.5, method="lower"), *_WIDEST_GAP)
    is_photographed = gaps[ordered.searchsorted(TURN, "right") - 1] <= widest
    nearest = positions[cdist(ring, positions).argmin(1)]
    needed = np.minimum(_TIGHT * sights.clearance(nearest), 0.15 * distance)
    return _round_or_swinging(
        ring, centre, is_photographed & (sights.narrowest(nearest, ring) >= needed)
    )


def round_model(ring: np.ndarray, centre: np.ndarray, is_good: np.ndarray) -> np.ndarray:
    """Along the good part of a ring [STEPS, 3], or all of it where no part is good."""
    route = _round_or_swinging(ring, centre, is_good)
    return np.stack(np.broadcast_arrays(ring, centre), 1) if route is None else route


def within(room: np.ndarray) -> np.ndarray:
    """Distances [STEPS] that change gently, and stay below those of `room`."""
    from scipy.ndimage import minimum_filter1d

    return _smooth(minimum_filter1d(room, 41, mode="wrap"), 9)


def over_survey(
    positions: np.ndarray, targets: np.ndarray, up: np.ndarray, front: np.ndarray
) -> np.ndarray:
    """A lap within the area that was flown, at the flight's height, looking down and inwards."""
    from scipy.spatial.distance import cdist

    height = float(np.median(np.linalg.norm(targets - positions, axis=1)))
    plane = np.stack([front, np.cross(up, front)])
    places = (positions - positions.mean(0)) @ plane.T
    variances, axes = np.linalg.eigh(places.T @ places / len(places))
    radii = np.clip(1.3 * np.sqrt(variances.clip(0)), 0.4 * height, 2 * height)
    lap = np.column_stack([np.cos(TURN), np.sin(TURN)]) @ (axes * radii @ axes.T)
    # The middle of a survey that bends, as along a river, may lie outside it.
    middles = np.vstack([[0, 0], places[:: len(places) // 50 + 1]])
    strays = [cdist(middle + lap[::10], places).min(1).max() for middle in middles]
    middle = middles[np.argmax(strays <= np.min(strays) + 0.25 * height)]

    weights = 1 / (1 + cdist(middle + lap, places, "sqeuclidean") / (0.3 * height) ** 2) ** 2
    altitudes = _smooth(weights @ ((positions - positions.mean(0)) @ up) / weights.sum(1), 20)
    stands = positions.mean(0) + (middle + lap) @ plane + np.outer(altitudes, up)
    drop = float(np.median((positions - targets) @ up))
    ahead = np.clip(np.linalg.norm(lap, axis=1, keepdims=True), 0.6 * drop, drop)
    return np.stack([stands, stands - ahead * unit(lap) @ plane - drop * up], 1)


def along_cameras(
    sights: Sights, positions: np.ndarray, forwards: np.ndarray, depth: float, best: int
) -> np.ndarray:
    """From photo to photo through the part of a capture about the photo `best`, and back.

    Photos are joined by their places and not by their order, so a set in no order or of several
    walks does as well. `depth` is how far the cameras are from what they show.
    """
    from scipy.ndimage import maximum_filter1d
    from scipy.spatial.distance import cdist

    places = np.hstack([(positions - positions[best]) / depth, forwards])
    gaps = cdist(places, places)
    kept = _distinct(gaps, best)
    positions, forwards, gaps = positions[kept], forwards[kept], gaps[np.ix_(kept, kept)]
    costs = _ways(sights, positions, gaps)

    one_end = _longest_walk(costs, gaps, 0, _LONGEST_WALK / 2)[-1]
    out = _longest_walk(costs, gaps, one_end, _LONGEST_WALK)
    # Coming back another way makes a full turn of a room, where the photos did.
    dearer = np.ones(len(kept))
    dearer[out[1:-1]] = _RETRACING_COST
    back = _walks(costs * dearer, out[-1])[one_end]
    if _length(gaps, back) > _LONGEST_DETOUR * _length(gaps, out):
        back = out[::-1]
    stops = out + back[1:]

    times = np.append(0, gaps[stops[:-1], stops[1:]].cumsum())
    even = np.linspace(0, times[-1], STEPS, endpoint=False)
    line, looks = (
        np.column_stack([np.interp(even, times, column) for column in each[stops].T])
        for each in (positions, forwards)
    )
    stands, needed = _smooth(line, 10), 0.6 * sights.clearance(line)
    for blur in (5, 2.5, 1):  # Smoothing cuts corners, and a corner may be a doorpost.
        is_tight = sights.narrowest(line, stands) < needed
        about = _smooth(maximum_filter1d(1.0 * is_tight, 21, mode="wrap"), 5)
        stands += about[:, None] * (_smooth(line, blur) - stands)
    return np.stack([stands, stands + depth * unit(_smooth(looks, 10))], 1)


def in_time(shots: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Where one camera's `shots` [N, 2, 3] were as time runs from 0 to 1, without their shake.

    This one is not closed.
    """
    from scipy.ndimage import gaussian_filter1d

    order, even = times.argsort(), np.linspace(0, 1, STEPS)
    line = [np.interp(even, times[order], column) for column in shots[order].reshape(-1, 6).T]
    blur = _SHAKE_FRAMES * STEPS / max(len(times), STEPS / 4)
    return gaussian_filter1d(line, blur, mode="nearest").T.reshape(STEPS, 2, 3)


def swaying(route: np.ndarray, up: np.ndarray) -> np.ndarray:
    """A route that would stand still gets a little parallax."""
    sight = route[0, 1] - route[0, 0]
    reach = _LEAST_WALK / 2 * np.linalg.norm(sight)
    if np.linalg.norm(route - route[0], axis=2).max() > reach:
        return route
    sideways = np.outer(np.sin(TURN), reach * unit(np.cross(sight, up)))
    return np.stack([route[:, 0] + sideways, route[:, 1]], 1)


def beside(shot: np.ndarray, up: np.ndarray) -> np.ndarray:
    """From one shot [2, 3] a little to each side."""
    return swaying(np.broadcast_to(shot, (STEPS, 2, 3)), up)


def at_phases(loop: np.ndarray, phases: np.ndarray | float) -> np.ndarray:
    """The rows of a closed `loop` at fractions of the way round."""
    steps, shares = np.divmod(np.multiply(phases, len(loop)), 1)
    first, second = (loop.take(np.int64(steps) + n, 0, mode="wrap") for n in (0, 1))
    return first + (second - first) * np.reshape(shares, np.shape(shares) + (1,) * (loop.ndim - 1))


def _round_or_swinging(
    ring: np.ndarray, centre: np.ndarray, is_good: np.ndarray
) -> np.ndarray | None:
    """All the way round, or to and fro on the longest good arc. None if that is very short."""
    if not is_good.all():
        bad = np.flatnonzero(~is_good)
        arcs = np.diff(bad, append=bad[0] + STEPS) / STEPS
        if 2 * math.pi * arcs.max() < _LEAST_ARC:
            return None
        swing = (1 + _SWING_SHARE * np.sin(TURN)) * arcs.max() / 2
        ring = at_phases(ring, bad[arcs.argmax()] / STEPS + swing)
    return np.stack(np.broadcast_arrays(ring, centre), 1)


def _distinct(gaps: np.ndarray, first: int) -> list[int]:
    """Without the photos of a camera that stood still, which would be each other's only ways."""
    kept, nearest = [first], gaps[first]
    while nearest.max() > _SAME_VIEW:
        kept.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, gaps[kept[-1]])
    return kept


def _ways(sights: Sights, positions: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The cost of going straight between two photos, or 0 where one cannot."""
    # A photo's nearest may all be of one burst, so it also reaches the nearest of the photos
    # before it, which `_distinct` has spread out.
    earlier = np.where(np.tri(len(gaps), k=-1, dtype=bool), gaps, np.inf).argsort(1)[:, :3]
    ends = np.hstack([gaps.argsort(1)[:, 1 : _NEIGHBOURS + 1], earlier])
    starts, ends = np.arange(len(gaps)).repeat(ends.shape[1]), ends.ravel()
    clearance = sights.clearance(positions)
    needed = _TIGHT * np.minimum(clearance[starts], clearance[ends])
    is_open = sights.narrowest(positions[starts], positions[ends]) >= needed
    costs = np.zeros_like(gaps)
    # Squares make many short steps cheaper than a long one, so the way keeps to the photos.
    costs[starts, ends] = gaps[starts, ends] ** 2 * (is_open & (gaps[starts, ends] < _LONGEST_STEP))
    return np.maximum(costs, costs.T)


def _walks(costs: np.ndarray, start: int) -> dict[int, list[int]]:
    """The cheapest walk to each photo that can be reached."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    totals, before = dijkstra(csr_array(costs), indices=start, return_predecessors=True)
    walks = {start: [start]}
    for end in totals.argsort()[1 : np.isfinite(totals).sum()].tolist():
        walks[end] = [*walks[before[end]], end]
    return walks


def _longest_walk(costs: np.ndarray, gaps: np.ndarray, start: int, most: float) -> list[int]:
    lengths = ((_length(gaps, walk), walk) for walk in _walks(costs, start).values())
    return max(pair for pair in lengths if pair[0] <= most)[1]


def _length(gaps: np.ndarray, walk: list[int]) -> float:
    """By every third photo, so that a shaking hand does not count as distance."""
    stops = [*walk[::3], walk[-1]]
    return float(gaps[stops[:-1], stops[1:]].sum())


def _smooth(loop: np.ndarray, steps: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter1d

    return gaussian_filter1d(loop, steps, axis=0, mode="wrap")
