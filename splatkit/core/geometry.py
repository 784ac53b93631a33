"""Rotations and spatial order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from splatkit.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


Array = TypeVar("Array", np.ndarray, "Tensor")
# Of a rotation's squared axes. It admits poses kept to three digits, and finite differences.
_ROUNDING = 0.02


def library_of(values: np.ndarray | Tensor) -> Any:
    """For maths that is written once, in the words that numpy and torch share."""
    return np if isinstance(values, np.ndarray) else torch


def quaternion_to_matrix(quaternions: Array) -> Array:
    """Quaternions [..., 4] as (w, x, y, z), of any length, to rotations [..., 3, 3]."""
    library = library_of(quaternions)
    lengths = library.linalg.norm(quaternions, axis=-1, keepdims=True)
    w, x, y, z = library.moveaxis(quaternions / lengths.clip(min=1e-12), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return library.stack([library.stack(row, -1) for row in rows], -2)


def matrix_to_quaternion(rotations: Tensor) -> Tensor:
    """The inverse of `quaternion_to_matrix`. The largest part of each quaternion is positive."""
    a, b, c, d, e, f, g, h, i = rotations.flatten(-2).unbind(-1)
    # Each row is the quaternion times four times one of its parts. The longest is the most exact.
    rows = [
        [1 + a + e + i, h - f, c - g, d - b],
        [h - f, 1 + a - e - i, b + d, c + g],
        [c - g, b + d, 1 - a + e - i, f + h],
        [d - b, c + g, f + h, 1 - a - e + i],
    ]
    products = torch.stack([torch.stack(row, -1) for row in rows], -2)
    largest = products.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    return torch.nn.functional.normalize(products.take_along_dim(largest, -2)[..., 0, :], dim=-1)


def rotation_fault(rows: Sequence[Sequence[float]]) -> str | None:
    """What keeps a 3x3 matrix from being a rotation. In plain floats, which take a microsecond."""
    (a, b, c), (d, e, f), (g, h, i) = rows
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    squares = a * a + b * b + c * c, d * d + e * e + f * f, g * g + h * h + i * i
    products = a * d + b * e + c * f, a * g + b * h + c * i, d * g + e * h + f * i
    if not determinant > 0:
        return "mirrored" if determinant < 0 else "singular"
    if not max(map(abs, products)) < _ROUNDING * max(squares):
        return "sheared"
    if not 1 - _ROUNDING < min(squares) <= max(squares) < 1 + _ROUNDING:
        return f"scaled by {math.sqrt(max(squares, key=lambda square: abs(square - 1))):.3g}"
    return None


def morton_order(points: Tensor) -> Tensor:
    """Indices [N] that sort points [N, 3] along a Z-order curve. Non-finite values count as 0."""
    if len(points) == 0:
        return torch.zeros(0, dtype=torch.int64, device=points.device)
    points = points.detach().nan_to_num(0.0, 0.0, 0.0).double()
    low = points.amin(0)
    side = (points.amax(0) - low).max().clamp_min(1e-30)
    cells = ((points - low) / side * (2**21 - 1)).long()
    for shift, mask in (
        (32, 0x1F00000000FFFF),
        (16, 0x1F0000FF0000FF),
        (8, 0x100F00F00F00F00F),
        (4, 0x10C30C30C30C30C3),
        (2, 0x1249249249249249),
    ):
        cells = (cells | (cells << shift)) & mask
    return torch.argsort(cells[:, 0] | (cells[:, 1] << 1) | (cells[:, 2] << 2), stable=True)


def nearest_to_lines(
    starts: np.ndarray, directions: np.ndarray, least_spread: float
) -> np.ndarray | None:
    """The point nearest to lines with unit `directions` [N, 3], unless they are about parallel.

    Their spread is the mean squared sine of their angles to the axis that fits them best.
    """
    across = np.eye(3) - directions[:, :, None] * directions[:, None]
    if np.linalg.eigvalsh(across.mean(0))[0] < least_spread:
        return None
    origin = starts.mean(0)
    return origin + np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, starts - origin))
