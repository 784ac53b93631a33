"""A smooth flight through key frames, and nerfstudio's camera-path file of it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.files import write_text
from splatkit.exporting.paths import through_key_frames

FPS = 30


@dataclass(frozen=True, eq=False)
class Flight:
    """`keys` are two or more cameras in the world, of the video's size."""

    keys: Sequence[Camera]
    seconds_apart: float
    is_loop: bool

    @property
    def seconds(self) -> float:
        return self.seconds_apart * (len(self.keys) - 1 + self.is_loop)

    def cameras(self, frames: int | None = None) -> list[Camera]:
        """By default, those of the video's frames."""
        times = range(len(self.keys) + self.is_loop)
        frames = frames or round(self.seconds * FPS)
        return through_key_frames(self.keys, times, frames, closed=self.is_loop)

    def write(self, path: Path) -> None:
        first = self.keys[0]
        transition = {"override_transition_enabled": False, "override_transition_sec": None}
        record = {
            "camera_type": "perspective",
            "render_width": first.width,
            "render_height": first.height,
            "fps": FPS,
            "seconds": self.seconds,
            "is_cycle": self.is_loop,
            "smoothness_value": 0.0,
            "default_fov": _entry(first, "matrix")["fov"],
            "default_transition_sec": self.seconds_apart,
            "keyframes": [_entry(key, "matrix") | transition for key in self.keys],
            "camera_path": [_entry(camera, "camera_to_world") for camera in self.cameras()],
        }
        write_text(path, json.dumps(record) + "\n")


def _entry(camera: Camera, pose_name: str) -> dict[str, Any]:
    """nerfstudio keeps camera-to-world by rows, in OpenGL axes, and the vertical field of view."""
    pose = np.linalg.inv(camera.world_to_camera.double().numpy()) * (1, -1, -1, 1)
    fov = math.degrees(2 * math.atan(camera.height / 2 / camera.K[1, 1].item()))
    return {pose_name: pose.ravel().tolist(), "fov": fov, "aspect": camera.width / camera.height}
