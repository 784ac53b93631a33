"""One video as a clip: its frames at an even pace, each with its time and its camera.

A solve picks frames by how far the picture has moved, which leaves gaps in time. The clip keeps
that solve, and so its coordinates, and places the other frames among the solved ones.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.scenes.capture import Capture, Frame, pose_matrix
from splatkit.scenes.layouts import colmap, colmap_files
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.sfm import following
from splatkit.scenes.sfm.photos import MIN_PHOTOS, read_pixels
from splatkit.scenes.sfm.store import cached
from splatkit.scenes.sfm.video import extract_clip
from splatkit.scenes.splits import split_in_time

_RECORD = "clip.json"
# Of the corners that turning alone explains: with so many there is too little parallax to solve
# by, and with fewer than the second, turning is no account of the video even if a solve fails.
_ONLY_TURNS, _MAY_ONLY_TURN = 0.6, 0.25
# The first camera of such a clip looks along y, with z up.
_FIRST_AXES = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
_BACKDROP_FRAMES, _BACKDROP_POINTS = 16, 400
_SLOWEST_RATE = 10


def read_clip(
    video: Path, options: SceneOptions, solve: Callable[[], Capture], is_solved: bool
) -> Capture:
    """`solve` gives the video as a still scene. With `is_solved`, its coordinates must be kept."""
    wanted = options.frame_range
    folder = cached("clips", [video, repr(wanted).encode()], partial(_unpack, video, wanted))
    record = json.loads((folder / _RECORD).read_bytes())
    paths = [folder / name for name in record["seconds"]]
    may_turn = not is_solved and options.lens in ("auto", "pinhole")
    fit = record["fit"] if may_turn else 0
    try:
        capture = None if fit >= _ONLY_TURNS else _among_solved(solve(), paths)
    except InputError as error:
        if fit < _MAY_ONLY_TURN:
            raise
        log.warning(f"Going on as if the camera only turned. {error}")
        capture = None
    capture = capture or _on_the_spot(video, paths, record["focal"], np.array(record["rotations"]))

    times = [record["seconds"][frame.name] for frame in capture.frames]
    capture.seconds, capture.passed_over = times[-1] - times[0], []
    capture.unposed = len(paths) - len(times)
    splits = split_in_time(len(times), options)
    for frame, time, split in zip(capture.frames, times, splits, strict=True):
        frame.time, frame.split = (time - times[0]) / capture.seconds, split
    if not capture.solve:
        _add_backdrop(capture)
    capture.notes.append(f"The clip has {len(times)} frames, over {capture.seconds:.1f} s.")
    if (rate := (len(times) - 1) / capture.seconds) < _SLOWEST_RATE:
        capture.warnings.append(
            f"At {rate:.1f} frames a second, what moves fast will blur. For a shorter clip with "
            "all its frames, pass a range such as --capture.frames 0:300."
        )
    return capture


def _unpack(video: Path, wanted: slice, folder: Path, _: Path) -> None:
    log.info("Unpacking %s into the cache", video.name)
    seconds = extract_clip(video, folder, wanted)
    turns = following.turning([folder / name for name in seconds])
    record = {"seconds": seconds, **vars(turns), "rotations": turns.rotations.tolist()}
    (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")


def _among_solved(capture: Capture, paths: list[Path]) -> Capture:
    """The solved capture, with these frames in place of its own."""
    model = capture.solve and colmap.model_in(capture.solve / "sparse")
    assert model and model.points_file
    lens, own = capture.frames[0].intrinsics, {frame.name: frame for frame in capture.frames}
    assert isinstance(lens, Intrinsics)
    ids, points, _ = colmap_files.read_points(model.points_file)
    seen = {image.name: points[np.isin(ids, image.keypoints[:, 2])] for image in model.images}
    # Names are the frames' numbers, so they sort in time.
    files = {name: frame.photo for name, frame in own.items() if frame.photo.is_file()}
    files = dict(sorted((files | {path.name: path for path in paths}).items()))
    solved = {
        place: (own[name].world_to_camera, seen[name])
        for place, name in enumerate(files)
        if name in own
    }
    poses, wanted = following.located(list(files.values()), lens, solved), set(paths)
    capture.frames = [
        Frame(name, path, poses[place], lens)
        for place, (name, path) in enumerate(files.items())
        if path in wanted and place in poses
    ]
    if len(capture.frames) < MIN_PHOTOS:
        remedy = "Choose frames that the solve has placed, with --capture.frames"
        raise InputError(capture.source, "has cameras for too few of the clip's frames", remedy)
    return capture


def _on_the_spot(video: Path, paths: list[Path], focal: float, rotations: np.ndarray) -> Capture:
    height, width = read_pixels(paths[0]).shape[:2]
    lens = Intrinsics.from_colmap("SIMPLE_PINHOLE", width, height, [focal, width / 2, height / 2])
    poses = (pose_matrix(rotation @ _FIRST_AXES, np.zeros(3)) for rotation in rotations)
    frames = [Frame(path.name, path, pose, lens) for path, pose in zip(paths, poses, strict=True)]
    capture = Capture("video", video, video.parent, frames)
    capture.notes.append("The camera stays on one spot, so nothing tells how far away things are.")
    return capture


def _add_backdrop(capture: Capture) -> None:
    """Points of the training frames, all at a distance of 1."""
    frames = [frame for frame in capture.frames if frame.split == "train"]
    points, colors, random = [], [], np.random.default_rng(0)
    for frame in frames[:: -(-len(frames) // _BACKDROP_FRAMES)]:
        pixels, lens = read_pixels(frame.photo), frame.intrinsics
        assert isinstance(lens, Intrinsics)
        y, x = random.integers(pixels.shape[:2], size=(_BACKDROP_POINTS, 2)).T
        points.append(lens.rays(x + 0.5, y + 0.5) @ frame.world_to_camera[:3, :3])
        colors.append(pixels[y, x] / np.float32(255))
    capture.points, capture.colors = np.vstack(points), np.vstack(colors)
