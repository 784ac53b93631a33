"""Learned probes, looked up once for every vertex, so that inference reads a plain dense level.

On a CPU a probe costs half as much again as a plain hash, and a dense level less than either. The
values are the same to the bit, so the kernel takes whichever suits a tile of points. A GPU keeps
the small tables, which suit its cache.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from splatkit.fields import reference
from splatkit.fields.specs import GridSpec, Level

# A larger level falls out of the cache, and is then slower than its probes.
_MOST_BYTES = 16 * 2**20
# Points that must be looked up for each vertex before resolving it pays.
_POINTS_PER_VERTEX = 2


class Resolved(NamedTuple):
    """The grid's own table, followed by the dense levels. It holds only inside the unit cube."""

    layout: tuple[Level, ...]
    table: Tensor


class Resolver:
    """Resolves one grid once that has served enough points, and forgets it if the grid changes."""

    def __init__(self) -> None:
        self._points, self._versions = 0, (0, 0)
        self._resolved: Resolved | None = None

    def after(self, points: int, spec: GridSpec, table: Tensor, offsets: Tensor) -> Resolved | None:
        """With `points` more to look up."""
        if not table.is_cpu or table.requires_grad or table.is_inference():
            self._resolved = None
            return None
        if (versions := (table._version, offsets._version)) != self._versions:
            self._points, self._versions, self._resolved = 0, versions, None
        self._points += points
        if self._resolved is None:
            layout = resolved_layout(spec)
            vertices = sum(new.rows for new in layout if new not in spec.layout)
            if 0 < _POINTS_PER_VERTEX * vertices <= self._points:
                self._resolved = Resolved(layout, _resolved_table(spec, layout, table, offsets))
        return self._resolved


@functools.lru_cache(maxsize=64)
def resolved_layout(spec: GridSpec) -> tuple[Level, ...]:
    """As many of the levels with probes as fit are dense, from the coarsest on."""
    layout, first = [], spec.rows
    for level in spec.layout:
        side = level.resolution + 1  # A point on the cube's far face has a corner beyond it.
        rows = side**spec.dimensions
        if level.slots and 4 * spec.features * (first + rows - spec.rows) <= _MOST_BYTES:
            level = level._replace(
                side=side, first_row=first, rows=rows, hashes_rows=False, slots=0
            )
            first += rows
        layout.append(level)
    return tuple(layout)


def _resolved_table(
    spec: GridSpec, layout: tuple[Level, ...], table: Tensor, offsets: Tensor
) -> Tensor:
    parts = [table]
    for old, new in zip(spec.layout, layout, strict=True):
        if new != old:
            steps = torch.arange(new.side, device=table.device)
            # The first axis varies fastest.
            axes = [steps.view(-1, *[1] * axis) for axis in range(spec.dimensions)]
            parts.append(reference.features_at(spec, old, axes, table, offsets).flatten(0, -2))
    return torch.cat(parts).float()
