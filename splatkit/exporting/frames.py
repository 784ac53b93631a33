"""A model drawn along a path: as pictures and depth maps, or as H.264 that every player takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import WriteError, atomic_path, is_same_file, partial_path
from splatkit.core.images import to_bytes, write_png
from splatkit.core.limits import MAX_IMAGE_SIDE, check_fields
from splatkit.core.terminal import reporting
from splatkit.exporting.options import FrameOptions
from splatkit.exporting.path_file import read_path_file
from splatkit.exporting.paths import MOST_FRAMES, Tour, at_size, cameras_to_frame, orbit_format
from splatkit.methods.drawing import BLACK, Renderer
from splatkit.scenes import Scene
from splatkit.scenes.finder import is_photo
from splatkit.scenes.scene import world_cameras

_NAMED_PATHS = ("photos", "orbit", "cameras")
_OTHER_MEDIA = (".avi", ".mkv", ".webm", ".gif", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".exr")
_FPS = 30.0
_LONGEST_DEFAULT_SIDE: float = 1920
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov")
_LONGEST_SIDE = 16_384
_MOST_PLAYABLE_PIXELS = 4096 * 2304
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's codes


def check_frames(out: Path, options: FrameOptions) -> None:
    """Refuses bad options before any work is done."""
    is_video = out.suffix.lower() in VIDEO_SUFFIXES
    side = 1, MAX_IMAGE_SIDE
    ranges = {"frames": (1, MOST_FRAMES), "fps": (0.01, 1000), "up": (-1e18, 1e18)}
    check_fields(
        options, width=side, height=side, crf=(1, 51), background=(0, 1), time=(0, 1), **ranges
    )
    if options.up and not any(options.up):
        raise InputError("--up", "is zero", "Give a direction, such as 0 0 1")
    if options.path and options.path not in _NAMED_PATHS and not Path(options.path).is_file():
        remedy = f"Use {', '.join(_NAMED_PATHS)} or a camera-path file"
        raise InputError(options.path, "is no file and no kind of path", remedy)
    if is_video and out.is_dir():
        raise InputError(out, "is a folder", "Pass another --out")
    if is_video and (options.rgba or options.depth or options.median_depth):
        raise InputError(out, "cannot hold transparency or depth", "Pass a folder as --out")
    if not (is_video or out.is_dir()) and out.suffix.lower() in _OTHER_MEDIA:
        raise InputError(
            out, "is not a kind of file that render writes", "Pass FILE.mp4 or a folder"
        )


def write_frames(
    model: Renderer, scene: Scene | None, out: Path, options: FrameOptions, kept: Renderer
) -> dict[str, Any]:
    """Draw `kept`, which is `model` or a part of it, along a path that suits the whole."""
    is_video = out.suffix.lower() in VIDEO_SUFFIXES
    path = options.path or ("photos" if scene and not is_video else "orbit")
    cameras, fps = _cameras(options, path, model, scene)
    cameras = _timed(cameras, options.time, by_photo=path == "photos")
    if is_video:
        _write_video(out, options, kept, scene, cameras, fps)
    else:
        _write_pictures(out, options, kept, scene, cameras, by_photo=path == "photos")
    return {"path": str(out), "frames": len(cameras), "fps": fps if is_video else None}


def _cameras(
    options: FrameOptions, path: str, model: Renderer, scene: Scene | None
) -> tuple[list[Camera], float]:
    """The camera of each frame, and the frames a second."""
    photos = world_cameras(scene) if scene else []
    fps = options.fps or _FPS

    def count(seconds: float) -> int:
        if not options.frames and seconds * fps > MOST_FRAMES:
            raise InputError(path, f"lasts over {MOST_FRAMES:,} frames", "Pass --frames")
        return options.frames or max(1, round(seconds * fps))

    if path == "photos":
        if options.frames:
            raise InputError("--frames", "does not apply to the photos' views", "Pass --path orbit")
        return [at_size(c, *_size(options, c.width, c.height)) for c in photos], fps
    framing = model.framing(cameras_to_frame(scene, options.time), options.up)
    if path == "orbit":
        seconds, size = orbit_format(scene, options.time)
        frames, size = count(seconds), _size(options, *size)
        phases = np.linspace(0, 1, frames, endpoint=framing.is_timed).tolist()
        return [framing.camera(phase, *size) for phase in phases], fps
    if scene and path == "cameras":
        # A clip's cameras may stand still, and each is passed once.
        stops = {
            camera.world_to_camera.numpy().tobytes() if scene.is_clip else view: (camera, view.name)
            for camera, view in zip(photos, scene.views, strict=True)
        }
        passed, names = zip(*stops.values(), strict=True)
        tour = Tour(list(passed), list(names), framing.distance)
        cameras, longest = tour.cameras(count(tour.seconds)), _LONGEST_DEFAULT_SIDE
    else:
        stored = read_path_file(Path(path), photos[0].near if photos else 0.002 * framing.radius)
        fps = options.fps or stored.fps
        cameras, longest = stored.cameras(count(stored.seconds)), math.inf
    size = _size(options, cameras[0].width, cameras[0].height, longest)
    return [at_size(camera, *size) for camera in cameras], fps


def _timed(cameras: list[Camera], time: float | None, *, by_photo: bool) -> list[Camera]:
    if time is None and by_photo:
        return cameras
    last = max(1, len(cameras) - 1)
    return [
        camera.replace(time=index / last if time is None else time)
        for index, camera in enumerate(cameras)
    ]


def _size(
    options: FrameOptions, width: int, height: int, longest: float = math.inf
) -> tuple[int, int]:
    scale = min(1, longest / max(width, height))
    scale = (
        options.width / width
        if options.width
        else options.height / height
        if options.height
        else scale
    )
    return options.width or max(1, round(scale * width)), options.height or max(
        1, round(scale * height)
    )


def _write_video(
    out: Path,
    options: FrameOptions,
    model: Renderer,
    scene: Scene | None,
    cameras: list[Camera],
    fps: float,
) -> None:
    if scene and is_same_file(out, scene.path):
        raise InputError(out, "is the scene's own video", "Pass another --out")
    size = cameras[0].width, cameras[0].height
    draw = model.player(options.background)
    pictures = (
        to_bytes(draw(at_size(camera, *size))).cpu().numpy()
        for camera in reporting(cameras, "Drawing frame")
    )
    write_video(out, pictures, size, fps, options.crf)


def _write_pictures(
    out: Path,
    options: FrameOptions,
    model: Renderer,
    scene: Scene | None,
    cameras: list[Camera],
    *,
    by_photo: bool,
) -> None:
    views = scene.views if scene else []
    numbered = [f"{index:05}.png" for index in range(len(cameras))]
    names = picture_names([view.name for view in views] if by_photo else numbered)
    photo_folders = {view.path.resolve().parent for view in views if view.path.exists()}
    if any((out / name).resolve().parent in photo_folders for name in names):
        raise InputError(out, "holds the scene's own photos", "Pass another --out")
    if not by_photo and (out / f"{len(cameras):05}.png").exists():
        cause = "holds a longer sequence of frames, whose end would pass for this one's"
        raise InputError(out, cause, "Remove those frames, or pass another --out")
    with replacing_together(out, names) as folder:
        for index in reporting(range(len(cameras)), "Drawing picture"):
            rendering = model.draw(
                cameras[index],
                BLACK if options.rgba else options.background,
                "median" if options.median_depth else "expected",
            )
            path = folder / names[index]
            write_png(path, rendering.as_rgba_bytes() if options.rgba else rendering.as_bytes())
            if options.depth or options.median_depth:
                write_depth(path, rendering.depth)


@contextmanager
def replacing_together(folder: Path, names: Sequence[Path]) -> Iterator[Path]:
    """Yield where to write `names`. Earlier pictures in `folder` stay until all new ones exist."""
    if not any((folder / name).exists() for name in names):
        yield folder
        return
    try:
        with partial_path(folder) as staging:
            yield staging
            for file in [path for path in staging.rglob("*") if path.is_file()]:
                target = folder / file.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    except OSError as error:
        raise WriteError(folder, error) from error


def write_depth(picture: Path, depth: Tensor) -> None:
    """Write NAME.depth.npy beside the picture NAME.png."""
    with atomic_path(picture.with_suffix(".depth.npy")) as partial:
        np.save(partial, depth.cpu().contiguous().numpy())


def picture_names(photo_names: Sequence[str], suffixes: Sequence[str] = ()) -> list[Path]:
    """Distinct names that stay inside the output folder, whatever the photos are called.

    They end in .png, or each in its own of `suffixes`. No two differ in the suffix alone.
    """
    names, seen = [], Counter[str]()
    for photo, suffix in zip(photo_names, suffixes or [".png"] * len(photo_names), strict=True):
        parts = [part.replace(":", "_") for part in PurePosixPath(photo).parts if part.strip("./")]
        path = PurePosixPath(*parts or ["photo"])
        stem = str(path.with_suffix("") if is_photo(path.name) else path)
        while count := seen[stem.lower()]:
            seen[stem.lower()] += 1
            stem = f"{stem}-{count + 1}"
        seen[stem.lower()] += 1
        names.append(Path(stem + suffix))
    return names


def write_video(
    path: Path, pictures: Iterable[np.ndarray], size: tuple[int, int], fps: float, crf: int = 18
) -> None:
    """Encode uint8 [H, W, 3] pictures of one `size`, one at a time, atomically.

    Players need even sides, so an odd one repeats its last row or column.
    """
    import av

    width, height = (side + side % 2 for side in size)
    if max(width, height) > _LONGEST_SIDE:
        cause = f"would be {width}x{height}, and H.264 ends at {_LONGEST_SIDE} a side"
        raise InputError(path, cause, "Choose a smaller size, or a folder of frames")
    if width * height > _MOST_PLAYABLE_PIXELS:
        log.warning(f"Few devices play video as large as {width}x{height}.")
    if "libx264" not in av.codecs_available:
        remedy = "Install PyAV's own wheel (pip install av), or write a folder of frames"
        raise InputError(path, "needs the x264 encoder, which this FFmpeg lacks", remedy)
    padding = (0, height - size[1]), (0, width - size[0]), (0, 0)
    with (
        atomic_path(path) as partial,
        av.open(str(partial.absolute()), "w", options={"movflags": "+faststart"}) as container,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": str(crf)})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        # Untagged video is shown as BT.601 by some players and as BT.709 by others.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.pad(picture, padding, "edge"), "rgb24")
            frame = frame.reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE
            )
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
