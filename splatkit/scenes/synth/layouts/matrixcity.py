"""MatrixCity's three pose formats, for a city of one block."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.layouts.layout import camera_to_world, split_of, write_json, write_ply
from splatkit.scenes.synth.layouts.nerf import field_of_view, focal_and_size, frame
from splatkit.scenes.synth.rays import Shot

_BLOCKS = {"train": "block_1", "test": "block_1_test"}


def photo(shot: Shot) -> str:
    return f"{split_of(shot)}/{_in_block(shot)}"


def write_processed(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    frames = [frame(shot, file_path=f"../../{photo(shot)}") for shot in shots]
    _write_splits(folder / "pose" / "block_all", shots, frames)


def write_all_blocks(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    frames = [frame(shot, file_name=_in_block(shot)) for shot in shots]
    _write_splits(folder / "pose" / "all_blocks", shots, frames)
    write_ply(folder / "pose" / "all_blocks" / "all_blocks.ply", cloud)


def write_raw(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    for split, block in _BLOCKS.items():
        frames = []
        for shot in (shot for shot in shots if split_of(shot) == split):
            matrix = camera_to_world(shot, opengl=True)
            matrix[:3, :3] /= 100
            frames.append({"frame_index": int(shot.name), "rot_mat": matrix.tolist()})
        content = {**field_of_view(shots[0]), "frames": frames}
        write_json(folder / split / block / "transforms.json", content)


def _in_block(shot: Shot) -> str:
    return f"{_BLOCKS[split_of(shot)]}/{int(shot.name):04}.png"


def _write_splits(folder: Path, shots: Sequence[Shot], frames: list[dict[str, object]]) -> None:
    for split in _BLOCKS:
        own = [entry for shot, entry in zip(shots, frames, strict=True) if split_of(shot) == split]
        content = {**field_of_view(shots[0]), **focal_and_size(shots[0]), "frames": own}
        write_json(folder / f"transforms_{split}.json", content)
