"""The one port that a viewer listens on: opening it, saying how to reach it, and whom it answers.

Any program on the machine can reach a local port, so every path begins with a secret. A cookie
would not do: browsers send it to the servers on all of a host's ports.

Any page open in the user's browser can send requests too. It then either names its own site in
`Origin`, or, having pointed its own domain at this machine, in `Host`.
"""

import atexit
import errno
import ipaddress
import os
import re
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

LOOPBACK = "127.0.0.1"
NO_SECRET = "Open the whole link that splatkit printed. It is new at each start."
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::([0-9]{1,5}))?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
DEFAULT_PORT = 8080
_LAST_PORT = 65_535
_MOST_TRIES = 200
_EVERY_ADDRESS = ("0.0.0.0", "::")
_BROWSER_START_SECONDS = 60
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def path_behind(secret: str, target: str) -> str | None:
    """What follows "/SECRET" in a request's target, less the query. None without the secret."""
    given, slash, rest = target.partition("?")[0].removeprefix("/").partition("/")
    is_known = secrets.compare_digest(given.encode(errors="replace"), secret.encode())
    return slash + rest if is_known else None


def refusal(host_header: str | None, origin_header: str | None, bound_host: str) -> str | None:
    """Why a request to a server that listens on `bound_host` is refused, or None if it is not.

    The server's own port plays no part, since a forwarded port may have any number.
    """
    host = _name_and_port(host_header or "")
    if host is None:
        return "The request names no valid Host."
    if not _is_own_name(host[0], bound_host.lower().strip("[]").rstrip(".")):
        return (
            "The viewer does not answer under this host name. Open it as localhost, through a "
            "forwarded port if need be, or pass the name as --host."
        )
    if origin_header is not None and not _is_same_site(origin_header, host):
        return "The request comes from another site's page."
    return None


def is_borrowed(fetch_site: str | None, fetch_mode: str | None) -> bool:
    """Whether another site's page loads this as its script or image, which sends no Origin."""
    return fetch_site in ("cross-site", "same-site") and fetch_mode != "navigate"


def is_loopback(host: str) -> bool:
    """Whether only this machine can be meant by the name or address `host`."""
    address = _address(host)
    if address is None:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_own_name(name: str, bound_host: str) -> bool:
    if is_loopback(name) or name == bound_host:
        return True
    if is_loopback(bound_host):
        return False
    # Unlike a domain, an address cannot be pointed at this machine by somebody else.
    machine = socket.gethostname().lower()
    short = machine.partition(".")[0]
    return _address(name) is not None or name in (machine, short, f"{short}.local")


def _is_same_site(origin: str, host: tuple[str, int | None]) -> bool:
    scheme, _, authority = origin.strip().lower().partition("://")
    site, usual = _name_and_port(authority), _DEFAULT_PORTS.get(scheme)
    if site is None or usual is None:
        return False
    return (site[0], site[1] or usual) == (host[0], host[1] or usual)


def _name_and_port(authority: str) -> tuple[str, int | None] | None:
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    if match is None:
        return None
    return (match[1] or match[2]).rstrip("."), int(match[3]) if match[3] else None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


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
