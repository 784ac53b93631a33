"""The scene's cameras, drawn with their photos. Clicking one looks through it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np
import viser

from splatkit.core.errors import InputError, log
from splatkit.viewer.photos import Album, photo_within
from splatkit.viewer.stage import Stage, Viewpoint

_MOST_DRAWN = 200
_THUMBNAIL_SIDE = 128
# Overlays nearer than this are not drawn, so a frustum does not hide the view from its own camera.
OVERLAY_NEAR = 0.25
_DEPTH, _LARGEST_HALF_SIDE = 0.2, 0.12
_TRAINING_COLOR, _HELD_OUT_COLOR = (225, 225, 225), (255, 140, 60)


class Frusta:
    """No photo is read before somebody asks to see them."""

    def __init__(
        self,
        server: viser.ViserServer,
        stage: Stage,
        album: Album,
        look_through: Callable[[viser.ClientHandle, str], None],
        on_toggle: Callable[[], None],
    ) -> None:
        self._server, self._stage, self._album = server, stage, album
        self._look_through = look_through
        self._closed = threading.Event()
        self._loader = threading.Thread(target=self._add_all, name="viewer photos", daemon=True)
        self._root = server.scene.add_frame("/cameras", show_axes=False, visible=False)
        hint = f"About {_MOST_DRAWN} at most are drawn. Those held out of training are orange."
        self._shown = server.gui.add_checkbox("Show cameras", False, hint=hint, order=2.5)

        @self._shown.on_update
        async def _(_: object) -> None:
            self._root.visible = self.is_shown
            if self._loader.ident is None:
                self._loader.start()
            on_toggle()

    @property
    def is_shown(self) -> bool:
        return self._shown.value

    def close(self) -> None:
        self._closed.set()
        if self._loader.is_alive():
            self._loader.join()

    def _add_all(self) -> None:
        names = self._album.some(list(self._album.views), _MOST_DRAWN)
        handles = [self._add(index, name) for index, name in enumerate(names)]
        for handle, name in zip(handles, names, strict=True):
            if self._closed.is_set():
                return
            try:
                _, photo = photo_within(self._album.views[name], _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
                handle.image = photo.rgb.numpy()
            except InputError as error:
                log.warning(f"The viewer cannot show {error.subject}: {error.cause}.")

    def _add(self, index: int, name: str) -> viser.CameraFrustumHandle:
        color = _HELD_OUT_COLOR if name in self._album.held_out else _TRAINING_COLOR
        camera = self._album.views[name].camera
        viewpoint, aspect = self._stage.viewpoint(camera), camera.width / camera.height
        # Numbered, since a slash in a photo's name would nest it.
        handle = add_frustum(self._server, f"/cameras/{index}", viewpoint, aspect, color)
        handle.on_click(lambda event: self._look_through(event.client, name))
        return handle


def add_frustum(
    server: viser.ViserServer,
    name: str,
    viewpoint: Viewpoint,
    aspect: float,
    color: tuple[int, int, int],
) -> viser.CameraFrustumHandle:
    # Viser scales a frustum by its volume.
    height = math.tan(viewpoint.fov / 2)
    depth = min(_DEPTH, _LARGEST_HALF_SIDE / height / max(aspect, 1))
    return server.scene.add_camera_frustum(
        name,
        viewpoint.fov,
        aspect,
        scale=depth * math.cbrt(aspect * height**2 / 3),
        thickness=1.5,
        thickness_units="screen",
        color=color,
        wxyz=np.array(viewpoint.wxyz),
        position=np.array(viewpoint.position),
        cast_shadow=False,
        receive_shadow=False,
    )
