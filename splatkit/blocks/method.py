"""The method that trains a splat block."""

import math

from splatkit.core.table import Table
from splatkit.kernels.backend import Status
from splatkit.methods.context import Clock, Setup
from splatkit.methods.splats.method import SplatMethod


class SmallSplats(SplatMethod):
    """A few Gaussians would grow to tint a whole block, and once merged its neighbours too."""

    def __init__(self, setup: Setup, largest_scale: float) -> None:
        super().__init__(setup)
        self._limit = math.log(largest_scale)

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        super().after_update(table, clock, status)
        table["log_scales"].clamp_(max=self._limit)
