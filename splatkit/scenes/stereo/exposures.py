"""Before training: whether a capture's exposure follows the viewpoint, and what is left beside it.

A camera that turns towards a window darkens its picture, and would darken a new one from there too.
So the scene keeps what other photos predict of a photo's exposure, and only the rest is a flaw.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.camera_checks import sample
from splatkit.scenes.scene import Scene, View, photo_numbers
from splatkit.scenes.seeds import FROM_FRUSTA
from splatkit.scenes.stereo.partners import is_inside, to_picture

_MOST_VIEWS, _MOST_POINTS, _FEWEST_PHOTOS, _FEWEST_SIGHTINGS = 1000, 4000, 8, 10
# The longer side at which photos are read, and the cells along a side in which points hide others.
_SIDE, _CELLS, _HIDDEN_BEYOND = 128, 12, 1.15
# Of 255: colours that may be noise or clipped, and a mask or alpha that hides nothing.
_DARK, _BRIGHT, _SHOWN = 15, 237, 250
# Added to a colour before its logarithm is taken, and the usual error of that logarithm.
_TOE, _NOISE = 5, 0.03
_REWEIGHTINGS = 4
# Exposures are alike over so many times the distance from one viewpoint to the next.
_REACH = 8
# Flicker is the variance that no viewpoint explains, over that which it does. Predictions are tried
# with the first. The more they miss, the more there is taken to be, from the second to the third.
_TRIED_FLICKER, _LEAST_FLICKER, _MOST_FLICKER = 0.3, 0.02, 8
# Predictions must leave no more than this share of the gains' spread. With N photos they must also
# take off the second over the root of N, which chance does not.
_PREDICTED, _CHANCE = 0.72, 1.8
# In medians of the predictions' error: a photo that is so far off tells nothing of its viewpoint.
_ODD = 6


@dataclass(frozen=True)
class Exposures:
    """Each photo's log gains, [photos, 3], as two parts. They are 0 where they are not known.

    Attributes:
        following: what follows the viewpoint, and stays in the scene.
        stray: the rest, where it is more than noise.
    """

    following: np.ndarray
    stray: np.ndarray


class _Sightings(NamedTuple):
    """What one view shows of P points.

    Attributes:
        is_seen: [P].
        values: [P, 4], three log colours and the squared distance from the picture's middle.
        brightness: the log of the whole picture's.
    """

    is_seen: np.ndarray
    values: np.ndarray
    brightness: float


def find_exposures(scene: Scene) -> Exposures | None:
    """Of `scene.views`, the training photos alone. None unless they follow the viewpoint."""
    numbers = np.array(photo_numbers(scene))
    if len(set(numbers)) < _FEWEST_PHOTOS or scene.findings.get("points_from") == FROM_FRUSTA:
        return None
    views = sample(np.arange(len(numbers)), _MOST_VIEWS)
    points = sample(scene.points.numpy(), _MOST_POINTS)
    with ThreadPoolExecutor() as pool:
        found = pool.map(partial(_sightings, points), (scene.views[n] for n in views))
        is_seen, values, brightness = map(np.array, zip(*found, strict=True))
    is_seen &= is_seen.sum(0) > 1
    is_known = is_seen.sum(1) >= _FEWEST_SIGHTINGS
    views, is_seen, values, brightness = (x[is_known] for x in (views, is_seen, values, brightness))
    photos, of_views = np.unique(numbers[views], return_inverse=True)
    if len(photos) < _FEWEST_PHOTOS:
        return None

    eyes = np.array([scene.views[n].camera.position.tolist() for n in views])
    subjects = is_seen @ points / is_seen.sum(1, keepdims=True)
    # The faces of a panorama have one exposure.
    means = (of_views == np.arange(len(photos))[:, None]) / np.bincount(of_views)[:, None]
    gains = means @ _gains(is_seen, values)
    gains -= gains.mean(0)
    lights = means @ brightness - gains.mean(1)
    following = predictable(gains, means @ np.hstack([eyes, subjects]), lights)
    if following is None:
        return None
    stray = gains - following
    stray *= 1 - _NOISE**2 / np.square(stray).mean(1, keepdims=True).clip(_NOISE**2)
    parts = np.zeros((2, numbers.max() + 1, 3))
    parts[:, photos] = following, stray
    return Exposures(*parts)


def predictable(gains: np.ndarray, places: np.ndarray, lights: np.ndarray) -> np.ndarray | None:
    """The part of `gains` [N, 3] that a Gaussian process explains, if it predicts photos left out.

    It goes by the photos' `places` [N, D], and by the log of the `lights` [N] that they meter.
    """
    from scipy.spatial.distance import cdist

    distances, lights = cdist(places, places), lights - lights.mean()
    reach = _REACH * np.partition(distances, 1)[:, 1].mean() + 1e-3 * distances.mean() + 1e-30
    kernel = np.exp(-distances / reach) + np.outer(lights, lights) / (gains.var() + _NOISE**2)
    inverse = np.linalg.inv(kernel + _TRIED_FLICKER * np.eye(len(gains)))
    errors = np.abs(inverse @ gains).mean(1) / inverse.diagonal()  # Of each photo, if left out.
    missed = errors.mean() / (np.abs(gains - np.median(gains, 0)).mean() + 1e-9)
    if missed > min(_PREDICTED, 1 - _CHANCE / np.sqrt(len(gains))):
        return None
    is_odd = errors > max(_ODD * np.median(errors), 2 * gains.std())
    flickers = _LEAST_FLICKER + _MOST_FLICKER * np.where(is_odd, 1, missed**4)
    return kernel @ np.linalg.solve(kernel + np.diag(flickers), gains)


def _sightings(points: np.ndarray, view: View) -> _Sightings:
    is_seen, values = np.zeros(len(points), bool), np.zeros((len(points), 4), np.float32)
    size = np.array([view.camera.width, view.camera.height])
    size = np.maximum(1, size * min(1, _SIDE / size.max())).round().astype(int)
    try:
        photo = view.source.read(tuple(size.tolist()), is_draft=True)
    except InputError:
        return _Sightings(is_seen, values, 0)  # Training names it when it gets there.
    rgb = photo.rgb.numpy()
    is_usable = (rgb.max(2) > _DARK) & (rgb.max(2) < _BRIGHT)
    for plane in (photo.alpha, photo.mask):
        is_usable &= True if plane is None else plane.numpy() >= _SHOWN

    projection = to_picture([view.camera])[0]
    seen = projection[:, :3] @ points.T + projection[:, 3:]
    inside = np.flatnonzero(is_inside(seen))
    places, depths = (seen[:2, inside] / seen[2, inside]).T, seen[2, inside]
    cells, pixels = (
        tuple(np.minimum((places + 1) / 2 * sides, sides - 1).astype(int).T[::-1])
        for sides in (_CELLS, size)
    )
    nearest = np.full((_CELLS, _CELLS), np.inf)
    np.minimum.at(nearest, cells, depths)
    is_seen[inside] = is_usable[pixels] & (depths < _HIDDEN_BEYOND * nearest[cells])
    values[inside, :3] = np.log(rgb[pixels] + float(_TOE))
    values[inside, 3] = 0 if view.face else np.square(places * size).sum(1) / (size @ size)
    return _Sightings(is_seen, values, np.log(rgb.mean() + _TOE))


def _gains(is_seen: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[N, 3]: a robust fit of each log colour as its view's gain, its point's and a vignette."""
    values = np.ascontiguousarray(values.transpose(2, 0, 1))
    weights = is_seen.astype(np.float32)
    for _ in range(_REWEIGHTINGS):
        shares = weights / (weights.sum(0) + 1e-9)
        # With the points' colours eliminated. The ridge settles the gain that all views share.
        matrix = np.diag(1.001 * weights.sum(1)) - weights @ shares.T
        centred = values - (shares * values).sum(1, keepdims=True)
        fitted = np.linalg.solve(matrix, (weights * centred).sum(2).T).T
        left = centred - fitted[..., None] + (fitted @ shares)[:, None]
        # A walk ahead moves all points outwards, where a vignette would pass for falling gains.
        products = (weights * left[3] * left).sum((1, 2))
        falloff = products[:3].mean() / (products[3] + 1e-3)
        weights = is_seen / (1 + np.square(left[:3] - falloff * left[3]).mean(0) / _NOISE**2)
    return (fitted[:3] - falloff * fitted[3]).T
