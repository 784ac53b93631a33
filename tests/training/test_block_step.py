"""Levenberg-Marquardt on each Gaussian's own block: a step against dense algebra, and runs."""

import shutil

import pytest
import torch

import splatkit
from splatkit.api.launch import start_run
from splatkit.core.table import CURVATURE, Table
from splatkit.placements.checkpoint import Checkpoint
from splatkit.training.lm.checks import block_step_errors
from splatkit.training.signals import Interrupted
from tests.distributed.threads import CPU, train_on
from tests.scene_fixtures import QUICK, metrics_of
from tests.training.test_resume import interrupt_after, model_bytes, threads


def settings(scene, **changes):
    given = {"scene": scene, "steps": 100, "eval": True, "device": "cpu", "max_gaussians": 1500}
    return given | {"optimizer": "lm", "splats": QUICK} | changes


def state_of(run):
    return Checkpoint.read(run / "checkpoint.safetensors", CPU).table.state


@pytest.mark.parametrize(("rows", "degree"), [(131, 3), (21, 1), (21, 0)])
def test_a_step_matches_a_dense_solve(device, rows, degree):
    errors = block_step_errors(device, rows, degree)
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize(("presets", "share"), [([], 0.9), (["classic"], 0.7)])
def test_it_beats_adam_in_fewer_steps(make_scene, tmp_path, presets, share):
    """A step takes about 1.1 of Adam's. With few photos, it is those that limit the score."""
    adam, lm = (
        start_run(
            settings(make_scene(views=48), optimizer=name, steps=steps, splats={}),
            config=presets,
            out=tmp_path / name,
        ).metrics["psnr"]
        for name, steps in (("adam", 300), ("lm", round(300 * share)))
    )
    assert lm > adam


def test_a_run_resumes_bit_for_bit_and_over_ranks(tiny_scene, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    with threads(1):
        start_run(settings(tiny_scene), out=whole)
    with threads(3), pytest.raises(Interrupted):
        start_run(settings(tiny_scene), out=parts, watchers=[interrupt_after(50)])
    shutil.copytree(parts, tmp_path / "ranks")
    start_run({}, out=parts, resume=True)
    assert model_bytes(parts) == model_bytes(whole)
    over_ranks = train_on(2, {}, out=tmp_path / "ranks", resume=True).metrics
    assert over_ranks["psnr"] == pytest.approx(metrics_of(whole)["psnr"], abs=0.15)


@pytest.mark.parametrize(("first", "then"), [("adam", "lm"), ("lm", "adam")])
def test_a_run_goes_on_with_the_other_optimiser(tiny_scene, tmp_path, first, then):
    before = start_run(settings(tiny_scene, optimizer=first, steps=60), out=tmp_path).metrics
    after = start_run({"optimizer": then, "steps": 160}, out=tmp_path, resume=True).metrics
    assert after["psnr"] > before["psnr"] + 0.5
    assert ("sh_rest.first" in state_of(tmp_path)) == (then == "adam")


def test_a_rate_of_zero_holds_its_column(tiny_scene, tmp_path):
    rough = start_run(settings(tiny_scene, optimizer="adam", steps=40), out=tmp_path / "rough")
    splats = QUICK | {"refine_poses": False, "rates": {"log_scales": 0.0, "sh_rest": 0.0}}
    asked = settings(tiny_scene, init=rough.folder, steps=45, splats=splats)
    before, after = rough.model, splatkit.train(**asked, out=tmp_path / "polished")
    for name in splats["rates"]:  # Seeding puts the rows in spatial order.
        assert torch.equal(*(getattr(m, name).flatten().sort().values for m in (before, after)))
    assert metrics_of(tmp_path / "polished")["psnr"] > rough.metrics["psnr"] + 0.5


def test_new_rows_keep_their_parents_curvature_until_opacities_are_reset():
    state = {CURVATURE: torch.ones(2, 3), "means.second": torch.ones(2, 3)}
    table, first = Table({"means": torch.zeros(2, 3)}, state), torch.tensor([True, False])
    table.reset_state(first)
    assert state[CURVATURE].all() and state["means.second"][:, 0].tolist() == [0, 1]
    table.reset_state(first, "opacity_logits")
    assert state[CURVATURE][:, 0].tolist() == [0, 1]
