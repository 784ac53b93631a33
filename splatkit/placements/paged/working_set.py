"""The blocks on the device. From view to view, only the difference moves.

Every slot takes part in every step, as all rows do in memory, so the set is kept little larger than
the views need. Blocks that are away catch up when they return.

Catching up rounds otherwise than the steps that it stands for, so the bits of a result depend on
which blocks were here when. A run that is to resume bit for bit must stash the whole set.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from splatkit.placements.paged.direct_io import ALIGNMENT, aligned_bytes
from splatkit.placements.paged.directory import Directory, Frustum
from splatkit.placements.paged.pager import Pager
from splatkit.placements.paged.slots import Slots

# A step of an idle block costs a few times less than moving it on a CPU, and far less on a GPU.
_SPARE = {"cpu": 1.2, "cuda": 2.0}
_RECENT_VIEWS = 100
_NEVER = np.iinfo(np.int32).max
# A stashed slot is a record of the log, under a key that no block reaches.
_FIRST_STASH_KEY = 2**62


class WorkingSet:
    """
    Attributes:
        slots: None while no block is on the device.
        upcoming: the blocks that the next views need, by their position in the order.
        hits, misses: blocks that a view needed and found there, and did not.
    """

    def __init__(self, pager: Pager, directory: Directory, let_go: Callable[[], None]) -> None:
        """`let_go` is called before the table is dropped."""
        self.slots: Slots | None = None
        self.hits = self.misses = 0
        self._pager, self._let_go = pager, let_go
        self._needs: deque[int] = deque(maxlen=_RECENT_VIEWS)
        self._held = np.zeros(0, np.int64)  # The block in each slot, or -1.
        self._views = 0
        self.use(directory)

    def use(self, directory: Directory) -> None:
        """Only while no block is on the device."""
        self.directory = directory
        self._is_held = np.zeros(len(directory), bool)
        self._last_use = np.zeros(len(directory), np.int64)
        self._next_use = np.full(len(directory), _NEVER, np.int32)
        self.upcoming: dict[int, np.ndarray] = {}

    def hold(self, frustum: Frustum) -> tuple[np.ndarray, bool]:
        """The blocks that a view needs, and whether they fit. If not, the device is left empty."""
        # A block's bounds are brought up to date as it leaves, and may then show that it is needed.
        while True:
            needed = self.directory.visible(frustum)
            missing = needed[~self._is_held[needed]]
            free = np.flatnonzero(self._held < 0)
            if self.slots is None and len(needed) > self._pager.budget.capacity:
                self.misses += len(needed)
                return needed, False
            if self.slots is None:
                self._allocate(self._size_for(len(needed)))
            elif not len(needed) <= self.slots.count <= 2 * self._size_for(len(needed)):
                self.release()
            elif len(missing) > len(free):
                self._evict(self._victims(needed, len(missing) - len(free)))
            else:
                break
        pager, slots = self._pager, free[: len(missing)]
        pager.load(self.directory.blocks[missing], self.slots, slots, changing=True)
        pager.blank(self.slots, np.setdiff1d(np.flatnonzero(self._is_stale), slots))
        self._held[slots], self._is_held[missing], self._is_stale[:] = missing, True, False
        self._views += 1
        self._last_use[needed] = self._views
        self._needs.append(len(needed))
        self.hits += len(needed) - len(missing)
        self.misses += len(missing)
        return needed, True

    def rows_of(self, held: np.ndarray) -> Tensor:
        """The indices of these blocks' rows in the table."""
        slots = np.flatnonzero(np.isin(self._held, held))
        return self._pager.real_rows(self.directory.blocks[self._held[slots]], slots)

    def expect(self, upcoming: dict[int, np.ndarray]) -> None:
        """Start to fetch what the next views need, and spare it from eviction."""
        self._note(upcoming)
        newcomers = [
            blocks[(self._next_use[blocks] == distance) & ~self._is_held[blocks]]
            for distance, blocks in enumerate(upcoming.values())
        ]
        self._pager.announce(self.directory.blocks[np.concatenate(newcomers)])
        self._pager.send_ahead(self.directory.blocks[newcomers[0]])

    def saved_directory(self) -> Directory:
        """Save the blocks, and leave them and this set's own directory as they are."""
        directory, slots = Directory(self.directory.blocks.copy()), np.flatnonzero(self._held >= 0)
        self._save(slots, directory)
        return directory

    def stash(self) -> dict[str, Tensor]:
        """Put the slots of a CPU into the log as they are, and give all else that `restore` needs.

        They count until `drop_stash`. A disk that is short of room gets none.
        """
        store, slots = self._pager.store, np.flatnonzero(self._held >= 0)
        if 2 * len(slots) * self._slot_bytes > store.free_bytes():
            return {}
        record = aligned_bytes(self._slot_bytes)
        for slot in slots.tolist():
            for own, stashed in self._pieces(slot, record):
                stashed[:] = own
            store.log.write(_FIRST_STASH_KEY + slot, record)
        books = {
            "held": self._held,
            "bounds": self.directory.blocks["bounds"][self._held[slots]],
            "last_use": self._last_use - self._views,
            "needs": np.array(self._needs, np.int64),
        }
        books |= {f"upcoming/{position}": blocks for position, blocks in self.upcoming.items()}
        return {name: torch.tensor(each) for name, each in books.items()}

    def drop_stash(self) -> None:
        self._pager.store.log.remove_from(_FIRST_STASH_KEY)

    def restore(self, stash: Mapping[str, Tensor]) -> None:
        """Where the stash does not fit, the set starts empty, as the blocks' own records allow."""
        pager, books = self._pager, {name: each.numpy() for name, each in stash.items()}
        on_cpu = pager.budget.device.type == "cpu"
        if books and on_cpu and len(books["held"]) <= pager.budget.capacity:
            self._last_use = books["last_use"].copy()
            self._needs.extend(books["needs"].tolist())
            positions = sorted(int(name.partition("/")[2]) for name in books if "/" in name)
            self._note({position: books[f"upcoming/{position}"] for position in positions})
            if len(books["held"]):
                self._unstash(books["held"], books["bounds"])
        self.drop_stash()

    def release(self) -> None:
        self._evict(np.flatnonzero(self._held >= 0))
        self._let_go()
        self.slots, self._held = None, np.zeros(0, np.int64)

    def _unstash(self, held: np.ndarray, bounds: np.ndarray) -> None:
        self._allocate(len(held))
        assert self.slots is not None
        slots, record = np.flatnonzero(held >= 0), aligned_bytes(self._slot_bytes)
        self._pager.blank(self.slots, np.flatnonzero(held < 0))
        for slot in slots.tolist():
            self._pager.store.log.read(_FIRST_STASH_KEY + slot, record)
            for own, stashed in self._pieces(slot, record):
                own[:] = stashed
        self._held[:], self._is_held[held[slots]], self._is_stale[:] = held, True, False
        blocks = self.directory.blocks[held[slots]]
        blocks["bounds"] = bounds
        self.directory.replace(held[slots], blocks)

    @property
    def _slot_bytes(self) -> int:
        layout = self._pager.layout
        with_missed_steps = layout.block_rows * (layout.table_row_bytes(True) + 4)
        return -(-with_missed_steps // ALIGNMENT) * ALIGNMENT

    def _pieces(self, slot: int, record: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The bytes of each tensor of a slot, and their place in its record."""
        assert self.slots is not None
        rows, start = self._pager.layout.block_rows, 0
        for _, tensor in sorted(self.slots.table.flattened().items()):
            own = tensor[slot * rows :][:rows].numpy().reshape(-1).view(np.uint8)
            yield own, record[start : start + len(own)]
            start += len(own)

    def _note(self, upcoming: dict[int, np.ndarray]) -> None:
        for blocks in self.upcoming.values():
            self._next_use[blocks] = _NEVER
        for distance, blocks in reversed(list(enumerate(upcoming.values()))):
            self._next_use[blocks] = distance
        self.upcoming = upcoming

    def _size_for(self, need: int) -> int:
        budget = self._pager.budget
        fitting = [size for size in map(len, self.upcoming.values()) if size <= budget.capacity]
        wanted = math.ceil(_SPARE[budget.device.type] * max(1, need, *self._needs, *fitting))
        return max(1, min(wanted, budget.capacity, len(self.directory)))

    def _allocate(self, count: int) -> None:
        self.slots, self._held = self._pager.slots(count), np.full(count, -1)
        self._is_stale = np.ones(count, bool)  # Slots that are neither held nor blank.

    def _victims(self, needed: np.ndarray, count: int) -> np.ndarray:
        """The slots that are needed again last, or else were needed longest ago."""
        slots = np.flatnonzero((self._held >= 0) & ~np.isin(self._held, needed))
        blocks = self._held[slots]
        return slots[np.lexsort((self._last_use[blocks], -self._next_use[blocks]))[:count]]

    def _evict(self, slots: np.ndarray) -> None:
        if len(slots):
            self._save(slots, self.directory)
            self._is_held[self._held[slots]] = False
            self._held[slots], self._is_stale[slots] = -1, True

    def _save(self, slots: np.ndarray, directory: Directory) -> None:
        if self.slots is not None and len(slots):
            blocks = self._held[slots]
            directory.replace(blocks, self._pager.save(directory.blocks[blocks], self.slots, slots))
