"""The page whose pictures our kernels draw. Whoever owns the model calls `serve` to draw them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import viser

from splatkit.core.errors import InputError
from splatkit.methods.drawing import Renderer
from splatkit.scenes import Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.viewer.export_button import tell
from splatkit.viewer.frusta import OVERLAY_NEAR, Frusta
from splatkit.viewer.guarded_viser import GuardedViser
from splatkit.viewer.key_frames import KeyFrames
from splatkit.viewer.stage import Stage, Viewpoint
from splatkit.viewer.tab import LAYERS, REST_SECONDS, Need, Tab, draw
from splatkit.viewer.text import brief, fact_table

_HELP = "Drag to orbit, right-drag to pan, scroll to zoom. W A S D Q E fly. Shift-click to focus."


class ServerView:
    """The model is touched only by the thread that calls this class.

    Args:
        renderer: is asked anew for each picture, since training replaces a model's tensors.
        folder: where camera paths go.
        source: what `splatkit render` calls the model.

    Attributes:
        revision: the owner changes it whenever the model has changed.
    """

    def __init__(
        self,
        renderer: Callable[[], Renderer],
        *,
        name: str,
        folder: Path,
        source: Path,
        scene: Scene | None = None,
        held_out: Sequence[View] = (),
    ) -> None:
        cameras = [world_camera(scene, view) for view in scene.views] if scene else []
        self._stage = stage = Stage(renderer().framing(cameras))
        self._renderer, self.revision = renderer, 0
        layers = [*LAYERS, *renderer().extra_views()]
        self._tabs: dict[int, Tab] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._changed = threading.Event()
        self._senders = ThreadPoolExecutor(2, "viewer frames")
        self._last_failure = ""

        self.server = server = GuardedViser(name)
        server.scene.configure_default_lights(enabled=False, cast_shadow=False)
        server.scene.configure_environment_map(None)
        server.gui.main_panel.dock_right()
        start = server.initial_camera
        start.position, start.look_at = np.array(stage.home.position), (0, 0, 0)
        start.fov, start.near = stage.home.fov, OVERLAY_NEAR
        self._facts = server.gui.add_html("", order=-1)
        self._key_frames = KeyFrames(server, stage, folder, source, self._go_to, self._redraw)
        self._frusta = scene and Frusta(server, stage, scene, held_out, self._go_to, self._redraw)
        server.gui.add_html(fact_table({"Controls": _HELP}), order=9)

        @server.on_client_disconnect
        async def _(client: viser.ClientHandle) -> None:
            if tab := self._tabs.pop(client.client_id, None):
                tab.is_open = False

        @server.on_client_connect
        async def _(client: viser.ClientHandle) -> None:
            self._tabs[client.client_id] = Tab(
                client, stage, layers, self._shows_overlays, self.wake
            )
            self.wake()

    @property
    def tabs(self) -> list[Tab]:
        return list(self._tabs.values())

    def show_facts(self, facts: Mapping[str, object]) -> None:
        self._facts.content = fact_table(facts)

    def on_click(
        self, button: viser.GuiButtonHandle, job: Callable[[viser.ClientHandle | None], None]
    ) -> None:
        """Have `job` run by the model's owner, when it next calls `run_jobs`."""

        @button.on_click
        async def _(event: viser.GuiEvent) -> None:
            self._jobs.put(lambda: job(event.client))
            self.wake()

    def run_jobs(self) -> None:
        while not self._jobs.empty():
            self._jobs.get()()

    def is_in_use(self) -> bool:
        """Whether somebody is moving, or waiting for a picture of something that they changed."""
        now = time.perf_counter()
        return any(
            tab.pacer.is_moving(now) or tab.pacer.need(self.revision, now) in ("quick", "sharp")
            for tab in self.tabs
        )

    def draw_next(self, needs: Sequence[Need]) -> Tab | None:
        """Draw for the tab that has waited longest with one of `needs`, if any has."""
        started = time.perf_counter()
        for tab in sorted(self.tabs, key=lambda tab: tab.pacer.drawn_at):
            need = tab.pacer.need(self.revision, started)
            if need is None or need not in needs or tab.is_sending:
                continue
            wish = tab.pacer.wanted
            try:
                camera = self._stage.camera(wish.viewpoint, *tab.pacer.size(wish, need))
                picture = draw(self._renderer(), camera, wish.layer)
            except (InputError, MemoryError, RuntimeError) as error:
                self._report(tab, error)
            else:
                tab.is_sending = True
                self._senders.submit(tab.send, picture, wish, need)
            tab.pacer.drew(wish, need, self.revision, started, time.perf_counter())
            return tab
        return None

    def serve(self, needs: Sequence[Need] = ("quick", "sharp", "refresh")) -> None:
        """Run the jobs and draw one picture; with none to draw, wait a moment for news."""
        self._changed.clear()
        self.run_jobs()
        if self.draw_next(needs) is None:
            self._changed.wait(REST_SECONDS / 10 if self.is_in_use() else REST_SECONDS)

    def wake(self) -> None:
        self._changed.set()

    def finish_sending(self) -> None:
        while any(tab.is_sending for tab in self.tabs):
            time.sleep(0.005)

    def close(self) -> None:
        self._key_frames.close()
        if self._frusta:
            self._frusta.close()
        self._senders.shutdown()
        if self._tabs:  # Viser drops what it has not sent, and cannot say when it has.
            self.server.flush()
            time.sleep(0.1)
        self.server.stop()

    def _shows_overlays(self) -> bool:
        return self._key_frames.is_shown or bool(self._frusta and self._frusta.is_shown)

    def _redraw(self) -> None:
        for tab in self.tabs:
            tab.update()

    def _go_to(self, client: viser.ClientHandle, viewpoint: Viewpoint) -> None:
        if tab := self._tabs.get(client.client_id):
            tab.go_to(viewpoint)

    def _report(self, tab: Tab, error: Exception) -> None:
        """A picture that does not fit in memory must not end a training run."""
        cause = brief(error)
        if cause[:20] != self._last_failure:
            self._last_failure = cause[:20]
            message = f"The viewer cannot draw this view ({cause}). Try a lower resolution."
            tell(tab.client, "No picture", message, failed=True)
