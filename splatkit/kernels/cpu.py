"""The SIMD back end: picks the widest build that this processor runs, and calls into it."""

import ctypes
import importlib
import platform
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from splatkit.kernels.arguments import Arguments
from splatkit.kernels.errors import NoCpuKernels
from splatkit.kernels.status import Status

_NOT_BUILT = (
    "splatkit was installed without its CPU kernels, which could not be built, so it needs a GPU. "
    "Install one of its wheels, or install a C++ compiler (apt install g++ python3-dev, or "
    "xcode-select --install) and then splatkit again, with --force-reinstall --no-deps "
    "--no-cache-dir. With SPLATKIT_REQUIRE_CPU_KERNELS=1, pip shows why a build fails."
)


class _Threads(threading.local):
    count: int | None = None


_threads = _Threads()


def instruction_sets() -> list[str]:
    """The builds that this processor runs, widest first. `baseline` is SSE2 or NEON."""
    # Torch has asked the processor and the operating system, for no less than our builds use.
    widest = torch.backends.cpu.get_cpu_capability()
    return [*{"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(widest, []), "baseline"]


def kernel_threads() -> int:
    return _threads.count or torch.get_num_threads()


def describe_processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8"))
        name = found[1] if found else name
    threads = kernel_threads()
    return f"{name} ({threads} thread{'s' * (threads > 1)}, {instruction_sets()[0]})"


@contextmanager
def repeatable_threads() -> Iterator[None]:
    """Keep every thread for our kernels, and give torch one.

    Our kernels give the same bits on any number of threads; torch's do not.
    """
    before, torch_threads = _threads.count, torch.get_num_threads()
    _threads.count = kernel_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(torch_threads)
        _threads.count = before


def _call(kernel: Callable[[int, int, int], None], arguments: Arguments) -> None:
    if not arguments.is_on_host:
        raise TypeError(f"{arguments.struct_name} points to a tensor that is not on the CPU")
    kernel(arguments.address, ctypes.sizeof(arguments.struct), kernel_threads())


class CpuBlender:
    """Its lists grow as they fill, so it needs no preparing and never overflows."""

    def __init__(self, module: Any) -> None:
        self._lists = module.TileLists()

    def prepare(self, frame: Arguments, pairs: int = 0, playback: bool = False) -> None:
        pass

    def count_pairs(self, frame: Arguments, status: Status) -> None:
        pass

    def blend(self, arguments: Arguments) -> None:
        _call(self._lists.blend, arguments)

    def blend_backward(self, arguments: Arguments) -> None:
        _call(self._lists.blend_backward, arguments)

    def play(self, arguments: Arguments) -> None:
        _call(self._lists.play, arguments)

    def blend_tangent(self, arguments: Arguments) -> None:
        _call(self._lists.blend_tangent, arguments)

    def blend_curvature(self, arguments: Arguments) -> None:
        _call(self._lists.blend_curvature, arguments)

    def blend_surfels(self, arguments: Arguments) -> None:
        _call(self._lists.blend_surfels, arguments)

    def blend_surfels_backward(self, arguments: Arguments) -> None:
        _call(self._lists.blend_surfels_backward, arguments)

    @property
    def nbytes(self) -> int:
        return self._lists.nbytes


class CpuBackend:
    def __init__(self, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu ({instruction_set})"
        try:
            self._module = importlib.import_module(f"splatkit.kernels._cpu_{instruction_set}")
        except ModuleNotFoundError as error:
            raise NoCpuKernels(_NOT_BUILT) from error
        self.tile_height: int = self._module.tile_height

    def blender(self) -> CpuBlender:
        return CpuBlender(self._module)

    def project(self, arguments: Arguments) -> None:
        _call(self._module.project, arguments)

    def project_backward(self, arguments: Arguments) -> None:
        _call(self._module.project_backward, arguments)

    def project_tangent(self, arguments: Arguments) -> None:
        _call(self._module.project_tangent, arguments)

    def project_curvature(self, arguments: Arguments) -> None:
        _call(self._module.project_curvature, arguments)

    def photometric_loss(self, arguments: Arguments) -> None:
        _call(self._module.photometric_loss, arguments)

    def adam(self, arguments: Arguments) -> None:
        _call(self._module.adam, arguments)

    def update(self, arguments: Arguments) -> None:
        _call(self._module.update, arguments)

    def perturb(self, arguments: Arguments) -> None:
        _call(self._module.perturb, arguments)

    def find_spans(self, arguments: Arguments) -> None:
        _call(self._module.find_spans, arguments)

    def run(self, name: str, arguments: Arguments) -> None:
        _call(getattr(self._module, name), arguments)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work
