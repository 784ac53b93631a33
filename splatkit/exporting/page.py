"""The browser's page: what it is told of a scene, and all of it with a model as one HTML file.

That file opens from disk and contacts nobody. viewer/src/app/manifest.js reads the manifest.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from splatkit.core.camera import Camera
from splatkit.core.files import atomic_path
from splatkit.core.framing import Framing
from splatkit.core.resources import resource_folder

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
) -> dict[str, Any]:
    """The content of `scene.json`.

    Args:
        files: the URL of each model, mesh and ONNX file, by the name that is shown.
        framing: the first view. Without it the page estimates one.
        cameras: the training cameras, by their photos' names.
        background: replaces the first model's own.
        server: the URL of the server-side view, to which a browser that cannot draw is sent.
    """
    return {
        "version": VERSION,
        "title": title,
        "files": [{"name": name, "url": url} for name, url in files.items()],
        "framing": None if framing is None else _first_view(framing),
        "cameras": [_camera(name, camera) for name, camera in (cameras or {}).items()],
        "background": None if background is None else [float(value) for value in background],
        "server": server,
    }


def _first_view(framing: Framing) -> dict[str, Any]:
    return {
        "up": framing.up.tolist(),
        "target": framing.centre.tolist(),
        "position": framing.camera().position.tolist(),
        "fieldOfView": math.degrees(framing.field_of_view),
    }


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
    }


def built_page() -> Path:
    """The whole viewer without a scene, as `npm run build` makes it."""
    return resource_folder("viewer") / "dist" / "index.html"


def write_page(
    path: Path,
    model_file: Path,
    framing: Framing | None = None,
    cameras: Mapping[str, Camera] | None = None,
) -> None:
    """`model_file` is embedded as it is, so it must be in a format that the browser reads."""
    page = built_page().read_text(encoding="utf-8")
    before, end, after = page.rpartition("</body>")
    manifest = scene_manifest(
        path.stem, {path.stem + model_file.suffix: "#model"}, framing, cameras
    )
    with (
        model_file.open("rb") as model,
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", newline="\n") as file,
    ):
        file.write(before)
        file.write(_data("manifest", manifest))
        while piece := model.read(_PIECE_BYTES):
            file.write(_PIECE.format(base64.b64encode(piece).decode()))
        file.write(end + after)


def model_bytes_within(page_bytes: int) -> int:
    """The size of the largest model file that adds no more than `page_bytes` to a page."""
    return (page_bytes - len(_PIECE) * (page_bytes // _PIECE_BYTES + 1)) // 4 * 3


def _data(name: str, value: object) -> str:
    """Without a literal "<", no file name can end the element."""
    text = json.dumps(value).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>\n'
