"""The kernels of Spacetime Gaussians, against their twin and against finite differences."""

import dataclasses

import pytest
import torch

import splatkit
from splatkit.core import clip
from splatkit.raster.checks import sample_camera, sample_model
from splatkit.raster.spacetime import project_clip
from splatkit.raster.spacetime_checks import clip_errors, in_motion
from tests.methods.dynamic.models import with_masks

CAMERA = sample_camera().replace(time=0.4)


@pytest.mark.parametrize("masked", [False, True])
def test_images_and_gradients_match_the_twin(device, masked):
    errors = clip_errors(sample_camera(), device, masked=masked)
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize("name", [*clip.TEMPORAL_COLUMNS, "opacity_logits"])
def test_gradients_match_finite_differences(device, name):
    """Each splat depends on its own row alone, so one pair of passes serves all rows."""
    model, step = in_motion(sample_model(150)).to(device), 2e-3
    weights = torch.randn(150, 7, generator=torch.Generator().manual_seed(0)).to(device)

    def losses(column):
        splats = project_clip(
            splatkit.Gaussians.from_columns(model.columns() | {name: column}), CAMERA
        )
        return (splats.rows[:, :7].double() * weights).sum(1), splats.visible

    column = model.columns()[name].clone().requires_grad_()
    losses(column)[0].sum().backward()
    for element, direction in enumerate(torch.eye(column[0].numel(), device=device)):
        change = step * direction.view(column.shape[1:])
        (above, seen), (below, seen_too) = (losses(column.detach() + s * change) for s in (1, -1))
        expected = ((above - below) / (2 * step))[seen & seen_too]
        found = column.grad.view(150, -1)[seen & seen_too, element]
        assert len(found) > 40
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_bad_rows_and_empty_clips_harm_nothing(device):
    model = in_motion(sample_model(40)).to(device)
    expected = splatkit.render(model[6:], CAMERA).rgb
    model.extras[clip.TIME][0], model.extras[clip.MOTION][1] = torch.nan, torch.inf
    model.extras[clip.SPIN][2], model.extras[clip.LOG_DURATION][3] = torch.nan, -200
    model.extras[clip.LOG_DURATION][4], model.sh0[5] = torch.nan, torch.nan
    found = splatkit.render(model.requires_grad_(), CAMERA).rgb
    torch.testing.assert_close(found, expected)
    found.sum().backward()
    assert all(model.extras[name].grad.isfinite().all() for name in clip.TEMPORAL_COLUMNS)
    assert not splatkit.render(model[:0], CAMERA).alpha.any()


def test_the_player_and_an_instant_draw_as_render_does(device):
    model = with_masks(in_motion(sample_model(300))).to(device)
    model = dataclasses.replace(model, background=(0.2, 0.4, 0.6), offset=(0.1, 0, 0))
    player = splatkit.Player(model)
    for time in (0, 0.1, 0.5, 1, 0.05):
        frame = splatkit.render(model, CAMERA, time=time)
        assert len(frame.splats.rows) < 0.9 * len(model)
        played = player.draw(CAMERA.replace(time=time))
        torch.testing.assert_close(played, frame.rgb, atol=5e-3, rtol=0)
        still = splatkit.render(model.at_time(time), CAMERA).rgb
        torch.testing.assert_close(still, frame.rgb, atol=5e-3, rtol=0)
