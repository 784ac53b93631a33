import pytest
import torch
from torch.nn.functional import normalize

import splatkit
from splatkit.core.table import Table
from splatkit.methods.splats.smoothness import GRID_ORDER, _blurred, smooth
from tests.formats.models import covariances, random_model
from tests.scene_fixtures import metrics_of


def table_of(model):
    return Table({name: column.clone() for name, column in model.columns().items()})


def roughness(model):
    """How far each rotation is from that of the nearest Gaussian."""
    nearest = torch.cdist(model.means, model.means).topk(2, largest=False).indices[:, 1]
    unit = normalize(model.quaternions)
    return (1 - (unit * unit[nearest]).sum(1).abs()).mean().item()


def test_a_step_descends_the_paper_s_loss():
    model = random_model(140, 0)  # The grid's last row is not full.
    table = table_of(model)
    smooth(table, 0.5)
    order = table.state[GRID_ORDER]
    assert sorted(order.tolist()) == list(range(140))
    places = torch.stack([torch.arange(140) // 12, torch.arange(140) % 12], 1).float()
    apart = places[:, None] - places
    weights = (-apart.square().sum(2) / 18).exp() * (apart.abs().amax(2) <= 2)
    logits = model.opacity_logits[order].requires_grad_()
    blurred = weights @ logits.detach() / weights.sum(1)
    (torch.nn.functional.huber_loss(logits, blurred, reduction="sum") / 11).backward()
    torch.testing.assert_close(table["opacity_logits"][order], logits - 0.5 * logits.grad)
    assert torch.equal(table["means"], model.means) and torch.equal(table["sh0"], model.sh0)


def test_rotations_that_differ_only_in_sign_or_length_stay():
    model = random_model(100, 0)
    model.quaternions = model.means[:, :1] * torch.tensor([0.5, 0.1, -0.7, 0.2])
    table = table_of(model)
    smooth(table, 1.0)
    after = splatkit.Gaussians.from_columns(table.columns)
    torch.testing.assert_close(covariances(after), covariances(model), rtol=0, atol=1e-7)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_cell_pulls_no_other(bad):
    cells = torch.full((30, 2), 3.0)
    cells[7, 1] = bad
    torch.testing.assert_close(_blurred(cells, 6), torch.full((30, 2), 3.0))


def test_training_with_it_makes_neighbours_alike(tiny_scene, tiny_run, tmp_path):
    settings = {"steps": 100, "device": "cpu", "init": str(tiny_run), "eval": True}
    splats = {"smoothness": 0.5, "growth": {"strategy": "none"}}
    smoothed = splatkit.train(tiny_scene, out=tmp_path / "run", splats=splats, **settings)
    assert smoothed.finite_rows().all() and not smoothed.extras
    assert roughness(smoothed) < 0.5 * roughness(splatkit.load(tiny_run))
    # So strong a pull costs 4 to 5 dB, by the seed. An untrained model is 10 dB down.
    assert metrics_of(tmp_path / "run")["psnr"] > metrics_of(tiny_run)["psnr"] - 6.5
