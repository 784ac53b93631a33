"""Installs that lack something: a package without a wheel, or the CPU kernels."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import splatkit
from splatkit.cli.main import main
from splatkit.kernels import backend
from splatkit.kernels.cpu import instruction_sets
from tests.pretend_gpu import pretend_gpu
from tests.scene_fixtures import metrics_of

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.11", True),
        ("win32", "AMD64", "3.14", True),
        ("darwin", "arm64", "3.12", True),
        ("linux", "aarch64", "3.12", False),
        ("linux", "x86_64", "3.15", False),
        ("win32", "ARM64", "3.12", False),
    ],
)
def test_pycolmap_is_required_only_where_it_has_a_wheel(system, machine, python, has_wheel):
    (pycolmap,) = [Requirement(line) for line in PROJECT["dependencies"] if "pycolmap" in line]
    where = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    assert pycolmap.marker.evaluate(where) == has_wheel


@pytest.fixture
def lose_cpu_kernels(monkeypatch):
    def lose():
        for name in instruction_sets():
            monkeypatch.setitem(sys.modules, f"splatkit.kernels._cpu_{name}", None)
        backend._native_backend.cache_clear()

    return lose


def test_without_cpu_kernels_the_cpu_is_refused_at_once(lose_cpu_kernels, tmp_path, capsys):
    lose_cpu_kernels()
    flags = ["--scene", str(tmp_path), "--out", str(tmp_path / "run"), "--device", "cpu"]
    for command in (["train", *flags], ["doctor", "--device", "cpu"]):
        assert main(command) == 1
        assert "install a C++ compiler" in "".join(capsys.readouterr())


def test_a_gpu_needs_no_cpu_kernels(lose_cpu_kernels, tiny_scene, tmp_path):
    run = tmp_path / "run"
    commands = [
        ["train", "--scene", tiny_scene, "--out", run, "--steps", 8, "--max-gaussians", 300],
        ["export", run, tmp_path / "a.sog"],
        ["render", run, "--out", tmp_path / "frames", "--path", "orbit", "--frames", 1],
    ]
    with pretend_gpu():
        lose_cpu_kernels()
        for command in commands:
            assert main(list(map(str, command))) == 0
    assert metrics_of(run)["steps"] == 8 and len(splatkit.load(tmp_path / "a.sog")) > 100
