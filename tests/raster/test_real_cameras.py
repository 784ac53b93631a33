"""Distortion, fisheyes, panoramas, rolling shutters, and batches of cameras."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

import splatkit
from benchmarks.lenses import decibels, real_cameras, warped_pinholes
from splatkit import Camera, InputError
from splatkit.core import optics
from splatkit.core.rays import blind_pixels, camera_rays, rays_at
from splatkit.extend import project
from splatkit.fields.checks import sample_radiance
from splatkit.kernels.backend import backend_for
from splatkit.raster.checks import (
    playback_errors,
    rasterizer_errors,
    relative_error,
    sample_camera,
    sample_model,
    sample_real_camera,
)
from splatkit.raster.spacetime_checks import in_motion
from splatkit.raster.stages import Stages
from splatkit.raster.structs import LossWeights, ProjectionSettings
from tests.test_moving_things import KINDS

CPU, EYE = torch.device("cpu"), torch.eye(4, dtype=torch.float64)
K = [[60, 0, 41], [0, 64, 29], [0, 0, 1]]
BARREL = -0.25, 0.06, 0.004, -0.003, -0.005
PANORAMA = sample_camera(48, 24, "equirectangular")
CAMERAS = {
    "distorted": sample_real_camera().replace(end_pose=None),
    "folding": sample_camera().replace(distortion=(-0.6, 0, 0, 0)),
    "rolling": sample_real_camera().replace(distortion=None, shutter="right_to_left"),
    "both": sample_real_camera(),
    "narrow fisheye": sample_camera(lens="fisheye").replace(distortion=(0.05, -0.02, 0.01, 0.003)),
    "wide fisheye": sample_real_camera(lens="fisheye"),
    "panorama": PANORAMA,
}
each_camera = pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)


def dots(means, size=0.01):
    model = sample_model(len(means), 0)
    model.means[:] = torch.as_tensor(np.asarray(means))
    model.log_scales[:], model.opacity_logits[:], model.sh0[:] = math.log(size), 3, 1
    return model


def room(count=6000):
    """A rough ball of radius 3 around the origin."""
    model = sample_model(count, 1)
    model.means[:] = 3 * torch.nn.functional.normalize(model.means) + 0.1 * model.means
    model.log_scales[:] = 0.5 * model.log_scales - 1.7
    model.sh0 *= 0.6
    return model


def turned(*vector):
    pose = EYE.clone()
    pose[:3, :3] = optics.turned(torch.tensor(vector).double(), EYE[:3, :3]).T
    return pose


@each_camera
def test_pictures_and_gradients_are_the_twins(device, camera):
    model = sample_model(120)
    model.log_scales[:25] += 1.3
    errors = rasterizer_errors(model, camera, device)
    assert max(errors.values()) < 2e-3, errors
    assert playback_errors(model, camera, device)["rgb"] < 3e-3


@pytest.mark.parametrize("name", ["world_to_camera", "end_pose", "K", "distortion"])
@pytest.mark.parametrize("lens", ["pinhole", "fisheye"])
def test_finite_differences_of_the_camera(lens, name):
    camera = sample_real_camera(20, 14)
    camera = camera.replace(K=camera.K * torch.tensor([1.4, 1.4, 1]))  # to be far from folding
    if lens == "fisheye":
        camera = camera.replace(lens=lens, distortion=camera.distortion[:4])
    model = sample_model(3)
    model.means[:] = model.means * 0.2 + torch.tensor([0, 0, 0.6]) * torch.arange(1, 4)[:, None]
    model.log_scales[:], model.opacity_logits[:] = model.log_scales * 0.4 + 1.7, -0.5
    weights = torch.randn(14, 20, 3, generator=torch.Generator().manual_seed(0)).double()

    def score(value):
        return (splatkit.render(model, camera.replace(**{name: value})).rgb * weights).sum()

    value = getattr(camera, name).double().clone().requires_grad_()
    score(value).backward()
    step = value.grad.clone()
    if step.shape == (4, 4):
        step[3] = 0
    step *= (2e-2 if name == "K" else 2e-3) / step.norm()
    with torch.no_grad():
        change = (score(value + step) - score(value - step)) / 2
    assert change.item() == pytest.approx((value.grad * step).sum().item(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "lens", "terms"),
    [
        ("OPENCV", "pinhole", BARREL[:4]),
        ("FULL_OPENCV", "pinhole", (*BARREL, 0.03, -0.01, 0.02)),
        ("OPENCV_FISHEYE", "fisheye", (0.05, -0.02, 0.01, -0.003)),
        ("EQUIRECTANGULAR", "equirectangular", None),
    ],
)
def test_points_land_where_colmap_puts_them(name, lens, terms):
    pycolmap = pytest.importorskip("pycolmap")
    values = [80, 60] if terms is None else [60, 64, 41, 29, *terms]
    theirs = pycolmap.Camera(model=name, width=80, height=60, params=values)
    camera = Camera(EYE, terms and K, 80, 60, lens=lens, distortion=terms)
    pixels = torch.rand(20, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([74, 34])
    pixels += torch.tensor([3, 13])
    points = 2 * rays_at(camera, *pixels.T).directions.T.double().numpy()
    np.testing.assert_allclose(theirs.img_from_cam(points), pixels, atol=1e-3)
    drawn = splatkit.render(dots(points, 1e-4), camera).splats.rows[:20, :2]
    above = 14 if terms is None else 0  # the rows that a cap draws alone
    seen = drawn.any(1)
    assert seen.sum() >= 18
    np.testing.assert_allclose(drawn[seen] + torch.tensor([0, above]), pixels[seen], atol=2e-3)


def test_thin_prism_terms_are_in_opencvs_order():
    camera = Camera(EYE, K, 80, 60, distortion=[0] * 8 + [0.01, 0.02, 0.03, 0.04, 0, 0])
    x, y, r2 = 0.3, -0.4, 0.25
    expected = 41 + 60 * (x + 0.01 * r2 + 0.02 * r2**2), 29 + 64 * (y + 0.03 * r2 + 0.04 * r2**2)
    found = project(dots([[x, y, 1]], 1e-4), camera).rows[0, :2]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("name", real_cameras(sample_camera(), 0))
def test_a_picture_is_that_of_warped_pinholes(name):
    pinhole = Camera(turned(0.3, 0.5, 0.1), [[190, 0, 100], [0, 190, 70], [0, 0, 1]], 200, 140)
    camera, model = real_cameras(pinhole, 0.1)[name], room()
    expected = warped_pinholes(model, camera)
    assert decibels(splatkit.render(model, camera).rgb, expected) > 35
    if name not in ("Pinhole", "Panorama"):
        assert decibels(splatkit.render(model, pinhole).rgb, expected) < 25


@pytest.mark.parametrize(
    "shutter", ["top_to_bottom", "bottom_to_top", "left_to_right", "right_to_left"]
)
def test_a_shutter_reads_its_first_line_at_one_pose_and_its_last_at_the_other(shutter):
    start, end = turned(0.1, 0.2, 0), turned(0.15, 0.3, -0.05)
    end[:3, 3] = torch.tensor([0.2, 0.1, -0.1])
    camera = Camera(start, K, 80, 60, end_pose=end, shutter=shutter)
    sides = {"top": (30, 0.5), "bottom": (50, 59.5), "left": (0.5, 20), "right": (79.5, 40)}
    for side, pose in zip(shutter.split("_to_"), (start, end), strict=True):
        u, v = sides[side]
        local = torch.tensor([(u - 41) / 30, (v - 29) / 32, 2, 1]).double()
        row = project(dots((pose.inverse() @ local)[None, :3]), camera).rows[0]
        np.testing.assert_allclose(row[[0, 1, 6]], (u, v, 2), atol=2e-3)


@each_camera
def test_depth_and_rays_give_back_the_surface(camera):
    camera = camera.resized(4 * camera.width, 4 * camera.height).replace(near=0.01)
    camera = camera.map_poses(lambda pose: pose @ camera.world_to_camera.inverse())
    model = dots(3 * torch.nn.functional.normalize(sample_model(30_000, 0).means), 0.04)
    origins, directions = camera_rays(camera, CPU)
    steep = directions.norm(dim=0) < 2.5
    for depth in ("expected", "median"):
        frame = splatkit.render(model, camera, depth=depth)
        radii = (origins + frame.depth.abs() * directions).norm(dim=0)[steep & (frame.alpha > 0.9)]
        assert len(radii) > 0.5 * steep.sum() and (radii - 3).abs().median() < 0.08


def test_a_fisheye_sees_behind_itself_with_the_nearer_splat_in_front():
    camera = Camera(EYE, [[12, 0, 32], [0, 12, 32], [0, 0, 1]], 64, 64, lens="fisheye")
    ray = np.array([math.sin(2.2), 0, math.cos(2.2)])
    model = dots([4 * ray, 2 * ray], 0.5)
    model.sh0[0], model.opacity_logits[:] = -1, 9
    frame = splatkit.render(model, camera, depth="median")
    column = int(32 + 12 * 2.2)
    assert frame.rgb[32, column].min() > 0.7
    assert frame.depth[32, column].item() == pytest.approx(2 * ray[2])


@pytest.mark.parametrize("lens", ["pinhole", "fisheye"])
def test_nothing_folds_back_from_beyond_the_field(lens):
    camera = Camera(EYE, K, 80, 60, lens=lens, distortion=(-0.5, 0, 0, 0))
    radius = 1.3  # The polynomial takes it to 0.2, well within the picture.
    beyond = [radius, 0, 1] if lens == "pinhole" else [math.sin(radius), 0, math.cos(radius)]
    assert not splatkit.render(dots([beyond]), camera).alpha.any()

    frame = splatkit.render(room(), camera, background=(1, 0, 1))
    blind = blind_pixels(camera, CPU)
    assert blind[0, 0] and not blind[29, 15:67].any() and frame.alpha[~blind].mean() > 0.5
    assert not frame.alpha[blind].any() and not frame.depth[blind].any()
    assert (frame.rgb[blind] == torch.tensor([1, 0, 1])).all()


def test_turning_a_panorama_rolls_it_across_its_seam():
    model, camera = room(), Camera(EYE, None, 128, 64, lens="equirectangular")
    around = camera.replace(world_to_camera=turned(0, math.pi / 2, 0))
    first, second = (splatkit.render(model, each).rgb for each in (camera, around))
    assert decibels(second, first.roll(32, 1)) > 60


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_splat_on_a_pole_covers_whole_rows(sign):
    camera = Camera(EYE, None, 256, 128, lens="equirectangular")
    frame = splatkit.render(dots([[0, 2 * sign, 0]], 0.3), camera)
    alpha, depth = (plane.flip(0) if sign > 0 else plane for plane in (frame.alpha, frame.depth))
    angles = (torch.arange(128)[:, None] + 0.5) * math.pi / 128
    expected = torch.tensor(3).sigmoid() * torch.exp(-((angles / 0.15) ** 2) / 2)
    assert (alpha - expected).abs().max() < 0.01
    torch.testing.assert_close(depth[:10], torch.full((10, 256), 2.0))


@pytest.mark.parametrize("rows", [(0, 9), (25, 40), (20, 64)], ids=["cap", "middle", "both"])
def test_part_of_a_panorama_is_a_window_on_the_whole(rows):
    model, whole = room(), Camera(EYE, None, 128, 64, lens="equirectangular")
    K = whole.K.clone()
    K[:2, 2] -= torch.tensor([70, rows[0]])
    part = splatkit.render(model, whole.replace(K=K, width=58, height=rows[1] - rows[0]))
    assert decibels(part.rgb, splatkit.render(model, whole).rgb[slice(*rows), 70:]) > 38


@pytest.mark.parametrize("name", ["plain", "distorted", "wide fisheye", "panorama"])
def test_a_batch_is_its_cameras_one_by_one(device, name):
    first = CAMERAS.get(name, sample_camera())
    cameras = [first, first.with_origin((0.3, 0.2, -0.5)), first.with_origin((0, -0.4, 0.1))]
    if name == "distorted":
        cameras[1:] = sample_camera(), CAMERAS["folding"]
    model = sample_model(131)
    errors = rasterizer_errors(model, cameras, device)
    assert max(errors.values()) < 2e-3, errors
    player = splatkit.Player(model.to(device), objects=[sample_model(20, seed=1)])
    alone = torch.stack([player.draw(camera) for camera in cameras])
    assert relative_error(player.draw(cameras), alone) < 1e-3


def test_a_batch_takes_the_launches_of_one_camera(device, monkeypatch):
    if not (driver := getattr(backend_for(device), "driver", None)):
        pytest.skip("The CPU has no launches")
    model, counts, launch = sample_model(50).to(device).requires_grad_(), [], driver.launch
    model.log_scales.data -= 2  # so that the first guess at the lists' room holds

    def counted(*given):
        counts[-1] += 1
        launch(*given)

    monkeypatch.setattr(driver, "launch", counted)
    monkeypatch.setattr(driver, "repeat", lambda work, *_: work())
    for cameras in (5, 5, 1):
        counts.append(0)
        splatkit.render(model, [sample_camera()] * cameras, stack=True).rgb.sum().backward()
    assert counts[1] == counts[2] > 0


def test_a_batch_has_features_medians_and_a_background():
    model, features = sample_model(90), torch.rand(90, 2, requires_grad=True)
    background = torch.tensor([0.1, 0.5, 0.9], requires_grad=True)
    cameras = [sample_camera(), sample_camera().with_origin((0.3, 0, 0))]
    options = {"features": features, "depth": "median", "background": background}
    batch = splatkit.render(model, cameras, stack=True, **options)
    frames = splatkit.render(model, cameras, **options)
    for name in ("rgb", "alpha", "depth", "features"):
        assert torch.equal(getattr(batch, name), torch.stack([vars(f)[name] for f in frames]))
    scores = [sum(f.rgb.sum() + f.features.sum() for f in each) for each in ([batch], frames)]
    torch.testing.assert_close(*(torch.autograd.grad(s, (features, background)) for s in scores))
    assert splatkit.render(model[:0], cameras, stack=True).rgb.shape == (2, 37, 45, 3)


@pytest.mark.parametrize(
    "other", [sample_camera(44), sample_camera(lens="fisheye"), None], ids=["size", "lens", "none"]
)
def test_a_batch_of_unequal_cameras_is_refused(other):
    model, cameras = sample_model(3), [sample_camera(), other] if other else []
    with pytest.raises(InputError, match=r"^cameras"):
        splatkit.render(model, cameras, stack=True)
    with pytest.raises(InputError, match=r"^cameras"):
        splatkit.Player(model).draw(cameras)


@each_camera
def test_a_clip_is_drawn_as_its_instant(camera):
    model = in_motion(sample_model(150))
    cameras = [camera.replace(time=time) for time in (0.3, 0.3, 0.8)]
    expected = torch.stack([splatkit.render(model.at_time(c.time), c).rgb for c in cameras])
    assert relative_error(expected[2], expected[0]) > 0.1
    assert relative_error(splatkit.render(model, cameras, stack=True).rgb, expected) < 1e-4
    assert relative_error(splatkit.Player(model).draw(cameras), expected) < 3e-3


@pytest.mark.parametrize("name", ["distorted", "wide fisheye", "panorama"])
@pytest.mark.parametrize("kind", ["reflective", "full clip", "elastic"])
def test_other_models_show_along_each_ray_what_a_pinhole_does(kind, name):
    """They stand far off, to one side or a little behind."""
    model, camera = (
        KINDS[kind](),
        CAMERAS[name].replace(world_to_camera=EYE, end_pose=None, time=0.3),
    )
    zoom = 150 / float(camera.K[0, 0])
    camera = camera.resized(round(zoom * camera.width), round(zoom * camera.height))
    to_world = turned(0, 0.4 if name == "distorted" else 1.9, 0)
    pinhole = Camera(to_world.inverse(), [[150, 0, 40], [0, 150, 40], [0, 0, 1]], 80, 80, time=0.3)
    to_world[:3, 3] = 15 * to_world[:3, 2]
    model.log_scales[:] = model.log_scales.clamp_min(-1.5)
    model = model.transformed(to_world)
    local = camera_rays(camera, CPU)[1].permute(1, 2, 0) @ to_world[:3, :3].float()
    grid = local[..., :2] / local[..., 2:] * 150 / 40
    inside = (local[..., 2] > 0) & (grid.abs().amax(2) < 0.9)
    seen = splatkit.render(model, pinhole).rgb.permute(2, 0, 1)[None]
    expected = grid_sample(seen, grid[inside][None, None], align_corners=False)[0, :, 0].T
    assert expected.mean() > 0.05
    assert relative_error(splatkit.render(model, camera).rgb[inside], expected) < 0.1


@each_camera
def test_surfels_are_drawn_as_thin_gaussians(camera):
    model = sample_model(150)
    model.log_scales[:, 2] = -20
    frame = splatkit.render(dataclasses.replace(model, method="surface"), camera)
    expected = splatkit.render(model, camera)
    assert relative_error(frame.rgb, expected.rgb) < 1e-4
    assert relative_error(frame.depth, expected.depth) < (1e-3 if camera.end_pose is None else 0.2)


@each_camera
def test_a_fields_rays_go_through_their_pixels(camera):
    space, pixels = sample_radiance(False).space, torch.arange(camera.width * camera.height)
    rays, gains = space.rays(camera, pixels)
    points = (rays[:, :3] + 1.5 * rays[:, 3:6]) * space.radius + torch.tensor(space.centre)
    rows = splatkit.render(dots(points, 1e-4), camera).splats.rows[: len(pixels)]
    seen = rows.any(1) & (rays[:, 7] > rays[:, 6])
    if (blind := blind_pixels(camera, CPU)) is not None:
        assert (rays[:, 7] == rays[:, 6])[blind.flatten()].all()
    assert seen.float().mean() > 0.4
    assert (rows[:, 0] - pixels % camera.width - 0.5)[seen].abs().max() < 0.02
    assert (rows[:, 6] - 1.5 * gains)[seen].abs().max() < 2e-3


def test_what_takes_only_plain_cameras_refuses_the_others():
    model, stages = sample_model(3), Stages(CPU)
    stages.begin((0, 0, 0), LossWeights(1, 0), None, True)
    with pytest.raises(InputError, match="distorted pinhole"):
        stages.project(list(model.columns().values()), CAMERAS["distorted"], ProjectionSettings())
    with pytest.raises(InputError, match="rolling shutter"):
        splatkit.make_scene([(CAMERAS["rolling"], torch.zeros(37, 45, 3))])
    with pytest.raises(InputError, match="panorama"):
        project(model, PANORAMA)


def test_map_coordinates_move_both_poses_of_a_shutter():
    model, camera, far = sample_model(100), CAMERAS["both"], (4e5, 5e6, 30.0)
    expected = splatkit.render(model, camera).rgb
    model.offset, camera = far, camera.with_origin(-np.array(far))
    assert relative_error(splatkit.render(model, camera).rgb, expected) < 1e-4
    assert relative_error(splatkit.Player(model).draw(camera), expected) < 3e-3


def test_an_opengl_camera_looks_along_minus_z_with_y_up():
    to_world = turned(0.2, -0.4, 0.1)
    to_world[:3, 3] = torch.tensor([1, 2, 3])
    camera = Camera.from_opengl(to_world.numpy(), K, 80, 60, end_pose=to_world[:3], near=0.5)
    point = to_world @ torch.tensor([0.5, 0.25, -2, 1]).double()
    np.testing.assert_allclose(project(dots(point[None, :3]), camera).rows[0, :2], (56, 21), 1e-5)
    leaf = to_world.clone().requires_grad_()
    splatkit.render(room(), Camera.from_opengl(leaf, K, 80, 60)).rgb.sum().backward()
    assert leaf.grad[:3].all() and camera.near == 0.5
    with pytest.raises(InputError, match=r"^Camera camera_to_world: is mirrored"):
        Camera.from_opengl(np.diag([1, 1, -1, 1]), K, 80, 60)


def test_distortion_is_taken_in_opencvs_shapes():
    assert Camera(EYE, K, 80, 60, distortion=np.zeros((1, 5))).is_pinhole
    assert Camera(EYE, K, 80, 60, distortion=np.array([BARREL])).distortion.tolist() == [*BARREL]
    assert len(Camera(EYE, K, 80, 60, lens="fisheye", distortion=np.ones((4, 1))).distortion) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distortion": (0.1, 0.2)}, "distortion: has 2 coefficients.*k1, k2, p1, p2"),
        ({"distortion": 0.1}, "distortion: has shape"),
        ({"distortion": np.ones((2, 2))}, "distortion: has shape"),
        ({"distortion": "barrel"}, "distortion: is not an array"),
        (
            {"distortion": [*torch.ones(4, requires_grad=True)]},
            "distortion: .*torch.stack",
        ),
        ({"distortion": (0, math.nan, 0, 0)}, "distortion: holds NaN"),
        ({"distortion": [0] * 13 + [0.1]}, "distortion: has a tilted sensor"),
        ({"distortion": BARREL, "lens": "fisheye"}, "distortion: has 5.*k1, k2, k3, k4"),
        ({"distortion": BARREL, "lens": "orthographic"}, "distortion: is given for an ortho"),
        ({"K": None}, "K: is None"),
        ({"K": np.eye(3), "lens": "equirectangular"}, "K: takes a panorama beyond"),
        ({"end_pose": np.eye(3)}, "end_pose: has shape"),
        ({"end_pose": turned(0, 2, 0)}, "end_pose: is turned by 115 degrees"),
        ({"end_pose": EYE, "K": None, "lens": "equirectangular"}, "end_pose: is given for a pan"),
        ({"shutter": "up"}, "shutter: 'up' is unknown"),
    ],
)
def test_bad_values_get_one_clear_error(changes, message):
    with pytest.raises(InputError, match=f"^Camera {message}"):
        Camera(**{"world_to_camera": EYE, "K": K, "width": 80, "height": 60} | changes)
