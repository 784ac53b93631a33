"""Cameras and points for a folder of photos or a video."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.scenes.finder import entries, is_photo
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.sfm.backend import colmap_program
from splatkit.scenes.sfm.georeference import place, upright
from splatkit.scenes.sfm.mapping import ENOUGH_REGISTERED, Mapping, map_photos
from splatkit.scenes.sfm.matching import Pictures
from splatkit.scenes.sfm.photos import MIN_PHOTOS, find_photos
from splatkit.scenes.sfm.program import map_with_program
from splatkit.scenes.sfm.recognition import look_at
from splatkit.scenes.sfm.store import cached, looked_up
from splatkit.scenes.sfm.video import VIDEO_SUFFIXES, extract_frames, release_misread
from splatkit.scenes.source import PhotoSource

_ADVICE = (
    "Move around the subject instead of turning on the spot, keep two thirds of each picture in "
    "the next, and avoid blur and blank or shiny surfaces"
)
_NAMES_SHOWN = 5
_DEFAULTS = SceneOptions()
Masks = dict[Path, PhotoSource]


@dataclass(frozen=True)
class SolvedCapture:
    """A binary COLMAP model with z up, and the folder that its photo names are relative to.

    With a `georeference` the model is in metres, and a point plus `georeference["origin"]` is
    easting, northing and altitude in the coordinate system `georeference["crs"]`.
    """

    model_folder: Path
    image_folder: Path
    georeference: dict[str, Any] | None


def solve_capture(
    path: Path,
    options: SceneOptions = _DEFAULTS,
    masks: Masks | None = None,
    *,
    kept: Path | None = None,
) -> SolvedCapture:
    """Solve a folder of photos or a video, or fetch the solve of the same content from the cache.

    Nothing is written outside the cache folder. `masks` are by the photo's path, and `kept` is a
    copy of a solve, to use instead.
    """
    job = _Job(Path(path), options, masks or {})
    entry = kept or job.entry(lambda inputs: cached("solves", inputs, job.build))
    assert entry is not None
    report = read_report(entry)
    _tell(job.path, report)
    return SolvedCapture(entry / "sparse", job.pictures(entry).root, report["georeference"])


def cached_solve(path: Path, options: SceneOptions, masks: Masks) -> Path | None:
    """The folder of the solve that `solve_capture` would reuse."""
    return _Job(path, options, masks).entry(lambda inputs: looked_up("solves", inputs))


def read_report(entry: Path) -> dict[str, Any]:
    return dict(json.loads((entry / "solve.json").read_bytes()))


class _Job:
    def __init__(self, path: Path, options: SceneOptions, masks: Masks) -> None:
        self.path, self._options = path, options
        self._root, self._sources = _sources(path)
        self._names = [source.relative_to(self._root).as_posix() for source in self._sources]
        self._is_video = not is_photo(self._names[0])
        self._masks = {
            name: masks[self._root / name] for name in self._names if self._root / name in masks
        }

    @cached_property
    def _asked(self) -> dict[str, Any]:
        """What a solve depends on beside its pictures."""
        options = self._options
        masks = [(n, s.mask and s.mask.digest(), s.invert_mask) for n, s in self._masks.items()]
        digest = hashlib.sha256(ascii(masks).encode()).hexdigest() if masks else None
        asked = {"lens": options.lens, "mask_still": options.mask_still, "masks": digest}
        return asked | ({"frames": self._range} if self._range != [0, None] else {})

    @property
    def _range(self) -> list[Any]:
        """Of a video's frames: the first, and the one after the last."""
        return [self._options.frame_range.start, self._options.frame_range.stop]

    def entry(self, fetch: Callable[[list[Path | bytes]], Path | None]) -> Path | None:
        """The first solve of these pictures, or a further one if that was asked for otherwise."""
        inputs: list[Path | bytes] = [*self._sources]
        inputs += [] if self._is_video else map(os.fsencode, self._names)
        first = fetch(inputs)
        if first is None or self._serves(first):
            return first
        return fetch([*inputs, json.dumps(self._asked).encode()])

    def _serves(self, entry: Path) -> bool:
        report, options = read_report(entry), self._options
        if "asked" in report:
            return bool(report["asked"] == self._asked)
        if "frames" in self._asked:
            return False
        # Release 0.1 took all for pinholes, unmasked. Where it was right, its coordinates stay.
        if options.lens not in ("auto", "pinhole") or (self._masks and report["unregistered"]):
            return False
        is_new_video = self._is_video and options.reader_version > 1
        if is_new_video and any(map(release_misread, self._sources)):
            return False
        pictures = self.pictures(entry)
        return not any(
            looks.is_panorama or looks.circle or (looks.still and looks.still.is_textured)
            for looks in set(look_at(pictures.root, pictures.facts()[0], options).values())
        )

    def pictures(self, entry: Path) -> Pictures:
        if not self._is_video:
            return Pictures(self._root, self._names, False, self._options, self._masks)
        frames = entry / "images"
        names = sorted(frame.relative_to(frames).as_posix() for frame in frames.rglob("*.jpg"))
        return Pictures(frames, names, True, self._options)

    def build(self, folder: Path, scratch: Path) -> None:
        program = colmap_program()
        solve = partial(map_with_program, program) if program else map_photos
        log.info("Finding the cameras of %s. This is done once.", self.path)
        for number, video in enumerate(self._sources if self._is_video else ()):
            frames = folder / "images"
            own = frames / f"video{number}" if self._sources[1:] else frames
            extract_frames(video, own, *self._range)
        pictures = self.pictures(folder)
        mapping = solve(pictures, scratch)
        if self._masks and mapping.placed < len(mapping.facts):
            log.info("Trying without the masks, which may hide too much")
            unmasked = solve(replace(pictures, masks=None), scratch)
            mapping = max(mapping, unmasked, key=lambda each: each.placed)
        _save(self.path, mapping, folder, self._asked)


def _sources(path: Path) -> tuple[Path, list[Path]]:
    """The photos or else the videos at `path`, and the innermost folder that holds them all."""
    remedy = f"Pass a video, or a folder with at least {MIN_PHOTOS} photos"
    if not os.path.exists(path):  # noqa: PTH110  Unlike Path.exists, this never raises.
        raise InputError(path, "does not exist", remedy)
    if not path.is_dir():
        if is_photo(path.name):
            raise InputError(path, "is a single photo", remedy)
        return path.parent, [path]
    photos = find_photos(path)
    if len(photos) >= MIN_PHOTOS:
        heic = [photo for photo in photos if photo.suffix.lower() in (".heic", ".heif")]
        # Solving without them would cache a result that outlives the remedy.
        if heic and not find_spec("pillow_heif"):
            raise InputError(heic[0], "is a HEIC photo", "Install the `heic` extra: pillow-heif")
        return Path(os.path.commonpath(photos)), photos
    files = map(Path, entries(path))
    if videos := [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]:
        return path, videos
    raise InputError(path, f"holds {len(photos)} photos and no video", remedy)


def _save(path: Path, mapping: Mapping, folder: Path, asked: dict[str, Any]) -> None:
    model, facts = mapping.model, mapping.facts
    if len(facts) < MIN_PHOTOS and mapping.unreadable:
        raise next(iter(mapping.unreadable.values()))
    if model is None:
        raise InputError(path, f"no cameras could be found for its {len(facts)} pictures", _ADVICE)
    placed = [facts[name] for name in model.names]
    up = upright(model.rotations, [photo.quarter_turns for photo in placed])
    placement = place(up, model.centres, model.points, np.array([photo.fix for photo in placed]))
    (folder / "sparse").mkdir()
    error = model.write(folder / "sparse", placement)
    report = {
        "registered": len(placed),
        "unregistered": sorted(facts.keys() - model.names),
        "unreadable": sorted(mapping.unreadable),
        "reprojection_error": error,
        "georeference": placement.georeference,
        "asked": asked,
    }
    (folder / "solve.json").write_text(json.dumps(report, indent=1), encoding="utf-8")


def _tell(path: Path, report: dict[str, Any]) -> None:
    """Says how the solve went. A reused solve is no better, so it is said each time."""
    placed, missing = report["registered"], report["unregistered"]
    total = placed + len(missing)
    if report["unreadable"]:
        log.warning("%s: left out as unreadable: %s", path, _listed(report["unreadable"]))
    if placed < ENOUGH_REGISTERED * total:
        log.warning(
            "%s: ONLY %d OF %d PICTURES COULD BE PLACED, so the scene will be incomplete. "
            "Left out: %s. %s.",
            *(path, placed, total, _listed(missing), _ADVICE),
        )
    else:
        left_out = f"; left out: {_listed(missing)}" if missing else ""
        error = report["reprojection_error"]
        log.info("Placed %d of %d pictures, to %.2f px%s", placed, total, error, left_out)
    if gps := report["georeference"]:
        log.info(
            "Scaled to metres in %s by the GPS of %d photos, which is off by %.1f m (median); "
            "levelled by %s",
            gps["crs"],
            gps["photos_with_gps"],
            gps["horizontal_residual"]["median"],
            gps["levelled_by"],
        )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
