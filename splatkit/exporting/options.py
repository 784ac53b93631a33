"""What a user may ask of an export, a mesh or a video. The fields are flags: no torch here."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.sizes import Keep, parse_size_flag

Options = TypeVar("Options")
Up = Literal["y", "-y", "z", "keep"]
MeshDepth = Literal["auto", "surface", "median"]
Switch = tyro.conf.FlagCreatePairsOff[bool]
Triple = Annotated[tuple[float, float, float], tyro.conf.arg(metavar="X Y Z")]


@dataclass(frozen=True)
class Budget:
    size: Annotated[str | None, tyro.conf.arg(metavar="SIZE")] = None
    """The most that the file may take, such as 5MB. It lands within 5% under that."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """How many Gaussians to keep, the most important first: 10%, 0.1, 50k or 5MB."""
    steps: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Steps of fine-tuning for .skz, or for each coarse level of a streamed scene; 0 for none. By
    default, more the more is pruned. A .skz without a capture is tuned only for --size, --keep or
    --sh-degree."""

    def __post_init__(self) -> None:
        self.most_bytes()
        if self.steps is not None and self.steps < 0:
            raise InputError("--steps", f"is {self.steps}", "Pass 0 or more")

    @property
    def size_flag(self) -> str:
        return "--keep" if self.size is None else "--size"

    def most_bytes(self) -> int | None:
        kept = Keep.parse("--keep", self.keep).size if self.keep is not None else 0
        if kept and self.size is not None:
            raise InputError("--keep", "is a size, and so is --size", "Pass one of them")
        return (kept or None) if self.size is None else max(1, parse_size_flag("--size", self.size))

    def count(self, available: int) -> int | None:
        """How many of `available` Gaussians to keep, or None where that is left open."""
        if self.keep is None or (keep := Keep.parse("--keep", self.keep)).size:
            return None
        return keep.rows(available, 0)


@dataclass(frozen=True)
class Edits:
    """Changes to the model, made in the order in which they are listed."""

    merge: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="MODEL...")] = ()
    """Further models to add, each where it stands."""
    crop: Annotated[
        tuple[float, float, float, float, float, float] | None,
        tyro.conf.arg(metavar="X0 Y0 Z0 X1 Y1 Z1"),
    ] = None
    """Keep the Gaussians whose centres lie in the box between these two corners."""
    scale: float = 1.0
    """A factor, about the origin."""
    rotate: Triple = (0.0, 0.0, 0.0)
    """Degrees about the x axis, then about y, then about z."""
    move: Triple = (0.0, 0.0, 0.0)
    """A shift, in the units after scaling."""
    drop_floaters: Switch = False
    """Remove specks and small clumps that touch nothing else."""
    sh_degree: Annotated[int | None, tyro.conf.arg(metavar="0..3")] = None
    """Leave out the view-dependent colour above this degree."""

    def __post_init__(self) -> None:
        if not 1e-12 <= self.scale <= 1e12:
            raise InputError("--scale", f"is {self.scale}", "Pass a factor from 1e-12 to 1e12")
        for name in ("rotate", "move"):
            if not all(map(math.isfinite, getattr(self, name))):
                raise InputError(f"--{name}", f"is {getattr(self, name)}", "Pass finite numbers")
        if any(map(math.isnan, self.crop or ())):
            raise InputError("--crop", f"is {self.crop}", "Pass the corners of a box")
        if self.sh_degree not in (None, 0, 1, 2, 3):
            raise InputError("--sh-degree", f"is {self.sh_degree}", "Choose 0 to 3")

    @property
    def moves(self) -> bool:
        return self.reshapes or any(self.move)

    @property
    def reshapes(self) -> bool:
        return self.scale != 1 or any(self.rotate)


@dataclass(frozen=True)
class FileOptions:
    up: Up | None = None
    """The axis that points up in the file. By default y for glTF and SPZ, -y for SOG and compressed
    PLY, and otherwise, or after --rotate, keep. splatkit turns the file back on loading."""
    spz_version: Literal[2, 3, 4] | None = None
    """By default 3. Older viewers need 2, whose rotations are coarser; 4 is smaller."""
    frames: int | None = None
    """How many files a sequence has, evenly in time. By default one for each frame of the clip."""


@dataclass(frozen=True)
class LodOptions:
    """For a lod-meta.json: a streamed scene with levels of detail. All are counts of Gaussians."""

    coarsest: int = 1 << 16
    """The most in the coarsest level, which is the first picture."""
    leaf: int | None = None
    """The most in a part that changes level as one. By default 8,192, or more in a large model."""
    file: int = 1 << 17
    """The most in one file, unless a leaf has more."""
    memory: int = 2_000_000
    """The most that are merged or fitted at once. A larger model is sorted on disk."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 256 if name == "memory" else 1
            if value is not None and not least <= value < 1 << 31:
                raise InputError(f"--lod.{name}", f"is {value}", f"Pass a count of {least} or more")


@dataclass(frozen=True)
class PageOptions:
    """How the browser's page opens."""

    title: str | None = None
    """By default the name of the page's file, or of the model."""
    background: Annotated[tuple[float, float, float] | None, tyro.conf.arg(metavar="R G B")] = None
    """Red, green and blue from 0 to 1. By default the model's own."""
    start_view: Annotated[str | None, tyro.conf.arg(metavar="LINK|PHOTO")] = None
    """A link that was copied from the page, in quotes, or the name of one of the scene's photos."""
    map_coordinates: Switch = False
    """Let a page that is handed on show eastings and northings, which give its place away."""

    def __post_init__(self) -> None:
        if self.background and not all(0 <= value <= 1 for value in self.background):
            raise InputError("--background", f"is {self.background}", "Pass numbers from 0 to 1")


@dataclass(frozen=True)
class MapOptions:
    """For a .tif: a true-scale view from above. Lengths and places are in the map's coordinates."""

    heights: Switch = False
    """Write a height map instead of an orthophoto."""
    pixel_size: float | None = None
    """By default what a pixel of the photos covers."""
    bounds: Annotated[
        tuple[float, float, float, float] | None, tyro.conf.arg(metavar="WEST SOUTH EAST NORTH")
    ] = None
    """By default all that the photos show well."""
    ceiling: float | None = None
    """Leave out what is higher, as for a floor plan. By default just above the scene's points."""
    floor: float | None = None
    """No height is lower. By default just below the lowest of the scene's points."""
    up: Annotated[tuple[float, float, float] | None, tyro.conf.arg(metavar="X Y Z")] = None
    """Look from this direction, as at a facade. The map then has no coordinate system."""
    crs: Annotated[str | None, tyro.conf.arg(metavar="EPSG:N")] = None
    """The projected system that the model's x and y are in, where the scene does not say."""
    min_views: int = 2
    """Leave empty what lies within fewer photos."""

    def __post_init__(self) -> None:
        for name in ("pixel_size", "bounds", "ceiling", "floor", "up"):
            value = getattr(self, name)
            numbers = value if isinstance(value, tuple) else [value or 0]
            if not all(abs(number) < 1e15 for number in numbers):
                raise InputError(_flag(name), f"is {value}", "Pass finite numbers")
        if self.pixel_size is not None and self.pixel_size < 1e-15:
            raise InputError("--map.pixel-size", f"is {self.pixel_size}", "Pass a positive length")
        if (box := self.bounds) and not (box[0] < box[2] and box[1] < box[3]):
            raise InputError("--map.bounds", f"is {box}", "Pass west, south, east and north")
        if self.up and math.hypot(*self.up) < 1e-15:
            raise InputError("--map.up", "is zero", "Give a direction, such as 0 0 1")
        if self.up and self.crs:
            raise InputError("--map.up", "cannot go with --map.crs", "Pass one of them")


def _flag(name: str) -> str:
    return f"--map.{name.replace('_', '-')}"


@dataclass(frozen=True)
class MeshOptions:
    voxel_size: float | None = None
    """In the scene's unit. By default one to two pixels' width, as the depth's noise asks, or
    what --memory allows."""
    memory: str = "2GB"
    """For the voxels and the mesh, and then for baking the texture."""
    box: tuple[float, float, float, float, float, float] | None = None
    """Mesh only this: x, y and z of the low corner, then of the high one."""
    surroundings: Switch = False
    """Where the cameras circle a subject, mesh what lies around it too."""
    depth: MeshDepth = "auto"
    """median is the more exact, but leaves holes where surfaces are not opaque, which surface
    closes. auto takes the median wherever it holds."""
    min_views: int = 3
    """Keep only surfaces that this many cameras see."""
    min_fragment: int = 1000
    """Drop loose pieces with fewer triangles."""
    smoothing: int = 5
    """Rounds of smoothing, which does not shrink the mesh."""
    triangles: int | None = None
    """Simplify the mesh to this many. By default 100,000 with a texture, and all without."""
    texture_size: int | None = None
    """Texels along the side of a .glb's or an .obj's texture. By default as fine as the photos, up
    to 4096. 0: colours at the vertices instead."""
    texture_from: Literal["photos", "model"] = "photos"
    """The photos that the model trained on, where they are at hand, or pictures of the model."""
    flatten: bool = True
    """Make walls, floors and table tops exactly flat, but for relief that the pictures bear out."""
    max_hole: int = 200
    """Fill holes of up to this many edges, each about a voxel long. 0: none."""
    up: Up | None = None
    """The axis that points up in the file. By default y for .glb, and otherwise keep."""
    y_up: Switch = False
    """As --up y, and also stand the mesh on the origin, facing its cameras."""

    def __post_init__(self) -> None:
        if self.y_up and self.up not in (None, "y"):
            raise InputError("--y-up", f"cannot go with --up {self.up}", "Pass one of them")
        check_fields(
            self,
            voxel_size=(1e-30, math.inf),
            box=(-math.inf, math.inf),
            min_views=(1, math.inf),
            smoothing=(0, 1000),
            triangles=(4, math.inf),
            texture_size=(0, 8192),
        )
        if self.texture_size and self.texture_size < 64:
            remedy = "Choose from 64 to 8192, or 0 for no texture"
            raise InputError("--texture-size", f"is {self.texture_size}", remedy)
        parse_size_flag("--memory", self.memory)


@dataclass(frozen=True)
class FrameOptions:
    path: str | None = None
    """orbit; cameras, a smooth path through the scene's; photos, a picture for each; or a
    nerfstudio camera-path file, which may also give fx, fy, cx, cy, lens and distortion. By
    default photos for a folder if there is a scene, else orbit."""
    width: int | None = None
    """One side implies the other. An orbit is 1280x720, and other paths have their own size."""
    height: int | None = None
    """In pixels. Another aspect ratio shows more or less at the sides."""
    frames: int | None = None
    """By default 8 seconds of an orbit, or the path's own length."""
    fps: float | None = None
    """Frames a second. By default a path file's own, or 30."""
    time: float | None = None
    """Hold a clip at this time, from 0 to 1. By default it plays once along the path."""
    crf: int = 18
    """The video's quality, from 1 (best) to 51 (smallest)."""
    rgba: Switch = False
    """Make the background of pictures transparent."""
    depth: Switch = False
    """Also write expected camera z as float32 NAME.depth.npy, 0 where nothing is drawn. A
    panorama's is the distance."""
    median_depth: Switch = False
    """The same with median depth, which does not blend across edges."""
    background: tuple[float, float, float] | None = None
    """Red, green and blue from 0 to 1. By default the model's own."""
    up: tuple[float, float, float] | None = None
    """The axis of the orbit. By default it is estimated."""


def from_keywords(kind: type[Options], given: Mapping[str, Any], prefix: str = "") -> Options:
    """Options from a Python call, with lists as tuples and numbers where a flag takes text."""
    hints, values = get_type_hints(kind), {}
    for name, value in given.items():
        if name not in hints:
            near = difflib.get_close_matches(name, hints, 1)
            remedy = f"Use {near[0]} if that was meant" if near else "Leave it out"
            raise InputError(prefix + name, "is not an option", remedy)
        try:
            values[name] = _converted(hints[name], value)
        except (TypeError, ValueError) as error:
            remedy = "Pass what the command's flag of that name takes"
            raise InputError(prefix + name, f"is {value!r:.40}", remedy) from error
    return kind(**values)


def _converted(hint: Any, value: Any) -> Any:
    parts = get_args(hint)
    if get_origin(hint) in (Union, UnionType):
        return None if value is None else _converted(parts[0], value)
    if get_origin(hint) is tuple:
        items = [value] if isinstance(value, str | os.PathLike) else list(value)
        if ... not in parts and len(items) != len(parts):
            raise ValueError
        return tuple(_converted(parts[0], item) for item in items)
    if get_origin(hint) is Literal:
        return parts[parts.index(value)]
    takes = {int: Integral, bool: bool, str: str | os.PathLike | Real}
    if not isinstance(value, takes.get(hint, object)):
        raise TypeError
    return hint(value)
