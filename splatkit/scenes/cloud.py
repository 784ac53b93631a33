"""Seed points from a PLY point cloud of any size."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.ply_file import open_ply
from splatkit.scenes.finder import files_in

_COLOR_NAMES = (
    ("red", "green", "blue"),
    ("r", "g", "b"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
)


def thinned_rows(count: int, most: int) -> np.ndarray:
    """Sorted indices: one at random from each of `most` equal runs, so scan lines do not alias."""
    if count <= most:
        return np.arange(count)
    edges = np.arange(most + 1, dtype=np.int64) * count // most
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


class Cloud:
    """A point cloud that is read a block at a time."""

    def __init__(self, path: Path) -> None:
        self._ply = open_ply(path)
        vertices = self._ply.elements.get("vertex")
        if vertices is None or not {"x", "y", "z"} <= set(vertices.names):
            raise InputError(path, "has no vertices with x, y and z", "Pass a point cloud")
        self.count, self._brightest = vertices.count, 0.0
        self._channels = next((n for n in _COLOR_NAMES if set(n) <= set(vertices.names)), ())
        self._is_float = not self._channels or vertices.dtype[self._channels[0]].kind == "f"

    def blocks(self, wanted: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Float64 positions and colours as stored, [N, 6]: all, or those at sorted indices."""
        for start, block in self._ply.blocks("vertex"):
            if wanted is not None:
                inside = slice(*np.searchsorted(wanted, (start, start + len(block))))
                block = block[wanted[inside] - start]
            rows = np.full((len(block), 6), np.nan)
            with np.errstate(invalid="ignore"):
                for column, name in enumerate(("x", "y", "z", *self._channels)):
                    rows[:, column] = block[name]
            self._brightest = np.fmax.reduce(rows[:, 3:], None, initial=self._brightest)
            yield rows

    def unit_colors(self, colors: np.ndarray) -> np.ndarray:
        """Stored colours from 0 to 1, once all blocks have been read."""
        # Scanners put 8-bit values in 16-bit fields and in floats, so the values decide.
        brightest = self._brightest
        white = 65535 if brightest > 255 else 1 if self._is_float and brightest < 2 else 255
        return np.nan_to_num(colors / white, nan=0.5).clip(0, 1)


def read_cloud(path: Path, most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """At most `most` positions in float64, their colours from 0 to 1, and the file's count."""
    cloud = Cloud(path)
    wanted = thinned_rows(cloud.count, most)
    table, filled = np.empty((len(wanted), 6)), 0
    for rows in cloud.blocks(wanted):
        table[filled : filled + len(rows)] = rows
        filled += len(rows)
    return table[:, :3].copy(), cloud.unit_colors(table[:, 3:]), cloud.count


def only_cloud_in(folder: Path) -> Path | None:
    """The folder's point cloud, if it has just one. Trained splats do not count."""
    clouds = []
    for name, path in files_in(folder).items():
        with suppress(InputError):
            if name.endswith(".ply") and path.is_file():
                vertices = open_ply(path).elements.get("vertex")
                if vertices and "x" in vertices.names and "opacity" not in vertices.names:
                    clouds.append(path)
    return clouds[0] if len(clouds) == 1 else None
