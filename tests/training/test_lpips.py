"""LPIPS, on a VGG-16 of random weights. Only the last test needs the real ones."""

import functools
import json
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import splatkit
from splatkit.cli.main import main
from splatkit.core.images import to_bytes
from splatkit.training import held_out, lpips
from splatkit.training.lpips import FOLDER_VARIABLE, STAGES, Lpips
from tests.conftest import CPU, ROOT
from tests.scene_fixtures import metrics_of

SHARED = ROOT.parent / "shared"
# What lpips 0.1.4 gives for `pair(37, 50)` with the weights of `vgg`.
RECORDED = {"lpips": 0.01668968, "lpips_normalized": 0.06527324}


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    random, tensors, inputs = np.random.RandomState(0), {}, 3
    for stage, outputs in zip(STAGES, (64, 128, 256, 512, 512), strict=True):
        for number in stage:
            weight = random.uniform(-1, 1, (outputs, inputs, 3, 3)) * (2 / 3 / inputs) ** 0.5
            bias, inputs = random.uniform(-0.1, 0.1, outputs), outputs
            tensors[f"features.{number}.weight"] = torch.from_numpy(weight).float()
            tensors[f"features.{number}.bias"] = torch.from_numpy(bias).float()
    save_file(tensors, path := tmp_path_factory.mktemp("vgg") / "model.safetensors")
    return path


@pytest.fixture(autouse=True)
def downloads(vgg, monkeypatch):
    """Stands in for the hub and its cache, and lists what was downloaded."""
    asked = []
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *at: asked.append(at) or vgg)
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda *_: str(vgg) if asked else None
    )
    return asked


def pair(height, width):
    first, noise = torch.from_numpy(np.random.RandomState(1).rand(2, height, width, 3)).float()
    return first, torch.lerp(first, noise, torch.linspace(0, 1, width)[:, None])


def by_the_package(vgg, *images):
    # It asks torchvision for the network alone, and gets its weights here.
    package = pytest.importorskip("lpips").LPIPS(net="vgg", pnet_rand=True, verbose=False)
    weights = load_file(vgg)
    for name, parameter in package.net.named_parameters():
        parameter.data = weights["features." + name.partition(".")[2]]
    batches = [image.permute(2, 0, 1)[None] for image in images]
    with torch.no_grad():
        return {
            "lpips": package(*batches).item(),
            "lpips_normalized": package(*batches, normalize=True).item(),
        }


def test_scores_are_those_recorded_from_the_package():
    assert Lpips(CPU).scores(*pair(37, 50)) == pytest.approx(RECORDED, abs=1e-6)


def test_the_package_gives_the_recorded_scores(vgg):
    assert by_the_package(vgg, *pair(37, 50)) == pytest.approx(RECORDED, abs=1e-6)


@pytest.mark.parametrize("size", [(17, 325), (325, 17)])
def test_tiles_change_nothing(size, monkeypatch):
    distance = functools.partial(Lpips(CPU)._distance, *pair(*size))
    whole = distance()
    monkeypatch.setattr(lpips, "_TILE", 160)
    assert distance() == pytest.approx(whole, rel=1e-5)


def test_eval_downloads_once_and_needs_no_other_package(tiny_run, downloads, monkeypatch, capfd):
    for absent in ("lpips", "torchvision"):
        monkeypatch.setitem(sys.modules, absent, None)
    assert main(["eval", str(tiny_run), "--json", "--no-lpips"]) == 0
    assert json.loads(capfd.readouterr().out)["lpips"] is None and not downloads
    scores = splatkit.evaluate(tiny_run)
    each = [one["lpips"] for one in scores.per_view.values()]
    assert 0 < scores.lpips == pytest.approx(np.mean(each)) != scores.details["lpips_normalized"]
    assert main(["eval", str(tiny_run)]) == 0
    assert f"LPIPS {each[0]:.3f}" in capfd.readouterr().out
    assert downloads == [("timm/vgg16.tv_in1k", "model.safetensors")]


def test_a_folder_stands_in_for_the_download(vgg, downloads, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(vgg.parent))
    assert Lpips(CPU).scores(*pair(37, 50)) == pytest.approx(RECORDED, abs=1e-6)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert str(tmp_path) in Lpips(CPU).unavailable
    (tmp_path / vgg.name).write_bytes(vgg.read_bytes()[:9999])
    assert "could not be loaded" in Lpips(CPU).unavailable and not downloads


def test_offline_the_other_scores_stand_and_the_remedy_is_named(tiny_run, monkeypatch):
    def offline(*_):
        raise OSError("no route to host")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    scores = splatkit.evaluate(tiny_run)
    assert scores.psnr > 10 and scores.lpips is None
    assert "no route to host" in (why := scores.details["lpips_reason"]) and FOLDER_VARIABLE in why


def test_tiny_photos_get_a_reason():
    network = Lpips(CPU)
    assert network.scores(*pair(15, 50)) == {} and "16 pixels" in network.unavailable


def test_training_measures_it_only_where_that_is_cheap(
    tiny_scene, downloads, tmp_path, monkeypatch
):
    def trained(name):
        splatkit.train(tiny_scene, out=tmp_path / name, steps=1, eval=True, device="cpu")
        return metrics_of(tmp_path / name)

    gpu = torch.device("cuda")
    assert "splatkit eval" in trained("plain")["lpips_reason"]
    assert not lpips.is_cheap(gpu) and not downloads
    Lpips(CPU)
    assert lpips.is_cheap(gpu) and not lpips.is_cheap(CPU)
    monkeypatch.setattr(held_out, "is_cheap", lambda _: True)
    assert trained("as on a GPU")["lpips"] > 0


def test_bonsai_scores_as_in_the_package(monkeypatch):
    """Install lpips and torchvision, and run any `splatkit eval` first. -s shows the values."""
    pytest.importorskip("lpips")
    monkeypatch.undo()
    monkeypatch.delenv(FOLDER_VARIABLE)
    if not ((vgg := lpips.vgg_on_disk()) and SHARED.is_dir()):
        pytest.skip("needs VGG-16 in Hugging Face's cache, and ../shared")
    model = splatkit.load(SHARED / "models/bonsai-120k.ply", "cpu")
    scene = splatkit.load_scene(SHARED / "data/bonsai", capture={"test_every": 96}, eval=True)
    scores = splatkit.evaluate(model, scene)
    for view in scene.test:
        render = to_bytes(splatkit.render(model, view.camera).rgb) / 255
        for name, theirs in by_the_package(vgg, render, view.image).items():
            ours = scores.per_view[view.name][name]
            print(f"{view.name} {tuple(render.shape)} {name}: {ours:.6f}, package {theirs:.6f}")
            assert ours == pytest.approx(theirs, abs=1e-4)
