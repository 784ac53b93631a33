"""The `dynamic` scene at one time: balls and boxes on a rug, under a dome."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from splatkit.scenes.synth.paint import painted
from splatkit.scenes.synth.rays import (
    Array,
    Hits,
    Pose,
    bearing,
    box_span,
    column,
    dot,
    facing,
    radiance,
    roll_off,
    smoothstep,
    transform,
    unit,
)

_ROOM = -1
_CHANGES = ("circle", "hop", "slide", "turn", "appear", "vanish")


class _Toy:
    def __init__(self, entry: dict[str, Any], time: float) -> None:
        self.entry, self.moves = entry, any(key in entry for key in _CHANGES)
        (radius, turns), (height, hops) = entry.get("circle", (0, 0)), entry.get("hop", (0, 0))
        place = radius * bearing(360 * turns * -time, 0) + time * np.array(entry.get("slide", 0))
        place[2] += height * np.sin(np.pi * hops * time) ** 2
        self.centre = column(place + entry["at"])
        angles = time * np.array(entry.get("turn", [0, 0, 0]))
        self.turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        grown, gone = (
            float(smoothstep(np.array((time - start) / (end - start))))
            for start, end in (entry.get("appear", (-2, -1)), entry.get("vanish", (2, 3)))
        )
        self.size = grown * (1 - gone)
        self.half = column(entry["box"]) / 2 if "box" in entry else None
        # That of a ball of about its bulk, which casts its shadow.
        self.radius = self.size * (entry.get("ball") or 0.6 * float(np.mean(entry["box"])))

    def local(self, points: Array) -> Array:
        return transform(self.turn.T / self.size, points - self.centre)

    def distance(self, origins: Array, directions: Array) -> Array:
        """Infinite where a ray misses."""
        if self.half is not None:
            along = transform(self.turn.T / self.size, directions)
            enter, leave = box_span(self.local(origins), along, -self.half, self.half)
            return np.where((enter < leave) & (enter > 0), enter, np.inf)
        ahead, gap_square = self.passing(origins, directions)
        inside = self.radius**2 - gap_square
        return np.where((inside > 0) & (ahead > 0), ahead - np.sqrt(np.abs(inside)), np.inf)

    def passing(self, origins: Array, directions: Array) -> tuple[Array, Array]:
        """How far along each ray the centre lies, and the square of its distance from the ray."""
        offsets = self.centre - origins
        ahead = dot(offsets, directions)
        return ahead, np.maximum(dot(offsets, offsets) - ahead * ahead, 0)

    def normals(self, local: Array) -> Array:
        # A high power leaves a box flat faces and slightly rounded edges.
        slope = local if self.half is None else (local / self.half) ** 15
        return unit(transform(self.turn, slope))


class Playroom:
    def __init__(self, description: dict[str, Any], time: float) -> None:
        self._room, self._light = description["room"], description["light"]
        toys = (_Toy(entry, time) for entry in description["toys"])
        self._toys = [toy for toy in toys if toy.size > 1e-3]

    def distance(self, origins: Array, directions: Array) -> Array:
        return self._trace(origins, directions)[0]

    def shade(self, origins: Array, directions: Array) -> Hits:
        """All that stands still counts as the backdrop."""
        distance, struck = self._trace(origins, directions)
        points = origins + directions * distance
        albedo, normals = painted(self._room, points), np.zeros_like(points) + column([0, 0, 1])
        key, moving = self._light["key"], np.zeros(len(distance), bool)
        towards, lit = column(bearing(*key["from"])), np.ones_like(distance)
        for index, toy in enumerate(self._toys):
            rows = np.flatnonzero(struck == index)
            local = toy.local(points[:, rows])
            albedo[:, rows], normals[:, rows] = painted(toy.entry, local), toy.normals(local)
            moving[rows] = toy.moves
            ahead, gap_square = toy.passing(points, towards)
            blur = key["spread"] * np.maximum(ahead, 0) + 0.02
            shadow = smoothstep(0.5 + (toy.radius - np.sqrt(gap_square)) / blur)
            lit *= 1 - toy.size * shadow * smoothstep(ahead / toy.radius) * (struck != index)
        sky, ground = radiance(self._light["sky"]), radiance(self._light["ground"])
        light = ground + (sky - ground) * (0.5 + 0.5 * normals[2])
        light += radiance(key) * (np.maximum(dot(normals, towards), 0) * lit)
        return Hits(distance, roll_off(albedo * light), ~moving)

    def _trace(self, origins: Array, directions: Array) -> tuple[Array, Array]:
        outward = dot(origins, directions)
        nearest = np.sqrt(outward**2 + self._room["radius"] ** 2 - dot(origins, origins)) - outward
        nearest = np.minimum(nearest, -origins[2] / np.minimum(directions[2], -1e-9))
        struck = np.full(len(nearest), _ROOM, np.int16)
        for index, toy in enumerate(self._toys):
            rows = np.flatnonzero(toy.passing(origins, directions)[1] < (2 * toy.radius) ** 2)
            found = toy.distance(origins[:, rows], directions[:, rows])
            closer = found < nearest[rows]
            nearest[rows[closer]], struck[rows[closer]] = found[closer], index
        return nearest, struck


def rig(description: dict[str, Any], cameras: int, random: np.random.Generator) -> Iterator[Pose]:
    """The first camera in the middle, and the others along an arc, high and low by turns."""
    plan = description["rig"]
    places = [(0.5, 0.5)] + [(k / max(cameras - 2, 1), k % 2) for k in range(cameras - 1)]
    for along, up in places:
        azimuth = np.interp(along, (0, 1), plan["azimuth"]) + random.uniform(-1, 1)
        outward = bearing(azimuth, np.interp(up, (0, 1), plan["elevation"]) + random.uniform(-3, 3))
        yield facing(-outward), plan["target"] + outward * plan["distance"]
