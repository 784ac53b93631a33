"""Choosing the reader from a file's content, and the writer from its name.

Readers fill numpy arrays, so what needs torch is imported where it is used.
"""

from __future__ import annotations

import pkgutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from splatkit.core import clip
from splatkit.core.columns import StoredModel
from splatkit.core.elastic import with_ranks
from splatkit.core.errors import InputError, log
from splatkit.core.ply_file import BLOCK_ROWS, looks_like_ply, open_ply
from splatkit.core.reading import damaged, parse_json, parsing, reading
from splatkit.core.survey import Calibration, Survey
from splatkit.core.text import decode
from splatkit.formats.compressed_ply import is_compressed, read_compressed_ply
from splatkit.formats.csv_table import looks_like_csv, read_csv
from splatkit.formats.gltf import GLB_MAGIC, read_gltf
from splatkit.formats.ksplat import looks_like_ksplat, read_ksplat
from splatkit.formats.native import count_native_rows, read_native, read_native_parts
from splatkit.formats.packing import as_gaussians
from splatkit.formats.ply import holds_splats, is_plain, read_ply, read_ply_parts
from splatkit.formats.skz.container import MAGIC as SKZ_MAGIC
from splatkit.formats.skz.reader import read_skz
from splatkit.formats.sog.bundle import LOD_META, META, ZIP_MAGIC, find_description
from splatkit.formats.sog.reader import read_sog, read_sog_parts, streamed_levels
from splatkit.formats.splat import read_splat
from splatkit.formats.spz import looks_like_spz, read_spz
from splatkit.formats.survey_file import CALIBRATION_NAME, read_survey, with_survey
from splatkit.formats.tensor_file import kind_of

if TYPE_CHECKING:
    from splatkit.core.gaussians import Gaussians
    from splatkit.formats.field_file import Field


_WRITERS = {
    ".compressed.ply": "compressed_ply:write_compressed_ply",  # Before .ply, in which it also ends.
    ".ply": "ply:write_ply",
    ".splat": "splat:write_splat",
    ".spz": "spz:write_spz",
    ".sog": "sog.writer:write_sog",
    ".skz": "skz.writer:write_skz",
    ".glb": "gltf:write_gltf",
    ".gltf": "gltf:write_gltf",
    ".safetensors": "native:write_native",
}
SUFFIXES = tuple(_WRITERS)
# These hold all of a model, and keep its capture's coordinates.
OWN_SUFFIXES = (".skz", ".safetensors")
_START_BYTES = 1 << 16


def read_model(path: Path) -> Gaussians:
    """The model in a file, a run folder or a SOG folder, on the CPU, as contiguous float32.

    One that splatkit stood upright or calibrated comes back in its original coordinates.
    """
    with reading(path):
        return restored(read_stored(path), read_survey(path))


@np.errstate(all="ignore")  # Files may hold any numbers.
def read_stored(path: Path) -> StoredModel:
    """The rows as the file has them, which may be turned and calibrated."""
    with reading(path):
        file = _model_file(path)
        return with_ranks(_reader(file)(file))


def restored(stored: StoredModel, beside: Survey | None) -> Gaussians:
    """In its original coordinates, and with the survey that lies beside it."""
    from splatkit.core.transforms import turned_back

    return with_survey(turned_back(as_gaussians(stored)), beside)


def is_field(path: Path) -> bool:
    """Whether a file or a run folder holds a neural field. Reads no more than a header."""
    return "field" in (kind_of(path / "model.safetensors"), kind_of(path))


def read_field(path: Path) -> Field | None:
    """The neural field in a file or a run folder, on the CPU; None where it holds anything else."""
    with reading(path):
        if not is_field(path):
            return None
        from splatkit.formats.field_file import read_field_file

        return read_field_file(_model_file(path))


def read_any(path: Path) -> Gaussians | Field:
    return read_field(path) or read_model(path)


def read_model_parts(path: Path) -> Iterator[Gaussians]:
    """`read_model`, in one or more small parts.

    Only model.safetensors, plain PLY and streamed SOG are read as they go; other formats are
    decoded whole first.
    """
    survey = read_survey(path)
    return (restored(part, survey) for part in stored_parts(path))


def calibration_between(model: Path, capture: Path) -> Calibration | None:
    """The model's, if the capture was exported with it applied. The model loads without it."""
    if not (path := capture / CALIBRATION_NAME).is_file():
        return None
    with reading(path), parsing(path, "record"):
        applied = Survey.from_record(parse_json(path.read_bytes())).calibration
    survey = read_survey(model)
    if survey is None and not (model / "config.toml").is_file():
        with suppress(InputError):  # A mesh or a field has none.
            survey = next(read_model_parts(model)).survey
    return applied if survey and survey.calibration == applied else None


def stored_parts(path: Path) -> Iterator[StoredModel]:
    """`read_stored`, in the parts of `read_model_parts`."""
    parts = _parts(path)
    while True:
        with np.errstate(all="ignore"):  # Not around `yield`, where it would hold for the caller.
            part = next(parts, None)
        if part is None:
            return
        yield part


def _parts(path: Path) -> Iterator[StoredModel]:
    with reading(path):
        path = _model_file(path)
        reader = _reader(path)
        if reader is read_native:
            yield from read_native_parts(path, BLOCK_ROWS)
        elif path.name == LOD_META and reader is read_sog:
            yield from read_sog_parts(path)
        elif reader is _read_any_ply and is_plain(ply := open_ply(path)):
            yield from read_ply_parts(ply)
        else:
            model = read_stored(path)
            for start in range(0, max(1, len(model)), BLOCK_ROWS):
                yield model[start : start + BLOCK_ROWS]


def rows_in_parts(path: Path) -> int:
    """How many rows `read_model_parts` reads as it goes; 0 for a file that it decodes whole."""
    with reading(path):
        path = _model_file(path)
        reader = _reader(path)
        if reader is read_native:
            return count_native_rows(path)
        if reader is _read_any_ply and is_plain(ply := open_ply(path)):
            return ply.elements["vertex"].count
        return sum(levels_of(path)[:1])


def levels_of(path: Path) -> list[int]:
    """How many Gaussians each level of a streamed scene has, the finest first. Empty for others."""
    with reading(path):
        path = _model_file(path)
        return streamed_levels(path) if path.name == LOD_META and _reader(path) is read_sog else []


def write_model(model: Gaussians | Field, path: Path) -> None:
    """Write `model` atomically, in the format that `path`'s suffix names."""
    from splatkit.formats.field_file import Field, write_field

    if isinstance(model, Field):
        if path.suffix.lower() != ".safetensors":
            cause = "is not a format that can hold a neural field"
            remedy = "End the name with .safetensors. To get splats, train them with it as --init"
            raise InputError(path, cause, remedy)
        return write_field(model, path)
    if clip.is_clip(model) and not path.name.lower().endswith(OWN_SUFFIXES):
        log.info(f"{path} gets the clip's first instant; .skz holds all of it.")
        model = clip.instant(model, 0.0)
    for suffix, writer in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return pkgutil.resolve_name(f"splatkit.formats.{writer}")(model, path)
    remedy = f"End the name with one of {', '.join(SUFFIXES)}"
    raise InputError(path, "has no suffix that names a model format", remedy)


def is_model(path: Path) -> bool:
    """Whether `path` is meant as a model, even a damaged one. Reads no more than a header."""
    try:
        path = _model_file(path)
        if path.name.lower().endswith((*SUFFIXES, LOD_META)):
            return path.exists()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return find_description(archive) is not None
        return _reader(path) is not _read_any_ply or holds_splats(open_ply(path))
    except (ValueError, OSError, zipfile.BadZipFile, NotImplementedError):
        return False


def _model_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    model, checkpoint = path / "model.safetensors", path / "checkpoint.safetensors"
    remedy = "splatkit train --resume, with it as --out, goes on from its checkpoint"
    if model.is_file():
        is_unfinished = checkpoint.is_file() and not (path / "metrics.json").exists()
        if is_unfinished and checkpoint.stat().st_mtime > model.stat().st_mtime:
            log.warning(f"{path} has trained on since its model was saved. {remedy}.")
        return model
    if (path / "blocks.json").is_file():
        cause = "is a radiance field in blocks, which have no one file"
        raise InputError(path, cause, "Use eval, render, view or mesh, or pass a folder of blocks/")
    if checkpoint.is_file():
        raise InputError(path, "is a run that has not saved its model yet", remedy)
    if (path / LOD_META).is_file():
        return path / LOD_META
    # Captures have files named meta.json too.
    if (path / META).is_file() and (
        _json_reader(_start(path / META)) is read_sog or (path / "means_l.webp").exists()
    ):
        return path / META
    cause = f"is a folder with neither a model.safetensors nor a SOG's {META}"
    raise InputError(path, cause, "Pass a model file or the folder of a finished run")


def _reader(path: Path) -> Callable[[Path], StoredModel]:
    start, suffix = _start(path), path.suffix.lower()
    if not start:
        raise damaged(path, "it is empty")
    if looks_like_ply(start):
        return _read_any_ply
    if looks_like_spz(start):
        return read_spz
    if start.startswith(SKZ_MAGIC):
        return read_skz
    if start.startswith(GLB_MAGIC):
        return read_gltf
    if start.startswith(ZIP_MAGIC):
        return read_sog
    if looks_like_ksplat(start) or suffix == ".ksplat":
        return read_ksplat
    if start[4:10] == b'\0\0\0\0{"' and (suffix != ".splat" or b"__metadata__" in start):
        return _refuse_field if is_field(path) else read_native
    if reader := _json_reader(start):
        return reader
    if looks_like_csv(start):
        return read_csv
    # A .splat has no signature, and the JSON of a .gltf may begin with its data.
    if reader := {".splat": read_splat, ".gltf": read_gltf}.get(suffix):
        return reader
    if start.startswith(b"version https://git-lfs"):
        raise InputError(path, "is a Git LFS pointer, not the file itself", "Run git lfs pull")
    if suffix in SUFFIXES or path.name in (META, LOD_META):
        raise damaged(path, f"it does not begin as a splat model's {suffix} file does")
    remedy = f"Pass a run folder or one of {', '.join(SUFFIXES)}, .ksplat"
    raise InputError(path, "is not in a splat format that splatkit reads", remedy)


def _refuse_field(path: Path) -> StoredModel:
    cause = "holds a neural field, where Gaussians are needed"
    remedy = "To get splats, train them from it with --init, and no --ranks or --offload"
    raise InputError(path, cause, remedy)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _json_reader(start: bytes) -> Callable[[Path], StoredModel] | None:
    text = decode(start).lstrip("\xef\xbb\xbf \t\r\n")
    if not text.startswith("{"):
        return None
    if '"lodLevels"' in text or ('"means"' in text and '"files"' in text):
        return read_sog
    return read_gltf if '"asset"' in text or '"accessors"' in text else None


def _read_any_ply(path: Path) -> StoredModel:
    ply = open_ply(path)
    return read_compressed_ply(ply) if is_compressed(ply) else read_ply(ply)
