"""Compiling the scheduler and the kernels into shared libraries, cached by content."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from filelock import FileLock

from splatkit.core.files import atomic_path
from splatkit.core.resources import resource_folder
from splatkit.kernels.cuda.sources import fingerprint, read_sources

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / "build" / "emulator"

_COMMON = ["-std=c++17", "-fPIC", "-U_FORTIFY_SOURCE"]
_KERNEL = [
    "-DSPLATKIT_EMULATED",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fvisibility=hidden",
    "-fsanitize=alignment,bounds,shift-exponent",  # reported by the handlers in faults.h
    "-Werror=return-type",
]
_LINK = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
_DECLARATION = re.compile(
    r"__launch_bounds__\s*\(([^;{}]*?)\)\s*(\w+)\s*\(\s*(?:const\s+)?(\w+)\s*\w*\s*\)\s*\{"
)


class BuildError(RuntimeError):
    """The C++ compiler refused a source."""


def run_compiler(*arguments):
    command = shlex.split(os.environ.get("CXX", "c++"))
    if sys.platform == "win32" or not shutil.which(command[0]):
        raise unittest.SkipTest("the emulator needs GCC or Clang on a POSIX system")
    # A preloaded sanitizer would only slow the compiler down.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(
        [*command, *map(str, arguments)],
        env=environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        raise BuildError(result.stderr)
    return result.stdout


def scheduler_library():
    options = [*_COMMON, "-O3"]
    if sys.platform == "linux":
        options += ["-fno-semantic-interposition", "-ldl"]

    def build(_scratch, library):
        run_compiler(HERE / "scheduler.cpp", *options, *_LINK, "-o", library)

    return _cached("scheduler", options, build)


def kernel_library(source, defines):
    """A library that exports a `KernelEntry` called `entry_NAME` for each kernel of `source`."""
    folder = resource_folder("cuda")
    options = [*_COMMON, *_KERNEL, *(f"-D{name}={value}" for name, value in defines)]
    if os.environ.get("SPLATKIT_EMULATOR_ASAN") == "1":
        options += ["-fsanitize=address", "-g1"]

    def build(scratch, library):
        paths = ["-I", folder, "-include", HERE / "builtins.h"]
        text = run_compiler(*options, *paths, "-E", "-x", "c++", folder / source)
        (scratch / "kernels.ii").write_text(_with_entries(text), encoding="utf-8")
        run_compiler(*options, "-c", scratch / "kernels.ii", "-o", scratch / "kernels.o")
        run_compiler(scratch / "kernels.o", *_LINK, "-o", library)

    return _cached(Path(source).stem, [options, read_sources(source)], build)


def _with_entries(text):
    """Move each kernel's launch bounds from its declaration into an exported description."""
    entries = [
        f'extern "C" __attribute__((visibility("default"))) const emulator::KernelEntry'
        f' entry_{name} = emulator::describe<{struct}, {name}>("{struct}", {bounds});\n'
        for bounds, name, struct in _DECLARATION.findall(re.sub(r"(?m)^#.*", "", text))
    ]
    unbounded = re.sub(r"__launch_bounds__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", text)
    return unbounded + "".join(entries)


def _cached(stem, ingredients, build):
    library = CACHE / f"{stem}-{fingerprint(_toolchain(), ingredients)}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                with tempfile.TemporaryDirectory() as scratch, atomic_path(library) as partial:
                    build(Path(scratch), partial)
    return library


@functools.cache
def _toolchain():
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp"), HERE / "build.py"])
    texts = [path.read_text(encoding="utf-8") for path in files]
    return fingerprint(
        os.environ.get("CXX"), run_compiler("--version"), run_compiler("-dumpmachine"), texts
    )
