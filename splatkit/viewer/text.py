"""Putting words on the page. Names come from users' files, so they are never markup."""

from __future__ import annotations

import html
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from splatkit.core.errors import log

if TYPE_CHECKING:
    import viser

_NAME_STYLE = "opacity: 0.65; width: 7.25em; vertical-align: top"


def plain(text: object) -> str:
    """A file name may hold bytes that are no Unicode, and one such would end every connection."""
    return str(text).encode(errors="backslashreplace").decode()


def brief(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200] or "memory ran out"


def fact_table(facts: Mapping[str, object]) -> str:
    rows = "".join(
        f'<tr data-fact="{html.escape(name)}"><td style="{_NAME_STYLE}">{html.escape(name)}</td>'
        f'<td style="overflow-wrap: anywhere">{html.escape(plain(value))}</td></tr>'
        for name, value in facts.items()
    )
    style = "font-size: 0.8em; margin: 0 0.8em 0.6em; font-variant-numeric: tabular-nums"
    return f'<table class="facts" style="{style}">{rows}</table>' if rows else ""


def tell(client: viser.ClientHandle | None, title: str, body: str, failed: bool = False) -> None:
    """In the terminal, and in a notice on one page. Only that of a failure stays."""
    (log.warning if failed else log.info)(body)
    if client is not None:
        seconds, color = (None, (224, 49, 49)) if failed else (10.0, None)
        client.add_notification(title, plain(body), auto_close_seconds=seconds, color=color)


class Outcome:
    """How a button's work goes and ended. It stays under the button, for every tab."""

    def __init__(self, gui: viser.GuiApi) -> None:
        self._line = gui.add_html("")

    def show(self, facts: Mapping[str, object]) -> None:
        self._line.content = fact_table(facts)

    def tell(
        self, client: viser.ClientHandle | None, title: str, body: str, failed: bool = False
    ) -> None:
        self.show({title: body})
        tell(client, title, body, failed)


@contextmanager
def overhearing(listener: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Hands `listener` what the terminal is told, which somebody at the page may not see."""

    def overhear(record: logging.LogRecord) -> bool:
        listener(record)
        return True

    log.addFilter(overhear)
    try:
        yield
    finally:
        log.removeFilter(overhear)
