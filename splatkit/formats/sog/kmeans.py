"""Weighted k-means, on the device that holds the points.

A kernel finds each point's centroid and keeps only the best so far, and clusters are summed as
sorted segments, so there is neither an N x K matrix nor any atomic addition. Many centroids are
themselves clustered into groups, and a point searches only the groups nearest to it (an inverted
file), so a pass costs about N sqrt(K).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for

_SEEDING_ROUNDS = 8
# How much say chance has in the seeds: 1 is k-means++, and 0 takes the worst served points. Less
# chance leaves less weighted error, but leans harder on the weights being right.
_CHANCE = 0.5
_MOST_UNGROUPED = 512
_GROUPS_PER_ROOT = 2
_GROUPING_ITERATIONS = 3
_PROBES = 5


@dataclass(frozen=True)
class PriceList:
    """Entries whose cost for a row of features is a base price plus a dot product.

    The first three attributes are those of `cuda/arguments/kmeans.h`.

    Attributes:
        entry_at: the entry at each place of `tiles`.
        groups: [K + 1], the group of each entry, and then -1.
    """

    tiles: Tensor
    group_tiles: Tensor
    group_starts: Tensor
    entry_at: Tensor
    groups: Tensor

    @staticmethod
    def of(entries: Tensor, groups: Tensor, price: Callable[[Tensor], Tensor]) -> "PriceList":
        """`price` turns entries [K, E] into [K, 1 + D]: the base price, and that of each feature.

        The mean of a group's entries stands for it. `groups` [K] may skip numbers.
        """
        tile = constant("PRICE_TILE")
        _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
        group_starts = pad(((sizes + tile - 1) // tile).cumsum(0), (1, 0))
        means = cluster_sums(entries, groups, len(sizes)) / sizes[:, None]
        ranks = torch.arange(len(entries), device=entries.device)
        gaps = tile * group_starts[:-1] - (sizes.cumsum(0) - sizes)
        order = groups.argsort(stable=True)
        places = ranks + gaps[groups[order]]
        entry_at = ranks.new_zeros(tile * int(group_starts[-1])).index_copy_(0, places, order)
        tiles = _tiled(price(entries)[order], places, len(entry_at))
        group_places = tile * math.ceil(len(sizes) / tile)
        group_tiles = _tiled(price(means), ranks[: len(sizes)], group_places)
        return PriceList(
            tiles, group_tiles, group_starts.int(), entry_at, pad(groups.int(), (0, 1), value=-1)
        )

    def cheapest(
        self, features: Tensor, hints: Tensor | None = None, probes: int = _PROBES
    ) -> tuple[Tensor, Tensor]:
        """The cheapest entry [N] in the `probes` most promising groups of each row, and its cost.

        No row gets a dearer entry than its own among `hints` [N], where -1 is none.
        """
        costs = features.new_empty(len(features))
        places = torch.empty_like(costs, dtype=torch.int32)
        arguments = Arguments(
            "CheapestArguments",
            features=features.contiguous(),
            tiles=self.tiles,
            group_tiles=self.group_tiles,
            group_starts=self.group_starts,
            hints=None if hints is None else self.groups[hints],
            places=places,
            costs=costs,
            count=len(features),
            width=features.shape[1],
            group_count=len(self.group_starts) - 1,
            probes=probes,
        )
        backend_for(features.device).run("find_cheapest", arguments)
        return self.entry_at[places], costs


def _tiled(prices: Tensor, places: Tensor, length: int) -> Tensor:
    table = prices.new_zeros(length, prices.shape[1])
    table[:, 0] = torch.inf
    table.index_copy_(0, places, prices)
    return table.view(-1, constant("PRICE_TILE"), prices.shape[1]).transpose(1, 2).contiguous()


def kmeans(
    points: Tensor, count: int, weights: Tensor | None = None, iterations: int = 10, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Centroids [at most `count`, D] and labels [N] that minimise the weighted squared error.

    `points` [N, D] must have finite squares in float32, and `weights` [N] must not be negative.
    """
    if len(points) <= count:
        return points.clone(), torch.arange(len(points), device=points.device)
    centre = _centre(points)
    points = (points - centre).float()
    weights = torch.ones_like(points[:, 0]) if weights is None else weights.double()
    weights = (weights / weights.mean().clamp_min(1e-30)).float() + 1e-9
    centroids, labels = _seeds(points, weights, count, torch.Generator().manual_seed(seed))
    for _ in range(iterations):
        totals = cluster_sums(weights[:, None], labels, len(centroids))
        is_used = totals[:, 0] > 0
        centroids = (cluster_sums(points, labels, len(centroids), weights) / totals)[is_used]
        previous = (is_used.cumsum(0) - 1)[labels]
        labels = _by_distance(centroids).cheapest(points, previous)[0]
        if torch.equal(previous, labels):
            break
    return centroids + centre, labels


def nearest(
    points: Tensor, centroids: Tensor, hints: Tensor | None = None, probes: int = _PROBES
) -> Tensor:
    """Each point's nearest centroid [N]; among many, a near one, and none worse than `hints`."""
    centre = _centre(centroids)
    return _by_distance(centroids - centre).cheapest(points - centre, hints, probes)[0]


def group_entries(entries: Tensor) -> Tensor:
    """Groups [K] of similar entries [K, E], for a `PriceList`. Few entries make one group."""
    if len(entries) <= _MOST_UNGROUPED:
        return torch.zeros(len(entries), dtype=torch.int64, device=entries.device)
    count = min(round(_GROUPS_PER_ROOT * math.sqrt(len(entries))), _MOST_UNGROUPED)
    means = entries[:: len(entries) // count][:count]
    for _ in range(_GROUPING_ITERATIONS):
        groups = _by_distance(means).cheapest(entries)[0]
        sizes = torch.bincount(groups, minlength=len(means))
        means = (cluster_sums(entries, groups, len(means)) / sizes[:, None])[sizes > 0]
    return groups


def cluster_sums(
    values: Tensor, labels: Tensor, count: int, weights: Tensor | None = None
) -> Tensor:
    """The weighted sums [count, D] of `values` [N, D] by label; the same bits on every run."""
    sizes, order = torch.bincount(labels, minlength=count), labels.int().argsort(stable=True)
    weights = None if weights is None else weights[order]
    starts = sizes.cumsum(0) - sizes
    return embedding_bag(order, values, starts, mode="sum", per_sample_weights=weights)


def _centre(points: Tensor) -> Tensor:
    """A point among the others. Measuring from it keeps expanded squares from cancelling."""
    return points[:: 1 + len(points) // 256].median(0).values


def _by_distance(centroids: Tensor) -> PriceList:
    """A centroid costs its squared distance, less the point's squared length."""

    def price(each: Tensor) -> Tensor:
        return torch.cat([each.square().sum(1, keepdim=True), -2 * each], 1)

    return PriceList.of(centroids, group_entries(centroids), price)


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
        # The largest of odds over exponential noise would be a sample without replacement.
        noise = (-torch.rand(len(points), generator=generator).log()).clamp_max(20) ** _CHANCE
        drawn = points[(odds / noise.to(points.device)).topk(size).indices].unique(dim=0)
        closest = _by_distance(drawn).cheapest(points)[0]
        new_errors = drawn.index_select(0, closest).sub_(points).square_().sum(1)
        labels = torch.where(new_errors < errors, closest + len(centroids), labels)
        errors, centroids = errors.minimum(new_errors), torch.cat([centroids, drawn])
    return centroids, labels
