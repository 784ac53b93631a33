"""A viser server that only our own web server can reach. By itself, viser answers anybody."""

from __future__ import annotations

import contextlib
import html
import io
import json
import logging
import secrets
import threading
import time
from collections.abc import Awaitable, Iterator
from http import HTTPStatus
from importlib import resources
from typing import Any

import viser
from viser._messages import RunJavascriptMessage
from websockets.asyncio import server as websocket_server
from websockets.http11 import Request, Response

from splatkit.viewer.access import LOOPBACK, NO_SECRET, path_behind
from splatkit.viewer.text import plain
from splatkit.viewer.web_server import FrameSource

_LARGEST_MESSAGE, _SMALLEST_PICTURE = 2**20, 2**11
_starting = threading.Lock()

# Closed tabs drop their connections, which is no news.
_connection_log = logging.getLogger(f"{__name__}.connections")
_connection_log.setLevel(logging.CRITICAL)
# The theme hides the Share button too, but only once the page has connected. Viser's own Reset View
# knows no subject. The warning about a browser without a GPU would mislead, since the scene is not
# drawn there. And while there is news of the server, the state that it last sent is out of date.
_STYLE = """
button:has(.tabler-icon-share, .tabler-icon-home-move), #webgl-software-rendering,
body:has(> #news) [data-fact=State] {display: none}
#news {position: fixed; inset: auto 0 0; z-index: 1000; padding: 0.8em 1.2em; font: 15px sans-serif;
  color: #111; background: #ffd8a8; overflow-wrap: anywhere}
"""
_FAREWELL_SECONDS = 3.0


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

    def say_farewell(self, text: str) -> None:
        """Leave `text` on every page, in place of its attempts to connect again."""
        for client in self.get_clients().values():
            script = f"farewell({json.dumps(plain(text))})"
            client._websock_connection.queue_message(RunJavascriptMessage(script))
            client.flush()
        # Viser drops what it has not sent. A page that has heard hangs up.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.get_clients() and time.monotonic() < deadline:
            time.sleep(0.01)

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
    script = (resources.files(__package__) / "server_page.js").read_text("utf-8")
    head = (
        f"<title>{html.escape(title)} - splatkit</title>"
        f"<script>{script}</script><style>{_STYLE}</style>"
    )
    return page.replace("<title>Viser</title>", head, 1).encode(errors="replace")
