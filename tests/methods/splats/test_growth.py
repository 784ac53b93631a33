import dataclasses

import pytest
import torch

from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.table import Census, Table
from splatkit.methods.context import Clock, Setup
from splatkit.methods.settings import GrowthSettings, SplatSettings
from splatkit.methods.splats.densification import STATISTICS
from splatkit.methods.splats.growth_checks import growth_errors
from splatkit.methods.splats.mcmc import share_opacity
from splatkit.methods.splats.method import SplatMethod
from splatkit.raster.checks import sample_model
from splatkit.raster.render import render_view
from splatkit.scenes import load_scene
from splatkit.training.checks import dropout_errors

CLOCK = Clock(step=100, progress=0.55)
STRATEGIES = ["budget", "classic", "mcmc"]


@pytest.fixture(scope="module")
def grow(tiny_scene):
    scene = dataclasses.replace(load_scene(tiny_scene), extent=1.0)

    def run(parts, strategy, limit=0, room=10**9, clock=CLOCK, **settings):
        settings = SplatSettings(
            growth=GrowthSettings(strategy, **{"end": 0.6, "interval": 100} | settings),
            safe_visits=0,
        )
        method = SplatMethod(Setup(scene, settings, torch.device("cpu"), max_gaussians=limit))
        survey = sum(method.survey(part, clock) for part in parts)
        census = Census(sum(map(len, parts)), room, survey)
        for part in parts:
            method.refine(part, clock, census)
        return torch.cat([part["tag"] for part in parts]).long().bincount(minlength=census.rows)

    return run


def tagged(rows=slice(None)):
    """Row i has tag i and a gradient that rises with i. Rows 0 to 9 are faint and row 10 is NaN."""
    model = sample_model(400)
    model.opacity_logits[:] = 0.0
    model.opacity_logits[:10], model.means[10] = -9.0, torch.nan
    model.extras = {"tag": torch.arange(400.0)}
    table = Table(model[rows].map_columns(torch.clone).columns())
    table.state[STATISTICS] = torch.stack(
        [2e-4 * 1.02 ** (table["tag"] - 299.5), 0 * table["tag"] + 1], 1
    )
    table.state["tag.first"] = table["tag"].clone()
    return table


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_faint_and_broken_rows_go_and_state_follows_its_row(grow, strategy):
    table = tagged()
    copies = grow([table], strategy)
    assert not copies[:11].any() and copies[11:].all() and copies.sum() > 400
    undivided = copies[table["tag"].long()] == 1
    assert torch.equal(table.state["tag.first"][undivided], table["tag"][undivided])
    assert all(column.isfinite().all() for column in table.columns.values())


def test_classic_grows_above_its_threshold(grow):
    assert grow([tagged()], "classic").tolist() == [0] * 11 + [1] * 289 + [2] * 100


@pytest.mark.parametrize("strategy", ["budget", "classic"])
@pytest.mark.parametrize("bound", [{"limit": 409}, {"room": 9}])
def test_the_highest_gradients_get_the_room_that_there_is(grow, strategy, bound):
    assert grow([tagged()], strategy, **bound).tolist() == [0] * 11 + [1] * 369 + [2] * 20


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_parts_grow_as_the_whole_does(grow, strategy):
    parts = [tagged(rows) for rows in (slice(5), slice(5, 5), slice(5, 390), slice(390, 400))]
    in_parts, whole = (grow(each, strategy, limit=415) for each in (parts, [tagged()]))
    assert whole.sum() == 415 and 413 <= in_parts.sum() <= 415
    assert strategy == "mcmc" or torch.equal(in_parts, whole)


def test_a_budget_is_reached_evenly_before_growth_ends(grow):
    counts = [
        int(grow([tagged()], "budget", limit=500, clock=Clock(step, step / 1000)).sum())
        for step in (100, 300, 400, 590)
    ]
    assert counts == sorted(set(counts)) and counts[-1] == 500


@pytest.mark.parametrize("seeds", [4, 389])
@pytest.mark.parametrize("steps", [500, 800, 3001])
def test_the_budget_is_reached_however_few_the_seeds(tiny_scene, seeds, steps):
    settings = SplatSettings(growth=GrowthSettings(density=1e4), safe_visits=0)
    setup = Setup(load_scene(tiny_scene), settings, torch.device("cpu"), max_gaussians=20_000)
    rule, table = SplatMethod(setup).densification, tagged(slice(11, 11 + seeds))
    random = torch.Generator().manual_seed(0)
    for clock in (Clock(step + 1, step / steps) for step in range(steps)):
        if rule.is_due(clock):
            table.state[STATISTICS].uniform_(generator=random)
            table["opacity_logits"].zero_()
            rule.apply(table, clock, Census(len(table), 10**9, rule.survey(table, clock)))
    assert 19_800 < len(table) <= 20_000


@pytest.mark.parametrize(
    ("growth", "seeds"),
    [({}, 180), ({"end": 0}, 300), ({"catch_up": False}, 300), ({"strategy": "none"}, 300)],
)
def test_seeds_leave_room_under_a_cap_that_growth_will_fill(tiny_scene, growth, seeds):
    settings = SplatSettings(growth=GrowthSettings(**growth))
    setup = Setup(load_scene(tiny_scene), settings, torch.device("cpu"), max_gaussians=300)
    assert len(SplatMethod(setup).initial_table()) == seeds
    assert len(SplatMethod(dataclasses.replace(setup, steps=499)).initial_table()) == 300


def test_parts_catch_up_as_the_whole_does(grow):
    parts = [tagged(rows) for rows in (slice(5), slice(5, 390), slice(390, 400))]
    late = {"limit": 2000, "density": 1e4, "clock": Clock(551, 0.55)}
    in_parts, whole = (grow(each, "budget", **late) for each in (parts, [tagged()]))
    assert torch.equal(in_parts, whole) and whole.unique().tolist() == [0, 4, 8]
    assert 1996 <= whole.sum() <= 2000 and whole[11:].diff().min() == 0


@pytest.mark.parametrize("count", [1, 203])
def test_the_kernels_of_a_round_match_their_twins(device, count):
    assert max(growth_errors(sample_model(count), device).values()) < 1e-5


def test_a_run_too_long_for_its_photos_is_held_back(tiny_scene):
    scene = load_scene(tiny_scene)
    safe = 6 * len(scene.views) ** 2

    def recipe(steps):
        method = SplatMethod(Setup(scene, SplatSettings(), torch.device("cpu")))
        clock = Clock(steps // 2 + 1, 0.5)
        rate, count = method.rates(clock)["sh_rest"], method.densification.target(clock, 10**6)
        count /= max(1, steps / 4000) ** 0.5
        return torch.tensor([rate, method.penalty_weights(1)[0], count]), method.dropout(clock)

    (short, none), (within, still_none), (long, some) = map(recipe, (600, safe, 4 * safe))
    assert none == still_none == 0 < some and torch.equal(short, within)
    assert (long / within).tolist() == pytest.approx([1 / 4, 4, 1 / 2], rel=0.01)


def test_dropout_clears_a_share_of_the_splats(device):
    assert max(dropout_errors(device).values()) < 0.01


def test_a_long_axis_split_keeps_the_centre_and_the_spread(grow):
    before, table = tagged(), tagged()
    grow([table], "budget", limit=390, split_offset=0.75)
    halves = table["tag"] == 399
    axis = before["log_scales"][399].argmax()
    direction = quaternion_to_matrix(before["quaternions"])[399, :, axis]
    offsets = (table["means"][halves] - before["means"][399]) @ direction
    variance = offsets.square() + table["log_scales"][halves, axis].exp().square()
    assert offsets.sum().abs() < 1e-6 < offsets.abs().min()
    assert torch.allclose(variance, before["log_scales"][399, axis].exp().square(), rtol=1e-4)


def test_classic_resets_opacities_once_when_a_batch_passes_the_step(grow):
    for step, is_reset in ((3002, True), (3006, False)):
        table = tagged()
        grow([table], "classic", clock=Clock(step, 0.1, batch=4))
        assert (table["opacity_logits"].sigmoid().max() < 0.011) == is_reset


def test_mcmc_copies_stack_up_to_the_old_opacity():
    opacities, copies = torch.tensor([0.3, 0.9, 0.6]), torch.tensor([1, 2, 7])
    each, shrink = share_opacity(opacities, copies)
    assert torch.allclose(1 - (1 - each) ** copies, opacities)
    # The scale is chosen so that the stack's profile has the old integral along a line.
    x = torch.linspace(-8, 8, 4001)[:, None]
    stacked = 1 - (1 - each * torch.exp(-0.5 * (x / shrink) ** 2)) ** copies
    assert torch.allclose(stacked.sum(0), (opacities * torch.exp(-0.5 * x**2)).sum(0), rtol=1e-3)


@pytest.mark.parametrize(("settings", "is_covered"), [({}, False), ({"clearance": 0}, True)])
def test_a_round_takes_away_a_floater_from_beside_a_camera(grow, tiny_scene, settings, is_covered):
    camera, table = load_scene(tiny_scene).views[0].camera, tagged(slice(11, 12))
    beside = torch.linalg.inv(camera.world_to_camera).float() @ torch.tensor([0.5, 0, 0.05, 1])
    table["means"][0], table["log_scales"][0] = beside[:3], -0.7
    grow([table], "budget", limit=1, **settings)
    alpha = render_view(Gaussians.from_columns(table.columns), camera).alpha
    assert alpha.min() > 0.1 if is_covered else alpha.max() == 0


def test_past_4000_steps_the_budget_follows_the_root_of_the_length(grow, tiny_scene):
    pixels = sum(view.camera.width * view.camera.height for view in load_scene(tiny_scene).views)

    def final_count(steps, budget):
        clock = Clock(step=steps * 11 // 20 + 1, progress=0.55)
        return grow([tagged()], "budget", clock=clock, density=budget / pixels**0.5).sum()

    assert final_count(1000, 450) == final_count(4000, 450) == final_count(16000, 225) == 450
