"""Photographing a generated world and storing the result as a capture."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from splatkit.core.errors import InputError, log
from splatkit.core.openmp import thread_count
from splatkit.scenes.staging import staged
from splatkit.scenes.synth.film import (
    RAYS_AT_ONCE,
    Picture,
    match_features,
    photograph,
    pick_features,
)
from splatkit.scenes.synth.layouts import LAYOUTS
from splatkit.scenes.synth.layouts.layout import Layout
from splatkit.scenes.synth.rays import Array, Shot, World, linear_light, srgb, unit
from splatkit.scenes.synth.still_life import Mirrors
from splatkit.scenes.synth.truth import Recipe, describe, write_truth

CutOut = Literal["alpha", "mask"]
_MAX_POINTS = 200_000  # Beyond this the cloud thins out, so that memory stays bounded.
_MAX_THREADS = 8  # Beyond this, the interpreter lock leaves nothing to gain.


def generate_scene(
    kind: str,
    out: Path,
    *,
    views: int | None = None,
    width: int | None = None,
    height: int | None = None,
    seed: int = 0,
    layout: str = "colmap",
    depths: bool = False,
    shift: Sequence[float] = (0.0, 0.0, 0.0),
    scale: float = 1.0,
    exposure_stops: float = 0.0,
    pose_noise_degrees: float = 0.0,
    cut_out: CutOut | None = None,
) -> None:
    """Write a scene with known ground truth into the new or empty folder `out`.

    Args:
        kind: `object` or `mirror`, still lifes, or `city`, a survey that grows with `views`.
        views, width, height: as in scenes/KIND.toml unless given. One side implies the other.
        seed: decides the cameras, the points and the flaws.
        layout: how cameras and points are stored; see `LAYOUTS`.
        depths: also write each photo's camera z as depths/NAME.npy.
        shift, scale: a point p of the world is stored as `scale * p + shift`.
        exposure_stops: each photo's exposure is off by up to this much, either way.
        pose_noise_degrees: each stored camera is turned by this angle about a random axis.
            Every eighth view is spared both flaws, so that scores stay comparable.
        cut_out: mark the backdrop as transparent (`alpha`) or as black in masks/NAME.png (`mask`).
    """
    photos = describe(kind)["photos"]
    aspect = photos["width"] / photos["height"]
    if width is None:
        width = photos["width"] if height is None else round(height * aspect)
    height = round(width / aspect) if height is None else height
    views = photos["views"] if views is None else views
    recipe = Recipe(kind, views, width, height, seed, scale, np.asarray(shift, float).tolist())
    _check_options(layout, exposure_stops, pose_noise_degrees, cut_out)

    with staged(Path(out)) as folder:
        world, shots = recipe.world(), recipe.shots()
        flawed = np.array([not shot.held_out for shot in shots])
        exposures, poses, points = np.random.default_rng(seed).spawn(3)
        stops = np.where(flawed, exposures.uniform(-1, 1, views) * exposure_stops, 0)
        features = min(photos["points_per_photo"], math.ceil(_MAX_POINTS / views))
        darkroom = _Darkroom(
            world,
            recipe,
            LAYOUTS[layout],
            folder,
            stops,
            features,
            depths,
            cut_out,
        )
        cloud = match_features(world, shots, list(_in_batches(darkroom.develop, shots)), points)

        turns = unit(poses.normal(size=(3, views))) * math.radians(pose_noise_degrees) * flawed
        stored = [
            replace(recipe.placed_shot(shot), rotation=turn @ shot.rotation)
            for shot, turn in zip(shots, Rotation.from_rotvec(turns.T).as_matrix(), strict=True)
        ]
        LAYOUTS[layout].write(folder, stored, replace(cloud, points=recipe.placed(cloud.points)))
        write_truth(folder, recipe, shots, stops)


@dataclass(frozen=True, eq=False)
class _Darkroom:
    """Renders and saves photos, keeping nothing of each but its features."""

    world: World
    recipe: Recipe
    layout: Layout
    folder: Path
    stops: Array
    features: int
    depths: bool
    cut_out: CutOut | None

    def develop(self, shots: Sequence[Shot]) -> list[Array]:
        features = []
        pictures = photograph(self.world, shots, cut_out=self.cut_out == "alpha")
        for shot, picture in zip(shots, pictures, strict=True):
            self._save(shot, picture)
            random = np.random.default_rng([self.recipe.seed, 1, int(shot.name)])
            features.append(pick_features(shot, picture, self.features, not self.cut_out, random))
        return features

    def _save(self, shot: Shot, picture: Picture) -> None:
        pixels, alpha = picture.rgb, picture.alpha[..., None]
        if self.cut_out == "alpha":
            pixels = pixels / np.maximum(alpha, 1e-6)
        if stops := self.stops[int(shot.name)]:
            pixels = srgb(linear_light(pixels) * 2**stops)
        if self.cut_out == "alpha":
            pixels = np.dstack([pixels, alpha])
        _save_image(self._made(self.layout.photo(shot)), pixels)
        if self.cut_out == "mask":
            _save_image(
                self._made(self.layout.companion(shot, "masks", ".png")), picture.alpha > 0.5
            )
        if isinstance(self.world, Mirrors):
            for folder, plane in self.world.true_maps(shot).items():
                _save_image(self._made(self.layout.companion(shot, folder, ".png")), plane)
        if self.depths:
            depth = picture.depth * self.recipe.scale
            if self.cut_out == "alpha":
                depth = np.where(picture.alpha == 1, depth, 0)
            path = self._made(self.layout.companion(shot, "depths", ".npy"))
            np.save(path, depth.astype(np.float32))

    def _made(self, relative: str) -> Path:
        path = self.folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _save_image(path: Path, pixels: Array) -> None:
    image = Image.fromarray(np.round(np.clip(pixels, 0, 1) * 255).astype(np.uint8))
    image.save(path, compress_level=3)


def _check_options(layout: str, stops: float, degrees: float, cut_out: str | None) -> None:
    if layout not in LAYOUTS:
        raise InputError("layout", f"{layout!r} is unknown", f"Use one of {', '.join(LAYOUTS)}")
    if not 0 <= stops <= 8:
        raise InputError("exposure_stops", f"is {stops}", "Use a number from 0 to 8")
    if not 0 <= degrees <= 180:
        raise InputError("pose_noise_degrees", f"is {degrees}", "Use a number from 0 to 180")
    if cut_out not in (None, "alpha", "mask"):
        raise InputError("cut_out", f"{cut_out!r} is unknown", "Use alpha or mask")


def _in_batches(
    develop: Callable[[Sequence[Shot]], list[Array]], shots: Sequence[Shot]
) -> Iterator[Array]:
    """Results in order, from threads that are never more than a few batches ahead."""
    size = max(1, RAYS_AT_ONCE // (shots[0].width * shots[0].height))
    threads = min(thread_count(), _MAX_THREADS)
    report_every = max(100, len(shots) // 20)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[list[Array]]] = deque()
        for start in range(0, len(shots), size):
            pending.append(pool.submit(develop, shots[start : start + size]))
            if len(pending) > threads:
                yield from pending.popleft().result()
            if start // report_every > max(start - size, 0) // report_every:
                log.info("Drawing photo %d of %d", start, len(shots))
        for batch in pending:
            yield from batch.result()
