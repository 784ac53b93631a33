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
_SECONDS_BETWEEN_REPORTS = 10


def printable(text: str) -> str:
    """Names come from users' files, so their control characters must not reach a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def command_line(*words: object) -> str:
    """A command that can be pasted into a shell, whatever is in its words."""
    texts = [str(word) for word in words]
    return printable(
        subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)
    )


def reporting(items: Sequence[Item], doing: str) -> Iterator[Item]:
    """The items, with a line in the log now and then, such as `Drawing frame 40 of 240`."""
    reported = time.monotonic()
    for index, item in enumerate(items):
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            log.info(f"{doing} {index + 1:,} of {len(items):,}")
            reported = time.monotonic()
        yield item
