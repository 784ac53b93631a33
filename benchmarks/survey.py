"""How well the orthophoto and the height map of a generated town are placed.

    splatkit synth city data/town --views 49 --shift 500000 5000000 300
    splatkit train --scene data/town --out runs/town --steps 2500 --max-gaussians 100000
    python benchmarks/survey.py runs/town data/town [FLAGS OF splatkit export]

The files are read with GDAL, through rasterio, and the true town is traced straight down at
the place that GDAL gives each pixel. Every patch that the map covers is then aligned with the
truth by correlation, so a wrong scale or turn shows as well as a shift. Exits with 1 if more than
one patch in twenty is off by a pixel.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from numpy.lib.stride_tricks import sliding_window_view

from splatkit.cli.main import main as splatkit
from splatkit.scenes.synth.truth import TRUTH_FILE, read_recipe

PATCH, REACH = 64, 6  # Pixels.
ABOVE_THE_TOWN = 100


def traced(scene: Path, transform, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The true brightness and height at the middle of each pixel."""
    recipe = read_recipe(scene / TRUTH_FILE)
    rows, columns = np.indices(shape).reshape(2, -1) + 0.5
    places = np.column_stack([*(transform * (columns, rows)), 0 * rows])
    origins = ((places - recipe.shift) / recipe.scale).T.astype(np.float32)
    origins[2] = ABOVE_THE_TOWN
    hits = recipe.world().shade(origins, np.zeros_like(origins) + np.float32([[0], [0], [-1]]))
    heights = (ABOVE_THE_TOWN - hits.distance) * recipe.scale + recipe.shift[2]
    return (hits.colour.clip(0) ** (1 / 2.2)).mean(0).reshape(shape), heights.reshape(shape)


def misplacement(patch: np.ndarray, around: np.ndarray) -> np.ndarray:
    """The shift, to a fraction of a pixel, at which `patch` best matches the larger `around`."""
    windows = sliding_window_view(around, patch.shape)
    scores = (windows * (patch - patch.mean())).sum((2, 3)) / windows.std((2, 3))
    row, column = np.clip(np.unravel_index(scores.argmax(), scores.shape), 1, 2 * REACH - 1)
    lines = np.array([scores[row - 1 : row + 2, column], scores[row, column - 1 : column + 2]])
    before, peak, after = lines.T
    return (row, column) + (before - after) / (2 * (before - 2 * peak + after)) - REACH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("scene", type=Path)
    options, flags = parser.parse_known_args()
    maps = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in [], ["--map.heights"]:
            command = "export", options.model, f"{folder}/map.tif", "--scene", str(options.scene)
            if status := splatkit([*command, *kind, *flags]):
                return status
            with rasterio.open(f"{folder}/map.tif") as file:
                maps.append(file.read())
                transform = file.transform
    photo, (heights,) = maps
    brightness, true_heights = traced(options.scene, transform, heights.shape)

    shifts = []
    for top in range(REACH, heights.shape[0] - PATCH - REACH, PATCH):
        for left in range(REACH, heights.shape[1] - PATCH - REACH, PATCH):
            patch = photo[:, top : top + PATCH, left : left + PATCH]
            around = brightness[top - REACH :, left - REACH :][
                : PATCH + 2 * REACH, : PATCH + 2 * REACH
            ]
            if patch[3].all():
                shifts.append(misplacement(patch[:3].mean(0), around))
    misses, errors = np.linalg.norm(shifts, axis=1), heights - true_heights
    print(
        f"{len(misses)} patches are off by {np.median(misses):.2f} px (median), "
        f"{np.quantile(misses, 0.95):.2f} px (95%) and {misses.max():.2f} px at most; "
        f"the whole map by {np.linalg.norm(np.median(shifts, axis=0)):.2f} px."
    )
    median, most = np.nanquantile(np.abs(errors), [0.5, 0.9])
    bias = np.nanmedian(errors)
    print(f"Heights are off by {median:.2f} (median) and {most:.2f} (90%); bias {bias:+.2f}.")
    return int(np.quantile(misses, 0.95) > 1)


if __name__ == "__main__":
    sys.exit(main())
