"""cameras.json: where a run's training cameras stood, and which photos its model has seen.

Solving the same photos again gives other coordinates, and nothing else would show it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.files import write_text
from splatkit.core.seen import Seen
from splatkit.scenes import Scene, View
from splatkit.scenes.text import numbers, read_json, reading

VERSION = 1
_LARGEST_SHIFT = 0.02  # In extents, for the median camera.
_SAME_PLACE, _REFINED_SHIFT = 1e-3, 0.1  # In extents.


@dataclass(frozen=True, eq=False)
class TrainedCameras:
    """`positions` are by photo name, in the input's coordinates. Release 0.1 kept no `seen`."""

    positions: dict[str, np.ndarray]
    seen: Seen = field(default_factory=Seen)

    @classmethod
    def of(cls, scene: Scene, seen: Seen | None = None) -> TrainedCameras:
        offset = np.array(scene.offset)
        positions = {view.name: view.camera.position.numpy() + offset for view in scene.views}
        return cls(positions, seen or Seen())

    @classmethod
    def read(cls, path: Path) -> TrainedCameras:
        """With no file, nothing is known of any photo."""
        if not path.is_file():
            return cls({})
        record = read_json(path)
        with reading(path):
            if record["version"] != VERSION:
                raise InputError(path, f"has version {record['version']!r:.20}", "Update splatkit")
            positions = {name: numbers(at).reshape(3) for name, at in record["positions"].items()}
            return cls(positions, Seen.from_lines(record.get("seen", ())))

    def write(self, path: Path) -> None:
        positions = {name: position.tolist() for name, position in self.positions.items()}
        record = {"version": VERSION, "positions": positions, "seen": self.seen.to_lines()}
        write_text(path, json.dumps(record) + "\n")

    def views_in(self, scene: Scene) -> list[View]:
        """The scene's views that are these cameras: by name, or by place if they were renamed."""
        now = TrainedCameras.of(scene).positions
        names, places, found = np.array(list(now)), np.array(list(now.values())), set()
        for name, position in self.positions.items():
            shift = np.linalg.norm(now.get(name, np.inf) - position) / scene.extent
            there = []
            if shift > _SAME_PLACE:
                gaps = np.linalg.norm(places - position, axis=1) / scene.extent
                there = names[gaps <= _SAME_PLACE].tolist()
            found.update(there or [name] * bool(shift <= _REFINED_SHIFT))
        return [view for view in scene.views if view.name in found]

    def check_unmoved(self, scene: Scene, run: Path) -> None:
        now = TrainedCameras.of(scene).positions
        shifts = [np.linalg.norm(now[n] - self.positions[n]) for n in now.keys() & self.positions]
        if shifts and np.median(shifts) > _LARGEST_SHIFT * scene.extent:
            cause = (
                f"has its cameras in other coordinates than when {run} was trained, "
                "as after solving them again"
            )
            raise InputError(scene.path, cause, "Pass the capture as it was, or train a new run")
