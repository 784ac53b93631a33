"""Getting rows to their ranks: from a model file, from a checkpoint, and from one another."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.geometry import morton_order
from splatkit.core.table import ROW_GROUPS, Table
from splatkit.formats.dispatch import read_model_parts
from splatkit.formats.tensor_file import TensorFile
from splatkit.placements.sharded.ranks import Ranks

_MOST_BLOCK_ROWS, _LEAST_BLOCKS = 1 << 16, 64
_TOLERATED_EXCESS = 1.02


def block_rows(total: int) -> int:
    """How many rows pass through rank 0 at a time."""
    return min(_MOST_BLOCK_ROWS, max(64, total // _LEAST_BLOCKS))


def read_own_rows(path: Path, rank: int, size: int) -> Gaussians:
    """Every `size`-th row of a model, so that each rank has its share of every place."""
    kept, seen = [], 0
    for part in read_model_parts(path):
        kept.append(part[(rank - seen) % size :: size].map_columns(torch.clone))
        seen += len(part)
    if not seen:
        raise InputError(path, "holds no Gaussians", "Start from another model, or none")
    columns = Table.joined([Table(part.columns()) for part in kept]).columns
    standard: dict[str, Any] = {name: columns.pop(name) for name in STANDARD_COLUMNS}
    return dataclasses.replace(kept[0], **standard, extras=columns)


def deal_checkpoint(ranks: Ranks, file: TensorFile | None, shards: Sequence[int]) -> Table:
    """Rank 0 reads `file` a block at a time, so only it needs the run folder.

    As many ranks as saved it get their old rows back. Any other number are dealt them in turn.
    """

    def describe() -> tuple[dict[str, Tensor], int, dict[str, Tensor]]:
        assert file is not None
        names = [name for name in file.shapes if name.partition("/")[0] in ROW_GROUPS]
        shared = {name: file.read(name) for name in file.shapes if name not in names}
        return (
            {name: file.read(name, slice(0)) for name in names},
            len(file.shapes[names[0]]),
            shared,
        )

    empty, total, shared = ranks.lead(describe)
    is_as_saved = len(shards) == ranks.size and sum(shards) == total
    count = shards[ranks.rank] if is_as_saved else len(range(ranks.rank, total, ranks.size))
    own = {n: t.new_empty(count, *t.shape[1:], device=ranks.device) for n, t in empty.items()}
    filled, step = 0, block_rows(total)
    for start in range(0, total, step):
        rows = np.arange(start, min(start + step, total) if file else start)
        owners = np.cumsum(shards).searchsorted(rows, "right") if is_as_saved else rows % ranks.size
        picks = [torch.from_numpy(np.flatnonzero(owners == rank)) for rank in range(ranks.size)]
        route = ranks.route([each.to(ranks.device) for each in picks], len(rows))
        for name, tensor in own.items():
            block = file.read(name, slice(start, start + step)) if file else empty[name]
            tensor[filled : filled + route.received[0]] = route.send(block.to(ranks.device))
        filled += route.received[0]
    return Table.from_flattened(own | shared, ranks.device)


def is_uneven(counts: Sequence[int]) -> bool:
    return max(counts) > _TOLERATED_EXCESS * sum(counts) / len(counts) + 1


def even_out(ranks: Ranks, table: Table, counts: Sequence[int]) -> None:
    """Move rows, with their state, from the ranks that have too many. They leave from all over."""
    targets = [len(range(rank, sum(counts), ranks.size)) for rank in range(ranks.size)]
    excess = np.subtract(counts, targets)
    # Lay the spare rows end to end, and the gaps likewise: a row fills the gap at its own place.
    spare, gaps = (np.append(0, side.clip(0).cumsum()) for side in (excess, -excess))
    places = torch.arange(spare[ranks.rank], spare[ranks.rank + 1], device=table.device)
    owners = torch.full((len(table),), ranks.rank, device=table.device)
    leaving = torch.arange(len(places), device=table.device) * len(table) // max(1, len(places))
    owners[leaving] = torch.searchsorted(places.new_tensor(gaps), places, right=True) - 1

    sent = owners.bincount(minlength=ranks.size).tolist()
    route = ranks.route(owners.argsort(stable=True).split(sent), len(table))
    for group in (table.columns, table.state):
        for name in sorted(group):
            group[name] = route.send(group[name])
    table.take_rows(morton_order(table["means"]))
