"""One step on paged rows over ranks."""

from __future__ import annotations

from splatkit.core.table import Table
from splatkit.distributed.gradients import ShardedGradients, sum_shared_gradients
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.whole_frames import whole_frames
from splatkit.kernels.arguments import Arguments
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.offload.gradients import PagedGradients
from splatkit.offload.placement import Paged
from splatkit.raster.step import AdamTensors, StepPlan


class PooledGradients(PagedGradients):
    """Where a view fits on every rank, the working sets are shards like any others."""

    def __init__(self, method: SplatMethod, placement: Paged, ranks: Ranks) -> None:
        super().__init__(method, placement)
        self._ranks = ranks
        self._sharded: ShardedGradients | None = None

    def release(self) -> None:
        self._sharded = None

    def _supplement(self, sample: Sample, clock: Clock, weight: float = 1.0) -> None:
        with whole_frames(self._ranks, self._ranks.size):
            super()._supplement(sample, clock, weight / self._ranks.size)
        # A whole step sums them with its own.
        if self._placement.is_split:
            sum_shared_gradients(self._ranks, self._placement.with_shared(Table({})))

    def _whole_step(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        plan: StepPlan,
        tensors: AdamTensors,
        step: Arguments,
    ) -> float:
        sharded = self._sharded or ShardedGradients(self._method, self._ranks, supplements=False)
        self._sharded = sharded
        self._placement.look_ahead()
        sharded.fuse(table, sample, clock, tensors, lambda _: step)
        return sharded.settle().loss
