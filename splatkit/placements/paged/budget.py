"""Room: how the memory limits are shared out, and how much disk a run needs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from splatkit.core.errors import InputError
from splatkit.core.memory import free_bytes
from splatkit.core.sizes import format_size
from splatkit.placements.paged.layout import Layout
from splatkit.placements.paged.settings import PagingSettings
from splatkit.placements.paged.store import Store
from splatkit.placements.placement import WORKING_BYTES_PER_ROW

_CPU = torch.device("cpu")
# The image, its gradient and the loss's partial sums, with autograd's copies.
_BYTES_PER_PIXEL = 200
# Python's books: a block's place in the log, its row of the directory, its entry in the cache.
_BYTES_PER_BLOCK = 600
# Libraries that load later, the threads' heaps, and scoring.
_RESERVED_BYTES = 2**26
# The rest is for what allocators keep back.
_USABLE_SHARE = 0.85
_DEFAULT_HOST_SHARE = 0.5
_WORKING_SHARE_ON_CPU = 0.55
_SCRATCH_SHARE_BESIDE_GPU = 0.15
_STAGING_SHARE = 0.15
_FEWEST_SLOTS = 2
_MOST_PART_ROWS = 2**21
_LEAST_SCRATCH_BYTES = 2**26
_RUNG = 2**0.25


@dataclass(frozen=True)
class Limits:
    """In bytes, of the whole process; 0 is what is free."""

    host: int = 0
    gpu: int = 0


@dataclass(frozen=True)
class Budget:
    """
    Attributes:
        capacity: the most blocks in the working set. While none are, its memory serves a stream
            of parts, and the splats of a split view.
        staging_slots: records on the device, on their way in or out. 0 where it is the host.
        scratch_bytes: host memory for seeding.
    """

    device: torch.device
    capacity: int
    part_blocks: int
    splat_bytes: int
    cache_slots: int
    staging_slots: int
    scratch_bytes: int
    overlap: bool
    working_bytes: int = 0


def share_out(
    layout: Layout,
    settings: PagingSettings,
    limits: Limits,
    device: torch.device,
    *,
    rows: int,
    pixels: int,
    photo_bytes: int,
    earlier: int = 0,
) -> Budget:
    """`pixels` is the size of the largest view, and `photo_bytes` what photos have yet to take.

    `earlier` is the `working_bytes` that a resumed run had.
    """
    record = layout.largest_record
    slot = layout.block_rows * (layout.table_row_bytes(True) + WORKING_BYTES_PER_ROW)
    beside_rows = pixels * _BYTES_PER_PIXEL + photo_bytes
    host = (_USABLE_SHARE if limits.host else _DEFAULT_HOST_SHARE) * free_bytes(_CPU, limits.host)
    host -= _RESERVED_BYTES + rows / layout.block_rows * _BYTES_PER_BLOCK
    if device.type == "cpu":
        host -= beside_rows
        asked = settings.bytes_of("working_set")
        working = min(asked or _steady(_WORKING_SHARE_ON_CPU * host, earlier), host)
        cache, scratch, staging = host - working, working, 0
    else:
        free = _USABLE_SHARE * free_bytes(device, limits.gpu) - beside_rows
        working = min(settings.bytes_of("working_set") or free, (1 - _STAGING_SHARE) * free)
        staging = max(2, int(_STAGING_SHARE * working / record))
        scratch = _SCRATCH_SHARE_BESIDE_GPU * host
        cache = host - scratch
    cache = min(settings.bytes_of("cache") or cache, cache)

    device_flag = "--host-memory" if device.type == "cpu" else "--gpu-memory"
    _require(working, slot, "working set", settings.bytes_of("working_set"), device_flag)
    _require(cache, record, "cache", settings.bytes_of("cache"), "--host-memory")
    capacity = min(int(working / slot), (2**31 - 1) // layout.block_rows)
    part_blocks = max(1, min(capacity // 3, _MOST_PART_ROWS // layout.block_rows))
    return Budget(
        device=device,
        capacity=capacity,
        part_blocks=part_blocks,
        splat_bytes=int(working) - part_blocks * slot,
        cache_slots=int(cache / record),
        staging_slots=staging,
        scratch_bytes=max(int(scratch), _LEAST_SCRATCH_BYTES),
        overlap=settings.overlap,
        working_bytes=int(working),
    )


def _steady(size: float, earlier: int) -> float:
    """A result's bits depend on the working set's size, and free memory is never twice the same."""
    if size / _RUNG**1.5 < earlier < size * _RUNG**1.5:
        return earlier
    return int(_RUNG ** round(math.log(size, _RUNG))) if size > 1 else size


def _require(have: float, each: int, name: str, asked: int, flag: str) -> None:
    least = _FEWEST_SLOTS * each
    if have < least:
        subject = f"--paging.{name.replace(' ', '-')}" if 0 < asked < least else flag
        cause = (
            f"leaves {format_size(max(0, have))} for the {name}, which needs {format_size(least)}"
        )
        remedy = "Raise it, or pass a larger --downscale or a smaller --paging.block-rows"
        raise InputError(subject, cause, remedy)


# A trained block's record stands beside dead ones, and those that the last checkpoint holds.
_COPIES = 1.5
# A round of densification rewrites every trained block between two checkpoints.
_COPIES_WITH_GROWTH = 2.5


def needed_bytes(layout: Layout, rows: int, trained_rows: float, grows: bool) -> int:
    copies = _COPIES_WITH_GROWTH if grows else _COPIES
    return int(rows * layout.row_bytes(False) + copies * trained_rows * layout.row_bytes(True))


def require_room(store: Store, needed: int, layout: Layout) -> None:
    """What the store already takes counts towards `needed`."""
    have = store.free_bytes() + store.used_bytes()
    if needed > have:
        cause = f"has room for {format_size(have)}, and this run needs about {format_size(needed)}"
        remedy = "Use a larger disk, fewer Gaussians or a lower --splats.sh-degree"
        halved = "" if layout.half else ", or pass --paging.precision half"
        raise InputError(store.folder, cause, remedy + halved)


def room_for_rows(store: Store, layout: Layout, blocks: np.ndarray) -> int:
    """How many rows a round of densification may add."""
    trained = int(blocks["rows"][blocks["trained"]].sum(dtype=np.int64))
    row_bytes = layout.row_bytes(True)
    free = store.free_bytes() + store.log.waste(committed=True) - trained * row_bytes
    return max(0, int(free / (_COPIES_WITH_GROWTH * row_bytes)))
