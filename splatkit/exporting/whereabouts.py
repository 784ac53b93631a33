"""Telling the user when a file that may be shared shows where on Earth it was taken."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians

# Map coordinates put a scene many times its own size from the origin, and kilometres at least.
_LEAST_DISTANCE, _LEAST_SPREADS = 1e4, 10
_MOST_POINTS = 10_000


def map_position(points: ArrayLike, offset: ArrayLike = (0, 0, 0)) -> np.ndarray | None:
    """The middle of `points` [N, 3], if their coordinates seem to be a map's or the Earth's."""
    points = np.asarray(points)
    points = points[:: len(points) // _MOST_POINTS + 1].astype(float) + np.asarray(offset)
    if not len(points := points[np.isfinite(points).all(1)]):
        return None
    middle = np.median(points, 0)
    spread = np.median(np.linalg.norm(points - middle, axis=1))
    is_far = np.linalg.norm(middle) > max(_LEAST_DISTANCE, _LEAST_SPREADS * spread)
    return middle if is_far else None


def say_place(path: Path, how: str, remedy: str = "") -> None:
    log.warning(f"{path} gives away where on Earth it was taken: {how}. {remedy}".rstrip())


def check_coordinates(path: Path, position: np.ndarray | None, remedy: str = "") -> bool:
    """Says so if there is a `map_position`, and returns whether there is."""
    if position is not None:
        numbers = " ".join(f"{value:.0f}" for value in position)
        say_place(path, f"it is in map coordinates, about {numbers}", remedy)
    return position is not None


def check_model(path: Path, model: Gaussians) -> bool:
    """`check_coordinates` for the model that `path` holds."""
    centres = model[:: len(model) // _MOST_POINTS + 1].means.detach().cpu().double().numpy()
    position = map_position(model.survey.calibrated(centres + model.offset))
    if position is None:
        # The record of a calibration leads back to the capture's coordinates.
        was_on_map = map_position(centres, model.offset) is not None
        if is_named := bool(model.crs or model.map_comments or was_on_map):
            say_place(path, "it keeps geo-referencing comments", "Any --move drops them.")
        return is_named
    move = " ".join(str(-round(value)) for value in position)
    return check_coordinates(path, position, f"To hide that, export it with --move {move}.")
