"""A scene as a COLMAP data set with pinhole cameras and undistorted photos."""

from __future__ import annotations

import json
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from PIL import ExifTags, Image

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.images import Rendering
from splatkit.core.survey import Calibration, Survey
from splatkit.core.terminal import reporting
from splatkit.exporting.frames import picture_names
from splatkit.exporting.whereabouts import check_coordinates, map_position, say_place
from splatkit.formats.survey_file import CALIBRATION_NAME
from splatkit.scenes import Scene, View
from splatkit.scenes.images import Header, read_header
from splatkit.scenes.layouts.colmap import GEOREFERENCE_FILE
from splatkit.scenes.scene import world_cameras
from splatkit.scenes.source import ImageArray
from splatkit.scenes.staging import staged

_PINHOLE = 1
_JPEG = (".jpg", ".jpeg")
_POINT = np.dtype(
    [("id", "<u8"), ("position", "<f8", 3), ("color", "u1", 3), ("error", "<f8"), ("track", "<u8")]
)


def write_colmap(folder: Path, scene: Scene, applied: Calibration | None = None) -> dict[str, Any]:
    """Fill a new or empty folder, all at once, and describe it. Coordinates are the input's.

    `applied` is the calibration that the scene has been through.
    """
    views, cameras = scene.views, world_cameras(scene)
    names = picture_names([view.name for view in views], [_suffix(view) for view in views])
    with staged(folder) as root:
        kept = []
        for index in reporting(range(len(views)), "Writing photo"):
            try:
                _write_photo(views[index], root, names[index])
            except InputError as error:
                log.warning(f"Left out: {error}")
            else:
                kept.append(index)
        if not kept:
            raise InputError(scene.path, "has no readable photo", "Restore the photos")
        model = root / "sparse" / "0"
        model.mkdir(parents=True)
        lenses = _write_cameras(model, [cameras[i] for i in kept], [names[i] for i in kept])
        _write_points(model, scene)
        if scene.georeference:
            record = json.dumps({"version": 1} | scene.georeference, indent=1)
            (model / GEOREFERENCE_FILE).write_text(record, encoding="utf-8")
        if applied:
            record = json.dumps(Survey(applied).to_record())
            (root / CALIBRATION_NAME).write_text(record, encoding="utf-8")
        with_gps = sum(_has_gps(root / "images" / names[index]) for index in kept)
    if with_gps:
        say_place(folder, f"{with_gps:,} of its photos keep their GPS position")
    if scene.georeference:
        say_place(folder, f"it holds {GEOREFERENCE_FILE}")
    is_placed = check_coordinates(
        folder, map_position([camera.position.tolist() for camera in cameras])
    )
    return {
        "images": len(kept),
        "cameras": lenses,
        "points": len(scene.points),
        "shows_place": bool(with_gps or scene.georeference or is_placed),
    }


def _has_gps(photo: Path) -> bool:
    with Image.open(photo) as image:
        is_in_xmp = b"Latitude" in image.info.get("xmp", b"")
        return is_in_xmp or ExifTags.GPS.GPSLatitude in image.getexif().get_ifd(
            ExifTags.IFD.GPSInfo
        )


def _suffix(view: View) -> str:
    is_jpeg = view.path.suffix.lower() in _JPEG and not view.source.has_alpha
    return view.path.suffix if is_jpeg else ".png"


def _write_photo(view: View, root: Path, name: Path) -> None:
    """A file that every tool would read as splatkit does is copied, so it loses nothing."""
    source, photo, path = view.source, view.read(), root / "images" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    is_plain = source.lens.is_pinhole and source.photo.turn is None and not source.has_alpha
    is_plain &= view.path.suffix.lower() == name.suffix.lower()
    plain = Header((view.camera.width, view.camera.height), has_alpha=False, turn=None)
    if is_plain and not isinstance(source.photo, ImageArray) and read_header(view.path) == plain:
        shutil.copyfile(view.path, path)
    else:
        pixels = photo.rgb
        if photo.alpha is not None:
            alpha = photo.alpha / 255
            pixels = Rendering(photo.rgb / 255, alpha, alpha).as_rgba_bytes()
        Image.fromarray(pixels.numpy()).save(path, quality=95, subsampling=0, compress_level=3)
    if photo.mask is not None:
        mask = root / "masks" / f"{name}.png"
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo.mask.numpy()).save(mask)


def _write_cameras(model: Path, cameras: Sequence[Camera], names: Sequence[Path]) -> int:
    """Photos with the same intrinsics share a camera. Returns how many there are."""
    ids: dict[bytes, int] = {}
    images = [struct.pack("<Q", len(cameras))]
    for number, (camera, name) in enumerate(zip(cameras, names, strict=True), 1):
        (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
        lens = struct.pack("<iQQ4d", _PINHOLE, camera.width, camera.height, fx, fy, cx, cy)
        pose = camera.world_to_camera.double().numpy()
        x, y, z, w = scipy.spatial.transform.Rotation.from_matrix(pose[:3, :3]).as_quat()
        fields = number, w, x, y, z, *pose[:3, 3], ids.setdefault(lens, len(ids) + 1)
        text = name.as_posix().encode(errors="surrogateescape")
        images.append(struct.pack(f"<I7dI{len(text) + 1}sQ", *fields, text, 0))
    lenses = [struct.pack("<I", number) + lens for lens, number in ids.items()]
    (model / "cameras.bin").write_bytes(struct.pack("<Q", len(ids)) + b"".join(lenses))
    (model / "images.bin").write_bytes(b"".join(images))
    return len(ids)


def _write_points(model: Path, scene: Scene) -> None:
    points = np.zeros(len(scene.points), _POINT)
    points["id"] = np.arange(1, len(points) + 1)
    points["position"] = scene.points.double().numpy() + scene.offset
    points["color"] = np.round(255 * scene.colors.numpy().clip(0, 1))
    (model / "points3D.bin").write_bytes(struct.pack("<Q", len(points)) + points.tobytes())
