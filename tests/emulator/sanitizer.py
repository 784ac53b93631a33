"""Running tests again with the emulated kernels under AddressSanitizer."""

import os
import subprocess
import sys
import unittest
from pathlib import Path

from tests.emulator.build import HERE, run_compiler


def run_under_address_sanitizer(*selection, check=True):
    """Run pytest on `selection` (its command-line arguments) in a new process, and return that.

    The sanitizer must be loaded before anything else to put guard zones around torch's tensors.
    With `check`, a failure there fails the calling test, with the sanitizer's report.
    """
    if os.environ.get("SPLATKIT_EMULATOR_ASAN") == "1":
        raise unittest.SkipTest("already running under AddressSanitizer")
    # Without the C++ library at start-up, the sanitizer cannot pass exceptions on.
    names = ("libasan.so", "libstdc++.so")
    libraries = [run_compiler(f"-print-file-name={name}").strip() for name in names]
    if sys.platform != "linux" or not all(Path(library).is_absolute() for library in libraries):
        raise unittest.SkipTest("needs Linux and the compiler's libasan.so")
    environment = os.environ | {
        "SPLATKIT_EMULATOR_ASAN": "1",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=64"
        ":malloc_context_size=0:alloc_dealloc_mismatch=0",
    }
    # The report goes to file descriptor 2 as the process ends, so pytest must leave that alone.
    options = ["-q", "--capture=sys", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *map(str, selection)],
        cwd=HERE.parents[1],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if check and result.returncode:
        raise AssertionError(result.stdout)
    return result
