"""Whole runs behind the stand-in driver. test_gpu.py runs these in a process of their own."""

import gc

import pytest
import torch
from cuda.bindings.driver import CUresult

from splatkit.cli.main import main
from splatkit.kernels.backend import backend_for
from splatkit.kernels.cuda import cache
from splatkit.kernels.cuda.gpu import GpuDriver
from splatkit.kernels.errors import KernelMismatch
from splatkit.scenes import load_scene
from splatkit.training import self_check, view_checks
from splatkit.training.config import Config, with_changes
from splatkit.training.doctor import Check
from tests.kernels.cuda.broken import run_wrongly
from tests.kernels.cuda.drivers import Work
from tests.pretend_gpu import GPU
from tests.scene_fixtures import QUICK_FLAGS
from tests.stand_in import MOST_DECIBELS, stand_in_gpu, train_on_both

SPLATS = Config(method="splats")


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Each test meets the GPU for the first time, with its kernels compiled."""
    passes = {}

    class Memory:
        read_entry = passes.get
        write_entry = staticmethod(lambda key, _, text: passes.update({key: text}))

    monkeypatch.setattr(self_check, "cache", Memory)
    return passes


@pytest.fixture
def break_kernel(monkeypatch):
    """Its graphs run their commands one by one from then on."""
    run = GpuDriver._run

    def spoil(name):
        def wrongly(driver, command):
            run_wrongly(command, lambda each: run(driver, each), name)

        def bundle(driver, commands):
            return lambda: [wrongly(driver, command) for command in commands]

        monkeypatch.setattr(GpuDriver, "_run", wrongly)
        monkeypatch.setattr(GpuDriver, "_bundle", bundle)

    return spoil


def train(scene, out, *flags):
    return main(["train", "--scene", str(scene), "--out", str(out), "--device", "cuda", *flags])


def test_a_run_that_grows_and_overflows_scores_as_on_the_cpu(tiny_scene, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "_gpu_driver", lambda _: None)  # Its graphs would count too.
    seeds = len(load_scene(tiny_scene).points)
    flags = f"--steps 40 --max-gaussians {seeds + 300} --splats.initial-scale 3 --scene".split()
    on_cpu, emulated, calls = train_on_both([*flags, str(tiny_scene), *QUICK_FLAGS], tmp_path)
    assert emulated["gaussians"] > seeds
    assert abs(emulated["psnr"] - on_cpu["psnr"]) < MOST_DECIBELS
    assert calls.count("cuGraphLaunch") > emulated["steps"] == 40, "steps were void, and repeated"
    assert calls.count("cuGraphInstantiateWithFlags") > 4
    gc.collect()
    assert calls.count("cuGraphInstantiateWithFlags") - calls.count("cuGraphExecDestroy") <= 1


def test_the_stand_in_refuses_a_graph_whose_memory_is_freed():
    with pytest.raises(AssertionError, match="has been freed"), stand_in_gpu():
        work = Work(backend_for(GPU).driver, device=GPU)
        replay = work.driver.capture(work)
        replay()
        assert work.is_done()
        work.copy.data = work.copy.clone()
        replay()


def test_a_pass_is_remembered_and_changes_nothing(tiny_scene):
    scene = load_scene(tiny_scene)
    points, random = scene.points.clone(), torch.get_rng_state()
    with stand_in_gpu() as gpu:
        self_check.check_device(SPLATS, scene, GPU)
        assert "cuGraphLaunch" in gpu.calls
        assert scene.points.equal(points) and torch.get_rng_state().equal(random)
        gpu.calls.clear()
        self_check.check_device(SPLATS, scene, GPU)
        assert "cuLaunchKernel" not in gpu.calls


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (torch.cuda, "get_device_name", "another GPU"),
        (self_check, "_sources", ["other kernels"]),
    ],
)
def test_a_pass_holds_for_one_gpu_and_source(tmp_path, monkeypatch, owner, name, other):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(self_check, "cache", cache)
    right, wrong = (Check("the same", lambda e=error: {"it": e}) for error in (0, 1))
    with stand_in_gpu(), monkeypatch.context() as patch:
        self_check.require([right], GPU)
        self_check.require([wrong], GPU)
        patch.setattr(owner, name, lambda *_: other)
        for _ in range(2):
            with pytest.raises(KernelMismatch):
                self_check.require([wrong], GPU)


@pytest.mark.parametrize("judge", ["cpu", "twin"])
@pytest.mark.parametrize("name", ["blend", "differentiate_loss", "blend_backward", "update"])
def test_the_step_on_the_scene_finds(tiny_scene, break_kernel, monkeypatch, name, judge):
    monkeypatch.setattr(view_checks, "_cpu_can_judge", lambda *_: judge == "cpu")
    break_kernel(name)
    with stand_in_gpu(), pytest.raises(KernelMismatch, match="a step on the scene"):
        self_check.check_device(SPLATS, load_scene(tiny_scene), GPU)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "blend_backward"),
        ("--batch 2", "adam"),
        ("--optimizer lm", "block_step"),
        ("--optimizer lm --lm.joint", "blend_tangent"),
        ("--splats.growth.strategy mcmc", "perturb"),
        ("--method surface", "blend_surfels"),
        ("--method reflective", "trace"),
        ("--method nerf", "encode"),
        ("--offload STORE", "unpack_blocks"),
    ],
)
def test_a_broken_kernel_stops_the_run(tiny_scene, tmp_path, capsys, break_kernel, flags, name):
    break_kernel(name)
    flags = flags.replace("STORE", str(tmp_path / "store")).split()
    with stand_in_gpu():
        assert train(tiny_scene, tmp_path / "run", "--steps", "2", *flags) == 1
    said = capsys.readouterr().err
    assert "compute wrongly" in said and "a pretend GPU" in said and "send us" in said
    assert not (tmp_path / "run" / "config.toml").exists()


@pytest.mark.parametrize(
    ("changes", "name"), [({"method": "dynamic"}, "Spacetime"), ({"ranks": 2}, "bands")]
)
def test_clips_and_ranks_have_their_checks(tiny_scene, monkeypatch, changes, name):
    asked = []
    monkeypatch.setattr(self_check, "require", lambda wanted, _: asked.extend(wanted))
    with stand_in_gpu():
        self_check.check_device(with_changes(SPLATS, changes), load_scene(tiny_scene), GPU)
    assert any(check.name.startswith(name) for check in asked)


def test_a_cuda_error_is_one_message(tiny_scene, tmp_path, capsys):
    with stand_in_gpu() as gpu:
        gpu.failures["cuGraphLaunch"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        assert train(tiny_scene, tmp_path / "run", "--steps", "2") == 1
    (error,) = [line for line in capsys.readouterr().err.splitlines() if "error" in line.lower()]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in error and "splatkit doctor" in error
