"""A run that cannot go on says so in one message, and keeps all that was good."""

import itertools
import math
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import splatkit
from splatkit.api.launch import start_run
from splatkit.cli.main import COMMANDS, main
from splatkit.core.table import Table
from splatkit.extend import SplatMethod
from splatkit.kernels.cpu import CpuBackend
from splatkit.kernels.errors import CudaError
from splatkit.placements.checkpoint import Checkpoint
from splatkit.training.loop import Health, NotFinite, Trainer, are_finite
from splatkit.training.saver import OutOfMemory
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import QUICK, QUICK_FLAGS, metrics_of

CPU = torch.device("cpu")
NERF = "--method nerf --nerf.batch 512 --nerf.grid.log2-rows 10"


def train(capsys, scene, out, flags):
    common = ["--scene", scene, "--out", out, "--device", "cpu", "--downscale", 2, "--eval"]
    status = main(["train", *map(str, common), *QUICK_FLAGS, *flags.split()])
    return status, capsys.readouterr().err


def saved(run):
    return Checkpoint.read(run / "checkpoint.safetensors", CPU)


def spoil(monkeypatch, kernel, field, operation=None, when=lambda: True):
    """The kernel finds NaN in one of its tensors, as if the one before it were broken."""
    whole = getattr(CpuBackend, kernel)

    def broken(self, *given):
        if operation in (None, given[0]) and when():
            tensor = given[-1]
            for name in field.split("."):
                tensor = tensor.values[name]
            tensor.detach().fill_(math.nan)
        whole(self, *given)

    monkeypatch.setattr(CpuBackend, kernel, broken)


@pytest.mark.usefixtures("ranks_as_threads")
@pytest.mark.parametrize(
    ("flags", "fault", "named"),
    [
        ("", ("update", "splat_gradients"), "gradients"),
        ("", ("photometric_loss", "image"), "loss"),
        ("", ("update", "first_moments.means"), "values"),
        ("--batch 2", ("project_backward", "splat_gradients"), "gradients"),
        ("--batch 2", ("adam", "gradients"), "values"),
        ("--ranks 2", ("update", "splat_gradients"), "gradients"),
        ("--offload STORE", ("update", "splat_gradients"), "gradients"),
        ("--method elastic", ("update", "color_gradients"), "gradients"),
        ("--method surface", ("photometric_loss", "image"), "loss"),
        ("--optimizer lm", ("run", "splat_gradients", "block_step"), "gradients"),
        ("--optimizer lm --lm.views 2", ("project_backward", "splat_gradients"), "gradients"),
    ],
)
def test_a_broken_kernel_stops_the_run_and_spares_its_checkpoint(
    tiny_scene, tmp_path, monkeypatch, capsys, flags, fault, named
):
    run, flags = tmp_path / "run", flags.replace("STORE", str(tmp_path / "store"))
    assert train(capsys, tiny_scene, run, f"{flags} --steps 20")[0] == 0
    good = {file: file.read_bytes() for file in run.glob("*.safetensors")}
    spoil(monkeypatch, *fault)
    flags += " --splats.growth.end 0" * ("lm" in flags)
    status, errors = train(capsys, tiny_scene, run, f"{flags} --resume --steps 200")
    assert status == 1 and errors.count("error:") == 1 and f"{named} " in errors.split("error:")[1]
    assert "last good checkpoint" in errors and not (run / "metrics.json").exists()
    assert all(file.read_bytes() == content for file, content in good.items())


@pytest.mark.parametrize("steps", [2, 200])
@pytest.mark.parametrize("command", ["nerf", "fit"])
def test_a_fields_gradients_are_watched_too(
    tiny_scene, tmp_path, monkeypatch, capsys, command, steps
):
    whole = CpuBackend.run

    def broken(self, name, arguments):
        whole(self, name, arguments)
        if "backward" in name and (found := arguments.values.get("weight_gradients")) is not None:
            found.fill_(math.nan)

    monkeypatch.setattr(CpuBackend, "run", broken)
    if command == "nerf":
        status, errors = train(capsys, tiny_scene, tmp_path, f"{NERF} --steps {steps}")
    else:
        photo = next((tiny_scene / "images").iterdir())
        flags = ["--out", str(tmp_path), "--steps", str(steps), "--device", "cpu"]
        status, errors = main(["fit", "image", str(photo), *flags]), capsys.readouterr().err
    assert status == 1 and "gradients have not been finite" in errors
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("fault", ["gradients", "values"])
def test_no_bad_state_is_checkpointed_however_often_one_is_due(
    tiny_scene, tmp_path, monkeypatch, fault
):
    class Failing(SplatMethod):
        def after_update(self, table, clock, status):
            steps.append(clock.step)
            if clock.step == 41 and fault == "values":
                table["sh0"][::10] = math.nan

    steps = []
    spoil(
        monkeypatch, "update", "splat_gradients", when=lambda: fault == "gradients" and 40 in steps
    )
    monkeypatch.setattr("splatkit.training.saver.Saver.is_due", lambda *_: True)
    with pytest.raises(NotFinite, match=fault):
        splatkit.train(tiny_scene, out=tmp_path, method=Failing, steps=300, device="cpu")
    assert saved(tmp_path).steps == 40 and saved(tmp_path).table["sh0"].isfinite().all()


def test_stray_rows_and_a_passing_fault_stop_nothing():
    health, values = Health(), torch.ones(1000, 3)
    for done, loss in enumerate([1, math.nan, math.nan, 1, math.inf], 1):
        health.note(20, loss, lost_gradients=False)
        health.check(20 * done, is_last=done == 5)
    assert health.is_suspect
    values[:10] = math.nan
    assert are_finite([values]) and not are_finite([values[:500]]) and not are_finite([values[:1]])


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "error",
    [
        CudaError("cuGraphLaunch on cuda:0: CUDA_ERROR_ILLEGAL_ADDRESS"),
        torch.AcceleratorError("CUDA error: an illegal memory access\nFor debugging, pass..."),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\nSee the manual"),
    ],
    ids=["ours", "torch", "cublas", "memory"],
)
def test_a_failure_of_the_gpu_is_one_line_in_every_command(monkeypatch, capsys, command, error):
    monkeypatch.setattr(f"splatkit.cli.{command}.main", raising(error))
    assert main([command]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and ("CUDA" in line or "GPU's memory" in line)


def test_the_first_failure_speaks_and_a_bug_keeps_its_trace(
    tiny_scene, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(CpuBackend, "update", raising(CudaError("the kernel's fault")))
    sticky = torch.AcceleratorError("CUDA error: unspecified launch failure")
    monkeypatch.setattr("splatkit.kernels.backend.Status.read", raising(sticky))
    status, errors = train(capsys, tiny_scene, tmp_path, "--steps 5")
    assert status == 1 and errors.endswith("error: the kernel's fault\n")
    monkeypatch.setattr("splatkit.cli.info.main", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        main(["info"])


class Starving(TorchFunctionMode):
    """Memory runs out at the torch call of this number."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.left -= function.__name__ not in ("__get__", "__len__", "detach")
        if self.left == 0:
            self.left = -1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*args, **(kwargs or {}))


def test_a_table_is_put_back_exactly_wherever_memory_runs_out():
    def table():
        return Table({"a": torch.arange(6.0), "b": torch.eye(6)}, {"c": torch.arange(6)})

    sources = torch.tensor([4, 4, 0, 2, 2, 2, 5])
    for number in itertools.count(1):
        changed = table()
        try:
            with Starving(number):
                changed.take_rows(sources)
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, changed.flattened().values(), table().flattened().values()))
        else:
            break
    assert number > 6 and torch.equal(changed.state["c"], sources)


@pytest.mark.parametrize("strategy", ["budget", "classic", "mcmc"])
def test_memory_may_run_out_anywhere_in_a_round(tiny_scene, tmp_path, monkeypatch, strategy):
    splats = QUICK | {"growth": QUICK["growth"] | {"strategy": strategy}}
    asked = {"scene": tiny_scene, "steps": 60, "downscale": 2, "device": "cpu", "splats": splats}
    whole, refine = start_run(asked | {"eval": True}, out=tmp_path / "whole"), Trainer._refine
    for number in range(10, 1000, 45):

        def starved(self, clock, number=number):
            with Starving(number if clock.step == 20 else -1):
                refine(self, clock)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_refine", starved)
            try:
                start_run(asked | {"eval": True}, out=(run := tmp_path / str(number)))
                break
            except OutOfMemory:
                assert saved(run).steps == 20
        assert start_run({}, out=run, resume=True).metrics["psnr"] > whole.metrics["psnr"] - 1
    assert 100 < number < 900


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--max-gaussians"),
        ("--method elastic", "--max-gaussians"),
        ("--batch 2 --max-gaussians 100 --downscale 1", "--downscale"),
        ("--optimizer lm --lm.views 2 --lm.iterations 8", "--optimizer"),
        (NERF, "--nerf.batch"),
    ],
)
def test_the_command_that_a_starved_run_prints_finishes_it_with_less(
    tiny_scene, tmp_path, monkeypatch, capsys, flags, named
):
    queue, run, sizes = Trainer._queue_steps, tmp_path / "it's a run", []

    def starved(self, should_stop):
        with Starving(1 if self.schedule.done >= 60 else -1):
            sizes.append(len(self.placement))
            torch.empty(1)
            return queue(self, should_stop)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_queue_steps", starved)
        status, errors = train(capsys, tiny_scene, run, f"{flags} --steps 80")
    assert status == 1 and errors.count("error:") == 1 and saved(run).steps >= 60
    command = shlex.split(errors.split("To go on: splatkit ")[1])
    unchanged = shutil.copytree(run, tmp_path / "unchanged")
    assert named in command and main(command) == 0
    splatkit.train(out=unchanged, resume=True)
    assert metrics_of(run)["psnr"] > metrics_of(unchanged)["psnr"] - 1
    assert named != "--max-gaussians" or metrics_of(run)["gaussians"] <= 0.8 * sizes[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_real_lack_of_host_memory_still_saves(tiny_scene, tmp_path):
    script = """
import resource, sys, psutil, splatkit.extend
class Greedy(splatkit.extend.SplatMethod):
    def after_update(self, table, clock, status):
        if clock.step == 30:
            used = psutil.Process().memory_info().vms
            resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, resource.RLIM_INFINITY))
            self.hoard = []
            while True:
                self.hoard.append(table["means"].new_empty(2**18))
splatkit.train(sys.argv[1], out=sys.argv[2], method=Greedy, steps=50, device="cpu")
"""
    command = [sys.executable, "-c", script, tiny_scene, tmp_path]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    # The step that it struck in was not completed.
    assert "OutOfMemory: Memory ran out" in errors and saved(tmp_path).steps == 29
