"""Making Gaussians into surfels, whose normal is their third axis."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.transforms import quaternion_product

_NEIGHBOURS = 12
_POINTS_AT_ONCE = 2**18
# Thin enough to draw as flat anywhere, and within what every format can store.
_LOG_THICKNESS = math.log(0.01)
# Row i makes axis i the third, and keeps the axes in cyclic order.
_CYCLES = torch.tensor([[0.5, 0.5, 0.5, 0.5], [0.5, -0.5, -0.5, -0.5], [1.0, 0.0, 0.0, 0.0]])


def thinned(log_scales: Tensor) -> Tensor:
    """With a third scale of a hundredth of the smaller of the others."""
    first, second, _ = log_scales.unbind(1)
    return torch.stack([first, second, torch.minimum(first, second) + _LOG_THICKNESS], 1)


def shortest_axis_last(log_scales: Tensor, quaternions: Tensor) -> tuple[Tensor, Tensor]:
    """The same shapes."""
    shortest = log_scales.argmin(1)
    axes = (shortest[:, None] + torch.arange(1, 4, device=shortest.device)) % 3
    cycles = _CYCLES.to(quaternions)[shortest]
    return log_scales.gather(1, axes), quaternion_product(quaternions, cycles)


def normals_of(quaternions: Tensor) -> Tensor:
    return quaternion_to_matrix(quaternions)[..., 2]


def turned_over(quaternions: Tensor) -> Tensor:
    """The same shapes, with opposite normals."""
    return quaternion_product(quaternions, quaternions.new_tensor([0, 1, 0, 0]))


def facing(normals: Tensor) -> Tensor:
    """Quaternions whose third axis is each unit normal [N, 3], or its opposite."""
    x, y, z = torch.where(normals[:, 2:] < 0, -normals, normals).unbind(1)
    return torch.nn.functional.normalize(torch.stack([1 + z, -y, x, torch.zeros_like(z)], 1))


def cloud_normals(points: Tensor, among: Tensor | None = None) -> Tensor:
    """The direction in which each point's neighbours, among themselves or others, spread least."""
    from scipy.spatial import KDTree

    asked = points.double().cpu().numpy()
    cloud = asked if among is None else among.double().cpu().numpy()
    tree, normals = KDTree(cloud, balanced_tree=False), np.empty_like(asked)
    ranks = list(range(1, min(_NEIGHBOURS, len(cloud)) + 1))
    for first in range(0, len(asked), _POINTS_AT_ONCE):
        part = slice(first, first + _POINTS_AT_ONCE)
        near = cloud[tree.query(asked[part], ranks, workers=-1)[1]]
        near -= near.mean(1, keepdims=True)
        normals[part] = np.linalg.eigh(np.einsum("nki,nkj->nij", near, near))[1][..., 0]
    return torch.from_numpy(normals).to(points)
