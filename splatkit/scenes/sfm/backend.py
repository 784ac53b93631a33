"""Loading pycolmap, and running long jobs with a sign of life."""

from __future__ import annotations

import importlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from splatkit.core.errors import InputError
from splatkit.core.lazy import torch
from splatkit.core.openmp import import_with_one_openmp
from splatkit.core.terminal import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 16  # Finding features takes some hundred megabytes in each thread.


def colmap() -> Any:
    """The pycolmap module, silenced."""
    # pycolmap exports a zlib of its own. If that is loaded first, saving a PNG aborts the process.
    importlib.import_module("zlib")
    try:
        module = import_with_one_openmp("pycolmap")
    except (ImportError, RuntimeError) as error:
        cause = f"is needed to find cameras or points, but cannot be loaded ({error})"
        raise InputError("pycolmap", cause, "Run `pip install pycolmap`") from error
    module.logging.minloglevel = int(module.logging.FATAL)
    module.logging.logtostderr = True  # Otherwise it also leaves log files in the temporary folder.
    return module


def colmap_program() -> str | None:
    """The program to solve with, or None where pycolmap does it."""
    try:
        colmap()
    except InputError as error:
        if program := shutil.which("colmap"):
            return str(Path(program).absolute())
        remedy = f"{error.remedy}, or where that has no wheel, put a `colmap` program on the PATH"
        raise InputError(error.subject, error.cause, f"{remedy} (apt install colmap)") from error
    return None


def thread_count() -> int:
    return min(torch.get_num_threads(), _MAX_THREADS)


def in_parallel(
    task: str, work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Results in order. Few are in flight, so memory is bounded and Ctrl-C is prompt."""
    progress, threads = Progress(task, len(items)), thread_count()
    with _one_torch_thread(), ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for index, item in enumerate(items, 1):
            pending.append(pool.submit(work, item))
            while pending and (len(pending) > threads or index == len(items)):
                yield pending.popleft().result()
                progress.advance()


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    # Otherwise each worker starts a full team of its own.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def database_errors() -> Iterator[None]:
    """COLMAP reports a full disk as a RuntimeError of its database. Make that an OSError."""
    try:
        yield
    except RuntimeError as error:
        if "database" not in str(error).lower():
            raise
        raise OSError(f"COLMAP says: {error}") from error
