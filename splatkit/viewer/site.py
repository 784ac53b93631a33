"""The files of the page that draws in the browser: its own, its manifest, and the user's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from splatkit.core.framing import frame_model
from splatkit.exporting.page import built_page, scene_manifest
from splatkit.formats import write_model
from splatkit.formats.sog.bundle import LOD_META
from splatkit.methods.drawing import for_format
from splatkit.scenes import Scene
from splatkit.scenes.scene import world_camera
from splatkit.viewer.exhibits import Exhibit, models_of, page_suffix
from splatkit.viewer.onnx_runtime import runtime_files
from splatkit.viewer.text import plain
from splatkit.viewer.web_server import SERVER_VIEW_PATH, USERS_FILES


def viewer_files() -> dict[str, Path]:
    """The ONNX runtime is among them once it has been fetched."""
    files = dict.fromkeys(("/", "/index.html"), built_page())
    return files | {f"/onnx/{path.name}": path for path in runtime_files()}


class Site:
    """A model in a format that the page cannot read is converted into the folder `scratch`."""

    def __init__(self, exhibits: Sequence[Exhibit], scene: Scene | None, scratch: Path) -> None:
        self._files: dict[str, Path | bytes] = {}
        urls: dict[str, str] = {}
        for number, exhibit in enumerate(exhibits, 1):
            name, url = self._add(exhibit, number, scratch)
            urls[f"{number}/{name}" if name in urls else name] = url

        models = models_of(exhibits)
        cameras = {plain(v.name): world_camera(scene, v) for v in scene.views} if scene else {}
        manifest = scene_manifest(
            plain(exhibits[0].name) if exhibits else "splatkit",
            urls,
            framing=frame_model(models[0], list(cameras.values())) if models else None,
            cameras=cameras,
            background=models[0].background if models else None,
            server=SERVER_VIEW_PATH[1:] if models else None,
        )
        self._files["/scene.json"] = json.dumps(manifest).encode()

    def _add(self, exhibit: Exhibit, number: int, scratch: Path) -> tuple[str, str]:
        """Its name and its URL. The page tells a file's kind by the end of that name."""
        name = plain(exhibit.name) + f"/{LOD_META}" * exhibit.is_streamed
        if exhibit.url:
            return name, exhibit.url
        file = exhibit.file or scratch / f"{number}{page_suffix(exhibit.model)}"
        if exhibit.file is None and exhibit.model is not None:
            write_model(for_format(exhibit.model, file), file)
        if file != exhibit.path and not exhibit.is_streamed:
            name += file.suffix
        folder, own = f"{USERS_FILES}{number}/", LOD_META if exhibit.is_streamed else name
        for relative, path in (exhibit.companions | {own: file}).items():
            self._files[folder + relative] = path
        return name, quote(folder[1:] + own)

    def find(self, path: str) -> Path | bytes | None:
        # Listed anew, so that an ONNX runtime fetched meanwhile needs no restart.
        return self._files.get(path) or viewer_files().get(path)
