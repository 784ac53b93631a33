"""Streamed scenes for the page: their files, and the copies made of models too large to send."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from splatkit.core.cache import cache_folder
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.reading import parse_json, parsing, reading, relative_name
from splatkit.formats.sog.bundle import LOD_META
from splatkit.formats.survey_file import SURVEY_NAME, survey_path

_SOURCE = "source.json"


def files_of_stream(index: Path) -> dict[str, Path]:
    """Every file that a lod-meta.json leads to, by its path from there."""
    with reading(index), parsing(index, "index"):
        document = parse_json(index.read_bytes())
        names = [*document["filenames"], *filter(None, [document.get("environment")])]
        descriptions = [relative_name(index, name) for name in names]
    files = {str(name): index.parent / name for name in descriptions}
    for name in descriptions:
        path = _required(index, str(name))
        with reading(path), parsing(path, "description"):
            sections = [s for s in parse_json(path.read_bytes()).values() if isinstance(s, dict)]
            images = [relative_name(path, i) for each in sections for i in each.get("files", [])]
        files |= {str(name.parent / i): _required(index, str(name.parent / i)) for i in images}
    return files


def _required(index: Path, name: str) -> Path:
    if not (path := index.parent / name).is_file():
        raise InputError(index, f"needs the file {name}", "Copy the whole folder")
    return path


def streamed_copy(model: Path, export: Callable[[Path, Path], object]) -> Path:
    """The index of `model` with levels of detail. It is kept in the cache until `model` changes."""
    source = model.resolve()
    folder = cache_folder() / "streamed" / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
    index, record = folder / LOD_META, folder / _SOURCE
    # The page takes a saved survey in place of the copy's, so only its removal outdates the copy.
    bare = {"path": str(source), "files": _state_of(source), "has_survey": False}
    state = json.dumps(bare | {"has_survey": survey_path(source).is_file()})
    with reading(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(folder.with_suffix(".lock")):
        is_whole = index.is_file() and record.is_file()
        if not (is_whole and record.read_text() in (state, json.dumps(bare))):
            _forget_deleted_models(folder.parent)
            log.info(
                f"Making levels of detail of {model}, once, in {folder}. "
                "--mode server shows it without that wait."
            )
            export(model, index)
            with atomic_path(record) as partial:
                partial.write_text(state)
    return index


def _state_of(model: Path) -> dict[str, tuple[int, int]]:
    """Of a folder's files, or of a file and those named after it."""
    namesakes = model.parent.glob(glob.escape(model.stem) + ".*")
    files = model.rglob("*") if model.is_dir() else namesakes
    paths = sorted(path for path in {model, *files} if not path.name.endswith(SURVEY_NAME))
    facts = {str(path): path.stat() for path in paths if path.is_file()}
    return {name: (each.st_size, each.st_mtime_ns) for name, each in facts.items() if each.st_size}


def _forget_deleted_models(copies: Path) -> None:
    for record in copies.glob(f"*/{_SOURCE}"):
        with suppress(OSError, ValueError):
            if not Path(json.loads(record.read_text())["path"]).exists():
                shutil.rmtree(record.parent)
