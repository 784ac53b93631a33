"""Build splatkit for another platform, and test it, on a Debian machine with an x86-64 processor.

python scripts/check_platform.py arm        under qemu: needs qemu-user, g++-aarch64-linux-gnu
python scripts/check_platform.py windows    under Wine: needs wine 10 or newer
python scripts/check_platform.py libc++     as macOS compiles: needs clang, libc++{,abi}-dev

They also need CMake and micromamba. Further words go to pytest.
What is downloaded and built stays in --work, so a second run is short.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
DEPENDENCIES = PROJECT["project"]["dependencies"]
sys.path.insert(0, str(ROOT))

from splatkit.kernels.cards import TESTED_TORCH  # noqa: E402

PYTHON = "3.11"
# The last that PyPI has for Arm without gigabytes of CUDA.
ARM_TORCH = "2.10.0"
KERNEL_TESTS = [
    "tests/platforms/test_kernels.py",
    "tests/formats/sog/test_kmeans.py",
    "tests/raster/test_twin.py",
]
SYSTEM_TESTS = [
    "tests/platforms",
    "tests/offload/test_store.py",
    "tests/training/test_overwrite.py",
]
# Emulated CUDA kernels say nothing of a platform, and under Wine PyTorch's gloo sends nothing.
CHOSEN = "not emulated and not ranks_train"
# A thread's whole stack is 512 kB on macOS.
LIBCXX = "-stdlib=libc++ -Wframe-larger-than=131072 -Werror=frame-larger-than"


class Bench:
    """A folder with a copy of the checkout, so that no build of another platform gets into that."""

    def __init__(self, work: Path, pytest_words: list[str]) -> None:
        self._pytest_words = pytest_words
        self.work, self.source = work, work / "source"
        self.environment = {n: v for n, v in os.environ.items() if not n.startswith("PYTHON")}
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for folder in ("splatkit", "tests", "cpu"):
            shutil.rmtree(self.source / folder, ignore_errors=True)
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(ROOT / name, self.source / name)

    def run(self, *words: object) -> None:
        print(*words, flush=True)
        # Windows' Python cannot start on a redirected file under Wine, so its output is piped.
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        command = list(map(str, words))
        with subprocess.Popen(command, cwd=self.source, env=self.environment, **pipes) as process:
            for line in process.stdout:
                print(line.decode(errors="replace").rstrip(), flush=True)
        if process.returncode:
            sys.exit(f"It ended with status {process.returncode}.")

    def test(self, tests: list[str], *python: object) -> None:
        if any(word.startswith("tests") for word in self._pytest_words):
            tests = []
        self.run(*python, "-m", "pytest", "-q", "-k", CHOSEN, *tests, *self._pytest_words)

    def python(self, platform: str, *packages: str) -> Path:
        if not (home := self.work / "python").exists():
            create = "micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"
            self.run(
                *create, f"--prefix={home}", f"--platform={platform}", f"python={PYTHON}", *packages
            )
        return home

    def pip(self, folder: Path, *arguments: object) -> None:
        if not folder.exists():
            self.run(
                sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *arguments
            )

    def build(self, python: Path, target: str = "_cpu_baseline", **variables: object) -> None:
        """The kernels, into the copy of the package."""
        self.pip(self.work / "nanobind", "nanobind")
        variables["nanobind_DIR"] = self.work / "nanobind/nanobind/cmake"
        defines = [f"-D{name}={value}" for name, value in variables.items()]
        defines += [f"-DPython_EXECUTABLE={python}", "-DCMAKE_BUILD_TYPE=Release"]
        self.run("cmake", "-S.", "-Bbuild", *defines)
        self.run("cmake", "--build", "build", "--target", target)
        for module in self.source.glob("build/_cpu_*.*"):
            shutil.copy(module, self.source / "splatkit/kernels")


def arm(bench: Bench) -> None:
    home = bench.python("linux-aarch64", "libstdcxx")
    # As a user there gets them: no pycolmap, and none built from source.
    wanted = [line for line in DEPENDENCIES if not line.startswith(("torch", "pycolmap"))]
    wheels = ["--only-binary=:all:", f"--python-version={PYTHON}", "--no-compile"]
    wheels += [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 35)]
    wheels += ["--platform=manylinux2014_aarch64"]
    bench.pip(bench.work / "packages", *wheels, *wanted, "pytest", "sympy")
    bench.pip(bench.work / "torch", *wheels, "--no-deps", f"torch=={ARM_TORCH}")
    python = bench.work / "python-under-qemu"
    qemu = "qemu-aarch64 -cpu cortex-a76 -L /usr/aarch64-linux-gnu"
    python.write_text(f'#!/bin/sh\nexec {qemu} "{home}/bin/python{PYTHON}" "$@"\n')
    python.chmod(0o755)
    bench.build(
        python,
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        Python_INCLUDE_DIR=home / f"include/python{PYTHON}",
        CMAKE_CROSSCOMPILING_EMULATOR="env",
    )
    bench.environment["PYTHONPATH"] = f"{bench.work}/packages:{bench.work}/torch"
    bench.test(KERNEL_TESTS, python)


def windows(bench: Bench) -> None:
    home, environment = bench.python("win-64"), bench.work / "environment"
    for twin in ("bin", "lib"):  # micromamba's own, and to Windows the same name as Lib.
        shutil.rmtree(home / twin, ignore_errors=True)
    bench.environment |= {
        "WINEPREFIX": str(bench.work / "wine"),
        "WINEDEBUG": "-all",
        # Wine lacks parts of the C library, and a call with which PyTorch's OpenMP counts cores.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "KMP_AFFINITY": "disabled",
    }
    # Zig's own zig.exe needs calls that Wine lacks, so the same version for Linux stands in.
    overrides = PROJECT["tool"]["scikit-build"]["overrides"]
    (tools,) = [each["build"]["requires"] for each in overrides if "build" in each]
    bench.pip(bench.work / "zig", *tools)
    bench.build(
        Path(sys.executable),
        "all",
        CMAKE_GENERATOR="Ninja",
        CMAKE_MAKE_PROGRAM=bench.work / "zig/bin/ninja",
        CMAKE_TOOLCHAIN_FILE="cmake/zig.cmake",
        CMAKE_SYSTEM_NAME="Windows",
        CMAKE_SYSTEM_PROCESSOR="AMD64",
        CMAKE_CROSSCOMPILING_EMULATOR="env",
        ZIG=bench.work / "zig/ziglang/zig",
        Python_INCLUDE_DIR=home / "include",
        Python_LIBRARY=home / f"libs/python{PYTHON.replace('.', '')}.lib",
        SKBUILD_SOABI="",
        NB_SUFFIX=".pyd",
    )
    python = "wine", environment / "Scripts/python.exe"
    if not environment.exists():
        bench.run("wine", home / "python.exe", "-m", "venv", f"Z:{environment}")
    packages = *DEPENDENCIES, f"torch=={TESTED_TORCH}", "pytest"
    bench.run(*python, "-m", "pip", "install", "--quiet", "--no-compile", *packages)
    bench.test(KERNEL_TESTS + SYSTEM_TESTS, *python)


def libcxx(bench: Bench) -> None:
    bench.build(Path(sys.executable), CMAKE_CXX_COMPILER="clang++", CMAKE_CXX_FLAGS=LIBCXX)
    bench.environment["ATEN_CPU_CAPABILITY"] = "default"  # So the baseline is the widest build.
    # -S keeps an editable install from putting the checkout in the copy's place.
    bench.environment["PYTHONPATH"] = os.pathsep.join(site.getsitepackages())
    bench.test(KERNEL_TESTS, sys.executable, "-S")


def main() -> None:
    platforms = {"arm": arm, "windows": windows, "libc++": libcxx}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("platform", choices=platforms)
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "platforms")
    flags, words = parser.parse_known_args()
    platforms[flags.platform](Bench(flags.work.resolve() / flags.platform, words))


if __name__ == "__main__":
    main()
