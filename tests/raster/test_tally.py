import math

import pytest
import torch

from splatkit.raster.checks import sample_camera, sample_model
from splatkit.raster.project import project
from splatkit.raster.surfels.project import project_surfels
from splatkit.raster.tally import GradientTally


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_dropped_gradients_are_counted(device, poison):
    model, tally = sample_model(3000).to(device).requires_grad_(), GradientTally(device)
    with tally.counting():
        splats = project(model, sample_camera())
    seen = splats.visible.nonzero()[:, 0]
    gradients = torch.zeros_like(splats.rows)
    gradients[seen[:700], 0] = 1.0
    gradients[seen[670:700], 5] = poison
    splats.rows.backward(gradients)
    assert int(model.means.grad.any(1).sum()) == 670
    assert tally.take() == (700, 30)

    project(model, sample_camera()).rows.backward(gradients)
    assert tally.take() == (0, 0)


def test_a_surfels_dropped_plane_gradient_is_counted(device):
    model, tally = sample_model(100).to(device).requires_grad_(), GradientTally(device)
    with tally.counting():
        surfels = project_surfels(model, sample_camera(), 3)
    surfels.planes.backward(torch.full_like(surfels.planes, math.nan))
    assert not model.means.grad.any()
    assert tally.take() == (int(surfels.visible.sum()),) * 2
