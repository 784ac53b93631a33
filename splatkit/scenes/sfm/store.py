"""Results kept in the user's cache folder, each in a folder named after what it was made from."""

from __future__ import annotations

import atexit
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from splatkit.core.cache import cache_folder
from splatkit.core.errors import InputError, log
from splatkit.core.files import WriteError, move, write_text
from splatkit.core.reading import parsing, reading, relative_name
from splatkit.scenes.finder import fingerprint

_VERSION = 1
_MANIFEST = "manifest.json"
_BLOCK, _BLOCKS = 1 << 16, 16


def cached(
    kind: str,
    inputs: Sequence[Path | bytes],
    build: Callable[[Path, Path], None],
) -> Path:
    """The folder that `build(folder, scratch)` fills for these inputs, made at most once.

    A file counts by its content. A second process waits for the first. An entry that is incomplete
    or damaged is made again.
    """
    entry = _entry(kind, inputs, fingerprint)
    if _is_whole(entry):
        log.info("Reusing %s", entry)
        return entry
    try:
        lock = _locked(entry)
    except OSError as error:
        log.warning(
            "The cache %s cannot be written (%s), so this work will not be kept. "
            "Set SPLATKIT_CACHE to a writable folder.",
            cache_folder(),
            error.strerror,
        )
        entry = Path(tempfile.mkdtemp(prefix="splatkit-")) / entry.name
        atexit.register(shutil.rmtree, entry.parent, ignore_errors=True)
        lock = _locked(entry)
    try:
        _take_over_sampled(kind, inputs, entry)
        if not _is_whole(entry):
            _make(entry, build)
    finally:
        lock.release()
    return entry


def looked_up(kind: str, inputs: Sequence[Path | bytes]) -> Path | None:
    """The folder that `cached` has made for these inputs, if it has. Nothing is written."""
    entry = _entry(kind, inputs, fingerprint)
    return entry if _is_whole(entry) else _sampled_entry(kind, inputs)


def entries_of(kind: str) -> list[Path]:
    return sorted(path.parent for path in (cache_folder() / kind).glob(f"*/{_MANIFEST}"))


def files_of(entry: Path) -> list[str]:
    """The names of all that an entry, or a copy of one, consists of."""
    with reading(manifest := entry / _MANIFEST), parsing(manifest, "list of files"):
        names = json.loads(manifest.read_bytes())["files"]
        return [_MANIFEST, *(relative_name(manifest, name).as_posix() for name in names)]


def _entry(kind: str, inputs: Sequence[Path | bytes], digest: Callable[[Path], bytes]) -> Path:
    key = hashlib.sha256(f"{kind} {_VERSION}".encode())
    for part in inputs:
        key.update(hashlib.sha256(digest(part) if isinstance(part, Path) else part).digest())
    return cache_folder() / kind / key.hexdigest()[:24]


def _sampled_entry(kind: str, inputs: Sequence[Path | bytes]) -> Path | None:
    """Release 0.1 knew a large file by samples, and its runs need their solve's coordinates.

    Samples miss edits, so the entry counts only if no file is newer than it.
    """
    with suppress(OSError):
        old = _entry(kind, inputs, _sampled)
        changed = max((p.stat().st_mtime for p in inputs if isinstance(p, Path)), default=0)
        if _is_whole(old, _sampled) and changed <= (old / _MANIFEST).stat().st_mtime:
            return old
    return None


def _take_over_sampled(kind: str, inputs: Sequence[Path | bytes], entry: Path) -> None:
    if old := _sampled_entry(kind, inputs):
        with suppress(OSError):
            old.rename(entry)
            write_text(entry / _MANIFEST, json.dumps(_manifest(entry)))


def _sampled(path: Path) -> bytes:
    if (size := path.stat().st_size) <= _BLOCK * _BLOCKS:
        return fingerprint(path)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek((size - _BLOCK) * block // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK))
    return digest.digest()


def _locked(entry: Path) -> FileLock:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process that is working on the same capture")
        lock.acquire()
    return lock


def _make(entry: Path, build: Callable[[Path, Path], None]) -> None:
    work = entry.with_suffix(".partial")
    folder, scratch = work / "result", work / "scratch"
    try:
        for stale in (entry, work):
            shutil.rmtree(stale, ignore_errors=True)
        folder.mkdir(parents=True)
        scratch.mkdir()
        build(folder, scratch)
        write_text(folder / _MANIFEST, json.dumps(_manifest(folder)))
        move(folder, entry)
    except OSError as error:
        cause = WriteError(entry, error).cause
        raise InputError(entry, cause, "Free some disk space or set SPLATKIT_CACHE") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _manifest(folder: Path, digest: Callable[[Path], bytes] = fingerprint) -> dict[str, object]:
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != _MANIFEST)
    digests = {path.relative_to(folder).as_posix(): digest(path).hex() for path in files}
    return {"version": _VERSION, "files": digests}


def _is_whole(entry: Path, digest: Callable[[Path], bytes] = fingerprint) -> bool:
    try:
        return bool(json.loads((entry / _MANIFEST).read_bytes()) == _manifest(entry, digest))
    except (OSError, ValueError):
        return False
