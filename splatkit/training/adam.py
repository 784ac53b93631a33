"""Adam, on stored gradients or fused into the backward pass."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.methods.context import Clock
from splatkit.methods.settings import SplatSettings
from splatkit.placements.placement import Rates
from splatkit.raster.stages import EPSILON, MISSED_STEPS

_MOMENTS = ("first", "second")
_MAX_MISSED = constant("MAX_MISSED_STEPS")
_LAGS = np.arange(_MAX_MISSED)


class Adam:
    """Fused, it defers the updates of higher harmonics that get no gradient.

    Without a gradient, Adam's moments only decay, so k such steps have a closed form. A row applies
    it when it is next seen, and ends up where ordinary Adam would on the same gradients.

    A batch of B views stands for B steps (Zhao et al., "Grendel", 2024): the betas are raised to
    the power B, the rates grow with its root, and epsilon shrinks with its root.

    Attributes:
        is_fused: whether the kernel `Stages.update` learns the standard columns.
        stored: the rates of all else in the present update, which learns from its `grad`.
        curvature_weight: what Levenberg-Marquardt's blocks count for in the present update.
    """

    curvature_weight = 0.0

    def __init__(self, device: torch.device, is_fused: bool, betas: tuple[float, float]) -> None:
        self.is_fused, self._backend = is_fused, backend_for(device)
        self._betas = betas
        # How much of Adam's step is left after each count of steps without a gradient.
        self._left = (betas[0] / math.sqrt(betas[1])) ** _LAGS
        self.stored: dict[str, float] = {}
        self._may_owe = True
        # Twice as long as a row can wait, since void steps write ahead of the completed ones.
        self._recent_rates = np.zeros(2 * _MAX_MISSED)

    def begin(self, given: dict[str, float], clock: Clock, views: int) -> Rates:
        self._step, self._done, (beta1, beta2) = clock.step, clock.step - views, self._betas
        root = math.sqrt(1 - beta2**clock.step)
        correction = math.sqrt(views) * root / (1 - beta1**clock.step)
        self._rates = rates = {name: rate * correction for name, rate in given.items()}
        self._settings = Arguments(
            "AdamSettings",
            beta1=beta1**views,
            beta2=beta2**views,
            epsilon=EPSILON * root / math.sqrt(views),
        )
        fused = STANDARD_COLUMNS if self.is_fused else ()
        self.stored = {name: rate for name, rate in rates.items() if name not in fused}
        return Rates(given, rates, self._betas)

    def track_shared(self, table: Table) -> list[Tensor]:
        """The shared tensors that are learned. Until their update, they collect gradients."""
        return [
            table.shared[n].requires_grad_() for n in sorted(self.stored) if n not in table.columns
        ]

    def track_columns(self, table: Table, standard: bool = True) -> None:
        if standard and self._may_owe and not self.is_fused:  # It may have been, before a resume.
            self.catch_up(table, self._done)
            self._may_owe = False
        for name in self.stored:
            if name in table.columns and (standard or name not in STANDARD_COLUMNS):
                table[name].requires_grad_()

    def update_shared(self, table: Table) -> None:
        self._update(table, (name for name in self.stored if name not in table.columns))

    def update_columns(self, table: Table) -> None:
        self._update(table, (name for name in self.stored if name in table.columns))

    def step_state(
        self, opacity_penalty: float, scale_penalty: float, dropout: float, settings: SplatSettings
    ) -> Arguments | None:
        """What the fused kernel needs of this update. The penalties are those of one value."""
        if not self.is_fused:
            return None
        self._recent_rates[self._step % len(self._recent_rates)] = self._rates.get("sh_rest", 0.0)
        state = Arguments(
            "StepState",
            adam=self._settings,
            rates=[self._rates.get(name, 0.0) for name in STANDARD_COLUMNS],
            curvature_weight=self.curvature_weight,
            opacity_penalty=opacity_penalty,
            scale_penalty=scale_penalty,
            penalize_unseen=settings.penalize_unseen,
            dropout=dropout,
            seed=self._step,
            drift=(),
        )
        np.frombuffer(state.struct.drift, np.float32)[:] = self._drift(self._step)
        return state

    def state_of(self, table: Table) -> list[Tensor]:
        """As the fused kernel takes it."""
        moments = [table.state_of(name, kind) for kind in _MOMENTS for name in STANDARD_COLUMNS]
        return [*moments, table.row_state(MISSED_STEPS, dtype=torch.int32)]

    def up_to_date(self, table: Table, steps: int) -> Table:
        """The table with all deferred updates applied. The given one stays as it is."""
        if MISSED_STEPS not in table.state:
            return table
        missed = table.state[MISSED_STEPS].long()
        first, second = (table.state_of("sh_rest", kind) for kind in _MOMENTS)
        drift = torch.from_numpy(self._drift(steps + 1)).to(first)[missed, None, None]
        # One temporary, since this column is most of the model.
        change = second.sqrt().add_(EPSILON).reciprocal_().mul_(first).mul_(drift)
        columns = table.columns | {"sh_rest": change.neg_().add_(table["sh_rest"].detach())}
        return dataclasses.replace(table, columns=columns)

    def catch_up(self, table: Table, steps: int) -> None:
        """Apply what fused steps have deferred, for good."""
        if (missed := table.state.get(MISSED_STEPS)) is not None:
            table["sh_rest"].detach().copy_(self.up_to_date(table, steps)["sh_rest"])
            for kind, beta in zip(_MOMENTS, self._betas, strict=True):
                table.state_of("sh_rest", kind).mul_(beta ** missed[:, None, None])
            missed.zero_()

    def retire(self, table: Table, steps: int, keep: Container[str] = ()) -> None:
        """Bring the Gaussians up to date, and free their moments but those to `keep`."""
        self.catch_up(table, steps)
        table.state.pop(MISSED_STEPS, None)
        for name, kind in itertools.product(STANDARD_COLUMNS, _MOMENTS):
            if f"{name}.{kind}" not in keep:
                table.state.pop(f"{name}.{kind}", None)

    def state(self) -> dict[str, Any]:
        return {"recent_rates": self._recent_rates.tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._recent_rates[:] = state["recent_rates"]

    def _drift(self, step: int) -> np.ndarray:
        """StepState's `drift`, for rows that are updated at `step`."""
        # After k missed steps, the rate of the step i before this one counts _left[k + 1 - i].
        terms = self._recent_rates.take(step - _LAGS, mode="wrap")
        terms[0], terms[1:] = 0, terms[1:] / self._left[:-1]
        return terms.cumsum() * self._left

    def _update(self, table: Table, names: Iterable[str]) -> None:
        for name in names:
            values = table[name]
            gradients, values.grad = values.grad, None
            values.requires_grad_(False)
            if gradients is not None:
                arguments = Arguments(
                    "AdamArguments",
                    values=values,
                    gradients=gradients.contiguous(),
                    first_moments=table.state_of(name, "first"),
                    second_moments=table.state_of(name, "second"),
                    count=values.numel(),
                    settings=self._settings,
                    rate=self.stored[name],
                )
                self._backend.adam(arguments)
