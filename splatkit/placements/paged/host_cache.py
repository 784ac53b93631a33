"""Records in host memory, read ahead and written behind by threads.

Only the caller's thread keeps the books. The others each move one record and touch nothing else.
"""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from splatkit.core.errors import InputError
from splatkit.placements.paged.direct_io import aligned_bytes
from splatkit.placements.paged.log import BlockLog

_THREADS = 4
_MOST_KEPT_CLEAN = 256
_WRITES_PER_COMPACTION = 32


@dataclass(eq=False)
class Entry:
    """A record in a slot. A task is a write if the entry is dirty, and else a read."""

    key: int
    slot: int
    size: int
    is_dirty: bool
    is_new: bool  # read from disk, and not yet used
    pins: int = 0
    task: Future[None] | None = None


class HostCache:
    """The least recently used record leaves first. Without `overlap`, the caller does all I/O.

    Attributes:
        arena: [slots, record_bytes].
        hits, misses: uses of records that needed no read from disk, and that needed one.
        stalled_seconds: the time that the caller has spent on I/O, or waiting for it.
    """

    def __init__(self, log: BlockLog, slots: int, record_bytes: int, overlap: bool) -> None:
        self.arena = aligned_bytes(slots * record_bytes).reshape(slots, record_bytes)
        self.hits = self.misses = 0
        self.stalled_seconds = 0.0
        self._log, self._overlap = log, overlap
        self._free = list(reversed(range(slots)))
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._kept_clean = min(_MOST_KEPT_CLEAN, slots // 4)
        # Apart, so that a read never queues behind writes.
        self._readers = ThreadPoolExecutor(_THREADS, "splatkit-read")
        self._writers = ThreadPoolExecutor(_THREADS, "splatkit-write")
        self._compaction: Future[None] | None = None
        self._writes = 0

    def close(self) -> None:
        for pool in (self._readers, self._writers):
            pool.shutdown(cancel_futures=True)

    def is_ready(self, key: int) -> bool:
        entry = self._entries.get(key)
        if entry is None or entry.is_dirty or entry.task is None:
            return entry is not None
        return entry.task.done() and entry.task.exception() is None

    def announce(self, keys: Sequence[int]) -> None:
        """Say which records come next, soonest first. It starts to read them, and never waits."""
        keys = keys[: len(self.arena) // 2]
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)
        if not self._overlap:
            return
        wanted = set(keys)
        for key in keys:
            if key not in self._entries:
                if not (self._free or self._evict_idle(wanted)):
                    break
                entry = self._add(key, self._log.size_of(key), is_dirty=False)
                entry.task = self._readers.submit(self._log.read, key, self.arena[entry.slot])
        self._write_behind()

    def pin(self, key: int) -> Entry:
        """A record, which stays in its slot until `unpin`."""
        entry = self._entries.get(key)
        if entry is None:
            self._make_room()
            entry = self._add(key, self._log.size_of(key), is_dirty=False)
            self._finish(entry)
        elif entry.task and not entry.is_dirty:
            self._finish(entry)
        self._entries.move_to_end(key)
        self.misses += entry.is_new
        self.hits += not entry.is_new
        entry.is_new = False
        entry.pins += 1
        return entry

    def pin_blank(self, key: int, size: int) -> Entry:
        """A slot for the caller to fill with a key's new record."""
        self.discard(key)
        self._make_room()
        entry = self._add(key, size, is_dirty=True)
        entry.pins += 1
        return entry

    def unpin(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            entry.pins -= 1
            if not entry.pins and self._entries.get(entry.key) is not entry:
                self._free.append(entry.slot)
        if self._overlap:
            self._write_behind()

    def discard(self, key: int) -> None:
        """Drop a record that is about to be out of date, without writing it."""
        entry = self._entries.pop(key, None)
        if entry is None:
            return
        if entry.task and not entry.task.cancel():
            with self._stalled(), suppress(InputError):
                entry.task.result()
        if not entry.pins:
            self._free.append(entry.slot)

    def delete(self, key: int) -> None:
        self.discard(key)
        self._log.remove(key)

    def flush(self) -> None:
        """Write every dirty record, and wait until nothing else is being written."""
        dirty = [entry for entry in self._entries.values() if entry.is_dirty]
        for entry in dirty:
            if self._overlap and entry.task is None:
                self._start_write(entry)
        for entry in dirty:
            self._finish(entry)
        if compaction := self._compaction:
            self._compaction = None
            with self._stalled():
                compaction.result()

    def _add(self, key: int, size: int, is_dirty: bool) -> Entry:
        entry = self._entries[key] = Entry(key, self._free.pop(), size, is_dirty, not is_dirty)
        return entry

    def _unpinned(self) -> Iterator[Entry]:
        return (entry for entry in self._entries.values() if not entry.pins)

    def _make_room(self) -> None:
        if not self._free:
            oldest = next(self._unpinned())
            if oldest.is_dirty:
                self._finish(oldest)
            self.discard(oldest.key)

    def _evict_idle(self, wanted: set[int]) -> bool:
        for entry in itertools.islice(self._unpinned(), max(1, self._kept_clean)):
            if entry.task and entry.task.done() and entry.is_dirty:
                self._finish(entry)
            is_busy = entry.is_dirty or (entry.task and not entry.task.done())
            if not is_busy and entry.key not in wanted:
                self.discard(entry.key)
                return True
        return False

    def _write_behind(self) -> None:
        """Clean the records that are next to leave, so that nobody waits for them then."""
        for entry in itertools.islice(self._unpinned(), max(0, self._kept_clean - len(self._free))):
            if entry.is_dirty and entry.task is None:
                self._start_write(entry)

    def _start_write(self, entry: Entry) -> None:
        entry.task = self._writers.submit(self._write, entry)
        self._count_write(self._compact_in_background)

    def _write(self, entry: Entry) -> None:
        self._log.write(entry.key, self.arena[entry.slot, : entry.size])

    def _finish(self, entry: Entry) -> None:
        """Complete an entry's read or write, here if no thread has begun it."""
        task, entry.task = entry.task, None
        with self._stalled():
            try:
                if task and not task.cancel():
                    task.result()
                elif entry.is_dirty:
                    self._write(entry)
                    compact = self._compact_in_background if self._overlap else self._log.compact
                    self._count_write(compact)
                else:
                    self._log.read(entry.key, self.arena[entry.slot])
            except BaseException:
                if not entry.is_dirty:
                    self.discard(entry.key)
                raise
        entry.is_dirty = False

    def _count_write(self, compact: Callable[[], None]) -> None:
        self._writes += 1
        if self._writes % _WRITES_PER_COMPACTION == 0:
            compact()

    def _compact_in_background(self) -> None:
        earlier = self._compaction
        if earlier is None or earlier.done():
            self._compaction = None
            if earlier:
                earlier.result()
            self._compaction = self._writers.submit(self._log.compact)

    @contextmanager
    def _stalled(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.stalled_seconds += time.perf_counter() - started
