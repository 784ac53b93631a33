"""A viser server that only our own web server can reach. By itself, viser answers anybody."""

from __future__ import annotations

import contextlib
import html
import io
import logging
import secrets
import threading
from collections.abc import Awaitable, Iterator
from http import HTTPStatus
from importlib import resources
from typing import Any

import viser
from websockets.asyncio import server as websocket_server
from websockets.http11 import Request, Response

from splatkit.viewer.access import LOOPBACK, NO_SECRET, path_behind
from splatkit.viewer.web_server import FrameSource

_LARGEST_MESSAGE, _SMALLEST_PICTURE = 2**20, 2**11
_starting = threading.Lock()

# Closed tabs drop their connections, which is no news.
_connection_log = logging.getLogger(f"{__name__}.connections")
_connection_log.setLevel(logging.CRITICAL)
# The page would take the address of another server, or of a recording, from its URL. And after a
# slow drag it would lower its own resolution, and so that of every sharp picture.
_FIXED_URL = "history.replaceState(null, '', `?fixedDpr=${devicePixelRatio}`);"

# The page redraws once a second, and without pause for a while after any message. In a browser
# without a GPU that takes cores from training, so there both slow down unless somebody is using it.
_THRIFTY_FRAMES = """{
  const [request, cancel, repeat] = [requestAnimationFrame, cancelAnimationFrame, setInterval];
  let usedAt = -Infinity;
  for (const type of ["pointermove", "click", "wheel", "keydown"])
    addEventListener(type, () => { usedAt = performance.now() }, true);
  const isIdle = () =>
    performance.now() > usedAt + 3000 && document.getElementById("webgl-software-rendering");
  window.requestAnimationFrame = (draw) =>
    isIdle() ? -setTimeout(() => draw(performance.now()), 250) : request(draw);
  window.cancelAnimationFrame = (id) => (id < 0 ? clearTimeout(-id) : cancel(id));
  window.setInterval = (tick, period, ...rest) => {
    let count = 0;
    const thinned = () => (++count % 10 && isIdle() ? undefined : tick(...rest));
    return period === 1000 ? repeat(thinned, period) : repeat(tick, period, ...rest);
  };
}"""

# The theme hides the Share button too, but only once the page has connected. The warning about
# a browser without a GPU would mislead, since the scene is not drawn there.
_STYLE = "button:has(.tabler-icon-share), #webgl-software-rendering {display: none}"


class GuardedViser(viser.ViserServer):
    def __init__(self, title: str) -> None:
        self._secret = secrets.token_hex()
        options = {
            "process_request": self._check,
            "create_connection": _PacedConnection,
            "max_size": _LARGEST_MESSAGE,
            "logger": _connection_log,
            "close_timeout": 0.5,
        }
        with _starting, _serving_with(options) as calls, _without_banners():
            super().__init__(host=LOOPBACK, port=0, label="splatkit", verbose=False)
        if not calls:
            self.stop()
            raise RuntimeError(f"viser {viser.__version__} starts its server in an unknown way")
        self.frame_source = FrameSource(viser_page(title), self.get_port(), self._secret)
        self.gui.configure_theme(
            dark_mode=True, show_logo=False, show_share_button=False, brand_color=(255, 140, 60)
        )

    def request_share_url(self, verbose: bool = True) -> None:
        """A page can ask for this even without the button. It would open a tunnel to a relay."""

    def stop(self) -> None:
        with _without_banners():
            super().stop()

    def _check(self, connection: _PacedConnection, request: Request) -> Response | None:
        if path_behind(self._secret, request.path) == "":
            return None
        return connection.respond(HTTPStatus.FORBIDDEN, NO_SECRET)


class _PacedConnection(websocket_server.ServerConnection):
    """Has at most two pictures under way.

    Sockets and SSH would queue seconds' worth on a slow link. Viser's own queue keeps the newest.
    """

    _receipt: Awaitable[float] | None = None

    async def send(self, message: Any, *arguments: Any, **options: Any) -> None:
        await super().send(message, *arguments, **options)
        if len(message) >= _SMALLEST_PICTURE:
            earlier, self._receipt = self._receipt, await self.ping()
            if earlier is not None:
                await earlier


@contextlib.contextmanager
def _serving_with(options: dict[str, Any]) -> Iterator[list[object]]:
    """Viser has no way to pass options to `websockets`, so its one call is caught on the way."""
    serve = websocket_server.serve
    calls: list[object] = []

    def serve_guarded(*arguments: Any, **viser_options: Any) -> Any:
        calls.append(arguments)
        return serve(*arguments, **(viser_options | options))

    vars(websocket_server)["serve"] = serve_guarded
    try:
        yield calls
    finally:
        vars(websocket_server)["serve"] = serve


def _without_banners() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(io.StringIO())


def viser_page(title: str) -> bytes:
    page = (resources.files(viser) / "client" / "build" / "index.html").read_text("utf-8")
    head = (
        f"<title>{html.escape(title)} - splatkit</title>"
        f"<script>{_FIXED_URL}{_THRIFTY_FRAMES}</script><style>{_STYLE}</style>"
    )
    return page.replace("<title>Viser</title>", head, 1).encode(errors="replace")
