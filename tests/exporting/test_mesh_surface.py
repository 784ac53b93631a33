"""Planes, holes and refinement, on meshes that stand in for models, so that the truth is known."""

from dataclasses import replace

import numpy as np
import pytest

from splatkit.exporting.meshing.atlas import unwrap
from splatkit.exporting.meshing.fusion import fuse
from splatkit.exporting.meshing.holes import without_holes
from splatkit.exporting.meshing.pictures import depth_noise, draw_picture
from splatkit.exporting.meshing.planes import find_planes, flattened_vertices
from splatkit.exporting.meshing.refinement import refined
from splatkit.exporting.region import choose_region
from tests.exporting.solids import Solid, globe, joined, pattern, sheet
from tests.exporting.worlds import BALL_CENTRE, looking, ring

pytest.importorskip("open3d")
ABOVE = [
    looking((x, y, 4), (0, 0, 0), (128, 96), 150, (0, 1, 0)) for x in (-2, 0, 2) for y in (-2, 0, 2)
]
BOX = (-1.2, -1.2, -0.6, 1.2, 1.2, 0.6)


def blisters(x, y):
    return 0.03 * np.sin(9 * x) * np.sin(7 * y)


def book(x, y):
    return 0.15 * ((np.abs(x - 0.4) < 0.35) & (np.abs(y) < 0.35))


def plain_book(points):
    return np.where(points[..., 2:] > 0.01, 0.9, pattern(points))


def heights(model, flatten=True):
    region = choose_region(model, ABOVE, box=BOX)
    pictures = [draw_picture(model, camera) for camera in ABOVE]
    planes = find_planes(pictures, region) if flatten else []
    mesh, voxel = fuse(model, ABOVE, region, memory=10**9, planes=planes)
    return flattened_vertices(planes, mesh.vertices[region.holds(mesh.vertices)], voxel)[0].T


def test_a_wall_whose_depth_alone_is_crumpled_comes_out_flat_and_a_plain_book_stays():
    model = Solid(sheet(book), plain_book, depths=sheet(lambda x, y: blisters(x, y) + book(x, y)))
    x, y, z = heights(model, flatten=False)
    assert z[x < -0.1].std() > 0.01
    x, y, z = heights(model)
    wall = np.column_stack([x, y, z])[x < -0.1]
    assert np.linalg.eigvalsh(np.cov(wall.T))[0] < 1e-10 and np.abs(wall[:, 2]).max() < 0.01
    assert z[(np.abs(x - 0.4) < 0.25) & (np.abs(y) < 0.25)].min() > 0.1


def test_the_same_relief_stays_where_the_pictures_bear_it_out():
    x, y, z = heights(Solid(sheet(blisters)))
    assert (z - blisters(x, y)).std() < 0.3 * z.std()


def test_a_plain_vault_is_no_plane():
    model = Solid(sheet(lambda x, y: -0.1 * x**2), lambda points: 0 * points + 0.5)
    assert not find_planes(
        [draw_picture(model, c) for c in ABOVE], choose_region(model, ABOVE, box=BOX)
    )


def test_noise_is_what_the_cameras_disagree_by():
    model = Solid(sheet())
    region, pictures = choose_region(model, ABOVE, box=BOX), [draw_picture(model, c) for c in ABOVE]
    assert depth_noise(pictures, region) < 0.3 * region.pixel_size
    off = [replace(p, depth=p.depth * (1 + 0.02 * (i % 2))) for i, p in enumerate(pictures)]
    assert depth_noise(off, region) == pytest.approx(0.1, abs=0.03)


def punched(mesh, x, radius):
    return mesh.with_vertices(np.hypot(mesh.vertices[:, 0] - x, mesh.vertices[:, 1]) > radius)


def test_small_holes_are_closed_but_no_window_and_no_rim():
    whole = sheet(side=61)
    truth = punched(whole, 0.7, 0.35)
    torn = punched(punched(truth, -0.7, 0.35), 0, 0.01)
    pictures = [draw_picture(Solid(truth), camera) for camera in ABOVE]
    mended = without_holes(torn, 1000, pictures)
    assert len(mended.open_edges()[0]) == len(truth.open_edges()[0]) > 240
    assert mended.areas().sum() == pytest.approx(truth.areas().sum())
    assert mended.face_normals()[:, 2].min() > 0.999
    assert without_holes(torn, 10).areas().sum() == pytest.approx(
        punched(truth, -0.7, 0.35).areas().sum()
    )


def test_holes_that_touch_at_corners_are_all_closed():
    mesh = globe()
    kept = np.random.default_rng(0).random(len(mesh.triangles)) > 0.04
    mended = without_holes(replace(mesh, triangles=mesh.triangles[kept]), 200)
    assert not len(mended.open_edges()[0])


def test_refining_draws_a_swollen_mesh_in_to_the_model_and_spares_what_is_fixed():
    pytest.importorskip("xatlas")
    model, cameras = Solid(joined(globe(), sheet())), ring(12, 2.5)
    region = choose_region(model, cameras, box=(-1.5, -1.5, 0.1, 1.5, 1.5, 2.5))
    mesh = globe(1.08, 12)
    mesh = mesh.with_vertices(mesh.vertices[:, 2] > 0.3)
    is_fixed = mesh.vertices[:, 2] > 2.07
    pictures = [draw_picture(model, camera) for camera in cameras]
    found = refined(mesh, unwrap(mesh, 256), pictures, region, region.pixel_size, is_fixed)
    assert is_fixed.any() and np.array_equal(found.vertices[is_fixed], mesh.vertices[is_fixed])
    radii = np.linalg.norm(found.vertices - BALL_CENTRE, axis=1)[mesh.vertices[:, 2] > 0.9]
    assert np.median(np.abs(radii - 1)) < 0.02
