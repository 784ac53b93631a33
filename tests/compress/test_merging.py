import math

import numpy as np
import pytest
import torch

from splatkit.compress.merging import merge_down
from splatkit.compress.pruning import prune
from splatkit.raster.render import render_view
from tests.compress.scenery import ball, orbit, psnr
from tests.exporting.worlds import GREEN, RED, dots, floor, looking
from tests.formats.models import covariances, matching_rows, random_model


def merged(model, count):
    return merge_down(model, torch.zeros(len(model), dtype=torch.int32), count)[0]


def areas(model):
    return (model.scales.double() * model.scales.roll(1, 1)).norm(dim=1)


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_keeps_its_mass_mean_covariance_and_colour(seed):
    pair = random_model(2, seed=seed)
    pair.means *= 0.1
    pair.opacity_logits -= 2
    one, masses = merged(pair, 1), pair.opacities * areas(pair)
    weights = masses / masses.sum()
    gaps = (pair.means - one.means).double()
    spread = covariances(pair) + gaps[:, :, None] * gaps[:, None]
    for found, parts in [
        (one.means, pair.means),
        (one.sh0, pair.sh0),
        (one.sh_rest, pair.sh_rest),
        (covariances(one), spread),
    ]:
        expected = torch.tensordot(weights, parts.double(), 1)
        torch.testing.assert_close(found[0].double(), expected, rtol=1e-2, atol=1e-4)
    assert (one.opacities * areas(one)).item() == pytest.approx(masses.sum().item(), rel=1e-2)


def test_rows_merge_within_their_group_and_the_others_are_unchanged():
    model = random_model(1000)
    groups = torch.arange(1000, dtype=torch.int32) % 7
    model.sh0[:, 0] = groups
    result, kept = merge_down(model, groups, 900)
    assert len(result) == 900 and result.sh0[:, 0].equal(kept.float())
    sources = model[matching_rows(result, model)]
    assert (result.quaternions == sources.quaternions).all(1).sum() >= 800
    assert sorted(merge_down(model, groups, 1)[1].tolist()) == list(range(7))


def test_a_tenth_looks_better_than_the_most_important_tenth():
    model = ball(3000, 0)
    model.sh0 = 1.5 * (3 * model.means).sin()
    assert psnr(merged(model, 300), model) > psnr(prune(model, orbit(model), 300), model) + 2


def test_a_floor_stays_closed():
    model = floor(side=80)
    for _ in range(4):
        model = merged(model, len(model) // 2)
    assert render_view(model, looking([0, 0, 8], [0, 0, 0], up=(0, 1, 0))).alpha.mean() > 0.9


def test_like_colours_merge_first():
    model = dots([[0, 0, 0], [0.1, 0, 0], [0.22, 0, 0]], 0.1, [RED, GREEN, GREEN])
    assert (merged(model, 2).sh0 == model.sh0[0]).all(1).any()


@pytest.mark.parametrize("unit", [1e-12, 1, 1e9])
def test_any_unit_and_extreme_rows_give_finite_gaussians(unit):
    model = random_model(600, 1)
    model.means[:200], model.means[200:210] = 0, model.means[200:210] * 1e5
    model.log_scales[:50], model.log_scales[50:100, :2], model.log_scales[100:110] = -30, -30, 8
    model.opacity_logits[::3] = -20
    model.means, model.log_scales = model.means * unit, model.log_scales + math.log(unit)
    with np.errstate(all="raise", under="ignore"):
        result = merged(model, 20)
    assert len(result) == 20 and result.finite_rows().all()
