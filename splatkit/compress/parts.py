"""A model's rows by where they lie, so that no part of it is passed over."""

from __future__ import annotations

import math
from collections.abc import Sequence

import scipy
import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians

_LEAST_ROWS = 128


def placed_rows(model: Gaussians) -> Tensor:
    """A mask of the rows that are finite, and whose distances can be squared."""
    return model.finite_rows() & (model.means.abs().amax(1) < 1e15) & (model.log_scales < 30).all(1)


def tree_of(points: Tensor) -> scipy.spatial.KDTree:
    """It splits at gaps, so neighbours in its `indices` are neighbours in space."""
    places = points.detach().cpu().double().numpy()
    return scipy.spatial.KDTree(places, balanced_tree=False)


def spatial_order(points: Tensor) -> Tensor:
    """The indices of all points, which must be finite, with neighbours next to each other."""
    return torch.tensor(tree_of(points).indices, device=points.device)


def neighbourhoods(model: Gaussians) -> Sequence[Tensor]:
    """The indices of each part's rows. A larger model has more parts, and larger ones."""
    rows = placed_rows(model).nonzero()[:, 0]
    size = max(_LEAST_ROWS, 2 * math.isqrt(len(rows)))
    return rows[spatial_order(model.means[rows])].tensor_split(max(1, len(rows) // size))
