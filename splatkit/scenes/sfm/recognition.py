"""What kind of camera took a capture, told from its pictures, since metadata is often stripped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes import still
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.sfm.backend import colmap
from splatkit.scenes.sfm.photos import PhotoFacts, read_pixels

# From the axis to the rim of the circle, or else to the picture's corners.
_HALF_ANGLES = np.radians([50, 60, 70, 80, 90, 100, 110])
WIDEST_RAY = np.radians(86)  # COLMAP's fisheyes see nothing behind them.
_BARREL = 0.08


@dataclass(frozen=True)
class Looks:
    """What the photos of one folder and size show at a glance."""

    is_panorama: bool = False
    circle: still.Circle | None = None
    still: still.Still | None = None


def look_at(root: Path, facts: Mapping[str, PhotoFacts], options: SceneOptions) -> dict[str, Looks]:
    """By the photo's name."""
    groups, found = defaultdict(list), dict[str, Looks]()
    for name, photo in facts.items():
        groups[Path(name).parent, photo.size].append(name)

    def decode(name: str) -> np.ndarray:
        return facts[name].as_solved(read_pixels(root / name, still.THUMBNAIL_SIDE))

    for names in groups.values():
        thumbnails = still.thumbnails_of(names, decode)
        looks = _looks(root / names[0], thumbnails, options) if len(thumbnails) else Looks()
        found |= dict.fromkeys(names, looks)
        if options.mask_still and looks == Looks():
            backdrops = still.find_backdrops(names, decode)
            found |= {name: Looks(still=backdrop) for name, backdrop in backdrops.items()}
    return found


def _looks(first: Path, thumbnails: np.ndarray, options: SceneOptions) -> Looks:
    height, width = thumbnails.shape[1:3]
    if options.lens == "auto" and abs(width / height - 2) < 0.02:
        halves = np.array_split(thumbnails, 2, axis=2)
        if all(still.image_circle(half) for half in halves):
            remedy = "Stitch the capture with the camera's program, and export it as 360° (2:1)"
            raise InputError(first, "holds two fisheye circles side by side", remedy)
    if options.lens == "equirectangular" or (options.lens == "auto" and _wraps(thumbnails)):
        return Looks(True, None, still.find_riders(thumbnails) if options.mask_still else None)
    if options.lens != "pinhole" and (circle := still.image_circle(thumbnails)):
        return Looks(False, circle, still.find_rim(thumbnails))
    return Looks()


def _wraps(thumbnails: np.ndarray) -> bool:
    """Whether the right edge goes on in the left one. Video may be stretched to 16:9."""
    count, height, width, _ = thumbnails.shape
    if not (1.7 < width / height < 2.03 and width >= 32):
        return False
    columns = thumbnails[:, :, [0, -1, width // 12, -1 - width // 12]].astype(np.float32)
    if count >= 3:  # A plain backdrop or a black bar is alike at both edges, too.
        columns -= columns.mean(0)
    left, right, inner_left, inner_right = np.moveaxis(columns, 2, 0)
    apart = min(np.abs(left - inner_left).mean(), np.abs(right - inner_right).mean())
    return bool(np.abs(left - right).mean() < 0.5 * apart and min(left.std(), right.std()) > 3)


def bends_like_a_fisheye(camera: Any) -> bool:
    """Whether a solved SIMPLE_RADIAL camera draws its corners in by more than an ordinary lens."""
    focal, *_, radial = camera.params
    return bool(radial * (np.hypot(camera.width, camera.height) / (2 * focal)) ** 2 < -_BARREL)


def fisheye_circle(size: tuple[int, int], circle: still.Circle | None) -> np.ndarray:
    """Centre and radius in pixels. Where no circle shows, it is taken to touch the corners."""
    if circle:
        return size[0] * np.array([circle.x, circle.y, circle.radius])
    return np.array([*size, np.hypot(*size)]) / 2


def fisheye_camera(
    size: tuple[int, int],
    circle: still.Circle | None,
    matches: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Any:
    """The `pycolmap.Camera` whose angle of view explains the most of these matched pixels."""
    library = colmap()
    *centre, radius = fisheye_circle(size, circle)
    ransac = {
        "max_error": max(0.7, max(size) / 1000),
        "random_seed": 0,
        "min_num_trials": 30,
        "max_num_trials": 300,
    }

    def camera(half_angle: float) -> Any:
        params = [radius / half_angle, *centre, 0, 0]
        lens = library.Camera(model="RADIAL_FISHEYE", width=size[0], height=size[1], params=params)
        lens.has_prior_focal_length = True
        return lens

    def explained(lens: Any) -> int:
        fits = [library.estimate_relative_pose(lens, a, lens, b, ransac) for a, b in matches]
        return sum(fit["num_inliers"] for fit in fits if fit)

    scores = {angle: explained(camera(angle)) for angle in _HALF_ANGLES}
    # Of angles that the matches cannot tell apart, the one nearest to the commonest lens's.
    good = [angle for angle, score in scores.items() if score >= 0.99 * max(scores.values())]
    return camera(min(good, key=lambda angle: abs(angle - np.pi / 2)))
