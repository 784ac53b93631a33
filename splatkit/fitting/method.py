"""Fitting as a method of the one training loop."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.core.table import Table
from splatkit.fields.field import FieldSpec, as_stored
from splatkit.fields.fitted import FittedField, Kind
from splatkit.fields.specs import NetworkSpec
from splatkit.fitting.settings import FitSettings
from splatkit.fitting.target import Target
from splatkit.methods.context import Clock, Sample
from splatkit.methods.fields import FieldMethod, annealing
from splatkit.training.schedule import Feed

_NAME = "field"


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
