"""The joint solver of Levenberg-Marquardt: a step against a dense solve, and whole runs."""

import dataclasses
import shutil

import pytest
import torch

import splatkit
from splatkit.api.launch import start_run
from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.checkpoint import Checkpoint
from splatkit.placements.placement import Placement, Team
from splatkit.placements.sharded.placement import Sharded
from splatkit.raster.buffers import Buffers
from splatkit.raster.checks import relative_error, sample_camera, sample_model, sample_photo
from splatkit.raster.jacobian_checks import dense_jacobian
from splatkit.scenes import load_scene
from splatkit.training.checks import UnfusedMethod
from splatkit.training.lm import solver
from splatkit.training.lm.iteration import Iteration
from splatkit.training.lm.solver import Space
from splatkit.training.lm.system import Canvas, DrawnView, Problem, System
from splatkit.training.signals import Interrupted
from tests.distributed.threads import CPU, on_ranks, train_on
from tests.scene_fixtures import QUICK, metrics_of
from tests.training.test_resume import interrupt_after, model_bytes, threads

CLOCK = Clock(1, 0.9)


class Case:
    """A few Gaussians before two masked, partly transparent photos."""

    def __init__(self, scene, device=CPU, rows=14, size=(26, 19), team=None, cache=0, **settings):
        self.model, self.team = sample_model(rows, 1), team or Team()
        chosen = SplatSettings(sh_degree=1, sh_interval=0, scale_penalty=0.01, **settings)
        self.method = SplatMethod(Setup(load_scene(scene), chosen, device))
        own = self.model[self.team.rank :: self.team.size].map_columns(torch.clone).to(device)
        self.table = Table(own.columns(), rows_elsewhere=rows - len(own))
        self.table.shared = self.method.initial_table().shared
        for tensor in self.table.shared.values():
            tensor[0] += 0.1
        photo = sample_photo(*size, alpha=True, mask=True).to(device)
        lenses = enumerate(("pinhole", "orthographic"))
        self.samples = [Sample(i, sample_camera(*size, lens), photo) for i, lens in lenses]
        self.problems = [Problem(self.method, self.table, s, CLOCK, 0.5) for s in self.samples]
        placement = Sharded(self.table, team) if team else Placement(self.table)
        self.divide, self.space = placement.divide, Space(self.table, self.team)
        self.system = System(self.space, self.divide, device, cache)
        self.values = [self.table[name] for name in STANDARD_COLUMNS]

    def iteration(self, steps=3, damping=0.5):
        return Iteration(self.space, self.system, self.table, damping, steps)

    def solve(self, problems=None, **settings):
        step = torch.zeros_like(self.space.zeros("direction"))
        found = self.iteration(**settings).solve(
            problems or self.problems, self.space.columns(step)
        )
        return step, *found

    def flat(self, vector):
        return torch.cat([column.flatten() for column in self.space.columns(vector)]).cpu().double()

    def true_gradient(self):
        leaves = Table({n: c.clone().requires_grad_() for n, c in self.table.columns.items()})
        leaves.shared = self.table.shared
        for sample in self.samples:
            frame = self.method.render(leaves, sample, CLOCK)
            (0.5 * self.method.loss(leaves, frame, sample, CLOCK)).backward()
        return torch.cat([leaves[name].grad.flatten() for name in STANDARD_COLUMNS]).cpu().double()

    def dense_curvature(self):
        total, device = 0, self.table.device
        for problem in self.problems:
            view = DrawnView(problem, self.values, self.divide, Canvas(device))
            weights = view.weights(Status(device), Buffers(device)).cpu().double().flatten()
            background = torch.tensor(self.method.background(CLOCK))
            camera = self.method.camera(self.table, problem.sample)
            jacobian = torch.cat(dense_jacobian(self.model, camera, background), 1)
            total = total + jacobian.T @ (weights[:, None] * jacobian)
        return total


@pytest.fixture
def converged(monkeypatch):
    monkeypatch.setattr(solver, "_TOLERANCE", 1e-6)


def test_a_step_matches_a_dense_solve(tiny_scene, device, converged):
    case = Case(tiny_scene, device, cache=10**8)
    step, diagonal, gain, _ = case.solve(steps=25)
    gradient, damping = case.true_gradient(), 0.5 * case.flat(diagonal)
    expected = torch.linalg.solve(case.dense_curvature() + damping.diag(), -gradient)
    assert relative_error(case.flat(step), expected) < 1e-3
    assert gain == pytest.approx(-(gradient @ expected).item(), rel=1e-3)


def test_corrections_of_photos_are_in_the_gradient(tiny_scene):
    case = Case(tiny_scene)
    assert len(case.table.shared) == 4
    step, diagonal, _, _ = case.solve(steps=1)
    slope, gradient = -case.flat(step * diagonal), case.true_gradient()
    assert relative_error(slope / slope.norm(), gradient / gradient.norm()) < 1e-4


def test_subsets_are_merged_by_their_diagonals(tiny_scene):
    case = Case(tiny_scene)
    subsets = [[dataclasses.replace(each, weight=1.0)] for each in case.problems]
    solved = [list(map(case.flat, case.solve(subset)[:2])) for subset in subsets]
    expected = sum(step * diagonal for step, diagonal in solved) / sum(d for _, d in solved)
    before = torch.cat([value.flatten() for value in case.values])
    length = case.iteration().run(subsets).length
    moved = torch.cat([value.flatten() for value in case.values]) - before
    assert length and relative_error(moved, length * expected) < 1e-4


def test_the_cache_changes_no_bit(tiny_scene):
    steps, kept = [], []
    for cache in (0, 7000, 10**8):
        case = Case(tiny_scene, cache=cache)
        for _ in range(2):
            step = case.solve()[0]
        steps.append(step)
        kept.append(case.system.cached_views)
    assert kept == [0, 0, 2] and all(torch.equal(steps[0], step) for step in steps)


def test_masked_pixels_change_nothing(tiny_scene):
    steps = []
    for shade in (0, 255):
        case = Case(tiny_scene)
        case.samples[0].photo.mask[:9] = 0
        case.samples[0].photo.rgb[:9] = shade
        steps.append(case.solve()[0])
    assert steps[0].any() and torch.equal(*steps)


def test_a_step_that_raises_the_loss_is_undone(tiny_scene, monkeypatch):
    case = Case(tiny_scene)
    before, linearise = [value.clone() for value in case.values], case.system.linearise

    def uphill(problems, values, gradient, diagonal):
        found = linearise(problems, values, gradient, diagonal)
        gradient.neg_()
        return found

    monkeypatch.setattr(case.system, "linearise", uphill)
    assert case.iteration().run([case.problems]).length == 0
    assert all(map(torch.equal, before, case.values))


@pytest.mark.parametrize(("size", "height", "cache"), [(2, 90, 10**8), (4, 90, 0), (3, 12, 10**8)])
def test_an_iteration_over_ranks_equals_one_ranks(tiny_scene, size, height, cache):
    """At a height of 12, some ranks have nothing to draw."""

    def moves(team):
        case = Case(tiny_scene, rows=60, size=(40, height), team=team, cache=cache, exposure=True)
        before = [value.clone() for value in case.values]
        verdict = case.iteration().run([case.problems])
        return verdict, [after - value for after, value in zip(case.values, before, strict=True)]

    alone, expected = moves(None)
    assert alone.length
    for rank, (verdict, found) in enumerate(on_ranks(size, moves)):
        assert dataclasses.astuple(verdict) == pytest.approx(dataclasses.astuple(alone), rel=1e-3)
        for column, whole in zip(found, expected, strict=True):
            assert relative_error(column, whole[rank::size]) < 1e-3


def run_settings(scene, **changes):
    lm = {"views": 6, "iterations": 4}
    return {
        "scene": scene,
        "steps": 100,
        "eval": True,
        "device": "cpu",
        "optimizer": "lm",
        "splats": QUICK,
        "lm": lm,
    } | changes


def test_a_run_resumes_inside_the_stage_bit_for_bit(tiny_scene, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    with threads(1):
        start_run(run_settings(tiny_scene), out=whole)
    with threads(3), pytest.raises(Interrupted):
        start_run(run_settings(tiny_scene), out=parts, watchers=[interrupt_after(70)])
    saved = Checkpoint.read(parts / "checkpoint.safetensors", CPU)
    assert 0 < saved.optimizer["lm"]["iterations"] < 4 and "means.first" not in saved.table.state
    shutil.copytree(parts, tmp_path / "ranks")
    start_run({}, out=parts, resume=True)
    assert model_bytes(parts) == model_bytes(whole)
    assert Checkpoint.read(whole / "checkpoint.safetensors", CPU).optimizer["lm"]["iterations"] == 4
    over_ranks = train_on(2, {}, out=tmp_path / "ranks", resume=True).metrics
    assert over_ranks["psnr"] == pytest.approx(metrics_of(whole)["psnr"], abs=0.02)


def test_it_polishes_a_model_and_keeps_its_count(tiny_scene, tmp_path):
    rough = start_run(run_settings(tiny_scene, optimizer="adam", steps=40), out=tmp_path / "rough")
    for name, length in (
        ("steps", {"steps": 6, "lm": {"iterations": 6}}),
        ("time", {"steps": 0, "time_limit": 1.0}),
    ):
        settings = run_settings(tiny_scene, init=rough.folder, **length)
        polished = start_run(settings, out=tmp_path / name).metrics
        assert polished["gaussians"] == rough.metrics["gaussians"]
        assert name == "time" or polished["psnr"] > rough.metrics["psnr"] + 0.5


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"method": UnfusedMethod}, "render or loss of its own"),
        ({"splats": {"smoothness": 0.2}}, "--splats.smoothness"),
        ({"splats": {"growth": {"end": 1.0}}}, "growth takes the whole run"),
        ({"offload": "store"}, "--offload"),
        ({"lm": {"views": 0}}, "views"),
        ({"lm": {"cache": "much"}}, "cache"),
    ],
)
def test_refusals_come_before_training(tiny_scene, tmp_path, monkeypatch, changes, named):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(splatkit.InputError, match=named):
        splatkit.train(**run_settings(tiny_scene, **changes), out=tmp_path / "run")
    assert not (tmp_path / "run" / "config.toml").exists()


def test_it_runs_without_what_it_cannot_learn_and_says_so(make_scene, tmp_path, caplog):
    settings = run_settings(make_scene(depths=True), splats={"growth": {"strategy": "none"}})
    with caplog.at_level("INFO", "splatkit"):
        splatkit.train(**settings, out=tmp_path)
    assert "without the depth loss" in caplog.text and "Photos are not corrected" in caplog.text
    assert not (tmp_path / "poses.json").exists()
