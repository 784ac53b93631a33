"""Telling the failures of a machine, which get one line, from faults of the code."""

import errno
import re
from collections.abc import Iterator

from splatkit.core.errors import RunFailed
from splatkit.kernels.errors import REPORT, DeviceError

# Torch raises most of these as a plain RuntimeError, in the words of each system's C++ library.
_MEMORY = re.compile(
    r"(can't|cannot|could not) allocate memory|not enough memory|out of memory|bad.alloc"
    r"|_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
# Windows' ERROR_OUTOFMEMORY, _NO_SYSTEM_RESOURCES and _COMMITMENT_LIMIT. Python calls them EINVAL.
_WINDOWS_MEMORY = (14, 1450, 1455)
_CUDA = re.compile(r"(CUDA( driver| runtime)?|cuDNN|cu(solver|FFT)|NCCL) error|No CUDA GPUs")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", 0) in _WINDOWS_MEMORY
    if isinstance(error, RuntimeError) and not isinstance(error, RunFailed):
        return type(error).__name__ == "OutOfMemoryError" or bool(_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def is_of_the_gpu(out_of_memory: BaseException) -> bool:
    return type(out_of_memory).__name__ == "OutOfMemoryError" or "CUDA" in str(out_of_memory)


def plain_failure(error: BaseException) -> str | None:
    """All that a user needs to hear of `error`, or None where it is a fault that needs its trace.

    Once a GPU has failed, whatever cleans up fails too, so it is the first failure that speaks.
    """
    if isinstance(error, RunFailed):
        return str(error)
    for each in reversed(list(_chain(error))):
        if is_out_of_memory(each):
            return "The GPU's memory ran out." if is_of_the_gpu(each) else "Memory ran out."
        if isinstance(each, DeviceError):
            return str(each)
        if isinstance(each, RuntimeError) and _CUDA.match(str(each)):
            return f"{str(each).splitlines()[0].rstrip('.')}. {REPORT}."
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = None if error.__suppress_context__ else error.__context__
