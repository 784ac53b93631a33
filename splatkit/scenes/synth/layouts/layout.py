"""What a layout must say, and the conventions that several of them share."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.rays import Array, Shot


def in_images(shot: Shot) -> str:
    return f"images/{shot.name}.png"


def in_masks(shot: Shot) -> str:
    return f"masks/{shot.name}.png"


@dataclass(frozen=True)
class Layout:
    """`write` stores cameras and points once the photos lie where `photo` says."""

    write: Callable[[Path, Sequence[Shot], Cloud], None]
    photo: Callable[[Shot], str] = in_images
    companions_in: Callable[[Shot], str] | None = None

    def companion(self, shot: Shot, folder: str, suffix: str) -> str:
        """Where a photo's mask or depth map goes: by default, in a tree that mirrors the photos."""
        if self.companions_in:
            return f"{self.companions_in(shot)}/{folder}/{shot.name}{suffix}"
        return f"{folder}/{self.photo(shot).removeprefix('images/').removesuffix('.png')}{suffix}"


def split_of(shot: Shot) -> str:
    return "test" if shot.held_out else "train"


def camera_to_world(shot: Shot, *, opengl: bool) -> Array:
    """4x4. OpenGL's camera axes are right, up and back; otherwise right, down and forward."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = shot.rotation.T * ((1, -1, -1) if opengl else 1), shot.position
    return matrix


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8", newline="\n")


def write_ply(path: Path, cloud: Cloud) -> None:
    vertices = np.empty(len(cloud.points), [("position", "<f8", 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = cloud.points, cloud.colours
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property double {name}" for name in "xyz"]
    header += [f"property uchar {name}" for name in ("red", "green", "blue")]
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + vertices.tobytes())
