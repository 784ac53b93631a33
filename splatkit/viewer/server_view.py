"""The page whose pictures our kernels draw. Whoever owns the model calls `serve` to draw them."""

from __future__ import annotations

import queue
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import viser

from splatkit.core.errors import InputError
from splatkit.core.terminal import command_line
from splatkit.exporting.paths import cameras_to_frame
from splatkit.kernels.failures import plain_failure
from splatkit.methods.drawing import Renderer
from splatkit.scenes import Scene, View
from splatkit.viewer.frusta import Frusta
from splatkit.viewer.guarded_viser import GuardedViser
from splatkit.viewer.key_frames import KeyFrames
from splatkit.viewer.photos import Album
from splatkit.viewer.stage import Stage, Viewpoint
from splatkit.viewer.tab import LAYERS, REST_SECONDS, Memory, Need, Tab, fulfil
from splatkit.viewer.text import brief, fact_table, tell

_HELP = "Drag to orbit, right-drag to pan, scroll to zoom. W A S D Q E fly. Shift-click to focus."
_MOST_REMEMBERED = 100


class ServerView:
    """The model is touched only by the thread that calls this class.

    Args:
        sources: what `splatkit view` and `splatkit render` call the models. Paths and exports go
            into the first, if that is a folder.

    Attributes:
        renderer: is asked anew for each picture, since training replaces a model's tensors.
        farewell: what the pages are left with when this closes.
        revision: the owner changes it whenever the model has changed.
    """

    def __init__(
        self,
        renderer: Callable[[], Renderer],
        sources: Sequence[Path],
        scene: Scene | None = None,
        held_out: Sequence[View] = (),
    ) -> None:
        self._stage = stage = Stage(renderer().framing(cameras_to_frame(scene)))
        self.renderer, self.revision = renderer, 0
        # The folder of a single file may be anybody's, such as a download folder or a data set.
        self.folder = sources[0] if sources[0].is_dir() else Path.cwd()
        self.again = f"To look around again: {command_line('splatkit', 'view', *sources)}"
        self.farewell = f"The viewer was stopped. {self.again}"
        self._layers = [*LAYERS, *renderer().extra_views()]
        self._album = album = Album(scene, held_out) if scene else None
        self._tokens: dict[int, str] = {}
        self._memories: dict[str, Memory] = {}
        self._tabs: dict[int, Tab] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._changed = threading.Event()
        self._senders = ThreadPoolExecutor(2, "viewer frames")
        self._last_failure = ""

        self.server = server = GuardedViser(sources[0].name or sources[0].resolve().name)
        server.scene.configure_default_lights(enabled=False, cast_shadow=False)
        server.scene.configure_environment_map(None)
        server.gui.main_panel.dock_right()
        self._facts = server.gui.add_html("", order=-1)
        self._key_frames = KeyFrames(server, stage, self.folder, sources, self._go_to, self._redraw)
        self._frusta = (
            Frusta(server, stage, album, self._look_through, self._redraw) if album else None
        )
        server.gui.add_html(fact_table({"Controls": _HELP}), order=9)

        @server.on_client_disconnect
        async def _(client: viser.ClientHandle) -> None:
            if tab := self._tabs.pop(client.client_id, None):
                tab.is_open = False
                self._memories[self._tokens.pop(client.client_id)] = tab.memory()
            if len(self._memories) > _MOST_REMEMBERED:
                del self._memories[next(iter(self._memories))]

        @server.on_client_connect
        def _(client: viser.ClientHandle) -> None:
            token = None
            with suppress(RuntimeError):  # The page has gone, or its browser stores nothing.
                token = client.local_storage.get_item("tab")
            server.get_event_loop().call_soon_threadsafe(self._open_tab, client, token)

    @property
    def tabs(self) -> list[Tab]:
        return list(self._tabs.values())

    def show_facts(self, facts: Mapping[str, object]) -> None:
        self._facts.content = fact_table(facts)

    def take_cameras_of(self, scene: Scene) -> None:
        """The same photos, with the poses that training has refined."""
        if self._album:
            self._album.take_cameras_of(scene)
        for photos in (tab.photos for tab in self.tabs):
            if photos and photos.name and photos.is_looking:
                photos.look_through(photos.name)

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
                picture = fulfil(wish, self.renderer(), camera)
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

    def __enter__(self) -> ServerView:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._key_frames.close()
        if self._frusta:
            self._frusta.close()
        self._senders.shutdown()
        self.server.say_farewell(self.farewell if error is None else _last_words(error))
        self.server.stop()

    def _open_tab(self, client: viser.ClientHandle, token: str | None) -> None:
        """`token` is that of the page's last connection, whose end may not have been noticed."""
        if client.client_id not in self.server.get_clients():
            return
        still_open = (tab for key, tab in self._tabs.items() if self._tokens[key] == token)
        memory = next((tab.memory() for tab in still_open), self._memories.get(token or ""))
        self._tokens[client.client_id] = secrets.token_hex(8)
        client.local_storage.set_item("tab", self._tokens[client.client_id])
        self._tabs[client.client_id] = Tab(
            client, self._stage, self._layers, self._album, memory, self._shows_overlays, self.wake
        )
        self.wake()

    def _shows_overlays(self) -> bool:
        return self._key_frames.is_shown or bool(self._frusta and self._frusta.is_shown)

    def _redraw(self) -> None:
        for tab in self.tabs:
            tab.update()

    def _go_to(self, client: viser.ClientHandle, viewpoint: Viewpoint) -> None:
        if tab := self._tabs.get(client.client_id):
            tab.go_to(viewpoint)

    def _look_through(self, client: viser.ClientHandle, name: str) -> None:
        if (tab := self._tabs.get(client.client_id)) and tab.photos:
            tab.photos.look_through(name)

    def _report(self, tab: Tab, error: Exception) -> None:
        """A picture that does not fit in memory must not end a training run."""
        cause = brief(error)
        if cause[:20] != self._last_failure:
            self._last_failure = cause[:20]
            message = f"The viewer cannot draw this view ({cause}). Try a lower resolution."
            tell(tab.client, "No picture", message, failed=True)


def _last_words(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "splatkit was interrupted."
    cause = str(error) if isinstance(error, InputError) else plain_failure(error)
    return f"splatkit has failed. {cause or 'Its terminal says why.'}"
