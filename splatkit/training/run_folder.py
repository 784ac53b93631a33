"""A run's folder: its files, and the guard against writing over another run."""

from __future__ import annotations

import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, remove_partial_files

RUNS = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.checkpoint = path / "checkpoint.safetensors"
        self.model = path / "model.safetensors"
        self.ply = path / "scene.ply"
        self.preview = path / "preview.png"
        self.metrics = path / "metrics.json"
        self.cameras = path / "cameras.json"
        self.poses = path / "poses.json"
        self.tensorboard = path / "tensorboard"
        self.manifest = path / "blocks.json"
        self.blocks = path / "blocks"

    def existing_files(self) -> list[Path]:
        results: tuple[Path, ...] = (
            self.checkpoint,
            self.model,
            self.ply,
            self.metrics,
            self.preview,
            self.poses,
        )
        results += (self.manifest,)
        try:
            return [file for file in (*results, self.config, self.cameras) if file.exists()]
        except OSError as error:
            raise WriteError(self.path, error) from error

    def check_free(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("--resume", "cannot go with --overwrite", "Pass one of them")
        existing = self.existing_files()
        if overwrite or not existing:
            return
        if not resume:
            remedy = "Pass --resume to continue, --overwrite to start again, or another --out"
            raise InputError(self.path, f"already holds a run ({existing[0].name})", remedy)
        if not self.checkpoint.exists() and existing[0] != self.config:
            remedy = "To train it further, pass it as --init with another --out"
            raise InputError(self.path, "holds results but no checkpoint to resume from", remedy)

    def clear(self) -> None:
        """Remove a run's files and nothing else."""
        for file in self.existing_files():
            file.unlink(missing_ok=True)
        shutil.rmtree(self.tensorboard, ignore_errors=True)
        for pattern in ("[0-9][0-9][0-9]*/config.toml", "update-*/photos.txt"):
            for marker in list(self.blocks.glob(pattern)):
                shutil.rmtree(marker.parent)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock of a process that dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            cause = "is being written by another training run"
            raise InputError(self.path, cause, "Wait for it, or pass another --out") from None
        except OSError as error:
            raise WriteError(self.path, error) from error
        try:
            remove_partial_files(self.path)
            yield
        finally:
            lock.release()


def default_folder(
    name: str, resume: bool = False, is_own: Callable[[RunFolder], bool] = lambda _: True
) -> Path:
    """`runs/NAME`, or with the next free number; to resume, the latest of those.

    `is_own` tells this scene's runs from those of a scene named alike, such as NAME-2024.
    """
    pattern = re.compile(re.escape(name) + r"(?:-(\d+))?")
    taken = {
        int(match[1] or 1): path
        for path in (RUNS.iterdir() if RUNS.is_dir() else ())
        if (match := pattern.fullmatch(path.name)) and (path.is_file() or _is_used(path))
    }
    latest = max((number for number, path in taken.items() if is_own(RunFolder(path))), default=0)
    if resume and latest:
        return taken[latest]
    number = next(number for number in itertools.count(latest + 1) if number not in taken)
    return RUNS / (name if number == 1 else f"{name}-{number}")


def _is_used(folder: Path) -> bool:
    return any(path.name != ".lock" for path in folder.iterdir())
