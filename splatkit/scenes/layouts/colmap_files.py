"""The three files of a COLMAP model, binary or text. Rigs and frames add nothing to them."""

from __future__ import annotations

import os
import re
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.text import decode
from splatkit.scenes.finder import is_photo
from splatkit.scenes.lens import MODELS, Intrinsics, parameter_count
from splatkit.scenes.text import EXPORT_AGAIN, number, numbers, read_text, reading, whole

_EQUIRECTANGULAR = 17
_KEYPOINT = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])
_POINT = np.dtype([("id", "<i8"), ("position", "<f8", 3), ("color", "u1", 3)])
_POINT_BYTES = _POINT.itemsize + 16  # The error and the track's length follow.
_KEYPOINTS_READ = 256  # Enough to check a pose by; a photo may have tens of thousands.
_LONGEST_NAME = 4096


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """`pose` is qw, qx, qy, qz, tx, ty, tz. `keypoints` is [n, 3]: x, y and a point's id."""

    name: str
    camera: int
    pose: np.ndarray
    keypoints: np.ndarray
    error: InputError | None = None


def read_cameras(path: Path) -> dict[int, Intrinsics | InputError]:
    """Each camera by its id, or what is wrong with its line."""
    if path.suffix.lower() == ".txt":
        return _read_text_cameras(path)
    cameras: dict[int, Intrinsics | InputError] = {}
    with reading(path), path.open("rb") as file:
        for _ in range(_count(file, "cameras", 40)):
            key, model_id, columns, rows = _unpack(file, "<IiQQ")
            if not 0 <= model_id <= _EQUIRECTANGULAR:
                cause = f"camera {key} has the unknown lens model id {model_id}"
                raise InputError(path, cause, "Run `colmap image_undistorter` and use its output")
            model = list(MODELS)[model_id]
            parameters = _unpack(file, f"<{parameter_count(model)}d")
            cameras[key] = Intrinsics.from_colmap(model, columns, rows, parameters)
        _expect_end(file.tell(), _size(file))
    return cameras


def read_images(path: Path) -> list[ImageRecord]:
    if path.suffix.lower() == ".txt":
        return _read_text_images(path)
    records = []
    with reading(path), path.open("rb") as file:
        size = _size(file)
        for _ in range(_count(file, "images", 73)):
            _, *pose, camera = _unpack(file, "<I7dI")
            start = file.tell()
            name = file.read(_LONGEST_NAME).partition(b"\0")[0]
            file.seek(start + len(name) + 1)
            count = _count(file, "keypoints", _KEYPOINT.itemsize)
            end = file.tell() + count * _KEYPOINT.itemsize
            data = file.read(min(count, _KEYPOINTS_READ) * _KEYPOINT.itemsize)
            table = np.frombuffer(data, _KEYPOINT)
            keypoints = np.column_stack([table["pixel"], table["point"]])
            records.append(ImageRecord(decode(name), camera, np.array(pose), keypoints))
            file.seek(end)
        _expect_end(file.tell(), size)
    return records


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids [P], positions [P, 3] and colours [P, 3] from 0 to 255."""
    if path.suffix.lower() == ".txt":
        table = _read_text_points(path)
        return table[:, 0], table[:, 1:4], table[:, 4:]
    with reading(path), path.open("rb") as file:
        count = _count(file, "points", _POINT_BYTES)
        data = file.read()
        # Tracks vary in length, so only finding each record's start needs a loop.
        starts, at, track_length = array("q"), 0, struct.Struct("<43xQ").unpack_from
        try:
            for _ in range(count):
                starts.append(at)
                at += _POINT_BYTES + 8 * track_length(data, at)[0]
        except (struct.error, OverflowError):
            raise ValueError("it is cut short or damaged") from None
        _expect_end(at, len(data))
    at_every_byte = np.ndarray(max(len(data) - _POINT.itemsize, 0), _POINT, data, strides=(1,))
    table = at_every_byte[np.asarray(starts)]
    return table["id"], table["position"].copy(), table["color"]


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _unpack(file: BinaryIO, layout: str) -> tuple:
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise ValueError("it is cut short")
    return struct.unpack(layout, data)


def _count(file: BinaryIO, what: str, least_bytes_each: int) -> int:
    (count,) = _unpack(file, "<Q")
    if count * least_bytes_each > _size(file) - file.tell():
        raise ValueError(f"it claims {count:,} {what}, more than it holds: it is cut or damaged")
    return count


def _expect_end(position: int, size: int) -> None:
    if position != size:
        raise ValueError("it is cut short" if position > size else "its counts and size disagree")


def _records(text: str) -> Iterator[tuple[int, str]]:
    for index, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line and not line.startswith("#"):
            yield index, line


def _fields(line: str, least: int, most_splits: int = -1) -> list[str]:
    fields = line.split(None, most_splits)
    if len(fields) < least:
        raise ValueError(f"expected at least {least} values, found {len(fields)}")
    return fields


def _check_complete(path: Path, text: str, found: int) -> None:
    # People delete records by hand and leave the header, so a low count alone proves nothing.
    claimed = re.search(r"^# Number of \w+: (\d{1,18})", text[:1000], re.MULTILINE)
    if claimed and found < int(claimed[1]) and not text.endswith("\n"):
        cause = f"it is cut short, after {found:,} of {int(claimed[1]):,} records"
        raise InputError(path, cause, EXPORT_AGAIN)


def _read_text_cameras(path: Path) -> dict[int, Intrinsics | InputError]:
    text, lens = read_text(path), None
    cameras: dict[int, Intrinsics | InputError] = {}
    for line_number, line in _records(text):
        with reading(path, f"line {line_number}"):
            key = whole(line.split()[0])
        try:
            with reading(path, f"line {line_number}, camera {key}"):
                _, model, width, height, *values = _fields(line, 4)
                cameras[key] = lens = Intrinsics.from_colmap(
                    model.upper(), whole(width), whole(height), [number(value) for value in values]
                )
        except InputError as error:
            cameras[key], lens = error, None
    errors = [camera for camera in cameras.values() if isinstance(camera, InputError)]
    if errors and len(errors) == len(cameras):
        raise errors[0]
    _check_complete(path, text, len(cameras))
    if lens and lens.is_pinhole and text[-1].isdigit() and 0 < lens.cy < lens.height / 10:
        raise InputError(path, f"it seems cut short within cy, which is {lens.cy:g}", EXPORT_AGAIN)
    return cameras


def _read_text_images(path: Path) -> list[ImageRecord]:
    text = read_text(path)
    records: list[ImageRecord] = []
    after_pose = False
    for line_number, line in _records(text):
        with reading(path, f"line {line_number}"):
            keypoints = _keypoints(line) if after_pose else None
            if keypoints is not None:
                records[-1] = replace(records[-1], keypoints=keypoints)
                after_pose = False
                continue
            records.append(_image_record(path, line_number, line))
            after_pose = True
    _check_complete(path, text, len(records))
    return records


def _image_record(path: Path, line_number: int, line: str) -> ImageRecord:
    """A line that cannot be read costs only its photo, if it still names one."""
    try:
        with reading(path, f"line {line_number}"):
            _, *pose, camera, name = _fields(line, 10, 9)
            return ImageRecord(name, whole(camera), numbers(pose), np.zeros((0, 3)))
    except InputError as error:
        if not is_photo(name := line.split(None, 9)[-1]):
            raise
        return ImageRecord(name, -1, np.full(7, np.nan), np.zeros((0, 3)), error)


def _keypoints(line: str) -> np.ndarray | None:
    """None for a pose, which ends in a name: editors drop and double the empty keypoint lines."""
    fields = line.split(None, 3 * _KEYPOINTS_READ)[: 3 * _KEYPOINTS_READ]
    try:
        values = numbers(fields)
    except ValueError:
        return None
    return None if len(values) % 3 else values.reshape(-1, 3)


def _read_text_points(path: Path) -> np.ndarray:
    text = read_text(path)
    records = list(_records(text))
    _check_complete(path, text, len(records))
    if not records:
        return np.zeros((0, 7))
    try:
        return np.loadtxt((line for _, line in records), usecols=range(7), ndmin=2, comments=None)
    except ValueError:
        table = np.empty((len(records), 7))
    for row, (line_number, line) in enumerate(records):
        with reading(path, f"line {line_number}"):
            table[row] = numbers(_fields(line, 7, 7)[:7])
    return table
