import ctypes
import gc
import math
import os
import weakref
from pathlib import Path

import pytest
import torch

from splatkit.kernels.arguments import Arguments, _declarations
from splatkit.kernels.cuda.driver import Kernel
from tests.emulator import EmulatedDriver, KernelFault, run_under_address_sanitizer
from tests.kernels.cuda.drivers import every_driver

PROBES = str(Path(__file__).with_name("probes.cu"))
THREADS = torch.arange(128, dtype=torch.int32)


def probe(name, fault=False):
    return Kernel(PROBES, name, (("FAULT", int(fault)),))


def blank(struct, **given):
    fields = _declarations()[struct].items()
    return Arguments(struct, **{name: None if f.is_pointer else 0 for name, f in fields} | given)


def arguments_for(values):
    keys = torch.zeros(1, dtype=torch.int64, device=values.device)
    return blank("SortedPairs", ranges=values, keys=keys)


def run(name, fault=False, grid=1, block=128, size=128, driver=None):
    driver = driver or EmulatedDriver()
    values = torch.zeros(size, dtype=torch.int32, device=driver.device)
    driver.launch(probe(name, fault), grid, block, arguments_for(values))
    return values.cpu()


@every_driver
def test_built_ins(make_driver):
    def expected(thread):
        first, lane = thread // 32 * 32, thread % 32
        return [
            first + 3,
            thread // 8 * 8 + 1,
            thread ^ 5,
            thread - 3 if thread % 16 >= 3 else thread,
            thread + 3 if thread % 16 < 13 else thread,
            thread + 1 if lane < 31 else thread,
            0b1111 if first else 0b111,
            int(first == 32),
            int(first == 0),
            min(thread % 5, lane),
            16,
            1,
            0,
            sum(range(first, first + 32)),
            sum(range(first, thread + 1)),
            thread,
            thread + 1,
            1,
        ]

    rows = run("cooperate", block=64, size=64 * len(expected(0)), driver=make_driver())
    assert rows.view(-1, 64).T.tolist() == [expected(thread) for thread in range(64)]


def test_every_thread_runs_once_in_a_seeded_order():
    first, again, other = (
        run("take_tickets", grid=(2, 3, 4), block=(5, 3, 3), size=1080, driver=EmulatedDriver(seed))
        for seed in (1, 1, 2)
    )
    assert sorted(first.tolist()) == list(range(1080))
    assert first.tolist() == again.tolist() != other.tolist()
    blocks = (first[::45] // 45).tolist()
    assert blocks != sorted(blocks)


@pytest.mark.parametrize(
    ("name", "expected"), [("reverse_in_block", 127 - THREADS), ("reverse_in_warp", THREADS ^ 31)]
)
def test_a_missing_barrier_changes_the_result(name, expected):
    assert torch.equal(run(name), expected)
    assert not torch.equal(run(name, fault=True), expected)


def test_uninitialised_shared_memory_is_nan_in_every_block():
    assert run("count_in_shared", grid=3, size=3).view(torch.float32).tolist() == [128] * 3
    counts = run("count_in_shared", fault=True, grid=3, size=3).view(torch.float32).tolist()
    assert [math.isnan(count) for count in counts] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("index_shared", r"index 128 is outside.*thread \(127, 0, 0\) at .*probes.cu:\d+"),
        ("load_vector", "misaligned"),
        ("copy_vector", "misaligned"),
        ("follow_null", "at address"),
        ("shift_mask", "shift by 32"),
        ("skip_barrier", "divergent barrier: thread 64 has exited"),
        ("split_barrier", "divergent barrier: thread 64 waits at"),
        ("vote_in_branch", "deadlock"),
        ("leave_own_mask", "not in its mask"),
        ("read_exited_lane", "reads lane 16"),
    ],
)
def test_faults_name_the_kernel_and_leave_the_emulator_usable(name, message):
    with pytest.raises(KernelFault, match=f"^{name}: .*{message}"):
        run(name, fault=True)
    run(name)


@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [
        (2**31, 1, "grid"),
        ((1, 65536), 1, "grid"),
        (-1, 1, "grid"),
        (1, 0, "block"),
        (1, (1, 1, 65), "block"),
        (1, (64, 32), "CUDA's limits"),
        (1, 129, "launch bounds of 128"),
    ],
)
def test_invalid_launches(grid, block, message):
    with pytest.raises(KernelFault, match=f"^fill: .*{message}"):
        run("fill", grid=grid, block=block)


def test_the_wrong_kernel_struct_or_device():
    with pytest.raises(KernelFault, match="no such kernel"):
        run("absent")
    with pytest.raises(KernelFault, match="takes SortedPairs"):
        EmulatedDriver().launch(probe("fill"), 1, 1, blank("BlendArguments"))
    with pytest.raises(TypeError, match="cannot reach a tensor on meta"):
        EmulatedDriver().zero(torch.empty(4, device="meta"))
    with pytest.raises(TypeError, match="contiguous"):
        EmulatedDriver().zero(torch.empty(4)[::2])


@every_driver
def test_an_empty_grid_launches_nothing(make_driver):
    assert not run("fill", grid=(3, 0), driver=make_driver()).any()


@every_driver
def test_capture_runs_nothing_until_replayed(make_driver):
    driver = make_driver()
    values = torch.full((8,), 7, dtype=torch.int32, device=driver.device)
    kept = []

    def work():
        arguments = arguments_for(values)
        kept.append(weakref.ref(arguments.values["keys"]))
        driver.zero(values[2:6])
        driver.launch(probe("fill"), 1, 3, arguments)

    inner = driver.capture(work)
    outer = driver.capture(inner)
    gc.collect()
    assert values.tolist() == [7] * 8
    assert kept[0]() is not None
    for replay in (inner, outer, inner):
        values.fill_(7)
        replay()
        assert values.tolist() == [1, 1, 1, 0, 0, 0, 7, 7]


def test_a_failed_capture_stops_recording():
    driver = EmulatedDriver()
    with pytest.raises(ZeroDivisionError):
        driver.capture(lambda: 1 / 0)
    assert run("fill", driver=driver).all()


def test_the_host_keeps_its_subnormals():
    run("fill")
    assert ctypes.c_float(1e-40).value > 0


def test_a_stray_index_into_a_tensor(monkeypatch):
    if os.environ.get("SPLATKIT_EMULATOR_ASAN") == "1":
        if os.environ.get("SPLATKIT_TEST_STRAY"):
            assert run("fill").all()
            print("the correct kernel passed", flush=True)
            run("fill", fault=True)
        return
    monkeypatch.setenv("SPLATKIT_TEST_STRAY", "1")
    this_test = f"{__file__}::test_a_stray_index_into_a_tensor"
    result = run_under_address_sanitizer(this_test, "-s", check=False)
    assert result.returncode != 0
    assert "the correct kernel passed" in result.stdout
    assert "heap-buffer-overflow" in result.stdout
    assert "in fill" in result.stdout
