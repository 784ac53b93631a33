"""The `mirror` scene: a still life in which some props reflect the others and a distant sky."""

from __future__ import annotations

import numpy as np

from splatkit.scenes.synth.rays import Array, Hits, Shot, column, dot, transform, unit
from splatkit.scenes.synth.still_life import StillLife

_BOUNCES = 3
_LIFT = 2e-3  # A reflected ray starts this far above its surface.
_TO_RIGHT_UP_BACK = column([1, -1, -1])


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
