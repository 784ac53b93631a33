"""Everything that training changes, as named tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

ROW_GROUPS, SHARED_GROUPS = ("columns", "state"), ("shared", "shared_state")
_GROUPS = ROW_GROUPS + SHARED_GROUPS
# State that indexes one part's rows, so it cannot travel. It is made again where it is missing.
GRID_ORDER = "grid_order"
# State that takes long to measure, so a new row keeps its parent's. It scales with the opacity, and
# so is reset along with that column's.
CURVATURE = "opacity_logits.curvature"


@dataclass(eq=False)
class Table:
    """Rows move as a whole, so growing, pruning and saving need not know a method's columns.

    Attributes:
        columns: [N, ...] each. Those that the method gives a rate are learned.
        state: [N, ...] each: moments and statistics, which start again from zero in a new row.
        shared: tensors that belong to no row, learned likewise.
        shared_state: their moments.
        part: where these rows are a part of all, its number. Parts draw different random numbers.
        rows_elsewhere: how many rows the other parts have.
    """

    columns: dict[str, Tensor]
    state: dict[str, Tensor] = field(default_factory=dict)
    shared: dict[str, Tensor] = field(default_factory=dict)
    shared_state: dict[str, Tensor] = field(default_factory=dict)
    part: int = 0
    rows_elsewhere: int = 0

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name] if name in self.columns else self.shared[name]

    @property
    def device(self) -> torch.device:
        return next(iter((self.columns | self.shared).values())).device

    @property
    def bytes_per_row(self) -> int:
        tensors = [*self.columns.values(), *self.state.values()]
        return sum(tensor.shape[1:].numel() * tensor.element_size() for tensor in tensors)

    def state_of(self, name: str, kind: str) -> Tensor:
        """State in the shape of the tensor `name`, zero on first use."""
        group = self.state if name in self.columns else self.shared_state
        key = f"{name}.{kind}"
        if key not in group:
            group[key] = torch.zeros_like(self[name])
        return group[key]

    def row_state(self, key: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """State of shape [N, *shape], zero on first use."""
        if key not in self.state:
            self.state[key] = torch.zeros(len(self), *shape, dtype=dtype, device=self.device)
        return self.state[key]

    def take_rows(self, sources: Tensor) -> None:
        """Make row i a copy of the old row `sources[i]`, holding one spare column at a time.

        If memory runs out on the way, the table is put back as it was, so that it can be saved.
        """
        count, done = len(self), []
        is_lost = torch.ones(count, dtype=torch.bool, device=sources.device)
        lost = is_lost.index_fill_(0, sources.long(), False).nonzero()[:, 0]
        try:
            for group in (self.columns, self.state):
                for name in group:
                    lost_rows = group[name].detach().index_select(0, lost)
                    group[name] = group[name].detach().index_select(0, sources)
                    done.append((group, name, lost_rows))
        except (MemoryError, RuntimeError):
            # Backwards, each column needs the memory that it had on the way here.
            for group, name, lost_rows in reversed(done):
                old = lost_rows.new_empty(count, *lost_rows.shape[1:])
                old[lost], old[sources] = lost_rows, group[name]
                group[name] = old
            raise

    @property
    def is_even(self) -> bool:
        """Whether every column and its state have all the rows."""
        return all(len(tensor) == len(self) for tensor in self.flattened(ROW_GROUPS).values())

    def reset_state(self, rows: Tensor, column: str | None = None) -> None:
        """Zero the state of the rows that a mask picks: all but CURVATURE, or one column's."""
        indices = rows.nonzero()[:, 0]
        for key, tensor in self.state.items():
            if key.rpartition(".")[0] == column if column else key != CURVATURE:
                tensor.index_fill_(0, indices, 0)

    def flattened(self, groups: Sequence[str] = _GROUPS) -> dict[str, Tensor]:
        return {
            f"{group}/{name}": tensor
            for group in groups
            for name, tensor in getattr(self, group).items()
        }

    @classmethod
    def joined(cls, parts: Sequence[Table]) -> Table:
        """The rows of all `parts`, with the shared tensors of the first."""
        if len(parts) == 1:
            return parts[0]
        flat = [part.flattened(ROW_GROUPS) for part in parts]
        rows = {key: torch.cat([each[key] for each in flat]) for key in flat[0]}
        return cls.from_flattened(parts[0].flattened(SHARED_GROUPS) | rows, parts[0].device)

    @classmethod
    def from_flattened(cls, tensors: Mapping[str, Tensor], device: torch.device) -> Table:
        table = cls({})
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            if group in _GROUPS:
                getattr(table, group)[name] = tensor.to(device)
        return table


@dataclass(frozen=True, eq=False)
class Census:
    """All rows before a round of densification, for a method that is handed them a part at a time.

    Attributes:
        room: how many more rows memory holds.
        survey: the sum of the method's `survey` over all parts.
        first: how many of the rows are in the parts before this one.
    """

    rows: int
    room: int
    survey: Tensor
    first: int = 0
