"""The layouts of NeRF and its successors: transforms.json in three dialects, and LLFF."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.layouts.layout import (
    camera_to_world,
    in_images,
    in_masks,
    split_of,
    write_json,
    write_ply,
)
from splatkit.scenes.synth.rays import Shot


def field_of_view(shot: Shot) -> dict[str, float]:
    return {"camera_angle_x": 2 * math.atan(shot.width / 2 / shot.focal)}


def focal_and_size(shot: Shot) -> dict[str, float]:
    return {"fl_x": shot.focal, "fl_y": shot.focal, "w": shot.width, "h": shot.height}


def frame(shot: Shot, **entries: str) -> dict[str, object]:
    return {**entries, "transform_matrix": camera_to_world(shot, opengl=True).tolist()}


def blender_photo(shot: Shot) -> str:
    return f"{split_of(shot)}/{shot.name}.png"


def write_blender(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    for split in ("train", "test"):
        own = [shot for shot in shots if split_of(shot) == split]
        frames = [frame(shot, file_path=f"./{split}/{shot.name}") for shot in own]
        write_json(folder / f"transforms_{split}.json", {**field_of_view(own[0]), "frames": frames})


def write_nerfstudio(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    frames = [frame(shot, file_path=in_images(shot)) | _intrinsics(shot) for shot in shots]
    for shot, entry in zip(shots, frames, strict=True):
        if (folder / in_masks(shot)).exists():
            entry["mask_path"] = in_masks(shot)
    content = {"camera_model": "OPENCV", "ply_file_path": "sparse_pc.ply", "frames": frames}
    write_json(folder / "transforms.json", content)
    write_ply(folder / "sparse_pc.ply", cloud)


def write_instant_ngp(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    content = {name: float(value) for name, value in _intrinsics(shots[0]).items()}
    frames = [frame(shot, file_path=f"./{in_images(shot)}") for shot in shots]
    content |= field_of_view(shots[0])
    write_json(folder / "transforms.json", {**content, "aabb_scale": 16, "frames": frames})


def write_llff(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    """A row for each photo: [down, right, back, position, (height, width, focal)], near, far."""
    rows = []
    for index, shot in enumerate(shots):
        right, down, forward = shot.rotation
        lens = shot.height, shot.width, shot.focal
        depths = (cloud.points[cloud.point_of[cloud.seen_by(index)]] - shot.position) @ forward
        if not len(depths):
            depths = np.linalg.norm([other.position - shot.position for other in shots], axis=1)
        pose = np.column_stack([down, right, -forward, shot.position, lens])
        rows.append([*pose.ravel(), *np.percentile(depths, [0.1, 99.9])])
    np.save(folder / "poses_bounds.npy", rows)


def _intrinsics(shot: Shot) -> dict[str, float]:
    centre = {"cx": shot.width / 2, "cy": shot.height / 2}
    return focal_and_size(shot) | centre | dict.fromkeys(("k1", "k2", "p1", "p2"), 0.0)
