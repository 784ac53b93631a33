"""What a store's index says of the run, and the small file that ties a run folder to its store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from splatkit.core.errors import InputError
from splatkit.core.table import SHARED_GROUPS, Table
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file
from splatkit.offload.budget import Limits
from splatkit.offload.directory import Directory
from splatkit.offload.history import History
from splatkit.offload.layout import Layout
from splatkit.offload.store import Snapshot, run_of
from splatkit.training.checkpoint import Record
from splatkit.training.paging import PagingSettings

_POINTER_KIND, _POINTER_VERSION = "checkpoint of an --offload run", 1
_PENDING = ".pending"


@dataclass(frozen=True, eq=False)
class Description:
    """What stays the same while a run trains.

    Attributes:
        run: a random name, which tells this run's store from another's.
        attributes: those of the model, other than its tensors.
    """

    run: str
    layout: Layout
    attributes: dict[str, Any]
    limits: Limits
    settings: PagingSettings


@dataclass(frozen=True, eq=False)
class Saved:
    """
    Attributes:
        shared: the tensors that belong to no row.
        way_back: see `SplatMethod.way_back`.
        commit: a random name, which the stores of all ranks have in common.
    """

    description: Description
    directory: Directory
    history: History
    shared: Table
    record: Record
    way_back: torch.Tensor | None = None
    commit: str | None = None

    def snapshot(self) -> Snapshot:
        described = self.description
        metadata = {
            "run": described.run,
            "layout": described.layout.to_json(),
            "attributes": described.attributes,
            "limits": vars(described.limits),
            "settings": vars(described.settings),
            "record": vars(self.record),
            "commit": self.commit,
            "way_back": None if self.way_back is None else self.way_back.tolist(),
        }
        tensors = self.directory.tensors() | self.shared.flattened(SHARED_GROUPS)
        return Snapshot(tensors | {"drift": torch.from_numpy(self.history.drift)}, metadata)

    @classmethod
    def of(cls, snapshot: Snapshot, device: torch.device) -> Saved:
        stored, tensors = snapshot.metadata, snapshot.tensors
        attributes = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["attributes"].items()
        }
        description = Description(
            stored["run"],
            Layout.from_json(stored["layout"]),
            attributes,
            Limits(**stored["limits"]),
            PagingSettings(**stored["settings"]),
        )
        return cls(
            description,
            Directory.from_tensors(tensors),
            History(tensors["drift"].numpy()),
            Table.from_flattened(tensors, device),
            Record(**stored["record"]),
            torch.tensor(back, dtype=torch.float64) if (back := stored.get("way_back")) else None,
            stored.get("commit"),
        )


@contextmanager
def pointing(path: Path, run: str, store: Path) -> Iterator[None]:
    """Around a commit. A kill just after the first one leaves a pointer for `recover_pointer`."""
    pending = path.with_suffix(_PENDING)
    write_tensor_file(
        pending, _POINTER_KIND, _POINTER_VERSION, {}, {"run": run, "store": str(store)}
    )
    yield
    pending.replace(path)


def recover_pointer(path: Path, store: Path) -> None:
    pending = path.with_suffix(_PENDING)
    with suppress(InputError, OSError):
        if not path.exists() and read_pointer(pending)[0] == run_of(store):
            pending.replace(path)


def points_to(path: Path, store: Path) -> bool:
    """Whether the pointer at `path` is of this store's run. A damaged store goes by its place."""
    with suppress(InputError):
        run, named = read_pointer(path)
        return run == held if (held := run_of(store)) else named.resolve() == store.resolve()
    return False


def read_pointer(path: Path) -> tuple[str, Path]:
    """The run's name and its store."""
    metadata = read_tensor_file(path, _POINTER_KIND, _POINTER_VERSION)[1]
    return metadata["run"], Path(metadata["store"])


def check_same_run(
    run: str | None, saved: Saved | None, store: Path, commit: str | None = None
) -> Saved:
    if saved is None or run not in (None, saved.description.run):
        cause = "holds no checkpoint" if saved is None else "holds the blocks of another run"
        raise InputError(store, cause, "Pass this run's own store as --offload")
    if commit not in (None, saved.commit):
        remedy = "Put back the folders of all ranks as they were at one time"
        raise InputError(store, "holds another checkpoint than rank 0's store", remedy)
    return saved
