"""The palette of higher harmonics that a SOG's Gaussians share.

Given only weights, the palette is a weighted k-means. Given the points from which each Gaussian is
seen, an entry is judged by the colours that it shows towards those points, and the part of its
error that is the same for all of them moves into the Gaussian's own base colour.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, normalize

from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import morton_order
from splatkit.core.harmonics import sh_basis
from splatkit.formats.sog.kmeans import PriceList, cluster_sums, group_entries, kmeans, nearest

_GAUSSIANS_PER_ENTRY = 12
_FEWEST_ENTRIES, _MOST_ENTRIES = 1 << 10, 1 << 16
_MOST_ENTRIES_ON_CPU = 1 << 14  # Time grows with the entries, and quality barely does.
_SAMPLES_PER_ENTRY = 16
_ITERATIONS, _ITERATIONS_WITH_VIEWPOINTS = 4, 3
# Groups of entries that a Gaussian searches in the end; more where viewpoints skew distances.
_PROBES, _PROBES_WITH_VIEWPOINTS = 8, 14
# The share of a Gaussian's weight that is spread over all directions, for the sake of new views.
_ANY_DIRECTION = 0.1
_BLOCK_ROWS = 1 << 15
_CACHED_ROWS = {"cpu": 1 << 9}
_NEIGHBOURS, _CROWDING_POWER = 32, 0.6


def guess_importance(model: Gaussians) -> Tensor:
    """[N]: about how much of the picture each Gaussian makes, where no cameras are known.

    Opacity and width tell that among neighbours. Where all are large they tend to be far from the
    cameras, and where all are opaque they hide one another, so the local mean is discounted.
    """
    widths = (model.log_scales.topk(2).values @ model.means.new_tensor([0.65, 0.35])).exp()
    own = model.opacities * widths.clamp_max(100 * widths.median())
    order = morton_order(model.means)
    side = 2 * _NEIGHBOURS + 1
    local = avg_pool1d(own[order][None], side, 1, _NEIGHBOURS, count_include_pad=False)[0]
    return own / torch.empty_like(own).index_copy_(0, order, local) ** _CROWDING_POWER


@dataclass
class PaletteProblem:
    """Finite Gaussians, and how much each one shows, all on one device.

    Attributes:
        weights: [N], positive.
        shares: [N, V], each viewpoint's part of that weight; with `viewpoints` [V, 3], or None.
    """

    model: Gaussians
    weights: Tensor
    shares: Tensor | None = None
    viewpoints: Tensor | None = None

    def fit(self) -> tuple[Tensor, Tensor]:
        """The entries [P, K, 3], and each Gaussian's [N]: -1 for those that had no say."""
        most = _MOST_ENTRIES_ON_CPU if self.model.device.type == "cpu" else _MOST_ENTRIES
        count = min(max(len(self.model) // _GAUSSIANS_PER_ENTRY, _FEWEST_ENTRIES), most)
        rows, weights = _weighted_sample(self.weights, count * _SAMPLES_PER_ENTRY)
        points = self.model.sh_rest.index_select(0, rows)
        iterations = _ITERATIONS if self.viewpoints is None else 1
        entries, labels = kmeans(points.flatten(1), count, weights, iterations)
        entries = entries.view(-1, *points.shape[1:])
        if self.viewpoints is not None and len(rows) > count:
            features = self._features(rows)[0]
            for _ in range(_ITERATIONS_WITH_VIEWPOINTS):
                labels = _by_colour(entries).cheapest(features, labels, _PROBES_WITH_VIEWPOINTS)[0]
                used, labels = labels.unique(return_inverse=True)
                sums = cluster_sums(features, labels, len(used), weights)
                entries = _best_entries(sums, entries.shape[1])
        # With the most used entries first, the labels' high bytes are mostly small.
        order = torch.bincount(labels, minlength=len(entries)).argsort(descending=True, stable=True)
        entries, labels = entries[order], order.argsort()[labels]
        return entries, labels.new_full((len(self.model),), -1).index_copy_(0, rows, labels)

    def assign(self, entries: Tensor, hints: Tensor) -> tuple[Tensor, Tensor]:
        """Each Gaussian's entry [N], and the degree-0 harmonics [N, 3] that go best with it.

        `hints` [N] are entries to improve on, or -1.
        """
        model = self.model
        if self.viewpoints is None:
            return nearest(model.sh_rest.flatten(1), entries.flatten(1), hints, _PROBES), model.sh0
        labels, shifts, prices = [], [], _by_colour(entries)
        for rows in torch.arange(len(model), device=model.device).split(_BLOCK_ROWS):
            features, mean_basis = self._features(rows)
            labels.append(prices.cheapest(features, hints[rows], _PROBES_WITH_VIEWPOINTS)[0])
            shifts.append((mean_basis * (model.sh_rest[rows] - entries[labels[-1]])).sum(1))
        return torch.cat(labels), model.sh0 + torch.cat(shifts)

    def _features(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = rows.split(_CACHED_ROWS.get(rows.device.type, _BLOCK_ROWS))
        features, mean_bases = zip(*map(self._block_features, blocks), strict=True)
        return torch.cat(features), torch.cat(mean_bases)

    def _block_features(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What makes an entry's error a dot product, and the mean basis [rows, K, 1] over C0.

        With G the covariance of the basis over a Gaussian's views, entry c misses its harmonics x
        by (c - x)' G (c - x) = <G, c c'> - 2 (G x)' c + constant. The features are G and G x.
        """
        assert self.shares is not None and self.viewpoints is not None
        directions = self.model.means[rows, None] - self.viewpoints
        basis = sh_basis(normalize(directions, dim=2), self.model.sh_degree)
        moments = (basis * self.shares[rows, :, None]).transpose(1, 2) @ basis
        moments.diagonal(dim1=1, dim2=2).add_(_ANY_DIRECTION / (4 * math.pi))
        mean_basis = moments[:, 1:, :1] / moments[:, :1, :1]
        covariance = moments[:, 1:, 1:] - mean_basis * moments[:, :1, 1:]
        first, second = _upper_triangle(covariance.shape[1], rows.device)
        pulls = (covariance @ self.model.sh_rest[rows]).flatten(1)
        return torch.cat([covariance[:, first, second], pulls], 1), mean_basis


def _by_colour(entries: Tensor) -> PriceList:
    """The prices that go with `PaletteProblem._features`."""
    first, second = _upper_triangle(entries.shape[1], entries.device)

    def price(flat: Tensor) -> Tensor:
        each = flat.view(len(flat), -1, 3)
        products = (each @ each.transpose(1, 2))[:, first, second] * (1 + (first != second))
        return torch.cat([torch.zeros_like(flat[:, :1]), products, -2 * flat], 1)

    return PriceList.of(entries.flatten(1), group_entries(entries.flatten(1)), price)


def _best_entries(sums: Tensor, rest: int) -> Tensor:
    """For each cluster's summed features, the c that solves (sum of G) c = sum of G x."""
    first, second = _upper_triangle(rest, sums.device)
    triangle, pulls = sums.double().split([len(first), 3 * rest], 1)
    covariance = triangle.new_empty(len(sums), rest, rest)
    covariance[:, first, second] = covariance[:, second, first] = triangle
    return torch.linalg.solve(covariance, pulls.reshape(-1, rest, 3)).float()


def _upper_triangle(side: int, device: torch.device) -> tuple[Tensor, ...]:
    return torch.triu_indices(side, side, device=device).unbind()


def _weighted_sample(weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Priority sampling: at most `size` rows, and weights with which they stand for all rows."""
    if len(weights) <= size:
        return torch.arange(len(weights), device=weights.device), weights
    uniform = 1 - torch.rand(len(weights), generator=torch.Generator().manual_seed(0))
    priorities, rows = (weights / uniform.to(weights.device)).topk(size + 1)
    return rows[:-1], weights[rows[:-1]].clamp_min(priorities[-1])
