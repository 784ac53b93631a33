"""A round of growth over all blocks, a region at a time. Each region is cut into blocks anew."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.methods.context import Census
from splatkit.offload.cutting import cut
from splatkit.offload.directory import Directory
from splatkit.offload.pager import Pager
from splatkit.training.team import Team


def surveyed(pager: Pager, directory: Directory, survey: Callable[[Table], Tensor]) -> Tensor:
    regions = _regions(directory.blocks, pager.budget.part_blocks)
    nothing = survey(pager.layout.empty_table(0, pager.budget.device))
    return sum(map(survey, pager.tables(regions, with_state=True)), nothing)


def regrown(
    pager: Pager,
    directory: Directory,
    census: Census,
    change: Callable[[Table, Census], None],
    team: Team,
) -> Directory:
    """No block may be on the device."""
    regions = _regions(directory.blocks, pager.budget.part_blocks)
    if not regions:
        return directory
    # Backwards, so that the regions still in the cache come first.
    regions.reverse()
    for number, table in enumerate(pager.tables(regions, with_state=True)):
        blocks, table.part = regions[number], number * team.size + team.rank
        before = None if blocks["trained"].any() else _fingerprint(table)
        change(table, census)
        if before is None or _fingerprint(table) != before:
            pager.delete(blocks)
            regions[number] = pager.append(table)
        table.columns.clear()
        table.state.clear()
    return Directory(np.concatenate(regions[::-1]))


def _regions(blocks: np.ndarray, most: int) -> list[np.ndarray]:
    """Blocks that have not trained are kept apart, so that they stay without moments."""
    regions = []
    for kind in (blocks[blocks["trained"]], blocks[~blocks["trained"]]):
        bounds = kind["bounds"].astype(np.float64)
        regions += [kind[members] for members in cut(bounds[:, 3:6] - bounds[:, :3], most)]
    return regions


def _fingerprint(table: Table) -> list[int]:
    """The same for the same rows in any order."""
    tensors = [*table.columns.values(), *table.state.values()]
    return [len(table), *(int(tensor.view(torch.int32).sum()) for tensor in tensors)]
