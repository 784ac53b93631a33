"""Whole runs of the method `dynamic`."""

import contextlib
import shutil

import pytest
import torch

import splatkit
from splatkit.api.launch import start_run
from splatkit.core import clip
from splatkit.core.table import Census, Table
from splatkit.methods.context import Setup
from splatkit.methods.dynamic import sampling
from splatkit.methods.dynamic.stereo import Rig
from splatkit.methods.dynamic.thinning import Thinning
from splatkit.methods.settings import DynamicSettings, SplatSettings
from splatkit.raster.project import Splats
from splatkit.scenes import PhotoCache, load_scene
from splatkit.scenes.synth.clip import generate_clip
from splatkit.scenes.synth.playroom import Playroom
from splatkit.scenes.synth.truth import read_description
from splatkit.training.evaluation import evaluate
from tests.distributed.threads import train_on
from tests.scene_fixtures import metrics_of


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    generate_clip(folder := tmp_path_factory.mktemp("clip") / "toys", views=7, frames=9, width=64)
    return folder


def settings(scene, **changes):
    growth = {"growth": {"interval": 40}}
    given = {"scene": str(scene), "eval": True, "steps": 600, "device": "cpu", "splats": growth}
    return given | {"max_gaussians": 5000} | changes


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    """With a copy beside it from between two rounds of pruning."""
    out = tmp_path_factory.mktemp("dynamic") / "run"

    def watcher(live):
        def watch(progress):
            if progress.step == 380:
                live.save()
                shutil.copytree(out, out.with_name("halfway"))

        return contextlib.nullcontext(watch)

    start_run(settings(scene), out=out, watchers=[watcher])
    return out


def test_a_scene_with_times_trains_as_a_clip_that_beats_a_still_model(run, scene, tmp_path):
    model = splatkit.load(run)
    assert model.method == "dynamic"
    assert 'method = "dynamic"' in (run / "config.toml").read_text()
    assert 0.97 * 5000 * (1 - DynamicSettings.prune) < len(model) < 2500
    still = start_run(settings(scene, method="splats", steps=400), out=tmp_path)
    assert metrics_of(run)["psnr"] > still.metrics["psnr"] + 1.5
    assert len(splatkit.load(run / "scene.ply")) == len(model.at_time(0)) < len(model)


def test_masks_leave_out_rows_and_not_what_shows(run, scene):
    model, capture = splatkit.load(run), load_scene(scene)
    assert not clip.active_in(model.extras[clip.MASK], 0).all()
    views = [view for view in capture.views if view.split != "train"]
    masked = evaluate(model, capture, views, perceptual=False)["psnr"]
    del model.extras[clip.MASK]
    assert masked > evaluate(model, capture, views, perceptual=False)["psnr"] - 0.05


def thinned(scene, splats_at, errors, durations, **settings):
    """A table of rows that are centred on the clip's middle, after all stages."""
    capture, count = load_scene(scene), len(errors)
    dynamic = DynamicSettings(**settings)
    thinning = Thinning(Setup(capture, SplatSettings(), "cpu", dynamic=dynamic), Rig(capture))
    columns = {"means": torch.eye(count, 3), "opacity_logits": torch.zeros(count)}
    lives = {clip.TIME: torch.full([count], 0.5), clip.LOG_DURATION: durations.log()}
    table = Table(columns | lives | {"row": torch.arange(count)})
    thinning.restart(table)
    for index, view in enumerate(capture.views):
        splats, fades = splats_at(index), (-(((view.camera.time - 0.5) / durations) ** 2)).exp()
        importance = torch.stack([0 * errors, errors * fades**2], 1)
        thinning.observe(table, Splats(splats, splats[:, :3], 64, 48), importance, view.camera)
    for _ in thinning.stages_at:
        thinning.apply(table, Census(len(table), 0, thinning.survey(table)))
    return table


SPLAT = torch.tensor([[9, 9, 1, 0, 1, 0.5, 1, 3]])


def test_of_rows_that_matter_alike_the_costlier_are_pruned(scene):
    def splats_at(index):
        # Row 0 is wide, row 1 is in every frame, and the others are small and in every other.
        splats = SPLAT.repeat(4, 1)
        splats[0, 2:5] /= 100
        splats[[0, 2, 3]] *= index % 2
        return splats

    table = thinned(scene, splats_at, torch.ones(4), torch.ones(4), prune=0.5, prune_limit=1)
    assert sorted(table["row"].tolist()) == [2, 3]


def test_a_brief_row_outlives_a_lasting_one_that_matters_less_and_is_masked_while_away(scene):
    errors, durations = torch.tensor([1.0, 0.8, 1.2]), torch.tensor([0.15, 9, 9])
    table = thinned(
        scene, lambda _: SPLAT.repeat(3, 1), errors, durations, prune=0.34, prune_limit=1
    )
    shown = [table["row"][clip.active_in(table[clip.MASK], k)].tolist() for k in (0, 8, 16)]
    assert [sorted(rows) for rows in shown] == [[2], [0, 2], [2]]


@pytest.mark.parametrize(("power", "kept"), [(8, 20), (0.5, 50)])
def test_fewer_are_pruned_where_all_rows_matter(scene, power, kept):
    errors = torch.linspace(0.01, 1, 100) ** power
    table = thinned(scene, lambda _: SPLAT.repeat(100, 1), errors, torch.ones(100))
    assert len(table) == pytest.approx(kept, abs=2) and table["row"].min() == 100 - len(table)


def test_a_resumed_run_ends_bit_for_bit_alike(run):
    with pytest.raises(splatkit.InputError, match=r"another setting of dynamic\.model"):
        splatkit.train(out=run.with_name("halfway"), resume=True, dynamic={"model": "full"})
    splatkit.train(out=run.with_name("halfway"), resume=True)
    files = [folder / "model.safetensors" for folder in (run, run.with_name("halfway"))]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_ranks_train_the_full_model_as_one_process_does(scene, tmp_path):
    given = settings(scene, steps=80, dynamic={"model": "full"}, max_gaussians=2000)
    alone, shared = start_run(given, out=tmp_path / "1"), train_on(2, given, out=tmp_path / "2")
    assert shared.metrics["psnr"] == pytest.approx(alone.metrics["psnr"], abs=1)
    model, capture = shared.model, load_scene(scene)
    found = evaluate(model, capture, capture.split(True)[1], perceptual=False)["psnr"]
    assert found == pytest.approx(shared.metrics["psnr"], abs=0.01)
    camera = capture.views[3].camera
    base = splatkit.render(model, camera, sh_degree=0).rgb
    assert 1e-4 < (splatkit.render(model, camera).rgb - base).abs().mean() < 0.05
    instant = splatkit.render(model.at_time(0), camera).rgb
    torch.testing.assert_close(
        splatkit.render(splatkit.load(tmp_path / "2/scene.ply"), camera).rgb, instant
    )


def test_a_clip_goes_on_from_a_clip(run, scene, tmp_path):
    result = start_run(settings(scene, steps=1, init=str(run)), out=tmp_path)
    assert result.metrics["psnr"] > metrics_of(run)["psnr"] - 2


def test_sightings_lie_on_the_true_surfaces(scene):
    capture, generator = load_scene(scene), torch.Generator().manual_seed(0)
    view = next(v for v in capture.views if v.name.endswith("cam03/0004.png"))
    colourful = (view.read().rgb / 255).std(2) > 0.15
    depth = torch.full(colourful.shape, 6.0)
    found = sampling.guided_samples(Rig(capture), view, colourful.float(), depth, generator)
    assert len(found) > 15
    assert (found[:, 7] == 0.5).all()
    origin = view.camera.position.float()
    ranges = (found[:, :3] - origin).norm(dim=1)
    rays = origin[:, None].expand(3, len(found)), ((found[:, :3] - origin) / ranges[:, None]).T
    true = Playroom(read_description("dynamic"), 0.5).distance(*(ray.numpy() for ray in rays))
    assert (ranges - torch.from_numpy(true)).abs().median() < 0.15


def test_a_clip_ten_times_longer_holds_no_more_frames(tmp_path, monkeypatch):
    most, reserve = [], PhotoCache._reserve
    monkeypatch.setattr("splatkit.training.placer._CACHED_FRAMES", 8)

    def reserving(cache, *arguments):
        reserve(cache, *arguments)
        most[-1] = max(most[-1], cache.used_bytes)

    monkeypatch.setattr(PhotoCache, "_reserve", reserving)
    for frames in (3, 30):
        most.append(0)
        generate_clip(tmp_path / str(frames), views=4, frames=frames, width=32)
        splatkit.train(tmp_path / str(frames), out=tmp_path / f"run {frames}", steps=40)
    assert most == [8 * 32 * 24 * 3] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer": "lm"}, "--optimizer lm: cannot train the method dynamic"),
        ({"dynamic": {"prune": 1}}, "prune: is 1"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(scene, tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(splatkit.InputError, match=words):
        splatkit.train(scene, **changes)


def test_a_still_scene_is_refused(tiny_scene, tmp_path):
    with pytest.raises(splatkit.InputError, match="has no times"):
        splatkit.train(tiny_scene, out=tmp_path, method="dynamic")


@pytest.mark.parametrize("steps", [50, 66, 90])
def test_no_pruning_comes_too_late_to_recover_from(scene, tmp_path, monkeypatch, steps):
    monkeypatch.setattr("splatkit.methods.dynamic.thinning._FEWEST_VIEWS", 1)
    counts = {}

    def watcher(live):
        return contextlib.nullcontext(lambda now: counts.update({now.step: now.gaussians}))

    asked = settings(scene, steps=steps, downscale=4, max_gaussians=300)
    asked["dynamic"] = {"prune_from": 0.07}
    metrics = start_run(asked, out=tmp_path, watchers=[watcher]).metrics
    settled = counts[max(step for step in counts if step <= steps - 20)]
    assert (metrics["steps"], metrics["gaussians"]) == (steps, settled)
    assert settled < 0.7 * max(counts.values())
