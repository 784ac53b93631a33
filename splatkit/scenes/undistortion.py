"""Photos as pinholes would see them, since that is what the rasterizer draws.

An ordinary photo becomes one pinhole view of the same size, focal length and centre. A panorama or
a fisheye photo is cut into the faces of a cube.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from splatkit.core.lazy import torch
from splatkit.scenes.lens import Intrinsics

# Rows are a face's right, down and forward in the photo's axes. A photo's only face has no name.
_AXES = {
    "": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "front": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "right": ((0, 0, -1), (0, 1, 0), (1, 0, 0)),
    "back": ((-1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "left": ((0, 0, 1), (0, 1, 0), (-1, 0, 0)),
    "up": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "down": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
# Faces overlap: each sorts splats along its own axis, and would leave a seam where they just meet.
_FACE_REACH = math.tan(math.radians(47.5))
_SINGLE_REACH = math.tan(math.radians(56))  # Further out, a pinhole stretches pixels threefold.
_SMALLEST_SIDE = 16  # Room for SSIM's window.
_STRIP_PIXELS = 1 << 19  # Bounds the temporary arrays.
_PROBES = 65


@dataclass(frozen=True)
class Face:
    """A pinhole at a wide photo's centre. `has_gaps` if it sees more than the picture holds."""

    name: str
    pinhole: Intrinsics
    has_gaps: bool = True

    @property
    def rotation(self) -> np.ndarray:
        """3x3, from the photo's camera to the face's."""
        return np.array(_AXES[self.name], float)

    def directions(self, columns: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, ...]:
        """x, y and z [lines, columns] in the photo's axes, of rays whose own z is 1."""
        lens = self.pinhole
        own = (columns[None] - lens.cx) / lens.fx, (lines[:, None] - lens.cy) / lens.fy, 1
        return tuple(a * own[0] + b * own[1] + c for a, b, c in zip(*_AXES[self.name], strict=True))

    def resized(self, width: int, height: int) -> Face:
        return replace(self, pinhole=self.pinhole.resized(width, height))


def faces_of(lens: Intrinsics, picture: np.ndarray | None = None) -> list[Face]:
    """The pinholes that together see all of a wide photo, at the resolution of its middle.

    `picture` is a plane of any size over the photo, 0 where that shows nothing of the scene.
    """

    def shown(face: Face, probes: int) -> np.ndarray:
        across = np.linspace(0, face.pinhole.width, probes)
        rays = face.directions(across, across)
        seen = lens.sees(*rays)
        if picture is None:
            return seen
        u, v = (np.nan_to_num(position) for position in lens.project(*rays))
        rows = (v * picture.shape[0] / lens.height).clip(0, picture.shape[0] - 1)
        columns = (u * picture.shape[1] / lens.width).clip(0, picture.shape[1] - 1)
        return seen & (picture[rows.astype(int), columns.astype(int)] == 255)

    def square(name: str, reach: float) -> Face:
        focal = max(lens.fx, lens.fy)
        side = max(round(2 * reach * focal), _SMALLEST_SIDE)
        return Face(name, Intrinsics("PINHOLE", side, side, focal, focal, side / 2, side / 2))

    single = square("", _SINGLE_REACH)
    seen = shown(single, _PROBES)
    if seen.any() and not (seen[[0, -1]].any() or seen[:, [0, -1]].any()):
        return [_cropped(single, shown(single, 4 * _PROBES))]
    cube = [square(name, _FACE_REACH) for name in _AXES if name]
    coverage = {face: shown(face, 4 * _PROBES) for face in cube}
    # What lies only in a face's rim is in its neighbour too.
    rim = round(2 * _PROBES * (1 - 1 / _FACE_REACH**2))
    return [
        _cropped(face, seen) for face, seen in coverage.items() if seen[rim:-rim, rim:-rim].any()
    ]


def _cropped(face: Face, seen: np.ndarray) -> Face:
    """To the probes that are `seen`, and one more on each side."""
    lens, bounds = face.pinhole, []
    step = lens.width / (len(seen) - 1)
    for axis in (0, 1):
        first, last = np.flatnonzero(seen.any(axis))[[0, -1]]
        start = int(np.clip((first - 1) * step, 0, lens.width - _SMALLEST_SIDE))
        end = int(np.clip(np.ceil((last + 1) * step), start + _SMALLEST_SIDE, lens.width))
        bounds.append((start, end - start))
    (left, width), (top, height) = bounds
    pinhole = replace(lens, width=width, height=height, cx=lens.cx - left, cy=lens.cy - top)
    return Face(face.name, pinhole, has_gaps=not seen.all())


@dataclass(frozen=True, eq=False)
class Warp:
    """Resamples the `window` of a photo of `size`.

    `grid` [H, W, 2] is where each pixel comes from, -1 to 1; `valid` [H, W] whether it does.
    """

    size: tuple[int, int]
    window: tuple[slice, slice]
    grid: np.ndarray
    valid: np.ndarray
    mode: str

    def apply(self, pixels: np.ndarray, *, nearest: bool = False) -> np.ndarray:
        """[H, W] or [H, W, C] of the same type. Invalid pixels repeat the photo's edge."""
        height, width = self.valid.shape
        planes = pixels.reshape(*pixels.shape[:2], -1)[self.window].astype(np.float32)
        source = torch.from_numpy(planes).permute(2, 0, 1)[None]
        result = np.empty((height, width, planes.shape[2]), pixels.dtype)
        for rows in _strips(width, height):
            grid = torch.from_numpy(self.grid[rows])[None]
            # One image is sampled on one thread, so the thread count cannot change the result.
            sampled = torch.nn.functional.grid_sample(
                source, grid, "nearest" if nearest else self.mode, "border", align_corners=False
            )[0].numpy()
            if pixels.dtype == np.uint8:
                np.clip(sampled + 0.5, 0, 255, out=sampled)
            for channel, plane in enumerate(sampled):
                result[rows, :, channel] = plane
        return result.reshape(height, width, *pixels.shape[2:])


def _warp(lens: Intrinsics, face: Face) -> Warp:
    width, height = face.pinhole.width, face.pinhole.height
    grid, valid = np.empty((height, width, 2), np.float32), np.empty((height, width), bool)
    columns = np.arange(width, dtype=np.float32) + 0.5
    lines = np.arange(height, dtype=np.float32) + 0.5
    for rows in _strips(width, height):
        rays = face.directions(columns, lines[rows])
        grid[rows, :, 0], grid[rows, :, 1] = map(np.nan_to_num, lens.project(*rays))
        valid[rows] = lens.sees(*rays)
    window = [slice(None), slice(None)]
    for axis, side in enumerate((lens.width, lens.height)):
        position, start, end = grid[..., axis].clip(0, side), 0, side
        if face.name:  # It needs only a part of what may be a very large photo.
            start, end = max(int(position.min()) - 1, 0), min(int(position.max()) + 2, side)
            window[1 - axis] = slice(start, end)
        grid[..., axis] = (position - start) * (2 / (end - start)) - 1
    # Towards its edges a face magnifies the photo, which shows a blur.
    mode = "bilinear" if face.pinhole is lens else "bicubic"
    return Warp((lens.width, lens.height), (window[0], window[1]), grid, valid, mode)


_face_warp = functools.lru_cache(maxsize=12)(_warp)
_photo_warp = functools.lru_cache(maxsize=4)(_warp)


def warp_for(lens: Intrinsics, face: Face | None = None) -> Warp:
    return _face_warp(lens, face) if face else _photo_warp(lens, Face("", lens))


@functools.lru_cache(maxsize=256)
def valid_share(lens: Intrinsics) -> float:
    """Roughly what share of the pinhole view the photo covers. 1 only if it covers the edges."""
    across = (np.linspace(0.5, side - 0.5, _PROBES) for side in (lens.width, lens.height))
    return float(lens.sees(*Face("", lens).directions(*across)).mean())


def _strips(width: int, height: int) -> list[slice]:
    step = max(1, _STRIP_PIXELS // width)
    return [slice(start, start + step) for start in range(0, height, step)]
