"""The ground, its cells, and which of them a view needs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkit.blocks.manifest import Manifest
from splatkit.blocks.model import blended
from splatkit.blocks.partition import Cells, Ground, rays
from splatkit.blocks.trimming import own_part, trim
from splatkit.blocks.updating import retrained
from splatkit.core.camera import Camera
from splatkit.core.images import Rendering
from splatkit.formats import read_model, write_model
from splatkit.raster.checks import sample_model
from splatkit.training.run_folder import RunFolder

GROUND = Ground(np.zeros(3), np.eye(3), -1.0, 3.0, 10.0)


def looking(x, y, height=10.0, tilt=0.0, heading=0.0, lens="pinhole"):
    turn = Rotation.from_euler("xz", [180 + tilt, heading], degrees=True).as_matrix()
    focal = 4 if lens == "orthographic" else 40
    K = [[focal, 0, 20], [0, focal, 15], [0, 0, 1]]
    return Camera(np.column_stack([turn.T, -turn.T @ (x, y, height)]), K, 40, 30, lens=lens)


def grid_of_cells(side):
    places = 20.0 * np.stack(np.meshgrid(range(side), range(side)), 2).reshape(-1, 2)
    return Cells(GROUND, places + np.random.default_rng(0).normal(0, 3, places.shape))


@pytest.mark.parametrize("lens", ["pinhole", "orthographic", "fisheye"])
def test_no_cell_in_view_is_left_out(lens):
    cells, random = grid_of_cells(6), np.random.default_rng(1)
    for _ in range(40):
        place, turns = random.uniform(-10, 110, 2), random.uniform(0, (110, 360))
        camera = looking(*place, random.uniform(1, 30), *turns, lens)
        origins, directions = rays(camera, random.random((400, 2)))
        points = origins + random.uniform(0.1, 1, (400, 1)) ** 3 * 150 * directions
        points = points[(points[:, 2] > GROUND.low) & (points[:, 2] < GROUND.high)]
        assert set(cells.owners(points[:, :2])) <= set(cells.needed_by(camera))


def test_a_view_needs_as_few_cells_in_a_large_city_and_more_towards_the_horizon():
    for side in (4, 30):
        assert 1 <= len(grid_of_cells(side).needed_by(looking(30, 30, tilt=20))) <= 4
    cells, level = grid_of_cells(30), looking(300, 300, tilt=85)
    assert GROUND.footprint(level) is None and 20 < len(cells.needed_by(level)) < len(cells) / 2


def test_clusters_overlap_and_leave_no_photo_out():
    cameras = [looking(x, y) for x in range(0, 40, 4) for y in range(0, 40, 4)]
    cells = Cells.clustered(GROUND, cameras, 4)
    memberships = [cells.trained_by(camera) for camera in cameras]
    counts = np.bincount(np.concatenate(memberships))
    assert min(map(len, memberships)) == 1 and counts.min() > 25 and counts.max() < 50
    assert len(Cells.clustered(GROUND, cameras[:1] * 9, 3)) == 1


def test_a_retrained_block_gets_every_added_photo_that_masks_its_old_ones():
    cells = Cells(GROUND, np.array([[-10.0, 0], [10.0, 0]]))
    added = {"1/edge": -4.2, "1/away": -30, "2/edge": -4.2, "2/in": 5}
    places = {"old": 9, "old-edge": -4.2} | {f"update-{name}": x for name, x in added.items()}
    views = [SimpleNamespace(name=name, camera=looking(x, 0)) for name, x in places.items()]
    assert list(retrained(cells, views[:-1], 2)) == [0]
    names = {view.name.removeprefix("update-") for view in retrained(cells, views, 2)[1]}
    assert names == {"old", "1/edge", "2/edge", "2/in"}


def test_across_a_border_two_blocks_hide_as_much_as_one():
    cells = Cells(GROUND, np.array([[-5.0, 0], [5.0, 0]]))
    manifest, model = Manifest(cells, (0, 0, 0), ("000", "001"), is_trimmed=True), sample_model(99)
    model.means[:, 0], model.opacity_logits[:] = torch.linspace(-1, 1, 99), 1.0
    model.extras["row"], clear = torch.arange(99), torch.ones(2, 99)
    for block in range(2):
        part = own_part(model, manifest, block)
        clear[block, part.extras["row"]] = 1 - part.opacities
    assert torch.allclose(clear.prod(0), 1 - model.opacities, atol=0.002)
    assert clear[0, 75:].eq(1).all() and 0 <= clear[0].diff().min() < clear[0].diff().max() < 0.03


def test_a_block_with_nothing_in_its_cell_is_trimmed_to_nothing(tmp_path):
    cells, run = Cells(GROUND, np.array([[0.0, 0], [50.0, 0]])), RunFolder(tmp_path)
    manifest = Manifest(cells, (0, 0, 0), ("000", "001"), is_trimmed=True)
    write_model(sample_model(9), run.model)
    run.checkpoint.touch()
    trim(run, manifest, 1)
    assert len(own_part(read_model(run.model), manifest, 1)) == 0


class Flat:
    """Ground of one shade, 10 below the camera."""

    def __init__(self, shade):
        self.shade, self.pixels = shade, 0

    def draw(self, camera, background, depth):
        ones = torch.ones(camera.height, camera.width)
        self.pixels += ones.numel()
        return Rendering(self.shade * ones[..., None].expand(-1, -1, 3), ones, 10 * ones)


def test_blocks_fade_into_each_other_and_draw_only_their_windows():
    cells, camera = Cells(GROUND, np.array([[-5.0, 0], [5.0, 0]])), looking(0, 0)
    blocks = {0: Flat(0.0), 1: Flat(1.0)}
    drawn = blended(blocks, cells, camera, camera, (0, 0, 0), "expected", torch.device("cpu"))
    row = drawn.rgb[15, :, 0]
    assert row[:15].max() < 1e-3 and row[25:].min() > 0.999 and row.diff().abs().max() < 0.2
    assert torch.allclose(drawn.alpha, torch.ones(())) and blocks[0].pixels < 40 * 30


class Numbered:
    """The ground up to a wall at camera z `wall`, in the shade of its block's number."""

    def __init__(self, number, wall):
        self.number, self.wall = number, wall

    def surface(self, camera):
        x, y = ((np.arange(side) + 0.5) / side for side in (camera.width, camera.height))
        origins, directions = rays(camera, np.stack(np.meshgrid(x, y), 2).reshape(-1, 2))
        depths = GROUND.lengths(origins, directions, 0.0).clip(max=self.wall)
        return depths, origins + depths[:, None] * directions

    def draw(self, camera, background, depth):
        depths = torch.from_numpy(self.surface(camera)[0]).float().view(camera.height, -1)
        ones = torch.ones_like(depths)
        return Rendering(self.number * ones[..., None].expand(-1, -1, 3), ones, depths)


@pytest.mark.parametrize(("height", "tilt", "wall"), [(10, 75, 250), (1, 90, 62), (1, 90, 112)])
def test_towards_the_horizon_each_place_is_drawn_by_its_own_block(height, tilt, wall):
    cells = Cells(GROUND, grid_of_cells(14).centres * (1.5, 0.6))
    camera = looking(200, 0, height, tilt).resized(80, 300)
    blocks = {block: Numbered(block, wall) for block in cells.needed_by(camera).tolist()}
    drawn = blended(blocks, cells, camera, camera, (0, 0, 0), "expected", torch.device("cpu"))
    points = Numbered(0, wall).surface(camera)[1]
    for block in blocks:
        is_own = (cells.beyond(block, points[:, :2]) < -cells.margin) & (points[:, 2] < GROUND.high)
        assert drawn.rgb[..., 0].flatten().numpy()[is_own] == pytest.approx(block, abs=0.3)
