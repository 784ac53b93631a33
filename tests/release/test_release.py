"""What commit f5f19a1 stored opens whole, and its runs resume as they began. See write.py."""

import dataclasses
import json
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core.transforms import merge
from splatkit.scenes import load_scene
from splatkit.scenes.poses import recorded_georeference, with_refined_poses
from splatkit.scenes.scene import world_camera
from splatkit.scenes.sfm import solve
from splatkit.scenes.synth import sample_surfaces
from splatkit.training.paged.model import model_parts, open_paged
from splatkit.training.request import resolve
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import metrics_of

FILES = Path(__file__).parent / "files"
EXPECTED = dict(np.load(FILES / "expected.npz"))
FACTS = json.loads(EXPECTED["facts"].item())
METHODS = ["splats", "surface", "reflective", "elastic", "dynamic"]
RUNS = [*METHODS, "lm", "ranks", "offload", "pooled"]
# Each setting that is newer than these runs, with the value under which they train as they began.
NEWER_SETTINGS = {
    "trim_blocks": False,
    "lm.joint": True,
    "splats.find_sky": False,
    "splats.clear_floaters": False,
    "splats.stereo_seeds": 0.0,
    "splats.squared_weight": 0.0,
    "splats.safe_visits": 0.0,
    "splats.dropout": 0.0,
    "splats.reflections.initial_blend": 0.01,
    "splats.reflections.lights": 0,
    "splats.reflections.dilation": 0.3,
    "splats.rates.means_reach": 0.0,
    "splats.rates.cool_from": 0.5,
    "splats.rates.beta1": 0.9,
    "splats.rates.beta2": 0.999,
    "splats.growth.catch_up": False,
    "splats.growth.views_power": 1.0,
    "splats.growth.opacity_power": 0.0,
    "splats.growth.split_offset": 0.75,
    "splats.growth.split_opacity": 0.8,
    "capture.test_by": "photo",
    "capture.seed_from_test": True,
    "capture.downscale_from": "photo",
    "capture.lens": "pinhole",
    "capture.mask_solve": False,
    "capture.mask_still": False,
    "capture.reader_version": 1,
    "capture.solve": False,
    "dynamic.prune_limit": 1.0,
    "dynamic.prune_from": 0.07,
    "capture.clip": False,
    "capture.frames": "",
    "capture.test_camera": "",
    "capture.control_points": "",
    "splats.local_tone": False,
    "splats.bundle_adjust": False,
    "splats.vignette": False,
    "splats.ignore_passers": False,
    "splats.correction_rate": 0.15,
    "splats.correction_caution": 0.0,
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    monkeypatch.setenv("SPLATKIT_CACHE", str(Path("cache").absolute()))


def levels_off(model, name):
    """By how many of 255 levels each pixel differs from the release's picture."""
    scene = load_scene(Path({"dynamic": "clip", "blocks": "survey"}.get(name, "object")))
    picture = splatkit.render(model, world_camera(scene, scene.views[1])).rgb.clamp(0, 1)
    assert EXPECTED[f"{name}/picture"].std() > 10
    return np.abs(255 * picture.numpy() - EXPECTED[f"{name}/picture"])


def assert_whole(model, name):
    tensors = (model.columns() | model.shared).items()
    sums = {key: tensor.double().abs().sum().item() for key, tensor in tensors}
    assert {key: sums[key] for key in FACTS[name]["sums"]} == pytest.approx(FACTS[name]["sums"])
    assert levels_off(model, name).max() < 1


def flattened(settings, prefix=""):
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = list(value) if isinstance(value, tuple) else value
    return flat


def stored_settings(run):
    settings = flattened(tomllib.loads(Path(run, "config.toml").read_text()))
    paths = {
        key: str(Path(settings[key]).absolute()) for key in ("scene", "offload") if settings[key]
    }
    return {key: value for key, value in (settings | paths).items() if key != "version"}


@pytest.mark.parametrize("method", METHODS)
def test_a_model_of_each_method(method):
    model = splatkit.load(f"{method}.safetensors")
    assert (model.method, model.antialiased) == (method, method == "splats")
    assert_whole(model, method)


@pytest.mark.parametrize("run", ["offload", "pooled"])
def test_a_store(run):
    with closing(open_paged(Path(run), torch.device("cpu"))) as paged:
        assert paged.steps == 40
    assert_whole(merge(list(model_parts(Path(run)))), f"{run} halfway")


def test_a_run_of_blocks(capsys):
    assert_whole(splatkit.load("blocks"), "blocks")
    assert main(["eval", "blocks", "--json", "--device", "cpu"]) == 0
    psnr = json.loads(capsys.readouterr().out)["psnr"]
    assert psnr == pytest.approx(FACTS["blocks"]["psnr"], abs=0.02)


def test_a_run_of_blocks_resumes_and_updates():
    """It was stopped when its second block had a checkpoint and no score."""
    for name in ("metrics.json", "blocks.json", "model.safetensors", "blocks/001/metrics.json"):
        Path("blocks", name).unlink()
    assert_whole(splatkit.train(out="blocks", resume=True), "blocks")
    splatkit.train(shutil.copytree("survey", "again"), update="blocks")
    assert any(Path("blocks/blocks").glob("*-update-1"))
    assert splatkit.evaluate("blocks", "survey").psnr > FACTS["blocks"]["psnr"] - 0.5


@pytest.mark.parametrize("version", [3, 4])
def test_the_extension_of_spz(version):
    model, source = splatkit.load(f"extension-{version}.spz"), splatkit.load("splats.safetensors")
    assert model.offset == (500000.25, 6681214.5, 512.0)
    assert (model.background, model.antialiased, len(model)) == ((0.25, 0.5, 1.0), True, 4)
    assert torch.cdist(source.means[:4], model.means).amin(1).max() < 2e-3


def test_refined_poses():
    stored = json.loads(Path("splats/poses.json").read_text())["world_to_camera"]
    given = load_scene(Path("object"))
    refined = with_refined_poses(given, Path("splats"))
    assert len(stored) == 7
    for before, after in zip(given.views, refined.views, strict=True):
        pose = before.camera.world_to_camera
        assert np.allclose(after.camera.world_to_camera, stored.get(before.name, pose), atol=1e-6)
        assert torch.equal(after.camera.world_to_camera, pose) == (before.name not in stored)


def assert_is_the_survey(scene):
    centres = np.array([view.camera.position.tolist() for view in scene.views]) + scene.offset
    assert np.allclose(centres, EXPECTED["survey/centres"], atol=1e-3)
    assert scene.georeference["crs"] == "EPSG:32719"
    assert scene.georeference["origin"] == pytest.approx([500_796, 6_682_121, 504.117], abs=1e-3)


def test_a_georeference():
    scene = load_scene(Path("survey"))
    assert_is_the_survey(scene)
    assert recorded_georeference(Path("blocks")) == scene.georeference


def test_a_solve_in_the_cache_is_not_made_again(monkeypatch):
    """A new solve would have other coordinates than the models that were trained on the old."""
    monkeypatch.setattr(solve, "map_photos", None)
    assert_is_the_survey(load_scene(shutil.copytree("survey/images", Path("photos"))))


def test_the_record_of_a_generated_scene():
    assert np.allclose(sample_surfaces(Path("object"), 8), EXPECTED["surfaces"])


@pytest.mark.parametrize("run", RUNS)
def test_no_later_default_reaches_a_resumed_run(run):
    config = resolve({}, out=Path(run), resume=True).config
    assert flattened(dataclasses.asdict(config)) == stored_settings(run) | NEWER_SETTINGS


@pytest.mark.usefixtures("ranks_as_threads")
@pytest.mark.parametrize("run", RUNS)
def test_a_run_that_was_stopped_halfway_ends_where_the_release_took_it(run):
    stored = stored_settings(run)
    assert main(["train", "--out", run, "--resume"]) == 0
    assert stored_settings(run).items() >= stored.items()
    metrics, facts = metrics_of(Path(run)), FACTS[run]
    assert metrics["steps"] == 80
    assert all(metrics[key] == facts[key] for key in ("gaussians", "test_images"))
    assert metrics["psnr"] == pytest.approx(facts["psnr"], abs=0.1)
    parts = list(model_parts(Path(run)))
    # The release changed to LM right after a round of growth, which was a fault.
    most = 1.5 if run == "lm" else 0.75
    assert levels_off(merge(parts) if len(parts) > 1 else parts[0], run).mean() < most


def test_that_comparison_sees_a_change_of_recipe():
    assert main(["train", "--out", "splats", "--resume", "--splats.rates.final-share", "0.5"]) == 0
    assert levels_off(splatkit.load("splats"), "splats").mean() > 0.75
