"""The way between the host cache and the memory that kernels pack into and unpack from."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.sizes import format_size
from splatkit.placements.paged.host_cache import Entry, HostCache


class DirectLink:
    """Kernels on the CPU work in the cache's own memory.

    Attributes:
        records: [slots, record_bytes], on the device. `inbound` and `outbound` yield slots of it.
        batch: the most records to ask for at once.
    """

    def __init__(self, cache: HostCache) -> None:
        self._cache = cache
        self.records: Tensor = torch.from_numpy(cache.arena)
        self.batch = max(1, len(cache.arena) // 8)

    @contextmanager
    def inbound(self, keys: Sequence[int]) -> Iterator[list[int]]:
        with self._pinned(map(self._cache.pin, keys)) as entries:
            yield [entry.slot for entry in entries]

    @contextmanager
    def outbound(self, keys: Sequence[int], sizes: Sequence[int]) -> Iterator[list[int]]:
        with self._pinned(map(self._cache.pin_blank, keys, sizes)) as entries:
            yield [entry.slot for entry in entries]

    def send_ahead(self, keys: Sequence[int]) -> None:
        """Start to bring the records that come next to the device."""

    def drain(self) -> None:
        """Wait until every record that was sent out is in the cache."""

    def close(self) -> None:
        pass

    @contextmanager
    def _pinned(self, pinning: Iterator[Entry]) -> Iterator[list[Entry]]:
        entries: list[Entry] = []
        try:
            entries.extend(pinning)
            yield entries
        finally:
            self._release(entries)

    def _release(self, entries: list[Entry]) -> None:
        self._cache.unpin(entries)


class StagedLink(DirectLink):
    """Records cross to a GPU on a stream of their own, while the step before computes.

    A cache slot stays pinned until its copy is over. One stream carries both directions, so a
    record that is fetched right after it left arrives as it was sent.
    """

    def __init__(self, cache: HostCache, device: torch.device, staging_slots: int) -> None:
        """Half of the staging slots are for each direction."""
        super().__init__(cache)
        self._host, self._device = self.records, device
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self.batch = max(1, min(self.batch, staging_slots // 2))
        shape = 2 * self.batch, self._host.shape[1]
        self.records = torch.empty(shape, dtype=torch.uint8, device=device)
        self._arrived: dict[int, int] = {}
        self._in_flight: deque[tuple[Any, list[Entry]]] = deque()
        # Kernels that are still queued may be using the memory that `records` was given.
        self._stream.wait_stream(self._compute)
        if device.type == "cuda":
            # Torch's pinned allocations round up to a power of two, which would break the limit.
            with torch.cuda.device(device):
                host = self._host
                status = torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
            if int(status):
                cause = f"{format_size(host.nbytes)} of it cannot be pinned for the GPU"
                raise InputError("--host-memory", cause, "Pass a smaller size")

    @contextmanager
    def inbound(self, keys: Sequence[int]) -> Iterator[list[int]]:
        self._upload(keys)
        self._compute.wait_stream(self._stream)
        yield [self._arrived.pop(key) for key in keys]
        self._stream.wait_stream(self._compute)

    @contextmanager
    def outbound(self, keys: Sequence[int], sizes: Sequence[int]) -> Iterator[list[int]]:
        for key in keys:
            self._arrived.pop(key, None)
        slots = list(range(self.batch, self.batch + len(keys)))
        self._compute.wait_stream(self._stream)
        yield slots
        self._stream.wait_stream(self._compute)
        with self._copying(map(self._cache.pin_blank, keys, sizes)) as entries:
            for entry, slot in zip(entries, slots, strict=True):
                target = self._host[entry.slot, : entry.size]
                target.copy_(self.records[slot, : entry.size], non_blocking=True)

    def send_ahead(self, keys: Sequence[int]) -> None:
        ready = [key for key in keys if key in self._arrived or self._cache.is_ready(key)]
        self._upload(ready[: self.batch])

    def drain(self) -> None:
        self._retire(0)

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr())

    @property
    def _compute(self) -> Any:
        return self._runtime.current_stream(self._device)

    def _upload(self, keys: Sequence[int]) -> None:
        missing = [key for key in keys if key not in self._arrived]
        spare = self._arrived.keys() - set(keys)
        while len(self._arrived) + len(missing) > self.batch:
            del self._arrived[spare.pop()]
        free = set(range(self.batch)) - set(self._arrived.values())
        with self._copying(map(self._cache.pin, missing)) as entries:
            for entry in entries:
                slot = self._arrived[entry.key] = free.pop()
                source = self._host[entry.slot, : entry.size]
                self.records[slot, : entry.size].copy_(source, non_blocking=True)

    @contextmanager
    def _copying(self, pinning: Iterator[Entry]) -> Iterator[list[Entry]]:
        self._retire(min(2, len(self._host) // self.batch - 1))
        with self._pinned(pinning) as entries, self._runtime.stream(self._stream):
            yield entries

    def _release(self, entries: list[Entry]) -> None:
        event = self._runtime.Event()
        event.record(self._stream)
        self._in_flight.append((event, entries))

    def _retire(self, most_left: int) -> None:
        while len(self._in_flight) > most_left:
            event, entries = self._in_flight.popleft()
            event.synchronize()
            self._cache.unpin(entries)
