"""Writing PlayCanvas's streamed SOG: files of rows, and an index that finds them by a tree.

The tree's leaves share out the scene. Each has one range of rows for each level of detail, of which
a viewer draws one. Level 0 is the finest.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.files import atomic_path, partial_path
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import morton_order, quaternion_to_matrix
from splatkit.core.transforms import merge
from splatkit.formats.comments import to_comments
from splatkit.formats.sog.bundle import META
from splatkit.formats.sog.writer import write_sog_chunk

_OWN_FILE = re.compile(r'"(lod-[0-9a-f]{8})/0_0/meta\.json"')


@dataclass
class _Leaf:
    """`box` is the negated low corner and then the high one, so that a union is a maximum."""

    box: np.ndarray = field(default_factory=lambda: np.full(6, -np.inf))
    lods: dict[int, dict[str, int]] = field(default_factory=dict)


@dataclass
class _Level:
    """`waiting` are the leaves' rows for the file that is being filled."""

    file_rows: int
    rows: int = 0
    bytes: int = 0
    files: int = 0
    waiting: list[tuple[_Leaf, Gaussians]] = field(default_factory=list)


class StreamedWriter:
    """Takes each level's leaves in rising order, and holds at most one file's rows for each.

    Attributes:
        kind: a model whose attributes the index gets.
    """

    def __init__(self, folder: Path, kind: Gaussians, file_rows: Sequence[int]) -> None:
        self.levels = [_Level(rows) for rows in file_rows]
        self.kind, self.environment, self.environment_bytes = kind, kind[:0], 0
        self._folder, self._names = folder, list[str]()
        self._leaves: dict[int, _Leaf] = defaultdict(_Leaf)

    def add(self, level: int, model: Gaussians, leaves: Tensor) -> None:
        """Whole leaves: `leaves` [N] gives each row's. Neighbours in number should be near."""
        order = leaves.argsort(stable=True)
        numbers, sizes = leaves[order].unique_consecutive(return_counts=True)
        own = self.levels[level]
        for number, rows in zip(numbers.tolist(), order.split(sizes.tolist()), strict=True):
            part, leaf = model[rows[morton_order(model.means[rows])]], self._leaves[number]
            if sum(len(each) for _, each in own.waiting) + len(part) > own.file_rows:
                self._flush(level)
            leaf.box = np.maximum(leaf.box, _box(part))
            own.waiting.append((leaf, part))
            own.rows += len(part)

    def add_environment(self, model: Gaussians) -> None:
        """What is always drawn, such as the sky."""
        self.environment = model
        self.environment_bytes = self._write(model[morton_order(model.means)], "env")

    def finish(self, home: str) -> dict[str, Any]:
        """Writes the last files. Returns the index, for when their folder is named `home`."""
        for level in range(len(self.levels)):
            self._flush(level)
        counts = [level.rows for level in self.levels]
        index: dict[str, Any] = {"version": 1, "asset": {"generator": "splatkit"}}
        index |= {"lodLevels": len(counts), "count": sum(counts), "counts": counts}
        if self.kind.antialiased:
            index["model"] = "antialiased"
        if comments := to_comments(self.kind):
            index["comments"] = comments
        if len(self.environment):
            index["environment"] = f"{home}/env/{META}"
        index["filenames"] = [f"{home}/{name}/{META}" for name in self._names]
        return index | {"tree": _tree([leaf for _, leaf in sorted(self._leaves.items())])}

    def _flush(self, level: int) -> None:
        own, offset = self.levels[level], 0
        if not own.waiting:
            return
        for leaf, part in own.waiting:
            leaf.lods[level] = {"file": len(self._names), "offset": offset, "count": len(part)}
            offset += len(part)
        self._names.append(f"{level}_{own.files}")
        own.bytes += self._write(merge([part for _, part in own.waiting]), self._names[-1])
        own.files, own.waiting = own.files + 1, []

    def _write(self, model: Gaussians, name: str) -> int:
        # All else is said once, in the index.
        bare = Gaussians.from_columns(model.columns(), antialiased=model.antialiased)
        return write_sog_chunk(bare, self._folder / name)


@contextmanager
def writing_streamed(
    path: Path, kind: Gaussians, file_rows: Sequence[int]
) -> Iterator[StreamedWriter]:
    """Write the index `path`. A file has at most `file_rows[level]` rows, or else one leaf.

    The files go into a folder of a new name beside it, and the index is replaced last. So neither a
    crash nor a browser's cache can mix two exports. The folder of the replaced index is deleted.
    """
    home, replaced = f"lod-{secrets.token_hex(4)}", None
    with suppress(OSError):
        replaced = _OWN_FILE.search(path.read_text("utf-8", errors="replace"))
    with atomic_path(path) as index, partial_path(path.parent) as folder:
        yield (writer := StreamedWriter(folder, kind, file_rows))
        index.write_text(json.dumps(writer.finish(home), separators=(",", ":")), "utf-8")
        _sync(folder)
        folder.rename(path.parent / home)
    if replaced:
        shutil.rmtree(path.parent / replaced[1], ignore_errors=True)


def _sync(folder: Path) -> None:
    """The files must be on the disk before the index that names them is."""
    for file in folder.glob("*/*"):
        with file.open("rb+") as written:
            os.fsync(written.fileno())


def _box(model: Gaussians) -> np.ndarray:
    """Around each Gaussian's own box of one deviation."""
    reach = (quaternion_to_matrix(model.quaternions).abs() * model.scales[:, None]).sum(2)
    return torch.cat([reach - model.means, reach + model.means], 1).amax(0).numpy()


def _tree(leaves: Sequence[_Leaf]) -> dict[str, Any]:
    """Keeps their order, and splits it where the two halves' boxes are smallest."""
    boxes = np.stack([leaf.box for leaf in leaves])
    corners = [float(f"{value:.7g}") for value in boxes.max(0) * np.repeat([-1, 1], 3)]
    node = {"bound": {"min": corners[:3], "max": corners[3:]}}
    if len(leaves) == 1:
        return node | {"lods": dict(sorted(leaves[0].lods.items()))}
    counts = np.arange(1, len(leaves))
    before = np.maximum.accumulate(boxes[:-1]).sum(1)
    after = np.maximum.accumulate(boxes[:0:-1]).sum(1)[::-1]
    margin = len(counts) // 4  # Keeps the tree shallow.
    costs = (before * counts + after * counts[::-1])[margin : len(counts) - margin]
    middle = 1 + margin + int(costs.argmin())
    return node | {"children": [_tree(leaves[:middle]), _tree(leaves[middle:])]}
