"""From a size, or from the default quality, to the price of a bit and the rows worth keeping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splatkit.compress.allocation import allocate
from splatkit.compress.contribution import Sensitivity
from splatkit.compress.pruning import most_important
from splatkit.compress.search import largest_within
from splatkit.core.gaussians import Gaussians
from splatkit.core.keep import too_small
from splatkit.formats.skz.precision import Precision
from splatkit.formats.skz.writer import encode_skz

# What a barely visible row takes. One that saves less error than these bits are worth is pruned.
_ROW_BITS = 60.0
_DEFAULT_ERROR = 1e-4
_PRICES = (1e-22, 1.0)
_SIZE_POWER = -0.3
_SAMPLED_ROWS = 40_000
# The shares of the rows that arrive first and second, in a file that is worth drawing early.
_TIERS, _LEAST_TIERED_ROWS = (0.05, 0.25), 20_000


def worth_keeping(sensitivity: Sensitivity, price: float) -> int:
    return max(1, int((sensitivity.importance > _ROW_BITS * price).sum()))


def default_price(sensitivity: Sensitivity, share: float) -> float:
    """Where pruning and rounding are predicted to add an error that is hard to see.

    Only `share` of that error may be spent.
    """
    importance = sensitivity.importance.double()
    limit = min(_DEFAULT_ERROR, 0.02 * importance.sum().item()) * share

    def error(price: float) -> float:
        return importance.clamp_max(_ROW_BITS * price).sum().item()

    if limit <= 0:
        return _PRICES[0]
    start = limit / _ROW_BITS / len(importance)
    return largest_within(error, limit, start=start, bounds=_PRICES, power=0.7, tolerance=0.01)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encodes measured rows at any price. Its work is on the model's device, but for the coding.

    Attributes:
        model: as `storable` returns it, on any device.
        ordered, steps: as for `write_skz`.
    """

    model: Gaussians
    sensitivity: Sensitivity
    ordered: bool = False
    steps: Mapping[str, float] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor | slice) -> Encoder:
        return Encoder(self.model[rows], self.sensitivity[rows], self.ordered, self.steps)

    def strongest(self, count: int) -> Encoder:
        return self[most_important(self.sensitivity.importance, count)]

    def encode(self, price: float) -> bytes:
        return self.encode_as(*allocate(self.model, self.sensitivity, price))

    def encode_as(self, model: Gaussians, precision: Precision) -> bytes:
        """These rows with other values, at a precision that is already chosen."""
        tiers = None
        if len(model) >= _LEAST_TIERED_ROWS:
            ranks = (
                self.sensitivity.importance.cpu().argsort(descending=True, stable=True).argsort()
            )
            tiers = torch.bucketize(ranks / len(ranks), torch.tensor(_TIERS))
        return encode_skz(
            model.to("cpu"),
            precision.to("cpu"),
            ordered=self.ordered,
            steps=self.steps,
            tiers=tiers,
        )

    def price_for(self, size: int, start: float, *, prune: bool, tolerance: float) -> float:
        """The price at which the file takes `size`; estimated, if rows are pruned to suit it."""

        def measure(price: float) -> float:
            if prune:
                return self.strongest(worth_keeping(self.sensitivity, price))._estimate(price)
            return len(self.encode(price))

        return largest_within(
            measure, size, start=start, bounds=_PRICES, power=_SIZE_POWER, tolerance=tolerance
        )

    def fitted(self, model: Gaussians, precision: Precision, size: int | None) -> bytes:
        """`encode_as`, less as many of the weakest rows as it takes to stay within `size`."""
        content, count = self.encode_as(model, precision), len(model)
        while size is not None and len(content) > size:
            if count == 1:
                raise too_small("--size", size, len(content))
            count = max(1, int(count * size / len(content) * 0.995))
            rows = most_important(self.sensitivity.importance, count)
            content = self[rows].encode_as(model[rows], precision[rows])
        return content

    def _estimate(self, price: float) -> float:
        stride = 1 + len(self.model) // _SAMPLED_ROWS
        size = len(self[::stride].encode(price)) * stride
        # Sparser rows lie further apart, which costs each a bit for every halving.
        return max(size - len(self.model) * math.log2(stride) / 8, size / stride)
