"""A run's own copy of its scene, by which it works wherever it is moved.

The folder holds the scene as it was loaded, its solve as a COLMAP model, and its files. Those are
hard links, which take no room, or else copies while they are small.
"""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from splatkit.core.cache import cache_folder
from splatkit.core.errors import InputError, log
from splatkit.core.files import WriteError, link_or_copy, write_text
from splatkit.core.lazy import torch
from splatkit.core.reading import relative_name
from splatkit.scenes.finder import KEPT_RECORD, absolute, files_in, folder_of, view_name
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import photos_below
from splatkit.scenes.scene import Scene
from splatkit.scenes.text import reading

VERSION = 1
NORMALS = "normals"
_ARRAYS = "arrays.safetensors"
_MOST_COPIED, _SHARE_OF_FREE_DISK = 10**9, 0.1
_PLAIN_FIELDS = ("layout", "extent", "has_alpha", "georeference", "findings", "seconds")
_OTHER_FIELDS = (
    *("offset", "up", "cloud", "parts", "files"),
    *("path", "video_bytes", "options", "hold_out", "is_solved"),
)
_CHECKED_FILES = 64


class _File(NamedTuple):
    """`original` is relative to the capture, or empty for what splatkit made. `own` is the copy."""

    original: str
    own: str
    size: int

    def at(self, place: Path | None) -> Path | None:
        """The original, if the capture at `place` still has it."""
        if place is None or not self.original:
            return None
        path = absolute(folder_of(place) / self.original)
        return path if os.path.isfile(path) else None  # noqa: PTH113


@dataclass(frozen=True)
class KeptScene:
    """`home` is where the run that has `folder` ends up, from which the capture is looked for."""

    folder: Path
    home: Path

    def exists(self) -> bool:
        return os.path.isfile(self.folder / KEPT_RECORD)  # noqa: PTH113

    @property
    def solve(self) -> Path | None:
        return self.folder if self._record["is_solved"] else None

    def was_read_with(self, options: SceneOptions, hold_out: bool) -> bool:
        """Points that were made without the test photos serve either way."""
        same = asdict(options).items() >= self._record["options"].items()
        return same and hold_out <= self._record["hold_out"]

    def is_at(self, place: Path) -> bool:
        """Whether most of its files are there, or the videos that its frames are from."""
        files = [file for file in self._files if file.original]
        files = files[:: len(files) // _CHECKED_FILES + 1]
        if not files:
            return 0 < _video_bytes(place) == self._record["video_bytes"]
        found = [_size(path) == file.size for file in files if (path := file.at(place))]
        return 2 * sum(found) > len(files)

    def lacks_files_at(self, place: Path) -> bool:
        return any(file.original and not file.at(place) for file in self._files)

    def has_edits_at(self, place: Path) -> bool:
        return any(_size(path) != file.size for file in self._files if (path := file.at(place)))

    def beside_the_run(self) -> Path:
        """Where the capture is if it has moved together with the run."""
        return absolute(self.home.resolve() / self._record["path"])

    def scene(self, place: Path | None, takes_edits: bool = False) -> Scene:
        """Each file is the original where the capture at `place` has it, and else the copy.

        An original that has changed gives way to its copy, unless `takes_edits`.
        """
        from splatkit.scenes.records import recorded_views

        record, path = self._record, self.folder / KEPT_RECORD
        with reading(path):
            try:
                arrays = load_file(self.folder / _ARRAYS)
            except SafetensorError as error:
                raise ValueError(f"{_ARRAYS} beside it is damaged") from error
            cloud = record["cloud"] and place and folder_of(place) / record["cloud"]
            return Scene(
                place or self.folder,
                views=recorded_views(record["parts"], arrays, self._paths(place, takes_edits)),
                points=torch.from_numpy(arrays["points"]),
                colors=torch.from_numpy(arrays["colors"]),
                offset=tuple(record["offset"]),
                up=record["up"] and tuple(record["up"]),
                cloud=cloud if cloud and cloud.is_file() else None,
                solve=self.solve,
                **{name: record[name] for name in _PLAIN_FIELDS},
            )

    def _paths(self, place: Path | None, takes_edits: bool) -> list[Path]:
        paths, edited, restored = list[Path](), list[Path](), list[Path]()
        for file in self._files:
            copy = absolute(self.folder) / relative_name(self.folder / KEPT_RECORD, file.own)
            path = file.at(place) or copy
            if _size(path) not in (0, file.size):
                # A photo that is written over in place takes its link with it.
                is_restored = not takes_edits and _size(copy) == file.size
                (restored if is_restored else edited).append(path)
                path = copy if is_restored else path
            paths.append(path)
        if restored:
            log.warning(f"{_changed(restored)}. Without --scene, the run's own copy is used.")
        if edited:
            log.warning(f"{_changed(edited)}, and is used as it is now.")
        return paths

    def keep(self, scene: Scene, options: SceneOptions, hold_out: bool, normals: str = "") -> None:
        """The record is written last, so a folder that has one is whole.

        `normals` is a folder of the capture that training reads by itself.
        """
        numbers: dict[Path, int] = {}
        from splatkit.scenes.records import Recorder

        recorder = Recorder(lambda path: numbers.setdefault(path, len(numbers)))
        try:
            for view in scene.views:
                recorder.record(view)
        except TypeError as error:
            log.info(f"The run keeps no copy of its scene, since {error}.")
            return
        arrays = recorder.arrays | {"points": scene.points.numpy(), "colors": scene.colors.numpy()}
        if sum(array.nbytes for array in recorder.arrays.values()) > _MOST_COPIED:
            log.info("The run keeps no copy of its scene, whose images are too large for that.")
            return
        try:
            self.folder.mkdir(exist_ok=True)
            (self.folder / KEPT_RECORD).unlink(missing_ok=True)
            files = self._take_in(scene, list(numbers), normals)
            contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
            save_file(contiguous, self.folder / _ARRAYS)
        except (OSError, SafetensorError) as error:
            cause = error if isinstance(error, OSError) else OSError(str(error))
            raise WriteError(self.folder, cause) from error
        record = {
            "version": VERSION,
            "path": _relative(scene.path.resolve(), self.home.resolve()),
            "video_bytes": 0 if any(file.original for file in files) else _video_bytes(scene.path),
            "options": asdict(options),
            "hold_out": hold_out,
            "is_solved": scene.solve is not None,
            "cloud": scene.cloud and _relative(scene.cloud, folder_of(scene.path)),
            "files": files,
            "parts": recorder.parts,
        } | {name: getattr(scene, name) for name in (*_PLAIN_FIELDS, "offset", "up")}
        write_text(self.folder / KEPT_RECORD, json.dumps(record, separators=(",", ":")) + "\n")

    def _take_in(self, scene: Scene, paths: list[Path], normals: str) -> list[_File]:
        if scene.solve:
            from splatkit.scenes.sfm.store import files_of

            for name in files_of(scene.solve):
                link_or_copy(scene.solve / name, self.folder / name)
        # With the photos under their names in the solve, the folder is a COLMAP data set.
        names = {view.path: f"images/{view_name(view.photo_name)}" for view in scene.views}
        made_here = [absolute(folder) for folder in (cache_folder(), self.folder)]
        root, files = folder_of(scene.path), []
        if normals:
            maps = list(photos_below(root / normals))
            names |= {m: f"{NORMALS}/{m.relative_to(root / normals).as_posix()}" for m in maps}
            paths = paths + maps
        for number, path in enumerate(paths):
            is_made = any(map(absolute(path).is_relative_to, made_here))
            own = names.get(path, "")
            own = own if own.endswith(path.suffix) and own else f"other/{number}{path.suffix}"
            files.append(_File("" if is_made else _relative(path, root), own, _size(path)))
        room = min(_MOST_COPIED, _SHARE_OF_FREE_DISK * shutil.disk_usage(self.folder).free)
        may_copy = sum(file.size for file in files if file.original) <= room
        left = [
            path
            for path, file in zip(paths, files, strict=True)
            if file.size
            and not link_or_copy(path, self.folder / file.own, may_copy or not file.original)
        ]
        if left:
            log.warning(
                f"{len(left):,} files of {scene.path} cannot be linked into the run, and are too "
                "large to copy. The run keeps their cameras, but eval and --resume will need them."
            )
        elif any(file.size for file in files):
            log.info("The run's folder holds the photos and their EXIF. To share it, export it.")
        return files

    @cached_property
    def _record(self) -> dict[str, Any]:
        path = self.folder / KEPT_RECORD
        with reading(path):
            record = json.loads(path.read_bytes())
            if record["version"] != VERSION:
                raise InputError(path, f"has version {record['version']!r:.20}", "Update splatkit")
            return {name: record[name] for name in (*_PLAIN_FIELDS, *_OTHER_FIELDS)}

    @cached_property
    def _files(self) -> list[_File]:
        with reading(self.folder / KEPT_RECORD):
            return [_File(*file) for file in self._record["files"]]


def as_loaded(scene: Scene, downscale: float) -> Scene:
    """A scene that `downscaled(downscale)` turns into this one."""
    views = []
    for view in scene.views if downscale != 1 else ():
        lens, camera = view.source.pinhole, view.camera
        is_plain = round(lens.width / downscale) == camera.width
        reduced = 1.0 if is_plain else downscale * camera.width / lens.width
        views.append(replace(view, camera=camera.resized(lens.width, lens.height), reduced=reduced))
    return replace(scene, views=views or scene.views)


def _changed(paths: list[Path]) -> str:
    others = f" (with {len(paths) - 1:,} more)" if paths[1:] else ""
    return f"{paths[0]}{others} has changed since the run was trained"


def _size(path: Path) -> int:
    """0 for a folder, and for a photo that is only in memory."""
    return path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113


def _video_bytes(place: Path) -> int:
    from splatkit.scenes.sfm import VIDEO_SUFFIXES

    videos = (file for file in files_in(place).values() if file.suffix.lower() in VIDEO_SUFFIXES)
    return _size(place) + sum(map(_size, videos))


def _relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # On another of Windows' drives.
        return absolute(path).as_posix()
