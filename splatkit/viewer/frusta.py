"""The scene's cameras, drawn with their photos. Clicking one, or naming it, looks through it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import viser

from splatkit.core.errors import InputError, log
from splatkit.scenes import Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.viewer.stage import Stage, Viewpoint
from splatkit.viewer.text import plain

GoTo = Callable[[viser.ClientHandle, Viewpoint], None]
_MOST_DRAWN = 200
_MOST_LISTED = 2000
_THUMBNAIL_SIDE = 128
# Overlays nearer than this are not drawn, so a frustum does not hide the view from its own camera.
OVERLAY_NEAR = 0.25
_DEPTH, _LARGEST_HALF_SIDE = 0.2, 0.12
_TRAINING_COLOR, _HELD_OUT_COLOR = (225, 225, 225), (255, 140, 60)
_NO_PHOTO = "(choose one)"
_STEPS = {"Previous": -1, "Again": 0, "Next": 1}


class Frusta:
    """No photo is read before somebody asks to see them."""

    def __init__(
        self,
        server: viser.ViserServer,
        stage: Stage,
        scene: Scene,
        held_out: Sequence[View],
        go_to: GoTo,
        on_toggle: Callable[[], None],
    ) -> None:
        self._server, self._stage, self._scene, self._go_to = server, stage, scene, go_to
        self._held_out = {view.name for view in held_out}
        views = {view.name: view for view in (*scene.views, *held_out)}
        self._views = [views[name] for name in sorted(views)]
        self._closed = threading.Event()
        self._loader = threading.Thread(target=self._add_all, name="viewer photos", daemon=True)
        self._root = server.scene.add_frame("/cameras", show_axes=False, visible=False)

        listed = {plain(view.name): view for view in _spread(self._views, _MOST_LISTED)}
        with server.gui.add_folder("Photos", order=2):
            hint = f"Up to {_MOST_DRAWN} are drawn. Those held out of training are orange."
            self._shown = server.gui.add_checkbox("Show cameras", False, hint=hint)
            chosen = server.gui.add_dropdown("Look through", [_NO_PHOTO, *listed])
            steps = server.gui.add_button_group("Photo", list(_STEPS))

        @self._shown.on_update
        async def _(_: object) -> None:
            self._root.visible = self.is_shown
            if self._loader.ident is None:
                self._loader.start()
            on_toggle()

        @chosen.on_update
        async def _(event: viser.GuiEvent) -> None:
            if event.client is not None and chosen.value in listed:
                go_to(event.client, self._viewpoint(listed[chosen.value]))

        @steps.on_click
        async def _(event: viser.GuiEvent) -> None:
            names = list(listed)
            index = names.index(chosen.value) + _STEPS[steps.value] if chosen.value in listed else 0
            chosen.value = name = names[index % len(names)]  # type: ignore[misc]
            if event.client is not None:
                go_to(event.client, self._viewpoint(listed[name]))

    @property
    def is_shown(self) -> bool:
        return self._shown.value

    def close(self) -> None:
        self._closed.set()
        if self._loader.is_alive():
            self._loader.join()

    def _viewpoint(self, view: View) -> Viewpoint:
        return self._stage.viewpoint(world_camera(self._scene, view))

    def _add_all(self) -> None:
        views = _spread(self._views, _MOST_DRAWN)
        handles = [self._add(index, view) for index, view in enumerate(views)]
        for handle, view in zip(handles, views, strict=True):
            if self._closed.is_set():
                return
            try:
                handle.image = _thumbnail(view)
            except InputError as error:
                log.warning(f"The viewer cannot show {error.subject}: {error.cause}.")

    def _add(self, index: int, view: View) -> viser.CameraFrustumHandle:
        color = _HELD_OUT_COLOR if view.name in self._held_out else _TRAINING_COLOR
        aspect = view.camera.width / view.camera.height
        # Numbered, since a slash in a photo's name would nest it.
        name = f"/cameras/{index}"
        return add_frustum(self._server, name, self._viewpoint(view), aspect, color, self._go_to)


def add_frustum(
    server: viser.ViserServer,
    name: str,
    viewpoint: Viewpoint,
    aspect: float,
    color: tuple[int, int, int],
    go_to: GoTo,
) -> viser.CameraFrustumHandle:
    # Viser scales a frustum by its volume.
    height = math.tan(viewpoint.fov / 2)
    depth = min(_DEPTH, _LARGEST_HALF_SIDE / height / max(aspect, 1))
    handle = server.scene.add_camera_frustum(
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
    handle.on_click(lambda event: go_to(event.client, viewpoint))
    return handle


def _spread(views: Sequence[View], most: int) -> Sequence[View]:
    return views[:: max(1, math.ceil(len(views) / most))]


def _thumbnail(view: View) -> np.ndarray:
    camera = view.camera
    share = min(1.0, _THUMBNAIL_SIDE / max(camera.width, camera.height))
    sides = (max(1, round(side * share)) for side in (camera.width, camera.height))
    return replace(view, camera=camera.resized(*sides)).read().rgb.numpy()
