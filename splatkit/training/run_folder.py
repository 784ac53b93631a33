"""A run's folder: its files, its record of the cameras, and the guard against writing over a run.

A run that replaces another trains in a folder of its own within that one's, and its files take the
place of the old ones only once it is complete.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, move, remove_partial_files, sync_folder, write_text
from splatkit.core.seen import Seen
from splatkit.formats.survey_file import survey_path
from splatkit.scenes import Scene, View
from splatkit.scenes.kept import KeptScene
from splatkit.scenes.text import numbers, read_record, reading

RUNS = Path("runs")
REPLACEMENT = "unfinished-replacement"
# Its name once it is complete, while its files move up.
_MOVING = ".finished-replacement"


class RunFolder:
    """
    Attributes:
        replaced: the run whose place this one will take, if any.
        home: the folder that the user named, where the finished run is.
    """

    def __init__(self, path: Path, replaced: RunFolder | None = None) -> None:
        self.path, self.replaced = path, replaced
        self.home: Path = replaced.path if replaced else path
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
        self.kept = KeptScene(path / "kept-capture", self.home)
        self.before_resume = path / "before-resume"

    def for_run(self, resume: bool, overwrite: bool) -> RunFolder:
        """Where a run with this folder as its --out is to be written."""
        with suppress(OSError):  # `check_free` names a path that cannot be used.
            if (self.path / _MOVING).is_dir():
                with self.locked():
                    pass
        replacement = RunFolder(self.path / REPLACEMENT, self)
        if overwrite and (self.existing_files() or replacement.existing_files()):
            return replacement
        if not (resume and replacement.existing_files()):
            return self
        if self.existing_files() and not (
            replacement.checkpoint.exists() or replacement.blocks.exists()
        ):
            cause = "holds a run, and a replacement for it that stopped before saving anything"
            remedy = f"Repeat the --overwrite command, or delete {replacement.path} to keep the old"
            raise InputError(self.path, cause, remedy)
        return replacement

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
        if (overwrite and self.replaced) or not existing:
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
        self._clear_folders()

    def publish(self) -> None:
        """Put a complete replacement in the old run's place. After a kill, `locked` finishes it."""
        if (old := self.replaced) is None:
            return
        try:
            old.metrics.unlink(missing_ok=True)
            for file in old.existing_files():
                if not (self.path / file.name).exists():
                    file.unlink()
            old._clear_folders()
            move(self.path, self.home / _MOVING)
            self._move_up()
        except OSError as error:
            raise WriteError(self.home, error) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock of a process that dies."""
        lock = FileLock(self.home / ".lock", timeout=0)
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            self._move_up()
            self.path.mkdir(exist_ok=True)
        except Timeout:
            cause = "is being written by another training run"
            raise InputError(self.home, cause, "Wait for it, or pass another --out") from None
        except OSError as error:
            raise WriteError(self.path, error) from error
        try:
            for folder in {self.home, self.path}:
                remove_partial_files(folder)
            yield
        finally:
            if self.replaced:
                with suppress(OSError):
                    self.path.rmdir()
            lock.release()

    def _clear_folders(self) -> None:
        self.checkpoint.with_suffix(".pending").unlink(missing_ok=True)
        survey_path(self.path).unlink(missing_ok=True)
        for folder in (self.tensorboard, self.kept.folder, self.before_resume):
            shutil.rmtree(folder, ignore_errors=True)
        for pattern in ("[0-9][0-9][0-9]*/config.toml", "update-*/photos.txt"):
            for marker in list(self.blocks.glob(pattern)):
                shutil.rmtree(marker.parent)

    def _move_up(self) -> None:
        if not (moving := self.home / _MOVING).is_dir():
            return
        files = [path for path in moving.rglob("*") if not path.is_dir()]
        # The metrics go last, since they mark a finished run.
        for file in sorted(files, key=(moving / self.metrics.name).__eq__):
            target = self.home / file.relative_to(moving)
            target.parent.mkdir(parents=True, exist_ok=True)
            move(file, target)
        shutil.rmtree(moving)
        sync_folder(self.home)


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


VERSION = 1
_LARGEST_SHIFT = 0.02  # In extents, for the median camera.
_SAME_PLACE, _REFINED_SHIFT = 1e-3, 0.1  # In extents.


@dataclass(frozen=True, eq=False)
class TrainedCameras:
    """cameras.json: where a run's training cameras stood, and which photos its model has seen.

    Solving the same photos again gives other coordinates, and nothing else would show it.
    `positions` are by photo name, in the input's coordinates. Release 0.1 kept no `seen`.
    """

    positions: dict[str, np.ndarray]
    seen: Seen = field(default_factory=Seen)

    @classmethod
    def of(cls, scene: Scene, seen: Seen | None = None) -> TrainedCameras:
        offset = np.array(scene.offset)
        positions = {view.name: view.camera.position.numpy() + offset for view in scene.views}
        return cls(positions, seen or Seen())

    @classmethod
    def read(cls, path: Path) -> TrainedCameras:
        """With no file, nothing is known of any photo."""
        if not path.is_file():
            return cls({})
        record = read_record(path)
        with reading(path):
            if record["version"] != VERSION:
                raise InputError(path, f"has version {record['version']!r:.20}", "Update splatkit")
            positions = {name: numbers(at).reshape(3) for name, at in record["positions"].items()}
            return cls(positions, Seen.from_lines(record.get("seen", ())))

    def write(self, path: Path) -> None:
        positions = {name: position.tolist() for name, position in self.positions.items()}
        record = {"version": VERSION, "positions": positions, "seen": self.seen.to_lines()}
        write_text(path, json.dumps(record) + "\n")

    def views_in(self, scene: Scene) -> list[View]:
        """The scene's views that are these cameras: by name, or by place if they were renamed."""
        now = TrainedCameras.of(scene).positions
        names, places, found = np.array(list(now)), np.array(list(now.values())), set()
        for name, position in self.positions.items():
            shift = np.linalg.norm(now.get(name, np.inf) - position) / scene.extent
            there = []
            if shift > _SAME_PLACE:
                gaps = np.linalg.norm(places - position, axis=1) / scene.extent
                there = names[gaps <= _SAME_PLACE].tolist()
            found.update(there or [name] * bool(shift <= _REFINED_SHIFT))
        return [view for view in scene.views if view.name in found]

    def check_unmoved(self, scene: Scene, run: Path) -> None:
        now = TrainedCameras.of(scene).positions
        shifts = [np.linalg.norm(now[n] - self.positions[n]) for n in now.keys() & self.positions]
        if shifts and np.median(shifts) > _LARGEST_SHIFT * scene.extent:
            cause = (
                f"has its cameras in other coordinates than when {run} was trained, "
                "as after solving them again"
            )
            remedy = "Pass the capture as it was, or train a new run"
            if RunFolder(run).kept.exists():
                remedy = "Leave the scene out, and the run uses the cameras that it keeps"
            raise InputError(scene.path, cause, remedy)
