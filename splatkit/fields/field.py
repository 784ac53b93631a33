"""A grid followed by a network, its tensors' names, and one fitted to an image, mesh or volume."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.fields.grid import Grid, initial_logits, initial_table
from splatkit.fields.network import Network, initial_weights
from splatkit.fields.operands import operand, run
from splatkit.fields.specs import WIDEST_FUSED, GridSpec, NetworkSpec, padded
from splatkit.kernels.arguments import Arguments

Change = Callable[[Tensor], Tensor]
# The lead of a chosen probe's logit over the others, when a saved field trains on.
_RESUMED_LEAD = 4.0
Kind = Literal["image", "sdf", "volume"]


@dataclass(frozen=True, eq=False)
class NeuralField:
    grid: Grid
    network: Network

    def __post_init__(self) -> None:
        if self.network.spec.inputs != self.grid.spec.columns:
            raise ValueError(f"{self.network.spec} does not take {self.grid.spec.columns} features")

    def __call__(self, points: Tensor) -> Tensor:
        """Points [N, D] in the unit cube to outputs. One kernel, where no gradient is wanted."""
        tensors = (points, self.grid.table, self.network.weights)
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if learns or self.network.spec.width > WIDEST_FUSED:
            return self.unfused(points)
        columns = self.network.spec.outputs
        outputs = torch.empty(len(points), columns, dtype=torch.float32, device=self.device)
        arguments = Arguments(
            "QueryArguments",
            grid=self.grid.struct(len(points)),
            network=self.network.struct(),
            points=operand(points),
            outputs=outputs,
            count=len(points),
            output_columns=columns,
        )
        run("query_field", arguments, outputs)
        return outputs

    def unfused(self, points: Tensor) -> Tensor:
        return self.network(self.grid(points, padded(self.grid.spec.columns)))

    @property
    def device(self) -> torch.device:
        return self.grid.table.device

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec(self.grid.spec, self.network.spec)

    def changed(self, change: Change) -> NeuralField:
        """Without what only training needs, and with `change` applied to each tensor."""
        grid = self.grid
        offsets = None if grid.offsets is None else change(grid.offsets)
        network = replace(self.network, weights=change(self.network.weights))
        return NeuralField(Grid(grid.spec, change(grid.table), offsets), network)

    def training_tensors(self, name: str) -> dict[str, Tensor]:
        """Copies from which training can go on."""
        grid, logits = self.grid, None
        if grid.offsets is not None:
            chosen = torch.nn.functional.one_hot(grid.offsets.long(), grid.spec.probes)
            logits = _RESUMED_LEAD * chosen.float()
        table, weights = (x.detach().clone() for x in (grid.table, self.network.weights))
        return _named(name, table, weights, logits)


@dataclass(frozen=True)
class FieldSpec:
    grid: GridSpec
    network: NetworkSpec

    def initial_tensors(self, name: str, generator: torch.Generator) -> dict[str, Tensor]:
        logits = initial_logits(self.grid, generator) if self.grid.slots else None
        table = initial_table(self.grid, generator)
        return _named(name, table, initial_weights(self.network, generator), logits)

    def in_training(self, name: str, tensors: Mapping[str, Tensor]) -> NeuralField:
        offsets, shares = tensors.get(f"{name}.offsets"), tensors.get(f"{name}.shares")
        grid = Grid(self.grid, tensors[f"{name}.table"], offsets, shares, adds_to_grad=True)
        return NeuralField(grid, Network(self.network, tensors[f"{name}.weights"]))

    def rates(self, name: str, table: float, weights: float, probes: float) -> dict[str, float]:
        of_probes = {f"{name}.logits": probes} if self.grid.slots else {}
        return {f"{name}.table": table, f"{name}.weights": weights} | of_probes

    @property
    def training_bytes(self) -> int:
        """Each number has a gradient and two moments beside it, and a logit its share too."""
        return 16 * self.grid.rows * self.grid.features + 20 * self.grid.slots * self.grid.probes


def as_stored(tensor: Tensor) -> Tensor:
    """A copy, with the precision that a file keeps."""
    if not tensor.is_floating_point():
        return tensor.clone()
    largest = torch.finfo(torch.float16).max
    return tensor.detach().half().clamp_(-largest, largest).float()


def _named(name: str, table: Tensor, weights: Tensor, logits: Tensor | None) -> dict[str, Tensor]:
    tensors = {"table": table, "weights": weights}
    if logits is not None:
        offsets = logits.argmax(1).to(torch.uint8)
        tensors |= {"logits": logits, "shares": logits.softmax(1), "offsets": offsets}
    return {f"{name}.{part}": tensor for part, tensor in tensors.items()}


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
