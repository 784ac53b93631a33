"""A store's folder: its lock, its log, and the index that is its checkpoint."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, remove_partial_files
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file
from splatkit.offload.log import BlockLog, Place, segment_files

INDEX = "index.safetensors"
_KIND, _VERSION = "block index", 1
_SORT_FOLDER = "sorting.partial"


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What an index holds besides the places of the records."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


class Store:
    """One process at a time has it open. The system drops the lock of one that dies.

    Attributes:
        snapshot: that of the last commit, or None if there was none.
    """

    def __init__(self, folder: Path, *, writable: bool, fresh: bool = False) -> None:
        """With `fresh`, what it holds is not read, and stays until `clear`."""
        self.folder, self.sort_folder = folder, folder / _SORT_FOLDER
        self.snapshot: Snapshot | None = None
        self._lock = FileLock(folder / "store.lock", timeout=0, thread_local=False)
        try:
            if writable:
                folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            remedy = "Wait for it to end, or stop it"
            raise InputError(folder, "is in use by another process", remedy) from None
        except OSError as error:
            if writable:
                raise WriteError(folder, error) from error
        try:
            self.log = BlockLog(folder, {}) if fresh else self._open(writable)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.release()

    def commit(self, snapshot: Snapshot) -> None:
        def write_index(places: dict[int, Place]) -> None:
            rows = np.array([(key, *place) for key, place in places.items()], np.int64)
            tensors = snapshot.tensors | {"places": torch.from_numpy(rows.reshape(-1, 5))}
            write_tensor_file(self.folder / INDEX, _KIND, _VERSION, tensors, snapshot.metadata)

        # On a full disk, the commit is what frees space.
        with suppress(WriteError):
            self.log.compact(before_commit=True)
        self.log.commit(write_index)
        self.snapshot = snapshot

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def used_bytes(self) -> int:
        return sum(path.stat().st_size for path in segment_files(self.folder).values())

    def clear(self) -> None:
        """Delete what the store holds, and nothing else in its folder."""
        for path in (self.folder / INDEX, *segment_files(self.folder).values()):
            path.unlink(missing_ok=True)
        self.log = self._open(writable=True)

    def _open(self, writable: bool) -> BlockLog:
        index, places = self.folder / INDEX, {}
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


def run_of(folder: Path) -> str | None:
    """The name of the run whose blocks a store holds, or None where that cannot be read."""
    with suppress(InputError):
        return str(read_tensor_file(folder / INDEX, _KIND, _VERSION)[1]["run"])
    return None
