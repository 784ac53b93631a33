"""From a path to a Scene: read the layout, check it, place it, seed it."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.scenes import camera_checks, measures, times, unposed
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.depth_checks import with_checked_depths
from splatkit.scenes.finder import absolute
from splatkit.scenes.kept import KeptScene
from splatkit.scenes.layouts import read_posed
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.optics import with_faces, without_still
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_checks import check_photos
from splatkit.scenes.placing import place_on_earth
from splatkit.scenes.scene import Scene, View
from splatkit.scenes.seeds import make_seeds, only_cloud_in, read_cloud, thinned_rows
from splatkit.scenes.shots import CheckedCapture, Shot, float32
from splatkit.scenes.source import PhotoSource
from splatkit.scenes.splits import choose_splits
from splatkit.scenes.text import reading

_DEFAULTS = SceneOptions()
_CLOUD_POINTS = 2_000_000
_FEWEST_POINTS = 4
FARTHEST_POINT = 1e5  # In extents.
_NAMED_IN_WARNINGS = 10
Sources = dict[Frame, PhotoSource]


def load_scene(
    path: Path,
    options: SceneOptions = _DEFAULTS,
    *,
    hold_out: bool = False,
    seeds: bool = True,
    solve: Path | None = None,
) -> Scene:
    """Read a capture in any layout, solving its cameras and points where it has none.

    With `hold_out`, the points that are made here come from the training photos alone.
    Without `seeds` none are made. What was chosen and what is wrong goes to the log. Nothing is
    written under `path`. `solve` is a copy of an earlier `Scene.solve`, to take the cameras from.
    """
    path = Path(path)
    if not solve and (own := _of_a_run(path, options, hold_out)):
        return own
    posed = None if solve else _read(path, options)
    capture = posed or unposed.solve(path, options, solve)
    scene = checked(path, capture, options).scene()
    log_findings(capture)
    if hold_out and not any(view.split == "test" for view in scene.views):
        log.warning(
            "Every test photo is left out, so nothing is held out or scored. Restore them, or "
            "choose others with --capture.test-every."
        )
    spares = hold_out and not options.seed_from_test
    # Test photos need the solve for their poses, but its points are theirs too.
    if not seeds or (len(scene.points) and (posed or capture.cloud or not spares)):
        return scene
    return seeded(scene, scene.split(spares)[0], capture, options)


def _of_a_run(path: Path, options: SceneOptions, hold_out: bool) -> Scene | None:
    """None unless `path` is a run's copy of its scene. With a solve, that is a COLMAP one too."""
    kept = KeptScene(path, path.parent)
    if kept.exists() and kept.was_read_with(options, hold_out):
        return kept.scene(None)
    if kept.exists() and not kept.solve:
        cause = "is a run's copy of its scene, read with other --eval or --capture flags"
        raise InputError(path, cause, "Export the run as a .colmap, and pass that")
    return None


def log_findings(capture: Capture) -> None:
    for note in capture.notes:
        log.info("%s", note)
    for warning in capture.warnings:
        log.warning("%s", warning)


def describe_capture(path: Path, options: SceneOptions = _DEFAULTS) -> dict[str, Any]:
    """As `load_scene(...).describe()` with the same checks, but nothing is solved or logged."""
    path = Path(path)
    if own := _of_a_run(path, options, hold_out=False):
        return own.describe()
    capture = _read(path, options)
    if capture is not None:
        return checked(path, capture, options).describe()
    if not (entry := unposed.cached_solve(path, options)):
        return unposed.describe(path, options)
    from splatkit.scenes.sfm import read_report

    scene, report = (
        checked(path, unposed.solve(path, options, entry), options),
        read_report(entry),
    )
    shown = "registered", "unregistered", "reprojection_error"
    return scene.describe() | {"solve": {key: report[key] for key in shown}}


@np.errstate(all="ignore")  # Damaged files hold any numbers; the checks name what matters.
def _read(path: Path, options: SceneOptions) -> Capture | None:
    with reading(path):
        if not path.exists():
            raise InputError(path, "does not exist", "Check the path")
        if path.is_dir():
            os.scandir(path).close()  # Tells a forbidden folder from an empty one.
    return read_posed(absolute(path), options)


@np.errstate(all="ignore")
def checked(
    path: Path, capture: Capture, options: SceneOptions, sources: Sources | None = None
) -> CheckedCapture:
    """The scene with its own points, which may be none. Without `sources`, photos are files."""
    listed = len(capture.frames) + len(capture.left_out)
    sources = sources or check_photos(capture, options)
    _keep_points(capture, np.abs(capture.points).max(1) < 1e15)
    camera_checks.check_poses(capture, sources)
    _require_enough(capture, len(sources), listed)
    points_from = _choose_points(capture, sources, options)
    _warn_of_losses(capture, listed)
    place_on_earth(capture, sources, options)

    frames = sorted(sources, key=lambda frame: frame.name)
    centres = camera_checks.positions(frames)
    extent = measures.extent_of(centres, capture.points)
    _keep_points(capture, np.abs(capture.points - centres[0]).max(1) < FARTHEST_POINT * extent)
    _keep_points(capture, _thinned(len(capture.points), options))
    offset = measures.offset_of(centres, extent)
    near = measures.near_plane(centres, capture.points, extent)
    frames, instants = times.in_frame_range(capture, frames, options)
    splits = choose_splits(capture, frames, options, extent, is_clip=None not in instants)
    shots = [
        Shot(
            frame.name,
            _local_pose(frame, offset),
            sources[frame],
            split,
            frame.time,
            instant,
            _reduction(frame, sources[frame], options),
        )
        for frame, split, instant in zip(frames, splits, instants, strict=True)
    ]
    shots = with_faces(without_still(shots, capture, options), capture, options)
    shots = with_checked_depths(shots, capture.points - offset, capture, options)
    if offset.any():
        capture.notes.append(f"Coordinates are relative to the offset {offset.tolist()}.")
    findings = {
        "points_from": points_from,
        "lenses": dict(Counter(source.lens.model for source in sources.values())),
        "masks": sum(source.mask is not None for source in sources.values()),
        "depth_maps": sum(shot.source.depth is not None for shot in shots),
        "unposed_images": capture.unposed,
        "left_out": {name: str(error) for name, error in capture.left_out.items()},
        "notes": capture.notes,
        "warnings": capture.warnings,
    }
    return CheckedCapture(
        path,
        capture.layout,
        shots,
        capture.points - offset,
        capture.colors,
        tuple(offset.tolist()),
        extent,
        near,
        has_alpha=any(shot.source.has_alpha for shot in shots),
        georeference=capture.georeference,
        findings=findings,
        cloud=capture.cloud,
        seconds=capture.seconds,
        up=capture.up,
        solve=capture.solve,
    )


def _local_pose(frame: Frame, offset: np.ndarray) -> np.ndarray:
    pose = frame.world_to_camera.copy()
    pose[:3, 3] += pose[:3, :3] @ offset
    return pose


def _reduction(frame: Frame, source: PhotoSource, options: SceneOptions) -> float:
    solved = frame.intrinsics
    if options.downscale_from == "photo" or not isinstance(solved, Intrinsics):
        return 1.0
    return max(1.0, solved.width / source.lens.width)


def _require_enough(capture: Capture, usable: int, listed: int) -> None:
    if usable >= (min(3, listed / 2) if capture.left_out else 1):
        return
    if not capture.left_out:
        raise InputError(capture.source, "has no posed photos", "Solve the cameras again")
    errors = list(capture.left_out.values())
    commonest = Counter(error.remedy for error in errors).most_common(1)[0][0]
    error = next(error for error in errors if error.remedy == commonest)
    cause = f"{error.cause.rstrip('.')}; only {usable} of {listed} photos can be used"
    raise InputError(error.subject, cause, error.remedy)


def _warn_of_losses(capture: Capture, listed: int) -> None:
    errors = list(capture.left_out.values())
    if errors:
        capture.warnings.append(f"{len(errors)} of {listed} photos are left out.")
        capture.warnings += [f"Left out: {error}" for error in errors[:_NAMED_IN_WARNINGS]]
    if capture.unposed:
        total = listed + capture.unposed
        remarks = capture.notes if listed > 0.7 * total else capture.warnings
        remarks.append(f"{listed} of {total} photos ({listed / total:.0%}) have a pose.")


def _keep_points(capture: Capture, rows: np.ndarray | slice) -> None:
    capture.points, capture.colors = capture.points[rows], capture.colors[rows]


def _thinned(count: int, options: SceneOptions) -> np.ndarray | slice:
    return thinned_rows(count, options.max_points) if options.max_points else slice(None)


def _choose_points(capture: Capture, sources: Sources, options: SceneOptions) -> str:
    """Leave the points to seed from and their file in `capture`, and say where they are from."""
    path, capture.cloud, is_guess = capture.cloud, None, False
    if options.points:
        path = Path(options.points)
        path = path if path.exists() and not (capture.root / path).exists() else capture.root / path
    elif path and not os.path.exists(path):  # noqa: PTH110
        capture.warnings.append(f"The point cloud {path} is missing.")
        path = None
    if not path and len(capture.points) < _FEWEST_POINTS and capture.cloud_folder:
        path, is_guess = only_cloud_in(capture.cloud_folder), True
    if path:
        capture.points, capture.colors, count = read_cloud(
            path, options.max_points or _CLOUD_POINTS
        )
        capture.notes.append(f"Read {len(capture.points):,} of the {count:,} points in {path}.")
        _keep_points(capture, np.abs(capture.points).max(1) < 1e15)
    if len(capture.points) >= _FEWEST_POINTS:
        if camera_checks.check_points_in_view(capture, sources):
            capture.cloud = path
            return path.name if path else "the capture"
        remedy = "Export points and cameras in the same coordinates, with the documented axes"
        error = InputError(path or capture.source, "no camera sees any of the points", remedy)
        if not is_guess:
            raise error
        capture.warnings.append(f"A point cloud is not used. {error}")
    _keep_points(capture, slice(0))
    capture.notes.append("The capture has no points, so training makes its own.")
    return "none"


def seeded(scene: Scene, views: list[View], capture: Capture, options: SceneOptions) -> Scene:
    ranges = [frame.depth_range for frame in capture.frames if frame.depth_range]
    depth_range = tuple(np.median(ranges, axis=0).tolist()) if ranges else None
    views = list(times.seeding_views(replace(scene, views=views)))
    seeds = unposed.seeds_of(capture, views) or make_seeds(views, scene.extent, depth_range)
    findings = scene.findings | {"points_from": seeds.origin}
    if seeds.warning:
        log.warning("%s", seeds.warning)
        findings["warnings"] = [*capture.warnings, seeds.warning]
    rows = _thinned(len(seeds.points), options)
    return replace(
        scene,
        points=float32(seeds.points[rows]),
        colors=float32(seeds.colors[rows]),
        findings=findings,
    )
