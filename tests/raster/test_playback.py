import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import splatkit
from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cuda.blender import CudaBlender
from splatkit.raster.blend import Workspaces
from splatkit.raster.checks import sample_camera, sample_model
from tests.conftest import host_backend


def decibels(found, expected):
    return -10 * math.log10(float((found - expected).square().mean()) + 1e-20)


def assert_plays(model, camera, player=None):
    found = (player or splatkit.Player(model)).draw(camera)
    assert decibels(found, splatkit.render(model, camera).rgb) > 55


@pytest.mark.parametrize(
    ("degree", "lens"), [(0, "pinhole"), (1, "fisheye"), (2, "orthographic"), (3, "pinhole")]
)
def test_it_draws_as_render_does(device, degree, lens):
    model = dataclasses.replace(
        sample_model(400, degree),
        antialiased=degree % 2 == 0,
        background=(0.2, 0.5, 0.9),
        offset=(0.1, 0.0, 0.2),
    )
    assert_plays(model.to(device), sample_camera(139, 75, lens))


def test_one_player_serves_cameras_of_any_size_and_keeps_its_pictures(device):
    model = sample_model(150).to(device)
    player = splatkit.Player(model)
    first = player.draw(sample_camera())
    kept = first.clone()
    moved = sample_camera().world_to_camera.clone()
    moved[0, 3] += 0.5
    for camera in (
        sample_camera().replace(world_to_camera=moved),
        sample_camera(1, 1),
        sample_camera(130, 70),
        sample_camera(130, 70, "fisheye"),
    ):
        assert_plays(model, camera, player)
    assert torch.equal(first, kept)


def test_later_changes_to_the_model_do_not_show(device):
    model = sample_model(50).to(device)
    player = splatkit.Player(model, background=(1, 1, 1))
    expected = splatkit.render(model, sample_camera(), background=(1, 1, 1)).rgb
    for column in model.columns().values():
        column.add_(1)
    assert decibels(player.draw(sample_camera()), expected) > 55


def test_rounding_does_not_pile_up_in_a_fog_that_outgrows_the_first_buffers(device):
    model = sample_model(600, 0)
    model.log_scales[:], model.opacity_logits[:], model.sh0[:] = 2.0, -5.2, 1.5
    assert_plays(model.to(device), sample_camera(130, 33))


def test_the_smallest_splats_and_long_needles(device):
    model = sample_model(1500, 0)
    model.log_scales[:], model.opacity_logits[:] = -12.0, 9.0
    model.log_scales[:40, 0] = 1.0
    assert_plays(model.to(device), sample_camera(70, 40))


def test_rows_that_are_not_finite_are_left_out_and_huge_colours_stay_finite(device):
    model = sample_model(60)
    model.sh0[0, 0], model.sh_rest[1, 2, 0], model.means[2, 0] = math.nan, math.inf, math.nan
    assert_plays(model.to(device), sample_camera())
    model.sh0[3:], model.sh_rest[3:] = 1e7, 1e7
    rgb = splatkit.Player(model.to(device)).draw(sample_camera())
    assert rgb.isfinite().all() and rgb.max() > 1000


def test_an_empty_model_shows_the_background(device):
    rgb = splatkit.Player(sample_model(0).to(device), (0.25, 0.5, 1)).draw(sample_camera(9, 5))
    assert torch.equal(rgb.cpu(), torch.tensor([0.25, 0.5, 1]).expand(5, 9, 3))


def test_what_it_cannot_draw_is_refused():
    with pytest.raises(splatkit.InputError, match=r"splatkit\.render"):
        splatkit.Player(dataclasses.replace(sample_model(5), method="surface"))
    with pytest.raises(splatkit.InputError, match="list"):
        splatkit.Player(sample_model(5)).draw([sample_camera(), None])


def test_inference_mode_and_the_default_dtype_leave_no_mark(device, monkeypatch):
    monkeypatch.setattr("splatkit.raster.blend.workspaces", Workspaces())
    model, camera = sample_model(30).to(device), sample_camera()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            player = splatkit.Player(model)
            player.draw(camera)
            splatkit.render(model[:20], camera)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_plays(model, camera, player)


@pytest.mark.parametrize("buffer", ["counters", "keys", "entries"])
def test_it_goes_on_after_memory_ran_out(monkeypatch, buffer):
    allocate = CudaBlender._buffer

    def run_out(self, name, *size):
        if name == buffer:
            del self._buffers[name]
            raise torch.OutOfMemoryError
        return allocate(self, name, *size)

    model = sample_model(30)
    with substitute_backend("cpu", host_backend("emulated")):
        player = splatkit.Player(model)
        player.draw(sample_camera())
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(CudaBlender, "_buffer", run_out)
            player.draw(sample_camera(400, 200))
        assert_plays(model, sample_camera(), player)


def test_threads_may_share_a_player(device):
    player = splatkit.Player(sample_model(300).to(device))
    cameras = [sample_camera(20 + 17 * n, 70 - 9 * n) for n in range(4)]
    expected = [player.draw(camera) for camera in cameras]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(player.draw, cameras * 6), expected * 6))
