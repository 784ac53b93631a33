"""Setting one rank's part of a paged run up."""

from __future__ import annotations

import dataclasses
from typing import Any

import psutil
from torch import Tensor

from splatkit.core.table import Table
from splatkit.distributed.placer import RankPlacer
from splatkit.distributed.pooled.gradients import PooledGradients
from splatkit.distributed.pooled.placement import Pooled
from splatkit.distributed.ranks import Ranks
from splatkit.offload.budget import Limits
from splatkit.offload.placement import Paged
from splatkit.offload.placer import PagedPlacer
from splatkit.training.placer import Start
from splatkit.training.protocols import Gradients, Placement
from splatkit.training.request import Request

# Of the host's free memory, for all of its ranks together.
_DEFAULT_HOST_SHARE = 0.5


class PooledPlacer(PagedPlacer, RankPlacer):
    def __init__(self, ranks: Ranks, local_rank: int, request: Request) -> None:
        RankPlacer.__init__(self, ranks, local_rank)
        PagedPlacer.__init__(self, request)

    def gradients(self, start: Start, placement: Placement) -> Gradients:
        return PooledGradients(self._method, self._placement, self._ranks)

    def _first_shared(self, template: Table) -> dict[str, Tensor]:
        return self.leaders_shared(template)

    def _paged(self, *parts: Any) -> Paged:
        return Pooled(self._ranks, *parts)

    def _own_limits(self, limits: Limits) -> Limits:
        if limits.host or self._ranks.neighbours == 1:
            return limits
        share = _DEFAULT_HOST_SHARE * psutil.virtual_memory().available / self._ranks.neighbours
        return dataclasses.replace(limits, host=psutil.Process().memory_info().rss + int(share))
