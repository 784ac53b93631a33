"""The lock on a store's folder. The system drops that of a process that dies."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError

if sys.platform != "win32":
    import fcntl


@contextmanager
def locked(folder: Path, writable: bool) -> Iterator[None]:
    """Readers share it, except on Windows. One on a read-only disk goes without."""
    path = folder / "store.lock"
    with ExitStack() as stack:
        try:
            if writable:
                folder.mkdir(parents=True, exist_ok=True)
            if sys.platform == "win32":
                stack.enter_context(FileLock(path, timeout=0, thread_local=False))
            else:
                kind = fcntl.LOCK_EX if writable else fcntl.LOCK_SH
                fcntl.flock(stack.enter_context(path.open("a+")), kind | fcntl.LOCK_NB)
        except (Timeout, BlockingIOError):
            remedy = "Wait for it to end, or stop it"
            raise InputError(folder, "is in use by another process", remedy) from None
        except OSError as error:
            if writable:
                raise WriteError(folder, error) from error
        yield
