"""Writing files so that a crash or a full disk never leaves half of one under its real name."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from splatkit.core.errors import InputError

_PARTIAL = ".partial-"


class WriteError(InputError):
    """A file could not be written. Whatever stood under its name is untouched."""

    def __init__(self, path: Path, error: OSError) -> None:
        cause = f"cannot be written ({error.strerror or error})"
        super().__init__(path, cause, "Free some disk space or choose a writable location")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with `path`'s suffix that replaces `path` when the block succeeds."""
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise WriteError(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left behind. The caller must be the folder's only writer."""
    for partial in folder.glob(f"{glob.escape(_PARTIAL)}*"):
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    # Makes the rename itself durable. Windows and some network file systems cannot do this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
