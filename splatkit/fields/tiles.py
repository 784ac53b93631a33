"""A radiance field in tiles: boxes that fill space, each with a field of its own (NeRF-XL).

Each tile integrates its part of a ray as if nothing lay in front, and the parts join exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from splatkit.fields.field import Change
from splatkit.fields.radiance import RadianceField

# The outer faces lie here, beyond where any ray ends.
_NO_END = 1e12
_SPREAD = torch.tensor([0.05, 0.95])


@dataclass(frozen=True, eq=False)
class TiledField(RadianceField):
    """The inherited attributes are the first tile's. All tiles share its space and its shapes.

    Attributes:
        boxes: [T, 2, 3], each tile's low and high corner in the space's own coordinates.
    """

    tiles: tuple[RadianceField, ...] = field(kw_only=True)
    boxes: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, tiles: Sequence[RadianceField], boxes: Tensor) -> TiledField:
        return cls(**vars(tiles[0]), tiles=tuple(tiles), boxes=boxes.view(len(tiles), 2, 3))

    def parameters(self) -> list[Tensor]:
        return [tensor for tile in self.tiles for tensor in tile.parameters()]

    def changed(self, change: Change) -> TiledField:
        tiles = [tile.changed(change) for tile in self.tiles]
        return replace(self.of(tiles, self.boxes.to(tiles[0].device)), seen=self.seen)

    def query(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        points, directions = torch.broadcast_tensors(points, directions)
        own = self.space.to_own(points)
        colors, densities = torch.zeros_like(own), torch.zeros_like(own[..., 0])
        for tile, (low, high) in zip(self.tiles, self.boxes, strict=True):
            inside = ((own >= low) & (own < high)).all(-1)
            colors[inside], densities[inside] = tile.query(points[inside], directions[inside])
        return colors, densities

    def trace(self, rays: Tensor, median: float) -> Tensor:
        """One tile after another. A median that falls in a later tile is that tile's own."""
        parts = Crossings.of(rays, self.boxes)
        traced = rays.new_zeros(len(self.tiles), len(rays), 6)
        for number, tile in enumerate(self.tiles):
            if len(hits := parts.hits(number)):
                traced[number, hits] = tile.trace(parts.within(rays, number, hits), median)
        fronts = parts.fronts(traced[..., 3])
        opacities, distances, medians = traced[..., 3:].detach().unbind(2)
        is_crossed = (fronts > median) & (fronts * (1 - opacities) <= median)
        medians = torch.where(medians > 0, medians, distances / opacities.clamp_min(1e-6))
        sums = (fronts[..., None] * traced[..., :5]).sum(0)
        return torch.cat([sums, (medians * is_crossed).amax(0)[:, None]], 1)


@dataclass(frozen=True, eq=False)
class Crossings:
    """Where each ray enters and leaves each tile, as distances [T, R]."""

    entries: Tensor
    exits: Tensor

    @classmethod
    def of(cls, rays: Tensor, boxes: Tensor) -> Crossings:
        """A face that two tiles share is met at the same distance by both, to the bit."""
        origins, directions, near, far = rays.detach().split([3, 3, 1, 1], 1)
        # A ray that runs along a face then belongs to the side above it.
        directions = torch.where(directions.abs() < 1e-20, 1e-20, directions)
        low, high = ((boxes[:, side, None] - origins) / directions for side in (0, 1))
        entries, exits = low.minimum(high).amax(2), low.maximum(high).amin(2)
        return cls(entries.maximum(near.T), exits.minimum(far.T))

    @property
    def is_hit(self) -> Tensor:
        return self.entries < self.exits

    def hits(self, tile: int) -> Tensor:
        return (self.entries[tile] < self.exits[tile]).nonzero()[:, 0]

    def within(self, rays: Tensor, tile: int, hits: Tensor) -> Tensor:
        ends = torch.stack([self.entries[tile, hits], self.exits[tile, hits]], 1)
        return torch.cat([rays[hits, :6], ends], 1)

    def fronts(self, opacities: Tensor) -> Tensor:
        """[T, R]: the light that is left where each ray enters each tile."""
        order = self.entries.argsort(dim=0, stable=True)
        clear = (1 - opacities.gather(0, order)).clamp_min(0)
        left = torch.cat([torch.ones_like(clear[:1]), clear[:-1]]).cumprod(0)
        return torch.empty_like(left).scatter(0, order, left)

    def join(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """A `Segment`'s seven sums [R, 7] from those of each tile [T, R, 7], and the `fronts`."""
        fronts = self.fronts(sums[..., 3])
        weighted = fronts[..., None] * sums[..., :6]
        order = self.entries.argsort(dim=0, stable=True)
        opacities, marks = (weighted[..., column].gather(0, order) for column in (3, 5))
        # Pairs of samples in different tiles. Each tile's term with itself cancels.
        between = 2 * (marks * opacities.cumsum(0) - opacities * marks.cumsum(0))
        distortion = (fronts.square() * sums[..., 6] + between).sum(0)
        return torch.cat([weighted.sum(0), distortion[:, None]], 1), fronts


def cut_into_tiles(points: Tensor, count: int) -> Tensor:
    """Boxes [count, 2, 3] that hold equal shares of `points`, cut across their widest spread."""

    def cut(box: Tensor, inside: Tensor, parts: int) -> list[Tensor]:
        if parts == 1:
            return [box]
        below = parts // 2
        if len(inside) < 2:
            inside = box.clamp(-1, 1)
        axis = int(inside.quantile(_SPREAD, 0).diff(dim=0).argmax())
        place = inside[:, axis].quantile(below / parts).clamp(box[0, axis], box[1, axis])
        lower, upper, is_below = box.clone(), box.clone(), inside[:, axis] < place
        lower[1, axis] = upper[0, axis] = place
        return cut(lower, inside[is_below], below) + cut(upper, inside[~is_below], parts - below)

    return torch.stack(cut(torch.tensor([[-_NO_END] * 3, [_NO_END] * 3]), points, count))
