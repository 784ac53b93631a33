import gc
import math
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.kernels.backend import backend_for
from splatkit.kernels.cpu import CpuBlender
from splatkit.kernels.status import Status
from splatkit.raster import reference, structs
from splatkit.raster.blend import blend, blend_whole
from splatkit.raster.checks import relative_error, sample_camera, sample_model
from splatkit.raster.project import Splats, project
from splatkit.raster.render import render_view

GREY = (0.25, 0.5, 0.75)


def rendered_with_gradients(model, camera, device):
    model = model.to(device).map_columns(torch.clone).requires_grad_()
    pose = camera.world_to_camera.clone().requires_grad_()
    frame = splatkit.render(model, camera.replace(world_to_camera=pose), background=GREY)
    (frame.rgb.square().sum() + frame.alpha.sum() + frame.depth.sum()).backward()
    gradients = {name: column.grad.cpu() for name, column in model.columns().items()}
    return frame, gradients, pose.grad


@pytest.mark.parametrize("case", ["no Gaussians", "behind", "aside", "transparent", "too far"])
def test_nothing_to_draw(device, case):
    model, camera = sample_model(0 if case == "no Gaussians" else 50), sample_camera()
    model.means[:, 2] -= 100 * (case == "behind")
    model.means[:, 1] += 100 * (case == "aside")
    model.opacity_logits -= 100 * (case == "transparent")
    camera = camera.replace(near=0.001, far=0.002) if case == "too far" else camera
    frame, gradients, pose = rendered_with_gradients(model, camera, device)
    assert torch.equal(frame.rgb.cpu(), torch.tensor(GREY).expand(37, 45, 3))
    assert not frame.alpha.any() and not frame.depth.any() and not pose.any()
    assert not any(gradient.any() for gradient in gradients.values())
    assert not render_view(model.to(device), camera, depth="median").depth.any()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e38])
@pytest.mark.parametrize("column", STANDARD_COLUMNS)
def test_a_bad_row_harms_no_other(device, column, poison):
    model, camera = sample_model(40), sample_camera()
    bad = torch.arange(40) % 7 == 3
    getattr(model, column).view(40, -1)[bad, 0] = poison
    frame, gradients, pose = rendered_with_gradients(model, camera, device)
    assert frame.rgb.isfinite().all() and frame.depth.isfinite().all()
    assert (frame.alpha >= splatkit.render(model[~bad].to(device), camera).alpha - 1e-3).all()
    assert frame.alpha.mean() > 0.05
    if column.startswith("sh") and poison == 1e38:
        return  # A finite colour is drawn, however bright, and this test's loss overflows.
    assert pose.isfinite().all() and all(g.isfinite().all() for g in gradients.values())
    if math.isnan(poison):
        clean_frame, clean, clean_pose = rendered_with_gradients(model[~bad], camera, device)
        assert relative_error(frame.rgb, clean_frame.rgb) < 1e-6
        assert relative_error(pose, clean_pose) < 1e-4
        for name, gradient in gradients.items():
            assert not gradient[bad].any()
            assert relative_error(gradient[~bad], clean[name]) < 1e-4


def test_arbitrary_splat_rows_stay_inside_the_buffers(device):
    values = torch.tensor([0, 1e-38, 1e-9, 0.3, 1, 20, 1e9, 3e38, -1, -1e9, math.inf, math.nan])
    picks = torch.randint(len(values), (3000, 8), generator=torch.Generator().manual_seed(0))
    splats = Splats(
        values[picks].to(device).requires_grad_(), torch.ones(3000, 3, device=device), 50, 40
    )
    out = blend(splats)
    out.image.sum().backward()
    assert ((out.alpha >= 0) & (out.alpha <= 1)).all()
    assert torch.allclose(out.image[..., 0], out.alpha, atol=1e-4)


def test_overflow_is_flagged_and_then_drops_nothing(device):
    model, camera = sample_model(30), sample_camera(160, 128)
    model.log_scales += 3
    model.opacity_logits[:] = -2
    splats = project(model.to(device), camera)
    image, alpha = torch.empty(128, 160, 3, device=device), torch.empty(128, 160, device=device)
    arguments = structs.blend_arguments(splats.rows, splats.features, None, image, alpha)
    blender, status = backend_for(device).blender(), Status(device)
    blender.prepare(arguments)
    blender.count_pairs(arguments, status)
    blender.blend(arguments)
    assert status.read().overflowed != isinstance(blender, CpuBlender)

    blend_whole(backend_for(device).blender(), arguments, Status(device))
    rows, colors = splats.rows.cpu().double(), splats.features.cpu().double()
    expected = reference.blend_weights(rows, 160, 128) @ colors
    assert relative_error(image, expected) < 1e-4


def test_a_batch_of_mixed_cameras_equals_its_members(device):
    cameras = [
        sample_camera(30, 20),
        sample_camera(17, 41, "fisheye"),
        sample_camera(30, 20, "orthographic"),
    ]
    together, apart = (sample_model(60).to(device).requires_grad_() for _ in range(2))
    frames = splatkit.render(together, cameras)
    sum(frame.rgb.sum() for frame in frames).backward()
    for camera, frame in zip(cameras, frames, strict=True):
        alone = splatkit.render(apart, camera)
        alone.rgb.sum().backward()
        assert torch.equal(alone.rgb, frame.rgb)
    assert relative_error(together.means.grad, apart.means.grad) < 1e-5


def test_backward_may_run_twice_after_other_frames(device):
    model = sample_model(60).to(device).requires_grad_()
    total = splatkit.render(model, sample_camera()).rgb.sum()
    (first,) = torch.autograd.grad(total, model.means, retain_graph=True)
    splatkit.render(sample_model(90, seed=1).to(device), sample_camera(70, 70))
    assert relative_error(torch.autograd.grad(total, model.means)[0], first) < 1e-5


def test_features_ride_along_with_colour(device):
    model, camera = sample_model(50).to(device), sample_camera()
    frame = splatkit.render(
        model, camera, features=torch.ones(50, 2, device=device), background=GREY
    )
    assert torch.allclose(frame.features[..., 1], frame.alpha, atol=1e-5)
    assert torch.allclose(frame.rgb, splatkit.render(model, camera, background=GREY).rgb, atol=1e-6)


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    model, camera, before = sample_model(5000), sample_camera(150, 100), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            frame, gradients, pose = rendered_with_gradients(model, camera, "cpu")
            results.append([frame.rgb, pose, *gradients.values()])
    finally:
        torch.set_num_threads(before)
    assert all(
        torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True)
    )


def test_python_threads_may_render_at_once():
    models, camera = [sample_model(3000, seed=seed) for seed in range(4)], sample_camera(120, 90)
    expected = [splatkit.render(model, camera).rgb for model in models]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: splatkit.render(model, camera).rgb, models * 5))
    assert all(map(torch.equal, found, expected * 5))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.forks
def test_a_forked_child_can_render():
    model, camera = sample_model(3000), sample_camera()
    expected = splatkit.render(model, camera).rgb.numpy()

    def check():
        assert np.array_equal(splatkit.render(model, camera).rgb.numpy(), expected)

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_frame_is_freed_without_the_collector():
    gc.disable()
    try:
        frame = render_view(
            sample_model(9).requires_grad_(), sample_camera(), absolute_gradients=True
        )
        rows = weakref.ref(frame.splats.rows)
        del frame
        assert rows() is None
    finally:
        gc.enable()


def test_a_far_offset_costs_no_precision():
    near, camera = sample_model(60), sample_camera()
    far = sample_model(60)
    far.offset = (5e6, -4e6, 300.0)
    world_camera = camera.with_origin(np.negative(far.offset))
    assert (
        relative_error(splatkit.render(far, world_camera).rgb, splatkit.render(near, camera).rgb)
        < 1e-5
    )


def test_other_precisions_and_strides_are_accepted():
    model, camera = sample_model(60), sample_camera()
    odd = model.map_columns(lambda column: column.double().repeat_interleave(2, 0)[::2])
    numpy_camera = splatkit.Camera(
        camera.world_to_camera.numpy(), camera.K.tolist(), 45, 37, near=0.2
    )
    assert torch.equal(splatkit.render(odd, numpy_camera).rgb, splatkit.render(model, camera).rgb)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"background": (0, 0)}, "background"),
        ({"depth": "mean"}, "depth"),
        ({"features": torch.ones(3, 2)}, "features"),
        ({"sh_degree": 4}, "sh_degree"),
    ],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(splatkit.InputError, match=f"^{named}:"):
        splatkit.render(sample_model(9), sample_camera(), **options)
