"""An encoding's config as a list of parts, each of which encodes some of the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkit.core.harmonics import sh_basis
from splatkit.fields.grid import Grid, initial_logits, initial_table
from splatkit.fields.specs import GridSpec, padded
from splatkit.tcnn.config import Options, grid_spec

_GRIDS = ("Grid", "HashGrid", "DenseGrid", "TiledGrid")
_FORMULAS = ("Identity", "Frequency", "TriangleWave", "OneBlob", "SphericalHarmonics")


@dataclass(frozen=True)
class Formula:
    """A part with nothing to learn. Tiny-cuda-nn pads these with ones, harmonics at their front."""

    inputs: slice
    columns: int
    function: Callable[[Tensor], Tensor]
    pads_front: bool = False
    alignment = 1

    def initial(self, generator: torch.Generator) -> Tensor:
        return torch.zeros(0, device=generator.device)

    def __call__(self, x: Tensor, params: Tensor, columns: int) -> Tensor:
        extra = columns - self.columns
        return pad(
            self.function(x).flatten(1), (extra, 0) if self.pads_front else (0, extra), value=1
        )


class GridPart:
    """Its parameters are the table, and then the logits of any probes."""

    def __init__(self, inputs: slice, spec: GridSpec) -> None:
        self.inputs, self.spec = inputs, spec
        self.columns, self.alignment = spec.columns, spec.features

    def initial(self, generator: torch.Generator) -> Tensor:
        return torch.cat(
            [make(self.spec, generator).flatten() for make in (initial_table, initial_logits)]
        )

    def grid(self, params: Tensor) -> Grid:
        spec = self.spec
        if not spec.slots:
            return Grid(spec, params.view(spec.rows, -1))
        table, logits = params.split([spec.rows * spec.features, spec.slots * spec.probes])
        logits = logits.view(spec.slots, -1)
        shares = logits.softmax(1) if logits.requires_grad and torch.is_grad_enabled() else None
        return Grid(spec, table.view(spec.rows, -1), logits.argmax(1).byte(), shares)

    def __call__(self, x: Tensor, params: Tensor, columns: int) -> Tensor:
        return self.grid(params)(x, padded(columns, self.alignment))[:, :columns]


Part = Formula | GridPart


def parts_of(config: Any, dimensions: int, first: int = 0) -> list[Part]:
    """`first` is the first of the inputs that it encodes."""
    options = Options("encoding option", config)
    otype = options.choice("otype", (*_GRIDS, *_FORMULAS, "Composite"), "OneBlob")
    options.take("n_dims_to_encode")
    inputs = slice(first, first + dimensions)
    parts: list[Part]
    if otype == "composite":
        parts = _nested_parts(options, dimensions, first)
    elif otype.endswith("grid"):
        parts = [GridPart(inputs, grid_spec(options, otype, dimensions))]
    else:
        parts = [_formula(options, otype, inputs, dimensions)]
    options.finish()
    return parts


def widths(parts: list[Part], step: int) -> list[int]:
    """Each part is padded until the next is aligned, and the last to a multiple of `step`."""
    found: list[int] = []
    for part, alignment in zip(parts, [*(p.alignment for p in parts[1:]), step], strict=True):
        found.append(padded(sum(found) + part.columns, alignment) - sum(found))
    return found


def _nested_parts(options: Options, dimensions: int, first: int) -> list[Part]:
    options.choice("reduction", ("Concatenation",))
    nested = options.take("nested")
    if not isinstance(nested, list | tuple):
        raise options.refusal("nested", nested, "Give a list of encodings")
    counts = [Options("encoding option", each).whole("n_dims_to_encode", -1, -1) for each in nested]
    left = dimensions - sum(count for count in counts if count > 0)
    if left < 0 or counts.count(-1) > 1 or (left == dimensions and -1 not in counts):
        remedy = f"Share out the {dimensions} inputs, leaving the option out at most once"
        raise options.refusal("n_dims_to_encode", counts, remedy)
    parts: list[Part] = []
    for each, count in zip(nested, counts, strict=True):
        count = left if count < 0 else count
        parts += parts_of(each, count, first) if count else []
        first += count
    return parts


def _formula(options: Options, otype: str, inputs: slice, dimensions: int) -> Formula:
    if otype == "identity":
        scale, offset = options.number("scale", 1), options.number("offset", 0)
        return Formula(inputs, dimensions, partial(_affine, scale, offset))
    if otype == "sphericalharmonics":
        if dimensions != 3:
            raise options.refusal("n_dims_to_encode", dimensions, "Harmonics take 3 dimensions")
        degree = options.whole("degree", 4, 1, 4)
        return Formula(inputs, degree**2, partial(_harmonics, degree), pads_front=True)
    if otype == "oneblob":
        bins = options.whole("n_bins", 16, 1, 1024)
        return Formula(inputs, dimensions * bins, partial(_blobs, bins))
    count = options.whole("n_frequencies", 12, 1, 32)
    if otype == "frequency":
        return Formula(inputs, 2 * dimensions * count, partial(_sines, count))
    return Formula(inputs, dimensions * count, partial(_triangles, count))


def _affine(scale: float, offset: float, x: Tensor) -> Tensor:
    return x if (scale, offset) == (1, 0) else x * scale + offset


def _harmonics(degree: int, x: Tensor) -> Tensor:
    return sh_basis(2 * x - 1, degree - 1)


def _sines(count: int, x: Tensor) -> Tensor:
    angles = x[..., None] * (math.pi * 2.0 ** torch.arange(count, device=x.device))
    return torch.stack([angles.sin(), angles.cos()], -1)


def _triangles(count: int, x: Tensor) -> Tensor:
    octaves = torch.arange(count, device=x.device)
    return ((x[..., None] * 2.0 ** (octaves - 1) + octaves / 4) % 1 - 0.5).abs() * 4 - 1


def _blobs(bins: int, x: Tensor) -> Tensor:
    """The share of a quartic kernel about x in each bin. It wraps round from 1 to 0."""
    edges = torch.arange(bins + 1, device=x.device) - bins * x[..., None]
    u = (edges[..., None] + edges.new_tensor([-bins, 0, bins])).clamp(-1, 1)
    return (15 / 16 * u * (1 - 2 / 3 * u**2 + u**4 / 5)).sum(-1).diff()
