"""A capture of any size for the benchmark: one survey of `synth city`, repeated on a grid.

Every copy shows a camera the same number of Gaussians, so that models of different sizes can be
compared at one working set.
"""

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from splatkit.core.ply_file import ply_header
from splatkit.scenes.synth import generate_scene, sample_surfaces

VIEWS = 225
_SPACING = 600.0  # Metres between copies, which is more than a camera sees past its own.
_SURFACE_POINTS = 1_000_000
_JITTER = 0.2
_POINT = np.dtype([(axis, "<f4") for axis in "xyz"])


class Town:
    def __init__(self, folder: Path, width: int) -> None:
        """The survey is generated into `folder` once."""
        self._tile, surfaces = folder / "tile", folder / "surfaces.npy"
        if not self._tile.exists():
            generate_scene("city", self._tile, views=VIEWS, width=width, layout="nerfstudio")
        if not surfaces.exists():
            np.save(surfaces, sample_surfaces(self._tile, _SURFACE_POINTS).astype(np.float32))
        self._surfaces = np.load(surfaces)

    def points(self, count: int) -> np.ndarray:
        """Near the surfaces of one copy."""
        noise = np.random.default_rng(0).standard_normal((count, 3), np.float32)
        return np.resize(self._surfaces, (count, 3)) + _JITTER * noise

    def write(self, out: Path, tiles: int, surveyed: int, points_per_tile: int) -> float:
        """A capture with photos of the first `surveyed` copies. Returns the cameras' extent."""
        shutil.rmtree(out, ignore_errors=True)
        content = json.loads((self._tile / "transforms.json").read_text())
        frames, positions = [], []
        for number, shift in enumerate(shifts(tiles)[:surveyed]):
            (out / f"images/{number:04}").mkdir(parents=True)
            for frame in content["frames"]:
                name = f"images/{number:04}/{Path(frame['file_path']).name}"
                os.link(self._tile / frame["file_path"], out / name)
                pose = np.array(frame["transform_matrix"])
                pose[:3, 3] += shift
                frames.append(frame | {"file_path": name, "transform_matrix": pose.tolist()})
                positions.append(pose[:3, 3])
        content |= {"frames": frames, "ply_file_path": "points.ply"}
        (out / "transforms.json").write_text(json.dumps(content))
        with (out / "points.ply").open("wb") as file:
            file.write(ply_header([("vertex", tiles * points_per_tile, _POINT)], []))
            file.writelines(self._copies(tiles, points_per_tile))
        return 1.1 * float(np.linalg.norm(positions - np.mean(positions, 0), axis=1).max())

    def _copies(self, tiles: int, count: int) -> Iterator[memoryview]:
        points = self.points(count)
        return ((points + shift).data for shift in shifts(tiles))


def shifts(tiles: int) -> np.ndarray:
    rows, columns = np.divmod(np.arange(tiles), math.ceil(math.sqrt(tiles)))
    return (_SPACING * np.stack([columns, rows, 0 * rows], 1)).astype(np.float32)
