"""Cards and drivers, as a stand-in for nvidia-smi reports them."""

import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from splatkit.cli.main import main
from splatkit.core.errors import InputError
from splatkit.kernels import cards, readiness
from splatkit.kernels.backend import choose_device

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
RUN = Path(__file__).parents[2] / "scripts" / "run.py"
ADA, OLD_ADA = "NVIDIA GeForce RTX 4090, 581.15, 8.9", "NVIDIA GeForce RTX 4090, 535.183.01, 8.9"
BLACKWELL, PASCAL = "NVIDIA GeForce RTX 5090, 575.57.08, 12.0", "GeForce GTX 1080, 580.65, 6.1"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it with what nvidia-smi prints, or None for no such program."""

    def set_up(answer, status=0, torch_cuda=None, capability=None, on_bus=True):
        if answer is not None:
            (smi := tmp_path / "nvidia-smi").write_text(
                f"#!/bin/sh\necho {shlex.quote(answer)}\nexit {status}\n"
            )
            smi.chmod(0o755)
        (device := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n" if on_bus else "0x8086\n")
        (device / "class").write_text("0x030000\n")
        monkeypatch.setattr(cards, "_PCI_DEVICES", device.parent)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(capability)))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    monkeypatch.setattr(readiness, "_card", cards.find_card)
    readiness._warn_once.cache_clear()
    return set_up


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ({"answer": ADA}, "torch==2.13.0+cu130 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.0.*'"),
        ({"answer": OLD_ADA, "torch_cuda": "13.0"}, "download.pytorch.org/whl/cu126`"),
        ({"answer": f"{PASCAL}\n{OLD_ADA}", "torch_cuda": "13.2"}, "torch==2.13.0+cu126"),
        ({"answer": BLACKWELL, "torch_cuda": "13.0"}, "torch==2.11.0+cu128"),
        ({"answer": BLACKWELL, "torch_cuda": "12.6", "capability": (12, 0)}, "2.11.0+cu128"),
        ({"answer": PASCAL, "torch_cuda": "13.0", "capability": (6, 1)}, "capability 6.1"),
        ({"answer": "Tesla T4, 515.43, 7.5", "torch_cuda": "13.0"}, "driver 580 or newer"),
        ({"answer": ADA, "torch_cuda": "13.0"}, "restart the machine"),
        ({"answer": "Driver/library version mismatch", "status": 18}, "version mismatch"),
        ({"answer": None}, "--gpus all"),
    ],
)
def test_an_unusable_card_is_named_once_with_its_remedy(machine, caplog, setting, remedy):
    machine(**setting)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    (warning,) = caplog.messages
    assert remedy in warning
    with pytest.raises(InputError) as refusal:
        choose_device("cuda")
    assert str(refusal.value) in warning


def test_the_cuda_build_for_windows_lacks_only_the_bindings(machine, monkeypatch, caplog):
    machine(ADA, torch_cuda="12.8", capability=(8, 9))
    assert choose_device("auto") == torch.device("cuda", 0) and not caplog.messages
    monkeypatch.setattr(readiness, "_has_bindings", lambda: False)
    assert choose_device("auto") == torch.device("cpu")
    assert "install 'cuda-bindings==12.*' 'nvidia-cuda-nvrtc-cu12==12.8.*'`" in caplog.text


@pytest.mark.parametrize("case", ["no card", "a driver alone", "hidden", "not wanted"])
def test_nothing_is_said_where_no_card_is_missed(machine, monkeypatch, caplog, case):
    if case in ("no card", "a driver alone"):
        machine(None if case == "no card" else "NVIDIA-SMI has failed", 9, on_bus=False)
    else:
        machine(ADA)
    if case == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("cpu" if case == "not wanted" else "auto") == torch.device("cpu")
    assert not caplog.messages


def test_a_run_says_it_first(machine, tiny_scene, tmp_path, capsys):
    machine(OLD_ADA, torch_cuda="13.0")
    flags = ["--scene", tiny_scene, "--out", tmp_path / "run", "--steps", 2]
    assert main(["train", *map(str, flags)]) == 0
    first = capsys.readouterr().err.splitlines()[0]
    assert first.startswith("warning: NVIDIA GeForce RTX 4090: cannot be used")
    assert f"{sys.executable} -m pip install torch==2.13.0+cu126" in first


@pytest.mark.parametrize(
    ("system", "answer", "wanted", "is_for_a_card"),
    [
        ("linux", ADA, "torch==2.13.0", True),
        ("win32", ADA, "torch==2.13.0+cu130", True),
        ("linux", OLD_ADA, "torch==2.13.0+cu126", True),
        ("win32", BLACKWELL, "torch==2.11.0+cu128", True),
        ("win32", PASCAL, "torch==2.13.0", False),
        ("darwin", None, "torch==2.13.0", False),
    ],
)
def test_run_py_takes_the_torch_that_fits(
    machine, monkeypatch, system, answer, wanted, is_for_a_card
):
    machine(answer, on_bus=bool(answer))
    monkeypatch.setattr(sys, "path", list(sys.path))
    fitting_torch = runpy.run_path(str(RUN))["fitting_torch"]
    monkeypatch.setattr(sys, "platform", system)
    arguments, has_card = fitting_torch()
    assert (arguments[0], has_card) == (wanted, is_for_a_card)


def test_run_py_asks_with_no_package_installed(machine):
    machine(OLD_ADA)
    code = f"import runpy; print(*runpy.run_path({str(RUN)!r})['fitting_torch']()[0])"
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True)
    assert "+cu126" in printed
