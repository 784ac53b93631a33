"""Records, bounds, the external sort and the order of views."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.table import Table
from splatkit.placements.paged.cutting import cut, cut_gaussians
from splatkit.placements.paged.directory import Directory, Frustum
from splatkit.placements.paged.external_sort import sorted_regions
from splatkit.placements.paged.trajectory import Trajectory
from splatkit.raster.project import project
from splatkit.training.paged.checks import paging_checks
from tests.offload.fields import all_rows, camera_over, field, open_pager, small_budget

CPU = torch.device("cpu")


def with_moments(model):
    table, random = Table(model.columns()), torch.Generator().manual_seed(0)
    table.columns["number"] = torch.arange(len(model), dtype=torch.int32)
    table.row_state("statistics", 2).uniform_(generator=random)
    template = Table(dict(table.columns), dict(table.state))
    for name in STANDARD_COLUMNS:
        table.state_of(name, "first").normal_(0, 1e-9, generator=random)
        table.state_of(name, "second").uniform_(0, 1e-18, generator=random)
    return template, table


def through_the_disk(stack, folder, template, table, device, half):
    budget = small_budget(device, part_blocks=12, cache_slots=96)
    pager = open_pager(stack, folder, template, budget, half)
    blocks = pager.append(table)
    pager.flush()
    for key in blocks["key"].tolist():
        pager.cache.discard(key)
    back = all_rows(pager, blocks)
    back.take_rows(back["number"].argsort())
    assert pager.store.log.bytes_read == pager.bytes_of(blocks)
    return pager, Table.from_flattened(back.flattened(), CPU)


@pytest.mark.parametrize("sh_degree", [0, 3])
def test_a_block_comes_back_bit_for_bit(stack, tmp_path, device, sh_degree):
    template, table = with_moments(field(333, sh_degree))
    table["sh0"][:4, 0] = torch.tensor([float("nan"), float("inf"), -0.0, 1e-44])
    back = through_the_disk(stack, tmp_path, template, table, device, half=False)[1].flattened()
    for name, tensor in table.flattened().items():
        assert torch.equal(back[name].view(torch.int32), tensor.view(torch.int32)), name


def test_the_paging_checks_of_doctor_pass(device):
    for check in paging_checks(device):
        assert max(check.errors().values()) < check.tolerance, check.name


def test_half_precision_rounds_without_bias_and_only_once(stack, tmp_path, device):
    template, table = with_moments(field(700, 0))
    table["opacity_logits"][:] = 1 + 2**-12
    table["sh0"][0] = torch.tensor([float("nan"), 1e9, 1e-9])
    pager, back = through_the_disk(stack, tmp_path / "a", template, table, device, half=True)
    assert (pager.layout.row_bytes(False), pager.layout.row_bytes(True)) == (34 + 4, 98 + 4)
    assert torch.equal(back["means"], table["means"])
    assert torch.equal(back["log_scales"].half().float(), back["log_scales"])
    assert torch.allclose(back["log_scales"], table["log_scales"], rtol=2**-10, atol=0)
    assert (back["opacity_logits"] > 1).float().mean() == pytest.approx(0.25, abs=0.06)
    assert back["sh0"][0, 0].isnan() and back["sh0"][0, 1:].tolist() == [65504, 0]
    for name in ("means.first", "sh0.second"):
        assert torch.allclose(back.state[name], table.state[name], rtol=2**-7, atol=0)
    again = through_the_disk(stack, tmp_path / "b", template, back, device, half=True)[1]
    for name, tensor in back.flattened().items():
        assert torch.equal(again.flattened()[name].nan_to_num(), tensor.nan_to_num()), name


def test_blocks_that_have_not_trained_store_no_moments(stack, tmp_path):
    table = Table(field(4096, 0).columns())
    pager = open_pager(stack, tmp_path, table, small_budget(CPU), half=True, block_rows=2048)
    assert pager.bytes_of(pager.append(table)) == 34 * 4096


def test_bounds_cover_the_reach_and_the_momentum(stack, tmp_path, device):
    template, table = with_moments(field(100))
    table["means"][0] = float("nan")
    pager = open_pager(stack, tmp_path, template, small_budget(device), block_rows=112)
    pager.history.most_drift |= {"means": 0.1, "log_scales": 0.01}
    slack = {
        n: table.state[f"{n}.first"].abs() / table.state[f"{n}.second"].sqrt()
        for n in STANDARD_COLUMNS
    }
    reach = 3.37 * (table["log_scales"] + 0.01 * slack["log_scales"]).amax(1, keepdim=True).exp()
    margin = reach + 0.1 * slack["means"]
    expected = torch.cat([margin - table["means"], margin + table["means"], reach], 1)[1:].amax(0)
    assert pager.append(table)["bounds"][0] == pytest.approx(expected.numpy(), rel=1e-4)


@pytest.mark.parametrize("lens", ["pinhole", "orthographic", "fisheye"])
def test_no_block_with_a_visible_row_is_culled(stack, tmp_path, lens):
    """Each row is a block of its own, which makes the bounds as tight as they get."""
    model, random = field(300, 0), np.random.default_rng(0)
    model.log_scales = torch.from_numpy(random.uniform(-7, 0, (300, 1))).float().repeat(1, 3)
    model.opacity_logits[:] = 9
    table = Table(model.columns())
    budget = small_budget(CPU, part_blocks=300, cache_slots=400)
    pager = open_pager(stack, tmp_path, table, budget, block_rows=16)
    directory = Directory(pager.append(table, list(np.arange(300)[:, None])))
    kept = drawn = 0
    for _ in range(60):
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_quat(random.normal(size=4)).as_matrix()
        pose[:3, 3] = -pose[:3, :3] @ random.uniform([0, 0, -3], [12, 12, 3])
        focal, centre = random.uniform(5, 60, 2), random.uniform(-10, 50, 2)
        K = [[focal[0], 0, centre[0]], [0, focal[1], centre[1]], [0, 0, 1]]
        camera = Camera(pose, K, 40, 28, lens=lens, far=random.choice([6, np.inf]))
        visible = np.flatnonzero(project(Gaussians.from_columns(table.columns), camera).visible)
        needed = directory.visible(Frustum(camera))
        assert set(visible) <= set(needed)
        kept, drawn = kept + len(needed), drawn + len(visible)
    assert drawn > 400 and (lens == "fisheye" or kept < 4 * drawn)


def test_groups_are_full_and_compact():
    points = np.random.default_rng(0).random((10_000, 3)) * (1, 1, 0.01)
    groups = cut(points, 128)
    assert sorted(np.concatenate(groups)) == list(range(10_000))
    assert len(groups) == 79 and {len(group) for group in groups} == {126, 127}
    assert sum(np.ptp(points[group, :2], axis=0).prod() for group in groups) < 1

    reaches = np.where(np.arange(10_000) % 100, 0.01, 0.5)
    groups = cut_gaussians(points, reaches, 128)
    assert sorted(np.concatenate(groups)) == list(range(10_000))
    assert sum(reaches[group].max() > 0.1 for group in groups) == 1


@pytest.mark.parametrize("kind", ["spread", "clumped", "one place", "deep"])
def test_the_external_sort_keeps_every_row_within_its_memory(tmp_path, kind):
    random, most = np.random.default_rng(0), 12 if kind == "deep" else 300
    rows = np.column_stack([random.random((4000, 3)), np.arange(4000)]).astype(np.float32)
    rows[:, :3] = {"clumped": rows[:, :3].round() ** 9, "one place": 1}.get(kind, rows[:, :3])
    rows[7, 0] = np.nan
    regions = list(
        sorted_regions(lambda: iter(np.array_split(rows, 9)), 4000, most, tmp_path / "s")
    )
    joined = np.concatenate(regions)
    assert np.array_equal(joined[joined[:, 3].argsort()], rows, equal_nan=True)
    assert max(map(len, regions)) <= most and not any(tmp_path.iterdir())
    if kind in ("spread", "deep"):
        assert np.nansum([np.ptp(region[:, :3], axis=0).prod() for region in regions]) < 1


def test_a_trajectory_visits_every_view_in_short_hops():
    places = np.random.default_rng(0).random((300, 2)) * 12
    cameras, points = [camera_over(x, y) for x, y in places], field().means.numpy()
    order = Trajectory(cameras, points, seed=3)
    first, second = ([order.at(300 * epoch + i) for i in range(300)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(300)) and first != second
    # Shuffled, they would be 6.3 apart, and along the route itself 0.6.
    assert 1.5 < np.linalg.norm(np.diff(places[first], axis=0), axis=1).mean() < 3.2
    assert Trajectory(cameras, points, seed=3).at(317) == second[17]
    assert Trajectory(cameras[:1], points[:0], seed=0).at(5) == 0


def test_more_blocks_than_a_grid_has_rows_move_in_several_launches(stack, tmp_path, monkeypatch):
    """A large GPU holds that many, if they are small."""
    template, table = with_moments(field(16, 0))
    pager = open_pager(stack, tmp_path, template, small_budget(CPU), block_rows=16)
    blocks, count, launched = pager.append(table), 70_000, []
    pager._link.batch = count
    monkeypatch.setattr(pager._link, "inbound", lambda keys: nullcontext([0] * len(keys)))
    slots = SimpleNamespace(unpack=lambda moves, *_: launched.append(moves["slot"]))
    pager.blank(slots, np.arange(count))
    pager.load(blocks.repeat(count), slots, np.arange(count), changing=False)
    assert max(map(len, launched)) <= 65_535
    assert np.concatenate(launched).tolist() == 2 * list(range(count))
