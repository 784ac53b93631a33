"""2D Gaussians against their float64 twin, finite differences and exact geometry."""

import dataclasses
import math

import pytest
import torch

from splatkit.core.camera import LENSES, Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.rays import camera_rays
from splatkit.methods.surface.shapes import facing, shortest_axis_last, thinned
from splatkit.raster.checks import relative_error, sample_camera, sample_model
from splatkit.raster.render import render_view
from splatkit.raster.surfels.checks import surfel_errors, surfel_images
from splatkit.raster.surfels.render import normal_inconsistency, render_surfels

NORMAL = torch.nn.functional.normalize(torch.tensor([0.5, -0.6, -0.7]), dim=0)


def assert_matches_twin(model, camera, device):
    errors = surfel_errors(model, camera, device)
    assert max(errors.values()) < 2e-3, errors


def slanted_sheets(depths, opacity_logit=0.0):
    model = sample_model(len(depths))
    model.means[:] = torch.tensor(depths)[:, None] * torch.tensor([0.0, 0, 1])
    model.quaternions[:] = facing(NORMAL[None])
    model.log_scales[:] = -0.3
    model.opacity_logits[:] = opacity_logit
    model.sh0[:] = 1 + 0.2 * model.sh0
    return model


def camera_at_origin(focal=100.0, lens="pinhole"):
    return Camera(
        torch.eye(4), [[focal, 0, 17], [0, 1.1 * focal, 14], [0, 0, 1]], 37, 25, lens=lens
    )


@pytest.mark.parametrize("antialiased", [False, True])
def test_small_surfels(device, antialiased):
    model = dataclasses.replace(sample_model(150), antialiased=antialiased)
    assert_matches_twin(model, sample_camera(), device)


@pytest.mark.parametrize("size", [(1, 1), (70, 35)])
def test_opaque_surfels_that_pass_the_camera_and_leave_the_view(device, size):
    model = sample_model(50, seed=1)
    model.log_scales += 2
    model.means *= 2
    model.opacity_logits += 4
    assert_matches_twin(model, sample_camera(*size), device)


def test_depth_and_normals_are_those_of_the_plane(device):
    camera = camera_at_origin()
    frame = render_surfels(slanted_sheets([3.0]).to(device), camera)
    sights = camera_rays(camera, torch.device("cpu"))[1].permute(1, 2, 0)
    expected = 3 * NORMAL[2] / (sights @ NORMAL)
    assert expected.max() > 1.3 * expected.min()
    assert (frame.depth.cpu() / expected - 1).abs().max() < 1e-5
    assert (frame.normals.cpu() / frame.alpha.cpu()[..., None] - NORMAL).abs().max() < 1e-5
    assert normal_inconsistency(frame, camera).abs().max() < 1e-4
    assert frame.distortion.abs().max() < 1e-6


def test_both_losses_see_what_is_no_single_surface():
    camera = camera_at_origin()
    layers = render_surfels(slanted_sheets([3.0, 6.0]), camera)
    assert layers.distortion[14, 17] == pytest.approx(0.5 * 0.25 * (1 / 3 - 1 / 6) ** 2, rel=0.02)
    frame = render_surfels(slanted_sheets([3.0]), camera)
    level = dataclasses.replace(frame, depth=torch.full_like(frame.depth, 3))
    expected = frame.alpha[1:-1, 1:-1] * (1 + NORMAL[2])
    assert relative_error(normal_inconsistency(level, camera), expected) < 1e-5


def test_every_gradient_matches_finite_differences(device):
    generator, camera = torch.Generator().manual_seed(0), camera_at_origin()
    model = slanted_sheets([3.0, 3.6, 4.5], opacity_logit=1.5)
    model.quaternions += 0.03 * torch.randn(3, 4, generator=generator)
    inputs = model.to(device).columns() | {"pose": torch.eye(4)[:3]}
    weights = torch.rand(25, 37, 9, generator=generator).double().to(device)

    def loss(pose, **columns):
        posed = camera.replace(world_to_camera=pose)
        images = surfel_images(Gaussians.from_columns(columns), posed, torch.full((3,), 0.4))
        del images["median"]  # It jumps from one surfel to the next.
        return (torch.dstack(list(images.values())) * weights).sum()

    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    loss(**leaves).backward()
    for name, tensor in inputs.items():
        step = 2e-3 * torch.randn(tensor.shape, generator=generator).to(tensor)
        ahead, behind = (loss(**inputs | {name: tensor + s}) for s in (step, -step))
        terms = leaves[name].grad * step
        assert abs((ahead - behind).item() / 2 - terms.sum()) < 5e-3 * terms.norm(), name


@pytest.mark.parametrize("channels", [1, 15])
def test_features_blend_like_colours(device, channels):
    model = sample_model(60, 0).to(device).requires_grad_()
    weights = torch.rand(37, 45, generator=torch.Generator().manual_seed(0)).to(device)
    model.sh0.data.abs_()
    red = (0.5 + 0.28209479 * model.sh0[:, :1]).expand(-1, channels)
    frame = render_surfels(model, sample_camera(), features=red)
    by_feature, by_colour = (
        torch.autograd.grad((image * weights).sum(), [model.sh0, model.means], retain_graph=True)
        for image in (frame.features[..., -1], frame.rgb[..., 0])
    )
    assert relative_error(frame.features[..., -1], frame.rgb[..., 0]) < 1e-6
    assert max(map(relative_error, by_feature, by_colour)) < 1e-5


def test_nothing_to_draw_and_rows_that_are_not_finite(device):
    model, camera = sample_model(40), sample_camera()
    clean = render_surfels(model[6:].to(device), camera)
    for row, column in enumerate(model.columns().values()):
        column[row] = math.nan
    model = model.to(device).requires_grad_()
    frame = render_surfels(model, camera)
    (frame.rgb.sum() + frame.normals.sum() + frame.depth.sum()).backward()
    assert frame.rgb.equal(clean.rgb)
    assert all(column.grad.isfinite().all() for column in model.columns().values())
    empty = render_surfels(model[:0], camera, depth="median")
    empty.rgb.sum().backward()
    assert not empty.alpha.any() and not empty.depth.any() and not empty.normals.any()


@pytest.mark.parametrize("lens", LENSES)
def test_a_standard_renderer_draws_small_surfels_nearly_alike(lens):
    model, camera = sample_model(300), sample_camera(400, 300, lens)
    model.log_scales = thinned(model.log_scales.clamp_max(-3) - 0.7)
    frame = render_surfels(model, camera)
    assert relative_error(frame.rgb, render_view(model, camera).rgb) < 0.03
    assert (frame.normals.norm(dim=-1) <= frame.alpha + 1e-5).all()
    facing = frame.normals[..., 2]
    if lens == "equirectangular":
        facing = (frame.normals * camera_rays(camera, torch.device("cpu"))[1].permute(1, 2, 0)).sum(
            2
        )
    assert facing.mean() < -0.3 * frame.alpha.mean()


def test_moving_the_shortest_axis_last_keeps_each_shape():
    model, camera = sample_model(60), sample_camera()
    log_scales, quaternions = shortest_axis_last(model.log_scales, model.quaternions)
    turned = dataclasses.replace(model, log_scales=log_scales, quaternions=quaternions)
    assert (log_scales.argmin(1) == 2).all()
    assert relative_error(render_view(turned, camera).rgb, render_view(model, camera).rgb) < 1e-5
