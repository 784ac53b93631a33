"""A step over ranks: each projects its own rows, and draws its own bands with everyone's splats."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.distributed.partition import Partition
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.route import Arrival
from splatkit.distributed.whole_frames import whole_frames
from splatkit.kernels.arguments import Arguments
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.growth import STATISTICS
from splatkit.raster.band import LOSS_MARGIN
from splatkit.raster.step import AdamTensors, StepPlan
from splatkit.raster.structs import SPLAT_FLOATS
from splatkit.training.protocols import Method
from splatkit.training.staged import Portion, Projected, StagedGradients

# Each view of a round keeps about 100 bytes for every row, so this many take a gigabyte.
_MOST_ROUND_ROWS = 10_000_000


def round_size(batch: int, ranks: int, rows: int) -> int:
    """How many views travel together. A batch has two rounds or more, so that they can overlap."""
    return max(1, min(math.ceil(batch / 2), ranks, _MOST_ROUND_ROWS * ranks // max(1, rows)))


@dataclass(eq=False)
class _Round:
    """`arrivals` are first the splats on their way out, and then the gradients coming back."""

    views: list[Projected]
    partition: Partition
    arrivals: list[Arrival]


class ShardedGradients(StagedGradients):
    """`note` is told each round's views and their partition.

    Without `supplements`, calling a method's `supplement` is left to the caller.
    """

    def __init__(
        self,
        method: Method,
        ranks: Ranks,
        note: Callable[[Sequence[Sample], Partition], None] = lambda *_: None,
        supplements: bool = True,
    ) -> None:
        super().__init__(method, ranks.device)
        self._supplemented = self._supplemented if supplements else None
        self._ranks, self._note = ranks, note

    def fuse(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        tensors: AdamTensors,
        state: Callable[[StepPlan], Arguments],
    ) -> None:
        self.supplement(table, [sample], clock)
        for view, gradients in self.splat_gradients(table, [sample], clock):
            self.update(view, gradients, tensors, state(view.plan))
        sum_shared_gradients(self._ranks, table)

    def store(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        if self.is_staged:
            super().store(table, batch, clock)
        else:
            self.supplement(table, batch, clock)
            self._store_through_autograd(table, batch, clock)
        sum_shared_gradients(self._ranks, table)

    def supplement(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        """Every rank takes the whole loss, and their gradients are summed, so each has a share."""
        if self._supplemented:
            size = self._ranks.size
            with whole_frames(self._ranks, size):
                for sample in batch:
                    self._supplemented.supplement(table, sample, clock, 1 / (len(batch) * size))

    def divide(self, splats: Tensor, width: int, height: int) -> Portion:
        partition = Partition(self._ranks, splats[None], [(width, height)], LOSS_MARGIN)
        return (partition.own[0].band if partition.own else None), partition.route

    def splat_gradients(
        self, table: Table, batch: Sequence[Sample], clock: Clock
    ) -> Iterator[tuple[Projected, list[Tensor]]]:
        """While one round is drawn, the next one's splats and the last one's gradients travel."""
        size = round_size(len(batch), self._ranks.size, len(table) + table.rows_elsewhere)
        rounds = (
            self._send(table, batch[start : start + size], clock, start // size % 3)
            for start in range(0, len(batch), size)
        )
        returning: _Round | None = None
        current: _Round | None = next(rounds)
        while current:
            following = next(rounds, None)
            self._draw_round(table, current, clock)
            if returning:
                yield from _collected(returning)
            returning, current = current, following
        assert returning
        yield from _collected(returning)

    def _send(self, table: Table, samples: Sequence[Sample], clock: Clock, slot: int) -> _Round:
        rows = self.buffers(f"splats {slot}", len(samples), len(table), SPLAT_FLOATS)
        colors = self.buffers(f"colors {slot}", len(samples), len(table), 3)
        views = [
            self.project(table, sample, clock, [rows[number], colors[number]])
            for number, sample in enumerate(samples)
        ]
        sizes = [(sample.camera.width, sample.camera.height) for sample in samples]
        partition = Partition(self._ranks, rows, sizes, LOSS_MARGIN)
        arrivals = [partition.route.begin_send(each.flatten(0, 1)) for each in (rows, colors)]
        self._note(samples, partition)
        return _Round(views, partition, arrivals)

    def _draw_round(self, table: Table, this: _Round, clock: Clock) -> None:
        partition, count = this.partition, sum(this.partition.route.received)
        splats = [partition.per_share(arrival()) for arrival in this.arrivals]
        gradients = [
            torch.empty(count, width, device=table.device)
            for width in this.views[0].gradient_widths
        ]
        outputs = [partition.split(each) for each in gradients]
        for number, share in enumerate(partition.own):
            sample = this.views[share.view].sample
            given, filled = ([each[number] for each in group] for group in (splats, outputs))
            self.draw(table, sample, clock, given, share.band, filled)
        this.arrivals = [
            partition.route.begin_send_back(partition.as_arrived(each)) for each in gradients
        ]

    def _store_through_autograd(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        """Every rank takes the loss of the whole frame, weighted by its share of the rows.

        Those weights add up to 1, so what is learned after blending gets its gradient once, and a
        mean over a rank's rows becomes its part of the mean over all.
        """
        own = len(table) or 1e-3  # A rank without rows still draws, so it needs some weight.
        share = own / self._ranks.total(torch.tensor(own, dtype=torch.float64)).item()
        rows_as_if_all = Table(table.columns, table.state, table.shared, part=table.part)
        # The method divides its statistics by the weight, which the splats' gradients do not carry.
        if STATISTICS in table.state:
            table.state[STATISTICS][:, 0] /= share
        with whole_frames(self._ranks, 1 / share):
            for sample in batch:
                loss = self._method.backward(rows_as_if_all, sample, clock, share / len(batch))
                self.status.loss.add_(loss if len(table) else loss.nan_to_num(), alpha=share)
        if STATISTICS in table.state:
            table.state[STATISTICS][:, 0] *= share
        self.count(len(batch))


def sum_shared_gradients(ranks: Ranks, table: Table) -> None:
    learned = [tensor for _, tensor in sorted(table.shared.items()) if tensor.requires_grad]
    if not learned:
        return
    pieces = [torch.zeros_like(t) if t.grad is None else t.grad for t in learned]
    used = pieces[0].new_tensor([tensor.grad is not None for tensor in learned])
    total = ranks.total(torch.cat([*(piece.flatten() for piece in pieces), used]))
    *sums, used = total.split([*(tensor.numel() for tensor in learned), len(learned)])
    for tensor, gradient, is_used in zip(learned, sums, used.tolist(), strict=True):
        tensor.grad = gradient.view_as(tensor).to(tensor, copy=True) if is_used else None


def _collected(done: _Round) -> Iterator[tuple[Projected, list[Tensor]]]:
    sums = [arrival().unflatten(0, (len(done.views), -1)) for arrival in done.arrivals]
    for number, view in enumerate(done.views):
        yield view, [each[number] for each in sums]
