"""Ranks as real processes: started by --ranks and by torchrun, killed, and cut off."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import splatkit
from splatkit.core.errors import RankLost
from splatkit.extend import SplatMethod
from splatkit.kernels.backend import choose_device
from splatkit.placements.checkpoint import Checkpoint
from splatkit.placements.sharded.cluster import Job, find_job
from splatkit.placements.sharded.watchdog import GRACE_SECONDS
from tests.distributed.threads import CPU, train_on
from tests.scene_fixtures import QUICK, QUICK_FLAGS, metrics_of, start_splatkit
from tests.training.test_resume import model_bytes, wait_for_new_checkpoint

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
STEPS = 240


def flags(scene, out, *more):
    common = ["--steps", STEPS, "--device", "cpu", "--checkpoint-seconds", 0, *QUICK_FLAGS]
    return ["train", "--scene", scene, "--out", out, *common, *more]


def start(*command, **options):
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


def launched(launcher, rank, port):
    """The variables that a launcher gives one of two ranks on this machine."""
    own = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank}
    own = own if launcher == "srun" else {"WORLD_SIZE": 2, "RANK": rank}
    own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return os.environ | {name: str(value) for name, value in own.items()}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def undisturbed(tiny_scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    train_on(2, {"scene": tiny_scene, "steps": STEPS, "splats": QUICK}, out=out)
    return model_bytes(out)


@pytest.fixture
def reaped():
    """Takes processes, and ends what is left of them and theirs after the test."""
    started = []
    yield lambda process: started.append(process) or process
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()


@posix
def test_a_killed_rank_is_named_and_costs_only_the_last_steps(
    tiny_scene, tmp_path, undisturbed, reaped
):
    process = reaped(start_splatkit(*flags(tiny_scene, tmp_path, "--ranks", 2)))
    wait_for_new_checkpoint(tmp_path, process)
    (worker,) = psutil.Process(process.pid).children()
    assert listening(worker) == listening(process) == {"127.0.0.1"}
    worker.kill()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Traceback" not in errors, errors
    assert "Rank 1 was ended by a signal" in errors and "--resume" in errors
    assert 0 < Checkpoint.read(tmp_path / "checkpoint.safetensors", CPU).steps < STEPS

    model = splatkit.train(out=tmp_path, resume=True, checkpoint_seconds=100)
    assert model_bytes(tmp_path) == undisturbed and len(model) == metrics_of(tmp_path)["gaussians"]
    assert not [each for each in psutil.Process().children() if "node" not in each.name()]


@posix
@pytest.mark.parametrize(("launcher", "warned"), [("srun", 1), ("torchrun", 0)])
def test_launched_ranks_listen_where_asked_and_all_save_when_one_is_warned(
    tiny_scene, tmp_path, reaped, port, launcher, warned
):
    words = flags(tiny_scene, tmp_path, "--steps", 10**5)
    ranks = [reaped(start_splatkit(*words, env=launched(launcher, n, port))) for n in range(2)]
    wait_for_new_checkpoint(tmp_path, ranks[0])
    assert [listening(rank) for rank in ranks] == [{"127.0.0.1"}] * 2
    ranks[warned].send_signal(signal.SIGUSR1)
    assert all("Stopped and saved" in rank.communicate(timeout=60)[1] for rank in ranks)
    saved = Checkpoint.read(tmp_path / "checkpoint.safetensors", CPU)
    assert torch.equal(splatkit.load(tmp_path).means, saved.table["means"])


@posix
def test_ranks_that_train_blocks_stop_together(tiny_scene, tmp_path, reaped):
    words = flags(tiny_scene, tmp_path, "--ranks", 2, "--blocks", 2, "--steps", 10**6)
    process = reaped(start_splatkit(*words))
    for block in ("000", "001"):
        wait_for_new_checkpoint(tmp_path / "blocks" / block, process)
    process.send_signal(signal.SIGUSR1)
    assert "Stopped and saved" in process.communicate(timeout=60)[1]
    assert len(list(tmp_path.glob("blocks/*/model.safetensors"))) == 2


STALLING = """
import sys, time
import splatkit
from splatkit.kernels.backend import choose_device
from splatkit.extend import SplatMethod

class SlowToImport:
    def __reduce__(self):
        return time.sleep, (600 * (sys.argv[1] == "importing on 1"),)

class Stalling(SplatMethod):
    dependency = SlowToImport()

    def initial_table(self):
        if sys.argv[1] == f"seeding on {self.setup.part}":
            time.sleep(600)
        return super().initial_table()

splatkit.train(sys.argv[2], out="run", method=Stalling, ranks=2, rank_timeout=2, device="cpu")
"""


@pytest.mark.parametrize("where", ["importing on 1", "seeding on 1", "seeding on 0"])
def test_a_rank_that_stalls_while_starting_ends_the_run(tiny_scene, tmp_path, reaped, where):
    (tmp_path / "script.py").write_text(STALLING)
    process = reaped(start(sys.executable, "script.py", where, tiny_scene, cwd=tmp_path))
    # It returns only once the worker, too, has closed the pipes.
    errors = process.communicate(timeout=50)[1]
    assert process.returncode == 1 and f"Rank {where[-1]} has stalled" in errors, errors


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_ends_the_run(tiny_scene, tmp_path, monkeypatch, port, rank):
    monkeypatch.setattr(os, "environ", launched("srun", rank, port))
    with pytest.raises((RankLost, splatkit.InputError), match=f"127.0.0.1:{port}"):
        splatkit.train(tiny_scene, out=tmp_path, rank_timeout=1)


@posix
def test_torchrun_restarts_from_the_checkpoint(tiny_scene, tmp_path, undisturbed, reaped):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    torchrun += ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "splatkit"]
    process = reaped(start(*torchrun, *flags(tiny_scene, tmp_path)))
    wait_for_new_checkpoint(tmp_path, process)
    psutil.Process(process.pid).children()[-1].kill()
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0 and "Resuming" in errors, errors
    assert output.count("Trained") == 1 and model_bytes(tmp_path) == undisturbed


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined only to each other by a cable named `cable` at both ends."""
    names = [f"splatkit-{secrets.token_hex(3)}-{number}" for number in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names):
        commands.append(f"-n {name} address add 192.0.2.{number + 1}/24 dev cable")
        commands += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command of iproute2")
    try:
        for command in commands:
            done = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"cannot make network namespaces here: {done.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_train_together_and_stop_when_cut_apart(
    two_hosts, tiny_scene, tmp_path, undisturbed, reaped
):
    """They are started as srun would, and the second host cannot see the run folder."""

    def start_hosts(*more):
        hosts = []
        for rank, name in enumerate(two_hosts):
            (folder := tmp_path / f"host {rank}").mkdir(exist_ok=True)
            slurm = {"STEP_NUM_TASKS": "2", "PROCID": str(rank), "STEP_NODELIST": "192.0.2.[1-2]"}
            environment = os.environ | {f"SLURM_{key}": value for key, value in slurm.items()}
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "splatkit"]
            command += flags(tiny_scene, "run", *more)
            hosts.append(reaped(start(*command, env=environment, cwd=folder)))
        return hosts

    run, hosts = tmp_path / "host 0" / "run", start_hosts("--rank-timeout", 4)
    wait_for_new_checkpoint(run, hosts[0])
    subprocess.run(["ip", "-n", two_hosts[1], "link", "set", "cable", "down"], check=True)
    cut = time.monotonic()
    for host in hosts:
        errors = host.communicate(timeout=120)[1]
        assert host.returncode == 1 and "Traceback" not in errors, errors
        assert "has not answered" in errors and "--resume" in errors
    assert time.monotonic() - cut < 5 * (4 + GRACE_SECONDS)

    subprocess.run(["ip", "-n", two_hosts[1], "link", "set", "cable", "up"], check=True)
    for host in start_hosts("--resume", "--rank-timeout", 60):
        errors = host.communicate(timeout=200)[1]
        assert host.returncode == 0, errors
    assert model_bytes(run) == undisturbed and not any((tmp_path / "host 1").iterdir())


def test_bad_requests_start_no_process(tiny_scene, tiny_run, tmp_path, monkeypatch):
    class Local(SplatMethod):
        name, lock = "local", threading.Lock()

    choose_device("auto")  # This asks the driver for a card, once.
    monkeypatch.setattr(subprocess, "Popen", None)
    for options, message in [
        ({"out": tiny_run}, "already holds a run"),
        ({"method": Local}, "must send your method, losses and scene to other processes"),
        ({"ranks": 0}, "ranks: is 0"),
        ({"batch": 0}, "batch: is 0"),
    ]:
        with pytest.raises(splatkit.InputError, match=message):
            splatkit.train(tiny_scene, **{"out": tmp_path, "ranks": 2} | options)
    launched = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(splatkit.InputError, match="the launcher started 4"):
        splatkit.train(tiny_scene, out=tmp_path, ranks=2)


def test_a_launchers_variables():
    assert find_job({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None  # sbatch without srun
    assert find_job({"SLURM_STEP_NUM_TASKS": "1", "RANK": "3"}) is None
    srun = {"STEP_NUM_TASKS": "8", "PROCID": "5", "LOCALID": "1", "JOB_ID": "1234567"}
    srun = {f"SLURM_{name}": value for name, value in srun.items()}
    for hosts, first in [
        ("gpu[03-07,12],login1", "gpu03"),
        ("a,b[1-2]", "a"),
        ("r[1,4]n[2-3]", "r1n2"),
    ]:
        assert find_job(srun | {"SLURM_STEP_NODELIST": hosts}) == Job(5, 8, 1, first, 23072)
    torchrun = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "head", "MASTER_PORT": "99"}
    assert find_job(srun | torchrun | {"LOCAL_RANK": "0"}) == Job(2, 3, 0, "head", 99)
    with pytest.raises(splatkit.InputError, match="RANK: is '3'"):
        find_job(torchrun | {"RANK": "3"})


@pytest.mark.gpu
def test_two_ranks_train_on_the_gpus_at_hand(tiny_scene, tmp_path):
    splatkit.train(tiny_scene, out=tmp_path, ranks=2, batch=2, steps=300, eval=True, device="cuda")
    metrics = metrics_of(tmp_path)
    assert metrics["transport"] == ("nccl" if torch.cuda.device_count() > 1 else "gloo")
    assert metrics["psnr"] > 22


@pytest.mark.gpu
def test_the_nccl_path_with_one_rank(tiny_scene, tmp_path):
    settings = {"scene": tiny_scene, "steps": 300, "eval": True, "device": "cuda"}
    metrics = train_on(1, settings | {"splats": QUICK | {"exposure": True}}, out=tmp_path).metrics
    assert metrics["transport"] == "nccl" and metrics["psnr"] > 22


NOTEBOOK = """
import json, os, sys
import splatkit
from splatkit.kernels.backend import choose_device

loaded = splatkit.load_scene(sys.argv[1], downscale=2, eval=True)
scene = splatkit.make_scene(loaded.train[:9], loaded.test[:1])
weight, calls, found = 3.0, [], {}
added = {
    "losses": [lambda frame, view: weight * (frame.rgb * view.image).mean()],
    "callback": lambda now: calls.append(os.getpid()),
}
for name, options in {"plain": {}, "one": added, "two": added | {"ranks": 2}}.items():
    model = splatkit.train(scene, out=name, steps=12, device="cpu", **options)
    found[name] = splatkit.evaluate(model, scene).psnr
print(json.dumps(found | {"calls": calls.count(os.getpid())}))
"""


def test_lambdas_and_own_views_reach_other_processes(tiny_scene, tmp_path):
    command = [sys.executable, "-c", NOTEBOOK, tiny_scene]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert found["two"] == pytest.approx(found["one"], abs=0.05) and found["calls"] == 24
    assert found["one"] < found["plain"] - 0.5
