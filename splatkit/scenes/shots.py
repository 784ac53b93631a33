"""A scene while it is checked: in numpy alone, so that `splatkit info` does not wait for torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.lazy import torch
from splatkit.scenes.capture import Split
from splatkit.scenes.scene import Scene, View, described, photo_name_of
from splatkit.scenes.source import PhotoSource


@dataclass(frozen=True, eq=False)
class Shot:
    """What becomes a View. Its camera is `source.pinhole`, at a pose in local coordinates.

    Attributes:
        instant: its camera's time, from 0 to 1 in a clip.
    """

    name: str
    world_to_camera: np.ndarray
    source: PhotoSource
    split: Split
    time: float | None
    instant: float | None
    reduced: float

    @property
    def position(self) -> np.ndarray:
        return -self.world_to_camera[:3, 3] @ self.world_to_camera[:3, :3]

    def with_source(self, **changes: Any) -> Shot:
        return replace(self, source=replace(self.source, **changes))


@dataclass(frozen=True, eq=False)
class CheckedCapture:
    """What becomes a Scene, with the same attributes. `near` is that of its cameras."""

    path: Path
    layout: str
    shots: list[Shot]
    points: np.ndarray
    colors: np.ndarray
    offset: tuple[float, float, float]
    extent: float
    near: float
    has_alpha: bool
    georeference: dict[str, Any] | None
    findings: dict[str, Any]
    cloud: Path | None
    seconds: float
    up: tuple[float, float, float] | None
    solve: Path | None

    def describe(self) -> dict[str, Any]:
        views = []
        for shot in self.shots:
            photo, lens = photo_name_of(shot.name, shot.source), shot.source.pinhole
            views.append((photo, shot.split, lens.width, lens.height, shot.instant))
        return described(self, views)

    def scene(self) -> Scene:
        from splatkit.core.camera import Camera

        def view(shot: Shot) -> View:
            lens, pose = shot.source.pinhole, shot.world_to_camera
            camera = Camera(
                pose, lens.matrix, lens.width, lens.height, near=self.near, time=shot.instant
            )
            return View(shot.name, camera, shot.source, shot.split, shot.time, reduced=shot.reduced)

        fields = {
            name: value for name, value in vars(self).items() if name not in ("shots", "near")
        }
        fields |= {"points": float32(self.points), "colors": float32(self.colors)}
        return Scene(views=[view(shot) for shot in self.shots], **fields)


def float32(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
