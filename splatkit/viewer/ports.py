"""Opening the one port that a viewer listens on, and saying how to reach it."""

import atexit
import errno
import os
import secrets
import socket
import stat
import sys
import tempfile
import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

from splatkit.core.errors import InputError, log
from splatkit.viewer.access import LOOPBACK, is_loopback

DEFAULT_PORT = 8080
_LAST_PORT = 65_535
_MOST_TRIES = 200
_EVERY_ADDRESS = ("0.0.0.0", "::")
_BROWSER_START_SECONDS = 60
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class Listener(socket.socket):
    """A listening socket, and the secret that each request to it must begin with."""

    def __init__(self, listening: socket.socket) -> None:
        super().__init__(fileno=listening.detach())
        self.secret = secrets.token_hex(16)


def listen(host: str, port: int) -> Listener:
    """A socket listening on `port`, or on the next free one. Port 0 is any free one."""
    if not 0 <= port <= _LAST_PORT:
        raise InputError("--port", f"is {port}", f"Choose a number from 0 to {_LAST_PORT}")
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    remedy = "Pass an address of this machine, or 0.0.0.0 for all of them"
    if not host:  # The system would take it for every address.
        raise InputError("--host", "is empty", remedy)
    last = min(port + _MOST_TRIES - 1, _LAST_PORT)
    for attempt in range(port, last + 1):
        try:
            listener = socket.create_server((host, attempt), family=family)
        except (OSError, TypeError, ValueError) as error:
            # Windows says EACCES of the ports that it reserves.
            if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
                continue
            raise InputError("--host", f"{host!r} cannot be listened on", remedy) from error
        if attempt != port:
            log.info(f"Port {port} is not free, so the viewer takes {attempt}.")
        return Listener(listener)
    raise InputError("--port", f"none of {port} to {last} is free", "Choose another, or 0 for any")


def address_of(listener: Listener) -> str:
    """What to open in a browser on this machine."""
    host, port = listener.getsockname()[:2]
    # Not "localhost": that is ::1 as well, where somebody else may listen on the same port.
    name = LOOPBACK if host == "0.0.0.0" else "::1" if host == "::" else host
    return f"http://{f'[{name}]' if ':' in name else name}:{port}/{listener.secret}/"


def is_remote(listener: Listener) -> bool:
    """Whether the browser is probably on another machine."""
    return "SSH_CONNECTION" in os.environ or not is_loopback(listener.getsockname()[0])


def open_browser(listener: Listener) -> None:
    """Only for somebody at this machine's screen. Without one, a text browser would start."""
    has_screen = sys.platform in ("win32", "darwin") or {"DISPLAY", "WAYLAND_DISPLAY"} & {
        *os.environ
    }
    if has_screen and sys.stdout.isatty() and "SSH_CONNECTION" not in os.environ:
        threading.Thread(target=_open_privately, args=(address_of(listener),), daemon=True).start()


def _open_privately(address: str) -> None:
    """Every user can read a browser's command line, so it gets a private file that leads on."""
    with suppress(OSError, RuntimeError):
        # Sandboxed browsers read neither the temporary folder nor hidden ones.
        descriptor, name = tempfile.mkstemp(".html", "splatkit-view-", Path.home())
        page = Path(name)
        atexit.register(page.unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(f'<meta http-equiv="refresh" content="0; url={address}">')
        webbrowser.open(page.as_uri())
        time.sleep(_BROWSER_START_SECONDS)
        page.unlink()


def announce(listener: Listener) -> None:
    host, port = listener.getsockname()[:2]
    _close_output_to_others()
    print(f"Open {address_of(listener)}", flush=True)
    if not is_loopback(host):
        if host in _EVERY_ADDRESS:
            log.info(f"From another computer, put {socket.gethostname()} in the address's place.")
        log.warning("The link's secret crosses the network unencrypted. SSH forwarding hides it.")
    elif "SSH_CONNECTION" in os.environ:
        target = f"[{host}]" if ":" in host else host
        forward = f"ssh -N -L {port}:{target}:{port} {socket.gethostname()}"
        log.info(f"From your own computer, first run: {forward}")


def _close_output_to_others() -> None:
    """A batch job's output is a file that all can read, and it is about to hold the secret."""
    with suppress(OSError, ValueError):
        mode = os.fstat(sys.stdout.fileno()).st_mode
        if os.name == "posix" and stat.S_ISREG(mode) and mode & _OTHERS:
            os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & ~_OTHERS)
            log.info("The output file gets the link's secret, so only you can read it from now on.")
