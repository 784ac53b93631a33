"""The counter of benchmarks/projection, which is also what runs the kernels' inline PTX."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import splatkit
from benchmarks.projection import __main__ as benchmark
from benchmarks.projection import work
from benchmarks.projection.divergence import divergent_blocks
from benchmarks.projection.driver import CountingDriver
from benchmarks.projection.ptx import Program
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.cuda.compiler import compile_kernel
from splatkit.kernels.cuda.driver import Kernel
from splatkit.methods.context import Clock, Sample
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.raster.checks import relative_error, sample_camera, sample_model, sample_photo
from splatkit.training.checks import sample_setup
from splatkit.training.step import Step

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++").split()[0]),
    reason="the counter needs Linux and a C++ compiler",
)
CPU = torch.device("cpu")


def probe(name, bit=0):
    return Kernel(str(Path(__file__).with_name("counted.cu")), name, (("BIT", bit),))


def counted(kernel, blocks, gradients=None):
    driver, moments = CountingDriver(), torch.zeros(64)
    arguments = Arguments(
        "AdamArguments",
        values=torch.zeros(64 * blocks),
        gradients=gradients,
        first_moments=moments,
        second_moments=None,
        count=0,
        settings=Arguments("AdamSettings", beta1=0, beta2=0, epsilon=0),
        rate=0,
    )
    driver.launch(kernel, blocks, 64, arguments)
    return driver.take()[0].counts, moments


def test_a_warp_issues_what_any_of_its_lanes_needs_once():
    turns = torch.zeros(4, 32)
    turns[0], turns[1, 4], turns[2, :6] = 10, 50, torch.arange(6)
    counts, _ = counted(probe("turns"), 2, turns)
    # What is not in the chains is a few instructions a turn, and a few dozen a warp.
    assert 0 < counts.instructions - (10 * 300 + 50 * 100 + 5 * 300 + 4 * 1000) < 65 * 8 + 4 * 40
    assert 0 < counts.longest_warp - (50 * 100 + 1000) < 50 * 8 + 40


def test_sectors_are_counted():
    counts, sums = counted(probe("traffic"), 3, torch.zeros(192 * 16))
    assert sums[:16].tolist() == [12] * 16
    assert (counts.read, counts.written) == (192 + 2, 192 / 8 + 2)
    assert counts.requested == 6 * (32 + 1 + 4 + 2)
    # In each of 6 warps, 16 lanes share two sectors, and 16 repeat an address.
    assert (counts.atomics, counts.busiest_atomic) == (6 * (2 + 16), 6 * (1 + 8))


def test_words_of_one_bank_take_turns():
    counts, sums = counted(probe("banks"), 1)
    assert sums.tolist() == [63, 64, 65, 66] * 16
    assert counts.wavefronts == 2 * (32 + 1 + 4 + 1)


@pytest.mark.parametrize(("bit", "parts", "received"), [(0, 4, 3), (5, 0, 103)])
def test_a_shuffle_is_divergent_if_lanes_part_and_not_if_warps_do(bit, parts, received):
    kernel = probe("parted", bit)
    counts, values = counted(kernel, 1)
    assert (counts.divergent, values[2]) == (parts, received)
    assert bool(divergent_blocks(Program(compile_kernel(kernel, 90).image, "parted"))) == bool(
        parts
    )


def test_the_ptx_of_a_step_and_of_a_frame_agrees_with_the_cpu_kernels():
    model, camera = sample_model(3000), sample_camera(139, 75)

    def results():
        method = SplatMethod(sample_setup(model, SplatSettings(sh_interval=0), CPU))
        step = Step(method, Placement(table := method.initial_table()))
        while not step.settle().steps:
            step([Sample(0, camera, sample_photo(139, 75))], Clock(1, 0.0))
        return table.state, splatkit.Player(model).draw(camera)

    expected_state, expected_frame = results()
    with work.counting():
        state, frame = results()
    assert expected_state["means.first"].any()
    for name, expected in expected_state.items():
        assert relative_error(state[name].float(), expected.float()) < 1e-3, name
    assert (frame - expected_frame).square().mean() < 10**-5.5


def test_the_benchmark_counts_one_step_and_one_frame(tiny_scene, tmp_path, monkeypatch, capsys):
    splatkit.save(sample_model(100), tmp_path / "model.ply")
    flags = [tmp_path / "model.ply", tiny_scene, "--gaussians", 300, "--views", 2]
    monkeypatch.setattr(sys, "argv", ["projection", *map(str, flags), "--only", "step", "player"])
    benchmark.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum("STAND-IN of 300" in line for line in lines) == 2
    launches = [line.split()[1] for line in lines if line.startswith(("update ", "play "))]
    assert launches == ["1.00", "1.00"]
