"""The gradient to K."""

import dataclasses

import pytest
import torch

import splatkit
from splatkit.core import clip
from splatkit.core.camera import LENSES
from splatkit.core.rays import camera_rays
from splatkit.raster import reference
from splatkit.raster.checks import relative_error, sample_camera, sample_model
from splatkit.raster.spacetime_checks import in_motion
from splatkit.raster.surfels import reference as surfel_reference

WITH_K = [lens for lens in LENSES if lens != "equirectangular"]
BLACK = torch.zeros(3, dtype=torch.float64)
ENTRIES = [0, 1, 0, 1], [0, 1, 2, 2]


def gradient(draw, camera):
    K = camera.K.double().requires_grad_()
    image = draw(camera.replace(K=K))
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    (image * weights.to(image)).sum().backward()
    return K.grad[ENTRIES]


def assert_agree(model, camera, device, twin):
    found = gradient(lambda seen: splatkit.render(model.to(device), seen).rgb, camera)
    exact = model.map_columns(torch.Tensor.double)
    assert relative_error(found, gradient(lambda seen: twin(exact, seen), camera)) < 1e-3


@pytest.mark.parametrize("lens", WITH_K)
def test_splats(device, lens):
    model = sample_model(200)
    model.log_scales[:40] += 1.5  # These reach the image from beyond the Jacobian's margin.
    model.means[:40, :2] *= 3
    camera = sample_camera(lens=lens)
    assert_agree(model, camera, device, lambda *both: reference.render(*both, BLACK)[0])


def test_surfels(device):
    model = dataclasses.replace(sample_model(120), method="surface")
    twin = surfel_reference.render
    assert_agree(model, sample_camera(), device, lambda *both: twin(*both, BLACK)["rgb"])


def test_clips(device):
    def twin(model, camera):
        return reference.render(clip.posed(model, camera.time), camera, BLACK)[0]

    assert_agree(in_motion(sample_model(150)), sample_camera().replace(time=0.4), device, twin)


@pytest.mark.parametrize("lens", WITH_K)
def test_rays(lens):
    def rays(camera):
        return sum(camera_rays(camera, torch.device("cpu")))

    camera = sample_camera(9, 7, lens)
    weights = torch.randn(3, 7, 9, generator=torch.Generator().manual_seed(0))
    for row, column, found in zip(*ENTRIES, gradient(rays, camera), strict=True):
        step = torch.zeros(3, 3)
        step[row, column] = 0.01
        change = rays(camera.replace(K=camera.K + step)) - rays(camera.replace(K=camera.K - step))
        assert float(found) == pytest.approx(float((change * weights).sum()) / 0.02, rel=0.01)
