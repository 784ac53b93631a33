"""J v, Jᵀu and the diagonal of JᵀWJ against a dense Jacobian, on every back end."""

import dataclasses

import pytest
import torch

from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.raster import reference
from splatkit.raster.checks import sample_camera, sample_model
from splatkit.raster.jacobian_checks import dense_jacobian, jacobian_errors


def assert_small(errors):
    assert not {name: error for name, error in errors.items() if not error < 1e-4}


@pytest.mark.parametrize(
    ("degree", "lens", "antialiased"),
    [(0, "orthographic", False), (3, "pinhole", True), (3, "pinhole", False)],
)
def test_products_match_the_dense_jacobian(device, degree, lens, antialiased):
    model = dataclasses.replace(sample_model(43, degree), antialiased=antialiased)
    assert_small(jacobian_errors(model, sample_camera(35, 19, lens), device))


@pytest.mark.parametrize("degree", [1, 2])
def test_products_at_the_other_degrees(degree):
    model = dataclasses.replace(sample_model(43, degree), antialiased=True)
    assert_small(jacobian_errors(model, sample_camera(35, 19), torch.device("cpu")))


def test_products_follow_the_cut_offs(device):
    """Capped alphas, pixels that stop early, clamped colours, and rows behind the camera."""
    model = sample_model(150)
    model.opacity_logits += 8
    model.log_scales += 1.2
    model.sh0[::3] -= 2
    model.means[8:24, 2] -= 9
    camera = sample_camera(19, 11)
    assert reference.render(model, camera, torch.zeros(3))[1].max() > 0.9998
    errors = jacobian_errors(model, camera, device)
    # 1 - opacity has few digits left here.
    assert max(errors.values()) < 2e-3, errors


def test_the_diagonal_of_the_means_counts_the_change_of_view_direction(device):
    model = sample_model(20)
    model.log_scales += 2.5
    model.sh_rest *= 10
    assert_small(jacobian_errors(model, sample_camera(12, 9), device))


def test_the_dense_jacobian_is_that_of_the_twin():
    model = sample_model(5, 1).map_columns(torch.Tensor.double)
    model.log_scales += 1
    camera, background = sample_camera(5, 4), torch.tensor([0.2, 0.5, 0.9])

    def image(*columns):
        varied = Gaussians.from_columns(dict(zip(STANDARD_COLUMNS, columns, strict=True)))
        return reference.render(varied, camera, background)[0].flatten()

    columns = tuple(getattr(model, name) for name in STANDARD_COLUMNS)
    plain = torch.autograd.functional.jacobian(image, columns)
    for found, expected in zip(dense_jacobian(model, camera, background), plain, strict=True):
        assert expected.abs().max() > 0
        torch.testing.assert_close(found, expected.flatten(1))
