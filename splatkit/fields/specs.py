"""The shapes of grids and networks. Both lay their numbers out as tiny-cuda-nn does."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields

Activation = Literal[
    "none", "relu", "leakyrelu", "exponential", "sigmoid", "tanh", "softplus", "squareplus", "sine"
]
COLUMN_STEP, MOST_COLUMNS = 16, 128  # of a network's inputs and outputs
WIDTHS = (16, 32, 64, 128, 256)
WIDEST_FUSED = 128  # A wider layer does not fit in a GPU's registers.
_MOST_ROWS = 2**31
_FINEST = 2**24  # Beyond it, float32 cannot tell a cell from the next.


class Level(NamedTuple):
    """A `GridLevel` of cuda/arguments/fields.h, and its resolution."""

    scale: float
    resolution: int
    side: int
    first_row: int
    rows: int
    hashes_rows: bool
    first_slot: int
    slots: int
    hashes_slots: bool


@dataclass(frozen=True)
class GridSpec:
    """Levels from `coarsest` vertices a side, each `growth` times as fine as the one before.

    Attributes:
        log2_rows: a level with more vertices is hashed into this many rows; 0: none is.
        probes: a hashed vertex has this many rows to choose from, and learns the choice.
        log2_slots: choices that a level can remember.
    """

    dimensions: int = 3
    levels: int = 16
    features: int = 2
    coarsest: int = 16
    growth: float = 2.0
    log2_rows: int = 19
    probes: int = 1
    log2_slots: int = 0
    is_smooth: bool = False

    def __post_init__(self) -> None:
        check_fields(
            self,
            dimensions=(2, 4),
            levels=(1, MOST_COLUMNS),
            coarsest=(1, _FINEST),
            growth=(0.01, 1024),
            log2_rows=(0, 30),
            log2_slots=(0, 26),
        )
        check_choice("features", self.features, (1, 2, 4, 8))
        check_choice("probes", self.probes, (1, 2, 4, 8, 16))
        if self.probes > 1 and not (2**self.log2_rows >= self.probes and self.log2_slots >= 3):
            cause = f"are {self.probes}, with 2^{self.log2_rows} rows and 2^{self.log2_slots} slots"
            raise InputError("probes", cause, "Give a row for each probe, and at least 2^3 slots")
        finest = math.log2(self.coarsest) + (self.levels - 1) * math.log2(self.growth)
        if finest > math.log2(_FINEST) or max(self.rows, self.slots) >= _MOST_ROWS:
            cause = f"reaches a resolution of 2^{finest:.1f}, which is too large to index"
            raise InputError("The grid", cause, "Choose fewer or coarser levels, or fewer rows")

    @property
    def columns(self) -> int:
        return self.levels * self.features

    @property
    def rows(self) -> int:
        return sum(level.rows for level in self.layout)

    @property
    def slots(self) -> int:
        return sum(level.slots for level in self.layout)

    @cached_property
    def layout(self) -> tuple[Level, ...]:
        levels, first_row, first_slot = [], 0, 0
        # Rounded as tiny-cuda-nn rounds, since a resolution may hang on the last bit.
        octaves = _single(math.log2(_single(self.growth)))
        for index in range(self.levels):
            scale = _single(_single(_single(2 ** _single(index * octaves)) * self.coarsest) - 1)
            resolution = math.ceil(scale) + 1
            level = self._level(scale, resolution)
            levels.append(level._replace(first_row=first_row, first_slot=first_slot))
            first_row, first_slot = first_row + level.rows, first_slot + level.slots
        return tuple(levels)

    def _level(self, scale: float, resolution: int) -> Level:
        vertices = resolution**self.dimensions
        dense = padded(vertices, 8)
        rows = min(dense, 2**self.log2_rows) if self.log2_rows else dense
        slots = min(dense, 2**self.log2_slots) if self.probes > 1 and rows < vertices else 0
        return Level(
            scale, resolution, resolution, 0, rows, rows < vertices, 0, slots, slots < vertices
        )


@dataclass(frozen=True)
class TiledGridSpec(GridSpec):
    """No level has more rows than the coarsest has vertices. A finer one goes round them again."""

    def _level(self, scale: float, resolution: int) -> Level:
        vertices = resolution**self.dimensions
        rows = min(padded(vertices, 8), self.coarsest**self.dimensions)
        # As in tiny-cuda-nn, a level whose vertices cannot be numbered in 32 bits is one row.
        side = resolution if vertices < 2**32 else 0
        return Level(scale, resolution, side, 0, rows, False, 0, 0, False)


@dataclass(frozen=True)
class NetworkSpec:
    """Layers without biases. The first and the last are padded to a multiple of 16 columns."""

    inputs: int
    outputs: int
    width: int = 64
    hidden_layers: int = 2
    activation: Activation = "relu"
    output_activation: Activation = "none"

    def __post_init__(self) -> None:
        columns = (1, MOST_COLUMNS)
        check_fields(self, inputs=columns, outputs=columns, hidden_layers=(1, 8))
        check_choice("width", self.width, WIDTHS)

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each matrix's outputs and inputs."""
        sizes = [padded(self.inputs), *[self.width] * self.hidden_layers, padded(self.outputs)]
        return list(zip(sizes[1:], sizes, strict=False))

    @property
    def weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.shapes)


def span(coarsest: int, finest: int, levels: int) -> tuple[int, float]:
    """The first resolution and the growth of levels that end at `finest`."""
    coarsest = finest if levels == 1 else min(coarsest, finest)
    return coarsest, (finest / coarsest) ** (1 / max(1, levels - 1))


def padded(count: int, step: int = COLUMN_STEP) -> int:
    return -(-count // step) * step


def check_choice(name: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        raise InputError(name, f"is {value}", f"Use one of {', '.join(map(str, choices))}")


def _single(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
