"""All that fitting asks of the thing to be fitted."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from splatkit.fields.fitted import Domain, FittedField


@dataclass(frozen=True)
class Advice:
    """What suits a target, where the user has not chosen. `samples` are those of the whole run."""

    resolution: int
    log2_rows: int
    samples: int
    rate: float = 0.01


class Target(Protocol):
    """`decoded_name` is the file in which `assess` leaves the field in the input's own form."""

    domain: Domain
    channels: int
    decoded_name: str

    def advice(self, on_gpu: bool) -> Advice: ...

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Points in the unit cube, and what the field should give there."""

    def loss(self, found: Tensor, wanted: Tensor) -> Tensor: ...

    def assess(self, model: FittedField, decoded: Path) -> tuple[dict[str, Any], Tensor]:
        """The errors by name, and a picture."""

    def close(self) -> None: ...


class Sweep:
    """Batches that take each of `total` items once before any comes again.

    A batch has one item from every run of neighbours, so it is spread evenly and lies in order.
    """

    def __init__(self, total: int) -> None:
        self._total, self._batches = total, 0
        self._phases: Tensor | None = None

    def take(self, count: int, generator: torch.Generator) -> Tensor:
        run = -(-self._total // count)
        if self._phases is None:
            self._phases = integers(run, count, generator)
        stride = next(n for n in itertools.count(round(0.618 * run)) if math.gcd(n, run) == 1)
        self._batches += 1
        firsts = torch.arange(count, device=generator.device) * self._total // count
        return (firsts + (self._phases + self._batches * stride) % run).clamp_max_(self._total - 1)


def integers(below: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(below, (count,), generator=generator, device=generator.device)
