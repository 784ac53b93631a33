"""Decoded photos within a memory limit, read ahead and uploaded by a pool of threads."""

from __future__ import annotations

import os
import time
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import fields
from itertools import islice
from typing import Any

import torch

from splatkit.core.photo import Photo
from splatkit.scenes.scene import View

_MOST_THREADS = 16


class PhotoCache:
    """Photos by index into `views`. Use it from one thread, as a context manager.

    Cached photos and those being decoded never take more than `limit_bytes` together, unless one
    alone does. The photo used last is evicted first: in shuffled epochs it is the one needed
    latest, so a cache that holds a third of the photos hits nearly a third of the time.

    Attributes:
        wait_seconds: Time that `get` has spent waiting for photos.
        used_bytes: The size of the photos cached or being decoded.
        decodes: How many photos were sent to be decoded.
    """

    def __init__(
        self,
        views: Sequence[View],
        limit_bytes: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.wait_seconds, self.used_bytes, self.decodes = 0.0, 0, 0
        self._views, self.limit_bytes, device = views, limit_bytes, torch.device(device)
        self._uploads = _Uploads(device) if device.type == "cuda" else None
        self._sizes = [view.nbytes for view in views]
        self._entries: OrderedDict[int, Photo | Future[Photo]] = OrderedDict()  # Last used last.
        self._upcoming: deque[int] = deque()
        threads = min(_usable_cores(), _MOST_THREADS)
        capacity = limit_bytes // max(self._sizes, default=1)
        self._lookahead = max(1, min(2 * threads, capacity // 2))
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="splatkit-photos")

    def __enter__(self) -> PhotoCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._entries.clear()
        self.used_bytes = 0

    def get(self, index: int) -> Photo:
        """The photo, on the device. Raises InputError where it proves undecodable."""
        if self._upcoming and self._upcoming[0] == index:
            self._upcoming.popleft()
        photo = self._entries.get(index)
        if not isinstance(photo, Photo):
            started = time.perf_counter()
            photo = self._finish(index)
            self.wait_seconds += time.perf_counter() - started
        self._entries.move_to_end(index)
        if len(self._entries) < len(self._views):
            self._read_ahead(index)
        return photo

    def prefetch(self, indices: Iterable[int]) -> None:
        """Say which photos come next, in order, in place of any earlier list. Does not block."""
        if len(self._entries) == len(self._views):
            return
        self._upcoming = deque(map(int, indices))
        self._read_ahead(None)
        for index in self._upcoming:
            if index not in self._entries:
                if self.used_bytes + self._sizes[index] > self.limit_bytes:
                    break
                self._start(index)

    def _finish(self, index: int) -> Photo:
        pending = self._entries.get(index)
        if pending is None:
            if not self._make_room(index, keep=set(islice(self._upcoming, self._lookahead))):
                self._make_room(index, keep=(), blocking=True)
            self._reserve(index, Future())
        try:
            # Rather than wait behind the queue, decode here what no thread has begun.
            if isinstance(pending, Future) and not pending.cancel():
                photo = pending.result()
            else:
                photo = self._load(index)
            if self._uploads:
                self._uploads.hand_over(photo)
            self._entries[index] = photo
        except BaseException:
            self._drop(index)
            raise
        return photo

    def _load(self, index: int) -> Photo:
        photo = self._views[index].read()
        return self._uploads.send(photo) if self._uploads else photo

    def _read_ahead(self, in_use: int | None) -> None:
        window = list(islice(self._upcoming, self._lookahead))
        for index in window:
            if index not in self._entries:
                if not self._make_room(index, keep={in_use, *window}):
                    return
                self._start(index)

    def _start(self, index: int) -> None:
        self._reserve(index, self._pool.submit(self._load, index))

    def _reserve(self, index: int, entry: Future[Photo]) -> None:
        self._entries[index] = entry
        self._entries.move_to_end(index, last=False)
        self.used_bytes += self._sizes[index]
        self.decodes += 1

    def _make_room(self, index: int, keep: Container[int | None], blocking: bool = False) -> bool:
        excess = self.used_bytes + self._sizes[index] - self.limit_bytes
        victims = []
        for other, entry in reversed(self._entries.items()):
            if excess <= 0:
                break
            if other not in keep and (blocking or isinstance(entry, Photo) or not entry.running()):
                victims.append(other)
                excess -= self._sizes[other]
        if excess > 0 and not blocking:
            return False
        for other in victims:
            entry = self._entries[other]
            if isinstance(entry, Future) and not entry.cancel() and not entry.done():
                if not blocking:
                    return False
                wait([entry])
            self._drop(other)
        return True

    def _drop(self, index: int) -> None:
        del self._entries[index]
        self.used_bytes -= self._sizes[index]


class _Uploads:
    """Photos cross to a GPU on a stream of their own, while the steps before theirs compute.

    The thread that decoded a photo also waits for its copy, so the training stream never does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def send(self, photo: Photo) -> Photo:
        """Only pinned memory is copied in the background. Torch keeps it for the next photo."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            planes: list[Any] = [
                plane if plane is None else plane.pin_memory().to(self._device, non_blocking=True)
                for plane in _planes(photo)
            ]
            arrived = torch.cuda.Event(blocking=True)
            arrived.record(self._stream)
            arrived.synchronize()
        return Photo(*planes)

    def hand_over(self, photo: Photo) -> None:
        """Or the next photo could take an evicted one's memory while a queued step reads it."""
        for plane in _planes(photo):
            if plane is not None:
                plane.record_stream(torch.cuda.current_stream(self._device))


def _planes(photo: Photo) -> list[Any]:
    return [getattr(photo, field.name) for field in fields(Photo)]


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
