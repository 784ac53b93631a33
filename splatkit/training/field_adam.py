"""Adam for neural fields, whose large tables a step touches only in part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.fields.optimise import choose_probes, sparse_adam
from splatkit.methods.context import Clock, Sample
from splatkit.training.adam import Adam
from splatkit.training.health import total
from splatkit.training.protocols import Outcome


class FieldAdam(Adam):
    """Gradients keep their memory from step to step, and the update leaves them zero."""

    # The update skips what is not finite, so the first gradients after each settle are summed.
    _sample: Tensor | None = None

    def step(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        rates = self._method.rates(clock)
        # Logits are learned through their softmax.
        learned = {name: table[name.replace(".logits", ".shares")] for name in rates}
        for tensor in learned.values():
            if tensor.grad is None:
                tensor.requires_grad_().grad = torch.zeros_like(tensor)
        self._gradients.store(table, batch, clock)
        if self._sample is None:
            self._sample = total(each.grad for each in learned.values() if each.grad is not None)
        for name, tensor in learned.items():
            moments = [table.state_of(name, kind) for kind in ("first", "second")]
            if name.endswith(".logits"):
                offsets = table[name.replace(".logits", ".offsets")]
                choose_probes(table[name], tensor, offsets, moments, rates[name])
            else:
                assert tensor.grad is not None
                sparse_adam(tensor, tensor.grad, moments, rates[name])
        self._method.after_update(table, clock, self._gradients.status)

    def settle(self) -> Outcome:
        sample, self._sample = self._sample, None
        is_finite = sample is None or math.isfinite(sample.item())
        return replace(super().settle(), has_finite_gradients=is_finite)
