"""Mill-19 as Mega-NeRF distributes it, and with the COLMAP models that others add to it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splatkit.core.lazy import torch
from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.layouts import colmap
from splatkit.scenes.synth.layouts.layout import camera_to_world, in_images
from splatkit.scenes.synth.rays import Shot

_TO_DOWN_RIGHT_BACK = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]])


def photo(shot: Shot) -> str:
    return f"{split_folder(shot)}/rgbs/{shot.name}.png"


def write_mega_nerf(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    """The world's axes are swapped as Mega-NeRF's converter does, and positions normalised."""
    poses = _TO_DOWN_RIGHT_BACK @ [camera_to_world(shot, opengl=True)[:3] for shot in shots]
    positions = poses[:, :, 3]
    origin = (positions.min(0) + positions.max(0)) / 2
    scale = float(np.linalg.norm(positions - origin, axis=1).max())
    frame = {"origin_drb": torch.from_numpy(origin), "pose_scale_factor": scale}
    _save(folder / "coordinates.pt", frame)
    poses[:, :, 3] = (positions - origin) / scale
    for shot, pose in zip(shots, poses, strict=True):
        metadata = {
            "H": shot.height,
            "W": shot.width,
            "c2w": torch.tensor(pose),
            "intrinsics": torch.tensor(shot.intrinsics, dtype=torch.float64),
            "distortion": torch.zeros(4),
        }
        _save(folder / split_folder(shot) / "metadata" / f"{shot.name}.pt", metadata)
    mappings = "".join(f"{shot.name}.png,{shot.name}.pt\n" for shot in shots)
    (folder / "mappings.txt").write_text(mappings, encoding="utf-8", newline="\n")


def write_two_models(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    """CityGaussian's form: each split gains a COLMAP model and the `images` that it names."""
    write_mega_nerf(folder, shots, cloud)
    for split in ("train", "val"):
        own = [index for index, shot in enumerate(shots) if split_folder(shot) == split]
        _add_model(folder, split, [shots[index] for index in own], cloud.of_shots(own))


def write_converted(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    """The form that gaussian-splatting-lightning makes: one model of both splits in colmap/."""
    write_mega_nerf(folder, shots, cloud)
    _add_model(folder, "colmap", shots, cloud)


def split_folder(shot: Shot) -> str:
    return "val" if shot.held_out else "train"


def _save(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        torch.save(content, file)


def _add_model(folder: Path, part: str, shots: Sequence[Shot], cloud: Cloud) -> None:
    colmap.write_binary(folder / part, shots, cloud)
    (folder / part / "images").mkdir()
    for shot in shots:
        source, link = folder / photo(shot), folder / part / in_images(shot)
        try:
            os.link(source, link)
        except OSError:  # Not every file system has links.
            shutil.copyfile(source, link)
