"""Adam: gradients then update, or the two fused where the method allows it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.methods.context import Clock, Sample
from splatkit.raster.step import AdamTensors, StepPlan
from splatkit.training.gradients import LocalGradients
from splatkit.training.protocols import FusableMethod, Gradients, Method, Outcome, Stride

BETAS = (0.9, 0.999)
EPSILON = 1e-15
MISSED_STEPS = "sh_rest.missed_steps"
_MAX_MISSED = constant("MAX_MISSED_STEPS")
_LAGS = np.arange(1, _MAX_MISSED + 1)


class Adam:
    """The fused step defers the updates of higher harmonics that get no gradient.

    Without a gradient, Adam's moments only decay, so k such steps have a closed form. A row applies
    it when it is next seen, and ends up where ordinary Adam would on the same gradients.

    A batch of B views stands for B steps (Zhao et al., "Grendel", 2024): the betas are raised to
    the power B, the rates grow with its root, and epsilon shrinks with its root.
    """

    def __init__(
        self,
        method: Method,
        device: torch.device,
        gradients: Gradients | None = None,
        batch: int = 1,
    ) -> None:
        self._method, self._backend, self._batch = method, backend_for(device), batch
        self._is_fusable = isinstance(method, FusableMethod) and method.is_fusable
        self._gradients = gradients or LocalGradients(method, device)
        # Twice as long as a row can wait, since void steps write ahead of the completed ones.
        self._recent_rates = np.zeros(2 * _MAX_MISSED)
        # Entry [k, i]: the weight, after k missed steps, of the rate i + 1 steps before the next.
        power = np.arange(_MAX_MISSED)[:, None] - np.arange(_MAX_MISSED)
        self._drift_weights = np.where(power > 0, (BETAS[0] / math.sqrt(BETAS[1])) ** abs(power), 0)

    def stride(self, clock: Clock) -> Stride:
        return Stride(self._batch, self._batch)

    def step(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        root, views = math.sqrt(1 - BETAS[1] ** clock.step), len(batch)
        correction = math.sqrt(views) * root / (1 - BETAS[0] ** clock.step)
        rates = {name: rate * correction for name, rate in self._method.rates(clock).items()}
        settings = Arguments(
            "AdamSettings",
            beta1=BETAS[0] ** views,
            beta2=BETAS[1] ** views,
            epsilon=EPSILON * root / math.sqrt(views),
        )
        fuses = self._is_fusable and views == 1
        stored = {n: r for n, r in rates.items() if not (fuses and n in STANDARD_COLUMNS)}
        for name in stored:
            table[name].requires_grad_()

        if fuses:
            self._fused_step(table, batch[0], clock, rates, settings)
        else:
            self._catch_up(table, clock.step - views)
            self._gradients.store(table, batch, clock)
        for name, rate in stored.items():
            self._apply_gradient(table, name, rate, settings)
        self._method.after_update(table, clock, self._gradients.status)

    def settle(self) -> Outcome:
        return self._gradients.settle()

    def release(self) -> None:
        self._gradients.release()

    def up_to_date(self, table: Table, steps: int) -> Table:
        if MISSED_STEPS not in table.state:
            return table
        missed = table.state[MISSED_STEPS].long()
        first, second = (table.state_of("sh_rest", kind) for kind in ("first", "second"))
        drift = torch.from_numpy(self._drift(steps + 1)).to(first)[missed, None, None]
        # One temporary, since this column is most of the model.
        change = second.sqrt().add_(EPSILON).reciprocal_().mul_(first).mul_(drift)
        columns = table.columns | {"sh_rest": change.neg_().add_(table["sh_rest"])}
        return dataclasses.replace(table, columns=columns)

    def retire(self, table: Table, steps: int) -> None:
        """Bring the Gaussians up to date, and free their moments."""
        self.release()
        self._catch_up(table, steps)
        for name, kind in itertools.product(STANDARD_COLUMNS, ("first", "second")):
            table.state.pop(f"{name}.{kind}", None)

    def state(self) -> dict[str, Any]:
        return {"recent_rates": self._recent_rates.tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._recent_rates[:] = state["recent_rates"]

    def _fused_step(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        rates: dict[str, float],
        settings: Arguments,
    ) -> None:
        self._recent_rates[clock.step % len(self._recent_rates)] = rates.get("sh_rest", 0.0)
        tensors = AdamTensors(
            values=[table[name] for name in STANDARD_COLUMNS],
            first_moments=[table.state_of(name, "first") for name in STANDARD_COLUMNS],
            second_moments=[table.state_of(name, "second") for name in STANDARD_COLUMNS],
            missed_steps=table.row_state(MISSED_STEPS, dtype=torch.int32),
        )

        def state(plan: StepPlan) -> Arguments:
            return Arguments(
                "StepState",
                adam=settings,
                rates=[rates.get(name, 0.0) for name in STANDARD_COLUMNS],
                opacity_penalty=plan.opacity_penalty,
                scale_penalty=plan.scale_penalty,
                penalize_unseen=plan.penalize_unseen,
                drift=self._drift(clock.step).tolist(),
            )

        self._gradients.fuse(table, sample, clock, tensors, state)

    def _drift(self, step: int) -> np.ndarray:
        """StepState's `drift`, for rows that are updated at `step`."""
        earlier = self._recent_rates[(step - _LAGS) % len(self._recent_rates)]
        return np.einsum("ki,i->k", self._drift_weights, earlier)

    def _catch_up(self, table: Table, steps: int) -> None:
        """Apply what earlier fused steps have deferred, for good."""
        if MISSED_STEPS in table.state:
            table["sh_rest"].detach().copy_(self.up_to_date(table, steps)["sh_rest"].detach())
            missed = table.state.pop(MISSED_STEPS)[:, None, None]
            for kind, beta in zip(("first", "second"), BETAS, strict=True):
                table.state_of("sh_rest", kind).mul_(beta**missed)

    def _apply_gradient(self, table: Table, name: str, rate: float, settings: Arguments) -> None:
        values = table[name]
        gradients, values.grad = values.grad, None
        values.requires_grad_(False)
        if gradients is None:
            return
        arguments = Arguments(
            "AdamArguments",
            values=values,
            gradients=gradients.contiguous(),
            first_moments=table.state_of(name, "first"),
            second_moments=table.state_of(name, "second"),
            count=values.numel(),
            settings=settings,
            rate=rate,
        )
        self._backend.adam(arguments)
