"""A user's losses, penalties, rule and callback mean the same in every placement."""

import random
import runpy
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.extend import Densification, SplatMethod
from splatkit.methods.settings import WITHOUT_CORRECTIONS, Rates
from splatkit.placements.checkpoint import Checkpoint
from splatkit.raster.checks import relative_error
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.additions import _seeded
from splatkit.training.signals import Interrupted
from tests.distributed.threads import CPU, ranks_as_threads  # noqa: F401
from tests.offload.fields import stored_table
from tests.pretend_gpu import pretend_gpu
from tests.scene_fixtures import metrics_of

pytestmark = pytest.mark.usefixtures("ranks_as_threads")

EXAMPLE = Path(__file__).parents[2] / "examples" / "05_densification.py"
PLACEMENTS = {
    "ranks": {"ranks": 2},
    "paged": {"working_set": "20MB"},
    "split": {"working_set": "900kB"},
    "pooled": {"ranks": 2, "working_set": "20MB"},
    "pooled split": {"ranks": 2, "working_set": "450kB"},
}
FROZEN = {"rates": dict.fromkeys(STANDARD_COLUMNS, 0.0)}
CORRELATION = {
    "losses": [
        lambda frame, view: (
            1 - torch.corrcoef(torch.stack([frame.rgb.flatten(), view.image.flatten()]))[0, 1]
        )
    ]
}
SMALL = {"penalties": [lambda gaussians: 10 * gaussians.scales.amax(1)]}
EVEN_DEPTH = {"losses": [lambda frame, view: 0.1 * frame.depth.std() + frame.alpha.var()]}


def train(scene, folder, ranks=1, working_set=None, block_rows=64, splats=(), **settings):
    paging = {"block_rows": block_rows, "working_set": working_set, "order": "shuffled"}
    paged = {"offload": folder / "store", "paging": paging} if working_set else {}
    common = {
        "steps": 1,
        "ranks": ranks,
        "device": "cpu",
        "splats": {"sh_degree": 0, **dict(splats)},
    }
    return splatkit.train(scene, out=folder, **common | paged | settings)


def gradients(scene, folder, names=STANDARD_COLUMNS[:-1], **options):
    """After one step, the first moments are a fixed share of them."""
    # Stereo puts seeds at one and the same depth, where each placement has an order of its own.
    train(scene, folder, splats=FROZEN | {"stereo_seeds": 0}, **options)
    if "working_set" in options:
        facts = metrics_of(folder).get("ranks", [metrics_of(folder)])[0]["offload"]
        assert bool(facts["split_views"]) == options["working_set"].endswith("kB")
    table = stored_table(folder)
    found = {name: table.state_of(name, "first") for name in names}
    return found | {"statistics": table.state["screen_gradients"]}


def assert_same(found, expected, tolerance=1e-4):
    # The seeds are round, so the gradient of their rotation is rounding alone.
    errors = {n: relative_error(found[n], expected[n]) for n in expected.keys() - {"quaternions"}}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("added", [CORRELATION, SMALL, EVEN_DEPTH])
def test_every_placement_gives_the_same_gradients(tiny_scene, tmp_path, added):
    expected, plain = (gradients(tiny_scene, tmp_path / str(len(a)), **a) for a in (added, {}))
    assert relative_error(expected["log_scales"], plain["log_scales"]) > 0.3
    for name, placement in PLACEMENTS.items():
        assert_same(gradients(tiny_scene, tmp_path / name, **placement, **added), expected)


@pytest.mark.parametrize("batch", [1, 3])
def test_they_are_the_gradients_of_plain_autograd(tiny_scene, tmp_path, batch):
    scene, seen = splatkit.load_scene(tiny_scene), []
    losses = [*CORRELATION["losses"], lambda frame, view: seen.append(view.name) or 0]
    splats = FROZEN | WITHOUT_CORRECTIONS | {"solid": False, "stereo_seeds": 0}
    sizes = {"batch": batch, "steps": batch, "splats": splats}
    train(scene, tmp_path / "plain", **sizes)
    train(scene, tmp_path / "one", losses=losses, **SMALL, **sizes)
    train(scene, tmp_path / "two", ranks=2, **CORRELATION, **SMALL, **sizes)

    plain = stored_table(tmp_path / "plain")
    model = splatkit.Gaussians.from_columns(plain.columns).requires_grad_()
    for view in (view for view in scene.train if view.name in seen):
        frame = splatkit.render(model, view.camera)
        penalty = SMALL["penalties"][0](model[frame.splats.visible]).sum() / len(model)
        ((losses[0](frame, view) + penalty) / batch).backward()
    assert len(seen) == batch
    for table in map(stored_table, (tmp_path / "one", tmp_path / "two")):
        for name in ("means", "log_scales", "opacity_logits", "sh0"):
            added = table.state_of(name, "first") - plain.state_of(name, "first")
            assert (
                relative_error(added / (1 - Rates().beta1 ** batch), getattr(model, name).grad)
                < 1e-4
            )


class Zoomed(SplatMethod):
    def initial_table(self):
        table = super().initial_table()
        table.shared["zoom"] = torch.ones(3)
        return table

    def rates(self, clock):
        return super().rates(clock) | {"zoom": 0.0}

    def camera(self, table, sample):
        return sample.camera.replace(K=sample.camera.K * table["zoom"][:, None])


class ZoomedByAutograd(Zoomed):
    def render(self, table, sample, clock):
        return super().render(table, sample, clock)


def test_a_method_learns_intrinsics_by_the_kernels_as_by_autograd(tiny_scene, tmp_path):
    expected = gradients(tiny_scene, tmp_path / "autograd", ["zoom"], method=ZoomedByAutograd)
    assert expected["zoom"][:2].abs().min() > 0
    for name, options in (PLACEMENTS | {"fused": {}}).items():
        found = gradients(tiny_scene, tmp_path / name, ["zoom"], method=Zoomed, **options)
        assert_same(found, expected)


@pytest.mark.parametrize("method", ["surface", "dynamic"])
def test_other_primitives_get_the_same_gradients_everywhere(tiny_scene, tmp_path, method):
    scene, names, placements = tiny_scene, STANDARD_COLUMNS[:-1], PLACEMENTS
    options = {"method": method, **CORRELATION, **SMALL}
    if method == "dynamic":
        generate_clip(scene := tmp_path / "clip", views=6, width=32, frames=3)
        names = (*names, "clip.motion", "clip.log_duration")
        count = len(train(scene, tmp_path / "seeds", splats={"stereo_seeds": 0}))
        placements = placements | {
            "split": {"working_set": f"{count * 0.6:.0f}kB", "block_rows": 16},
            "pooled split": {"ranks": 2, "working_set": f"{count * 0.32:.0f}kB", "block_rows": 16},
        }
    expected = gradients(scene, tmp_path / "memory", names, **options)
    for name, placement in placements.items():
        assert_same(gradients(scene, tmp_path / name, names, **placement, **options), expected)


def test_they_change_the_result_alike(tiny_scene, tmp_path):
    scene = splatkit.load_scene(tiny_scene, eval=True)

    def result(name, **options):
        more = {"steps": 40, "max_gaussians": 2500, "splats": {"growth": {"interval": 10}}}
        model = train(scene, tmp_path / name, **more, **options)
        return metrics_of(tmp_path / name)["psnr"], splatkit.render(model, scene.test[0].camera).rgb

    plain = result("plain")[1]
    for kind, added in (("loss", CORRELATION), ("penalty", SMALL)):
        psnrs, pictures = zip(
            *(result(kind + n, **PLACEMENTS.get(n, {}), **added) for n in ("", "ranks", "paged")),
            strict=True,
        )
        assert max(psnrs) - min(psnrs) < 0.3
        for picture in pictures:
            change = (picture - plain).abs().mean()
            assert change > 2 / 255 and (picture - pictures[0]).abs().mean() < change / 5


@pytest.mark.parametrize("placement", [{}, {"ranks": 2}, PLACEMENTS["paged"]])
def test_a_callback_sees_every_step_and_may_stop_the_run(tiny_scene, tmp_path, placement):
    seen = []

    def callback(now):
        seen.append((now.step, now.gaussians == len(now.model()) and now.loss > 0))
        return np.float64(now.step) >= 5 if now.step > 3 else now.step  # A number stops nothing.

    model = train(tiny_scene, tmp_path, steps=9, callback=callback, **placement)
    assert seen == [(step, True) for step in range(1, 6)]
    assert (metrics_of(tmp_path)["steps"], metrics_of(tmp_path)["gaussians"]) == (5, len(model))
    splatkit.train(out=tmp_path, resume=True)
    assert metrics_of(tmp_path)["steps"] == 9


def test_a_mistake_in_a_callback_costs_no_step(tiny_scene, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tiny_scene, tmp_path, steps=9, callback=lambda now: 1 / (now.step - 4))
    assert Checkpoint.read(tmp_path / "checkpoint.safetensors", CPU).steps == 4


def test_blocks_take_a_loaded_scene_and_a_penalty(tiny_scene, tmp_path):
    scene = splatkit.load_scene(tiny_scene, downscale=2, eval=True)
    plain, small = (
        train(scene, tmp_path / str(len(a)), blocks=2, steps=20, **a) for a in ({}, SMALL)
    )
    assert small.scales.mean() < 0.95 * plain.scales.mean()
    assert metrics_of(tmp_path / "1")["test_sizes"] == {"24x18": len(scene.test)}


def test_a_run_goes_on_only_with_what_it_began_with(tiny_scene, tmp_path):
    scene, added = splatkit.load_scene(tiny_scene, downscale=2, eval=True), EVEN_DEPTH | SMALL
    whole = train(scene, tmp_path / "whole", steps=8, **added)
    train(scene, tmp_path / "cut", steps=8, callback=lambda now: now.step == 4, **added)
    with pytest.raises(splatkit.InputError, match=r"another list of losses \(<lambda .*, now none"):
        splatkit.train(out=tmp_path / "cut", resume=True)
    assert torch.equal(splatkit.train(out=tmp_path / "cut", resume=True, **added).sh0, whole.sh0)
    assert metrics_of(tmp_path / "cut")["test_sizes"] == {"24x18": len(scene.test)}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (
            {"losses": [lambda frame, view: frame.alpha]},
            r"loss <lambda>: returned shape \(36, 48\)",
        ),
        ({"losses": [lambda frame, view: 0.5]}, "returned 0.5"),
        ({"penalties": [lambda gaussians: gaussians.scales.mean()]}, "one value for each"),
        ({"losses": print}, "list of functions"),
        ({"densification": print}, "Densification"),
        ({"optimizer": "lm", **SMALL}, "penalties: cannot go with --optimizer lm"),
        ({"method": "nerf", **CORRELATION}, "losses: cannot go with --method nerf"),
        ({"blocks": 2, "callback": print}, "callback: cannot go with --blocks"),
    ],
)
def test_mistakes_are_named(tiny_scene, tmp_path, options, named):
    with pytest.raises(splatkit.InputError, match=named):
        train(tiny_scene, tmp_path, **options)


def test_the_examples_rule_runs_in_every_placement(tiny_scene, tmp_path):
    options = {"densification": runpy.run_path(str(EXAMPLE))["Revised"], "steps": 40, "eval": True}
    options["splats"] = {"stereo_seeds": 0, "growth": {"interval": 10, "end": 0.6}}
    seeds = len(splatkit.load_scene(tiny_scene).points)
    count = len(train(tiny_scene, tmp_path / "memory", **options))
    assert count == pytest.approx(1.05**2 * seeds, rel=0.01), "two rounds of 5% each"
    psnr = metrics_of(tmp_path / "memory")["psnr"]
    for name, placement in PLACEMENTS.items():
        model = train(tiny_scene, tmp_path / name, **placement, **options)
        assert len(model) == pytest.approx(count, rel=0.01)
        assert metrics_of(tmp_path / name)["psnr"] == pytest.approx(psnr, abs=0.3)
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_a_loss_may_keep_its_frames(tiny_scene, tmp_path):
    kept = []
    losses = [lambda frame, view: kept.append((frame.rgb.detach(), frame.rgb.clone())) or 0]
    train(tiny_scene, tmp_path, steps=3, losses=losses)
    assert len(kept) == 3 and all(given.equal(copy) for given, copy in kept)


@pytest.mark.parametrize("hook", ["image_loss", "penalty"])
def test_a_part_of_the_loss_that_is_overridden_is_trained_on(tiny_scene, tmp_path, hook):
    def changed(self, *given):
        return getattr(SplatMethod, hook)(self, *given) * (1000 if hook == "penalty" else 0.3)

    own = type("Own", (SplatMethod,), {"name": "own", hook: changed})
    by_autograd = type("Twin", (own,), {"loss": lambda *given: SplatMethod.loss(*given)})
    found, expected, plain = (
        gradients(tiny_scene, tmp_path / kind.__name__, method=kind)
        for kind in (own, by_autograd, SplatMethod)
    )
    assert_same(found, expected)
    assert relative_error(found["opacity_logits"], plain["opacity_logits"]) > 0.3


def test_a_rule_acts_once_after_each_update_though_the_lists_overflow(tiny_scene, tmp_path):
    steps = []

    class Counting(Densification):
        def after_update(self, table, clock, means_rate, status):
            steps.append(clock.step)

    with pretend_gpu("emulated"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("splatkit.kernels.cuda.blender._FIRST_PAIRS_PER_SPLAT", 0)
        patch.setattr("splatkit.training.run.check_device", lambda *_: None)
        train(tiny_scene, tmp_path, steps=3, device="cuda", densification=Counting)
    assert steps == [1, 2, 3]


def test_a_rule_with_a_quick_beat_of_its_own_ends_and_can_be_stopped(tiny_scene, tmp_path):
    class Quick(Densification):
        def is_due(self, clock):
            assert clock.step < 300
            return clock.reaches(5)

    train(tiny_scene, tmp_path / "whole", steps=12, densification=Quick)
    stop = {"callback": lambda now: now.step >= 11}
    train(tiny_scene, tmp_path / "stopped", steps=100, densification=Quick, **stop)
    assert [metrics_of(tmp_path / name)["steps"] for name in ("whole", "stopped")] == [14, 14]


def test_losses_that_differ_between_ranks_are_refused(tiny_scene, tmp_path):
    factors = {}

    def own(frame, view):
        return factors.setdefault(threading.get_ident(), 1 + len(factors)) * frame.alpha.mean()

    with pytest.raises(splatkit.InputError, match="differ between the ranks"):
        train(tiny_scene, tmp_path, ranks=2, losses=[own])


def test_a_seeded_loss_draws_alike_and_leaves_the_generators_as_they_were():
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    with _seeded(1, torch.zeros(1)):
        expected = draws(), draws()
    with _seeded(1, torch.zeros(1)):
        first = draws()
        with _seeded(2, torch.zeros(1)):
            assert not set(draws()) & set(first)
        assert (first, draws()) == expected


def test_another_lambda_or_a_block_trained_without_it_is_refused(tiny_scene, tmp_path):
    thin = [lambda frame, view: frame.alpha.mean()]
    train(tiny_scene, tmp_path / "run", losses=thin)
    with pytest.raises(splatkit.InputError, match="list of losses"):
        thick = [lambda frame, view: -frame.alpha.mean()]
        splatkit.train(out=tmp_path / "run", resume=True, steps=2, losses=thick)

    blocks = tmp_path / "blocks"
    train(tiny_scene, blocks, blocks=2, losses=thin)
    (blocks / "metrics.json").unlink()
    shutil.rmtree(blocks / "blocks" / "001")
    with pytest.raises(splatkit.InputError, match="other additions"):
        splatkit.train(out=blocks, resume=True)
    assert len(splatkit.train(out=blocks, resume=True, losses=thin))


def test_a_loss_without_a_gradient_is_refused(tiny_scene, tmp_path):
    with pytest.raises(splatkit.InputError, match="has no gradient"):
        train(tiny_scene, tmp_path, losses=[lambda frame, view: frame.alpha.detach().mean()])


def test_a_stopped_run_with_a_loss_names_the_call_that_resumes_it(tiny_scene, tmp_path):
    def dim(frame, view):
        return 0.01 * frame.rgb.mean()

    def press_ctrl_c(now):
        if now.step == 2:
            signal.raise_signal(signal.SIGINT)

    out, call = str(tmp_path / "run"), {"losses": [dim], "steps": 5, "device": "cpu"}
    with pytest.raises(Interrupted) as stopped:
        splatkit.train(tiny_scene, out=out, callback=press_ctrl_c, **call)
    assert str(stopped.value).endswith(f"splatkit.train with out={out!r}, resume=True")
    splatkit.train(tiny_scene, out=out, resume=True, **call)
    assert metrics_of(tmp_path / "run")["steps"] == 5
