"""Filming the `dynamic` scene with cameras that stand still, and storing it as a capture."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from splatkit.core.errors import InputError, log
from splatkit.scenes.staging import staged
from splatkit.scenes.synth.film import (
    RAYS_AT_ONCE,
    Cloud,
    Picture,
    match_features,
    photograph,
    pick_features,
)
from splatkit.scenes.synth.layouts import nerf
from splatkit.scenes.synth.layouts.layout import write_json, write_ply
from splatkit.scenes.synth.playroom import Playroom, rig
from splatkit.scenes.synth.rays import Array, Shot
from splatkit.scenes.synth.truth import Recipe, read_description

_LAYOUTS = ("nerfstudio", "videos")
_MOST_CAMERAS, _MOST_FRAMES = 1000, 100_000
_POINTS = "points.ply"


def generate_clip(
    out: Path,
    *,
    views: int | None = None,
    frames: int | None = None,
    width: int | None = None,
    height: int | None = None,
    seed: int = 0,
    layout: str = "nerfstudio",
) -> None:
    """Write a clip of `frames` instants from `views` cameras into the new or empty folder `out`.

    The first camera is held out. The points are those that the others find in the first frame.

    Args:
        layout: `videos` is that of Neural 3D Video. `nerfstudio` also has the first camera's frames
            halfway between the instants, as its `val` split, and where things move in them all.
    """
    description = read_description("dynamic")
    photos = description["photos"]
    frames = photos["frames"] if frames is None else frames
    shots = _shots(description, views, width, height, seed)
    if layout not in _LAYOUTS:
        raise InputError("layout", f"{layout!r} holds no clip", f"Use {' or '.join(_LAYOUTS)}")
    if not 2 <= frames <= _MOST_FRAMES:
        raise InputError("frames", f"is {frames}", f"Use a whole number from 2 to {_MOST_FRAMES}")
    with staged(Path(out)) as folder, ExitStack() as stack:
        fps = frames / photos["seconds"]
        store = _Videos(folder, shots, fps, stack) if layout == "videos" else _Pictures(folder)
        for index in range(frames):
            time = index / (frames - 1)
            pictures = _filmed(world := Playroom(description, time), shots)
            if index == 0:
                cloud = _cloud(world, shots[1:], pictures[1:], photos["points_per_photo"], seed)
            for shot, picture in zip(shots, pictures, strict=True):
                store.add(shot, f"{index:04}", time, picture, "test" if shot.held_out else "train")
            if isinstance(store, _Pictures) and index < frames - 1:
                time += 0.5 / (frames - 1)
                (between,) = _filmed(Playroom(description, time), shots[:1])
                store.add(shots[0], f"{index:04}_half", time, between, "val")
            if index % 10 == 9:
                log.info("Drawing frame %d of %d", index + 1, frames)
        write_ply(folder / _POINTS, cloud)
        store.finish(cloud)


class _Pictures:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._splits: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)

    def add(self, shot: Shot, number: str, time: float, picture: Picture, split: str) -> None:
        name = f"{shot.name}/{number}.png"
        planes = {"images": picture.rgb} | ({"moving": picture.alpha > 0} if shot.held_out else {})
        for kind, plane in planes.items():
            (self._folder / kind / shot.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(_as_bytes(plane)).save(self._folder / kind / name, compress_level=3)
        entry = nerf.frame(shot, file_path=f"images/{name}") | nerf.focal_and_size(shot)
        self._splits[split].append(entry | {"time": time})

    def finish(self, cloud: Cloud) -> None:
        for split, frames in self._splits.items():
            content = {"ply_file_path": _POINTS, "frames": frames}
            write_json(self._folder / f"transforms_{split}.json", content)


class _Videos:
    def __init__(self, folder: Path, shots: Sequence[Shot], fps: float, stack: ExitStack) -> None:
        import av

        self._folder, self._shots = folder, shots
        self._streams: dict[str, Any] = {}
        for shot in shots:
            video = stack.enter_context(av.open(str(folder / f"{shot.name}.mp4"), "w"))
            stream = video.add_stream("libx264", max(1, round(fps)), {"crf": "10"})
            stream.width, stream.height, stream.pix_fmt = shot.width, shot.height, "yuv444p"
            self._streams[shot.name] = stream

    def add(self, shot: Shot, number: str, time: float, picture: Picture, split: str) -> None:
        import av

        stream = self._streams[shot.name]
        frame = av.VideoFrame.from_ndarray(_as_bytes(picture.rgb), format="rgb24")
        stream.container.mux(stream.encode(frame))

    def finish(self, cloud: Cloud) -> None:
        for stream in self._streams.values():
            stream.container.mux(stream.encode())
        # Each camera's depth bounds are those of all points.
        count, cameras = len(cloud.points), len(self._shots)
        sightings = np.repeat(np.arange(cameras), count), np.tile(np.arange(count), cameras)
        seen_by_all = Cloud(cloud.points, cloud.colours, cloud.errors, *sightings, cloud.pixels)
        nerf.write_llff(self._folder, self._shots, seen_by_all)


def _shots(
    description: dict[str, Any], views: int | None, width: int | None, height: int | None, seed: int
) -> list[Shot]:
    photos = description["photos"]
    aspect, views = photos["width"] / photos["height"], photos["views"] if views is None else views
    if width is None:
        width = photos["width"] if height is None else round(height * aspect)
    height = round(width / aspect) if height is None else height
    if not 3 <= views <= _MOST_CAMERAS:
        raise InputError("views", f"is {views}", f"Use 3 to {_MOST_CAMERAS} cameras")
    Recipe("dynamic", views, width, height, seed, 1.0, (0, 0, 0))  # Checks the numbers.
    focal = max(width, height) / 2 / math.tan(math.radians(photos["field_of_view"]) / 2)
    poses = rig(description, views, np.random.default_rng(seed))
    return [
        Shot(f"cam{number:02}", *pose, focal, width, height, held_out=number == 0)
        for number, pose in enumerate(poses)
    ]


def _filmed(world: Playroom, shots: Sequence[Shot]) -> list[Picture]:
    size = max(1, RAYS_AT_ONCE // 4 // (shots[0].width * shots[0].height))
    batches = (shots[start : start + size] for start in range(0, len(shots), size))
    return [picture for batch in batches for picture in photograph(world, batch)]


def _cloud(
    world: Playroom, shots: Sequence[Shot], pictures: Sequence[Picture], each: int, seed: int
) -> Cloud:
    random, each = (
        np.random.default_rng([seed, 1]),
        min(each, shots[0].width * shots[0].height // 20),
    )
    features = [
        pick_features(shot, picture, max(each, 1), True, random)
        for shot, picture in zip(shots, pictures, strict=True)
    ]
    return match_features(world, shots, features, random)


def _as_bytes(values: Array) -> Array:
    return np.round(np.clip(values, 0, 1) * 255).astype(np.uint8, order="C")
