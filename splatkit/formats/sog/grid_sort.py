"""The parallel grid sort of Self-Organizing Gaussians (PLAS), on the device that holds the keys.

Rows are laid on a grid so that neighbours are alike. The grid is blurred into a target, and
quartets of cells take whichever of their arrangements lies nearest to it, under an ever narrower
blur. Unlike the paper's, this grid need not be full, so no Gaussian is dropped, and it starts from
a recursive split instead of noise, which makes the widest blurs unnecessary.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for

_SHRINK = 0.8


def grid_sort(
    keys: Tensor, width: int, *, radius: int = 8, passes: int = 16, seed: int = 0
) -> Tensor:
    """The order [N] in which rows with finite `keys` [N, at most 16] fill a grid, row by row.

    Args:
        width: cells per row of the grid. Only its last row may be incomplete.
        radius: of the first blur, in cells.
        passes: how often each cell is offered a move under each blur.
    """
    count, spare_keys = len(keys), constant("GRID_KEYS") - keys.shape[1]
    if spare_keys < 0:
        raise ValueError(f"the grid sort takes at most {constant('GRID_KEYS')} keys")
    cells = torch.arange(count, device=keys.device)
    if count < 2:
        return cells
    keys = keys.detach().float()
    keys = keys - keys.mean(0)
    places = torch.stack([cells % width, cells // width], 1).float()
    start = torch.empty_like(cells).index_copy_(0, _recursive_split(places), _recursive_split(keys))
    # Rows now move only a little way, so in this order their keys are found in the cache.
    keys, order = pad(keys[start], (0, spare_keys)), cells.int()
    targets, scratch = torch.empty_like(keys), torch.empty_like(keys)
    generator = torch.Generator().manual_seed(seed)
    while radius >= 1:
        side = 2 * radius + 2
        for index in range(passes):
            if index % 4 == 0:
                mean_neighbourhoods(keys, order, width, radius, scratch, out=targets)
            left, top = torch.randint(side, (2,), generator=generator).tolist()
            shuffle = torch.randperm(side * side, generator=generator)
            rearrange_quartets(keys, order, width, targets, shuffle, left, top)
        radius = int(radius * _SHRINK)
    return start[order]


def _recursive_split(keys: Tensor) -> Tensor:
    """The order [N] that comes of halving the rows along their widest key, again and again."""
    keys, order = keys.contiguous(), torch.arange(len(keys), device=keys.device)
    for level in range((len(keys) - 1).bit_length()):
        order = order[code_patches(keys, order, level).argsort(stable=True)]
    return order


def code_patches(keys: Tensor, order: Tensor, level: int) -> Tensor:
    """Codes [N] that sort each of the 2^level equal parts of `order` along its widest key."""
    codes, widest = torch.empty_like(order), order.new_empty(1 << level, dtype=torch.int32)
    tensors = {"keys": keys, "order": order, "widest": widest, "codes": codes}
    sizes = {"count": len(keys), "width": keys.shape[1], "level": level}
    backend_for(keys.device).run("code_patches", Arguments("PatchArguments", **tensors, **sizes))
    return codes


def mean_neighbourhoods(
    keys: Tensor, order: Tensor, width: int, radius: int, scratch: Tensor, out: Tensor
) -> None:
    """For each filled cell, the mean key [N, 16] of the other filled cells within `radius`."""
    tensors = {"keys": keys, "order": order, "sums": scratch, "means": out}
    sizes = {"count": len(keys), "width": width, "radius": radius}
    arguments = Arguments("NeighbourhoodArguments", **tensors, **sizes)
    backend_for(keys.device).run("mean_neighbourhoods", arguments)


def rearrange_quartets(
    keys: Tensor, order: Tensor, width: int, targets: Tensor, shuffle: Tensor, left: int, top: int
) -> None:
    """Change `order` so that each quartet's keys lie nearest to its cells' `targets`.

    Square blocks tile the grid from `left` and `top` cells outside it. `shuffle` lists the cells
    of a block, and each four in it are a quartet.
    """
    side, height = math.isqrt(len(shuffle)), math.ceil(len(keys) / width)
    across, down = math.ceil((left + width) / side), math.ceil((top + height) / side)
    arguments = Arguments(
        "RearrangeArguments",
        keys=keys,
        targets=targets,
        quartets=torch.stack([shuffle % side, shuffle // side], 1).to(order),
        order=order,
        count=len(keys),
        width=width,
        side=side,
        left=left,
        top=top,
        blocks_across=across,
        block_count=across * down,
    )
    backend_for(keys.device).run("rearrange_quartets", arguments)
