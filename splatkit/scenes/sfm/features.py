"""SIFT features, which photos to match with which, and matching them.

Beyond a few photos, the work grows only with their number.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial import KDTree

from splatkit.scenes.sfm.backend import colmap

_RATIO = 0.8
_MAX_DISTANCE = 0.7
Pair = tuple[int, int]
_EXHAUSTIVE_PHOTOS = 30
_PHOTO_STEPS = (1, 2, 3)
_VIDEO_STEPS = (1, 2, 3, 4, 6, 9)
_NEIGHBOURS = 10
_WORDS = 48
_POSED_NEIGHBOURS = 4
_POSED_CANDIDATES = 60


def detect(rgb: np.ndarray, megapixels: float, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 2] (pixel centres at +0.5) and descriptors [N, 128] in an 8-bit image.

    The search runs at `megapixels`, or at twice the image's size if that is less.
    """
    height, width = rgb.shape[:2]
    zoom = min(2, math.sqrt(1e6 * megapixels / (width * height)))
    size = max(round(zoom * width), 16), max(round(zoom * height), 16)
    resized = np.array(Image.fromarray(rgb).convert("L").resize(size, Image.Resampling.BICUBIC))
    library = colmap()
    sift = {"first_octave": 0, "peak_threshold": 0.004, "max_num_features": limit}
    options = library.FeatureExtractionOptions(sift=sift, max_image_size=max(size))
    extractor = library.FeatureExtractor.create(options, library.Device.cpu)
    keypoints, descriptors = extractor.extract_from_uint8_array(resized)
    shapes = library.keypoints_to_matrix(keypoints).reshape(-1, 4)
    largest = np.argsort(-shapes[:, 2], kind="stable")[:limit]
    positions = shapes[largest, :2] * (width / size[0], height / size[1])
    return positions, np.array(descriptors.data).reshape(-1, 128)[largest]


def sample(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    x, y = np.minimum(positions.astype(int), (image.shape[1] - 1, image.shape[0] - 1)).T
    return image[y, x]


def unit_rows(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


class Descriptors:
    """The descriptors of many photos, on disk so that memory does not grow with their number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __setitem__(self, photo: int, descriptors: np.ndarray) -> None:
        descriptors.tofile(self._folder / f"{photo}.sift")

    def __getitem__(self, photo: int) -> np.ndarray:
        return unit_rows(np.fromfile(self._folder / f"{photo}.sift", np.uint8).reshape(-1, 128))

    def match(self, pair: tuple[int, int]) -> np.ndarray:
        """Index pairs [M, 2] of features that are each other's nearest, and clearly so."""
        first, second = self[pair[0]], self[pair[1]]
        if min(len(first), len(second)) < 2:
            return np.zeros((0, 2), np.uint32)
        similarity = (torch.from_numpy(first) @ torch.from_numpy(second).T).numpy()
        rows, nearest = np.arange(len(first)), similarity.argmax(1)
        best = similarity[rows, nearest]
        mutual = best >= similarity.max(0)[nearest]
        similarity[rows, nearest] = 0
        distance, runner_up = np.arccos(np.minimum([best, similarity.max(1)], 1))
        clear = mutual & (distance < _RATIO * runner_up) & (distance < _MAX_DISTANCE)
        return np.column_stack([rows, nearest])[clear].astype(np.uint32)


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
