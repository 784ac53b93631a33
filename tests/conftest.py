import functools
import os

import pytest
import torch

from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend, instruction_sets
from splatkit.kernels.cuda.backend import CudaBackend

pytest_plugins = ["tests.scene_fixtures"]
CPU = torch.device("cpu")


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


@pytest.fixture(params=[*instruction_sets(), "emulated", "cuda"])
def device(request):
    """Runs a test on every back end: each SIMD build, the CUDA kernels emulated, and a GPU."""
    if request.param != "cuda":
        with substitute_backend("cpu", host_backend(request.param)):
            yield CPU
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("needs a GPU")
