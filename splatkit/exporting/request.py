"""What a user asks of an export, and whether that can be done."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.files import is_same_file
from splatkit.exporting.las import LAS_SUFFIXES
from splatkit.exporting.options import (
    Budget,
    Edits,
    FileOptions,
    LodOptions,
    MapOptions,
    PageOptions,
)
from splatkit.exporting.upright import up_axis
from splatkit.formats import SUFFIXES
from splatkit.formats.sog.bundle import LOD_META

COLMAP_SUFFIX = ".colmap"
MAP_SUFFIXES = (".tif", ".tiff")
UNSIZED_SUFFIXES = (*MAP_SUFFIXES, *LAS_SUFFIXES, COLMAP_SUFFIX)
_PRODUCT_SUFFIXES = (*UNSIZED_SUFFIXES, ".html")


@dataclass(frozen=True)
class Request:
    """`source` is the model's file or run folder, or None for a model in memory."""

    source: Path | None
    out: Path
    time: float | None = None
    photo_names: bool = False
    budget: Budget = field(default_factory=Budget)
    edits: Edits = field(default_factory=Edits)
    file: FileOptions = field(default_factory=FileOptions)
    map: MapOptions = field(default_factory=MapOptions)
    lod: LodOptions = field(default_factory=LodOptions)
    page: PageOptions = field(default_factory=PageOptions)

    @property
    def is_streamed(self) -> bool:
        return self.out.name == LOD_META

    @property
    def up(self) -> str:
        """Whoever turns the model has chosen how it is to stand."""
        return up_axis(self.out, self.file.up or ("keep" if any(self.edits.rotate) else None))

    @property
    def name(self) -> Path | str:
        return self.source or "The model"

    @property
    def sources(self) -> list[Path]:
        return [path for path in (self.source, *self.edits.merge) if path]


def check_request(request: Request) -> None:
    """Refuses a bad file name before any work is done."""
    out, sources = request.out, request.sources
    own = "model.safetensors", "checkpoint.safetensors", "scene.ply"
    kept = [*sources, *(source / name for source in sources for name in own)]
    # A run may hold an export of itself, which is not its model.
    kept += [each / LOD_META for each in sources if not any((each / n).exists() for n in own)]
    if any(is_same_file(out, source) for source in kept):
        raise InputError(out, "is the model that is being exported", "Pass another name")
    if request.map != MapOptions() and out.suffix.lower() not in MAP_SUFFIXES:
        raise InputError(out, "is no map, which the --map flags are for", "End its name in .tif")
    for name, value in (vars(request.page) | {"photo_names": request.photo_names}).items():
        is_followed = request.is_streamed and name != "photo_names"  # Its page lists no cameras.
        if value and out.suffix.lower() != ".html" and not is_followed:
            cause = f"is no page, which --{name.replace('_', '-')} is for"
            raise InputError(out, cause, "End its name in .html")
    if request.file.spz_version and out.suffix.lower() != ".spz":
        raise InputError(out, "is no SPZ, which --spz-version is for", "End its name in .spz")
    if request.budget != Budget() and out.suffix.lower() in UNSIZED_SUFFIXES:
        cause = "is no model file, which --size, --keep and --steps are for"
        raise InputError(out, cause, "Leave them out")
    if request.lod != LodOptions() and not request.is_streamed:
        raise InputError(out, "is no streamed scene, which --lod is for", f"Name it {LOD_META}")
    if request.is_streamed and request.budget.most_bytes():
        cause = "cannot limit a streamed scene, of which viewers fetch only what they need"
        raise InputError(request.budget.size_flag, cause, "Pass --keep with a share or a count")
    if request.budget.steps and out.name.lower().endswith(tuple(set(SUFFIXES) - {".skz"})):
        raise InputError("--steps", f"is for .skz and {LOD_META}, which are fitted", "Leave it out")
    if out.suffix.lower() not in _PRODUCT_SUFFIXES and (
        not (request.is_streamed or out.name.lower().endswith(SUFFIXES)) or out.is_dir()
    ):
        cause = "is a folder" if out.is_dir() else "has no suffix that names a format"
        names = ", ".join([*SUFFIXES, *_PRODUCT_SUFFIXES, f"/{LOD_META}"])
        raise InputError(out, cause, f"Pass a file name that ends in one of {names}")
    up_axis(out, request.file.up)
