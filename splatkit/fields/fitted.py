"""A field that stands for an image, a signed distance or a volume."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.fields.field import NeuralField

Kind = Literal["image", "sdf", "volume"]


@dataclass(frozen=True)
class Domain:
    """How the input's coordinates and values become those that the field learns.

    Attributes:
        origin, side: the square or cube that becomes the unit one.
        shape: of the input's array, slowest axis first and without channels; none for a mesh.
        low, span: the values that the field's 0 and 1 stand for are `low` and `low + span`.
    """

    origin: tuple[float, ...]
    side: float
    shape: tuple[int, ...] = ()
    low: float = 0.0
    span: float = 1.0


@dataclass(frozen=True, eq=False)
class FittedField:
    """What `splatkit fit` learns."""

    method: Kind
    field: NeuralField
    domain: Domain

    def __post_init__(self) -> None:
        dimensions = {"image": 2, "sdf": 3, "volume": 3}[self.method]
        if not dimensions == self.field.grid.spec.dimensions == len(self.domain.origin):
            raise ValueError(f"a fitted {self.method} has {dimensions} dimensions")

    def __call__(self, points: Tensor) -> Tensor:
        """Values [..., C] at points (x, y) or (x, y, z).

        Those are in the mesh's coordinates, or in pixels or voxels, whose centres lie at halves.
        """
        domain, dimensions = self.domain, len(self.domain.origin)
        if points.shape[-1:] != (dimensions,):
            remedy = f"Pass {dimensions} coordinates for each"
            raise InputError("points", f"have shape {tuple(points.shape)}", remedy)
        origin = torch.tensor(domain.origin, dtype=torch.float64, device=self.device)
        unit = (points.to(origin).reshape(-1, dimensions) - origin) / domain.side
        values = domain.low + domain.span * self.field(unit.float())
        return values.view(*points.shape[:-1], values.shape[1])

    @property
    def device(self) -> torch.device:
        return self.field.device

    def to(self, device: torch.device | str) -> FittedField:
        return replace(self, field=self.field.changed(lambda tensor: tensor.to(device)))
