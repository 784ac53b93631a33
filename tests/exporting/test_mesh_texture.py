import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import splatkit as api
from splatkit.core.mesh import Texture
from splatkit.exporting.meshing.atlas import fill_gutters, unwrap
from splatkit.exporting.meshing.texture import bake
from splatkit.formats.mesh import mesh_writer
from splatkit.scenes.identity import seen_in
from tests.exporting.solids import Solid, globe, joined, pattern, sheet
from tests.exporting.worlds import GREEN, RED, ring

pytest.importorskip("open3d")
pytest.importorskip("xatlas")
trimesh = pytest.importorskip("trimesh")
BLUE = (0, 0, 255)
COARSE = ["--voxel-size", 0.1, "--triangles", 600]


def colors_in(path, count=4000):
    """Points of a file's surface and their colours, by another reader."""
    scene = trimesh.load_scene(path, process=False)
    (mesh,) = scene.geometry.values()
    points, faces = trimesh.sample.sample_surface(mesh, count, seed=0)
    weights = trimesh.triangles.points_to_barycentric(mesh.triangles[faces], points)
    u, v = (mesh.visual.uv[mesh.faces[faces]] * weights[..., None]).sum(1).T
    material = mesh.visual.material
    image = np.asarray(getattr(material, "image", None) or material.baseColorTexture)
    colors = image[((1 - v) * len(image)).astype(int), (u * len(image)).astype(int)] / 255
    return points + scene.bounds[0] - mesh.bounds[0], colors


@pytest.fixture(scope="module")
def still_life():
    mesh = joined(globe(rings=12), sheet(side=5))
    return mesh, unwrap(mesh, 256), Solid(mesh), ring(8, 4.0, size=(160, 120), focal=130)


def errors(still_life, path, spoil=lambda index, photo: photo, shift=0, mesh=None, **options):
    """Of a bake's colours, where several cameras look."""
    whole, atlas, model, cameras = still_life
    mesh, atlas = (mesh, unwrap(mesh, 256)) if mesh else (whole, atlas)
    photos = [spoil(i, model.draw(camera).rgb.numpy()) for i, camera in enumerate(cameras)]
    views = api.make_scene(list(zip(cameras, photos, strict=True)), points=whole.vertices).train
    texture, count = bake(mesh, atlas, 256, model, views, 0.035, 10**9, **options)
    mesh_writer(path)(replace(mesh, vertices=mesh.vertices + shift, texture=texture), path)
    points, colors = colors_in(path)
    x, y, z = (points - shift).T
    shown = (z > 1) | ((z < 1e-3) & (np.hypot(x, y) > 0.8) & (np.hypot(x, y) < 1.8))
    return np.abs(colors - pattern(points - shift))[shown].max(1), count


@pytest.mark.parametrize(("name", "shift"), [("a.glb", 0), ("a.glb", 5e6), ("a b.obj", 5e6)])
def test_another_reader_finds_the_true_colours_on_both_sides_of_every_seam(
    still_life, tmp_path, name, shift
):
    found, count = errors(still_life, tmp_path / name, shift=shift)
    assert count == 8 and found.mean() < 0.04 and np.quantile(found, 0.99) < 0.12


def test_exposure_and_a_passer_by_are_taken_out(still_life, tmp_path):
    def spoil(index, photo):
        photo = photo * np.array([0.6, 0.7, 0.5] if index < 4 else [1.3, 1.2, 1.25])
        photo[30:70, 70:90] = (1, 0, 1) if index in (2, 3) else photo[30:70, 70:90]
        return photo

    found, _ = errors(still_life, tmp_path / "a.glb", spoil)
    assert found.mean() < 0.045 and np.quantile(found, 0.99) < 0.13


def test_what_is_no_part_of_the_mesh_is_not_painted_on_it(still_life, tmp_path):
    found, _ = errors(still_life, tmp_path / "a.glb", mesh=sheet(side=5))
    assert np.quantile(found, 0.99) < 0.12


def test_the_model_serves_without_photos(still_life, tmp_path):
    found, count = errors(
        still_life, tmp_path / "a.glb", lambda _, photo: 0 * photo, use_photos=False
    )
    assert count == 0 and found.mean() < 0.04


def test_a_bake_in_little_memory_gives_the_same_texture(still_life, monkeypatch):
    mesh, atlas, model, cameras = still_life
    views = api.make_scene([(c, model.draw(c).rgb) for c in cameras], points=mesh.vertices).train
    whole, count = bake(mesh, atlas, 768, model, views[:2], 0.035, 10**9)
    monkeypatch.setattr("splatkit.exporting.meshing.atlas._ROWS_AT_ONCE", 12)
    tracemalloc.start()
    try:
        parted, again = bake(mesh, atlas, 768, model, views[:2], 0.035, 3_000_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    x, y = (atlas.uv[atlas.corners].mean(1) * 768).astype(int).T
    assert np.abs(parted.image[y, x].astype(int) - whole.image[y, x]).max() <= 1
    assert count == again == 2 and peak < 14e6  # All texels at once take twice that.


def test_two_levels_of_mipmaps_mix_no_charts():
    from scipy.sparse.csgraph import connected_components

    atlas = unwrap(globe(), 1024)
    charts = replace(globe(), vertices=atlas.uv, triangles=atlas.corners).around()
    count, chart_of = connected_components(charts)
    picture = np.zeros((1024, 1024), int)
    for numbers, faces, _ in atlas.texels(1024):
        picture.flat[numbers] = 1 + chart_of[atlas.corners[faces, 0]]
    fill_gutters(picture, picture > 0)
    blocks = picture.reshape(256, 4, 256, 4)
    x, y = (atlas.uv * 256).astype(int).T
    assert count > 3 and (blocks[y, :, x] == 1 + chart_of[:, None, None]).all()


def test_an_obj_replaces_no_other_file_and_leaves_none_if_it_fails(
    still_life, tmp_path, monkeypatch
):
    mesh, atlas, *_ = still_life
    mesh = replace(mesh, texture=Texture(atlas.uv, atlas.corners, np.zeros((8, 8, 3), np.uint8)))
    mine = [tmp_path / "my_fox.jpg", tmp_path / "my_fox-2.mtl"]
    for path in mine:
        path.write_text("mine")
    write = mesh_writer(out := tmp_path / "my fox.obj")
    assert [path.name for path in write(mesh, out)] == ["my_fox-3.mtl", "my_fox-3.jpg"]
    assert [path.read_text() for path in mine] == ["mine"] * 2
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("splatkit.formats.mesh._ROWS_AT_ONCE", 0)
    with pytest.raises(ValueError, match="zero"):
        write(mesh, out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("has_record", [False, True])
def test_held_out_photos_stay_out(splatkit, ball_files, tmp_path, has_record):
    capture, model = shutil.copytree(ball_files[1], tmp_path / "capture"), api.load(ball_files[0])
    scene = api.load_scene(capture, eval=True)
    trained = scene.train[::2] if has_record else scene.train
    for number, view in enumerate(scene.views):
        photo = np.array(Image.open(view.path))
        photo[:8, : 8 * number] = 255  # Or all would look alike.
        is_trained = view.name in {view.name for view in trained}
        Image.fromarray(photo if is_trained else 0 * photo + np.uint8(BLUE)).save(view.path)
    api.save(replace(model, seen=seen_in(trained)) if has_record else model, tmp_path / "a.ply")
    words = "mesh", tmp_path / "a.ply", tmp_path / "a.glb", "--scene", capture, "--json", *COARSE
    assert json.loads(splatkit(*words).out)["texture"]["photos"] == len(trained) < 12
    points, colors = colors_in(tmp_path / "a.glb")
    assert np.abs(np.median(colors[points[:, 1] > 1], 0) - RED).max() < 0.03
    assert np.abs(np.median(colors[points[:, 1] < 0.2], 0) - GREEN).max() < 0.03


def test_a_texture_can_be_left_out_and_a_ply_has_none(splatkit, ball_files, tmp_path):
    model, scene = ball_files
    facts = api.export_mesh(model, tmp_path / "a.obj", scene=scene, voxel_size=0.1, texture_size=0)
    assert facts["texture"] is None and len(list(tmp_path.iterdir())) == 1
    words = "mesh", model, tmp_path / "a.ply", "--scene", scene, "--texture-size", 512
    assert "cannot hold a texture" in splatkit(*words, status=2).err
