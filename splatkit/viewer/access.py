"""Which requests the viewer's servers answer.

Any program on the machine can reach a local port, so every path begins with a secret. A cookie
would not do: browsers send it to the servers on all of a host's ports.

Any page open in the user's browser can send requests too. It then either names its own site in
`Origin`, or, having pointed its own domain at this machine, in `Host`.
"""

import ipaddress
import re
import secrets
import socket

LOOPBACK = "127.0.0.1"
NO_SECRET = "Open the whole link that splatkit printed. It is new at each start."
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::([0-9]{1,5}))?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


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
