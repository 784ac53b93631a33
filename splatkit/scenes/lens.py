"""COLMAP's lens models, which every layout's intrinsics are expressed in, and undistortion.

A photo is resampled as a pinhole of the same size, focal length and centre would see it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

import numpy as np
import torch

Values = np.ndarray | float

# In the order of COLMAP's ids: the number of focal lengths, and of coefficients after cx and cy.
MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "OPENCV_FISHEYE": (2, 4),
    "FULL_OPENCV": (2, 8),
    "FOV": (2, 1),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "THIN_PRISM_FISHEYE": (2, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12),
    "SIMPLE_DIVISION": (1, 1),
    "DIVISION": (2, 1),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "EUCM": (2, 2),
}
# What Metashape, OpenSfM and nerfstudio can say and COLMAP cannot. BROWN_FISHEYE has them too.
BROWN_TERMS = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "p3", "p4", "s0", "s1", "s2", "s3")
_STRIP_PIXELS = 1 << 19  # Bounds the temporary arrays.
_PROBES = 65


@dataclass(frozen=True)
class Intrinsics:
    """A lens and the image size it was calibrated at. Pixel centres lie at +0.5.

    `skew` adds that many pixels to x per unit of distorted y. `model` is one of MODELS, BROWN
    or BROWN_FISHEYE; any other names a lens that cannot be used.
    """

    model: str
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    coefficients: tuple[float, ...] = ()
    skew: float = 0.0

    @classmethod
    def from_colmap(
        cls, model: str, width: int, height: int, values: Sequence[float]
    ) -> Intrinsics:
        if model not in MODELS:
            return cls.unusable(model, width, height)
        focals, expected = MODELS[model][0], parameter_count(model)
        if len(values) != expected:
            raise ValueError(f"{model} takes {expected} parameters, but {len(values)} are given")
        cx, cy, *coefficients = values[focals:]
        return cls(model, width, height, values[0], values[focals - 1], cx, cy, tuple(coefficients))

    @classmethod
    def brown(
        cls,
        size: tuple[int, int],
        focal: tuple[float, float],
        centre: tuple[float, float],
        terms: Mapping[str, float],
        *,
        fisheye: bool = False,
        skew: float = 0.0,
    ) -> Intrinsics:
        """A lens from some of BROWN_TERMS, with p1 and p2 as OpenCV orders them."""
        values = tuple(terms.get(term, 0.0) for term in BROWN_TERMS)
        if not (fisheye or skew or any(values)):
            return cls("PINHOLE", *size, *focal, *centre)
        return cls("BROWN_FISHEYE" if fisheye else "BROWN", *size, *focal, *centre, values, skew)

    @classmethod
    def unusable(cls, model: str, width: int = 1, height: int = 1) -> Intrinsics:
        return cls(model, width, height, 1.0, 1.0, 0.0, 0.0)

    @property
    def matrix(self) -> np.ndarray:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def is_usable(self) -> bool:
        return self.model in MODELS or self.model in ("BROWN", "BROWN_FISHEYE")

    @property
    def is_pinhole(self) -> bool:
        bends = self.coefficients[:1] if self.model == "EUCM" else self.coefficients
        return self.is_usable and not ("FISHEYE" in self.model or any(bends) or self.skew)

    def resized(self, width: int, height: int) -> Intrinsics:
        x, y = width / self.width, height / self.height
        scaled = replace(self, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)
        return replace(scaled, width=width, height=height, skew=self.skew * x)

    def project(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pixel at which the ray (x, y, 1) lands."""
        with np.errstate(all="ignore"):
            x, y = _distort(self.model, self.coefficients, x, y)
            return self.fx * x + self.skew * y + self.cx, self.fy * y + self.cy


def parameter_count(model: str) -> int:
    return sum(MODELS[model]) + 2


def _distort(
    model: str, k: tuple[float, ...], x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    r2 = x * x + y * y
    if "FISHEYE" in model:
        radius = np.maximum(np.sqrt(r2), 1e-12)
        angle = np.arctan(radius)
        x, y, r2 = x * (angle / radius), y * (angle / radius), angle * angle

    if model.startswith("BROWN"):
        tangential = _series(r2, k[8:10])
        u, v = _brown(x, y, r2, _series(r2, k[:6]), k[6] * tangential, k[7] * tangential)
        return u + (_series(r2, k[10:12]) - 1), v + (_series(r2, k[12:]) - 1)
    if model == "OPENCV":
        return _brown(x, y, r2, _series(r2, k[:2]), k[2], k[3])
    if model == "FULL_OPENCV":
        return _brown(x, y, r2, _series(r2, (*k[:2], k[4])) / _series(r2, k[5:]), k[2], k[3])
    if model == "THIN_PRISM_FISHEYE":
        u, v = _brown(x, y, r2, _series(r2, k[:2] + k[4:6]), k[2], k[3])
        return u + k[6] * r2, v + k[7] * r2
    if model == "RAD_TAN_THIN_PRISM_FISHEYE":
        scale = _series(r2, k[:6])
        r2 = r2 * scale * scale
        u, v = _brown(x * scale, y * scale, r2, 1.0, k[7], k[6])
        return u + (_series(r2, k[8:10]) - 1), v + (_series(r2, k[10:]) - 1)

    if model == "FOV":
        radius, omega = np.maximum(np.sqrt(r2), 1e-12), k[0] or 1e-6
        scale = np.arctan(2 * radius * float(np.tan(omega / 2))) / (omega * radius)
    elif "DIVISION" in model:
        scale = 2 / (1 + np.sqrt(1 - 4 * k[0] * r2))
    elif model == "EUCM":
        scale = 1 / (k[0] * np.sqrt(k[1] * r2 + 1) + 1 - k[0])
    else:
        scale = _series(r2, k)
    return x * scale, y * scale


def _series(r2: np.ndarray, k: Sequence[float]) -> Values:
    """1 + k[0] r2 + k[1] r2^2 + ..."""
    total: Values = 0.0
    for coefficient in dropwhile(lambda value: value == 0, reversed(k)):
        total = (total + coefficient) * r2
    return total + 1


def _brown(
    x: np.ndarray, y: np.ndarray, r2: np.ndarray, radial: Values, p1: Values, p2: Values
) -> tuple[np.ndarray, np.ndarray]:
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


@dataclass(frozen=True, eq=False)
class Warp:
    """`grid` [H, W, 2] is where each pixel comes from, -1 to 1; `valid` [H, W] whether it does."""

    grid: np.ndarray
    valid: np.ndarray

    def apply(self, pixels: np.ndarray, *, nearest: bool = False) -> np.ndarray:
        """[H, W] or [H, W, C] of the same type. Invalid pixels repeat the photo's edge."""
        height, width = self.valid.shape
        planes = pixels.reshape(*pixels.shape[:2], -1).astype(np.float32)
        source = torch.from_numpy(planes).permute(2, 0, 1)[None]
        result = np.empty((height, width, planes.shape[2]), pixels.dtype)
        for rows in _strips(width, height):
            grid = torch.from_numpy(self.grid[rows])[None]
            # One image is sampled on one thread, so the thread count cannot change the result.
            sampled = torch.nn.functional.grid_sample(
                source, grid, "nearest" if nearest else "bilinear", "border", align_corners=False
            )[0].numpy()
            if pixels.dtype == np.uint8:
                sampled += 0.5
            for channel, plane in enumerate(sampled):
                result[rows, :, channel] = plane
        return result.reshape(height, width, *pixels.shape[2:])


@functools.lru_cache(maxsize=4)
def warp_for(lens: Intrinsics) -> Warp:
    warp = Warp(
        np.empty((lens.height, lens.width, 2), np.float32),
        np.empty((lens.height, lens.width), bool),
    )
    columns = np.arange(lens.width, dtype=np.float32) + 0.5
    lines = np.arange(lens.height, dtype=np.float32) + 0.5
    for rows in _strips(lens.width, lens.height):
        u, v, warp.valid[rows] = _sources(lens, columns, lines[rows])
        for axis, (position, side) in enumerate(((u, lens.width), (v, lens.height))):
            warp.grid[rows, :, axis] = np.nan_to_num(position).clip(0, side) * (2 / side) - 1
    return warp


@functools.lru_cache(maxsize=256)
def valid_share(lens: Intrinsics) -> float:
    """Roughly what share of the pinhole view the photo covers. 1 only if it covers the edges."""
    across = (np.linspace(0.5, side - 0.5, _PROBES) for side in (lens.width, lens.height))
    return float(_sources(lens, *across)[2].mean())


def _strips(width: int, height: int) -> list[slice]:
    step = max(1, _STRIP_PIXELS // width)
    return [slice(start, start + step) for start in range(0, height, step)]


def _sources(
    lens: Intrinsics, columns: np.ndarray, lines: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = (columns[None] - lens.cx) / lens.fx, (lines[:, None] - lens.cy) / lens.fy
    u, v = lens.project(x, y)
    inside = (u >= 0) & (u <= lens.width) & (v >= 0) & (v <= lens.height)
    return u, v, inside & (x * x + y * y < _fold_radius(lens) ** 2)


@functools.lru_cache(maxsize=256)
def _fold_radius(lens: Intrinsics) -> float:
    """Past this distance from the axis, the lens's polynomial turns back into the picture."""
    reach = np.hypot(
        max(lens.cx, lens.width - lens.cx) / lens.fx, max(lens.cy, lens.height - lens.cy) / lens.fy
    )
    radii, angles = np.linspace(0, reach, 256), np.linspace(0, 2 * np.pi, 8, endpoint=False)
    u, v = lens.project(np.outer(np.cos(angles), radii), np.outer(np.sin(angles), radii))
    with np.errstate(all="ignore"):
        grows = (np.diff(np.hypot(u - lens.cx, v - lens.cy)) > 0).all(0)
    return np.inf if grows.all() else float(radii[grows.argmin()])
