"""`transformed`, `merge` and a Player's objects, judged by the pictures that they give."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core import clip
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.raster.checks import sample_camera, sample_model, sample_real_camera
from splatkit.raster.spacetime_checks import in_motion
from tests.methods.dynamic.models import with_masks
from tests.methods.elastic.models import made_elastic
from tests.raster.test_playback import decibels

FAR = (512345.678, 5412345.25, 80.0)
CAMERA = sample_camera(96, 64).replace(time=0.3)


def similarity(quaternion=(0.3, -0.5, 0.7, 0.4), scale=1.0, shift=(0.3, -0.2, 0.1)):
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] = scale * quaternion_to_matrix(torch.as_tensor(quaternion, dtype=matrix.dtype))
    matrix[:3, 3] = torch.as_tensor(shift, dtype=matrix.dtype)
    return matrix


def moved_along(camera, matrix, scale):
    pose = scale * (camera.world_to_camera.double() @ torch.linalg.inv(matrix))[:3]
    return camera.replace(world_to_camera=pose, near=scale * camera.near)


def on_the_map(count):
    return dataclasses.replace(sample_model(count), offset=FAR)


def sample_clip(count):
    return in_motion(sample_model(count, 0))


def with_decoder(model):
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shared = {clip.HIDDEN: normal(13, 6) / 3, clip.OUTPUT: normal(6, 3) / 3}
    extras = model.extras | {clip.FEATURES: normal(len(model), 6)}
    return dataclasses.replace(model, extras=extras, shared=shared)


def reflective():
    base, environment = sample_model(200, 1), sample_model(100, 1, seed=3)
    environment.means *= 5
    shared = {f"environment.{name}": column for name, column in environment.columns().items()}
    extras = {"blend_logits": torch.zeros(200)}
    return dataclasses.replace(base, method="reflective", extras=extras, shared=shared)


KINDS = {
    "splats": lambda: sample_model(300),
    "surfels": lambda: dataclasses.replace(sample_model(300), method="surface"),
    "reflective": reflective,
    "lite clip": lambda: with_masks(sample_clip(300)),
    "full clip": lambda: with_decoder(sample_clip(300)),
    "elastic": lambda: made_elastic(sample_model(600)),
}


@pytest.mark.parametrize(("scale", "shift"), [(1, (1, 2, 3)), (40, (0, 5, 0)), (0.2, FAR)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_camera_that_moves_along_sees_the_same_picture(kind, scale, shift):
    model, matrix = KINDS[kind](), similarity(scale=scale, shift=shift)
    moved = model.transformed(matrix)
    if kind == "elastic":
        model, moved = model.at(0.1), moved.at(0.1)
    before = splatkit.render(model, CAMERA)
    after = splatkit.render(moved, moved_along(CAMERA, matrix, scale))
    assert before.alpha.mean() > 0.2 and decibels(after.rgb, before.rgb) > 50
    assert decibels(after.depth / scale, before.depth) > 40


def test_a_rotation_written_with_three_digits_is_a_rotation():
    model, matrix = sample_model(100).requires_grad_(), similarity()
    rounded = model.transformed(matrix.numpy().round(3).tolist())
    torch.testing.assert_close(rounded.log_scales, model.log_scales, atol=1e-3, rtol=0)


def test_gradients_of_the_pose_and_the_columns_match_finite_differences():
    model = sample_model(3, 2).map_columns(torch.Tensor.double)

    def columns(quaternion, scale, shift, *own):
        pose = torch.cat([scale * quaternion_to_matrix(quaternion), shift[:, None]], 1)
        both = splatkit.merge([model, splatkit.Gaussians(*own).transformed(pose)])
        return tuple(both.columns().values())

    # At no rotation too, where an optimiser starts.
    for quaternion in ((1.0, 0, 0, 0), (0.3, -0.5, 0.7, 0.4)):
        pose = [torch.tensor(v, dtype=torch.float64) for v in (quaternion, 1.5, (1.0, 2.0, 3.0))]
        inputs = [each.clone().requires_grad_() for each in (*pose, *model.columns().values())]
        assert torch.autograd.gradcheck(columns, inputs, fast_mode=True)


def test_an_objects_pose_is_found_by_gradient_descent():
    room, part = sample_model(100, seed=1), sample_model(60, seed=2)
    room.means[:, 2] += 2
    true = similarity((1, 0.05, -0.04, 0.06), 1.0, (0.1, -0.08, 0.05))
    target = splatkit.render(splatkit.merge([room, part.transformed(true)]), CAMERA).rgb
    twist = torch.zeros(3, 4, requires_grad=True)
    optimizer = torch.optim.Adam([twist], lr=0.01)
    for _ in range(100):
        turn = torch.linalg.matrix_exp(twist[:, :3] - twist[:, :3].T)
        pose = torch.cat([turn, twist[:, 3:]], 1)
        frame = splatkit.render(splatkit.merge([room, part.transformed(pose)]), CAMERA)
        optimizer.zero_grad()
        (frame.rgb - target).square().mean().backward()
        optimizer.step()
    assert (pose - true[:3]).abs().max() < 0.02


@pytest.mark.parametrize(
    ("matrix", "model", "cause"),
    [
        (similarity().T, "splats", "transposed"),
        (torch.zeros(4, 4), "splats", "singular"),
        (np.eye(5), "splats", "shape"),
        ("up", "splats", "not an array"),
        ([*torch.eye(4, requires_grad=True)], "splats", "torch.stack"),
        (np.diag([1, 2, 1, 1]), "lite clip", "stretches"),
        (torch.tensor([1.0, 2, 1, 1], requires_grad=True).diag(), "splats", "stretches"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, model, cause):
    with pytest.raises(splatkit.InputError, match=cause):
        KINDS[model]().transformed(matrix)


def test_a_still_model_stands_throughout_a_merged_clip():
    room, dancer = sample_model(100, 0, seed=1), with_masks(sample_clip(100))
    for models in ([room, dancer], [dancer, room], [sample_clip(50), dancer]):
        both = splatkit.merge(models)
        for time in (0.0, 0.6, 1.0):
            instant = splatkit.merge([model.at_time(time) for model in models])
            found = splatkit.render(both, CAMERA, time=time).rgb
            assert decibels(found, splatkit.render(instant, CAMERA).rgb) > 50


def test_merging_into_an_empty_model_keeps_map_coordinates_exact():
    room = on_the_map(50)
    both = splatkit.merge([sample_model(0), room])
    assert both.offset == FAR and torch.equal(both.means, room.means)


def test_a_moved_model_shares_no_column_with_the_original():
    model = KINDS["lite clip"]()
    before = model.map_columns(torch.clone).columns()
    model.transformed(np.eye(4)).map_columns(torch.Tensor.zero_)
    assert all(torch.equal(column, before[name]) for name, column in model.columns().items())


def test_objects_in_the_place_of_a_players_background_are_refused():
    with pytest.raises(splatkit.InputError, match="background: is not three numbers"):
        splatkit.Player(sample_model(3), [sample_model(3)])


def test_merged_elastic_models_are_whole_and_ordinary():
    both = splatkit.merge([KINDS["elastic"](), KINDS["elastic"]()])
    assert len(both) == 1200 and not both.extras and not both.shared


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (lambda: sample_model(3), "list"),
        (lambda: [], "no models"),
        (lambda: [sample_model(3), "chair.ply"], r"models\[1\]"),
        (lambda: [sample_model(3), KINDS["full clip"]()], "full clip"),
        (lambda: [with_masks(sample_clip(9), n) for n in (4, 5)], "intervals"),
        (lambda: [sample_model(9), on_the_map(9)], "model 2 at 5,412,34. units from model 1"),
        (lambda: [on_the_map(9), sample_model(9)], "too far"),
    ],
)
def test_what_cannot_be_merged_is_refused(models, cause):
    with pytest.raises(splatkit.InputError, match=cause):
        splatkit.merge(models())


def test_export_turns_a_clips_motion_too(tmp_path):
    model, source, out = sample_clip(200), tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    splatkit.save(model, source)
    main(["export", str(source), str(out), "--rotate", "0", "0", "90", "--scale", "2"])
    matrix = similarity((1, 0, 0, 1), 2, (0, 0, 0))
    turned = splatkit.load(out)
    assert clip.is_clip(turned)
    found = splatkit.render(turned, moved_along(CAMERA, matrix, 2)).rgb
    assert decibels(found, splatkit.render(model, CAMERA).rgb) > 50


def test_a_player_moves_objects_as_transformed_does(device):
    room = sample_model(101, seed=1).to(device)
    objects = [sample_model(53, 2, seed=2), sample_model(0), sample_clip(41)]
    objects[0].offset = (0.2, 0.0, -0.1)
    player = splatkit.Player(room, objects=objects)
    for turn, scale in (((1, 0, 0, 0), 1.0), ((0.3, -0.5, 0.7, 0.4), 0.6)):
        poses = [similarity(turn, scale), np.eye(4), similarity(turn, 1 / scale, (0, 0.5, 0))]
        moved = [each.at_time(0.3).transformed(p) for each, p in zip(objects, poses, strict=True)]
        parts = [room, *moved]
        owners = torch.eye(4)[:, 1:].repeat_interleave(torch.tensor([len(p) for p in parts]), 0)
        whole = splatkit.merge(parts)
        expected = splatkit.render(whole, CAMERA, features=owners.to(device), depth="median")
        assert decibels(player.draw(CAMERA, poses), expected.rgb) > 55
        frame = player.render(CAMERA, poses, depth="median")
        assert frame.features.sum((0, 1)).bool().tolist() == [True, False, True]
        for name in ("rgb", "alpha", "depth", "features"):
            assert decibels(getattr(frame, name), getattr(expected, name)) > 55, name
    as_they_stand = splatkit.merge([room, *(each.at_time(0.3) for each in objects)])
    assert decibels(player.draw(CAMERA), splatkit.render(as_they_stand, CAMERA).rgb) > 55


@pytest.mark.parametrize(
    "camera",
    [
        sample_real_camera(),
        sample_real_camera(lens="fisheye"),
        sample_camera(lens="equirectangular"),
    ],
    ids=lambda camera: camera.lens,
)
def test_a_player_moves_objects_before_real_cameras(camera):
    room, objects = sample_model(101, seed=1), [sample_model(53, 2, seed=2), sample_clip(41)]
    poses = [similarity((0.3, -0.5, 0.7, 0.4), scale, (0, 0.5, 0)) for scale in (0.6, 1.5)]
    moved = [each.at_time(0).transformed(pose) for each, pose in zip(objects, poses, strict=True)]
    owners = torch.eye(3)[:, 1:].repeat_interleave(torch.tensor([101, *map(len, moved)]), 0)
    cameras = [camera, camera.with_origin((0.2, 0, 0.1))]
    expected = splatkit.render(splatkit.merge([room, *moved]), cameras, features=owners, stack=True)
    player = splatkit.Player(room, objects=objects)
    assert decibels(player.draw(cameras, poses), expected.rgb) > 55
    frame = player.render(cameras, poses)
    for name in ("rgb", "alpha", "depth", "features"):
        assert decibels(getattr(frame, name), getattr(expected, name)) > 55, name


@pytest.mark.parametrize(
    ("poses", "cause"),
    [([], "one for each"), (np.eye(4), "one for each"), ([np.full((4, 4), np.nan)], "finite")],
)
def test_a_player_refuses_bad_poses(poses, cause):
    with pytest.raises(splatkit.InputError, match=cause):
        splatkit.Player(sample_model(3), objects=[sample_model(3)]).draw(CAMERA, poses)
