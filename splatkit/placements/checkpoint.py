"""All that a run needs to go on as if it had never stopped, in one atomic, checksummed file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from splatkit.core.errors import InputError
from splatkit.core.table import ROW_GROUPS, SHARED_GROUPS, Table
from splatkit.formats.tensor_file import TensorFile, read_tensor_file, write_tensor_parts

VERSION = 1
_KIND = "checkpoint"


@dataclass(frozen=True, eq=False)
class Record:
    """All of a checkpoint but its tensors.

    Attributes:
        identity: what must not change when the run goes on.
        shards: how many of the rows each rank held, so that as many ranks can go on exactly.
        recovered_at, began: see `Schedule`.
        lacked_memory: whether the run stopped for that, and so may go on with fewer Gaussians.
    """

    optimizer: dict[str, Any]
    steps: int
    seconds: float
    identity: dict[str, Any]
    shards: Sequence[int] = ()
    recovered_at: int = 0
    lacked_memory: bool = False
    began: float = 0.0

    def check_continues(self, identity: dict[str, Any], path: Path) -> None:
        for name, value in identity.items():
            if self.identity.get(name, value) != value:
                cause = f"was trained with another {name} ({self.identity[name]}, now {value})"
                remedy = "Resume with the same, or start a new run from its folder with --init"
                raise InputError(path, cause, remedy)


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint(Record):
    table: Table

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Checkpoint:
        with _suggesting_a_new_start():
            tensors, metadata, _ = read_tensor_file(path, _KIND, VERSION)
        return cls(table=Table.from_flattened(tensors, device), **metadata)


def open_checkpoint(path: Path) -> TensorFile:
    """A checkpoint whose rows can be read a range at a time. Its metadata are a Record's fields."""
    with _suggesting_a_new_start():
        return TensorFile(path, _KIND, VERSION)


def write_checkpoint(path: Path, record: Record, rows: int, parts: Iterable[Table]) -> None:
    """`parts` hold `rows` rows in all."""
    pairs = ((part.flattened(ROW_GROUPS), part.flattened(SHARED_GROUPS)) for part in parts)
    write_tensor_parts(path, _KIND, VERSION, rows, pairs, vars(record))


@contextmanager
def _suggesting_a_new_start() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        remedy = f"{error.remedy}, or start again with --overwrite"
        raise InputError(error.subject, error.cause, remedy) from error
