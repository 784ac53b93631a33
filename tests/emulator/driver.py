"""The `Driver` whose GPU is the scheduler."""

import ctypes
import functools
import math
import random
import threading

import torch

from splatkit.kernels.cuda.driver import CommandDriver, Zero
from tests.emulator.build import kernel_library, scheduler_library

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_ARGUMENT_BYTES = 4096
_Axes = ctypes.c_uint * 3
_one_launch_at_a_time = threading.Lock()


class KernelFault(RuntimeError):
    """A kernel or its launch did something that is an error, or undefined, on a GPU."""


class _KernelEntry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("max_threads", ctypes.c_int),
        ("argument_bytes", ctypes.c_int),
        ("argument_type", ctypes.c_char_p),
        ("shared_begin", ctypes.c_void_p),
        ("shared_end", ctypes.c_void_p),
    )


class EmulatedDriver(CommandDriver):
    """Runs kernels on CPU tensors. `seed` decides the order of blocks and threads."""

    device = torch.device("cpu")

    def __init__(self, seed=0):
        super().__init__()
        self._random = random.Random(seed)

    def _reaches(self, tensor):
        return tensor.is_cpu

    def _run(self, command):
        if isinstance(command, Zero):
            ctypes.memset(command.tensor.data_ptr(), 0, command.tensor.nbytes)
            return
        entry = _checked_entry(command)
        grid, block, seed = (
            _Axes(*command.grid),
            _Axes(*command.block),
            self._random.getrandbits(31),
        )
        with _one_launch_at_a_time:
            failure = _emulate()(ctypes.byref(entry), grid, block, command.struct, seed)
            if failure:
                raise KernelFault(f"{command.kernel.name}: {failure.decode(errors='replace')}")

    def _bundle(self, commands):
        for command in commands:
            if not isinstance(command, Zero):
                _checked_entry(command)

        def run_all():
            for command in commands:
                self._run(command)

        return run_all


def kernel_entry(kernel):
    try:
        return _KernelEntry.in_dll(_load(kernel.source, kernel.defines), f"entry_{kernel.name}")
    except ValueError:
        cause = f"{kernel.source} has no such kernel with launch bounds and one struct"
        raise KernelFault(f"{kernel.name}: {cause}") from None


def _checked_entry(launch):
    kernel, entry = launch.kernel, kernel_entry(launch.kernel)
    expected = (entry.argument_type.decode(), entry.argument_bytes)
    given = (launch.arguments.struct_name, len(launch.struct))
    if not _within(launch.grid, _MAX_GRID):
        cause = f"the grid {launch.grid} is beyond CUDA's limits"
    elif not _within(launch.block, _MAX_BLOCK) or math.prod(launch.block) > _MAX_THREADS:
        cause = f"the block {launch.block} is beyond CUDA's limits"
    elif math.prod(launch.block) > entry.max_threads:
        cause = f"the block {launch.block} is beyond its launch bounds of {entry.max_threads}"
    elif given != expected:
        cause = "takes {} of {} bytes, not {} of {}".format(*expected, *given)
    elif entry.argument_bytes > _MAX_ARGUMENT_BYTES:
        cause = f"its arguments of {entry.argument_bytes} bytes are beyond CUDA's limits"
    else:
        return entry
    raise KernelFault(f"{kernel.name}: {cause}")


def _within(size, limits):
    return len(size) == 3 and all(1 <= n <= limit for n, limit in zip(size, limits, strict=True))


@functools.cache
def _emulate():
    # Global, because the kernel libraries call into it.
    function = ctypes.CDLL(str(scheduler_library()), ctypes.RTLD_GLOBAL).splatkit_emulate
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_uint]
    function.restype = ctypes.c_char_p
    return function


@functools.cache
def _load(source, defines):
    _emulate()
    return ctypes.CDLL(str(kernel_library(source, defines)))
