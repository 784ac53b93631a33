"""No photo that a model has seen is scored as held out, and a score says what it is of."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from PIL import Image

import splatkit
from splatkit.api.launch import start_run
from splatkit.cli.main import main
from splatkit.core.images import Rendering
from splatkit.core.photo import Photo
from splatkit.core.seen import Seen
from splatkit.core.transforms import merge
from splatkit.extend import SplatMethod
from splatkit.methods.drawing import FunctionRenderer, renderer_for
from splatkit.scenes import View, load_scene
from splatkit.scenes.identity import seen_in
from splatkit.training import held_out
from splatkit.training.evaluation import evaluate
from tests.distributed.threads import train_on
from tests.scene_fixtures import metrics_of


@pytest.fixture(scope="module")
def saw_all(tiny_scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("saw") / "all"
    splatkit.train(tiny_scene, out=out, steps=20, device="cpu")
    return out


@pytest.fixture
def scored(capsys):
    def score(*arguments):
        capsys.readouterr()
        assert main(["eval", *map(str, arguments), "--json", "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)

    return score


def is_withheld(scores):
    return (scores["psnr"], scores["test_images"], scores["trained_on"]) == (None, 0, 3)


def as_the_release_wrote_it(run):
    record = json.loads((run / "cameras.json").read_text())
    del record["seen"]
    (run / "cameras.json").write_text(json.dumps(record))
    for name in ("model.safetensors", "scene.ply"):
        splatkit.save(replace(splatkit.load(run / name), seen=Seen()), run / name)


def test_it_travels_through_init_and_resume(saw_all, tiny_scene, tmp_path, scored):
    start = shutil.copy(saw_all / "scene.ply", tmp_path / "start.ply")
    splatkit.train(tiny_scene, out=tmp_path / "run", init=start, eval=True, steps=2)
    assert is_withheld(metrics_of(tmp_path / "run")) and is_withheld(scored(tmp_path / "run"))
    start.unlink()
    model = splatkit.train(out=tmp_path / "run", resume=True, steps=4)
    assert is_withheld(metrics_of(tmp_path / "run")) and len(model.seen) == 17


def test_a_watcher_gets_no_seen_photo_as_held_out(saw_all, tiny_run, tiny_scene, tmp_path):
    counts = []

    def watcher(live):
        counts.append(len(live.test_views))
        return nullcontext(lambda _: None)

    for start in (saw_all, tiny_run):
        settings = {"scene": tiny_scene, "init": start, "eval": True, "steps": 1}
        start_run(settings, out=tmp_path / start.name, watchers=[watcher])
    assert counts == [0, 3]


def test_a_start_that_spared_them_keeps_its_score(tiny_run, tiny_scene, tmp_path):
    splatkit.train(tiny_scene, out=tmp_path, init=tiny_run, eval=True, steps=1)
    metrics = metrics_of(tmp_path)
    assert metrics["psnr"] == pytest.approx(metrics_of(tiny_run)["psnr"], abs=1)
    assert metrics["test_images"] == 3 and metrics["known_held_out"]


@pytest.mark.parametrize("suffix", ["safetensors", "ply", "compressed.ply", "glb", "skz", "sog"])
def test_it_travels_through_merges_and_files_without_names(
    saw_all, tiny_run, tiny_scene, tmp_path, scored, suffix
):
    both, path = (
        merge([splatkit.load(run)[:50] for run in (tiny_run, saw_all)]),
        tmp_path / f"a.{suffix}",
    )
    splatkit.save(both, path)
    assert splatkit.load(path).seen == seen_in(views := load_scene(tiny_scene).views)
    assert is_withheld(scored(path, "--scene", tiny_scene))
    assert not any(view.name.encode() in path.read_bytes() for view in views)


def test_it_travels_through_a_store(tiny_scene, tmp_path):
    flags = ["--scene", tiny_scene, "--out", tmp_path / "a", "--offload", tmp_path / "store"]
    assert main(["train", *map(str, flags), "--paging.no-model-files", "--steps=1"]) == 0
    more = {"init": tmp_path / "store", "offload": tmp_path / "next", "eval": True}
    splatkit.train(tiny_scene, out=tmp_path / "b", steps=1, **more)
    assert is_withheld(metrics_of(tmp_path / "b"))


def test_it_travels_through_a_field(tiny_scene, tmp_path, scored):
    small = {"batch": 256, "grid": {"log2_rows": 8}}
    splatkit.train(
        tiny_scene, out=tmp_path / "run", method="nerf", nerf=small, steps=1, downscale=4
    )
    splatkit.save(splatkit.load(tmp_path / "run"), path := tmp_path / "field.safetensors")
    scores = scored(path, "--scene", tiny_scene, "--downscale", 4)
    assert is_withheld(scores) and scores["background"] == [1, 1, 1]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_renamed_and_reduced_copy_is_the_same_capture(make_scene, tmp_path, scored, is_old):
    scene = make_scene(layout="nerfstudio", width=96)
    splatkit.train(scene, out=tmp_path / "run", eval=True, steps=1)
    if is_old:
        as_the_release_wrote_it(tmp_path / "run")
    copy = shutil.copytree(scene, tmp_path / "copy")
    content = json.loads((copy / "transforms.json").read_text())
    for number, frame in enumerate(sorted(content["frames"], key=lambda f: f["file_path"])):
        # Of the three that are now tested, only the first was held out.
        name = f"images/p{number if number == 0 else 1 + number % 16:02}.jpg"
        Image.open(copy / frame["file_path"]).convert("RGB").reduce(2).save(copy / name)
        frame["file_path"] = name
    (copy / "transforms.json").write_text(json.dumps(content))
    scores = scored(tmp_path / "run", "--scene", copy)
    assert (scores["test_images"], scores["trained_on"]) == (1, 2)


def test_runs_of_the_release_are_traced_through_their_folders(
    saw_all, tiny_scene, tmp_path, scored
):
    first, second = shutil.copytree(saw_all, tmp_path / "first"), tmp_path / "second"
    as_the_release_wrote_it(first)
    splatkit.train(tiny_scene, out=second, init=first / "scene.ply", eval=True, steps=1)
    assert is_withheld(metrics_of(second))
    as_the_release_wrote_it(second)
    assert is_withheld(scored(second))
    loose = shutil.copy(first / "scene.ply", tmp_path / "loose.ply")
    assert not scored(loose, "--scene", tiny_scene)["known_held_out"]
    splatkit.train(tiny_scene, out=tmp_path / "third", init=loose, eval=True, steps=1)
    assert not scored(tmp_path / "third/scene.ply", "--scene", tiny_scene)["known_held_out"]


@pytest.mark.parametrize("name", ["", "scene.ply", "model.safetensors"])
def test_an_export_records_what_a_run_of_the_release_saw(
    saw_all, tiny_run, tiny_scene, tmp_path, scored, name
):
    as_the_release_wrote_it(old := shutil.copytree(saw_all, tmp_path / "old"))
    splatkit.export(old / name, tmp_path / "alone.ply")
    splatkit.export(tiny_run / name, tmp_path / "merged.ply", merge=[old / name])
    for path in (tmp_path / "alone.ply", tmp_path / "merged.ply"):
        assert splatkit.load(path).seen == splatkit.load(saw_all).seen
        assert is_withheld(scored(path, "--scene", tiny_scene))


def test_a_masked_photo_weighs_by_its_pixels(tiny_scene, monkeypatch):
    """All of one photo is 0.2 off, or 13.98 dB, and a quarter of another is 1 off: 0 dB."""
    scene, mask = load_scene(tiny_scene), torch.zeros(36, 48, dtype=torch.uint8)
    mask[:9] = 255
    white = torch.full((36, 48, 3), 255, dtype=torch.uint8)
    photos = {scene.views[0]: Photo(white), scene.views[1]: Photo(white, mask=mask)}
    monkeypatch.setattr(View, "read", lambda view: photos[view])
    pictures = iter([white / 255 - 0.2, 0.0 * white])
    drawing = FunctionRenderer(
        lambda _: Rendering(next(pictures), mask, mask), (0, 0, 0), torch.device("cpu")
    )
    assert evaluate(drawing, scene, list(photos), perceptual=False)["psnr"] == pytest.approx(
        0.8 * 13.9794
    )


def test_scores_state_size_and_background(make_scene, tmp_path, scored, capsys):
    scene = make_scene(cut_out="alpha")
    flags = ["--scene", scene, "--out", tmp_path, "--eval", "--steps", 10, "--downscale", 2]
    assert main(["train", *map(str, flags)]) == 0
    assert "3 held-out photos (24x18, on black)" in capsys.readouterr().out
    metrics, white = metrics_of(tmp_path), scored(tmp_path, "--background", 1, 1, 1)
    assert (metrics["test_sizes"], metrics["background"]) == ({"24x18": 3}, [0, 0, 0])
    assert "ply_psnr" not in metrics and white["background"] == [1, 1, 1]
    model, capture = splatkit.load(tmp_path), load_scene(scene).downscaled(2)
    expected = evaluate(replace(model, background=(1, 1, 1)), capture, capture.split(True)[1])
    assert white["psnr"] == expected["psnr"] != metrics["psnr"]


class Swapped(SplatMethod):
    name = "swapped"

    def render(self, table, sample, clock):
        frame = super().render(table, sample, clock)
        return replace(frame, rgb=frame.rgb.flip(-1))


@pytest.mark.parametrize("more", [{}, {"splats": {"refine_poses": True}}])
def test_an_own_render_is_what_is_scored(tiny_scene, tmp_path, scored, more):
    model = splatkit.train(tiny_scene, out=tmp_path, method=Swapped, eval=True, steps=120, **more)
    scene, metrics = load_scene(tiny_scene), metrics_of(tmp_path)
    plain = renderer_for(model)

    def swap(camera):
        frame = plain.draw(camera)
        return replace(frame, rgb=frame.rgb.flip(-1))

    swapped = FunctionRenderer(swap, plain.background, plain.device)
    own, of_ply = (evaluate(d, scene, scene.split(True)[1])["psnr"] for d in (swapped, plain))
    assert metrics["psnr"] == pytest.approx(own, abs=0.02) and own > of_ply + 2
    assert metrics["ply_psnr"] == of_ply
    assert main(["eval", str(tmp_path)]) == 2
    assert scored(tmp_path, "--method", f"{__name__}:Swapped")["psnr"] == metrics["psnr"]


def test_ranks_score_an_own_render_too(tiny_scene, tmp_path, scored):
    settings = {"scene": str(tiny_scene), "eval": True, "steps": 10, "device": "cpu"}
    train_on(2, settings, out=tmp_path, method=Swapped)
    metrics, alone = metrics_of(tmp_path), scored(tmp_path, "--method", f"{__name__}:Swapped")
    assert metrics["psnr"] == pytest.approx(alone["psnr"], abs=0.01)
    assert abs(metrics["psnr"] - metrics["ply_psnr"]) > 0.3


@pytest.mark.parametrize("method", ["surface", "reflective"])
def test_ply_psnr_is_the_plys_own_score(tiny_scene, tmp_path, scored, method):
    splatkit.train(tiny_scene, out=tmp_path, method=method, eval=True, steps=10)
    metrics = metrics_of(tmp_path)
    of_ply = scored(tmp_path / "scene.ply", "--scene", tiny_scene)["psnr"]
    assert metrics["ply_psnr"] == of_ply != metrics["psnr"]
    assert len(splatkit.load(tmp_path / "scene.ply").seen) == 14


def test_a_ply_too_large_for_memory_scores_the_same(tiny_run, tiny_scene, monkeypatch):
    monkeypatch.setattr(held_out, "_PLY_SHARE_OF_MEMORY", 0)
    scene, drawing = load_scene(tiny_scene), renderer_for(splatkit.load(tiny_run))
    test_views, ply = scene.split(True)[1], tiny_run / "scene.ply"
    scores = held_out.score_held_out(drawing, scene, test_views, Seen(), ply)
    assert scores["ply_psnr"] == scores["psnr"]
