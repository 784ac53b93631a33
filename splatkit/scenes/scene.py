"""A capture that is ready to train on: posed photos, read on demand, and seed points."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError
from splatkit.core.photo import Photo
from splatkit.scenes.capture import Split
from splatkit.scenes.source import ImageArray, PhotoSource
from splatkit.scenes.undistortion import Face

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.camera import Camera


@dataclass(frozen=True, eq=False)
class View:
    """A photo, or a face of a panorama or a fisheye photo, and the pinhole camera that sees it.

    Attributes:
        name: A relative path with forward slashes, unique in the scene. The left face of a.jpg is
            a.left.jpg.
        camera: At the size that the photo trains at, in the coordinates of the list that holds it.
        split: `val` views neither train nor test when views are held out.
        time: When it was taken, where the layout says.
        capture: Counts the captures of a scene that joins several.
        reduced: How much of a downscale the photo's file has had already.
    """

    name: str
    camera: Camera
    source: PhotoSource = field(repr=False)
    split: Split = "train"
    time: float | None = None
    capture: int = 0
    reduced: float = 1.0

    @property
    def face(self) -> Face | None:
        """Which of its photo's several faces this is."""
        face = self.source.face
        return face if face and face.name else None

    @property
    def photo_name(self) -> str:
        """Equal for the faces of one photo, which share its exposure, pose and split."""
        return photo_name_of(self.name, self.source)

    @property
    def path(self) -> Path:
        return self.source.photo.path

    @property
    def image(self) -> Tensor:
        """[H, W, 3] from 0 to 1, over black where it is transparent. Each use reads it anew."""
        return self.read().rgb / 255

    @property
    def nbytes(self) -> int:
        """The size of what `read` returns."""
        return self.source.bytes_per_pixel * self.camera.width * self.camera.height

    def read(self) -> Photo:
        """Decode the photo at the camera's size. Raises InputError where that fails."""
        return self.source.read((self.camera.width, self.camera.height))


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """Views and seed points in local coordinates, which are the input's less `offset`.

    Attributes:
        views: Sorted by name.
        points: [P, 3] float32, with `colors` [P, 3] from 0 to 1.
        extent: 1.1 times the largest distance of a camera from the cameras' centroid.
        has_alpha: Whether any photo marks empty space.
        georeference: The coordinate system that the input's coordinates are in, where known.
        findings: What loading found and chose, for `describe`.
        cloud: The PLY file that the points are from, which may hold many more.
        seconds: The length of a clip, or 0 where it is not known.
        settings: Those of a run that load it from `path` as it is, where a user has loaded it.
        up: Which way is up, where the layout says.
        solve: The folder of splatkit's own solve, where the cameras are from one.
    """

    path: Path
    layout: str
    views: list[View]
    points: Tensor
    colors: Tensor
    offset: tuple[float, float, float]
    extent: float
    has_alpha: bool = False
    georeference: dict[str, Any] | None = None
    findings: dict[str, Any] = field(default_factory=dict)
    cloud: Path | None = None
    seconds: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)
    up: tuple[float, float, float] | None = None
    solve: Path | None = None

    @property
    def train(self) -> list[View]:
        """The training views, with their cameras in the input's coordinates."""
        return self.in_world("train")

    @property
    def test(self) -> list[View]:
        """The held-out views, with their cameras in the input's coordinates."""
        return self.in_world("test")

    def in_world(self, split: Split) -> list[View]:
        return [replace(v, camera=world_camera(self, v)) for v in self.views if v.split == split]

    @property
    def has_photos(self) -> bool:
        """False for the cameras that a run keeps of a capture that is gone."""
        photos = (view.source.photo for view in self.views)
        return any(isinstance(photo, ImageArray) or photo.path.exists() for photo in photos)

    @property
    def is_clip(self) -> bool:
        """Whether every view has a time."""
        return bool(self.views) and all(view.camera.time is not None for view in self.views)

    def downscaled(self, factor: float) -> Scene:
        """The same scene with photos box-filtered to round(size / factor), less any `reduced`."""
        if not 1 <= factor < math.inf:
            raise InputError("downscale", f"is {factor}", "Choose a factor of 1 or more")
        if factor == 1:
            return self
        views = []
        for view in self.views:
            camera, rest = view.camera, factor / view.reduced
            # A reduced copy may have been rounded either way.
            if view.reduced == 1 or camera.width - camera.width / rest > 1:
                sides = (max(1, round(side / rest)) for side in (camera.width, camera.height))
                camera = camera.resized(*sides)
            views.append(replace(view, camera=camera, reduced=1.0))
        return replace(self, views=views)

    def split(self, hold_out: bool) -> tuple[list[View], list[View]]:
        """The views to train on and those to test on. Without `hold_out`, all of them train."""
        if not hold_out:
            return list(self.views), []
        train = [view for view in self.views if view.split == "train"]
        if not train:
            cause = "no photo is left to train on once the test photos are held out"
            raise InputError(self.path, cause, "Add photos, or do not hold any out")
        return train, [view for view in self.views if view.split == "test"]

    def describe(self) -> dict[str, Any]:
        """Everything worth telling a user about the scene, ready for JSON."""
        views = [
            (v.photo_name, v.split, v.camera.width, v.camera.height, v.camera.time)
            for v in self.views
        ]
        return described(self, views)

    def __repr__(self) -> str:
        return f"Scene({self.path}, {len(self.views):,} views, {len(self.points):,} points)"


def photo_name_of(name: str, source: PhotoSource) -> str:
    return "".join(name.rsplit(f".{face.name}", 1)) if (face := source.face) and face.name else name


def described(scene: Any, views: list[tuple[str, Split, int, int, float | None]]) -> dict[str, Any]:
    """Of a Scene or a CheckedCapture, and each view's photo, split, width, height and instant."""
    sizes = Counter(f"{width}x{height}" for _, _, width, height, _ in views)
    splits = Counter({photo: split for photo, split, *_ in views}.values())
    return {
        "path": str(scene.path),
        "layout": scene.layout,
        "images": splits.total(),
        "train_images": splits["train"],
        "test_images": splits["test"],
        "instants": len({instant for *_, instant in views}),
        "sizes": dict(sizes.most_common()),
        "points": len(scene.points),
        "extent": scene.extent,
        "offset": list(scene.offset),
        "georeference": scene.georeference,
        "has_alpha": scene.has_alpha,
        **scene.findings,
    }


def world_camera(scene: Scene, view: View) -> Camera:
    """That of one of `scene.views`, in the input's coordinates."""
    return view.camera.with_origin([-x for x in scene.offset]) if any(scene.offset) else view.camera


def world_cameras(scene: Scene) -> list[Camera]:
    return [world_camera(scene, view) for view in scene.views]


def photo_numbers(scene: Scene) -> list[int]:
    """For each view. Only the faces of one photo have the same."""
    numbers: dict[object, int] = {}
    keys = (view.photo_name if view.face else index for index, view in enumerate(scene.views))
    return [numbers.setdefault(key, len(numbers)) for key in keys]
