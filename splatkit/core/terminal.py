"""What a terminal shows: users' text made safe to print and paste, and how far a job is."""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from splatkit.core.errors import log

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
Item = TypeVar("Item")
_SECONDS_BETWEEN_REPORTS = 5


def printable(text: str) -> str:
    """Names come from users' files, so their control characters must not reach a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def command_line(*words: object) -> str:
    """A command that can be pasted into a shell, whatever is in its words."""
    texts = [str(word) for word in words]
    return printable(
        subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)
    )


class Progress:
    """Logs a count now and then, such as `Drawing frame: 40 of 240`."""

    def __init__(self, task: str, total: int) -> None:
        self._task, self._total, self._done = task, total, 0
        self._reported = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            share = f" of {self._total:,}" if self._done <= self._total else ""
            log.info(f"{self._task}: {self._done:,}{share}")


def reporting(items: Sequence[Item], task: str) -> Iterator[Item]:
    progress = Progress(task, len(items))
    for item in items:
        progress.advance()
        yield item
