"""Which photos to match with which. Beyond a few photos, the work grows only with their number."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from splatkit.scenes.sfm.features import Descriptors, unit_rows

Pair = tuple[int, int]
_EXHAUSTIVE_PHOTOS = 30
_PHOTO_STEPS = (1, 2, 3)
_VIDEO_STEPS = (1, 2, 3, 4, 6, 9)
_NEIGHBOURS = 10
_WORDS = 48
_POSED_NEIGHBOURS = 4
_POSED_CANDIDATES = 60


def unposed_pairs(descriptors: Descriptors, places: np.ndarray, is_video: bool) -> list[Pair]:
    """Photos taken in a row, photos that look alike, and photos that GPS puts side by side.

    `places` is [N, 2] in metres, NaN where a photo has no GPS.
    """
    count = len(places)
    if count <= _EXHAUSTIVE_PHOTOS:
        return list(combinations(range(count), 2))
    steps = _VIDEO_STEPS if is_video else _PHOTO_STEPS
    pairs = [(first, first + step) for step in steps for first in range(count - step)]
    looks = signatures(descriptors, count)
    for photo, signature in enumerate(looks):
        likeness = looks @ signature
        if is_video:  # Frames nearby in time are paired already: look for the loops.
            likeness[max(photo - 4, 0) : photo + 5] = -np.inf
        alike = np.argsort(-likeness, kind="stable")[: 4 if is_video else _NEIGHBOURS + 1]
        pairs += [(photo, other) for other in alike]
    located = np.flatnonzero(np.isfinite(places[:, 0]))
    if len(located) > _NEIGHBOURS:
        nearest = located[KDTree(places[located]).query(places[located], _NEIGHBOURS + 1)[1]]
        pairs += [
            (photo, other)
            for photo, row in zip(located.tolist(), nearest, strict=True)
            for other in row
        ]
    return _distinct(pairs)


def posed_pairs(centres: np.ndarray, forwards: np.ndarray) -> list[Pair]:
    """For each camera, a few near ones that look the same way from far enough apart."""
    count = min(len(centres), _POSED_CANDIDATES)
    gaps, candidates = map(np.asarray, KDTree(centres).query(centres, count))
    pairs = []
    for photo, (gap, others) in enumerate(zip(gaps, candidates, strict=True)):
        turn = np.arccos(np.clip(forwards[others] @ forwards[photo], -1, 1))
        reach = np.median(gap) or gap[-1]
        # A camera at almost the same place, as in a rig or a slow video, tells nothing of depth.
        usable = (gap > 0.08 * reach) & (turn < np.radians(100))
        cost = gap[usable] / reach + turn[usable] / np.radians(40)
        pairs += [(photo, other) for other in others[usable][np.argsort(cost)[:_POSED_NEIGHBOURS]]]
    return _distinct(pairs)


def _distinct(pairs: Iterable[Pair]) -> list[Pair]:
    return sorted({(int(min(pair)), int(max(pair))) for pair in pairs if pair[0] != pair[1]})


def signatures(descriptors: Descriptors, count: int) -> np.ndarray:
    """A VLAD vector for each photo, over words learned from this capture: nothing to download."""
    sample = np.vstack([descriptors[photo][::20] for photo in range(0, count, 1 + count // 100)])
    words = sample[:: 1 + len(sample) // _WORDS]
    if not len(words):
        return np.zeros((count, 1))

    def members(rows: np.ndarray) -> np.ndarray:
        return np.eye(len(words), dtype=np.float32)[:, (rows @ words.T).argmax(1)]

    for _ in range(8):
        words = unit_rows(members(sample) @ sample)
    vectors = np.empty((count, words.size), np.float32)
    for photo in range(count):
        rows = descriptors[photo]
        belongs = members(rows)
        vectors[photo] = unit_rows(belongs @ rows - belongs.sum(1)[:, None] * words).ravel()
    return unit_rows(vectors - vectors.mean(0))
