"""Compiling `.cu` files with NVRTC, which needs no toolkit, no driver and no GPU."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from splatkit.core.errors import InputError
from splatkit.core.terminal import command_line
from splatkit.kernels.cards import OLDEST_ARCHITECTURE, compiler_packages
from splatkit.kernels.cuda import cache
from splatkit.kernels.cuda.driver import Kernel
from splatkit.kernels.cuda.sources import fingerprint, read_sources
from splatkit.kernels.errors import REPORT, CompileError
from splatkit.kernels.readiness import torch_cuda

# What ptxas calls a kernel's own stack, and that with the functions that it calls.
_STACKS = ("stack frame", "cumulative stack size")


@dataclass(frozen=True)
class CompiledModule:
    """All the kernels of one source file, and what the one asked for needs.

    `image` is a cubin, or zero-terminated PTX for a GPU that NVRTC does not know. The driver
    assigns the registers of PTX, so its figures are 0.

    Attributes:
        stack_bytes: each thread's local memory: spills, and what is indexed or pointed to.
    """

    image: bytes
    log: str
    registers: int
    stack_bytes: int
    spill_bytes: int
    shared_bytes: int


def compile_kernel(kernel: Kernel, architecture: int) -> CompiledModule:
    """Compile for a compute capability (90 for 9.0), or take the result from the disk cache."""
    target = compilation_target(architecture)
    options = [
        f"--gpu-architecture={target}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--ftz=true",
        "--generate-line-info",
        "--ptxas-options=-v",
        *(f"--define-macro={name}={value:d}" for name, value in sorted(kernel.defines)),
    ]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache comes with an empty log
    sources = read_sources(kernel.source)
    key = fingerprint(kernel.source, sources, options, nvrtc_version())
    compiled = cache.read_entry(key)
    is_cubin = target.startswith("sm_")
    if compiled is None:
        compiled = _compile(kernel.source, sources, options, "CUBIN" if is_cubin else "PTX")
        cache.write_entry(key, *compiled)
    image, log = compiled
    if (f"\0{kernel.name}\0" if is_cubin else f".entry {kernel.name}(").encode() not in image:
        raise CompileError(f'{kernel.source} has no extern "C" kernel {kernel.name}')
    report = log.partition(f"entry function '{kernel.name}'")[2].partition("entry function")[0]
    return CompiledModule(
        image,
        log,
        registers=_figure(report, "registers"),
        stack_bytes=max(_figure(report, f"bytes {kind}") for kind in _STACKS),
        spill_bytes=_figure(report, "bytes spill stores"),
        shared_bytes=_figure(report, "bytes smem"),
    )


def compilation_target(architecture: int) -> str:
    """`sm_N` where NVRTC knows the GPU, otherwise `compute_N` of the newest one before it."""
    if architecture < OLDEST_ARCHITECTURE:
        raise InputError(
            "--device cuda",
            f"the GPU has compute capability {architecture / 10}, and the kernels need "
            f"{OLDEST_ARCHITECTURE / 10} (GeForce 16 and 20, T4) or newer",
            "Use a newer GPU, or --device cpu",
        )
    known = _call("nvrtcGetSupportedArchs")
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        cause = (
            f"NVRTC {nvrtc_version()[0]} no longer supports compute capability {architecture / 10}"
        )
        raise InputError(
            "--device cuda", cause, "Install PyTorch for an older CUDA, or use --device cpu"
        )
    return f"compute_{max(older for older in known if older < architecture)}"


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        packages = compiler_packages(*(torch_cuda() or (13, 0)))
        reason = str(error).partition("\n")[0]
        raise InputError(
            "--device cuda",
            f"the kernels need cuda-bindings and NVRTC, which cannot be loaded ({reason})",
            f"Run `{command_line('pip', 'install', *packages)}`, or use --device cpu",
        ) from error
    return nvrtc


def _compile(
    name: str, sources: dict[str, str], options: list[str], kind: str
) -> tuple[bytes, str]:
    # Headers go in from memory, so that what is compiled is what the cache's key describes.
    paths = [path.encode() for path in sources if path != name]
    headers = [text.encode() for path, text in sources.items() if path != name]
    text = sources[name].encode()
    program = _call("nvrtcCreateProgram", text, name.encode(), len(paths), headers, paths)
    try:
        flags = [option.encode() for option in options]
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(flags), flags)
        log = _output(program, "ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if status.value:
            version = "NVRTC {}.{}".format(*nvrtc_version())
            cause = f"{version} cannot compile {name} ({' '.join(options)}): {status.name}"
            raise CompileError(f"{cause}\n{log}{REPORT}.")
        return _output(program, kind), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status.value:
        raise CompileError(f"{name}: {status.name}")
    return results[0] if results else None


def _figure(report: str, unit: str) -> int:
    return sum(int(number) for number in re.findall(rf"(\d+) {unit}", report))
