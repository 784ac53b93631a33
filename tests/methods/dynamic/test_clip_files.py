"""Clips in and out of files."""

import dataclasses
import json

import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core import clip
from splatkit.raster.spacetime_checks import in_motion
from tests.methods.dynamic.models import with_masks
from tests.viewer.browser.pages import CAMERA, cloud, rendered, saved
from tests.viewer.serving import psnr

MODEL = with_masks(in_motion(cloud(1500)))


def shown(model, time):
    return rendered(model, CAMERA.replace(time=time))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(MODEL, tmp_path_factory.mktemp("clip") / "clip.safetensors")


def export(capsys, source, out, *flags):
    assert main(["export", str(source), str(out), *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out), splatkit.load(out)


def test_skz_holds_the_whole_clip(source, tmp_path, capsys):
    facts, loaded = export(capsys, source, tmp_path / "a.skz")
    assert facts["ratio"] > 3
    assert psnr(shown(MODEL, 0), shown(MODEL, 0.6)) < 20
    for time in (0, 0.6, 1):
        assert psnr(shown(loaded, time), shown(MODEL, time)) > 35


def test_a_clip_is_pruned_to_a_size_and_stays_a_clip(source, tmp_path, capsys):
    facts, loaded = export(capsys, source, tmp_path / "a.skz", "--size", "30kB")
    assert 28_500 <= facts["bytes"] <= 30_000
    assert all(psnr(shown(loaded, time), shown(MODEL, time)) > 24 for time in (0, 0.5, 1))


def test_any_instant_is_an_ordinary_file(source, tmp_path, capsys):
    _, loaded = export(capsys, source, tmp_path / "a.ply", "--time", "0.7")
    assert psnr(rendered(loaded), shown(MODEL, 0.7)) > 60
    assert len(loaded) < 0.8 * len(MODEL)
    assert psnr(rendered(splatkit.load(saved(MODEL, tmp_path / "b.ply"))), shown(MODEL, 0)) > 60


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--time", "2"], "--time: is 2.0"), (["--drop-floaters"], "Choose one instant with --time")],
)
def test_export_refuses_by_name(source, tmp_path, capsys, flags, words):
    assert main(["export", str(source), str(tmp_path / "a.skz"), *flags]) == 2
    assert words in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("time", [-0.1, 1.5, float("nan"), "soon"])
def test_a_time_outside_the_clip_is_refused(time):
    with pytest.raises(splatkit.InputError, match="Pass a time from 0"):
        splatkit.render(MODEL, CAMERA, time=time)


@pytest.mark.parametrize("name", [clip.MOTION, clip.SPIN, clip.MASK])
def test_columns_of_the_wrong_shape_never_reach_a_kernel(name):
    broken = dataclasses.replace(MODEL, extras=MODEL.extras | {name: torch.zeros(len(MODEL), 2)})
    with pytest.raises(splatkit.InputError, match=f"no usable {name}"):
        splatkit.render(broken, CAMERA)


def test_masks_that_were_drawn_before_hold_nothing_stale():
    model = with_masks(in_motion(cloud(50)))
    features = torch.ones(50, 1, requires_grad=True)
    with torch.inference_mode():
        splatkit.render(model, CAMERA)
    splatkit.render(model, CAMERA, features=features).features.sum().backward()
    assert features.grad.any()
    model.extras[clip.MASK].zero_()
    assert not splatkit.render(model, CAMERA).alpha.any()


def test_render_plays_the_clip_or_holds_it(source, tmp_path):
    path = tmp_path / "played"
    flags = ["render", str(source), "--frames", "3", "--width", "32", "--out"]
    assert main([*flags, str(path)]) == main([*flags, str(tmp_path / "held"), "--time", "0.5"]) == 0
    played, held = (sorted(folder.iterdir()) for folder in (path, tmp_path / "held"))
    assert [a.read_bytes() == b.read_bytes() for a, b in zip(played, held, strict=True)] == [
        0,
        1,
        0,
    ]


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".glb", ".compressed.ply"])
def test_a_sequence_has_each_instant_in_the_same_coordinates(source, tmp_path, capsys, suffix):
    out = tmp_path / "new 100%" / f"frame_%04d{suffix}"
    assert main(["export", str(source), str(out), "--frames", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fps"] == 0.5
    files = sorted(out.parent.iterdir())
    assert [file.name for file in files] == [f"frame_000{n}{suffix}" for n in range(3)]
    models = [splatkit.load(file) for file in files]
    assert all(psnr(rendered(m), shown(MODEL, n / 2)) > 35 for n, m in enumerate(models))
    assert all(model.up == pytest.approx(models[0].up) for model in models if model.up)


def test_a_sequence_from_python_follows_the_edits_and_keeps_earlier_files_whole(tmp_path):
    out = tmp_path / "%d.ply"
    assert splatkit.export(MODEL, out, frames=4, move=(1, 0, 0))["files"] == 4
    moved = splatkit.load(tmp_path / "3.ply")
    expected = MODEL.at_time(1).means + torch.tensor([1.0, 0, 0])
    torch.testing.assert_close(moved.means + torch.tensor(moved.offset), expected)
    with pytest.raises(splatkit.InputError, match=r"3\.ply: is the rest of a longer sequence"):
        splatkit.export(MODEL, out, frames=3)
    assert splatkit.load(tmp_path / "3.ply").means.equal(moved.means)


def test_a_sequence_never_replaces_its_clip(tmp_path):
    before = (source := saved(MODEL, tmp_path / "take_1.safetensors")).read_bytes()
    with pytest.raises(splatkit.InputError, match=r"take_1\.safetensors: is the model that"):
        splatkit.export(source, tmp_path / "take_%d.safetensors", frames=3)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("model", "name", "options", "words"),
    [
        (MODEL.at_time(0), "%02d.ply", {}, "stands still"),
        (MODEL, "%02d.html", {}, "is of model files"),
        (MODEL, "%02d.ply", {"time": 0.5}, "--time: is one instant"),
        (MODEL, "%02d.ply", {"frames": 1}, "--frames: is 1"),
        (MODEL, "50%done.ply", {"frames": 5}, "is no sequence"),
        (MODEL, "%d0%b0.ply", {"frames": 5}, "is no sequence"),
    ],
)
def test_what_is_no_sequence_is_refused(tmp_path, model, name, options, words):
    with pytest.raises(splatkit.InputError, match=words):
        splatkit.export(model, tmp_path / name, **options)
    assert not any(tmp_path.iterdir())
