"""Whole runs through the Python API."""

import contextlib
import dataclasses
import logging
import shutil
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from PIL import Image

import splatkit
from splatkit.api.launch import start_run
from splatkit.core import memory
from splatkit.extend import SplatMethod
from splatkit.kernels.backend import substitute_backend
from splatkit.scenes import View, load_scene
from splatkit.training.config import Config
from splatkit.training.evaluation import evaluate
from splatkit.training.request import resolve
from splatkit.training.run_folder import RunFolder
from splatkit.training.sizing import sized
from tests.conftest import host_backend
from tests.scene_fixtures import QUICK, metrics_of


def train(scene, out, **settings):
    defaults = {"steps": 60, "device": "cpu", "splats": QUICK}
    return splatkit.train(scene, out=out, **defaults | settings)


def test_the_run_folder(tiny_run, tiny_scene):
    names = (
        "config.toml model.safetensors scene.ply preview.png checkpoint.safetensors metrics.json"
    )
    assert {path.name for path in tiny_run.glob("[!.]*")} == {
        "cameras.json",
        "kept-capture",
        "poses.json",
        *names.split(),
    }
    metrics, model = metrics_of(tiny_run), splatkit.load(tiny_run)
    assert metrics["psnr"] > 24 and 0.8 < metrics["ssim"] < 1 and metrics["test_images"] == 3
    assert (metrics["steps"], metrics["gaussians"], metrics["device"]) == (300, len(model), "cpu")
    assert (
        0 < metrics["train_seconds"] < metrics["total_seconds"] and metrics["peak_memory_bytes"] > 0
    )
    assert (metrics["lpips"] is None) == bool(metrics["lpips_reason"])
    scene = load_scene(tiny_scene)
    from_ply = evaluate(splatkit.load(tiny_run / "scene.ply"), scene, scene.split(True)[1])
    assert from_ply["psnr"] == metrics["psnr"]


def test_a_runs_config_repeats_it(tiny_run, tmp_path):
    splatkit.train(config=tiny_run / "config.toml", out=tmp_path)
    for name in ("scene.ply", "config.toml"):
        assert (tmp_path / name).read_bytes() == (tiny_run / name).read_bytes()


# The papers' rates are for 30,000 steps. The seeds alone score 15 dB.
@pytest.mark.parametrize(
    ("preset", "least"), [("classic", 21.3), ("mcmc", 21.5), ("fast", 24), ("quality", 24)]
)
def test_presets_learn_and_keep_to_the_limit(tiny_scene, tmp_path, preset, least):
    seeds = len(load_scene(tiny_scene).points)
    # MCMC's own seeds are too small to cover the picture in so few steps.
    splats = QUICK | {"initial_scale": 1.0} if preset in ("classic", "mcmc") else {}
    settings = {"steps": 250, "eval": True, "splats": splats}
    model = train(tiny_scene, tmp_path, config=preset, max_gaussians=seeds + 200, **settings)
    assert seeds < len(model) <= seeds + 200
    assert metrics_of(tmp_path)["psnr"] > least


def test_a_limit_below_the_seeds(tiny_scene, tmp_path):
    assert 40 < len(train(tiny_scene, tmp_path, max_gaussians=50, eval=True)) <= 50
    assert metrics_of(tmp_path)["psnr"] > 14, "they start at 11.7"


def test_training_on_the_emulated_cuda_kernels(tiny_scene, tmp_path):
    settings = {"steps": 24, "eval": True, "downscale": 2, "max_gaussians": 300}
    train(tiny_scene, tmp_path / "simd", **settings)
    with substitute_backend("cpu", host_backend("emulated")):
        train(tiny_scene, tmp_path / "emulated", **settings)
    scores = [metrics_of(tmp_path / name)["psnr"] for name in ("simd", "emulated")]
    assert scores[1] == pytest.approx(scores[0], abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", [None, "classic", "mcmc"])
def test_training_and_resuming_on_a_gpu(tiny_scene, tmp_path, preset):
    def score(device, seed):
        out = tmp_path / f"{device}-{seed}"
        train(tiny_scene, out, config=preset, steps=200, eval=True, device=device, seed=seed)
        assert splatkit.train(out=out, resume=True, steps=300).device.type == device
        return metrics_of(out)["psnr"]

    # The devices draw other random numbers, and one seed in several loses a dB to a floater.
    on_cpu, on_gpu = (sorted(score(name, seed) for seed in range(5)) for name in ("cpu", "cuda"))
    assert on_gpu[2] > on_cpu[2] - 0.7, (on_cpu, on_gpu)


def test_held_out_photos_never_train(tiny_scene, tmp_path):
    spoiled = shutil.copytree(tiny_scene, tmp_path / "spoiled")
    for view in load_scene(spoiled).split(True)[1]:
        Image.new("RGB", (view.camera.width, view.camera.height), "magenta").save(view.path)
    settings = {"eval": True, "splats": QUICK | {"sky": True}}
    first, second = (
        train(scene, tmp_path / name, **settings)
        for scene, name in ((tiny_scene, "a"), (spoiled, "b"))
    )
    assert torch.equal(first.sh0, second.sh0)
    assert metrics_of(tmp_path / "b")["psnr"] < 10


@pytest.mark.parametrize(("seeding", "steps"), [(0, 40), (5, 30), (30, 20)])
def test_a_time_limit_fits_the_schedule(tiny_scene, tmp_path, monkeypatch, seeding, steps):
    clocks, now = [], [0.0]

    class Timed(SplatMethod):
        def initial_table(self):
            now[0] += seeding
            return super().initial_table()

        def after_update(self, table, clock, status):
            clocks.append(clock)
            now[0] += 0.5

    monkeypatch.setattr(
        "splatkit.training.schedule.time", types.SimpleNamespace(perf_counter=lambda: now[0])
    )
    settings = {"out": tmp_path, "method": Timed, "config": "classic", "device": "cpu"}
    splatkit.train(tiny_scene, time_limit=20, callback=lambda now: now.step == 7, **settings)
    splatkit.train(tiny_scene, resume=True, **settings)
    assert [clock.progress for clock in clocks] == [step / steps for step in range(steps)]
    assert metrics_of(tmp_path)["train_seconds"] == seeding + steps / 2


def test_with_no_flags_the_cpu_says_what_it_picks(tiny_scene, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("splatkit.training.sizing._Length.steps", lambda self, photos: 5)
    monkeypatch.setattr("splatkit.training.sizing._CPU_PIXELS", 500)
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO, "splatkit"):
        for _ in range(2):
            splatkit.train(tiny_scene, device="cpu")
    assert "--downscale 2 (24x18), --steps 5" in caplog.text
    assert sorted(path.name for path in Path("runs").iterdir()) == ["still life", "still life-2"]
    assert tomllib.loads(Path("runs/still life/config.toml").read_text())["downscale"] == 2


def test_starting_from_a_model(tiny_run, tiny_scene, tmp_path):
    start = splatkit.load(tiny_run).with_sh_degree(1)
    start.means -= torch.tensor([8.0, 0, 0])
    start.offset, start.means[0] = (8.0, 0, 0), torch.nan
    splatkit.save(start, tmp_path / "start.ply")
    model = train(tiny_scene, tmp_path / "run", init=tmp_path / "start.ply", steps=5, eval=True)
    assert len(model) == len(start) - 1 and model.sh_rest[:, 10].any()
    assert metrics_of(tmp_path / "run")["psnr"] > 22


def test_an_existing_run_is_replaced_only_on_request(tiny_scene, tmp_path):
    train(tiny_scene, tmp_path, steps=3)
    (tmp_path / "notes.txt").write_text("mine")
    before = (tmp_path / "scene.ply").read_bytes()
    with pytest.raises(splatkit.InputError, match="--overwrite"):
        train(tiny_scene, tmp_path, steps=4)
    with pytest.raises(splatkit.InputError, match="does not exist"):
        train(tmp_path / "nowhere", tmp_path, overwrite=True)
    with (
        RunFolder(tmp_path).locked(),
        pytest.raises(splatkit.InputError, match="another training run"),
    ):
        train(tiny_scene, tmp_path, overwrite=True)
    assert (tmp_path / "scene.ply").read_bytes() == before
    train(tiny_scene, tmp_path, steps=4, overwrite=True)
    assert metrics_of(tmp_path)["steps"] == 4 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("preset", [None, "classic", "mcmc"])
def test_growth_stops_near_the_memory_limit(tiny_scene, tmp_path, caplog, preset):
    limits = {"host_memory": "1MB", "photo_cache": "1MB"}
    model = train(tiny_scene, tmp_path / "full", config=preset, eval=True, **limits)
    free = train(tiny_scene, tmp_path / "free", config=preset, eval=True)
    assert metrics_of(tmp_path / "full")["psnr"] > metrics_of(tmp_path / "free")["psnr"] - 0.8
    seeds = train(tiny_scene, tmp_path / "seeds", config=preset, eval=True, steps=1)
    assert len(model) <= len(seeds) < len(free)
    assert caplog.text.count("growth stops") == 1


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    for name, text in {
        "max": "1000000",
        "current": "600000",
        "stat": "anon 5\ninactive_file 100000",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(
        memory, "_CGROUPS", [(str(tmp_path), "memory.max", "memory.current", "inactive_file")]
    )
    assert memory.free_bytes(torch.device("cpu")) == 500_000 or sys.platform != "linux"


def test_a_photo_that_fails_mid_run_is_named_and_left_out(
    tiny_scene, tmp_path, monkeypatch, caplog
):
    read, broken = View.read, load_scene(tiny_scene).views[3].name

    def failing(view):
        if view.name == broken:
            raise splatkit.InputError(view.path, "is damaged", "Copy it again")
        return read(view)

    monkeypatch.setattr(View, "read", failing)
    train(tiny_scene, tmp_path, eval=True)
    assert metrics_of(tmp_path)["psnr"] > 20.5, "with every photo, 21.3"
    assert caplog.text.count(f"{broken}: is damaged") == 1 and metrics_of(tmp_path)["steps"] == 60


def test_a_watcher_sees_what_a_methods_own_render_draws(tiny_scene, tmp_path):
    class Dimmed(SplatMethod):
        def render(self, table, sample, clock):
            frame = super().render(table, sample, clock)
            return dataclasses.replace(frame, rgb=0.8 * frame.rgb)

    def watcher(run):
        def watch(progress):
            model = run.preview()
            for each in (model, dataclasses.replace(model)):
                seen.append(evaluate(each, run.scene, run.test_views, perceptual=False)["psnr"])

        return contextlib.nullcontext(watch)

    seen, asked = [], {"scene": tiny_scene, "steps": 100, "eval": True, "device": "cpu"}
    asked["splats"] = {"rates": {"sh0": 0.02}}  # To make up for the dimming in so few steps.
    metrics = start_run(asked, out=tmp_path, method=Dimmed, watchers=[watcher]).metrics
    assert seen[-2:] == pytest.approx([metrics["psnr"], metrics["ply_psnr"]], abs=0.01)
    assert metrics["psnr"] > metrics["ply_psnr"] + 2


def test_tensorboard_logs(tiny_scene, tmp_path):
    pytest.importorskip("tensorboardX")
    train(tiny_scene, tmp_path, tensorboard=True)
    assert b"train/loss" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_a_run_is_not_mistaken_for_that_of_a_scene_named_alike(tiny_scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("site-2024", "a/site", "b/site"):
        train(shutil.copytree(tiny_scene, name), None, steps=1, overwrite=True)
    train("a/site", None, steps=2, resume=True)
    steps = {path.name: metrics_of(path)["steps"] for path in Path("runs").iterdir()}
    assert steps == {"site-2024": 1, "site": 2, "site-2": 1}


def test_the_model_to_start_from_is_never_overwritten(tiny_run, tiny_scene, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for start in (run, run / "scene.ply"):
        with pytest.raises(splatkit.InputError, match="model to start from"):
            train(tiny_scene, run, init=start, overwrite=True)
    assert metrics_of(run) == metrics_of(tiny_run)


def test_a_folder_that_cannot_be_used_is_named(tiny_scene, tmp_path):
    with pytest.raises(splatkit.InputError, match="cannot be written"):
        train(tiny_scene, tmp_path / ("long" * 100))
    (tmp_path / "poses.json").write_text("mine")
    with pytest.raises(splatkit.InputError, match=r"poses\.json"):
        train(tiny_scene, tmp_path)


def test_more_shapes_than_are_kept_train_alike(tiny_scene, tmp_path, monkeypatch):
    kept = train(tiny_scene, tmp_path / "kept", steps=25)
    monkeypatch.setattr("splatkit.raster.stages._MOST_KEPT_STAGES", 0)
    assert torch.equal(train(tiny_scene, tmp_path / "direct", steps=25).means, kept.means)


def test_a_gpu_run_is_longer_and_keeps_the_photos_size(tiny_scene):
    scene = load_scene(tiny_scene)
    scene = dataclasses.replace(scene, views=[scene.views[0]] * 64)
    on_cpu, on_gpu = (sized(Config(), scene, torch.device(name)) for name in ("cpu", "cuda"))
    assert (on_cpu.steps, on_gpu.steps) == (1920, 3000)
    assert (on_gpu.downscale, on_gpu.max_gaussians) == (1, 0)


def test_a_given_model_keeps_its_large_gaussians_unless_asked(tiny_scene, tmp_path):
    def clearance(**settings):
        request = resolve({"scene": str(tiny_scene), **settings}, out=tmp_path / "run")
        return request.config.splats.growth.clearance

    assert (clearance(), clearance(init="start.ply")) == (5, 0)
    assert clearance(init="start.ply", splats={"growth": {"clearance": 5.0}}) == 5
