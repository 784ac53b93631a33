"""The palette of higher harmonics that a SOG's Gaussians share, and the k-means that finds it.

Given only weights, the palette is a weighted k-means. Given the points from which each Gaussian is
seen, an entry is judged by the colours that it shows towards those points, and the part of its
error that is the same for all of them moves into the Gaussian's own base colour.

Distances exist for one block of points at a time, and clusters are summed as sorted segments, so
there is neither an N x K matrix nor any atomic addition.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import sh_basis

_SEEDING_ROUNDS = 8
_GROUP = 32
_BLOCK_ELEMENTS = {"cpu": 1 << 19}  # Fits the cache.
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 26
_GAUSSIANS_PER_ENTRY = 12
_FEWEST_ENTRIES, _MOST_ENTRIES = 1 << 10, 1 << 16
_MOST_ENTRIES_ON_CPU = 1 << 14  # Time grows with the entries, and quality barely does.
_SAMPLES_PER_ENTRY = 16
_ITERATIONS, _ITERATIONS_WITH_VIEWPOINTS = 5, 3
# The share of a Gaussian's weight that is spread over all directions, for the sake of new views.
_ANY_DIRECTION = 0.1
_BLOCK_ROWS = 1 << 12


def kmeans(
    points: Tensor, count: int, weights: Tensor | None = None, iterations: int = 10, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Centroids [at most `count`, D] and labels [N] that minimise the weighted squared error.

    `points` [N, D] must be finite, and `weights` [N] must not be negative.
    """
    if len(points) <= count:
        return points.clone(), torch.arange(len(points), device=points.device)
    weights = torch.ones_like(points[:, 0]) if weights is None else weights
    weights = weights.double() + (1e-9 * weights.double().mean() + 1e-300)
    centroids, labels = _seeds(points, weights, count, torch.Generator().manual_seed(seed))
    weighted = torch.cat([points * weights[:, None], weights[:, None]], 1)
    for _ in range(iterations):
        sums = cluster_sums(weighted, labels, len(centroids))
        sums = sums[sums[:, -1] > 0]
        centroids = (sums[:, :-1] / sums[:, -1:]).to(points.dtype)
        previous, labels = labels, nearest(points, centroids)
        if torch.equal(previous, labels):
            break
    return centroids, labels


def nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """The index [N] of each point's nearest centroid."""
    centre = centroids.median(0).values  # Keeps the expanded square from cancelling.
    centroids = centroids - centre
    return cheapest(points - centre, -2 * centroids, centroids.square().sum(1))


def cheapest(features: Tensor, prices: Tensor, base_prices: Tensor) -> Tensor:
    """For each row of `features` [N, D], the k that minimises row . prices[k] + base_prices[k]."""
    padding = -len(prices) % _GROUP
    prices = torch.nn.functional.pad(prices, (0, 0, 0, padding))
    base_prices = torch.nn.functional.pad(base_prices, (0, padding), value=torch.inf)
    budget = _BLOCK_ELEMENTS.get(features.device.type, _ACCELERATOR_BLOCK_ELEMENTS)
    labels = []
    for block in features.split(max(128, budget // len(prices))):
        costs = torch.addmm(base_prices, block, prices.T).view(len(block), _GROUP, -1)
        # amin is vectorised and argmin is not, so argmin sees only what amin leaves.
        column = costs.amin(1).argmin(1)
        row = costs[torch.arange(len(block), device=block.device), :, column].argmin(1)
        labels.append((row * costs.shape[2] + column).clamp_max(len(prices) - padding - 1))
    return torch.cat(labels)


def cluster_sums(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """The sums [count, ...] of `values` [N, ...] by label; the same bits on every run."""
    sizes = torch.bincount(labels, minlength=count)
    return torch.segment_reduce(values[labels.argsort(stable=True)], "sum", lengths=sizes)


def _seeds(
    points: Tensor, weights: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """k-means++ in a few large rounds: each draws where the weighted error is still high."""
    errors = torch.full_like(weights, torch.inf)
    labels = torch.zeros(len(points), dtype=torch.int64, device=points.device)
    centroids = points[:0]
    for round_index in range(1, _SEEDING_ROUNDS + 1):
        size = count * round_index // _SEEDING_ROUNDS - len(centroids)
        odds = weights * errors if len(centroids) else weights
        if (size := min(size, int((odds > 0).sum()))) == 0:
            continue
        # The largest of odds over exponential noise are a sample without replacement.
        noise = torch.empty(len(points), dtype=torch.float64).exponential_(generator=generator)
        drawn = points[(odds / noise.to(points.device)).topk(size).indices].unique(dim=0)
        closest = nearest(points, drawn)
        new_errors = (points - drawn[closest]).double().square().sum(1)
        labels = torch.where(new_errors < errors, closest + len(centroids), labels)
        errors, centroids = errors.minimum(new_errors), torch.cat([centroids, drawn])
    return centroids, labels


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

    def fit(self) -> Tensor:
        """The entries [P, K, 3]."""
        most = _MOST_ENTRIES_ON_CPU if self.model.device.type == "cpu" else _MOST_ENTRIES
        count = min(max(len(self.model) // _GAUSSIANS_PER_ENTRY, _FEWEST_ENTRIES), most)
        rows, weights = _weighted_sample(self.weights, count * _SAMPLES_PER_ENTRY)
        points = self.model.sh_rest[rows]
        iterations = _ITERATIONS if self.viewpoints is None else 1
        entries = kmeans(points.flatten(1), count, weights, iterations)[0].view(
            -1, *points.shape[1:]
        )
        if self.viewpoints is None or len(rows) <= count:
            return entries
        features = torch.cat([self._features(block)[0] for block in rows.split(_BLOCK_ROWS)])
        for _ in range(_ITERATIONS_WITH_VIEWPOINTS):
            labels = cheapest(features, *_prices(entries))
            sums = cluster_sums(features * weights[:, None], labels, len(entries))
            entries = _best_entries(sums[sums[:, 0] > 0], entries.shape[1])
        return entries

    def assign(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Each Gaussian's entry [N], and the degree-0 harmonics [N, 3] that go best with it."""
        model = self.model
        if self.viewpoints is None:
            return nearest(model.sh_rest.flatten(1), entries.flatten(1)), model.sh0
        labels, shifts, prices = [], [], _prices(entries)
        for rows in torch.arange(len(model), device=model.device).split(_BLOCK_ROWS):
            features, mean_basis = self._features(rows)
            labels.append(cheapest(features, *prices))
            shifts.append((mean_basis * (model.sh_rest[rows] - entries[labels[-1]])).sum(1))
        return torch.cat(labels), model.sh0 + torch.cat(shifts)

    def _features(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What makes an entry's error a dot product, and the mean basis [rows, K, 1] over C0.

        With G the covariance of the basis over a Gaussian's views, entry c misses its harmonics x
        by (c - x)' G (c - x) = <G, c c'> - 2 (G x)' c + constant. The features are G and G x.
        """
        assert self.shares is not None and self.viewpoints is not None
        directions = self.model.means[rows, None] - self.viewpoints
        basis = sh_basis(torch.nn.functional.normalize(directions, dim=2), self.model.sh_degree)
        moments = (basis * self.shares[rows, :, None]).transpose(1, 2) @ basis
        moments.diagonal(dim1=1, dim2=2).add_(_ANY_DIRECTION / (4 * math.pi))
        mean_basis = moments[:, 1:, :1] / moments[:, :1, :1]
        covariance = moments[:, 1:, 1:] - mean_basis * moments[:, :1, 1:]
        first, second = _upper_triangle(covariance.shape[1], rows.device)
        pulls = (covariance @ self.model.sh_rest[rows]).flatten(1)
        return torch.cat([covariance[:, first, second], pulls], 1), mean_basis


def _prices(entries: Tensor) -> tuple[Tensor, Tensor]:
    first, second = _upper_triangle(entries.shape[1], entries.device)
    products = (entries[:, first] * entries[:, second]).sum(2) * (1 + (first != second))
    return torch.cat([products, -2 * entries.flatten(1)], 1), entries.new_zeros(len(entries))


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
