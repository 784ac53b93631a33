"""Sorting more rows than memory holds into compact regions of space.

A sample of the rows gives a k-d tree, each row is appended to its leaf's file, and a file that is
still too large is sorted in turn. One level serves about 180 times what memory holds.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from splatkit.core.files import WriteError
from splatkit.placements.paged.cutting import widest_axis

# Starts again from the first row on each call. Rows are float32, with x, y and z first.
Source = Callable[[], Iterator[np.ndarray]]

_MOST_LEVELS = 8
_SAMPLES_PER_LEAF = 512
_AIMED_FILL = 0.7


def sorted_regions(source: Source, count: int, most: int, folder: Path) -> Iterator[np.ndarray]:
    """All rows, at most `most` at a time. There are no more than `count`. `folder` is scratch."""
    if count <= most:
        yield from _batches(source(), most)
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        levels = min(_MOST_LEVELS, math.ceil(math.log2(count / (_AIMED_FILL * most))))
        sample = _sample(source, count / (_SAMPLES_PER_LEAF << levels))
        if not len(sample):
            return
        counts = _distribute(source, _tree(sample[:, :3], levels), most, folder)
        for leaf in np.flatnonzero(counts).tolist():
            path, inside = folder / f"{leaf}.rows", int(counts[leaf])
            rows = partial(_read, path, sample.shape[1], most)
            # No plane can part rows that all lie in one place.
            stuck = inside == counts.sum()
            yield from rows() if stuck else sorted_regions(rows, inside, most, folder / str(leaf))
            path.unlink()
    except OSError as error:
        raise WriteError(folder, error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sample(source: Source, stride: float) -> np.ndarray:
    random = np.random.default_rng(0)
    picked = [
        rows[random.integers(len(rows), size=math.ceil(len(rows) / max(1, stride)))]
        for rows in source()
        if len(rows)
    ]
    return np.concatenate(picked) if picked else np.empty(0)


def _tree(points: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """The axis and the place of each node's plane. Node n has the children 2n and 2n + 1."""
    axes, planes = np.zeros(1 << levels, np.intp), np.zeros(1 << levels, np.float32)
    inside = {1: np.nan_to_num(points, posinf=0, neginf=0)}
    for node in range(1, 1 << levels):
        own = inside.pop(node)
        if len(own):
            axes[node] = widest_axis(own.T)
            planes[node] = np.median(own[:, axes[node]])
        above = own[:, axes[node]] > planes[node]
        inside[2 * node], inside[2 * node + 1] = own[~above], own[above]
    return axes, planes


def _distribute(
    source: Source, tree: tuple[np.ndarray, np.ndarray], most: int, folder: Path
) -> np.ndarray:
    """Returns the count of rows in each leaf's file."""
    axes, planes = tree
    counts = np.zeros(len(axes), np.int64)
    for rows in _batches(source(), most):
        nodes, starts = np.ones(len(rows), np.intp), np.arange(len(rows)) * rows.shape[1]
        while nodes[0] < len(axes):
            nodes = 2 * nodes + (rows.take(starts + axes.take(nodes)) > planes.take(nodes))
        leaves = (nodes - len(axes)).astype(np.uint8)
        sizes = np.bincount(leaves, minlength=len(axes))
        ordered = rows.take(np.argsort(leaves, kind="stable"), axis=0)
        for leaf, own in enumerate(np.split(ordered, sizes.cumsum()[:-1])):
            if len(own):
                with (folder / f"{leaf}.rows").open("ab") as file:
                    file.write(own.data)
        counts += sizes
    return counts


def _read(path: Path, width: int, most: int) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(numbers := np.fromfile(file, np.float32, most * width)):
            yield numbers.reshape(-1, width)


def _batches(pieces: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same rows, `size` at a time but for the last."""
    held, count = [], 0
    for piece in pieces:
        while len(piece):
            held.append(piece[: size - count])
            count, piece = count + len(held[-1]), piece[size - count :]
            if count == size:
                batch, held, count = np.concatenate(held), [], 0
                yield batch
    if held:
        yield np.concatenate(held)
