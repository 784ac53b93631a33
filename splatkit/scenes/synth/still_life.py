"""The `object` scene, solids in a domed studio, and the `mirror` scene, where some reflect."""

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
    Shot,
    bearing,
    box_span,
    column,
    dot,
    facing,
    radiance,
    roll_off,
    transform,
    unit,
)
from splatkit.scenes.synth.shadows import Shadows
from splatkit.scenes.synth.solids import SOLIDS, Solid

# Steps exceed the safe distance by this much, or grazing rays would crawl. Nothing is so thin.
_OVERSHOOT = 0.01
_STUDIO = -1
_TETRAHEDRON = np.array([[1, -1, -1], [-1, -1, 1], [-1, 1, -1], [1, 1, 1]], np.float32)[:, :, None]
_BOUNCES = 3
_LIFT = 2e-3  # A reflected ray starts this far above its surface.
_TO_RIGHT_UP_BACK = column([1, -1, -1])


class _Prop:
    """A solid at its place in the world, with its material."""

    def __init__(self, solid: Solid, material: dict[str, Any], place: dict[str, Any]) -> None:
        self.solid, self.material = solid, material
        self.at = column(place["at"])
        self.turn = Rotation.from_euler("xyz", place.get("turn", [0, 0, 0]), True).as_matrix()
        centre = transform(self.turn, (solid.low + solid.high) / 2) + self.at
        half = transform(np.abs(self.turn), (solid.high - solid.low) / 2)
        self.placed = Solid(lambda p: solid.distance(self.local(p)), centre - half, centre + half)
        self.centre, self.radius = centre, float(np.linalg.norm(solid.high - solid.low)) / 2

    def local(self, points: Array) -> Array:
        return transform(self.turn.T, points - self.at)

    def march(self, origins: Array, directions: Array, limit: Array) -> Array:
        """The distance to the solid along each ray; infinite if that is beyond `limit`."""
        origins, directions = self.local(origins), transform(self.turn.T, directions)
        enter, leave = box_span(origins, directions, self.solid.low, self.solid.high)
        enter, leave = np.maximum(enter, 0), np.minimum(leave, limit)
        found = np.full(len(limit), np.inf, np.float32)
        rows = np.flatnonzero(enter < leave)
        state = np.vstack([origins, directions, enter, leave]).take(rows, axis=1)
        step = np.zeros(len(rows), np.float32)
        while len(rows):
            gap = self.solid.distance(state[:3] + state[3:6] * state[6])
            inside = (gap < 0).nonzero()[0]
            # The surface lies where the gap passed through zero during the last step.
            depth, last_step = -gap[inside], step[inside]
            last_gap = np.maximum(last_step - _OVERSHOOT, 0)
            found[rows[inside]] = state[6, inside] - last_step * depth / (depth + last_gap)
            going = ((gap >= 0) & (state[6] + gap < state[7])).nonzero()[0]
            rows, state, step = rows[going], state.take(going, axis=1), gap[going] + _OVERSHOOT
            state[6] += step
        return found

    def normals(self, local: Array) -> Array:
        slope = sum(step * self.solid.distance(local + 0.005 * step) for step in _TETRAHEDRON)
        return unit(transform(self.turn, np.asarray(slope)))


class StillLife:
    def __init__(self, description: dict[str, Any], width: int) -> None:
        """Shadows are as fine as photos `width` pixels wide can show, up to a limit."""
        self._studio, self._light = description["studio"], description["light"]
        self._props = list(_props(description))
        key = self._light["key"]
        self._shadows = Shadows(
            [prop.placed for prop in self._props],
            self._studio["floor"],
            column(bearing(*key["from"])),
            key["spread"],
            cell=float(np.clip(6 / width, 0.015, 0.08)),
        )

    def distance(self, origins: Array, directions: Array) -> Array:
        return self._trace(origins, directions)[0]

    def shade(self, origins: Array, directions: Array) -> Hits:
        return self._surfaces(origins, directions)[0]

    def _surfaces(self, origins: Array, directions: Array) -> tuple[Hits, Array, Array]:
        """With the normals that they are lit by, and the index of each one's prop."""
        distance, struck = self._trace(origins, directions)
        points = origins + directions * distance
        albedo, normals = np.empty_like(points), np.empty_like(points)
        gloss = np.zeros_like(distance)
        for index in range(_STUDIO, len(self._props)):
            rows = np.flatnonzero(struck == index)
            if index == _STUDIO:
                albedo[:, rows] = painted(self._studio, points.take(rows, axis=1))
                normals[:, rows] = column([0, 0, 1])  # Lit like the floor, the dome has no seam.
            elif len(rows):
                prop = self._props[index]
                local = prop.local(points.take(rows, axis=1))
                albedo[:, rows] = painted(prop.material, local)
                normals[:, rows] = prop.normals(local)
                gloss[rows] = prop.material.get("gloss", 0)
        colour = self._lit(points, normals, directions, albedo, gloss)
        return Hits(distance, colour, struck == _STUDIO), normals, struck

    def _trace(self, origins: Array, directions: Array) -> tuple[Array, Array]:
        origins, directions = np.ascontiguousarray(origins), np.ascontiguousarray(directions)
        outward, origin_square = dot(origins, directions), dot(origins, origins)
        nearest = np.sqrt(outward**2 + self._studio["radius"] ** 2 - origin_square) - outward
        to_floor = (self._studio["floor"] - origins[2]) / np.minimum(directions[2], -1e-9)
        nearest = np.minimum(nearest, to_floor)
        struck = np.full(len(nearest), _STUDIO, np.int16)
        for index, prop in enumerate(self._props):
            along = dot(directions, prop.centre) - outward
            square = origin_square - dot(origins, 2 * prop.centre) + dot(prop.centre, prop.centre)
            rows = np.flatnonzero(square - along * along < prop.radius**2)
            found = prop.march(
                origins.take(rows, axis=1), directions.take(rows, axis=1), nearest[rows]
            )
            closer = found < nearest[rows]
            nearest[rows[closer]], struck[rows[closer]] = found[closer], index
        return nearest, struck

    def _lit(
        self, points: Array, normals: Array, directions: Array, albedo: Array, gloss: Array
    ) -> Array:
        key_share, sky_share = self._shadows.at(points)
        openness = 0.12 + 0.88 * sky_share
        sky, ground = radiance(self._light["sky"]), radiance(self._light["ground"])
        diffuse = (ground + (sky - ground) * (0.5 + 0.5 * normals[2])) * openness
        shine = np.zeros_like(diffuse)
        for name, share in (("key", key_share), ("fill", openness)):
            lamp = self._light[name]
            towards = column(bearing(*lamp["from"]))
            arriving = radiance(lamp) * (np.maximum(dot(normals, towards), 0) * share)
            alignment = np.maximum(dot(normals, unit(towards - directions)), 0.1)
            diffuse += arriving
            shine += arriving * alignment ** self._light["shininess"]
        return roll_off(albedo * diffuse + shine * gloss)


def orbit(description: dict[str, Any], views: int, random: np.random.Generator) -> Iterator[Pose]:
    """Cameras around the table, spread evenly over a band of elevations."""
    plan = description["orbit"]
    low, high = plan["elevation"]
    for index in range(views):
        # Never two neighbours at one height, and every eighth view well inside the band.
        level = (0.43 + index * 3 / 8 + random.uniform(-0.05, 0.05)) % 1
        outward = bearing(plan["azimuth"] + 360 * index / views, low + (high - low) * level)
        distance = plan["distance"] * random.uniform(0.96, 1.04)
        yield facing(-outward), plan["target"] + outward * distance


def _props(description: dict[str, Any]) -> Iterator[_Prop]:
    for entry in description["props"]:
        [(kind, measures)] = entry["shape"].items()
        solid = SOLIDS[kind](**measures)
        for place in entry.get("copies", [entry]):
            yield _Prop(solid, entry | place, place)


class Mirrors(StillLife):
    def shade(self, origins: Array, directions: Array, bounces: int = _BOUNCES) -> Hits:
        hits, normals, struck = self._surfaces(origins, directions)
        head_on = self._reflectances()[struck]
        rows = np.flatnonzero(head_on)
        if bounces and len(rows):
            normals, arriving = normals[:, rows], directions[:, rows]
            points = origins[:, rows] + arriving * hits.distance[rows]
            cosines = np.clip(-dot(arriving, normals), 0, 1)
            leaving = unit(arriving + 2 * cosines * normals)
            reflected = self.shade(points + _LIFT * normals, leaving, bounces - 1).colour
            shares = head_on[rows] + (1 - head_on[rows]) * (1 - cosines) ** 5  # Schlick's Fresnel
            hits.colour[:, rows] += shares * (reflected - hits.colour[:, rows])
        return hits

    def true_maps(self, shot: Shot) -> dict[str, Array]:
        """By folder: which pixels' centres show a reflector, and the normals there, from 0 to 1."""
        y, x = np.indices((shot.height, shot.width), np.float32).reshape(2, -1) + 0.5
        origins, directions = shot.rays(x, y)
        hits, normals, struck = self._surfaces(origins, directions)
        points = origins + directions * hits.distance
        on_dome = hits.backdrop & (points[2] > self._studio["floor"] + _LIFT)
        normals = transform(shot.rotation, np.where(on_dome, -unit(points), normals))
        return {
            "reflective": (self._reflectances()[struck] > 0).reshape(shot.height, shot.width),
            "normals": (0.5 + 0.5 * _TO_RIGHT_UP_BACK * normals).T.reshape(shot.height, -1, 3),
        }

    def _reflectances(self) -> Array:
        """Of each prop, and last of the studio, whose index is -1."""
        return np.array([*(prop.material.get("mirror", 0) for prop in self._props), 0], np.float32)
