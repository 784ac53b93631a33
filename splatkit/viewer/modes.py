"""Who draws: the browser, from the whole model, or this machine, which sends it pictures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splatkit.core.errors import InputError, log
from splatkit.core.sizes import format_size
from splatkit.viewer.exhibits import Exhibit, models_of

Mode = Literal["browser", "server"]
_BROWSER_METHODS = ("splats", "elastic", "dynamic")
_MOST_IN_BROWSER = 12_000_000  # About 2 GB of the browser's GPU memory.
_LARGEST_REMOTE_DOWNLOAD = 500e6


@dataclass(frozen=True)
class Choice:
    mode: Mode
    reason: str

    def __str__(self) -> str:
        where = "in the browser" if self.mode == "browser" else "on the server"
        return f"Drawing {where}, {self.reason}."


def choose_mode(exhibits: Sequence[Exhibit], asked: Mode | None, is_remote: bool) -> Choice:
    """`is_remote` says that the browser is probably on another machine."""
    browser_only = [exhibit for exhibit in exhibits if exhibit.model is None]
    models = models_of(exhibits)
    if asked == "server" and not models:
        raise InputError("--mode server", "needs a splat model", "Pass one, or leave out --mode")
    obstacle = _obstacle(exhibits, is_remote) if models else None
    if asked:
        choice = Choice(asked, "as --mode asks")
        if obstacle and asked == "browser":
            log.warning(f"The server would suit better, since {obstacle}.")
    elif obstacle:
        choice = Choice("server", f"since {obstacle}; --mode browser overrides this")
    elif models:
        count = sum(map(len, models))
        choice = Choice(
            "browser", f"since it can hold {count:,} Gaussians; --mode server overrides this"
        )
    else:
        choice = Choice("browser", "since there is no splat model for the server to draw")
    if choice.mode == "server" and browser_only:
        names = ", ".join(exhibit.name for exhibit in browser_only)
        log.warning(f"Leaving out {names}: only the browser shows meshes and ONNX graphs.")
    return choice


def _obstacle(exhibits: Sequence[Exhibit], is_remote: bool) -> str | None:
    models = models_of(exhibits)
    for model in models:
        if model.method not in _BROWSER_METHODS:
            return f"the browser cannot draw all of what the method {model.method} learns"
    if (count := sum(map(len, models))) > _MOST_IN_BROWSER:
        return f"{count:,} Gaussians are too many for most browsers"
    size = sum(exhibit.download_bytes for exhibit in exhibits)
    if is_remote and size > _LARGEST_REMOTE_DOWNLOAD:
        return f"a browser on another machine would first download {format_size(size)}"
    return None
