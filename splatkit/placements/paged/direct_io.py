"""Reads and writes that go past the system's file cache where they can.

The host cache does that job within a limit. Addresses, sizes and offsets are all aligned.
"""

import errno
import io
import mmap
import os
from pathlib import Path

import numpy as np

ALIGNMENT = 4096


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that direct I/O can use, and that take no memory until they are written."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    return np.frombuffer(mmap.mmap(-1, size, **private), np.uint8)


def read_at(path: Path, offset: int, into: np.ndarray) -> None:
    _preferably_direct(path, offset, into, writing=False)


def write_at(path: Path, offset: int, data: np.ndarray) -> None:
    _preferably_direct(path, offset, data, writing=True)


def _preferably_direct(path: Path, offset: int, data: np.ndarray, writing: bool) -> None:
    try:
        _transfer(path, offset, data, writing, getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _transfer(path, offset, data, writing, 0)


def _transfer(path: Path, offset: int, data: np.ndarray, writing: bool, flags: int) -> None:
    flags |= (os.O_WRONLY | os.O_CREAT if writing else os.O_RDONLY) | getattr(os, "O_BINARY", 0)
    with io.FileIO(os.open(path, flags, 0o666), "w" if writing else "r") as file:
        file.seek(offset)
        left = data.data
        while left:
            done = file.write(left) if writing else file.readinto(left)
            if not done:
                raise OSError(errno.EIO, "it ends early")
            left = left[done:]
