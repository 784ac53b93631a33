"""The files of the page that draws in the browser: its own, its manifest, and the user's."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import torch
from PIL import Image

from splatkit.core.errors import InputError, log
from splatkit.core.framing import frame_model
from splatkit.core.images import to_bytes
from splatkit.exporting.calibration import shared_map
from splatkit.exporting.options import PageOptions
from splatkit.exporting.page import built_page, page_settings, scene_manifest
from splatkit.exporting.paths import cameras_to_frame
from splatkit.formats import write_model
from splatkit.formats.sog.bundle import LOD_META
from splatkit.methods.drawing import for_format
from splatkit.scenes import Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.viewer.exhibits import Exhibit, models_of, page_suffix
from splatkit.viewer.onnx_runtime import runtime_files
from splatkit.viewer.photos import held_out_views, photo_within
from splatkit.viewer.surveys import SurveyStore
from splatkit.viewer.text import plain
from splatkit.viewer.web_server import SERVER_VIEW_PATH, USERS_FILES

_PHOTO_SIDE = 1600


def viewer_files() -> dict[str, Path]:
    """The ONNX runtime is among them once it has been fetched."""
    files = dict.fromkeys(("/", "/index.html"), built_page())
    return files | {f"/onnx/{path.name}": path for path in runtime_files()}


class Site:
    """A model in a format that the page cannot read is converted into the folder `scratch`."""

    def __init__(
        self,
        exhibits: Sequence[Exhibit],
        scene: Scene | None,
        scratch: Path,
        options: PageOptions | None = None,
    ) -> None:
        self._files: dict[str, Path | bytes] = {}
        self.stores: dict[str, SurveyStore] = {}
        options = options or PageOptions()
        urls: dict[str, str] = {}
        surveys: dict[str, str] = {}
        for number, exhibit in enumerate(exhibits, 1):
            name, url = self._add(exhibit, number, scratch)
            name = f"{number}/{name}" if name in urls else name
            urls[name] = url
            if not exhibit.url:
                surveys[name] = f"surveys/{number}"
                store = SurveyStore(exhibit.path, exhibit.model, scene if number == 1 else None)
                self.stores[f"/{surveys[name]}"] = store

        models = models_of(exhibits)
        views = {plain(view.name): view for view in scene.views} if scene else {}
        cameras = {name: world_camera(scene, v) for name, v in views.items()} if scene else {}
        framing = frame_model(models[0], cameras_to_frame(scene)) if models else None
        has_photos = scene is not None and scene.has_photos
        photos = {name: f"photos/{n}.jpg" for n, name in enumerate(views) if has_photos}
        self._photos = {f"/{url}": views[name] for name, url in photos.items()}
        first = next((each.path for each in exhibits if each.model is not None), None)
        held_out = held_out_views(first, scene) if first and scene else []
        manifest = scene_manifest(
            plain(exhibits[0].name) if exhibits else "splatkit",
            urls,
            framing=framing,
            cameras=cameras,
            background=models[0].background if models else None,
            server=SERVER_VIEW_PATH[1:] if models else None,
            held_out={plain(view.name) for view in held_out},
            photos=photos,
        )
        manifest |= page_settings(options, framing, cameras) | {"surveys": surveys}
        for lead in exhibits[:1]:
            manifest["map"] = shared_map(lead.model, scene, lead.path, options.map_coordinates)
        self._background = torch.tensor(manifest["background"] or (0.0, 0.0, 0.0))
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
        if path in self._photos:
            return self._photo(self._photos[path])
        # Listed anew, so that an ONNX runtime fetched meanwhile needs no restart.
        return self._files.get(path) or viewer_files().get(path)

    def _photo(self, view: View) -> bytes | None:
        """Undistorted, as its camera in the manifest sees it."""
        try:
            _, photo = photo_within(view, _PHOTO_SIDE, _PHOTO_SIDE)
        except InputError as error:
            log.warning("%s", error)
            return None
        picture = Image.fromarray(to_bytes(photo.over(self._background)).numpy())
        picture.save(file := io.BytesIO(), "JPEG", quality=97, subsampling=0)
        return file.getvalue()
