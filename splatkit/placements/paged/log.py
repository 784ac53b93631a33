"""Records on disk, in files that are only ever appended to.

Nothing is overwritten, so a crash cannot harm what an earlier index points to. A file is deleted
once neither the current places nor the committed ones lie in it.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError
from splatkit.placements.paged.direct_io import aligned_bytes, read_at, write_at

# Compaction keeps dead records below this share of the live ones.
WASTE_SHARE = 0.25
_SEGMENT_NAME = re.compile(r"(\d{10})\.blocks")
_SEGMENTS_PER_STORE = 32
_LEAST_RECORDS_PER_SEGMENT = 4
_LARGEST_SEGMENT = 2**28


class Place(NamedTuple):
    segment: int
    offset: int
    size: int
    checksum: int


class DamagedStore(InputError):
    def __init__(self, path: Path, detail: str) -> None:
        remedy = "Restore the store from a copy, or start again with --overwrite"
        super().__init__(path, f"is damaged: {detail}", remedy)


@dataclass
class _Segment:
    size: int = 0
    live: int = 0
    users: int = 0
    is_synced: bool = False
    keys: set[int] = field(default_factory=set)


def segment_files(folder: Path) -> dict[int, Path]:
    matches = ((_SEGMENT_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}


class BlockLog:
    """Records by key, for any number of threads. Buffers must suit `direct_io`."""

    def __init__(self, folder: Path, places: dict[int, Place]) -> None:
        self.folder = folder
        self.bytes_read = self.bytes_written = self.bytes_compacted = self.live_bytes = 0
        self._lock = threading.Lock()
        self._places: dict[int, Place] = {}
        files = segment_files(folder)
        self._segments = {
            number: _Segment(path.stat().st_size, is_synced=True) for number, path in files.items()
        }
        self._committed = {place.segment for place in places.values()}
        self._head = max(files, default=0) + 1
        for key, place in places.items():
            if place.segment not in files:
                raise DamagedStore(self._path(place.segment), "it is missing")
            if place.offset + place.size > self._segments[place.segment].size:
                raise DamagedStore(self._path(place.segment), "it is cut short")
            self._point(key, place)

    def size_of(self, key: int) -> int:
        return self._places[key].size

    def read(self, key: int, into: np.ndarray) -> None:
        with self._lock:
            place = self._places[key]
            self._segments[place.segment].users += 1
            self.bytes_read += place.size
        with self._using(place.segment):
            self._read_at(key, place, into)

    def write(self, key: int, data: np.ndarray, replacing: Place | None = None) -> None:
        """With `replacing`, the record counts only if that is still the key's place."""
        place = self._reserve(len(data), _checksum(key, data))
        path = self._path(place.segment)
        with self._using(place.segment):
            try:
                write_at(path, place.offset, data)
            except OSError as error:
                raise WriteError(path, error) from error
            with self._lock:
                self.bytes_written += place.size
                self.bytes_compacted += place.size if replacing else 0
                self._segments[place.segment].is_synced = False
                if replacing is None or self._places.get(key) == replacing:
                    self._point(key, place)

    def remove(self, key: int) -> None:
        with self._lock:
            self._point(key, None)

    def remove_from(self, first_key: int) -> None:
        """Remove the records of this key and of all higher ones."""
        with self._lock:
            for key in [key for key in self._places if key >= first_key]:
                self._point(key, None)

    def waste(self, committed: bool) -> int:
        """The bytes of dead records in the files that the last commit holds, or in the others."""
        with self._lock:
            return sum(
                segment.size - segment.live
                for number, segment in self._segments.items()
                if (number in self._committed) == committed and number != self._head
            )

    def compact(self, before_commit: bool = False) -> None:
        """Move records out of the emptiest files. Committed files would not be freed until the
        next commit, so they are left alone unless that is about to happen."""
        with self._lock:
            files = [
                (segment.live / max(1, segment.size), segment.size - segment.live, number)
                for number, segment in self._segments.items()
                if number != self._head
                and segment.live
                and (before_commit or number not in self._committed)
            ]
        excess = sum(dead for _, dead, _ in files) - WASTE_SHARE * self.live_bytes
        for _, dead, number in sorted(files):
            if excess <= 0:
                break
            self._evacuate(number)
            excess -= dead

    def prepare(self, write_index: Callable[[dict[int, Place]], None]) -> None:
        """Make the current places durable, beside the old ones. No write may be under way."""
        for number, segment in list(self._segments.items()):
            if segment.live and not segment.is_synced:
                try:
                    with self._path(number).open("rb+") as file:
                        os.fsync(file.fileno())
                except OSError as error:
                    raise WriteError(self._path(number), error) from error
                segment.is_synced = True
        # Until the index is known to be replaced, either one may be the one on disk.
        self._prepared = self._live_segments()
        self._committed |= self._prepared
        self._head += 1
        write_index(self._places)

    def confirm(self) -> None:
        """Let the old places go."""
        self._committed = self._prepared
        self.delete_unused()

    def _live_segments(self) -> set[int]:
        return {number for number, segment in self._segments.items() if segment.live}

    def delete_unused(self) -> None:
        with self._lock:
            for number in list(self._segments):
                self._delete_if_unused(number)

    def _read_at(self, key: int, place: Place, into: np.ndarray) -> None:
        path, data = self._path(place.segment), into[: place.size]
        try:
            read_at(path, place.offset, data)
        except OSError as error:
            raise DamagedStore(path, f"it cannot be read ({error.strerror or error})") from error
        if _checksum(key, data) != place.checksum:
            raise DamagedStore(path, f"the block at byte {place.offset:,} fails its checksum")

    def _evacuate(self, number: int) -> None:
        with self._lock:
            keys = list(self._segments.get(number, _Segment()).keys)
        buffer = np.empty(0, np.uint8)
        for key in keys:
            with self._lock:
                place = self._places.get(key)
                if place is None or place.segment != number:
                    continue
                self._segments[number].users += 1
            with self._using(number):
                buffer = buffer if len(buffer) >= place.size else aligned_bytes(place.size)
                self._read_at(key, place, buffer)
                self.write(key, buffer[: place.size], replacing=place)

    def _reserve(self, size: int, checksum: int) -> Place:
        with self._lock:
            full = max(_LEAST_RECORDS_PER_SEGMENT * size, self.live_bytes // _SEGMENTS_PER_STORE)
            head = self._segments.setdefault(self._head, _Segment())
            if head.size >= min(full, _LARGEST_SEGMENT):
                self._head += 1
                self._delete_if_unused(self._head - 1)
                head = self._segments[self._head] = _Segment()
            head.size += size
            head.users += 1
            return Place(self._head, head.size - size, size, checksum)

    def _point(self, key: int, place: Place | None) -> None:
        old = self._places.pop(key, None)
        for where, sign in ((old, -1), (place, 1)):
            if where:
                segment = self._segments[where.segment]
                segment.live += sign * where.size
                self.live_bytes += sign * where.size
                segment.keys.add(key) if sign > 0 else segment.keys.remove(key)
        if place:
            self._places[key] = place
        if old:
            self._delete_if_unused(old.segment)

    @contextmanager
    def _using(self, number: int) -> Iterator[None]:
        """Ends a use of the file that was counted under the lock."""
        try:
            yield
        finally:
            with self._lock:
                self._segments[number].users -= 1
                self._delete_if_unused(number)

    def _delete_if_unused(self, number: int) -> None:
        segment = self._segments[number]
        if not (segment.live or segment.users or number in self._committed or number == self._head):
            with suppress(OSError):
                self._path(number).unlink(missing_ok=True)
                del self._segments[number]

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:010}.blocks"


def _checksum(key: int, data: np.ndarray) -> int:
    """Of the key too, so that a sound record in the wrong place is noticed. It fits an int64."""
    import xxhash

    hasher = xxhash.xxh3_64(seed=key)
    hasher.update(data.data)
    return hasher.intdigest() >> 1
