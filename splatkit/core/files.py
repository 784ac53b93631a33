"""Writing files so that a crash or a full disk never leaves half of one under its real name."""

import functools
import itertools
import os
import re
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from splatkit.core.errors import InputError

# Eight random digits, and then eight of the host's name, which release 0.1 did not write.
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}([0-9a-f]{8})?(?=\.|$)")
_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
# Some network file systems keep locks within a host, so another host's files must be idle too.
_IDLE_SECONDS = 3600
# Windows' ERROR_ACCESS_DENIED and _SHARING_VIOLATION, which it gives for a file that is open.
_IN_USE = (5, 32)
_IN_USE_SECONDS = 10
_MOST_READERS = 256


class WriteError(InputError):
    """A file could not be written. Whatever stood under its name is untouched."""

    def __init__(self, path: Path, error: OSError) -> None:
        cause = f"cannot be written ({error.strerror or error})"
        remedy = (
            "Close any program that has it open," if _is_in_use(error) else "Free some disk space"
        )
        super().__init__(path, cause, f"{remedy} or choose a writable location")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with `path`'s suffix that replaces `path` when the block succeeds."""
    try:
        with partial_path(path.parent, path.suffix) as partial:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            move(partial, path)
        sync_folder(path.parent)
    except OSError as error:
        raise WriteError(path, error) from error


@contextmanager
def partial_path(folder: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a hidden name for a file or a folder, which is gone after the block.

    A lock beside it shows that its writer lives. After a kill, the next writer here removes both.
    """
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    _tidy(folder, int(time.monotonic()))
    stem = f".partial-{secrets.token_hex(4)}{_HOST}"
    lock, partial = FileLock(folder / f"{stem}.writer", timeout=0), folder / f"{stem}{suffix}"
    with ExitStack() as stack:
        stack.callback(_remove, Path(lock.lock_file))
        with suppress(OSError, NotImplementedError):  # Where nobody can lock, nobody tidies.
            stack.enter_context(lock)
        stack.callback(_remove, partial)
        yield partial


def move(source: Path, target: Path) -> None:
    """Rename, over any file that is there.

    Windows refuses while either is open, as by a viewer or a virus scanner, so this waits a while.
    """
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not _is_in_use(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def link_or_copy(source: Path, target: Path, may_copy: bool = True) -> bool:
    """Whether `target` now has the content of `source`. A hard link takes no room and no time."""
    if is_same_file(source, target):
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # Writing into a link would change its other name too.
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        if may_copy:
            shutil.copyfile(source, target)
        return may_copy
    return True


def lock_open_file(file: BinaryIO, shared: bool) -> None:
    """Until it is closed. Raises BlockingIOError if another's lock is in the way."""
    if sys.platform == "win32":
        import msvcrt

        # Its locks are never shared, so a reader takes any one free byte, and a writer all.
        for start in range(_MOST_READERS if shared else 1):
            os.lseek(file.fileno(), start, os.SEEK_SET)
            with suppress(PermissionError):
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1 if shared else _MOST_READERS)
                return
        raise BlockingIOError
    import fcntl

    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def narrow_path(folder: Path) -> Path:
    """On Windows, its 8.3 name: C++ libraries lose the letters that the code page lacks."""
    if sys.platform == "win32":
        import ctypes

        name = ctypes.create_unicode_buffer(2**15)
        if ctypes.windll.kernel32.GetShortPathNameW(str(folder), name, len(name)):
            return Path(name.value)
    return folder


def is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def remove_partial_files(folder: Path, idle_seconds: float = 0) -> None:
    """Delete what killed writers left. Those of other hosts must have lain for `idle_seconds`."""
    from filelock import FileLock

    writers: dict[tuple[str, str], list[Path]] = {}
    for path in folder.glob(".partial-*"):
        if match := _PARTIAL.match(path.name):
            writers.setdefault((match[0], match[1]), []).append(path)
    for (stem, host), paths in writers.items():
        lock = folder / f"{stem}.writer"
        with suppress(OSError, NotImplementedError):  # Timeout, for a live writer, is an OSError.
            idle = time.time() - max(path.lstat().st_mtime for path in paths)
            if host == _HOST or idle >= idle_seconds:
                FileLock(lock, timeout=0).acquire().lock.release()
                for path in (*paths, lock):
                    _remove(path)


def sync_folder(folder: Path) -> None:
    # Makes the rename itself durable. Windows and some network file systems cannot do this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@functools.lru_cache(maxsize=16)
def _tidy(folder: Path, second: int) -> None:
    """Once a second at most, since a video's thousands of frames share a folder."""
    remove_partial_files(folder, _IDLE_SECONDS)


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """`stem`, or with the first number that no file has."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := folder / f"{name}{suffix}"))
