"""What a store's index says of the run."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from splatkit.core.errors import InputError
from splatkit.core.seen import Seen
from splatkit.core.table import SHARED_GROUPS, Table
from splatkit.offload.budget import Limits
from splatkit.offload.directory import Directory
from splatkit.offload.history import History
from splatkit.offload.layout import Layout
from splatkit.offload.store import Snapshot
from splatkit.training.checkpoint import Record
from splatkit.training.paging import PagingSettings

_WORKING_SET = "working_set/"


@dataclass(frozen=True, eq=False)
class Description:
    """What stays the same while a run trains.

    Attributes:
        run: a random name, which tells this run's store from another's.
        attributes: those of the model, other than its tensors.
        shared_names: of the shared tensors that belong to the model.
        working_bytes: of the working set, as the run last had it.
    """

    run: str
    layout: Layout
    attributes: dict[str, Any]
    limits: Limits
    settings: PagingSettings
    shared_names: tuple[str, ...] = ()
    working_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Saved:
    """
    Attributes:
        shared: the tensors that belong to no row.
        way_back: see `SplatMethod.way_back`.
        commit: a random name of this checkpoint, which the stores of all ranks have in common.
        working_set: see `WorkingSet.stash`.
        next_key: that of the next new block.
    """

    description: Description
    directory: Directory
    history: History
    shared: Table
    record: Record
    way_back: torch.Tensor | None = None
    commit: str | None = None
    working_set: dict[str, torch.Tensor] = field(default_factory=dict)
    next_key: int = 0
    seen: Seen = field(default_factory=Seen)

    def snapshot(self) -> Snapshot:
        described = self.description
        metadata = {
            "run": described.run,
            "layout": described.layout.to_json(),
            "attributes": described.attributes,
            "limits": vars(described.limits),
            "settings": vars(described.settings),
            "shared_names": described.shared_names,
            "working_bytes": described.working_bytes,
            "most_drift": self.history.most_drift,
            "next_key": self.next_key,
            "seen": self.seen.to_lines(),
            "record": vars(self.record),
            "commit": self.commit,
            "way_back": None if self.way_back is None else self.way_back.tolist(),
        }
        tensors = self.directory.tensors() | self.shared.flattened(SHARED_GROUPS)
        tensors |= {_WORKING_SET + name: tensor for name, tensor in self.working_set.items()}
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
            tuple(stored.get("shared_names", ())),
            stored.get("working_bytes", 0),
        )
        working_set = {
            name.removeprefix(_WORKING_SET): tensor
            for name, tensor in tensors.items()
            if name.startswith(_WORKING_SET)
        }
        return cls(
            description,
            Directory.from_tensors(tensors),
            History(tensors["drift"].numpy(), stored.get("most_drift")),
            Table.from_flattened(tensors, device),
            Record(**stored["record"]),
            torch.tensor(back, dtype=torch.float64) if (back := stored.get("way_back")) else None,
            stored.get("commit"),
            working_set,
            stored.get("next_key", int(tensors["blocks/key"].numpy().max(initial=-1)) + 1),
            Seen.from_lines(stored.get("seen", ())),
        )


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
