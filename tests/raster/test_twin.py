"""Against the float64 twin and finite differences."""

import dataclasses

import pytest
import torch

from splatkit.core.camera import LENSES, Camera
from splatkit.core.gaussians import Gaussians
from splatkit.raster import reference
from splatkit.raster.blend import blend
from splatkit.raster.checks import (
    loss_errors,
    rasterizer_errors,
    relative_error,
    sample_camera,
    sample_model,
    sample_photo,
)
from splatkit.raster.project import Splats, project
from splatkit.raster.render import render_view


def assert_matches_twin(model, camera, device, tolerance=1e-3):
    errors = rasterizer_errors(model, camera, device)
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("lens", LENSES)
def test_every_lens_and_mode(device, lens, antialiased):
    model = dataclasses.replace(sample_model(203), antialiased=antialiased)
    assert_matches_twin(model, sample_camera(lens=lens), device)


@pytest.mark.parametrize("degree", range(3))
def test_lower_degrees(device, degree):
    assert_matches_twin(sample_model(70, degree), sample_camera(), device)


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (64, 32), (65, 33), (131, 2)])
def test_image_sizes(device, size):
    model = sample_model(60)
    model.log_scales += 1
    assert_matches_twin(model, sample_camera(*size), device)


def test_opaque_layers_reach_the_cap_and_stop_pixels(device):
    model, camera = sample_model(400, seed=4), sample_camera()
    model.opacity_logits += 7
    model.log_scales += 1.2
    assert render_view(model.to(device), camera).alpha.median() > 0.999
    assert_matches_twin(model, camera, device)


def test_one_gaussian_covering_the_screen(device):
    model, camera = sample_model(1), sample_camera(150, 90)
    model.log_scales += 4
    model.opacity_logits[:] = 1
    assert render_view(model.to(device), camera).alpha.min() > 0.3
    assert_matches_twin(model, camera, device)


def test_needles_across_many_tiles(device):
    model = sample_model(12, seed=2)
    model.log_scales[:] = torch.tensor([0.5, -6.0, -7.0])
    assert_matches_twin(model, sample_camera(200, 150), device, tolerance=5e-3)


def test_fisheye_on_its_axis_and_near_its_rim(device):
    model = sample_model(5)
    model.means[:] = torch.tensor(
        [[0, 0, 2], [1e-4, 0, 3], [0.6, 0.2, 2.1], [3, 0, 0.3], [-1, 2, 0.4]]
    )
    model.opacity_logits[:] = 1
    camera = Camera(torch.eye(4), [[20, 0, 32], [0, 20, 32], [0, 0, 1]], 64, 64, lens="fisheye")
    assert project(model.to(device), camera).visible.all()
    assert_matches_twin(model, camera, device)


def test_equal_depths_blend_in_the_order_of_the_rows(device):
    model = sample_model(150)
    model.means[:, 2] = 3
    camera = sample_camera().replace(world_to_camera=torch.eye(4))
    assert_matches_twin(model, camera, device)


def test_an_orthographic_camera_may_see_behind_itself(device):
    camera = sample_camera(lens="orthographic").replace(world_to_camera=torch.eye(4), near=-10)
    assert_matches_twin(sample_model(80), camera, device)


@pytest.mark.parametrize(
    ("channels", "depth"), [(0, True), (1, False), (3, False), (6, True), (41, True)]
)
def test_feature_channels_and_screen_space_gradients(device, channels, depth):
    torch.manual_seed(0)
    camera = sample_camera()
    rows = project(sample_model(90).to(device), camera).rows
    features, weights = torch.randn(90, channels), torch.randn(37, 45, channels + depth)
    splats = Splats(rows.requires_grad_(), features.to(device, copy=True).requires_grad_(), 45, 37)
    out = blend(splats, depth="accumulated" if depth else None, absolute_gradients=True)
    image = torch.dstack([out.image, out.depth]) if depth else out.image
    (image * weights.to(device)).sum().backward()

    twin_rows = rows.detach().cpu().double().requires_grad_()
    twin_features = features.double().requires_grad_()
    shifts = torch.zeros(37, 45, 90, 2, dtype=torch.float64, requires_grad=True)
    values = torch.cat([twin_features, twin_rows[:, 6 : 6 + depth]], 1)
    expected = reference.blend_weights(twin_rows, 45, 37, shifts) @ values
    (expected * weights).sum().backward()
    assert relative_error(image, expected) < 1e-4
    assert relative_error(rows.grad, twin_rows.grad) < 1e-3
    assert relative_error(splats.features.grad, twin_features.grad) < 1e-3
    assert relative_error(splats.absolute_gradients, shifts.grad.abs().sum((0, 1))) < 1e-3


def test_expected_and_median_depth(device):
    model, camera = sample_model(120), sample_camera()
    rows, _ = reference.project(model.map_columns(torch.Tensor.double), camera)
    rows = rows[rows[:, 6].argsort()]
    weights = reference.blend_weights(rows, camera.width, camera.height)
    alpha = weights.sum(-1)
    expected = torch.where(alpha > 0, weights @ rows[:, 6] / alpha, 0)
    median = torch.where(alpha >= 0.5, rows[(weights.cumsum(-1) >= 0.5).int().argmax(-1), 6], 0)
    assert (expected == 0).any() and (median > 0).any()
    assert relative_error(render_view(model.to(device), camera).depth, expected) < 1e-4
    assert (
        relative_error(render_view(model.to(device), camera, depth="median").depth, median) < 1e-5
    )


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("lens", LENSES)
def test_finite_differences(device, lens, antialiased):
    """Wide, half-transparent Gaussians at distinct depths keep every pixel away from a cut-off."""
    generator = torch.Generator().manual_seed(5)
    columns = sample_model(4).columns()
    columns["means"] = columns["means"] * 0.2 + torch.tensor([0, 0, 0.6]) * torch.arange(4)[:, None]
    columns["log_scales"] = columns["log_scales"] * 0.4 + 1.9
    columns["opacity_logits"] = columns["opacity_logits"] * 0.1 - 0.5
    columns["sh0"] = columns["sh0"].abs() + 1
    camera = sample_camera(20, 14, lens)
    if lens == "equirectangular":  # A window on the front, since a cut-off lies somewhere behind.
        camera = sample_camera(20, 14).replace(lens=lens)
    inputs = columns | {"pose": camera.world_to_camera[:3], "background": torch.full((3,), 0.4)}
    weights = torch.randn(14, 20, 5, generator=generator, dtype=torch.float64).to(device)

    def score(values):
        values = {name: value.to(device) for name, value in values.items()}
        posed, background = (
            camera.replace(world_to_camera=values.pop("pose")),
            values.pop("background"),
        )
        frame = render_view(
            Gaussians(**values, antialiased=antialiased), posed, background=background
        )
        return (torch.dstack([frame.rgb, frame.alpha, frame.depth]) * weights).sum()

    leaves = {name: value.clone().requires_grad_() for name, value in inputs.items()}
    score(leaves).backward()
    for name, value in inputs.items():
        gradient = leaves[name].grad
        direction = torch.randn(value.shape, generator=generator)
        step = 5e-3 * (gradient / gradient.norm() + 0.5 * direction / direction.norm())
        change = (score(inputs | {name: value + step}) - score(inputs | {name: value - step})) / 2
        assert change.item() == pytest.approx((gradient * step).sum().item(), rel=0.01), name


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (32, 16), (75, 71)])
@pytest.mark.parametrize(
    ("alpha", "mask", "ssim_weight"), [(False, False, 0.2), (True, True, 0.2), (False, False, 1)]
)
def test_loss(device, size, alpha, mask, ssim_weight):
    errors = loss_errors(sample_photo(*size, alpha=alpha, mask=mask), ssim_weight, device)
    assert max(errors.values()) < 1e-4, errors
