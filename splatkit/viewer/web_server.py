"""The viewer's one port: the files that it was given, and the way through to the server view."""

from __future__ import annotations

import io
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Protocol
from urllib.parse import unquote

from splatkit.core.errors import InputError
from splatkit.viewer.access import LOOPBACK, NO_SECRET, Listener, is_borrowed, path_behind, refusal

SERVER_VIEW_PATH = "/server/"
USERS_FILES = "/files/"
_LARGEST_BODY = 1 << 19  # A survey must also fit in the header of a PLY.
Finder = Callable[[str], Path | bytes | None]
# The system's own table is not asked: on Windows it can call JavaScript plain text.
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".jpg": "image/jpeg",
    ".json": "application/json",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
    ".wasm": "application/wasm",
}
_POLICY = "Content-Security-Policy"
_HEADERS = {
    "Cache-Control": "no-store",
    "Connection": "close",
    # Whatever a model or a URL asks a page to fetch, the browser keeps it to this server.
    _POLICY: (
        "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
        "script-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
        "frame-ancestors 'none'; form-action 'none'; base-uri 'none'; "
        "connect-src 'self' data: blob:"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class FrameSource:
    """The server view's page, and the private port and the secret of its websocket."""

    page: bytes
    port: int
    secret: str = field(repr=False)


class Store(Protocol):
    """Both answer with JSON, or raise an InputError."""

    def read(self) -> bytes: ...
    def write(self, body: bytes) -> bytes: ...


class WebServer(ThreadingHTTPServer):
    """Answers on `listener`, from other threads, until closed. `bound_host` is the user's --host.

    Attributes:
        find: the content under a URL path, less the listener's secret. Nothing else is ever
            read. Where it has no page, `/` leads to the server view.
        other_sites: those that the page may fetch from too, as `https://HOST`.
        stores: by URL path, what a page may also write to.
        frames_wanted: set once somebody asks for the server view, who then waits for `offer`.
    """

    def __init__(self, listener: Listener, bound_host: str, find: Finder = lambda _: None) -> None:
        super().__init__((LOOPBACK, 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.bound_host, self.find = listener, bound_host, find
        self.secret, self.other_sites = listener.secret, list[str]()
        self.stores: Mapping[str, Store] = {}
        self.frames_wanted, self._offered = threading.Event(), threading.Event()
        self._frames: FrameSource | str = ""
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def offer(self, frames: FrameSource | str) -> None:
        """Start answering for the server view. A text says why there is none."""
        self._frames = frames
        self._offered.set()

    def frames(self) -> FrameSource | str:
        self.frames_wanted.set()
        self._offered.wait()
        return self._frames

    def server_close(self) -> None:
        self.offer("The viewer has stopped.")
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):  # A tab was closed, or a link went down.
            self.handle_one_request()

    def log_message(self, *_: Any, **__: Any) -> None:
        """The terminal belongs to the command."""

    def do_GET(self) -> None:
        behind = path_behind(self.server.secret, self.path)
        path = "/index.html" if behind == "/" else unquote(behind or "", errors="surrogateescape")
        if reason := NO_SECRET if behind is None else self._refusal():
            self._say(HTTPStatus.FORBIDDEN, reason)
        elif not path:  # The page's own links are relative, so they need the slash.
            self._say(HTTPStatus.FOUND, "", Location=f"{self.server.secret}/")
        elif store := self.server.stores.get(path):
            self._send_answer(store.read)
        elif (content := self.server.find(path)) is not None:
            self._send_file(path, content)
        elif path == SERVER_VIEW_PATH or f"{path}/" == SERVER_VIEW_PATH:
            self._send_server_view()
        elif path == "/index.html":
            self._say(HTTPStatus.FOUND, "", Location=SERVER_VIEW_PATH.lstrip("/"))
        else:
            self._say(HTTPStatus.NOT_FOUND, "There is no such page.")

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        behind, size = path_behind(self.server.secret, self.path), self.headers["Content-Length"]
        if reason := NO_SECRET if behind is None else self._refusal():
            self._say(HTTPStatus.FORBIDDEN, reason)
        elif (store := self.server.stores.get(behind or "")) is None:
            self._say(HTTPStatus.METHOD_NOT_ALLOWED, "That cannot be written.", Allow="GET, HEAD")
        elif not (re.fullmatch("[0-9]{1,9}", size or "") and int(size) <= _LARGEST_BODY):
            self._say(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "That is too much to keep.")
        else:
            self._send_answer(lambda: store.write(self.rfile.read(int(size))))

    def _send_answer(self, answer: Callable[[], bytes]) -> None:
        try:
            self._send(HTTPStatus.OK, ".json", io.BytesIO(answer()))
        except InputError as error:
            self._say(HTTPStatus.CONFLICT, str(error))

    def _refusal(self) -> str | None:
        host, origin, site, mode = (
            ", ".join(self.headers.get_all(name, [])) if name in self.headers else None
            for name in ("Host", "Origin", "Sec-Fetch-Site", "Sec-Fetch-Mode")
        )
        reason = refusal(host, origin, self.server.bound_host)
        return reason or ("Another site's page asks for this." if is_borrowed(site, mode) else None)

    def _send_file(self, path: str, content: Path | bytes) -> None:
        try:
            file = content.open("rb") if isinstance(content, Path) else io.BytesIO(content)
        except OSError as error:
            self._say(HTTPStatus.NOT_FOUND, f"The file cannot be read ({error.strerror}).")
            return
        # A user's file is data whatever it is called. As a page, it could press the buttons.
        suffix = "" if path.startswith(USERS_FILES) else PurePosixPath(path).suffix
        with file:
            self._send(HTTPStatus.OK, suffix, file)

    def _send_server_view(self) -> None:
        frames = self.server.frames()
        if isinstance(frames, str):
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, frames)
        elif self.headers.get("Upgrade", "").lower() == "websocket":
            self._relay(frames)
        else:
            self._send(HTTPStatus.OK, ".html", io.BytesIO(frames.page))

    def _say(self, status: HTTPStatus, text: str, **headers: str) -> None:
        self._send(status, ".txt", io.BytesIO(text.encode(errors="backslashreplace")), **headers)

    def _send(self, status: HTTPStatus, suffix: str, body: BinaryIO, **headers: str) -> None:
        size = body.seek(0, os.SEEK_END)
        body.seek(0)
        self.send_response(status)
        media_type = _MEDIA_TYPES.get(suffix, "application/octet-stream")
        headers |= {"Content-Type": media_type, "Content-Length": str(size)}
        headers[_POLICY] = " ".join([_HEADERS[_POLICY], *self.server.other_sites])
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if size and self.command != "HEAD":
            self.connection.sendfile(body, 0, size)

    def _relay(self, frames: FrameSource) -> None:
        lines = [f"GET /{frames.secret} HTTP/1.1", f"Host: {LOOPBACK}"]
        lines += ["Connection: Upgrade", "Upgrade: websocket"]
        for name, value in self.headers.items():
            if name.lower().startswith("sec-websocket-"):
                lines.append(f"{name}: {' '.join(value.split())}")
        with socket.create_connection((LOOPBACK, frames.port)) as inner:
            inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            inner.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))
            self.connection.settimeout(None)
            inward = threading.Thread(target=_pump, args=(self.connection, inner), daemon=True)
            inward.start()
            _pump(inner, self.connection)
            inward.join()


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while block := source.recv(1 << 18):
            target.sendall(block)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
