"""What every reader needs: one error for a file that cannot be used, and guards on memory."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from splatkit.core.errors import InputError
from splatkit.core.text import decode

# Real scenes expand up to about 30 times when decoded. Small files may expand as they like.
_MAX_EXPANSION = 1000
_HARMLESS_BYTES = 1 << 28
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(path, f"is damaged: {cause}", "Copy, download or export the file again")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path`, or to hold its content, into an InputError."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(error.filename or path, "does not exist", "Check the path") from error
    except OSError as error:
        cause = f"cannot be read ({error.strerror or error})"
        raise InputError(path, cause, "Check the path and its permissions") from error
    except (MemoryError, RuntimeError) as error:
        # torch has no error type of its own for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        raise InputError(path, "does not fit in memory", "Use a machine with more") from error


def require_existing(*paths: Path) -> None:
    """For a command to call before its imports, so that a mistyped name is refused at once."""
    for path in paths:
        with reading(path):
            path.stat()


@contextmanager
def parsing(path: Path, part: str) -> Iterator[None]:
    """Around code that follows a file's own description: missing or mistyped entries are damage."""
    try:
        yield
    except InputError:
        raise
    except (*_MALFORMED, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(path, f"its {part} is malformed ({detail[:200]})") from error


def parse_json(content: bytes) -> dict[str, Any]:
    """A JSON object. Call it inside `parsing`."""
    document = json.loads(decode(content))
    if not isinstance(document, dict):
        raise TypeError("it is not a JSON object")
    return document


def whole_number(value: Any) -> int:
    """A count, size or index from a file's description. Call it inside `parsing`."""
    if isinstance(value, bool) or value != int(value) or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return int(value)


def relative_name(path: Path, name: str) -> PurePosixPath:
    """A name by which `path` refers to another file. It must stay inside `path`'s folder."""
    parsed = PureWindowsPath(name)  # Understands both kinds of separator.
    if parsed.anchor or ".." in parsed.parts or ":" in name:
        cause = f"refers to {name[:100]!r}, outside its own folder"
        raise InputError(path, cause, "Put that file beside it and correct the reference")
    return PurePosixPath(*parsed.parts)


def require_memory(path: Path, size: int) -> None:
    """Refuse a file whose decoded content, `size` bytes, could never be held here."""
    import psutil

    memory = psutil.virtual_memory().total
    if size > memory:
        cause = f"needs {size / 1e9:,.1f} GB of memory, and this machine has {memory / 1e9:.1f} GB"
        raise InputError(path, cause, "Check that the file is intact, or use a larger machine")


def require_plausible(path: Path, count: int, decoded_size: int, stored_size: int) -> None:
    """Refuse a false count or a decompression bomb before anything is unpacked."""
    if decoded_size > max(_HARMLESS_BYTES, _MAX_EXPANSION * stored_size):
        raise damaged(path, f"it declares {count:,} Gaussians in only {stored_size:,} bytes")
    require_memory(path, decoded_size)
