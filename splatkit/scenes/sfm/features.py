"""SIFT features, which photos to match with which, and matching them.

Beyond a few photos, the work grows only with their number.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from splatkit.core.lazy import torch
from splatkit.scenes.sfm.backend import colmap

PEAK_THRESHOLD = 0.004
_RATIO = 0.8
_MAX_DISTANCE = 0.7
_BLOCK = 128  # Rows of similarities that stay in the cache.
Pair = tuple[int, int]
_WORDS = 48
_POSED_NEIGHBOURS = 4
_POSED_CANDIDATES = 60


def detect(
    rgb: np.ndarray, megapixels: float, limit: int, masks: Sequence[np.ndarray] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 2] (pixel centres at +0.5) and descriptors [N, 128] in an 8-bit image.

    None is kept in the black of one of `masks`, which may have any size.
    """
    height, width = rgb.shape[:2]
    size = searched_size((width, height), megapixels)
    resized = np.array(Image.fromarray(rgb).convert("L").resize(size, Image.Resampling.BICUBIC))
    library = colmap()
    sift = {
        "first_octave": 0,
        "peak_threshold": PEAK_THRESHOLD,
        "max_num_features": 4 * limit if masks else limit,
    }
    options = library.FeatureExtractionOptions(sift=sift, max_image_size=max(size))
    extractor = library.FeatureExtractor.create(options, library.Device.cpu)
    keypoints, descriptors = extractor.extract_from_uint8_array(resized)
    shapes = library.keypoints_to_matrix(keypoints).reshape(-1, 4)
    largest = np.argsort(-shapes[:, 2], kind="stable")
    for mask in masks:
        largest = largest[sample(mask, shapes[largest, :2] / size * mask.shape[::-1]) > 127]
    largest = largest[:limit]
    positions = shapes[largest, :2] * (width / size[0], height / size[1])
    return positions, np.array(descriptors.data).reshape(-1, 128)[largest]


def searched_size(size: tuple[int, int], megapixels: float) -> tuple[int, int]:
    """Of `megapixels`, or twice the image's size if that is less."""
    zoom = min(2, math.sqrt(1e6 * megapixels / math.prod(size)))
    return max(round(zoom * size[0]), 16), max(round(zoom * size[1]), 16)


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
        rows, nearest = np.arange(len(first)), np.empty(len(first), int)
        best, second_best = np.empty((2, len(first)), np.float32)
        rivals = np.zeros(len(second), np.float32)
        for start in range(0, len(first), _BLOCK):
            block = slice(start, start + _BLOCK)
            similarity = (torch.from_numpy(first[block]) @ torch.from_numpy(second).T).numpy()
            np.maximum(rivals, similarity.max(0), out=rivals)
            nearest[block] = similarity.argmax(1)
            winners = rows[block] - start, nearest[block]
            best[block], similarity[winners] = similarity[winners], 0
            second_best[block] = similarity.max(1)
        mutual = best >= rivals[nearest]
        distance, runner_up = np.arccos(np.minimum([best, second_best], 1))
        clear = mutual & (distance < _RATIO * runner_up) & (distance < _MAX_DISTANCE)
        return np.column_stack([rows, nearest])[clear].astype(np.uint32)


@dataclass(frozen=True)
class Pairing:
    """Which photos are matched: all pairs of a few, and else for each photo some others.

    Attributes:
        steps: How far after it those are that were taken in a row with it.
        alike: How many of the rest that look most alike. They close loops.
        nearby: How many of the rest that GPS puts nearest.
    """

    exhaustive: int
    steps: tuple[int, ...]
    alike: int
    nearby: int

    def pairs(self, looks: np.ndarray, places: np.ndarray) -> list[Pair]:
        """For the photos' `signatures`, and their places [N, 2] in metres, NaN where unknown."""
        count = len(places)
        if count <= self.exhaustive:
            return list(combinations(range(count), 2))
        pairs = [(first, first + step) for step in self.steps for first in range(count - step)]
        for photo in range(count):
            rest = np.flatnonzero(np.abs(np.arange(count) - photo) > max(self.steps))
            gaps = np.linalg.norm(places[rest] - places[photo], axis=1)
            for costs, most in ((-(looks @ looks[photo])[rest], self.alike), (gaps, self.nearby)):
                best = np.argsort(costs, kind="stable")[:most]
                pairs += [(photo, other) for other in rest[best[np.isfinite(costs[best])]]]
        return _distinct(pairs)


def posed_pairs(centres: np.ndarray, forwards: np.ndarray) -> list[Pair]:
    """For each camera, a few near ones that look the same way from far enough apart."""
    count = min(len(centres), _POSED_CANDIDATES)
    gaps, candidates = map(np.asarray, scipy.spatial.KDTree(centres).query(centres, count))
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
