"""Record3D: an .r3d archive, the same unpacked, or its export as EXR and JPG files.

Poses are in ARKit's axes, which are OpenGL's, and depth is in metres.
"""

from __future__ import annotations

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from splatkit.core.errors import InputError
from splatkit.core.text import decode
from splatkit.scenes.capture import Y_UP, Capture, Frame, from_quaternion
from splatkit.scenes.finder import Finder, files_in
from splatkit.scenes.images import DEPTH_SUFFIXES, MAX_PIXELS, decoding
from splatkit.scenes.layouts.recordings import keep_keyframes
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import locate_photos
from splatkit.scenes.text import numbers, parse_json, reading, whole

_METADATA = ("metadata", "metadata.json")
_PLANES = {"depth": "<f4", "conf": "u1"}  # Each is compressed by LZFSE.
Entry = Path | zipfile.Path


def matches(path: Path) -> bool:
    return bool(_find_files(path))


def _find_files(path: Path) -> list[Path]:
    """An unpacked recording's metadata, else the archives."""
    files = files_in(path.parent if path.name.lower() in _METADATA else path)
    if files.keys() & {"rgbd", "rgb"}:
        for name in sorted(files.keys() & _METADATA):
            with reading(files[name]):
                if b'"poses"' in files[name].read_bytes().replace(b"\0", b""):
                    return [files[name]]
    return [file for file in (path, *files.values()) if file.suffix == ".r3d" and file.is_file()]


def read(path: Path, options: SceneOptions) -> Capture:
    source, *others = _find_files(path)
    if others:
        raise InputError(path, f"holds {len(others) + 1} recordings", "Pass one of them")
    if source.suffix != ".r3d":
        return _read(source, source.parent, source.name, options)
    with decoding(source):
        archive = zipfile.ZipFile(source)
    with archive:
        names = [name for name in archive.namelist() if name.rpartition("/")[2] in _METADATA]
        if not names or max(member.file_size for member in archive.infolist()) > MAX_PIXELS:
            remedy = "Export it from Record3D again, as Shareable/Internal format"
            raise InputError(source, "is not a recording of Record3D", remedy)
        folder, slash, name = names[0].rpartition("/")
        return _read(source, zipfile.Path(archive, folder + slash), name, options)


def _read(source: Path, folder: Entry, metadata: str, options: SceneOptions) -> Capture:
    root, finder = source.parent, Finder()
    capture = Capture("record3d", source, root, [], depth_scale=1.0, up=Y_UP)
    with decoding(source):
        document = parse_json(decode((folder / metadata).read_bytes()), source)
    is_raw = (folder / "rgbd").is_dir()
    with reading(source):
        size, poses = (whole(document["w"]), whole(document["h"])), document.get("poses") or []
        if all(pose == poses[0] for pose in poses):
            remedy = "Pass its photos with --capture.solve, or record with the LiDAR camera"
            raise InputError(source, "has no poses, as from the Face ID camera", remedy)
        for index, pose in enumerate(poses):
            name = f"{index}.jpg"
            with capture.leaving_out(name), reading(source, f"frame {index}"):
                frame = Frame(
                    name,
                    root / ("rgbd" if is_raw else "rgb") / name,
                    from_quaternion(numbers(pose), opengl=True),
                    Intrinsics.from_colmap("PINHOLE", *size, _lens(document, index)),
                    depth=finder.with_stem(root / "depth", str(index), DEPTH_SUFFIXES),
                )
                capture.frames.append(frame)
    keep_keyframes(capture)
    if is_raw:
        _unpack(capture, folder / "rgbd", size)
    elif any(frame.depth and frame.depth.suffix == ".png" for frame in capture.frames):
        capture.depth_scale = 0.0  # Somebody has converted it.
    locate_photos(capture.frames, root, options, [])
    return capture


def _lens(document: dict[str, Any], index: int) -> list[float]:
    """fx, fy, cx and cy. They change as the camera focuses, and `K` is stored by columns."""
    if index < len(own := document.get("perFrameIntrinsicCoeffs") or ()):
        return numbers(own[index]).tolist()
    return numbers(document["K"]).reshape(9)[[0, 4, 6, 7]].tolist()


def _unpack(capture: Capture, folder: Entry, size: tuple[int, int]) -> None:
    """Decode the frames' depth and confidence into the cache, with an archive's photos."""
    from splatkit.scenes.sfm.store import cached

    stems = [frame.photo.stem for frame in capture.frames]
    is_archive = isinstance(folder, zipfile.Path)
    kinds = (*_PLANES, "jpg") if is_archive else _PLANES
    entries = [e for stem in stems for kind in kinds if (e := folder / f"{stem}.{kind}").exists()]
    contents = [capture.source, *(entry for entry in entries if isinstance(entry, Path))]
    key: list[Path | bytes] = [*contents, " ".join(entry.name for entry in entries).encode()]
    out = cached("recordings", key, partial(_decode_all, entries, size))
    for frame, stem in zip(capture.frames, stems, strict=True):
        frame.photo = out / frame.name if is_archive else frame.photo
        if (folder / f"{stem}.depth").exists():
            frame.depth = out / f"{stem}.npy"
        if (out / f"{stem}.conf.png").exists():
            frame.depth_confidence = out / f"{stem}.conf.png"


def _decode_all(entries: list[Entry], size: tuple[int, int], out: Path, _: Path) -> None:
    import lzfse

    for entry in entries:
        stem, _dot, kind = entry.name.partition(".")
        try:
            with decoding(Path(entry.name)):
                data = entry.read_bytes()
                if kind in _PLANES:
                    values = np.frombuffer(lzfse.decompress(data), _PLANES[kind])
                    # Early versions do not state the maps' size, but it has the photo's shape.
                    plane = values.reshape(round(math.sqrt(len(values) * size[1] / size[0])), -1)
        except InputError:
            continue  # Loading names it as missing.
        if kind == "jpg":
            (out / entry.name).write_bytes(data)
        elif kind == "depth":
            np.save(out / f"{stem}.npy", plane)
        else:
            Image.fromarray(plane).save(out / f"{stem}.conf.png")
