"""An old run stays until its replacement is complete, and killed writers leave nothing for ever."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import splatkit
from splatkit.api.launch import start_run
from splatkit.cli.main import main
from splatkit.core import files
from splatkit.training.run_folder import RunFolder
from splatkit.training.signals import WARNING_SIGNALS, Interrupted, stop_requests
from tests.scene_fixtures import metrics_of
from tests.training.test_recovery import stop_at
from tests.training.test_resume import posix


def contents(run):
    return {file.name: file.read_bytes() for file in run.glob("[!.]*") if file.is_file()}


def names(run):
    return {path.name for path in run.iterdir()} - {".lock"}


@contextlib.contextmanager
def full_disk():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def killed(run):
    return contextlib.nullcontext(lambda progress: sys.exit())


@posix
@pytest.mark.parametrize("method", ["splats", "nerf"])
@pytest.mark.parametrize("end", ["kill", "Ctrl-C", "full disk"])
def test_the_old_run_outlives_an_unfinished_one(tiny_run, tiny_scene, tmp_path, end, method):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    asked = {"scene": tiny_scene, "steps": 25, "device": "cpu", "method": method}
    asked |= {"nerf": {"batch": 256, "grid": {"log2_rows": 10}}} if method == "nerf" else {}
    watchers = {"kill": [killed], "Ctrl-C": [stop_at(20)]}.get(end, [])
    with (
        pytest.raises((SystemExit, Interrupted, files.WriteError)),
        full_disk() if end == "full disk" else contextlib.nullcontext(),
    ):
        start_run(asked, out=run, overwrite=True, watchers=watchers)
    assert contents(run) == contents(tiny_run)

    if end == "Ctrl-C":
        assert start_run({}, out=run, resume=True).folder == run
    else:
        # With nothing of the new run saved, --resume could as well mean the old one.
        with pytest.raises(splatkit.InputError, match="stopped before saving"):
            start_run({}, out=run, resume=True)
        assert contents(run) == contents(tiny_run)
        assert start_run(asked, out=run, overwrite=True).folder == run
    start_run(asked, out=tmp_path / "fresh")
    assert names(run) == names(tmp_path / "fresh") and metrics_of(run)["steps"] == 25
    assert contents(run)["model.safetensors"] == contents(tmp_path / "fresh")["model.safetensors"]


def test_a_kill_at_any_point_of_the_exchange_leaves_a_model_and_is_mended(tmp_path, monkeypatch):
    old = ["model.safetensors", "metrics.json", "poses.json", "blocks/000/config.toml", "notes.txt"]
    new = ["model.safetensors", "metrics.json", "config.toml", "blocks/001/config.toml"]
    for number in itertools.count():
        home, calls = tmp_path / str(number), itertools.count()
        for text, paths in (("old", old), ("new", new)):
            folder = RunFolder(home).for_run(resume=False, overwrite=True)
            for path in paths:
                files.write_text(folder.path / path, text)
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            for name in ("unlink", "rename", "replace"):
                whole = getattr(Path, name)

                def mortal(*given, whole=whole, left=calls, at=number, **options):
                    return sys.exit() if next(left) == at else whole(*given, **options)

                patch.setattr(Path, name, mortal)
            folder.publish()
        assert (home / "model.safetensors").exists()
        RunFolder(home).for_run(resume=True, overwrite=False).publish()
        found = {p.relative_to(home).as_posix(): p.read_text() for p in home.rglob("[!.]*.*")}
        assert found == dict.fromkeys(new, "new") | {"notes.txt": "old"}
        if next(calls) <= number:
            break
    assert number > 6


@posix
def test_a_fit_keeps_the_old_one_on_a_full_disk(tiny_scene, tmp_path):
    photo = next((tiny_scene / "images").iterdir())
    command = ["fit", "image", str(photo), "--out", str(tmp_path), "--overwrite", "--steps"]
    assert main([*command, "2"]) == 0
    before = contents(tmp_path)
    with full_disk():
        assert main([*command, "3"]) == 2
    assert contents(tmp_path) == before
    assert main([*command, "3"]) == 0
    assert names(tmp_path) == before.keys() and metrics_of(tmp_path)["steps"] == 3


WRITER = """
import sys, pathlib
from splatkit.core.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("whole")
    print(flush=True)
    input()
"""


def test_the_next_writer_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    live, dead = (
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / name], **pipes)
        for name in ("live.ply", "dead.ply")
    )
    live.stdout.readline(), dead.stdout.readline()
    dead.kill()
    dead.communicate()
    spared = {".partial-notes.txt", ".partial-0badcafe00000000.ply"}  # A user's, another host's.
    for name in (*spared, ".partial-0badf00d.ply"):
        (tmp_path / name).touch()
    os.utime(tmp_path / ".partial-0badf00d.ply", (0, 0))
    files.write_text(tmp_path / "next.txt", "")
    live.communicate(b"\n")
    assert live.returncode == 0 and names(tmp_path) == {"live.ply", "next.txt", *spared}


def test_a_run_spares_an_export_that_is_being_written_into_its_folder(tmp_path):
    with files.atomic_path(tmp_path / "scene.spz") as partial:
        partial.write_text("whole")
        with RunFolder(tmp_path).locked():
            pass
    assert (tmp_path / "scene.spz").read_text() == "whole"


@pytest.mark.parametrize("number", WARNING_SIGNALS)
def test_a_schedulers_warning_saves_and_stops(tiny_scene, tmp_path, number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted, match=r"step 20\..*--resume"):
            asked = {"scene": tiny_scene, "steps": 50, "device": "cpu"}
            start_run(asked, out=tmp_path, watchers=[stop_at(20, number)])
        assert len(splatkit.load(tmp_path)) and signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)


def test_a_request_between_two_runs_is_not_lost():
    with stop_requests():
        signal.raise_signal(signal.SIGTERM)
        with stop_requests() as should_stop:
            assert should_stop()
