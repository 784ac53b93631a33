"""Key frames, the smooth path through them, and its file for `splatkit render --path`."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import viser

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import unused_path, write_text
from splatkit.core.terminal import command_line
from splatkit.exporting.path_file import read_path_file
from splatkit.exporting.paths import through_key_frames
from splatkit.viewer.frusta import add_frustum
from splatkit.viewer.stage import Stage, Viewpoint
from splatkit.viewer.text import Outcome

FPS = 30
KEPT_FILE = "key-frames.json"
_SIZES = {"1280 x 720": (1280, 720), "1920 x 1080": (1920, 1080), "3840 x 2160": (3840, 2160)}
_SIZES |= {"1080 x 1080": (1080, 1080), "1080 x 1920": (1080, 1920)}
_COLOR = (77, 171, 247)
_LINE_POINTS_A_KEY = 16


@dataclass(frozen=True, eq=False)
class Flight:
    """`keys` are cameras in the world, of the video's size."""

    keys: Sequence[Camera]
    seconds_apart: float
    is_loop: bool

    @property
    def seconds(self) -> float:
        return self.seconds_apart * (len(self.keys) - 1 + self.is_loop)

    def cameras(self, frames: int | None = None) -> list[Camera]:
        """By default, those of the video's frames."""
        times = range(len(self.keys) + self.is_loop)
        frames = frames or round(self.seconds * FPS)
        return through_key_frames(self.keys, times, frames, closed=self.is_loop)

    def write(self, path: Path, *, every_frame: bool = True) -> None:
        first = self.keys[0]
        transition = {"override_transition_enabled": False, "override_transition_sec": None}
        record = {
            "camera_type": "perspective",
            "render_width": first.width,
            "render_height": first.height,
            "fps": FPS,
            "seconds": self.seconds,
            "is_cycle": self.is_loop,
            "smoothness_value": 0.0,
            "default_fov": _entry(first, "matrix")["fov"],
            "default_transition_sec": self.seconds_apart,
            "keyframes": [_entry(key, "matrix") | transition for key in self.keys],
        }
        if every_frame:
            record["camera_path"] = [_entry(each, "camera_to_world") for each in self.cameras()]
        write_text(path, json.dumps(record) + "\n")


def _entry(camera: Camera, pose_name: str) -> dict[str, Any]:
    """nerfstudio keeps camera-to-world by rows, in OpenGL axes, and the vertical field of view."""
    pose = np.linalg.inv(camera.world_to_camera.double().numpy()) * (1, -1, -1, 1)
    fov = math.degrees(2 * math.atan(camera.height / 2 / camera.K[1, 1].item()))
    return {pose_name: pose.ravel().tolist(), "fov": fov, "aspect": camera.width / camera.height}


class KeyFrames:
    """They belong to the server, so that reloading the page loses none.

    Paths are saved in `folder`, for filming the models that `sources` name. A run's folder also
    keeps the key frames, from one viewer to the next.
    """

    def __init__(
        self,
        server: viser.ViserServer,
        stage: Stage,
        folder: Path,
        sources: Sequence[Path],
        go_to: Callable[[viser.ClientHandle, Viewpoint], None],
        on_change: Callable[[], None],
    ) -> None:
        self._server, self._stage, self._folder, self._sources = server, stage, folder, sources
        self._kept = folder / KEPT_FILE if folder == sources[0] else None
        self._go_to, self._on_change = go_to, on_change
        self._keys: list[Viewpoint] = []
        self._drawn: list[viser.SceneNodeHandle] = []
        self._player: threading.Thread | None = None
        self._stop_playing = threading.Event()
        self._root = server.scene.add_frame("/path", show_axes=False)

        gui = server.gui
        with gui.add_folder("Camera path", order=3, expand_by_default=False):
            self._add = gui.add_button("Add key frame", icon=viser.Icon.PLUS)
            remove = gui.add_button_group("Remove", ["Last", "All"])
            self._seconds = gui.add_slider("Seconds apart", 0.5, 10, 0.5, 2.0)
            self._loop = gui.add_checkbox("Loop", False)
            self._size = gui.add_dropdown("Video size", list(_SIZES), initial_value="1920 x 1080")
            self._play = gui.add_button("Play", icon=viser.Icon.PLAYER_PLAY, disabled=True)
            self._save = gui.add_button("Save path", icon=viser.Icon.ROUTE, disabled=True)
            self._outcome = Outcome(gui)
        self._recall()

        @self._add.on_click
        async def _(event: viser.GuiEvent) -> None:
            if event.client is not None:
                camera = event.client.camera
                key = Viewpoint(tuple(camera.wxyz), tuple(camera.position), camera.fov)
                self._change([*self._keys, key] if key.is_valid else self._keys)

        @remove.on_click
        async def _(_: object) -> None:
            self._change(self._keys[:-1] if remove.value == "Last" else [])

        async def reshaped(_: object) -> None:
            self._change(self._keys)

        async def toggled(event: viser.GuiEvent) -> None:
            self._toggle_playing(event.client)

        self._seconds.on_update(reshaped)
        self._loop.on_update(reshaped)
        self._size.on_update(reshaped)
        self._play.on_click(toggled)
        self._save.on_click(lambda event: self._write(event.client))

    @property
    def is_shown(self) -> bool:
        return bool(self._keys) and self._root.visible

    def close(self) -> None:
        self._stop_playing.set()
        if self._player is not None:
            self._player.join()

    def _flight(self) -> Flight:
        cameras = [self._stage.camera(key, *_SIZES[self._size.value]) for key in self._keys]
        return Flight(cameras, self._seconds.value, self._loop.value)

    def _recall(self) -> None:
        if self._kept is None or not self._kept.is_file():
            return
        try:
            kept = read_path_file(self._kept, 1.0)
        except InputError as error:
            log.warning(f"Starting without the run's key frames. {error}")
            return
        first = kept.keys[0]
        if (size := f"{first.width} x {first.height}") in _SIZES:
            self._size.value = size  # type: ignore[misc]
        if len(kept.times) > 1:
            self._seconds.value = float(np.clip(kept.times[1], 0.5, 10))  # type: ignore[misc]
        self._loop.value = len(kept.times) > len(kept.keys)  # type: ignore[misc]
        self._set([self._stage.viewpoint(camera) for camera in kept.keys])

    def _change(self, keys: list[Viewpoint]) -> None:
        self._set(keys)
        self._on_change()
        try:
            if self._kept and keys:
                self._flight().write(self._kept, every_frame=False)
            elif self._kept:
                self._kept.unlink(missing_ok=True)
        except (InputError, OSError) as error:
            self._outcome.show({"Not kept": f"These key frames end with the viewer. {error}"})

    def _set(self, keys: list[Viewpoint]) -> None:
        self._keys = keys
        self._add.label = f"Add key frame {len(keys) + 1}" if keys else "Add key frame"
        self._play.disabled = self._save.disabled = len(keys) < 2
        for handle in self._drawn:
            handle.remove()
        self._drawn = [self._draw_key(index, key) for index, key in enumerate(keys)]
        if len(keys) > 1:
            cameras = self._flight().cameras(_LINE_POINTS_A_KEY * len(keys))
            cameras += cameras[:1] * self._loop.value
            points = np.array([self._stage.viewpoint(camera).position for camera in cameras])
            segments = np.stack([points[:-1], points[1:]], 1)
            line = self._server.scene.add_line_segments(
                "/path/line", segments, _COLOR, thickness=2, thickness_units="screen"
            )
            self._drawn.append(line)

    def _draw_key(self, index: int, key: Viewpoint) -> viser.SceneNodeHandle:
        width, height = _SIZES[self._size.value]
        handle = add_frustum(self._server, f"/path/{index}", key, width / height, _COLOR)
        handle.on_click(lambda event: self._go_to(event.client, key))
        return handle

    def _toggle_playing(self, client: viser.ClientHandle | None) -> None:
        if self._player is not None and self._player.is_alive():
            self._stop_playing.set()
        elif client is not None and len(self._keys) > 1:
            self._stop_playing.clear()
            arguments = client, self._flight()
            self._player = threading.Thread(target=self._fly, args=arguments, daemon=True)
            self._player.start()

    def _fly(self, client: viser.ClientHandle, flight: Flight) -> None:
        cameras = flight.cameras()
        self._play.label, self._play.icon, self._root.visible = (
            "Stop",
            viser.Icon.PLAYER_STOP,
            False,
        )
        self._on_change()
        started, frame = time.perf_counter(), 0
        while frame < len(cameras) - 1 and client.client_id in self._server.get_clients():
            frame = min(int((time.perf_counter() - started) * FPS), len(cameras) - 1)
            self._go_to(client, self._stage.viewpoint(cameras[frame]))
            if self._stop_playing.wait(1 / FPS):
                break
        self._play.label, self._play.icon, self._root.visible = "Play", viser.Icon.PLAYER_PLAY, True
        self._on_change()

    def _write(self, client: viser.ClientHandle | None) -> None:
        if len(self._keys) < 2:
            return
        path = unused_path(self._folder, "camera-path", ".json")
        try:
            self._flight().write(path)
        except InputError as error:
            self._outcome.tell(client, "Path not saved", str(error), failed=True)
            return
        video = unused_path(self._folder, path.stem, ".mp4")
        command = command_line("splatkit", "render", *self._sources, "--path", path, "--out", video)
        self._outcome.tell(client, "Path saved", f"To film it: {command}")
