"""The plain-torch twins of the kernels of k-means and the grid sort, and their distance from them.

The inputs are small whole numbers, so sums are exact and every choice, ties too, must be the same.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from splatkit.formats.sog import grid_sort
from splatkit.formats.sog.kmeans import PriceList
from splatkit.kernels.arguments import constant
from splatkit.raster.checks import relative_error


def kmeans_errors(
    device: torch.device, rows: int = 203, width: int = 11, groups: int = 40, probes: int = 3
) -> dict[str, float]:
    random = torch.Generator().manual_seed(0)
    features, entries = _whole(random, rows, width), _whole(random, 30 * groups, 1 + width)
    labels = torch.randint(groups, (len(entries),), generator=random)
    hints = torch.randint(len(entries), (rows,), generator=random)
    hints[::2] = -1

    def prices(where: torch.device | str) -> PriceList:
        return PriceList.of(entries.to(where), labels.to(where), lambda each: (8 * each).round())

    found = prices(device).cheapest(features.to(device), hints.to(device), probes)
    expected = _cheapest(prices("cpu"), features, hints, probes)
    return {"entries": _wrong(found[0], expected[0]), "costs": _wrong(found[1], expected[1])}


def grid_sort_errors(
    device: torch.device, count: int = 2021, width: int = 50, radius: int = 2
) -> dict[str, float]:
    random, side = torch.Generator().manual_seed(0), 2 * radius + 2
    keys, targets = (_whole(random, count, constant("GRID_KEYS")) for _ in range(2))
    order, shuffle = (torch.randperm(size, generator=random) for size in (count, side * side))
    there, moved = keys.to(device), order.to(device, torch.int32)
    errors = {}
    # Patches of 256 are read whole, and their sums are exact.
    for level in ((count // 256).bit_length(), (count - 1).bit_length() - 1):
        codes = grid_sort.code_patches(there[:, :5].contiguous(), order.to(device), level)
        expected = _sorted_patches(keys[order, :5], level)
        errors[f"split {level}"] = _wrong(codes.argsort(stable=True), expected)

    scratch, means = torch.empty_like(there), torch.empty_like(there)
    grid_sort.mean_neighbourhoods(there, moved, width, radius, scratch, means)
    errors["blur"] = relative_error(means, _neighbourhood_means(keys[order], width, radius))

    grid_sort.rearrange_quartets(there, moved, width, targets.to(device), shuffle, 1, side - 1)
    quartets = _quartets(count, width, shuffle, side, 1, side - 1)
    return errors | {"moves": _wrong(moved, _rearranged(order, quartets, keys, targets))}


def _whole(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(-4, 5, shape, generator=random).float()


def _wrong(found: Tensor, expected: Tensor) -> float:
    return (found.cpu() != expected).float().mean().item()


def _cheapest(
    prices: PriceList, features: Tensor, hints: Tensor, probes: int
) -> tuple[Tensor, Tensor]:
    tile, features = constant("PRICE_TILE"), pad(features, (1, 0), value=1)
    nominees, tiles = torch.einsum("nd,tdp->ntp", features, prices.group_tiles).min(1)
    is_probed = (nominees[:, None] < nominees[:, :, None]).sum(2) < probes
    probed = torch.where(is_probed & nominees.isfinite(), tiles * tile + torch.arange(tile), -1)
    searched = torch.cat([probed, prices.groups[hints, None]], 1)
    tile_groups = torch.repeat_interleave(prices.group_starts.diff())
    is_searched = (searched[:, :, None] == tile_groups).any(1)
    costs = torch.einsum("nd,tdp->ntp", features, prices.tiles)
    least, places = costs.where(is_searched[:, :, None], torch.inf).flatten(1).min(1)
    return prices.entry_at[places], least


def _sorted_patches(values: Tensor, level: int) -> Tensor:
    rows = torch.arange(len(values))
    parts = []
    for patch in rows.split(torch.bincount((rows << level) // len(rows)).tolist()):
        own = values[patch]
        widest = (len(own) * own.square().sum(0) - own.sum(0).square()).argmax()
        parts.append(patch[own[:, widest].argsort(stable=True)])
    return torch.cat(parts)


def _neighbourhood_means(keys: Tensor, width: int, radius: int) -> Tensor:
    own = pad(keys.double(), (0, 1), value=1.0)
    grid = pad(own, (0, 0, 0, -len(own) % width)).T.unflatten(1, (-1, width))
    sums = avg_pool2d(grid, 2 * radius + 1, 1, radius, divisor_override=1)
    others = sums.flatten(1).T[: len(own)] - own
    return others[:, :-1] / others[:, -1:].clamp_min(1)


def _quartets(count: int, width: int, shuffle: Tensor, side: int, left: int, top: int) -> Tensor:
    cells = pad(torch.arange(count), (0, -count % width), value=-1).view(-1, width)
    margins = (left, -(left + width) % side, top, -(top + len(cells)) % side)
    blocks = pad(cells, margins, value=-1).unfold(0, side, side).unfold(1, side, side)
    quartets = blocks.reshape(-1, side * side)[:, shuffle].view(-1, 4)
    return quartets[quartets.amin(1) >= 0]


def _rearranged(order: Tensor, quartets: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    arrangements = order[quartets][:, torch.tensor(list(itertools.permutations(range(4))))]
    distances = (keys[arrangements] - targets[quartets][:, None]).square().sum((2, 3))
    best = arrangements[torch.arange(len(quartets)), distances.argmin(1)]
    return order.index_put((quartets,), best)
