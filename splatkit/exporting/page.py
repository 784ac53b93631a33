"""The browser's page: what it is told of a scene, and all of it with a model as one HTML file.

That file opens from disk and contacts nobody. viewer/src/app/manifest.js reads the manifest.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path, write_text
from splatkit.core.framing import Framing
from splatkit.core.resources import resource_folder
from splatkit.exporting.options import PageOptions

VERSION = 1
_PIECE = '<script type="text/plain" class="model">{}</script>\n'
_PIECE_BYTES = 3 << 22  # Browsers limit the length of one string.


def scene_manifest(
    title: str,
    files: Mapping[str, str],
    framing: Framing | None = None,
    cameras: Mapping[str, Camera] | None = None,
    background: Sequence[float] | None = None,
    server: str | None = None,
    held_out: Collection[str] = (),
    photos: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The content of `scene.json`.

    Args:
        files: the URL of each model, mesh and ONNX file, by the name that is shown.
        framing: the first view. Without it the page estimates one.
        cameras: the training cameras, by their photos' names.
        background: replaces the first model's own.
        server: the URL of the server-side view, to which a browser that cannot draw is sent.
        held_out: the names of the cameras that the model did not train on.
        photos: the URL of each camera's photo, where it is to be had.
    """
    photos = photos or {}
    return {
        "version": VERSION,
        "title": title,
        "files": [{"name": name, "url": url} for name, url in files.items()],
        "framing": None if framing is None else _first_view(framing),
        "cameras": [
            _camera(name, camera) | {"isHeldOut": name in held_out, "photo": photos.get(name)}
            for name, camera in (cameras or {}).items()
        ],
        "background": None if background is None else [float(value) for value in background],
        "server": server,
    }


def page_settings(
    options: PageOptions, framing: Framing | None, cameras: Mapping[str, Camera]
) -> dict[str, Any]:
    """The entries of a manifest that a user's flags replace."""
    settings: dict[str, Any] = {"title": options.title, "background": options.background}
    if (asked := options.start_view) and asked in cameras and framing:
        settings["framing"] = _view_through(cameras[asked], framing)
    elif asked is not None:
        settings["framing"] = _linked_view(asked, cameras)
    return {name: value for name, value in settings.items() if value is not None}


def _view_through(camera: Camera, framing: Framing) -> dict[str, Any]:
    """Level, and with its target as far ahead as the subject is."""
    seen = _camera("", camera)
    position, forward = np.array(seen["position"]), np.array(seen["forward"])
    ahead = max((framing.target - position) @ forward, 0.3 * framing.distance)
    return {
        "up": framing.up.tolist(),
        "target": (position + ahead * forward).tolist(),
        "position": seen["position"],
        "fieldOfView": math.degrees(2 * math.atan(seen["halfHeight"])),
    }


def _linked_view(link: str, photo_names: Collection[str]) -> dict[str, Any]:
    """As viewer/src/app/link.js writes it."""
    text = parse_qs(link.rpartition("#")[2]).get("view", [link])[0]
    with suppress(ValueError):
        *numbers, angle, roll = every = [float(word) for word in text.split(",")]
        position, target, up = np.reshape(numbers, (3, 3)).tolist()
        if np.isfinite(every).all() and position != target and any(up) and 1 <= angle <= 150:
            return dict(up=up, target=target, position=position, fieldOfView=angle, roll=roll)
    remedy = "Pass what Share > Copy link gives in the page, in quotes"
    remedy += f", or a name such as {next(iter(photo_names))}" if photo_names else ""
    raise InputError("--start-view", f"{link!r:.60} names no view and no photo", remedy)


def _first_view(framing: Framing) -> dict[str, Any]:
    view: dict[str, Any] = {
        "up": framing.up.tolist(),
        "target": framing.target.tolist(),
        "position": framing.camera().position.tolist(),
        "fieldOfView": math.degrees(framing.upright_view),
    }
    if framing.is_timed and framing.route is not None:
        view["route"] = [{"position": a, "target": b} for a, b in framing.route.tolist()]
    return view


def _camera(name: str, camera: Camera) -> dict[str, Any]:
    pose = camera.world_to_camera.detach().cpu().double().inverse()
    halves = (camera.width / 2 / camera.K[0, 0].item(), camera.height / 2 / camera.K[1, 1].item())
    return {
        "name": name,
        "position": pose[:3, 3].tolist(),
        "right": pose[:3, 0].tolist(),
        "forward": pose[:3, 2].tolist(),
        "halfWidth": halves[0],
        "halfHeight": halves[1],
        "centre": [camera.K[0, 2].item() / camera.width, camera.K[1, 2].item() / camera.height],
        "time": camera.time,
    }


def built_page() -> Path:
    """The whole viewer without a scene, as `npm run build` makes it."""
    return resource_folder("viewer") / "dist" / "index.html"


def write_page(
    path: Path,
    model_file: Path,
    framing: Framing | None = None,
    cameras: Mapping[str, Camera] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """`model_file` is embedded as it is, so it must be in a format that the browser reads.

    `settings` are further entries of the manifest, such as those of `page_settings`.
    """
    before, end, after = built_page().read_text(encoding="utf-8").rpartition("</body>")
    manifest = scene_manifest(
        path.stem, {path.stem + model_file.suffix: "#model"}, framing, cameras
    )
    with (
        model_file.open("rb") as model,
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", newline="\n") as file,
    ):
        file.write(before)
        file.write(_data("manifest", {**manifest, **(settings or {})}))
        while piece := model.read(_PIECE_BYTES):
            file.write(_PIECE.format(base64.b64encode(piece).decode()))
        file.write(end + after)


def write_page_beside(index: Path, framing: Framing, settings: Mapping[str, Any]) -> None:
    """An index.html that streams the scene beside it. It replaces only a page that did so too."""
    path = index.with_name("index.html")
    manifest = scene_manifest(index.resolve().parent.name, {index.name: index.name}, framing)
    if path.exists() and (
        path.is_dir() or json.dumps(manifest["files"]).encode() not in path.read_bytes()
    ):
        log.info(f"{path} is another page, and stays as it is.")
        return
    before, end, after = built_page().read_text(encoding="utf-8").rpartition("</body>")
    write_text(path, before + _data("manifest", {**manifest, **settings}) + end + after)


def model_bytes_within(page_bytes: int) -> int:
    """The size of the largest model file that adds no more than `page_bytes` to a page."""
    return (page_bytes - len(_PIECE) * (page_bytes // _PIECE_BYTES + 1)) // 4 * 3


def _data(name: str, value: object) -> str:
    """Without a literal "<", no file name can end the element."""
    text = json.dumps(value).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>\n'
