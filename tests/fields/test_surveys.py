"""Fields and meshes of captures from the air."""

import dataclasses

import pytest
import torch

import splatkit
from splatkit.exporting.region import past_haze
from splatkit.methods.nerf.relief import Relief
from splatkit.methods.nerf.settings import NerfSettings
from splatkit.methods.nerf.space import find_space
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_cameras
from splatkit.scenes.synth import generate_scene

UNBOUNDED = NerfSettings(space="unbounded")


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    generate_scene("city", folder := tmp_path_factory.mktemp("town") / "a", views=36, width=32)
    return load_scene(folder)


def test_only_a_survey_gets_a_slab_and_it_holds_the_points(town, tiny_scene):
    assert not find_space(load_scene(tiny_scene), UNBOUNDED).slab
    space = find_space(town, UNBOUNDED)
    *normal, low, high = space.slab
    heights = space.to_own(town.points) @ torch.tensor(normal)
    assert normal[2] > 0.95 and ((low < heights) & (heights < high)).float().mean() > 0.99
    rays = space.rays(town.views[0].camera, torch.arange(50))[0]
    for end, height in ((6, high), (7, low)):
        reached = (rays[:, :3] + rays[:, end, None] * rays[:, 3:6]) @ torch.tensor(normal)
        assert reached == pytest.approx(height, abs=1e-4)


def test_rays_meet_the_relief_at_its_points(town):
    space = dataclasses.replace(find_space(town, UNBOUNDED), slab=(0.0, 0.0, 1.0, -0.1, 0.3))
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 50)] * 2)
    own = torch.cat([grid, 0.2 * (grid[:, :1] > 0)], 1)
    points = own * space.radius + torch.tensor(space.centre)
    rays = torch.tensor([[x, 0, 1, 0, 0, -1, 0.7, 1.1] for x in (-0.5, 0.5)])
    found = Relief(space, points, torch.device("cpu")).distances(rays)
    assert found.tolist() == pytest.approx([1, 0.8], abs=0.005)


def test_a_field_finds_the_ground_and_keeps_its_slab(town, tmp_path):
    nerf = {"batch": 4096, "grid": {"log2_rows": 11}}
    splatkit.train(town.path, out=tmp_path, method="nerf", steps=150, nerf=nerf, device="cpu")
    field, camera = splatkit.load(tmp_path), world_cameras(town)[14]
    assert field.space.slab == pytest.approx(find_space(town, UNBOUNDED).slab)
    height = float(town.views[14].camera.position[2] - town.points[:, 2].median())
    assert splatkit.render(field, camera).depth.median() > 0.9 * height
    points = torch.stack([camera.position.float(), town.points.median(0).values])
    assert (field.query(points, torch.eye(3)[2])[1] > 0).tolist() == [False, True]


def test_a_mesh_looks_past_what_hangs_before_a_surveys_cameras(town, tiny_scene):
    camera, top = past_haze(world_cameras(town), town)[14], town.points[:, 2].max()
    assert 0.8 * (town.views[14].camera.position[2] - top) < camera.near
    assert camera.near < town.views[14].camera.position[2] - town.points[:, 2].median()
    circled = load_scene(tiny_scene)
    assert past_haze(world_cameras(circled), circled)[0].near == circled.views[0].camera.near
