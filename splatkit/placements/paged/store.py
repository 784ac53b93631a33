"""A store's folder: its lock, its log, and the index that is its checkpoint.

Ranks have a store each, and commit as one. All prepare an index, and the commit has happened once
rank 0 has confirmed its own. A store that missed the news catches up when it is next opened.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.files import (
    WriteError,
    atomic_path,
    lock_open_file,
    move,
    remove_partial_files,
    sync_folder,
)
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file
from splatkit.placements.paged.log import BlockLog, Place, segment_files

INDEX = "index.safetensors"
# Within a store, that of a run which is to take its place.
REPLACEMENT = "replacement-store"
_PREPARED = "prepared.safetensors"
_KIND, _VERSION = "block index", 1
_SORT_FOLDER = "sorting.partial"


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What an index holds besides the places of the records."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


class Store:
    """One process writes it, or several read it.

    Attributes:
        snapshot: that of the last commit, or None if there was none.
    """

    def __init__(
        self, folder: Path, *, writable: bool, fresh: bool = False, commit: str | None = None
    ) -> None:
        """With `fresh`, what it holds is not read, and stays until `clear`.

        `commit` names the last commit of rank 0's store.
        """
        self.folder, self.sort_folder = folder, folder / _SORT_FOLDER
        self.snapshot: Snapshot | None = None
        self._held = ExitStack()
        self._held.enter_context(locked(folder, writable))
        try:
            self.log = BlockLog(folder, {}) if fresh else self._open(writable, commit)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def commit(self, snapshot: Snapshot) -> None:
        self._write(snapshot, INDEX)
        self.log.confirm()
        self.snapshot = snapshot

    def prepare(self, snapshot: Snapshot) -> None:
        self._write(snapshot, _PREPARED)
        self._prepared = snapshot

    def confirm(self) -> None:
        self._promote()
        self.log.confirm()
        self.snapshot = self._prepared

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def used_bytes(self) -> int:
        """Of the files that no other store has too."""
        files = (path.stat() for path in segment_files(self.folder).values())
        return sum(file.st_size for file in files if file.st_nlink == 1)

    def clear(self) -> None:
        """Delete what the store holds, and nothing else in its folder."""
        for path in (
            *(self.folder / name for name in (INDEX, _PREPARED)),
            *segment_files(self.folder).values(),
        ):
            path.unlink(missing_ok=True)
        self.log = self._open(writable=True)

    def take_files(self, source: Path) -> None:
        """Hold what another store does, in place of all else. It must then be opened again."""
        self.clear()
        try:
            for path in (*segment_files(source).values(), source / _PREPARED, source / INDEX):
                if path.exists():
                    _link_or_copy(path, self.folder / path.name)
        except OSError as error:
            raise WriteError(self.folder, error) from error
        sync_folder(self.folder)

    def _write(self, snapshot: Snapshot, name: str) -> None:
        def write_index(places: dict[int, Place]) -> None:
            rows = np.array([(key, *place) for key, place in places.items()], np.int64)
            tensors = snapshot.tensors | {"places": torch.from_numpy(rows.reshape(-1, 5))}
            write_tensor_file(self.folder / name, _KIND, _VERSION, tensors, snapshot.metadata)

        # On a full disk, the commit is what frees space.
        with suppress(WriteError):
            self.log.compact(before_commit=True)
        self.log.prepare(write_index)

    def _promote(self) -> None:
        move(self.folder / _PREPARED, self.folder / INDEX)
        sync_folder(self.folder)

    def _open(self, writable: bool, commit: str | None = None) -> BlockLog:
        index, places = self.folder / INDEX, {}
        if commit and commit == _metadata(self.folder / _PREPARED).get("commit"):
            if writable:
                self._promote()
            else:
                index = self.folder / _PREPARED
        if index.exists():
            tensors, metadata, _ = read_tensor_file(index, _KIND, _VERSION)
            places = {key: Place(*rest) for key, *rest in tensors.pop("places").tolist()}
            self.snapshot = Snapshot(tensors, metadata)
        log = BlockLog(self.folder, places)
        if writable:
            log.delete_unused()
            remove_partial_files(self.folder)
            shutil.rmtree(self.sort_folder, ignore_errors=True)
        return log


def store_folder(root: Path, rank: int, ranks: int) -> Path:
    return root if ranks == 1 else root / f"rank-{rank:03}"


def first_store(root: Path) -> Path | None:
    """The only store in an --offload folder, or rank 0's, if it has a checkpoint."""
    folders = (store_folder(root, 0, ranks) for ranks in (1, 2))
    return next((folder for folder in folders if (folder / INDEX).is_file()), None)


def stores_in(root: Path) -> list[Path]:
    folders = root, *sorted(root.glob("rank-[0-9]*"))
    return [folder for folder in folders if (folder / INDEX).is_file()]


def holding(root: Path, run: str | None) -> Path:
    """The folder with the stores of `run`, whose --offload folder is `root`."""
    return root / REPLACEMENT if run and run_of(root / REPLACEMENT) == run else root


def facts_of(root: Path) -> dict[str, Any]:
    """What the last commit in an --offload folder says of itself, where that can be read."""
    return _metadata((first_store(root) or root) / INDEX)


def run_of(root: Path) -> str | None:
    """The name of the run whose blocks a folder holds."""
    return facts_of(root).get("run")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        with atomic_path(target) as partial:
            shutil.copyfile(source, partial)


def _metadata(index: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_tensor_file(index, _KIND, _VERSION)[1]
    return {}


@contextmanager
def locked(folder: Path, writable: bool) -> Iterator[None]:
    """Readers share it. One on a read-only disk goes without."""
    path = folder / "store.lock"
    with ExitStack() as stack:
        try:
            if writable:
                folder.mkdir(parents=True, exist_ok=True)
            lock_open_file(stack.enter_context(path.open("a+b")), shared=not writable)
        except BlockingIOError:
            remedy = "Wait for it to end, or stop it"
            raise InputError(folder, "is in use by another process", remedy) from None
        except OSError as error:
            if writable:
                raise WriteError(folder, error) from error
        yield
