"""A table divided into slots of one block each, and the kernels that fill and empty them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.backend import backend_for
from splatkit.placements.paged.history import History
from splatkit.placements.paged.layout import MOMENTS, Field, Layout
from splatkit.raster.stages import MISSED_STEPS
from splatkit.raster.structs import gaussian_columns

MOVE = np.dtype(struct_type("BlockMove"))
BLANK_LOGIT = -float(constant("BLANK_LOGIT"))
REACH_IN_SIGMAS = 3.3
_MAX_MISSED = constant("MAX_MISSED_STEPS")


class Slots:
    """Its rows are undefined until a block, or a blank, is unpacked into their slot."""

    def __init__(self, layout: Layout, count: int, records: Tensor, with_state: bool) -> None:
        """`records` is the memory that the moves point into."""
        device, rows = records.device, count * layout.block_rows
        self.count, self.table = count, layout.empty_table(rows, device, with_state)
        self._layout, self._backend, self._with_state = layout, backend_for(device), with_state
        if with_state:
            self.table.row_state(MISSED_STEPS, dtype=torch.int32)
        self._moves = torch.empty(count * MOVE.itemsize, dtype=torch.uint8, device=device)
        self._gaps = torch.empty(len(layout.learned), max(count, _MAX_MISSED), 3, device=device)
        fields = [f for f in layout.fields if f.width and (with_state or not f.is_state)]
        self._arguments = [self._describe(field, records) for field in fields]

    def first(self, count: int) -> Table:
        """The rows of the first `count` slots, with no copy."""
        rows = count * self._layout.block_rows
        columns, state = (
            {name: tensor[:rows] for name, tensor in group.items()}
            for group in (self.table.columns, self.table.state)
        )
        return Table(columns, state)

    def unpack(self, moves: np.ndarray, stamps: np.ndarray, history: History) -> None:
        """A move of no rows makes its slot blank."""
        self._prepare(moves, history.gaps(stamps), history.epsilon)
        for arguments in self._arguments:
            self._backend.run("unpack_blocks", arguments)
        if self._with_state:
            slots = torch.from_numpy(moves["slot"].astype(np.int64))
            missed = self.table.state[MISSED_STEPS].view(self.count, -1)
            missed.index_fill_(0, slots.to(missed.device, non_blocking=True), 0)

    def pack(self, moves: np.ndarray, history: History) -> None:
        stamps = np.maximum(history.steps - np.arange(_MAX_MISSED), 0)
        self._prepare(moves, history.gaps(stamps), history.epsilon)
        for arguments in self._arguments:
            self._backend.run("pack_blocks", arguments)

    def bounds(
        self, slots: np.ndarray, history: History, travel: Tensor | None = None
    ) -> np.ndarray:
        """`travel` [N] is how far from its mean each row may be drawn."""
        table, device = self.table, self._moves.device
        columns = [table[name] for name in STANDARD_COLUMNS]
        if travel is not None:
            columns[1] = columns[1].logaddexp((travel / REACH_IN_SIGMAS).log()[:, None])
        first, second = (
            gaussian_columns([table.state.get(f"{name}.{kind}") for name in STANDARD_COLUMNS])
            for kind in MOMENTS
        )
        bounds = torch.empty(len(slots), constant("BOUND_FLOATS"), device=device)
        arguments = Arguments(
            "BoundArguments",
            gaussians=gaussian_columns(columns),
            first_moments=first,
            second_moments=second,
            slots=torch.from_numpy(slots.astype(np.int32)).to(device, non_blocking=True),
            bounds=bounds,
            count=len(slots),
            block_rows=self._layout.block_rows,
            mean_drift=history.most_drift["means"],
            scale_drift=history.most_drift["log_scales"],
        )
        self._backend.run("bound_blocks", arguments)
        return bounds.cpu().numpy()

    def _prepare(self, moves: np.ndarray, gaps: np.ndarray, epsilon: float) -> None:
        self._moves[: moves.nbytes].copy_(torch.from_numpy(moves.view(np.uint8)), non_blocking=True)
        self._gaps[:, : gaps.shape[1]].copy_(torch.from_numpy(gaps), non_blocking=True)
        for arguments in self._arguments:
            arguments.struct.count, arguments.struct.epsilon = len(moves), epsilon

    def _describe(self, field: Field, records: Tensor) -> Arguments:
        table, layout, name = self.table, self._layout, field.name
        values = table.state[name] if field.is_state else table.columns[name]
        is_learned = field.is_learned and self._with_state
        return Arguments(
            "MoveArguments",
            records=records,
            moves=self._moves,
            values=values.view(torch.float32),
            first_moments=table.state[f"{name}.first"] if is_learned else None,
            second_moments=table.state[f"{name}.second"] if is_learned else None,
            gaps=self._gaps[layout.learned.index(name)] if is_learned else None,
            missed_steps=table.state[MISSED_STEPS] if is_learned and name == "sh_rest" else None,
            count=0,
            block_rows=layout.block_rows,
            width=field.width,
            value_offset=layout.offsets[f"values/{name}"],
            first_offset=layout.offsets.get(f"first/{name}", 0),
            second_offset=layout.offsets.get(f"second/{name}", 0),
            is_state=field.is_state,
            half_values=layout.has_half_values(field),
            half_moments=layout.half and field.is_learned,
            blank=BLANK_LOGIT if name == "opacity_logits" else 0.0,
            epsilon=0.0,
        )
