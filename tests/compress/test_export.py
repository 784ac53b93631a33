"""`splatkit export`, as a user runs it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.compress.pruning import find_floaters
from splatkit.core.errors import InputError
from splatkit.exporting import edits
from splatkit.exporting.options import Budget
from splatkit.formats import read_model, write_model
from splatkit.scenes import View, load_scene
from splatkit.scenes.identity import seen_in
from tests.compress.scenery import ball, psnr
from tests.formats.models import random_model
from tests.scene_fixtures import metrics_of


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(edits, "_MEASURED_CAMERAS", (12, 1))
    monkeypatch.setattr(edits, "_TUNED_CAMERAS", (12, 1))
    monkeypatch.setattr(edits, "_SCORED_CAMERAS", (3, 0))


@pytest.fixture
def export(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["export", *map(str, words), "--device", "cpu", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def source(tmp_path):
    write_model(ball(800), tmp_path / "ball.ply")
    return tmp_path / "ball.ply"


@pytest.mark.parametrize("suffix", [".skz", ".sog", ".splat"])
def test_the_figures_are_those_of_the_file(export, tiny_run, tiny_scene, tmp_path, capsys, suffix):
    out = tmp_path / f"new folder/a{suffix}"
    facts = export(tiny_run, out, "--keep", "500", *["--steps", 20] * (suffix == ".skz"))
    assert facts["bytes"] == out.stat().st_size and facts["gaussians"] == 500
    assert facts["ratio"] == (tiny_run / "scene.ply").stat().st_size / facts["bytes"]
    assert facts["psnr_before"] == pytest.approx(metrics_of(tiny_run)["psnr"], abs=1e-3)
    assert main(["eval", str(out), "--scene", str(tiny_scene), "--json"]) == 0
    assert facts["psnr"] == pytest.approx(json.loads(capsys.readouterr().out)["psnr"], abs=1e-3)


def test_held_out_photos_do_not_change_the_file(export, tiny_run, tiny_scene, tmp_path):
    copy = shutil.copytree(tiny_scene, tmp_path / "scene")
    train, test = load_scene(copy).split(True)

    def written():
        export(tiny_run, tmp_path / "a.skz", "--scene", copy, "--steps", 20, "--keep", 300)
        return (tmp_path / "a.skz").read_bytes()

    first = written()
    for view in test:
        shutil.copy(train[5].path, view.path)
    assert written() == first
    shutil.copy(train[5].path, train[0].path)
    assert written() != first


def test_photos_that_the_model_trained_on_are_not_scored(export, tiny_run, tiny_scene, tmp_path):
    model, views = read_model(tiny_run), load_scene(tiny_scene).views
    assert "held-out photos" in export(tiny_run, tmp_path / "a.skz", "--steps", 5)["scored_on"]
    assert read_model(tmp_path / "a.skz").seen == model.seen and model.seen
    write_model(replace(model, seen=seen_in(views)), tmp_path / "all.ply")
    facts = export(tmp_path / "all.ply", tmp_path / "a.spz", "--scene", tiny_scene)
    assert "renders" in facts["scored_on"] and facts["psnr_before"] is None


@pytest.mark.parametrize("stops", [0.1, 1.0])
def test_a_run_is_tuned_on_its_photos_only_if_their_exposure_is_even(
    export, tiny_run, tmp_path, monkeypatch, stops
):
    run, read, names = shutil.copytree(tiny_run, tmp_path / "run"), View.read, set()
    (run / "metrics.json").write_text(json.dumps({"corrections": {"exposure_stops": stops}}))
    monkeypatch.setattr(View, "read", lambda view: names.add(view.name) or read(view))
    assert "photos" in export(run, tmp_path / "a.skz", "--steps", 20, "--keep", 300)["scored_on"]
    assert (len(names) < 8) == (stops > 0.3)


@pytest.mark.parametrize("name", ["a.skz", "a.spz", "a.compressed.ply", "a.ply"])
def test_a_size_is_met_from_below_without_photos(export, source, name):
    facts = export(source, source.with_name(name), "--size", "9kB", "--steps", 0)
    assert 0.95 * 9000 <= facts["bytes"] <= 9000
    assert facts["psnr_before"] is None and "renders of the original" in facts["scored_on"]
    assert sorted(path.name for path in source.parent.iterdir()) == [name, "ball.ply"]


def test_without_photos_only_a_model_that_is_cut_down_is_tuned(export, source, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "splatkit.exporting.writing.compress_skz",
        lambda model, path, views, steps, **_: (asked.append(steps), write_model(model, path)),
    )
    for flags in [], ["--steps", 7], ["--size", "1MB"], ["--keep", "50%"], ["--sh-degree", 1]:
        export(source, source.with_suffix(".skz"), *flags)
    assert asked == [0, 7, None, None, None]


def test_text_gives_size_ratio_and_psnr(source, capsys):
    assert main(["export", str(source), str(source.with_suffix(".glb")), "--size", "1GB"]) == 0
    out, err = capsys.readouterr()
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert lines["size"].endswith("kB)") and lines["ratio"] == "1.0x"
    assert psnr(read_model(source.with_suffix(".glb")), read_model(source)) > 70
    assert float(lines["PSNR"].split()[0]) > 70 and "needs no more" in err


def test_a_moved_model_scores_as_before_since_the_cameras_follow(export, tiny_run, tmp_path):
    edits = ["--rotate", 30, -70, 10, "--scale", 250, "--move", 5e5, -5e6, 10]
    facts = export(tiny_run, tmp_path / "a.ply", *edits)
    assert facts["psnr"] == pytest.approx(metrics_of(tiny_run)["psnr"], abs=0.02)


def test_edits_apply_in_their_order(export, source):
    other, out = source.with_name("other.ply"), source.with_name("out.ply")
    export(source, other, "--move", 10, 0, 0)
    box = [20, 9, 9, 0, 0, -9]
    edits = ["--crop", *box, "--scale", 2, "--rotate", 0, 0, 90, "--move", 0, 0, 1]
    facts = export(source, out, "--merge", other, *edits, "--sh-degree", 1)
    means = torch.cat([read_model(path).means for path in (source, other)])
    x, y, z = means[(means[:, :2] >= 0).all(1)].T
    expected = torch.stack([-2 * y, 2 * x, 2 * z + 1], 1)
    torch.testing.assert_close(read_model(out).means, expected, rtol=0, atol=1e-5)
    assert facts["sh_degree"] == 1 and facts["psnr"] < 70


def test_photos_that_do_not_show_the_model_are_not_used(export, tiny_run, tiny_scene, source):
    out = source.with_name("out.ply")
    assert "renders" in export(tiny_run, out, "--crop", 0, -9, -9, 9, 9, 9)["scored_on"]
    assert "renders" in export(source, out, "--scene", tiny_scene)["scored_on"]


def test_floaters_go_and_a_sparse_background_stays(export, source):
    model, sky, specks = ball(800), ball(200, seed=1), random_model(12, 2)
    sky.means, sky.log_scales = 50 * sky.means[:], sky.log_scales + 3
    specks.means = 0.02 * specks.means + torch.tensor([0, 3.0, 0])
    specks.means[:6] = torch.cat([torch.eye(3), -torch.eye(3)]) * 5
    parts = [source.with_name(f"{name}.ply") for name in ("sky", "specks")]
    write_model(sky[:180], parts[0]), write_model(specks, parts[1])
    facts = export(source, source.with_name("out.ply"), "--merge", *parts, "--drop-floaters")
    assert (facts["gaussians_before"], facts["gaussians"]) == (992, 980)
    model.means[0] = torch.nan
    assert not find_floaters(model).any() and not find_floaters(model[:3]).any()


def test_opacities_of_exactly_0_and_1_are_tuned_like_others(export, source):
    model = read_model(source)
    model.opacity_logits[:100], model.opacity_logits[100:120] = torch.inf, -torch.inf
    write_model(model, source)
    assert export(source, source.with_suffix(".skz"), "--steps", 30)["psnr"] > 35


def test_a_method_s_own_tensors_reach_the_file(export, source):
    model, path = ball(300), source.with_suffix(".safetensors")
    model.extras["time"], model.shared["gain"] = model.means[:, 0], torch.ones(2)
    write_model(model, path)
    for flags, count in ([], 300), (["--keep", "50%"], 150):
        export(path, path.with_suffix(".skz"), *flags)
        found = read_model(path.with_suffix(".skz"))
        assert len(found) == count and found.shared["gain"].tolist() == [1, 1]
        torch.testing.assert_close(found.extras["time"], found.means[:, 0], rtol=0, atol=0.2)


@pytest.mark.parametrize(
    ("text", "count"),
    [("10%", 900), (" 2.5 % ", 225), (".5", 4500), ("1.0", 9000), ("1,500", 1500), ("1.5k", 1500)],
)
def test_keep_takes_shares_and_counts(text, count):
    assert Budget(keep=text).count(9000) == count


@pytest.mark.parametrize("budget", [1, " 1", np.int64(1)])
def test_python_refuses_a_bare_one_too(budget):
    with pytest.raises(InputError, match="may mean all or one"):
        ball(100).at(budget)
    assert len(ball(100).at(1.0)) == 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(([f"--keep={text}"], "--keep") for text in ("0", "150%", "1.5", "-3", "1,5%", "nan")),
        (["--keep", "1"], "may mean all or one"),
        (["--size", "500"], "has no unit"),
        (["--size", "big"], "not a size"),
        (["--size", "20B"], "one Gaussian takes"),
        (["--steps", "5"], "is for .skz"),
        (["--sh-degree", "4"], "0 to 3"),
        (["--scale", "0"], "--scale"),
        (["--move", "nan", "0", "0"], "finite"),
        (["--crop", "7", "7", "7", "8", "8", "8"], "lies within -0."),
        (["--merge", "absent.ply"], "absent.ply"),
        (["--scene", "absent"], "absent"),
    ],
)
def test_bad_flags_get_one_error_and_the_old_file_stays(source, capsys, words, message):
    out = source.with_suffix(".spz")
    out.write_bytes(b"old")
    try:
        status = main(["export", str(source), str(out), *words])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and message in capsys.readouterr().err
    assert out.read_bytes() == b"old" and len(list(out.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("ball.ply", "being exported"), ("a.xyz", ".skz"), ("a.tif", "no model file")],
)
def test_a_bad_name_is_refused(source, capsys, name, message):
    assert main(["export", str(source), str(source.with_name(name)), "--keep", "9"]) == 2
    assert message in capsys.readouterr().err and len(read_model(source)) == 800


def test_help_imports_no_torch():
    code = "import sys, splatkit.cli.export; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_spot_check_of_a_large_model_sees_what_rounding_costs(tmp_path, monkeypatch):
    model = random_model(2000, up=(0.0, 0.0, 1.0))
    monkeypatch.setattr("splatkit.exporting.edits._SPOT_CHECKED_ROWS", 6000)
    monkeypatch.setattr("splatkit.exporting.edits._MOST_PLACING_ROWS", 1000)
    exact, fine, flat = (
        splatkit.export(model, tmp_path / f"a.{end}") for end in ("ply", "spz", "splat")
    )
    assert exact["psnr"] == 100 > fine["psnr"] > flat["psnr"] + 5
    assert fine["scored_on"].startswith("3 renders") and fine["psnr_worst"] < fine["psnr"] - 1
