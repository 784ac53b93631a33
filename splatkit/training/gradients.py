"""Turning views into gradients, where one process holds every row that they show."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import torch

from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments
from splatkit.methods.context import Clock, Sample
from splatkit.raster.step import AdamTensors, FusedStep, StepPlan
from splatkit.training.protocols import FusableMethod, Method, Outcome, SupplementedMethod


class LocalGradients:
    def __init__(self, method: Method, device: torch.device) -> None:
        self._method, self._fused = method, FusedStep(device)
        # A check against a protocol is too slow to make at every step.
        self._fusable = cast(FusableMethod, method)
        self._supplemented = method if isinstance(method, SupplementedMethod) else None
        self._stored_views = 0
        self.status = self._fused.status

    def fuse(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        tensors: AdamTensors,
        state: Callable[[StepPlan], Arguments],
    ) -> None:
        self.supplement(table, [sample], clock)
        plan = self._fusable.plan(table, sample, clock)
        self._fused.run(plan, tensors, state(plan))

    def store(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        for sample in batch:
            self.status.loss.add_(self._method.backward(table, sample, clock, 1 / len(batch)))
        self._stored_views += len(batch)

    def supplement(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        """Goes before the step's own gradients, while the rows are as the last step left them."""
        if self._supplemented:
            for sample in batch:
                self._supplemented.supplement(table, sample, clock, 1 / len(batch))

    def settle(self) -> Outcome:
        report, stored = self._fused.settle(), self._stored_views
        self._stored_views = 0
        return Outcome(report.completed_steps + stored, report.loss)

    def release(self) -> None:
        self._fused.release()
