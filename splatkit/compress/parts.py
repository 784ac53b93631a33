"""A model's rows by where they lie, so that no part of it is passed over."""

import math
from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor

from splatkit.core.gaussians import Gaussians

_LEAST_ROWS = 128


def placed_rows(model: Gaussians) -> Tensor:
    """A mask of the rows that are finite, and whose distances can be squared."""
    return model.finite_rows() & (model.means.abs().amax(1) < 1e15) & (model.log_scales < 30).all(1)


def tree_of(model: Gaussians) -> KDTree:
    """It splits at gaps, so neighbours in its `indices` are neighbours in space."""
    return KDTree(model.means.detach().cpu().double().numpy(), balanced_tree=False)


def spatial_order(model: Gaussians) -> Tensor:
    """The indices of all rows, which must be finite, with neighbours next to each other."""
    return torch.tensor(tree_of(model).indices, device=model.device)


def neighbourhoods(model: Gaussians) -> Sequence[Tensor]:
    """The indices of each part's rows. A larger model has more parts, and larger ones."""
    rows = placed_rows(model).nonzero()[:, 0]
    size = max(_LEAST_ROWS, 2 * math.isqrt(len(rows)))
    return rows[spatial_order(model.with_sh_degree(0)[rows])].tensor_split(
        max(1, len(rows) // size)
    )
