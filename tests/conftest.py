import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend, instruction_sets
from splatkit.kernels.cuda.backend import CudaBackend

pytest_plugins = ["tests.scene_fixtures"]
CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
QUICK_TESTS = [
    line for line in (ROOT / "tests/quick.txt").read_text().splitlines() if line[:1] not in "#"
]
# These take minutes. Begun last, one would keep a worker busy long after the others are done.
LONGEST = ("kernels/cuda", "test_processes", "test_combinations", "test_benchmarks", "test_doctor")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the tests of tests/quick.txt")


def pytest_configure(config):
    # So that `eval` neither downloads VGG-16 nor spends time on it.
    os.environ["SPLATKIT_VGG16"] = str(ROOT / "tests" / "no such folder")
    config.addinivalue_line("markers", "gpu: runs on a real GPU, and is skipped without one")
    config.addinivalue_line("markers", "forks: runs in a process of its own, when side by side")
    if config.option.quick and config.args_source != config.ArgsSource.ARGS:
        config.args = [str(ROOT / test) for test in QUICK_TESTS]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A worker may have reserved more address space by now than Linux lets it fork with."""
    if not (pyfuncitem.get_closest_marker("forks") and hasattr(pyfuncitem.config, "workerinput")):
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0 and "1 passed" in ended.stdout, ended.stdout
    return True


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not any(name in item.path.as_posix() for name in LONGEST))
    if config.option.quick:
        items[:] = filter(is_quick, items)


def is_quick(item):
    """Each emulated kernel must first be compiled, so only one test runs on the emulator."""
    backend = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    if backend == "emulated":
        return item.originalname == "test_image_sizes"
    return backend not in instruction_sets()[1:]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers inherit this. They fill the cores, so more threads would only wait."""
    os.environ["OMP_NUM_THREADS"] = "1"


@functools.cache
def host_backend(name):
    if name != "emulated":
        return CpuBackend(name)
    from tests.emulator import EmulatedDriver

    return CudaBackend(EmulatedDriver(), CPU)


@pytest.fixture(
    params=[*instruction_sets(), "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """Runs a test on every back end: each SIMD build, the CUDA kernels emulated, and a GPU."""
    if request.param != "cuda":
        with substitute_backend("cpu", host_backend(request.param)):
            yield CPU
    else:
        yield torch.device("cuda", 0)
