"""`GpuDriver` on two fake GPUs. test_gpu.py runs these in a process of their own."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings.driver import CUresult

from splatkit.core.errors import InputError
from splatkit.kernels.cuda import catalogue
from splatkit.kernels.cuda import gpu as gpu_module
from splatkit.kernels.cuda.driver import Launch
from splatkit.kernels.cuda.gpu import CudaError, GpuDriver
from splatkit.kernels.loading import loading_seconds
from tests.kernels.cuda.drivers import Work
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


def test_a_kernel_gets_through_the_bindings(gpu):
    work = Work(GpuDriver("cuda:0"))
    work()
    assert work.is_done()
    assert {kind for _, kind in gpu.live("module")} == {"cubin"}
    assert set(gpu.streams_used) == {(0, LEGACY_STREAM)}


def test_each_gpu_has_its_own_context_modules_and_stream(gpu):
    gpu.contexts.append(FIRST_CONTEXT + 1)
    gpu.torch_streams[1] = stream = gpu.make("stream")
    for work in (Work(GpuDriver("cuda:0")), Work(GpuDriver("cuda"))):
        work()
        assert work.is_done()
    assert gpu.streams_used == [(0, LEGACY_STREAM)] * 2 + [(1, stream)] * 2
    assert gpu.contexts.pop() == FIRST_CONTEXT + 1


def test_a_current_context_is_left_alone_and_a_kernel_loads_once(gpu):
    work = Work(GpuDriver("cuda:0"))
    before = loading_seconds(work.driver.device)
    replay = work.driver.capture(work)
    assert (loaded := loading_seconds(work.driver.device)) > before
    gpu.contexts.append(FIRST_CONTEXT)
    gpu.calls.clear()
    replay()
    work()
    assert gpu.calls[1::2] == ["cuGraphLaunch", "cuMemsetD8Async", "cuLaunchKernel"]
    assert gpu.calls[::2] == ["cuCtxGetCurrent"] * 3
    assert loading_seconds(work.driver.device) == loaded
    gpu.contexts.pop()


def test_a_graph_has_the_higher_degrees_compiled_before_they_are_needed(gpu, monkeypatch):
    asked, driver = [], GpuDriver("cuda:0")
    monkeypatch.setattr(gpu_module, "compile_kernel", lambda kernel, _: asked.append(kernel))
    monkeypatch.setattr(driver, "load", list)
    monkeypatch.setattr(driver, "_instantiate", lambda _: None)
    monkeypatch.setattr(driver, "_destroy", id)
    driver._bundle([Launch(catalogue.update(1), (1, 1, 1), (1, 1, 1), None, b"")])
    driver._compilers.shutdown()
    assert set(asked) == {catalogue.update(2), catalogue.update(3)}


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
    assert gpu.streams_used == gpu.live("graph") == []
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
        "cuGraphCreate",
        "cuGraphAddMemsetNode",
        "cuGraphAddKernelNode",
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
        work()
        return work.is_done()

    gpu.failures[name] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(CudaError, match=f"{name.removesuffix('WithFlags')}.*_UNKNOWN.*doctor"):
        run()
    assert gpu.live("graph") == []
    assert run()


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (CUresult.CUDA_ERROR_OUT_OF_MEMORY, torch.OutOfMemoryError, "adam.cu"),
        (CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CudaError, "Update the NVIDIA driver"),
    ],
)
def test_errors_that_callers_act_on(gpu, status, error, words):
    gpu.failures["cuModuleLoadData"] = status
    with pytest.raises(error, match=words):
        Work(GpuDriver("cuda:0"))()


def test_each_remedy_is_for_an_error_that_exists():
    assert all(hasattr(CUresult, name) for name in gpu_module._REMEDIES)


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
