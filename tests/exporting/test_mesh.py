import dataclasses
import json
import sys

import numpy as np
import pytest
import torch

from splatkit.core.images import Rendering
from splatkit.core.mesh import Mesh
from splatkit.core.transforms import merge, move, transform
from splatkit.exporting.accuracy import distances_to, summary
from splatkit.exporting.meshing.fusion import fuse
from splatkit.exporting.region import back_project, choose_region
from splatkit.formats.mesh import mesh_writer
from splatkit.methods.drawing import Renderer, SplatRenderer
from tests.exporting.worlds import BALL_CENTRE, GREEN, RED, ball, dots, floor, moved, ring

open3d = pytest.importorskip("open3d")
trimesh = pytest.importorskip("trimesh")
BOX = (-1.5, -1.5, 0.3, 1.5, 1.5, 2.5)
MEMORY = 10**9


def radii(vertices):
    return np.linalg.norm(vertices - BALL_CENTRE, axis=1)


class ExactBall(Renderer):
    """A model that is no splats: it can only be drawn."""

    def draw(self, camera, background=None, depth="expected"):
        start = camera.position.numpy()
        rays = back_project(camera, np.ones((camera.height, camera.width))) - start
        square, along = np.square(rays).sum(-1), rays @ (BALL_CENTRE - start)
        room = along**2 - square * (np.square(BALL_CENTRE - start).sum() - 1)
        alpha = torch.tensor(room > 0).float()
        z = torch.tensor((along - np.sqrt(room.clip(0))) / square).float()
        return Rendering(alpha[..., None] * torch.tensor(RED), alpha, alpha * z)


def meshed(model, cameras, box=BOX, memory=MEMORY, **options):
    region = choose_region(model, cameras, box=box)
    mesh, voxel = fuse(model, cameras, region, memory=memory, **options)
    return mesh.with_vertices(region.holds(mesh.vertices)), voxel


@pytest.fixture(scope="module")
def exact():
    return meshed(ExactBall(), ring())[0].smoothed(5)


def test_exact_depth_gives_the_true_surface_facing_outwards(exact):
    assert np.abs(radii(exact.vertices) - 1).mean() < 0.005  # A sixth of a voxel.
    assert np.abs(exact.vertices[:, :2].mean(0)).max() < 0.005
    assert np.quantile((exact.normals() * (exact.vertices - BALL_CENTRE)).sum(1), 0.05) > 0.9
    assert np.abs(np.median(exact.colors, 0) - RED).max() < 0.01


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e3, 0), (1, 5e6)])
def test_unit_and_place_do_not_matter(scale, shift):
    matrix = np.diag([scale, scale, scale, 1.0])
    matrix[:3, 3] = shift
    model, cameras = (
        SplatRenderer.of(transform(ball(), matrix)),
        [moved(c, matrix) for c in ring(6)],
    )
    mesh, _ = meshed(model, cameras, np.multiply(BOX, scale) + shift, min_views=2)
    assert len(mesh.triangles) > 10_000
    assert np.abs(radii((mesh.vertices - shift) / scale) - 1).mean() < 0.06


def test_voxels_grow_to_fit_the_memory():
    mesh, voxel = meshed(ExactBall(), ring(6), memory=3_000_000, min_views=1)
    assert 0.04 < voxel < 0.15
    assert np.abs(radii(mesh.vertices) - 1).mean() < voxel / 3


def test_spare_views_are_left_out_but_not_the_few_that_show_something_else(monkeypatch):
    monkeypatch.setattr("splatkit.exporting.meshing.fusion._LEAST_VIEWS", 4)
    drawn = []

    class Counted(ExactBall):
        def draw(self, camera, background=None, depth="expected"):
            drawn.append(depth)
            return super().draw(camera, background, depth)

    cameras = ring(2)
    few, _ = meshed(ExactBall(), [cameras[0]] * 4 + [cameras[1]] * 4)
    many, _ = meshed(Counted(), [cameras[0]] * 60 + [cameras[1]] * 4)
    assert drawn.count("median") <= 20
    assert len(many.vertices) == pytest.approx(len(few.vertices), rel=0.01)


def test_masked_pixels_are_not_fused():
    upper_half = torch.zeros(36, 48, dtype=torch.uint8)
    upper_half[:18] = 255
    mesh, _ = meshed(ExactBall(), ring(height=1.0), masks=lambda index: upper_half)
    assert 0.95 < mesh.vertices[:, 2].min() < 1.1


def test_what_one_camera_alone_sees_is_left_out():
    model = SplatRenderer.of(merge([ball(), dots([[3, 0, 2.5]], 0.05, GREEN)]))
    for min_views, has_floater in (1, True), (3, False):
        mesh, _ = meshed(model, ring(), (-2, -2, 0, 3.5, 2, 3), min_views=min_views)
        assert (radii(mesh.vertices).max() > 2) == has_floater


def test_a_surface_that_is_less_than_half_opaque_is_no_hole():
    thin = floor(3, 40)
    thin.opacity_logits[:] = -2.2
    model = SplatRenderer.of(merge([thin, move(floor(20), (0, 0, -3))]))
    cameras, box = ring(6, height=9.0), (-1, -1, -0.5, 1, 1, 0.5)
    assert not len(meshed(model, cameras, box, depth="median")[0].triangles)
    assert np.ptp(meshed(model, cameras, box)[0].vertices, axis=0)[:2].min() > 1.8


def test_the_region_is_the_circled_subject_unless_more_is_asked_for():
    model = SplatRenderer.of(merge([ball(), floor()]))
    places = np.array([[0, 0, 2], [1, 0, 0], [-5, 0, 0]])
    assert choose_region(model, ring()).holds(places).tolist() == [True, True, False]
    assert choose_region(model, ring(), surroundings=True).holds(places).all()


def test_fragments_go_and_simplifying_keeps_the_shape(exact):
    count = len(exact.vertices)
    littered = Mesh(
        np.vstack([exact.vertices, 9 * np.eye(3)]),
        np.vstack([exact.triangles, count + np.arange(3)]),
        np.vstack([exact.colors, np.eye(3)]),
    )
    simple = littered.without_fragments(1000).simplified(500)
    assert 400 < len(simple.triangles) <= 500
    assert np.abs(radii(simple.vertices) - 1).max() < 0.1
    assert np.abs(np.median(simple.colors, 0) - RED).max() < 0.01


@pytest.mark.parametrize("shift", [0, 5e6])
@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
def test_another_reader_gets_the_same_mesh(tmp_path, suffix, shift):
    vertices = np.vstack([np.zeros(3), np.eye(3)]) * 1.234 + shift
    colors = np.array([RED, GREEN, (0, 0, 0), (1, 1, 1)], np.float32)
    triangles = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]], np.int32)
    path = tmp_path / f"mesh{suffix}"
    mesh_writer(path)(Mesh(vertices, triangles, colors), path)
    scene = trimesh.load_scene(path, process=False)
    assert np.abs(scene.to_mesh().vertices - vertices).max() < 1e-6
    (read,) = scene.geometry.values()
    assert np.array_equal(read.faces, triangles)
    if suffix == ".glb":  # Its colours are linear.
        assert np.abs(read.visual.vertex_attributes["color"] - colors**2.2).max() < 0.01
    else:
        assert np.abs(read.visual.vertex_colors[:, :3] / 255 - colors).max() < 0.003


def test_the_command_meshes_a_subject_and_can_stand_it_up(splatkit, ball_files, tmp_path):
    command = "mesh", ball_files[0], tmp_path / "mesh.ply", "--scene", ball_files[1], "--json"
    facts = json.loads(splatkit(*command).out)
    mesh = open3d.io.read_triangle_mesh(str(tmp_path / "mesh.ply"))
    vertices, colors = np.asarray(mesh.vertices), np.asarray(mesh.vertex_colors)
    assert (len(vertices), len(mesh.triangles)) == (facts["vertices"], facts["triangles"])
    assert np.abs(radii(vertices[vertices[:, 2] > 0.7]) - 1).mean() < 0.06
    assert np.abs(colors[vertices[:, 2].argmax()] - RED).max() < 0.03

    facts = json.loads(splatkit(*command, "--y-up", "--voxel-size", 0.1, "--triangles", 900).out)
    assert facts["triangles"] <= 900
    assert np.array(facts["bounds"])[:, 1] == pytest.approx([0, 2], abs=0.15)


@pytest.mark.parametrize(
    ("name", "flags", "up"),
    [
        ("a.glb", [], (0, 1, 0)),
        ("a.glb", ["--up", "keep"], (0, 0, 1)),
        ("a.obj", ["--up", "-y"], (0, -1, 0)),
    ],
)
def test_a_mesh_stands_as_its_format_or_the_user_asks(
    splatkit, ball_files, tmp_path, name, flags, up
):
    trimesh = pytest.importorskip("trimesh")
    model, scene = ball_files
    splatkit("mesh", model, tmp_path / name, "--scene", scene, "--voxel-size", 0.1, *flags)
    vertices = trimesh.load_scene(tmp_path / name, process=False).to_mesh().vertices
    assert np.abs(vertices[(vertices @ up).argmax()] - 2 * np.array(up)).max() < 0.3


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("a.stl", [], ".ply, .obj or .glb"),
        ("a.glb", ["--y-up", "--up", "z"], "cannot go with"),
        ("a.ply", ["--voxel-size", 1e-9], "--memory"),
        ("a.ply", ["--voxel-size", 0.01, "--memory", "1MB"], "--memory"),
        ("a.ply", ["--voxel-size", 1e9], "no surface"),
        ("a.ply", ["--box", 1, 1, 1, 0, 0, 0], "low corner"),
        ("a.ply", ["--box", 50, 50, 50, 51, 51, 51], "no surface"),
    ],
)
def test_bad_flags_are_named(splatkit, ball_files, tmp_path, name, flags, words):
    model, scene = ball_files
    assert words in splatkit("mesh", model, tmp_path / name, "--scene", scene, *flags, status=2).err
    assert not list(tmp_path.iterdir())


def test_the_model_is_not_replaced_by_its_mesh(splatkit, ball_files):
    model, scene = ball_files
    assert "holds splats" in splatkit("mesh", model, model, "--scene", scene, status=2).err


def test_a_missing_extra_is_named_with_its_command(splatkit, ball_files, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    printed = splatkit("mesh", ball_files[0], tmp_path / "a.ply", status=2)
    assert 'pip install ".[mesh]"' in printed.err


def test_distances_from_points_hold_at_map_coordinates(exact):
    far = np.array([512_345.6, 5_123_456.7, 300])
    mesh = dataclasses.replace(exact, vertices=exact.vertices + far)
    points = far + BALL_CENTRE + np.array([[1.0, 0, 0], [0, 1.25, 0], [-1.5, 0, 0]])
    assert distances_to(mesh, points) == pytest.approx([0, 0.25, 0.5], abs=0.02)
    assert summary(distances_to(mesh, points[:0])) is None
