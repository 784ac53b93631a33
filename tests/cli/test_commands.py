"""Each command as a user runs it."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from splatkit.cli.main import COMMANDS, main
from splatkit.core.terminal import command_line, printable
from splatkit.scenes.synth import generate_scene
from tests.scene_fixtures import metrics_of


@pytest.fixture
def splatkit(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run


def test_help_needs_nothing_heavy():
    script = f"""
import contextlib, sys
from splatkit.cli.main import main
for arguments in [["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {{"torch", "scipy", "pycolmap", "viser", "open3d"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"usage: splatkit {name}" in done.stdout for name in COMMANDS)


def test_training_colmap_needs_no_optional_package(tiny_scene, tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["pycolmap", "open3d", "viser", "av", "websockets"]))
from splatkit.cli.main import main
sys.exit(main(sys.argv[1:]))
"""
    flags = ["train", "--scene", str(tiny_scene), "--out", str(tmp_path), "--steps", "3"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "100%  step 3  loss" in done.stderr and "\x1b" not in done.stderr


def test_eval_repeats_the_runs_score(splatkit, tiny_run, tiny_scene):
    for arguments in ([tiny_run], [tiny_run / "scene.ply", "--scene", tiny_scene]):
        status, out, _ = splatkit("eval", *arguments, "--json", "--device", "cpu")
        assert status == 0 and json.loads(out)["psnr"] == metrics_of(tiny_run)["psnr"]
    assert "psnr" in splatkit("eval", tiny_run, "--downscale", 2)[1]


def test_info_describes_scenes_models_and_unfinished_runs(splatkit, tiny_run, tiny_scene, tmp_path):
    assert json.loads(splatkit("info", tiny_scene, "--json")[1])["images"] == 17
    shutil.copy(tiny_run / "checkpoint.safetensors", tmp_path)
    for path in (tiny_run, tiny_run / "scene.ply", tmp_path):
        facts = json.loads(splatkit("info", path, "--json")[1])
        assert (facts["gaussians"], facts["sh_degree"]) == (metrics_of(tiny_run)["gaussians"], 3)


def test_a_flag_wins_over_a_preset_even_at_its_default(splatkit, tiny_scene, tmp_path):
    flags = ["--config", "classic", "--steps", 2, "--splats.growth.strategy", "budget"]
    assert splatkit("train", "--scene", tiny_scene, "--out", tmp_path, *flags)[0] == 0
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (stored["steps"], stored["splats"]["sh_interval"]) == (2, 1000)
    assert stored["splats"]["growth"]["strategy"] == "budget"


def test_the_demo_says_what_to_do_next(splatkit, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "splatkit.scenes.synth.generate_scene",
        lambda kind, out: generate_scene(kind, out, views=9, width=32),
    )
    out = tmp_path / "it's a $demo"
    status, printed, _ = splatkit("demo", "--out", out, "--steps", 30)
    assert status == 0 and metrics_of(out)["test_images"] == 2
    assert command_line(out) in printed
    assert splatkit("demo", "--out", out)[0] == 2


def test_synth_writes_a_scene_that_loads(splatkit, tmp_path):
    assert splatkit("synth", "object", tmp_path, "--views", 3, "--width", 16)[0] == 0
    assert json.loads(splatkit("info", tmp_path, "--json")[1])["images"] == 3


def test_doctor_reports_a_kernel_that_disagrees(splatkit, monkeypatch):
    monkeypatch.setattr("splatkit.kernels.cpu.CpuBackend.perturb", lambda self, arguments: None)
    status, out, _ = splatkit("doctor", "--device", "cpu")
    assert status == 1 and "FAIL  MCMC noise" in out and out.count("FAIL") == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("paint", "paint"),
        ("train", "--scene"),
        ("train --scene nowhere", "nowhere"),
        ("train --scene SCENE --steps -1", "steps"),
        ("train --scene SCENE --steps many", "steps"),
        ("train --scene SCENE --time-limit nan", "time"),
        ("train --scene SCENE --downscale 0.5", "downscale"),
        ("train --scene SCENE --device tpu", "tpu"),
        ("train --scene SCENE --device cuda:99", "cuda:99"),
        ("train --scene SCENE --config clasic", "clasic"),
        ("train --scene SCENE --method splat", "splat"),
        ("train --scene SCENE --init nothing.ply", "nothing.ply"),
        ("train --scene SCENE --host-memory lots", "lots"),
        ("eval nothing.ply --scene SCENE", "nothing.ply"),
        ("eval SCENE", "still life"),
        ("info nowhere --json", "nowhere"),
        ("synth object OUT --views 0", "views"),
    ],
)
def test_bad_input_gets_status_2_and_leaves_nothing(
    splatkit, tiny_scene, tmp_path, monkeypatch, arguments, named
):
    monkeypatch.chdir(tmp_path)
    status, out, errors = splatkit(*(tiny_scene if w == "SCENE" else w for w in arguments.split()))
    assert (status, out) == (2, "") and named in errors and "Traceback" not in errors
    assert not any(path.is_file() for path in Path().rglob("*"))


def test_users_text_stays_text():
    assert printable("a\x1b[2Jb\nc") == "a\\x1b[2Jb\nc"
    if sys.platform != "win32":
        assert shlex.split(command_line("view", "a b'; $(c)")) == ["view", "a b'; $(c)"]


def test_eval_notices_trained_photos_and_moved_cameras(splatkit, tiny_scene, make_scene, tmp_path):
    assert splatkit("train", "--scene", tiny_scene, "--out", tmp_path, "--steps", 1)[0] == 0
    status, out, errors = splatkit("eval", tmp_path, "--json")
    assert status == 0 and json.loads(out)["trained_on"] == 3 and "--eval" in errors
    status, _, errors = splatkit("eval", tmp_path, "--scene", make_scene(scale=1e3))
    assert status == 2 and "other coordinates" in errors


def test_configs_are_laid_over_one_another(splatkit, tiny_scene, tmp_path):
    flags = ["--scene", tiny_scene, "--out", tmp_path, "--config", "demo", "--config", "classic"]
    assert splatkit("train", *flags, "--steps", 1)[0] == 0
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert stored["eval"] and stored["splats"]["growth"]["strategy"] == "classic"


def test_a_run_inside_a_capture_is_not_among_its_photos(splatkit, tiny_run, tiny_scene, tmp_path):
    shutil.copytree(tiny_scene / "images", tmp_path / "day 1")
    shutil.copytree(tiny_run, tmp_path / "runs" / "first")
    assert json.loads(splatkit("info", tmp_path, "--json")[1])["images"] == 17
