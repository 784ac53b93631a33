"""Real spherical harmonics up to degree 3, in the basis that all splat formats share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from splatkit.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.geometry import Array


MAX_SH_DEGREE = 3
SH_C0 = 0.28209479177387814


def rest_count(degree: int) -> int:
    """Coefficients per colour channel above degree 0."""
    return (degree + 1) ** 2 - 1


def rgb_to_sh0(rgb: Array) -> Array:
    return (rgb - 0.5) / SH_C0


def sh0_to_rgb(sh0: Array) -> Array:
    return sh0 * SH_C0 + 0.5


def sh_basis(directions: Tensor, degree: int) -> Tensor:
    """Unit vectors [..., 3] to basis values [..., (degree + 1)^2]."""
    x, y, z = directions.unbind(-1)
    xx, yy, zz = x * x, y * y, z * z
    basis = [
        torch.full_like(x, SH_C0),
        -0.4886025119029199 * y,
        0.4886025119029199 * z,
        -0.4886025119029199 * x,
        1.0925484305920792 * x * y,
        -1.0925484305920792 * y * z,
        0.31539156525252005 * (3 * zz - 1),
        -1.0925484305920792 * x * z,
        0.5462742152960396 * (xx - yy),
        -0.5900435899266435 * y * (3 * xx - yy),
        2.890611442640554 * x * y * z,
        -0.4570457994644658 * y * (5 * zz - 1),
        0.3731763325901154 * z * (5 * zz - 3),
        -0.4570457994644658 * x * (5 * zz - 1),
        1.445305721320277 * z * (xx - yy),
        -0.5900435899266435 * x * (xx - 3 * yy),
    ]
    return torch.stack(basis[: (degree + 1) ** 2], -1)
