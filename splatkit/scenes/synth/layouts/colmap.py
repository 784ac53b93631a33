"""COLMAP's sparse model, binary and text. Ids count from 1, and all photos share one camera."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.rays import Array, Shot

_PINHOLE = 1
_SIGHTING = np.dtype([("pixel", "<f8", 2), ("point", "<u8")])


def write_binary(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    model = _model_folder(folder)
    size = shots[0].width, shots[0].height
    camera = struct.pack("<QIiQQ4d", 1, 1, _PINHOLE, *size, *shots[0].intrinsics)
    (model / "cameras.bin").write_bytes(camera)
    with (model / "images.bin").open("wb") as file:
        file.write(struct.pack("<Q", len(shots)))
        for index, shot in enumerate(shots):
            sightings = _sightings(cloud, index)
            file.write(struct.pack("<I7dI", index + 1, *_pose(shot), 1))
            file.write(f"{shot.name}.png\0".encode())
            file.write(struct.pack("<Q", len(sightings)) + sightings.tobytes())
    with (model / "points3D.bin").open("wb") as file:
        file.write(struct.pack("<Q", len(cloud.points)))
        for fields, track in _points(cloud):
            file.write(struct.pack("<Q3d3BdQ", *fields, len(track)) + track.astype("<u4").tobytes())


def write_text(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    def image_rows() -> Iterator[Sequence[object]]:
        for index, shot in enumerate(shots):
            yield index + 1, *_pose(shot), 1, f"{shot.name}.png"
            sightings = _sightings(cloud, index)
            yield [value for pixel, point in sightings for value in (*pixel, point)]

    model = _model_folder(folder)
    camera = 1, "PINHOLE", shots[0].width, shots[0].height, *shots[0].intrinsics
    _write_rows(model / "cameras.txt", "camera, model, width, height, fx, fy, cx, cy", [camera])
    heading = "image, qw, qx, qy, qz, tx, ty, tz, camera, name; below it: (x, y, point) ..."
    _write_rows(model / "images.txt", heading, image_rows())
    rows = ((*fields, *track.ravel()) for fields, track in _points(cloud))
    _write_rows(model / "points3D.txt", "point, x, y, z, r, g, b, error, (image, index) ...", rows)


def _model_folder(folder: Path) -> Path:
    model = folder / "sparse" / "0"
    model.mkdir(parents=True)
    return model


def _write_rows(path: Path, heading: str, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"# {heading}\n")
        file.writelines(" ".join(map(str, row)) + "\n" for row in rows)


def _pose(shot: Shot) -> tuple[float, ...]:
    x, y, z, w = Rotation.from_matrix(shot.rotation).as_quat()
    return w, x, y, z, *shot.translation


def _sightings(cloud: Cloud, shot: int) -> Array:
    rows = cloud.seen_by(shot)
    sightings = np.empty(rows.stop - rows.start, _SIGHTING)
    sightings["pixel"], sightings["point"] = cloud.pixels[rows], cloud.point_of[rows] + 1
    return sightings


def _points(cloud: Cloud) -> Iterator[tuple[tuple[object, ...], Array]]:
    """Each point's fields, and its track as rows of an image id and an index into that image."""
    index_in_shot = np.arange(len(cloud.shot_of)) - np.searchsorted(cloud.shot_of, cloud.shot_of)
    order = np.argsort(cloud.point_of, kind="stable")
    tracks = np.column_stack([cloud.shot_of + 1, index_in_shot])[order]
    starts = np.searchsorted(cloud.point_of[order], np.arange(len(cloud.points) + 1))
    for index, point in enumerate(cloud.points):
        fields = index + 1, *point, *cloud.colours[index], cloud.errors[index]
        yield fields, tracks[starts[index] : starts[index + 1]]
