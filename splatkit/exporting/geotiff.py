"""A map's coordinates (east, north and height), and GeoTIFF (OGC 19-008), a tile at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.framing import Framing
from splatkit.exporting.options import MapOptions
from splatkit.scenes.georeference import is_guess, standard_name, to_map

_RADIUS, _FLATTENING = 6_378_137.0, 1 / 298.257223563  # WGS 84
_NOT_PROJECTED = (4258, 4269, 4283, 4326, 4490, 4674, 4978, 4979, 6318, 6668, 7844)
_LEVELLED = math.cos(math.radians(10))  # Cameras tell up no better than this.
TILE = 256
_PIXEL_SCALE, _TIE_POINT, _KEYS, _DOUBLES, _GDAL_NO_DATA = 33550, 33922, 34735, 34736, 42113
_USER_DEFINED = 32767
_LARGEST_CLASSIC = 3_500_000_000  # Bytes. Offsets past 4 GiB need BigTIFF.


@dataclass(frozen=True)
class LocalProjection:
    """A transverse Mercator whose axes are true east and north at one place, `height` metres up."""

    latitude: float
    longitude: float
    height: float

    @property
    def scale(self) -> float:
        return 1 + self.height / _RADIUS

    def __str__(self) -> str:
        return f"transverse Mercator about {self.latitude:.7f}, {self.longitude:.7f}"


@dataclass(frozen=True, eq=False)
class MapFrame:
    """A point p of the model lies at `scale * axes @ p + shift`. An int `crs` is an EPSG code."""

    axes: np.ndarray = field(default_factory=lambda: np.eye(3))
    shift: np.ndarray = field(default_factory=lambda: np.zeros(3))
    crs: int | LocalProjection | None = None
    scale: float = 1.0

    def placed(self, points: np.ndarray) -> np.ndarray:
        """Points [N, 3] of the model, on the map."""
        return self.scale * points @ self.axes.T + self.shift

    @property
    def crs_name(self) -> str | None:
        return None if self.crs is None else "EPSG:" * isinstance(self.crs, int) + str(self.crs)

    @property
    def to_model(self) -> np.ndarray:
        """4x4."""
        rows = np.column_stack([self.axes.T, -self.shift @ self.axes]) / self.scale
        return np.vstack([rows, [0, 0, 0, 1]])


def map_frame(
    georeference: Mapping[str, Any] | None,
    framing: Framing,
    cameras: Sequence[Camera],
    options: MapOptions,
) -> MapFrame:
    """The scene's coordinate system, else the model's own axes if z is up, else level ones."""
    known = georeferenced_frame(georeference, framing.centre) if georeference else None
    if options.up:
        vertical = known.axes[2] if known else framing.up
        return _seen_from(np.divide(options.up, math.hypot(*options.up)), vertical)
    if options.crs:
        code = _epsg_code(options.crs)
        if code is None or code in _NOT_PROJECTED:
            remedy = "Pass the EPSG code of a projected system, such as EPSG:32614"
            raise InputError("--map.crs", f"is {options.crs!r:.40}", remedy)
        if known and known.crs != code and is_guess(georeference or {}):
            return MapFrame(crs=code)  # The user knows which system the cameras came in.
        if known and known.crs not in (None, code):
            remedy = "Leave it out, and reproject the file with gdalwarp"
            raise InputError("--map.crs", f"is not the scene's own, {known.crs_name}", remedy)
        return MapFrame(crs=code) if known is None else replace(known, crs=code)
    if known:
        return known
    up = framing.up
    back = -np.mean([camera.world_to_camera[2, :3].tolist() for camera in cameras] or [up * 0], 0)
    if up[2] < _LEVELLED and np.linalg.norm(back) > 0.95:  # Photos of a wall, or straight down.
        up = back / np.linalg.norm(back)
    if up[2] > _LEVELLED:
        return MapFrame()
    estimate = " ".join(f"{value:.3f}" for value in up)
    log.warning(f"The model's z is not up, so the map is seen from --map.up {estimate}.")
    return _seen_from(up, framing.up)


def _seen_from(up: np.ndarray, vertical: np.ndarray) -> MapFrame:
    """A view from the side is upright. In one from above, the model's x points to the right."""
    if abs(up @ vertical) < 0.7:
        right = np.cross(vertical, up)
    else:
        right = np.eye(3)[0 if abs(up[0]) < 0.9 else 1]
        right = right - (right @ up) * up
    right /= np.linalg.norm(right)
    return MapFrame(np.stack([right, np.cross(up, right), up]))


def georeferenced_frame(record: Mapping[str, Any], centre: np.ndarray) -> MapFrame:
    name = str(record["crs"])
    if "ECEF" in name:
        return _tangent_frame(centre)
    if "latitude" in record:
        altitude = float(record.get("altitude", 0))
        place = float(record["latitude"]), float(record["longitude"]), altitude + centre[2]
        return MapFrame(shift=np.array([0, 0, altitude]), crs=LocalProjection(*place))
    if (code := _epsg_code(name)) is None:
        log.warning(f"The coordinate system {name:.80} has no EPSG code here. Pass --map.crs.")
    matrix, scale = to_map(record), record.get("scale", 1.0)
    return MapFrame(matrix[:3, :3] / scale, matrix[:3, 3], code, scale)


def _epsg_code(name: str) -> int | None:
    """Of `EPSG:32614`, of `32614`, or of OpenDroneMap's `WGS84 UTM 14N`."""
    code = re.fullmatch(r"(?:EPSG:+ ?)?(\d{4,5})", standard_name(name).strip().upper(), re.ASCII)
    return int(code[1]) if code and 1024 <= int(code[1]) < 32767 else None


def _tangent_frame(centre: np.ndarray) -> MapFrame:
    """East, north and height above the ellipsoid, about a geocentric point."""
    x, y, z = centre.tolist()
    squared, from_axis = _FLATTENING * (2 - _FLATTENING), math.hypot(x, y)
    longitude, latitude = math.atan2(y, x), math.atan2(z, from_axis)
    for _ in range(8):  # Each round gains two digits.
        normal = _RADIUS / math.sqrt(1 - squared * math.sin(latitude) ** 2)
        latitude = math.atan2(z + squared * normal * math.sin(latitude), from_axis)
    height = from_axis * math.cos(latitude) + z * math.sin(latitude) - _RADIUS**2 / normal
    outwards = np.array([math.cos(longitude), math.sin(longitude), 0])
    east = np.cross([0, 0, 1], outwards)
    up = math.cos(latitude) * outwards + (0, 0, math.sin(latitude))
    axes = np.stack([east, np.cross(up, east), up])
    projection = LocalProjection(math.degrees(latitude), math.degrees(longitude), height)
    return MapFrame(axes, np.array([0, 0, height]) - axes @ centre, projection)


def write_geotiff(
    path: Path,
    tiles: Iterator[np.ndarray],
    *,
    size: tuple[int, int],
    corner: tuple[float, float],
    pixel_size: float,
    crs: int | LocalProjection | None,
    heights: bool,
) -> None:
    """Write tiles in reading order, atomically: uint8 RGBA, or float32 heights with NaN for none.

    `corner` is the outer corner of the north-western pixel.
    """
    import tifffile

    tags: list[Any] = [
        (_PIXEL_SCALE, "d", 3, (pixel_size, pixel_size, 0)),
        (_TIE_POINT, "d", 6, (0, 0, 0, *corner, 0)),
        *([] if crs is None else _key_tags(_geo_keys(crs))),
    ]
    layout: dict[str, Any]
    if heights:
        layout = {"shape": size[::-1], "dtype": np.float32, "photometric": "minisblack"}
        tags.append((_GDAL_NO_DATA, "s", 0, "nan"))
    else:
        layout = {"shape": (*size[::-1], 4), "dtype": np.uint8, "photometric": "rgb"}
        layout |= {"extrasamples": ["unassalpha"], "predictor": True}
    with atomic_path(path) as partial:
        tifffile.imwrite(
            partial,
            tiles,
            bigtiff=4 * size[0] * size[1] > _LARGEST_CLASSIC,
            tile=(TILE, TILE),
            compression="zlib",
            extratags=tags,
            software="splatkit",
            metadata=None,
            buffersize=1 << 24,
            **layout,
        )


def _geo_keys(crs: int | LocalProjection) -> dict[int, int | float]:
    keys: dict[int, int | float] = {1024: 1, 1025: 1}  # A projected system; a pixel is an area.
    if isinstance(crs, int):
        return keys | {3072: crs}
    return keys | {
        2048: 4326,  # On WGS 84,
        2054: 9102,  # in degrees.
        3072: _USER_DEFINED,
        3074: _USER_DEFINED,
        3075: 1,  # Transverse Mercator,
        3076: 9001,  # in metres.
        3080: float(crs.longitude),
        3081: float(crs.latitude),
        3082: 0.0,  # No false easting
        3083: 0.0,  # or northing.
        3092: float(crs.scale),
    }


def _key_tags(keys: dict[int, int | float]) -> list[Any]:
    directory, doubles = [1, 1, 0, len(keys)], list[float]()
    for key, value in sorted(keys.items()):
        if isinstance(value, int):
            directory += [key, 0, 1, value]
        else:
            directory += [key, _DOUBLES, 1, len(doubles)]
            doubles.append(value)
    tags = [(_KEYS, "H", len(directory), directory), (_DOUBLES, "d", len(doubles), doubles)]
    return tags if doubles else tags[:1]
