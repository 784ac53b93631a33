from dataclasses import replace

import pytest
import torch

from splatkit.compress import contribution
from splatkit.compress.contribution import measure_sensitivity
from splatkit.compress.harmonics import direction_cells
from splatkit.compress.pruning import prune, ranking
from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend
from tests.compress.scenery import ball, orbit, psnr, squared_error


@pytest.mark.parametrize("antialiased", [False, True])
def test_it_predicts_the_error_of_small_changes(monkeypatch, antialiased):
    monkeypatch.setattr(contribution, "_ALPHA_WEIGHT", 0.0)
    model = ball(antialiased=antialiased)
    model.sh0 = model.sh0.abs()  # Clamped colours would not follow a change.
    model.opacity_logits.clamp_(-3, 4)
    cameras, generator = orbit(model, 8), torch.Generator().manual_seed(7)
    found = measure_sensitivity(model, cameras * 2)
    by_logit = found.opacity * (model.opacities * (1 - model.opacities)).square()
    model.quaternions = torch.nn.functional.normalize(model.quaternions)
    for name, step, total in [
        ("log_scales", 0.03, found.log_scales.sum()),
        ("quaternions", 0.02, 3 * found.rotation.sum()),
        ("opacity_logits", 0.2, by_logit.sum()),
        ("sh0", 0.1, 3 * found.color.sum()),
    ]:
        column = getattr(model, name)
        error = 0
        for camera in cameras:
            signs = torch.randn(column.shape, generator=generator).sign()
            changed = replace(model, **{name: column + step * signs})
            error += squared_error(changed, model, [camera]) / len(cameras)
        # Both sides are random estimates, and no gradient shows the rasterizer's cut-offs.
        assert 0.6 < error / (step**2 * total.item()) < 1.7, name


def test_importance_is_the_error_of_removing_a_row(monkeypatch):
    monkeypatch.setattr(contribution, "_ALPHA_WEIGHT", 0.0)
    model = ball()
    model.opacity_logits.clamp_(max=4)
    cameras = orbit(model, 2)
    importance = measure_sensitivity(model, cameras * 16).importance
    for row in importance.argsort(descending=True)[[3, 40, 200]].tolist():
        without = model[torch.arange(len(model)) != row]
        assert squared_error(without, model, cameras) == pytest.approx(
            importance[row].item(), rel=0.6
        )
    assert importance[-100:].max() < importance.mean() / 100


def test_probing_fewer_pixels_measures_the_same(monkeypatch):
    model = ball()
    cameras = [camera.resized(192, 144) for camera in orbit(model, 12)]
    every = measure_sensitivity(model, cameras)
    monkeypatch.setattr(contribution, "_LEAST_ROWS", 1)
    monkeypatch.setattr(contribution, "_PIXELS_PER_ROW", 20)
    some = measure_sensitivity(model, cameras)
    assert not some.importance.equal(every.importance)
    for name in ("position", "log_scales", "rotation", "color", "importance"):
        assert 0.8 < getattr(some, name).sum() / getattr(every, name).sum() < 1.25, name


def test_a_row_is_seen_from_where_the_cameras_stand():
    model = ball(offset=(5e5, 5e6, 0.0))
    [camera] = orbit(model, 1)
    found = measure_sensitivity(model, [camera])
    seen = found.color > 0
    cells = direction_cells(model.means - camera.with_origin(model.offset).position)
    assert found.directions.argmax(1)[seen].equal(cells[seen]) and seen.sum() > 500
    torch.testing.assert_close(found.directions.float().sum(1), found.color, rtol=0.01, atol=1e-30)


def test_every_back_end_measures_alike(device):
    model = ball(200)
    cameras = orbit(model, 1)
    found = measure_sensitivity(model.to(device), cameras).to("cpu")
    with substitute_backend("cpu", CpuBackend()):
        expected = measure_sensitivity(model, cameras)
    for name, column in vars(expected).items():
        assert (getattr(found, name) - column).abs().sum() < 0.01 * column.sum(), name


def test_a_pose_for_each_view_decides_what_it_sees():
    model = ball()
    cameras, hidden = orbit(model, 2), torch.arange(len(model)) % 2 == 0

    def posing(rows, index):
        return replace(rows, opacity_logits=rows.opacity_logits - 30 * hidden)

    importance = measure_sensitivity(model, cameras, posing).importance
    assert importance[hidden].max() == 0 < importance[~hidden].median()


def test_bad_rows_and_far_offsets_change_no_other_row():
    model, far = ball(), ball(offset=(5e5, 5e6, 0.0))
    far.means[-1], far.sh0[-2], far.log_scales[-3] = torch.nan, torch.nan, torch.nan
    cameras = orbit(model, 3)
    moved = [camera.with_origin([-5e5, -5e6, 0]) for camera in cameras]
    found, expected = measure_sensitivity(far, moved)[:-3], measure_sensitivity(model[:-3], cameras)
    torch.testing.assert_close(found.importance, expected.importance, rtol=0.01, atol=1e-8)


def test_pruning_keeps_a_count_and_beats_keeping_the_most_opaque():
    model = ball()
    model.extras["row"] = torch.arange(len(model))
    cameras = orbit(model)
    pruned = prune(model, cameras, 400)
    rows = pruned.extras["row"]
    assert len(pruned) == 400 and rows.tolist() == sorted(ranking(model, cameras, 400)[:400])
    assert torch.equal(pruned.means, model.means[rows])
    assert psnr(pruned, model) > psnr(model[model.opacities.topk(400).indices], model) + 2
