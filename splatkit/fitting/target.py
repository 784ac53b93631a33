"""All that fitting asks of the thing to be fitted, and the method that trains on that."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.core.table import Table
from splatkit.fields.field import Domain, FieldSpec, FittedField, Kind, as_stored
from splatkit.fields.specs import NetworkSpec
from splatkit.fitting.settings import FitSettings
from splatkit.methods.context import Clock, Sample
from splatkit.methods.fields import FieldMethod, annealing
from splatkit.training.schedule import Feed

_NAME = "field"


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


class FitMethod(FieldMethod):
    def __init__(
        self, kind: Kind, target: Target, settings: FitSettings, device: torch.device
    ) -> None:
        """`settings` are sized."""
        self.name: str = kind
        self._kind, self._target, self._settings = kind, target, settings
        self._generator = torch.Generator(device).manual_seed(settings.seed)
        grid = settings.grid.spec(len(target.domain.origin))
        network = NetworkSpec(grid.columns, target.channels, settings.width, settings.hidden_layers)
        self.spec = FieldSpec(grid, network)

    def initial_table(self) -> Table:
        return Table({}, shared=self.spec.initial_tensors(_NAME, self._generator))

    def rates(self, clock: Clock) -> dict[str, float]:
        settings, share = self._settings, annealing(clock)
        rate = share * settings.rate
        return self.spec.rates(_NAME, rate, rate, share * settings.probe_rate)

    def backward(self, table: Table, sample: Sample, clock: Clock, weight: float) -> Tensor:
        points, wanted = self._target.draw(self._settings.batch, self._generator)
        loss = self._target.loss(self.spec.in_training(_NAME, table.shared)(points), wanted)
        (weight * loss).backward()
        return loss.detach()

    def model(self, table: Table) -> FittedField:
        field = self.spec.in_training(_NAME, table.shared).changed(as_stored)
        return FittedField(self._kind, field, self._target.domain)


class NoPhotos(Feed):
    """A target draws its own batches, so the loop's views only count the steps."""

    def __init__(self) -> None:
        nothing = Photo(torch.zeros(0, 0, 3, dtype=torch.uint8))
        self._blank = Sample(0, Camera(torch.eye(4), torch.eye(3), 1, 1), nothing)

    def batch(self, step: int, views: int = 1) -> list[Sample]:
        return [self._blank] * views
