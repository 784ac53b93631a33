"""splatkit render"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from splatkit.cli.inputs import open_drawable, optional_scene_for, scene_for
from splatkit.cli.keep import kept, parse_keep
from splatkit.cli.parsing import parse
from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.terminal import printable
from splatkit.scenes.options import SceneOptions

if TYPE_CHECKING:
    from splatkit.core.camera import Camera
    from splatkit.products.drawable import Drawable
    from splatkit.scenes import Scene

Switch = tyro.conf.FlagCreatePairsOff[bool]
_NAMED_PATHS = ("photos", "orbit", "cameras")
_OTHER_MEDIA = (".avi", ".mkv", ".webm", ".gif", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".exr")
_ORBIT_SECONDS, _ORBIT_SIZE, _FPS = 8, (1280, 720), 30.0
_LONGEST_DEFAULT_SIDE: float = 1920


@dataclass(frozen=True)
class Flags:
    """Draw a model to a video, or to a folder of PNG files."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    out: Path
    """FILE.mp4, or a folder for the pictures."""
    scene: Path | None = None
    """The capture whose cameras to use. A run folder knows its own."""
    path: str | None = None
    """orbit; cameras, a smooth path through the scene's; photos, a picture for each; or a
    nerfstudio camera-path file. By default photos for a folder if there is a scene, else orbit."""
    width: int | None = None
    """One side implies the other. An orbit is 1280x720, and other paths have their own size."""
    height: int | None = None
    frames: int | None = None
    """By default 8 seconds of an orbit, or the path's own length."""
    fps: float | None = None
    """Frames a second. By default a path file's own, or 30."""
    time: float | None = None
    """Hold a clip at this time, from 0 to 1. By default it plays once along the path."""
    crf: int = 18
    """The video's quality, from 1 (best) to 51 (smallest)."""
    rgba: Switch = False
    """Make the background of pictures transparent."""
    depth: Switch = False
    """Also write expected camera z as float32 NAME.depth.npy, 0 where nothing is drawn."""
    median_depth: Switch = False
    """The same with median depth, which does not blend across edges."""
    background: tuple[float, float, float] | None = None
    """Red, green and blue from 0 to 1. By default the model's own."""
    up: tuple[float, float, float] | None = None
    """The axis of the orbit. By default it is estimated."""
    downscale: float | None = None
    """Draw the scene's cameras at round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    device: str = "auto"
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "render", arguments)
    from splatkit.products.drawable import DrawableSplats
    from splatkit.products.video import VIDEO_SUFFIXES

    is_video = flags.out.suffix.lower() in VIDEO_SUFFIXES
    _check(flags, is_video)
    model = open_drawable(flags.model, flags.device)
    keep = parse_keep(flags.keep, is_paged=not isinstance(model, DrawableSplats))
    find_scene = scene_for if flags.path in ("photos", "cameras") else optional_scene_for
    scene = find_scene(flags.model, flags.scene, flags.downscale, flags.capture, arguments)
    path = flags.path or ("photos" if scene and not is_video else "orbit")
    cameras, fps = _cameras(flags, path, model, scene)
    cameras = _timed(cameras, flags.time, by_photo=path == "photos")
    if isinstance(model, DrawableSplats):
        model = DrawableSplats(kept(model.model, keep, scene))
    if is_video:
        _write_video(flags, model, scene, cameras, fps)
    else:
        _write_pictures(flags, model, scene, cameras, by_photo=path == "photos")


def _check(flags: Flags, is_video: bool) -> None:
    from splatkit.core.camera import MAX_IMAGE_SIDE
    from splatkit.products.path_file import MOST_FRAMES

    side = 1, MAX_IMAGE_SIDE
    ranges = {"frames": (1, MOST_FRAMES), "fps": (0.01, 1000), "up": (-1e18, 1e18)}
    check_fields(
        flags, width=side, height=side, crf=(1, 51), background=(0, 1), time=(0, 1), **ranges
    )
    if flags.up and not any(flags.up):
        raise InputError("--up", "is zero", "Give a direction, such as 0 0 1")
    if flags.path and flags.path not in _NAMED_PATHS and not Path(flags.path).is_file():
        remedy = f"Use {', '.join(_NAMED_PATHS)} or a camera-path file"
        raise InputError(flags.path, "is no file and no kind of path", remedy)
    if is_video and flags.out.is_dir():
        raise InputError(flags.out, "is a folder", "Pass another --out")
    if is_video and (flags.rgba or flags.depth or flags.median_depth):
        raise InputError(flags.out, "cannot hold transparency or depth", "Pass a folder as --out")
    if not (is_video or flags.out.is_dir()) and flags.out.suffix.lower() in _OTHER_MEDIA:
        raise InputError(
            flags.out, "is not a kind of file that render writes", "Pass FILE.mp4 or a folder"
        )


def _cameras(
    flags: Flags, path: str, model: Drawable, scene: Scene | None
) -> tuple[list[Camera], float]:
    """The camera of each frame, and the frames a second."""
    from splatkit.products.path_file import MOST_FRAMES, read_path_file
    from splatkit.products.paths import Tour, at_size
    from splatkit.products.poses import world_cameras

    photos = world_cameras(scene) if scene else []
    fps = flags.fps or _FPS

    def count(seconds: float) -> int:
        if not flags.frames and seconds * fps > MOST_FRAMES:
            raise InputError(path, f"lasts over {MOST_FRAMES:,} frames", "Pass --frames")
        return flags.frames or max(1, round(seconds * fps))

    if path == "photos":
        if flags.frames:
            raise InputError("--frames", "does not apply to the photos' views", "Pass --path orbit")
        return [at_size(c, *_size(flags, c.width, c.height)) for c in photos], fps
    framing = model.framing(photos, flags.up)
    if path == "orbit":
        frames, size = count(_ORBIT_SECONDS), _size(flags, *_ORBIT_SIZE)
        return [framing.camera(index / frames, *size) for index in range(frames)], fps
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
        fps = flags.fps or stored.fps
        cameras, longest = stored.cameras(count(stored.seconds)), math.inf
    size = _size(flags, cameras[0].width, cameras[0].height, longest)
    return [at_size(camera, *size) for camera in cameras], fps


def _timed(cameras: list[Camera], time: float | None, *, by_photo: bool) -> list[Camera]:
    if time is None and by_photo:
        return cameras
    last = max(1, len(cameras) - 1)
    return [
        camera.replace(time=index / last if time is None else time)
        for index, camera in enumerate(cameras)
    ]


def _size(flags: Flags, width: int, height: int, longest: float = math.inf) -> tuple[int, int]:
    scale = min(1, longest / max(width, height))
    scale = flags.width / width if flags.width else flags.height / height if flags.height else scale
    return flags.width or max(1, round(scale * width)), flags.height or max(
        1, round(scale * height)
    )


def _write_video(
    flags: Flags, model: Drawable, scene: Scene | None, cameras: list[Camera], fps: float
) -> None:
    from splatkit.products.drawable import to_bytes, video_drawer
    from splatkit.products.paths import at_size
    from splatkit.products.progress import reporting
    from splatkit.products.video import write_video

    if scene and flags.out.exists() and flags.out.samefile(scene.path):
        raise InputError(flags.out, "is the scene's own video", "Pass another --out")
    size = cameras[0].width, cameras[0].height
    draw = video_drawer(model, flags.background)
    pictures = (
        to_bytes(draw(at_size(camera, *size))).numpy()
        for camera in reporting(cameras, "Drawing frame")
    )
    write_video(flags.out, pictures, size, fps, flags.crf)
    print(printable(f"Wrote {len(cameras):,} frames ({len(cameras) / fps:.3g} s) to {flags.out}"))


def _write_pictures(
    flags: Flags, model: Drawable, scene: Scene | None, cameras: list[Camera], *, by_photo: bool
) -> None:
    from splatkit.core.images import write_png
    from splatkit.products.drawable import BLACK
    from splatkit.products.pictures import picture_names, replacing_together, write_depth
    from splatkit.products.progress import reporting

    views = scene.views if scene else []
    numbered = [f"{index:05}.png" for index in range(len(cameras))]
    names = picture_names([view.name for view in views] if by_photo else numbered)
    photo_folders = {view.path.resolve().parent for view in views}
    if any((flags.out / name).resolve().parent in photo_folders for name in names):
        raise InputError(flags.out, "holds the scene's own photos", "Pass another --out")
    if not by_photo and (flags.out / f"{len(cameras):05}.png").exists():
        cause = "holds a longer sequence of frames, whose end would pass for this one's"
        raise InputError(flags.out, cause, "Remove those frames, or pass another --out")
    with replacing_together(flags.out, names) as folder:
        for index in reporting(range(len(cameras)), "Drawing picture"):
            drawing = model.draw(
                cameras[index],
                BLACK if flags.rgba else flags.background,
                "median" if flags.median_depth else "expected",
            )
            path = folder / names[index]
            write_png(path, drawing.as_rgba_bytes() if flags.rgba else drawing.as_bytes())
            if flags.depth or flags.median_depth:
                write_depth(path, drawing.depth)
    print(printable(f"Wrote {len(cameras):,} pictures to {flags.out}"))
