"""Users' text, made safe to print and to paste."""

import re
import shlex
import subprocess
import sys

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names come from users' files, so their control characters must not reach a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def command_line(*words: object) -> str:
    """A command that can be pasted into a shell, whatever is in its words."""
    texts = [str(word) for word in words]
    return printable(
        subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)
    )
