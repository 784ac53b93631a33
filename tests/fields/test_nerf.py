"""--method nerf, and the commands that take its result."""

import json

import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend
from splatkit.raster.checks import sample_model
from splatkit.scenes import load_scene
from splatkit.training.evaluation import evaluate
from splatkit.training.field_step import FieldStep
from tests.scene_fixtures import metrics_of

SMALL = {"batch": 2048, "proposals": (16, 8), "samples": 8, "grid": {"log2_rows": 12}}


def train(scene, out, steps, nerf=None, **settings):
    nerf = SMALL | (nerf or {})
    return splatkit.train(
        scene, out=out, method="nerf", steps=steps, device="cpu", nerf=nerf, **settings
    )


def command(capsys, *words):
    capsys.readouterr()
    status = main([*map(str, words)])
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def scene(make_scene):
    return make_scene(cut_out="alpha")


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("nerf") / "run"
    train(scene, out, 200, {"batch": 4096}, eval=True)
    return out


def test_a_bounded_field_learns_and_scores_as_it_was_saved(run, capsys):
    metrics = metrics_of(run)
    assert metrics["psnr"] > 20 and metrics["gaussians"] is None
    assert not (run / "scene.ply").exists()
    assert json.loads(command(capsys, "eval", run, "--json")[1])["psnr"] == metrics["psnr"]
    facts = json.loads(command(capsys, "info", run, "--json")[1])
    assert (facts["method"], facts["space"]) == ("nerf", "bounded")
    assert (splatkit.load(run).sampler.clearance == 0).float().mean() < 0.5


def test_an_unbounded_field_learns_with_probes_and_codes(scene, tmp_path):
    nerf = {
        "space": "unbounded",
        "appearance": True,
        "grid": {"kind": "probes", "log2_slots": 12, "log2_rows": 9},
    }
    field = train(scene, tmp_path, 200, nerf, eval=True)
    assert metrics_of(tmp_path)["psnr"] > 17 and field.code.abs().max() > 0


@pytest.mark.parametrize("space", ["bounded", "unbounded"])
def test_a_resumed_run_on_other_threads_ends_bit_for_bit_alike(scene, tmp_path, monkeypatch, space):
    nerf = {"space": space, "grid": {"kind": "probes", "log2_slots": 10, "log2_rows": 8}}
    monkeypatch.setattr("splatkit.kernels.cpu.kernel_threads", lambda: 1)
    train(scene, tmp_path / "whole", 24, nerf)
    monkeypatch.setattr("splatkit.kernels.cpu.kernel_threads", lambda: 3)
    step = FieldStep.__call__

    def failing(self, batch, clock):
        if clock.step == 21:
            raise splatkit.InputError("photo", "is gone", "Resume")
        step(self, batch, clock)

    with monkeypatch.context() as patch, pytest.raises(splatkit.InputError, match="is gone"):
        patch.setattr(FieldStep, "__call__", failing)
        train(scene, tmp_path / "cut", 24, nerf)
    with pytest.raises(splatkit.InputError, match=r"another setting of nerf\.grid"):
        splatkit.train(out=tmp_path / "cut", resume=True, nerf={"grid": {"levels": 4}})
    splatkit.train(out=tmp_path / "cut", resume=True)
    whole, cut = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "cut"))
    assert whole == cut


def test_steps_run_on_every_back_end(device, run, scene, tmp_path):
    start, nerf = splatkit.load(run), {"batch": 128}
    field = splatkit.train(
        scene, out=tmp_path, method="nerf", steps=2, init=run, device=device, downscale=6, nerf=nerf
    )
    change = field.color.weights.cpu() - start.color.weights
    assert 0 < change.abs().max() < 0.01 and field.space == start.space
    if device.type == "cpu":  # A GPU draws other rays.
        with substitute_backend("cpu", CpuBackend()):
            expected = train(scene, tmp_path / "native", 2, nerf, init=run, downscale=6)
        expected = expected.color.weights - start.color.weights
        assert torch.cosine_similarity(change.flatten(), expected.flatten(), 0) > 0.9


def test_a_field_seeds_splats(run, scene, tmp_path):
    model = splatkit.train(scene, out=tmp_path, init=run, steps=30, eval=True, device="cpu")
    assert isinstance(model, splatkit.Gaussians) and metrics_of(tmp_path)["psnr"] > 17
    # Before any training they already show the field, which the scene's own points would not.
    seeds = splatkit.train(scene, out=tmp_path / "seeds", init=run, steps=1, device="cpu")
    capture = load_scene(scene)
    shown, empty = (
        evaluate(each, capture, capture.views[:3])["psnr"] for each in (seeds, seeds[:0])
    )
    assert len(seeds) != len(capture.points) and shown > empty + 7


def test_pictures_and_a_mesh(run, tmp_path, capsys):
    flags = ["--path", "orbit", "--frames", 2, "--width", 32, "--height", 24]
    assert (
        command(capsys, "render", run / "model.safetensors", "--out", tmp_path / "orbit", *flags)[0]
        == 0
    )
    assert len(list((tmp_path / "orbit").glob("*.png"))) == 2
    pytest.importorskip("open3d")
    status, out, _ = command(
        capsys, "mesh", run, tmp_path / "mesh.ply", "--json", "--voxel-size", 0.1
    )
    facts, space = json.loads(out), splatkit.load(run).space
    assert status == 0 and facts["triangles"] > 200
    assert space.to_own(torch.tensor(facts["bounds"])).abs().max() < 1.1


@pytest.mark.parametrize(
    "flags", [["--optimizer", "lm"], ["--offload", "store"], ["--batch", 4], ["--max-gaussians", 9]]
)
def test_what_a_field_cannot_do_is_refused_by_name(scene, tmp_path, capsys, flags):
    status, _, error = command(
        capsys, "train", "--scene", scene, "--out", tmp_path / "run", "--method", "nerf", *flags
    )
    assert status == 2 and flags[0] in error and "cannot go with --method nerf" in error
    assert not (tmp_path / "run").exists()


def test_a_field_is_not_taken_for_splats(run, scene, tmp_path, capsys):
    splatkit.save(sample_model(5), splats := tmp_path / "splats.ply")
    for words, cause in [
        (["export", run, tmp_path / "a.spz"], "can hold a neural field"),
        (
            ["export", run, tmp_path / "a.safetensors", "--size", "1MB"],
            "cannot go with a neural field",
        ),
        (["export", splats, tmp_path / "a.spz", "--merge", run], "holds a neural field"),
        (["view", run, "--mode", "browser", "--port", 0], "only the server can draw it"),
        (
            [
                "train",
                "--scene",
                scene,
                "--out",
                tmp_path / "run",
                "--method",
                "nerf",
                "--init",
                splats,
            ],
            "no radiance field",
        ),
    ]:
        status, _, error = command(capsys, *words)
        assert status == 2 and cause in error
    assert list(tmp_path.iterdir()) == [splats]
