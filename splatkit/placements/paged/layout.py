"""Where each tensor of a block lies in its record.

A record holds the values of every column, and then, if the block has trained, the moments and the
other state. Each is one run of rows. Records are padded to the disk's alignment.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.arguments import constant
from splatkit.placements.paged.direct_io import ALIGNMENT

MOMENTS = ("first", "second")


@dataclass(frozen=True)
class Field:
    """A tensor whose rows are whole 4-byte words. `shape` is that of one row."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_state: bool
    is_learned: bool

    @property
    def width(self) -> int:
        """In words."""
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize // 4


@dataclass(frozen=True)
class Layout:
    """With `half`, standard columns other than the means are float16, and moments are bfloat16."""

    fields: tuple[Field, ...]
    block_rows: int
    half: bool

    @classmethod
    def of(cls, table: Table, block_rows: int, half: bool, learned: Collection[str] = ()) -> Layout:
        """For a table that has its state but no moments. `learned` adds to the standard columns."""
        learned = {*STANDARD_COLUMNS, *learned}
        fields = [
            Field(
                name,
                tuple(tensor.shape[1:]),
                str(tensor.dtype).removeprefix("torch."),
                is_state,
                name in learned and not is_state,
            )
            for is_state, group in ((False, table.columns), (True, table.state))
            for name, tensor in group.items()
        ]
        return cls(tuple(fields), block_rows, half)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Layout:
        fields = [
            Field(
                **{"is_learned": each["name"] in STANDARD_COLUMNS}
                | each
                | {"shape": tuple(each["shape"])}
            )
            for each in stored["fields"]
        ]
        return cls(tuple(fields), stored["block_rows"], stored["half"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def has_half_values(self, field: Field) -> bool:
        return self.half and field.is_learned and field.name in STANDARD_COLUMNS[1:]

    @cached_property
    def learned(self) -> list[str]:
        """The columns that have moments: the standard ones first, in their order."""
        further = [f.name for f in self.fields if f.is_learned and f.name not in STANDARD_COLUMNS]
        return [*STANDARD_COLUMNS, *further]

    @cached_property
    def offsets(self) -> dict[str, int]:
        """In bytes per row: where each run starts, and under "state" and "end" those two do."""
        offsets, reached = {}, 0
        for field in (field for field in self.fields if not field.is_state):
            offsets[f"values/{field.name}"] = reached
            reached += field.width * (2 if self.has_half_values(field) else 4)
        offsets["state"] = reached
        for field in self.fields:
            for run in MOMENTS if field.is_learned else ("values",) if field.is_state else ():
                offsets[f"{run}/{field.name}"] = reached
                reached += field.width * (2 if self.half and field.is_learned else 4)
        return offsets | {"end": reached}

    def row_bytes(self, with_state: bool) -> int:
        return self.offsets["end" if with_state else "state"]

    def table_row_bytes(self, with_state: bool) -> int:
        """In a table, where everything has 32 bits."""
        if not with_state:
            return sum(4 * field.width for field in self.fields if not field.is_state)
        return sum(4 * field.width * (3 if field.is_learned else 1) for field in self.fields)

    def record_bytes(self, rows: np.ndarray, with_state: np.ndarray) -> np.ndarray:
        row_bytes = np.where(with_state, self.row_bytes(True), self.row_bytes(False))
        return -(-stored_rows(rows) * row_bytes // ALIGNMENT) * ALIGNMENT

    @property
    def largest_record(self) -> int:
        return int(self.record_bytes(np.array(self.block_rows), np.array(True)))

    def empty_table(self, rows: int, device: torch.device, with_state: bool = True) -> Table:
        """Its numbers are not set."""
        table = Table({})
        for field in self.fields:
            dtype = getattr(torch, field.dtype)
            make = partial(torch.empty, rows, *field.shape, dtype=dtype, device=device)
            if not field.is_state:
                table.columns[field.name] = make()
            elif with_state:
                table.state[field.name] = make()
            if with_state and field.is_learned:
                table.state |= {f"{field.name}.{kind}": make() for kind in MOMENTS}
        return table


def stored_rows(rows: np.ndarray) -> np.ndarray:
    step = constant("RECORD_ROW_STEP")
    return -(-rows.astype(np.int64) // step) * step
