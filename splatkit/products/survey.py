"""Orthophotos and height maps: where they lie, how fine they are, and their files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.products.drawable import Drawable
from splatkit.products.geotiff import write_geotiff
from splatkit.products.map_frame import map_frame
from splatkit.products.map_options import MapOptions
from splatkit.products.map_strips import MapStrips
from splatkit.products.region import probe
from splatkit.products.whereabouts import check_coordinates, map_position, say_place

_LONGEST_SIDE = 250_000
_MOST_SAMPLES = 4  # Along each side of a pixel.
_SPANS_AWAY = 10  # Colour depends on the direction from the camera, which is then straight down.


def write_map(
    path: Path,
    model: Drawable,
    cameras: Sequence[Camera],
    georeference: Mapping[str, Any] | None,
    options: MapOptions,
    solved_points: np.ndarray | None = None,
    made_up: Sequence[Camera] = (),
) -> dict[str, Any]:
    """Write a GeoTIFF and describe it. Without `cameras`, `made_up` ones find what to map."""
    survey = _plan(model, cameras, georeference, options, solved_points, made_up)
    write_geotiff(
        path,
        survey.tiles(path),
        size=survey.size,
        corner=survey.corner,
        pixel_size=survey.pixel_size,
        crs=survey.frame.crs,
        heights=options.heights,
    )
    (west, north), (across, down) = survey.corner, np.multiply(survey.size, survey.pixel_size)
    if crs := survey.frame.crs_name:
        say_place(path, f"it is georeferenced, in {crs}")
    corners = [(west, north, survey.floor), (west + across, north - down, survey.floor)]
    return {
        "bytes": path.stat().st_size,
        "width": survey.size[0],
        "height": survey.size[1],
        "pixel_size": survey.pixel_size,
        "bounds": [west, north - float(down), west + float(across), north],
        "crs": survey.frame.crs_name,
        "axes": None if (survey.frame.axes == np.eye(3)).all() else survey.frame.axes.tolist(),
        "shows_place": bool(crs) or check_coordinates(path, map_position(corners)),
    }


def _plan(
    model: Drawable,
    cameras: Sequence[Camera],
    georeference: Mapping[str, Any] | None,
    options: MapOptions,
    solved_points: np.ndarray | None,
    made_up: Sequence[Camera],
) -> MapStrips:
    framing = model.framing(cameras)
    frame = map_frame(georeference, framing, cameras, options)
    points, pixel_sizes = probe(model, cameras or made_up)
    points = points @ frame.axes.T + frame.shift
    solved = points if solved_points is None else solved_points @ frame.axes.T + frame.shift
    floor, ceiling = _height_range(points, solved, options)
    inside = (points[:, 2] > floor) & (points[:, 2] < ceiling)
    points = points[inside] if inside.any() else points
    low, high = np.quantile(points, [0.001, 0.999], axis=0)
    span, detail = float((high - low).max()), float(np.median(pixel_sizes))
    pixel = options.pixel_size or float(f"{detail:.2g}")
    if options.bounds:
        west, south, east, north = options.bounds
    else:  # On multiples of the pixel size, so that maps of one place share a grid.
        west, south = (pixel * np.floor((low[:2] - 0.02 * span) / pixel)).tolist()
        east, north = (pixel * np.ceil((high[:2] + 0.02 * span) / pixel)).tolist()
    width, height = (
        max(1, math.ceil(side / pixel - 1e-4)) for side in (east - west, north - south)
    )
    if max(width, height) > _LONGEST_SIDE:
        cause = f"{pixel:g} makes the map {width:,}x{height:,}, past {_LONGEST_SIDE:,} a side"
        raise InputError("--map.pixel-size", cause, "Raise it, or pass smaller --map.bounds")
    return MapStrips(
        model,
        cameras,
        frame,
        options,
        corner=(west, north),
        size=(width, height),
        pixel_size=pixel,
        samples=min(max(round(pixel / detail), 1), _MOST_SAMPLES),
        eye=np.append((low + high)[:2] / 2, ceiling + _SPANS_AWAY * span),
        ceiling=ceiling,
        floor=floor,
        usual_height=float(np.median(points[:, 2])),
    )


def _height_range(
    drawn: np.ndarray, solved: np.ndarray, options: MapOptions
) -> tuple[float, float]:
    """Training leaves haze above the ground and large Gaussians deep below it. A solve does not."""
    low, high = np.quantile(solved, [0.005, 0.995], axis=0)
    margin = 0.05 * (high - low).max()
    top = min(np.quantile(solved[:, 2], 0.9999), max(high[2], drawn[:, 2].max()))
    floor = float(low[2] - margin) if options.floor is None else options.floor
    ceiling = float(top + margin) if options.ceiling is None else options.ceiling
    if not floor < ceiling:
        cause = f"{ceiling:g} is not above the floor, {floor:g}"
        raise InputError("--map.ceiling", cause, "Raise it, or lower --map.floor")
    return floor, ceiling
