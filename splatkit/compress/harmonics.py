"""Rounding harmonics for the directions that each Gaussian is seen from.

A Gaussian is seen from a part of the sphere only, where its harmonics are far from orthogonal: the
lower ones can stand in for much of the higher. So they are rounded from the highest down, and those
that are left make up for each error. This is Babai's nearest plane algorithm, with a price on bits.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from splatkit.core.harmonics import rest_count, sh_basis
from splatkit.core.transforms import even_directions

# Directions are told apart by their cell in a grid of this many a side.
_SIDE = 4
DIRECTION_CELLS = _SIDE**3
_DIRECTIONS_PER_CELL = 128
# How much the directions that no camera looked from count.
_UNSEEN_SHARE = 0.005
# A rough fit to the coder, in bits: a zero, the first step away from it, and each doubling.
_ZERO_BITS, _NONZERO_BITS, _DOUBLING_BITS = 0.3, 1.0, 1.5
_ROWS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 16}


def direction_cells(directions: Tensor) -> Tensor:
    """[N] int64, for vectors [N, 3] of any length."""
    units = torch.nn.functional.normalize(directions, eps=1e-30).nan_to_num_(0)
    places = units.add_(1).mul_(_SIDE / 2).floor_().clamp_(0, _SIDE - 1)
    return (places @ places.new_tensor([1, _SIDE, _SIDE**2])).long()


def rounded_harmonics(
    harmonics: Tensor, steps: Tensor, weights: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """The harmonics, in whole steps but for the base colour, and the degree that each row needs.

    Args:
        harmonics: [N, K, 3], with the base colour first.
        steps: [N, K].
        weights: [N], the error of a coefficient that is off by 1, in bits' worth.
        directions: [N, DIRECTION_CELLS], how much of each row is seen from each.
    """
    size = _ROWS_AT_ONCE[harmonics.device.type]
    batches = (tensor.split(size) for tensor in (harmonics, steps, weights, directions))
    rounded, degrees = zip(*map(_rounded, *batches), strict=True)
    return torch.cat(rounded), torch.cat(degrees)


def _rounded(
    harmonics: Tensor, steps: Tensor, weights: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    # A change d of the harmonics adds the error |factor^T d|^2. Rows come last, for speed.
    factor = torch.linalg.cholesky_ex(_gram_matrices(directions, harmonics.shape[1])).L
    targets = (factor.mT @ harmonics).permute(1, 2, 0).contiguous()
    factor, steps = factor.permute(1, 2, 0).contiguous(), steps.T[:, None]
    pivots = factor.diagonal().T[:, None]
    costs = weights * (pivots * steps).square()

    # Leaving out the last coefficients costs just their own targets, so degrees are chosen first.
    savings = _cheapest(targets[1:] / (pivots * steps)[1:], costs[1:])[1].sum(1)
    choices = range(math.isqrt(len(targets)))
    degrees = torch.stack([savings[: rest_count(d)].sum(0) for d in choices], 1).argmax(1)

    rounded = torch.empty_like(targets)
    for k in range(len(targets) - 1, 0, -1):
        counts = _cheapest(targets[k] / (pivots[k] * steps[k]), costs[k])[0]
        rounded[k] = counts * steps[k] * (degrees >= math.isqrt(k))
        targets[:k].addcmul_(factor[k, :k, None], rounded[k], value=-1)
    rounded[0] = targets[0] / pivots[0]
    return rounded.permute(2, 0, 1), degrees


def _cheapest(values: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers for `values`, and what they save over storing none. Being 1 off has `cost`."""
    sizes = values.abs().clamp_max_(1e9)

    def saving(counts: Tensor) -> Tensor:
        bits = (counts + 1).log2_().mul_(_DOUBLING_BITS).add_(counts.sign(), alpha=_NONZERO_BITS)
        return (2 * sizes - counts).mul_(counts).mul_(cost).sub_(bits).sub_(_ZERO_BITS)

    nearest = sizes.round()
    smaller = (nearest - 1).clamp_min_(0)
    by_nearest, by_smaller = saving(nearest), saving(smaller)
    counts = smaller.add_((by_nearest - by_smaller).sign_().clamp_min_(0))
    return counts.copysign_(values), by_nearest.maximum(by_smaller)


def _gram_matrices(directions: Tensor, count: int) -> Tensor:
    """[N, count, count]: the mean products of the harmonics. Over all directions, the identity."""
    products, areas = (tensor.to(directions.device) for tensor in _cells(count))
    shares = torch.nn.functional.normalize(directions.float(), p=1, eps=1e-36)
    shares += areas * (1 - shares.sum(1, keepdim=True)).clamp_min(_UNSEEN_SHARE)
    return (shares @ products).view(-1, count, count)


@functools.cache
def _cells(count: int) -> tuple[Tensor, Tensor]:
    """Each cell's mean products of `count` harmonics, and its share of the sphere."""
    directions = even_directions(DIRECTION_CELLS * _DIRECTIONS_PER_CELL).float()
    basis = sh_basis(directions, math.isqrt(count) - 1) * math.sqrt(4 * math.pi)
    members = torch.nn.functional.one_hot(direction_cells(directions), DIRECTION_CELLS).T.float()
    sizes = members.sum(1)
    products = members @ (basis[:, :, None] * basis[:, None]).flatten(1)
    return products / sizes.clamp_min(1)[:, None], sizes / len(directions)
