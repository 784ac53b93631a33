"""Soft shadows and ambient occlusion, worked out once for all views.

Cones are traced through a grid of distances from every grid node near a surface. Nothing is
sampled at random, so there is no noise and every photo shows the same light.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splatkit.scenes.synth.rays import Array, bearing, column, dot, smoothstep, unit
from splatkit.scenes.synth.solids import REACH, Solid, interpolate

_SKY_DIRECTIONS = [
    column(bearing(137.508 * index, np.degrees(np.arcsin(1 - (index + 0.5) / 10))))
    for index in range(20)
]
_SKY_SPREAD = 0.45
_CACHED = 1 << 13  # Cones whose arrays stay in the cache.


class Shadows:
    """How much of the key light and of the sky reaches each point on a surface."""

    def __init__(
        self,
        solids: Sequence[Solid],
        floor: float,
        light: Array,
        spread: float,
        cell: float,
    ) -> None:
        """`light` points at the key light, and `spread` is the tangent of its angular radius."""
        self._cell = cell
        self._low = np.min([solid.low for solid in solids], 0) - column([0.6, 0.6, 3 * cell])
        high = np.max([solid.high for solid in solids], 0) + column([0.6, 0.6, REACH + 2 * cell])
        shape = np.ceil((high - self._low)[:, 0] / cell).astype(int) + 1
        heights = np.arange(shape[2], dtype=np.float32) * cell + self._low[2] - floor
        self._distances = np.broadcast_to(np.minimum(heights, REACH), shape).copy()
        for solid in solids:
            self._add(solid)

        near = np.nonzero(np.abs(self._distances) < 1.9 * cell)
        normals = unit(np.stack([self._slopes(near, axis) for axis in range(3)]))
        starts = self._places(np.array(near)) + normals * (0.5 * cell - self._distances[near])
        self._visible = np.ones((2, *shape), np.float32)
        self._visible[0][near] = self._cone(starts, light, spread, steps=36)
        self._visible[1][near] = self._sky(starts, normals)

    def at(self, points: Array) -> Array:
        """The unblocked shares [2, N] of the key light and of the sky."""
        return interpolate(self._visible, (points - self._low) / self._cell)

    def _places(self, nodes: Array) -> Array:
        return nodes.astype(np.float32) * self._cell + self._low

    def _slopes(self, nodes: tuple[Array, ...], axis: int) -> Array:
        """As `np.gradient`, at these nodes alone."""
        ends = [(nodes[axis] + side).clip(0, self._distances.shape[axis] - 1) for side in (-1, 1)]
        before, after = (self._distances[*nodes[:axis], end, *nodes[axis + 1 :]] for end in ends)
        return (after - before) / (ends[1] - ends[0]).astype(np.float32)

    def _add(self, solid: Solid) -> None:
        first = np.maximum((solid.low - REACH - self._low) / self._cell, 0).astype(int)
        last = ((solid.high + REACH - self._low) / self._cell).astype(int) + 1
        block = tuple(map(slice, first[:, 0], last[:, 0]))
        known = self._distances[block]
        found = solid.distance(self._places(np.indices(known.shape).reshape(3, -1) + first))
        np.minimum(known, found.reshape(known.shape), out=known)

    def _cone(self, starts: Array, direction: Array, spread: float, steps: int) -> Array:
        """How clear the way is from each start, by the least angle at which it passes a solid."""
        indices = (starts - self._low) / self._cell
        clearance = np.ones(starts.shape[1], np.float32)
        unclear_from = np.zeros_like(clearance)
        for travelled in np.geomspace(1.5 * self._cell, REACH / spread, steps).tolist():
            due = np.flatnonzero(unclear_from <= travelled)
            for rows in np.split(due, range(_CACHED, len(due), _CACHED)):
                places = indices.take(rows, axis=1) + direction * (travelled / self._cell)
                gap = interpolate(self._distances, places)
                clearance[rows] = np.minimum(clearance[rows], gap / (spread * travelled))
                # No solid is nearer than the gap, so the cone is clear for a stretch.
                unclear_from[rows] = (travelled + gap) / (1 + spread)
        return smoothstep(0.25 + 0.75 * clearance)

    def _sky(self, starts: Array, normals: Array) -> Array:
        seen, whole = np.zeros((2, starts.shape[1]), np.float32)
        for direction in _SKY_DIRECTIONS:
            weight = np.maximum(dot(normals, direction) - 0.15, 0)
            rows = np.flatnonzero(weight)
            seen[rows] += weight[rows] * self._cone(starts[:, rows], direction, _SKY_SPREAD, 4)
            whole += weight
        return seen / np.maximum(whole, 1e-6)
