"""The transformation while it is learned: the levels, as shared tensors indexed by rank."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from splatkit.core import elastic
from splatkit.core.elastic import PREFIX, RANK, WIDTH
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.table import Table
from splatkit.methods.context import Setup

# Their sum keeps the levels under 5% of a model of degree 3.
SHARES = (0.42, 0.16, 0.085, 0.04, 0.01)
NAMES = tuple(f"{PREFIX}level{number}" for number in range(len(SHARES)))
# A level is learned in units of these, so that one rate of Adam's serves all of its values.
_POSITION_UNITS = (2.3e-4, 3.7e-4, 4.7e-4, 5.9e-4, 8e-4)  # In extents.
_OTHER_UNITS = [0.03] * 3 + [0.012] * 3 + [0.08] + [0.02] * 3
_CHANGED = STANDARD_COLUMNS[:-1]


class Levels:
    """A level has no rows until the rows that it is for have been chosen."""

    def __init__(self, setup: Setup) -> None:
        self._antialiased, self._extent = setup.settings.antialiased, setup.scene.extent
        units = [[position * self._extent] * 3 + _OTHER_UNITS for position in _POSITION_UNITS]
        self._units = torch.tensor(units, device=setup.device)
        self._sorted: tuple[Tensor, Tensor, Tensor] | None = None

    def empty(self) -> dict[str, Tensor]:
        return {name: self._units.new_zeros(0, WIDTH) for name in NAMES}

    def lengths(self, table: Table) -> list[int]:
        """Of the levels that have rows."""
        return [len(table[name]) for name in NAMES if len(table[name])]

    def first(self, table: Table, count: int) -> tuple[Tensor, Tensor]:
        """The ranks below `count` that this part of the rows has, rising, and their indices."""
        if self._sorted is None or self._sorted[0] is not table[RANK]:
            ranks, order = table[RANK].sort()
            self._sorted = table[RANK], ranks.long(), order
        _, ranks, order = self._sorted
        own = int(torch.searchsorted(ranks, count))
        return ranks[:own], order[:own]

    @torch.no_grad()
    def gathered(self, table: Table, count: int) -> Gaussians:
        """This part's share of the first `count` rows, as they are in the whole model."""
        order = self.first(table, count)[1]
        columns = {name: table[name].index_select(0, order) for name in STANDARD_COLUMNS}
        return Gaussians.from_columns(columns, antialiased=self._antialiased)

    @torch.no_grad()
    def subset(self, table: Table, gathered: Gaussians, count: int) -> Gaussians:
        """The same adjusted to `count`. `gathered` may be of a larger count."""
        rows = gathered[: len(self.first(table, count)[0])]
        for name in _CHANGED:
            setattr(rows, name, getattr(rows, name).clone())
        if applying := self._applying(table, count):
            change = rows.means.new_zeros(len(applying[0][1]), WIDTH)
            for number, (weight, ranks) in enumerate(applying):
                level = table[NAMES[number]]
                own = level.index_select(0, ranks) if table.rows_elsewhere else level[: len(ranks)]
                change[: len(ranks)].addcmul_(own, self._units[number], value=weight)
            elastic.adjust(rows, change, applying[0][0])
        return rows

    def learn(
        self, table: Table, gathered: Gaussians, count: int, loss: Callable[[Gaussians], Tensor]
    ) -> None:
        """Add the gradient of a subset's loss to the two levels that its count lies between."""
        rows = self.subset(table, gathered, count)
        leaves = [getattr(rows, name).requires_grad_() for name in _CHANGED]
        gradients = torch.autograd.grad(loss(rows), leaves)
        applying = self._applying(table, count)
        # As the last level takes over, the one before is left to the counts that it is for.
        last, weight = len(applying) - 1, applying[-1][0]
        shares = {last: weight} | ({last - 1: 1 - weight} if last and weight < 1 else {})
        most = len(applying[min(shares)][1])
        columns = {name: each[:most] for name, each in zip(_CHANGED, gradients, strict=True)}
        gradient = elastic.change_gradient(gathered.quaternions[:most], columns)
        for number, share in shares.items():
            level, ranks = table[NAMES[number]], applying[number][1]
            own = gradient[: len(ranks)] * (share * self._units[number])
            if level.grad is None:
                level.grad = torch.zeros_like(level)
            if table.rows_elsewhere:
                level.grad.index_add_(0, ranks, own)
            else:
                level.grad[: len(ranks)] += own

    def add(self, table: Table, scores: Tensor, total: int) -> None:
        """Rank the first rows again by `scores`, which are by rank, and begin the next level."""
        order = scores.argsort(descending=True, stable=True).to(table.device)
        new_ranks, ranks = order.argsort().int(), table[RANK]
        among_first = new_ranks[ranks.clamp_max(len(order) - 1)]
        number = len(self.lengths(table))
        # All is allocated before anything changes, in case memory runs out.
        ranks = torch.where(ranks < len(order), among_first, ranks)
        level = self._units.new_zeros(max(1, round(SHARES[number] * total)), WIDTH)
        named = [*table.shared.items(), *table.shared_state.items()]
        moves = [(each, each[order]) for key, each in named if key.startswith(NAMES[:number])]
        for tensor, ordered in moves:
            tensor[: len(order)] = ordered
        table.columns[RANK], table.shared[NAMES[number]] = ranks, level

    def stored(self, table: Table, total: int) -> dict[str, Tensor]:
        """The shared tensors of the model."""
        count = len(self.lengths(table))
        levels = [table[NAMES[number]].detach() * self._units[number] for number in range(count)]
        return elastic.stored_levels(levels, total, self._extent)

    def _applying(self, table: Table, count: int) -> list[tuple[float, Tensor]]:
        """For each level that applies at `count`, its weight and the ranks that this part has."""
        lengths = self.lengths(table)
        weights = elastic.level_weights(count, len(table) + table.rows_elsewhere, lengths)
        return [
            (weight, self.first(table, min(count, length))[0])
            for weight, length in zip(weights, lengths, strict=True)
            if weight
        ]
