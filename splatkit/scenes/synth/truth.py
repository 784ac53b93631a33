"""What a generated scene was made from: its settings, and the world and cameras they stand for."""

from __future__ import annotations

import json
import math
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.resources import resource_folder
from splatkit.scenes.synth.city import City, survey
from splatkit.scenes.synth.film import RAYS_AT_ONCE, joined
from splatkit.scenes.synth.rays import Array, Pose, Shot, World
from splatkit.scenes.synth.still_life import Mirrors, StillLife, orbit

TRUTH_FILE = "truth.json"
MAX_SIDE = 8192
MAX_VIEWS = 999_999
_VERSION = 1
_HELD_OUT_EVERY = 8

Description = dict[str, Any]
Planner = Callable[[Description, int, np.random.Generator], Iterator[Pose]]
KINDS: dict[str, tuple[Callable[[Description, int], World], Planner]] = {
    "object": (StillLife, orbit),
    "city": (City, survey),
    "mirror": (Mirrors, orbit),
}


def describe(kind: str) -> Description:
    if kind not in KINDS:
        raise InputError("kind", f"{kind!r} is unknown", f"Use one of {', '.join(KINDS)}")
    return read_description(kind)


def read_description(kind: str) -> Description:
    return tomllib.loads((resource_folder("scenes") / f"{kind}.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the true geometry. Stored points are `scale * point + shift`."""

    kind: str
    views: int
    width: int
    height: int
    seed: int
    scale: float
    shift: Sequence[float]

    def __post_init__(self) -> None:
        for name, low, high in (
            ("views", 2, MAX_VIEWS),
            ("width", 8, MAX_SIDE),
            ("height", 8, MAX_SIDE),
            ("seed", 0, 2**64 - 1),
        ):
            value = getattr(self, name)
            if not (isinstance(value, int) and low <= value <= high):
                raise InputError(name, f"is {value!r}", f"Use a whole number from {low} to {high}")
        if not 1e-9 <= self.scale <= 1e9:
            raise InputError("scale", f"is {self.scale}", "Use a factor from 1e-9 to 1e9")
        if np.shape(self.shift) != (3,) or not np.isfinite(self.shift).all():
            raise InputError("shift", f"is {self.shift}", "Give three finite numbers")

    def world(self) -> World:
        return KINDS[self.kind][0](describe(self.kind), max(self.width, self.height))

    def shots(self) -> list[Shot]:
        description = describe(self.kind)
        half_angle = math.radians(description["photos"]["field_of_view"]) / 2
        focal = max(self.width, self.height) / 2 / math.tan(half_angle)
        poses = KINDS[self.kind][1](description, self.views, np.random.default_rng(self.seed))
        return [
            Shot(f"{index:06}", *pose, focal, self.width, self.height, index % _HELD_OUT_EVERY == 0)
            for index, pose in enumerate(poses)
        ]

    def placed(self, points: Array) -> Array:
        return self.scale * points.astype(np.float64) + self.shift

    def placed_shot(self, shot: Shot) -> Shot:
        return replace(shot, position=self.placed(shot.position))


def write_truth(folder: Path, recipe: Recipe, shots: Sequence[Shot], stops: Array) -> None:
    photos = [
        {
            "name": shot.name,
            "world_to_camera": np.column_stack([shot.rotation, shot.translation]).tolist(),
            "exposure_stops": exposure,
        }
        for shot, exposure in zip(map(recipe.placed_shot, shots), stops.tolist(), strict=True)
    ]
    record = {"version": _VERSION, "recipe": asdict(recipe), "photos": photos}
    (folder / TRUTH_FILE).write_text(json.dumps(record), encoding="utf-8")


def sample_surfaces(scene: Path, count: int = 100_000, *, backdrop: bool = False) -> Array:
    """Exact surface points [count, 3] that the cameras of a generated scene see.

    They are in the scene's coordinates, and lie densest where the photos do.
    The studio around the still life is left out unless `backdrop` is set.
    """
    if count < 1:
        raise InputError("count", f"is {count}", "Ask for at least one point")
    recipe = read_recipe(Path(scene) / TRUTH_FILE)
    world, shots = recipe.world(), recipe.shots()
    random = np.random.default_rng(recipe.seed)
    size = (2, math.ceil(min(2 * count, RAYS_AT_ONCE) / len(shots)))
    corner = [[recipe.width], [recipe.height]]
    found: list[Array] = []
    while sum(map(len, found)) < count:
        origins, directions = joined([shot.rays(*random.random(size) * corner) for shot in shots])
        hits = world.shade(origins, directions)
        found.append((origins + directions * hits.distance).T[backdrop | ~hits.backdrop])
    return recipe.placed(random.permutation(np.vstack(found))[:count])


def read_recipe(path: Path) -> Recipe:
    remedy = "Give the folder of a scene that this version of `splatkit synth` wrote"
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != _VERSION:
            raise ValueError(f"version {record['version']}")
        describe(record["recipe"]["kind"])
        return Recipe(**record["recipe"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(path, f"is no record of a generated scene ({error})", remedy) from error
