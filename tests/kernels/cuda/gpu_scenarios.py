"""`GpuDriver` on two fake GPUs. test_gpu.py runs these in a process of their own."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings.driver import CUresult

from splatkit.core.errors import InputError
from splatkit.kernels.cuda.gpu import CudaError, GpuDriver
from splatkit.kernels.cuda.sort import PrefixSum, RadixSort
from tests.kernels.cuda.fake_gpu import FIRST_CONTEXT, LEGACY_STREAM, FakeGpu


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return FakeGpu(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(library, monkeypatch):
    library.reset()
    library.torch_streams, library.capabilities = [0, 0], [(9, 0), (7, 5)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", library.capabilities.__getitem__)
    raw_stream = library.torch_streams.__getitem__
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw_stream, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    yield library
    gc.collect()
    assert library.violations == []
    assert library.contexts == []
    assert library.live("graph") == library.live("executable") == []


class Work:
    """Clears the middle of 1..6, then takes the prefix sum."""

    def __init__(self, driver):
        self.driver, self.scan = driver, PrefixSum(driver, 6, "cpu")
        self.values, self.total = torch.arange(1, 7, dtype=torch.int32), torch.tensor([0])

    def __call__(self):
        self.driver.zero(self.values[2:4])
        self.scan.exclusive(self.values, torch.tensor([6], dtype=torch.int32), self.total)

    def is_done(self):
        return self.values.tolist() == [0, 1, 3, 3, 3, 8] and self.total.item() == 14


def test_a_sort_gets_through_the_bindings(gpu):
    keys = torch.arange(5000, 0, -1, dtype=torch.int32)
    count = torch.tensor([5000], dtype=torch.int32)
    keys, values = RadixSort(GpuDriver("cuda:0"), 5000, "cpu").sort(keys, -keys, count, 13)
    assert keys.tolist() == (-values).tolist() == list(range(1, 5001))
    assert {kind for _, kind in gpu.live("module")} == {"cubin"}
    assert set(gpu.streams_used) == {(0, LEGACY_STREAM)}


def test_each_gpu_has_its_own_context_modules_and_stream(gpu):
    gpu.contexts.append(FIRST_CONTEXT + 1)
    gpu.torch_streams[1] = stream = gpu.make("stream")
    for work in (Work(GpuDriver("cuda:0")), Work(GpuDriver("cuda"))):
        work()
        assert work.is_done()
    assert gpu.streams_used == [(0, LEGACY_STREAM)] * 3 + [(1, stream)] * 3
    assert gpu.contexts.pop() == FIRST_CONTEXT + 1


def test_threads_without_a_context(gpu):
    driver = GpuDriver("cuda:0")
    jobs = [Work(driver) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Work.__call__, jobs))
    assert all(work.is_done() for work in jobs)
    assert len(gpu.live("module")) == 1


def test_a_capture_is_one_graph_that_lives_as_long_as_its_replay(gpu):
    work = Work(GpuDriver("cuda:0"))
    replay = work.driver.capture(work)
    assert gpu.streams_used == gpu.live("stream") == []
    gpu.calls.clear()
    replay()
    assert work.is_done()
    assert gpu.calls == ["cuCtxGetCurrent", "cuCtxPushCurrent", "cuGraphLaunch", "cuCtxPopCurrent"]
    assert len(gpu.live("executable")) == 1
    del replay
    assert gpu.live("executable") == []


def test_a_capture_leaves_other_threads_launching(gpu):
    work = Work(GpuDriver("cuda:0"))
    with ThreadPoolExecutor(1) as pool:
        replay = work.driver.capture(lambda: pool.submit(work).result())
    replay()
    assert work.is_done()


@pytest.mark.parametrize(
    "name",
    [
        "cuInit",
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuStreamCreate",
        "cuStreamBeginCapture",
        "cuMemsetD8Async",
        "cuLaunchKernel",
        "cuGraphInstantiateWithFlags",
        "cuGraphLaunch",
    ],
)
def test_a_failed_call_is_named_and_leaves_nothing_behind(gpu, name):
    def run():
        work = Work(GpuDriver("cuda:0"))
        work.driver.capture(work)()
        return work.is_done()

    gpu.failures[name] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(CudaError, match=f"{name.removesuffix('WithFlags')}.*CUDA_ERROR_UNKNOWN"):
        run()
    assert gpu.live("stream") == []
    assert run()


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (CUresult.CUDA_ERROR_OUT_OF_MEMORY, torch.OutOfMemoryError),
        (CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CudaError),
    ],
)
def test_errors_that_callers_act_on(gpu, status, error):
    gpu.failures["cuModuleLoadData"] = status
    with pytest.raises(error):
        Work(GpuDriver("cuda:0"))()


def test_a_gpu_newer_than_nvrtc_gets_ptx(gpu):
    gpu.capabilities[0] = (99, 0)
    work = Work(GpuDriver("cuda:0"))
    work()
    assert work.is_done()
    assert {kind for _, kind in gpu.live("module")} == {"ptx"}


def test_gpus_that_cannot_be_used(gpu):
    gpu.capabilities[0] = (6, 1)
    with pytest.raises(InputError, match=r"capability 6\.1"):
        GpuDriver("cuda:0")
    with pytest.raises(InputError, match="cuda:2: there is no such GPU"):
        GpuDriver("cuda:2")


def test_pageable_host_memory_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: False)
    with pytest.raises(TypeError, match="cannot reach a tensor on cpu"):
        Work(GpuDriver("cuda:0"))()
