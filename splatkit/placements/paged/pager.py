"""Moving blocks between the store and tables on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.placements.paged.budget import Budget
from splatkit.placements.paged.cutting import cut_gaussians
from splatkit.placements.paged.directory import BLOCK
from splatkit.placements.paged.history import History
from splatkit.placements.paged.host_cache import HostCache
from splatkit.placements.paged.layout import Layout, stored_rows
from splatkit.placements.paged.link import DirectLink, StagedLink
from splatkit.placements.paged.slots import BLANK_LOGIT, MOVE, REACH_IN_SIGMAS, Slots
from splatkit.placements.paged.store import Store
from splatkit.raster.stages import MISSED_STEPS

_PARTS_AHEAD = 2
_MOST_APPENDED_ROWS = 2**18
# A launch gives each block a row of its grid, and CUDA allows no more rows.
_MOST_MOVES = 65_535


class Pager:
    """Blocks are described by rows of a BLOCK array. What arrives on the device is up to date.

    Attributes:
        bytes_in, bytes_out: the records that went to the device and came from it.
        travel: gives how far from its mean each row may be drawn, where rows move.
    """

    def __init__(
        self, store: Store, layout: Layout, history: History, budget: Budget, next_key: int = 0
    ) -> None:
        self.store, self.layout, self.history, self.budget = store, layout, history, budget
        self.next_key = next_key
        self.bytes_in = self.bytes_out = 0
        self.travel: Callable[[Table], Tensor | None] = lambda _: None
        self.cache = HostCache(store.log, budget.cache_slots, layout.largest_record, budget.overlap)
        self._link = (
            StagedLink(self.cache, budget.device, budget.staging_slots)
            if budget.staging_slots
            else DirectLink(self.cache)
        )

    def close(self) -> None:
        self._link.close()
        self.cache.close()

    def slots(self, count: int, with_state: bool = True) -> Slots:
        return Slots(self.layout, count, self._link.records, with_state)

    def bytes_of(self, blocks: np.ndarray) -> int:
        return int(self.layout.record_bytes(blocks["rows"], blocks["trained"]).sum())

    def announce(self, blocks: np.ndarray) -> None:
        """Say which blocks come next, soonest first."""
        self.cache.announce(blocks["key"][: self.budget.cache_slots].tolist())

    def send_ahead(self, blocks: np.ndarray) -> None:
        if self.budget.overlap:
            self._link.send_ahead(blocks["key"].tolist())

    def load(self, blocks: np.ndarray, into: Slots, slots: np.ndarray, changing: bool) -> None:
        """With `changing`, the caller must save the blocks, since their records may be dropped."""
        for batch in _batches(len(blocks), self._link.batch):
            keys = blocks["key"][batch].tolist()
            if len(blocks) > self._link.batch:
                self.announce(blocks[batch.start :])
            with self._link.inbound(keys) as places:
                moves = self._moves(blocks[batch], slots[batch], places)
                into.unpack(moves, blocks["stamp"][batch], self.history)
            for key in keys if changing else ():
                self.cache.discard(key)
        self.bytes_in += self.bytes_of(blocks)

    def blank(self, into: Slots, slots: np.ndarray) -> None:
        nothing = np.zeros(len(slots), BLOCK)
        for batch in _batches(len(slots)):
            moves = self._moves(nothing[batch], slots[batch], [0])
            into.unpack(moves, nothing["stamp"][batch], self.history)

    def save(
        self, blocks: np.ndarray, source: Slots, slots: np.ndarray, history: History | None = None
    ) -> np.ndarray:
        """Returns the blocks' new descriptions. `history` is theirs, if they are a step ahead."""
        blocks, history = blocks.copy(), history or self.history
        blocks["trained"], blocks["stamp"] = bool(source.table.state), history.steps
        blocks["bounds"] = source.bounds(slots, history, self.travel(source.table))
        sizes = self.layout.record_bytes(blocks["rows"], blocks["trained"])
        for batch in _batches(len(blocks), self._link.batch):
            keys = blocks["key"][batch].tolist()
            with self._link.outbound(keys, sizes[batch].tolist()) as places:
                source.pack(self._moves(blocks[batch], slots[batch], places), history)
        self.bytes_out += int(sizes.sum())
        return blocks

    def stream(self, parts: Sequence[np.ndarray], changing: bool = False) -> Iterator[Slots]:
        """Each part's blocks in the first slots of one table, which the next part overwrites."""
        if not parts:
            return
        into = self.slots(max(map(len, parts)))
        for number, blocks in enumerate(parts):
            self.announce(blocks)
            self.load(blocks, into, np.arange(len(blocks)), changing)
            if following := parts[number + 1 : number + 1 + _PARTS_AHEAD]:
                self.announce(np.concatenate(following))
                self.send_ahead(following[0])
            yield into

    def padded_tables(self, parts: Sequence[np.ndarray]) -> Iterator[Table]:
        """`stream`, to read. The blank rows are never drawn."""
        for blocks, slots in zip(parts, self.stream(parts), strict=True):
            yield slots.first(len(blocks))

    def in_parts(self, blocks: np.ndarray) -> list[np.ndarray]:
        size = self.budget.part_blocks
        return [blocks[start : start + size] for start in range(0, len(blocks), size)]

    def tables(self, parts: Sequence[np.ndarray], with_state: bool) -> Iterator[Table]:
        """Each part's rows as a table of their own, without the blanks."""
        for blocks, table in zip(parts, self.padded_tables(parts), strict=True):
            del table.state[MISSED_STEPS]
            table = table if with_state else Table(table.columns)
            table.take_rows(self.real_rows(blocks, np.arange(len(blocks))))
            yield table

    def real_rows(self, blocks: np.ndarray, slots: np.ndarray) -> Tensor:
        """The indices of the rows that are not blank, in a table with `blocks` in `slots`."""
        block, row = np.nonzero(np.arange(self.layout.block_rows) < blocks["rows"][:, None])
        return torch.from_numpy(slots[block] * self.layout.block_rows + row).to(self.budget.device)

    def append(self, table: Table, groups: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Make new blocks of a table's rows: of each of `groups`, or else of neighbours."""
        block_rows = self.layout.block_rows
        if groups is None:
            reaches = REACH_IN_SIGMAS * table["log_scales"].amax(1).exp()
            groups = cut_gaussians(table["means"].cpu().numpy(), reaches.cpu().numpy(), block_rows)
        blocks = np.zeros(len(groups), BLOCK)
        blocks["key"] = np.arange(self.next_key, self.next_key + len(groups))
        blocks["rows"] = [len(members) for members in groups]
        self.next_key += len(groups)
        step = min(self.budget.part_blocks, max(1, _MOST_APPENDED_ROWS // block_rows))
        with_state = any(tensor.any() for tensor in table.state.values())
        source = self.slots(min(step, len(groups)), with_state)
        for start in range(0, len(groups), step):
            batch = slice(start, start + step)
            _gather(table, groups[batch], source.first(len(groups[batch])))
            blocks[batch] = self.save(blocks[batch], source, np.arange(len(groups[batch])))
        return blocks

    def delete(self, blocks: np.ndarray) -> None:
        for key in blocks["key"].tolist():
            self.cache.delete(key)

    def flush(self) -> None:
        self._link.drain()
        self.cache.flush()

    def _moves(self, blocks: np.ndarray, slots: np.ndarray, places: list[int]) -> np.ndarray:
        moves = np.empty(len(blocks), MOVE)
        moves["record"] = np.array(places, np.int64) * self.layout.largest_record
        moves["slot"], moves["rows"] = slots, stored_rows(blocks["rows"])
        moves["with_state"] = blocks["trained"]
        moves["seed"] = (blocks["key"] * 0x2545F491 + blocks["stamp"] * 0x61C88647) & 0xFFFFFFFF
        return moves


def _batches(count: int, most: int = _MOST_MOVES) -> Iterator[slice]:
    size = min(most, _MOST_MOVES)
    return (slice(start, start + size) for start in range(0, count, size))


def _gather(table: Table, groups: Sequence[np.ndarray], into: Table) -> None:
    """Copy each group of rows to the start of a slot, and make the slot's other rows blank."""
    sources = np.full((len(groups), len(into) // len(groups)), -1)
    for slot, members in zip(sources, groups, strict=True):
        slot[: len(members)] = members
    picked: Tensor = torch.from_numpy(sources.ravel()).to(table.device)
    is_blank, picked = picked < 0, picked.clamp_min(0)
    for given, targets in ((table.columns, into.columns), (table.state, into.state)):
        for name, target in targets.items():
            if name not in given:
                target.zero_()
            elif target.device == table.device:
                torch.index_select(given[name].detach(), 0, picked, out=target)
            else:
                target.copy_(given[name].detach().index_select(0, picked))
    into["opacity_logits"].masked_fill_(is_blank.to(into.device), BLANK_LOGIT)
