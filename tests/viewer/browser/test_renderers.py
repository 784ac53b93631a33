"""The browser's readers and renderers against splatkit's own."""

import base64
import dataclasses
import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import splatkit
from splatkit.core import transforms
from splatkit.core.framing import frame_model
from tests.formats.test_ksplat import ksplat
from tests.shared_data import shared_path
from tests.viewer.browser.pages import CAMERA, cloud, degrees_between, rendered, saved
from tests.viewer.serving import psnr

SUFFIXES = [".ply", ".compressed.ply", ".splat", ".spz", ".sog", ".skz"]
CLOSE = 45  # dB


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    return {suffix: saved(cloud(), folder / f"cloud{suffix}") for suffix in SUFFIXES}


@pytest.mark.parametrize("renderer", ["webgpu", "webgl"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_is_drawn_as_splatkit_draws_it(lab, files, suffix, renderer):
    expected = rendered(splatkit.load(files[suffix], device="cpu"))
    assert expected.std() > 30
    assert psnr(lab.draw(files[suffix], renderer=renderer), expected) > CLOSE


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz", ".sog"])
def test_an_upright_export_is_drawn_and_saved_where_it_was(lab, suffix, tmp_path):
    model, path = dataclasses.replace(cloud(), up=(0.6, 0.0, 0.8)), tmp_path / f"upright{suffix}"
    splatkit.export(model, path, up="y")
    loaded = splatkit.load(path)
    assert psnr(lab.draw(path), rendered(loaded)) > CLOSE
    content = lab.call("save", {"url": lab.site.add(path), "count": len(model)})
    (tmp_path / "saved.ply").write_bytes(base64.b64decode(content))
    again = splatkit.load(tmp_path / "saved.ply")
    torch.testing.assert_close(again.means, loaded.means, atol=2e-3, rtol=0)
    assert again.up == pytest.approx(model.up)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_ksplat_of_several_sections(lab, level, tmp_path):
    content, path = ksplat([cloud(90, 2), cloud(70, 0, seed=1)], level), tmp_path / "a.ksplat"
    path.write_bytes(content)
    expected = rendered(splatkit.load(path, device="cpu"))
    assert expected.std() > 15 and psnr(lab.draw(path), expected) > CLOSE
    (cut := tmp_path / "cut.ksplat").write_bytes(content[:-50])
    assert "is damaged (it ends early)" in lab.error_of(cut)


@pytest.mark.parametrize("code", [4, 9, 12, 15])
def test_the_axes_that_an_spz_declares(lab, files, code, tmp_path):
    content, path = bytearray(gzip.decompress(files[".spz"].read_bytes())), tmp_path / "axes.spz"
    content[14] |= 2
    path.write_bytes(gzip.compress(content + struct.pack("<III", 0xADBE0003, 4, code)))
    model = splatkit.load(path)
    camera = frame_model(model).camera(0.1, 64, 48)
    assert psnr(lab.draw(path, camera=camera), rendered(model, camera)) > 40


@pytest.mark.parametrize(
    "name",
    [
        "crosscheck/camera.source.ply",
        "crosscheck/camera.compressed.ply",
        "crosscheck/camera.v3.spz",
        "crosscheck/camera.v4.spz",
        "crosscheck/camera.v3.sog",
        "crosscheck/camera-sog-v2",
        "samples/scaniverse-camera.v2.spz",
        "samples/unit-cube-ascii.ply",
        "samples/wave_0001.sog",
    ],
)
def test_other_tools_files(lab, name):
    path = shared_path(f"formats/{name}")
    model = splatkit.load(path, device="cpu")
    camera = frame_model(model, up=(0, -1, 0)).camera(0.1, 64, 48)
    url = lab.site.add(path) + "meta.json" * path.is_dir()
    assert psnr(lab.draw(url, camera=camera), rendered(model, camera)) > 40


@pytest.mark.parametrize("suffix", [*SUFFIXES, "every feature of .skz"])
def test_saving_keeps_the_decoded_values(lab, files, suffix, tmp_path):
    path = files.get(suffix, Path(__file__).parents[2] / "formats/data/model-v1.skz")
    model = splatkit.load(path, device="cpu")
    content = lab.call("save", {"url": lab.site.add(path), "count": len(model)})
    (tmp_path / "saved.ply").write_bytes(base64.b64decode(content))
    again = splatkit.load(tmp_path / "saved.ply", device="cpu")
    for name in ("means", "log_scales", "opacities", "sh0", "sh_rest"):
        torch.testing.assert_close(getattr(again, name), getattr(model, name), atol=2e-3, rtol=1e-5)
    assert torch.cosine_similarity(again.quaternions, model.quaternions).abs().min() > 0.99999
    for name in ("antialiased", "offset", "background"):
        assert getattr(again, name) == getattr(model, name)


@pytest.mark.parametrize("renderer", ["webgpu", "webgl"])
def test_an_antialiased_model_far_from_the_origin(lab, renderer, tmp_path):
    offset = (500000.5, 5000000.25, 300.0)
    model = cloud(antialiased=True, offset=offset, background=(0.2, 0.4, 1.0))
    camera = CAMERA.with_origin(-np.array(offset))
    camera = camera.replace(K=camera.K + torch.tensor([[9, 0, 14], [0, 0, -8], [0, 0, 0]]))
    path = saved(model, tmp_path / "far.ply")
    picture = lab.draw(path, camera=camera, background=model.background, renderer=renderer)
    assert psnr(picture, rendered(model, camera)) > CLOSE
    assert psnr(picture, rendered(dataclasses.replace(model, antialiased=False), camera)) < 40


def test_from_inside_with_needles_and_rows_that_are_not_numbers(lab, tmp_path):
    model = cloud()
    model.log_scales[::9] = torch.tensor([0.5, -12, -12])
    path = saved(model, tmp_path / "inside.ply")
    path.write_bytes(path.read_bytes()[:-248] + np.full(62, np.nan, "<f4").tobytes())
    camera = CAMERA.with_origin(0.9 * CAMERA.position.numpy())
    assert psnr(lab.draw(path, camera=camera), rendered(model[:-1], camera)) > CLOSE


@pytest.mark.parametrize("options", [{}, {"limit": 9000}, {"renderer": "webgl"}], ids=str)
def test_models_are_sorted_together_however_their_buffers_are_split(lab, options, tmp_path):
    models = [cloud(701, 3, seed=1), cloud(402, 0, seed=2)]
    paths = [saved(model, tmp_path / f"{index}.ply") for index, model in enumerate(models)]
    matrix = np.array([[0, -1.2, 0, 0.2], [1.2, 0, 0, 0], [0, 0, 1.2, -0.1], [0, 0, 0, 1]])
    picture = lab.draw(*paths, matrix=matrix.T.ravel().tolist(), **options)
    merged = transforms.merge([transforms.transform(models[0], matrix), models[1]])
    assert psnr(picture, rendered(merged)) > CLOSE


def test_more_gaussians_than_the_buffers_hold(lab, tmp_path):
    with pytest.raises(Exception, match=r"needs room for 2,000 Gaussians.* has room for 1,686"):
        lab.draw(saved(cloud(2000), tmp_path / "large.ply"), limit=9000)


@pytest.mark.parametrize("renderer", ["webgpu", "webgl"])
def test_the_first_rows_at_a_lower_degree(lab, files, renderer):
    picture = lab.draw(files[".ply"], count=250, style={"shDegree": 1}, renderer=renderer)
    assert psnr(picture, rendered(cloud()[:250].with_sh_degree(1))) > CLOSE


@pytest.mark.parametrize("count", [1, 4097, 1_000_000])
def test_the_sort_equals_a_stable_sort(lab, count, tmp_path):
    random = np.random.default_rng(count)
    keys = random.integers(0, 2**32, count, np.uint32)
    keys[1::3] &= 0x80030001  # Long runs of equal keys.
    keys[5::11] = 2**32 - 1  # Culled.
    keys.tofile(tmp_path / "keys")
    order = np.frombuffer(
        base64.b64decode(lab.call("sort", lab.site.add(tmp_path / "keys"))), "<u4"
    )
    assert np.array_equal(order, np.argsort(keys, stable=True)[: np.sum(keys != 2**32 - 1)])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_is_cut_short_or_noise(lab, files, suffix, tmp_path):
    whole = files[suffix].read_bytes()
    for content in (whole[: len(whole) // 2 + 1], whole[:9], b"", b"<html>Not found!" * 8):
        (path := tmp_path / f"broken{suffix}").write_bytes(content)
        assert lab.error_of(path).startswith(f"InputError broken{suffix}: is damaged (")


@pytest.mark.parametrize("suffix", [".sog", ".skz"])
def test_a_changed_byte(lab, files, suffix, tmp_path):
    content = bytearray(files[suffix].read_bytes())
    content[len(content) // 2] ^= 1
    (path := tmp_path / f"changed{suffix}").write_bytes(content)
    assert "checksum" in lab.error_of(path)


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), (" \n", "utf-16")]
)
def test_ascii_ply_as_editors_save_it(lab, ending, encoding, tmp_path):
    model = cloud(100, 0)
    header, _, body = saved(model, tmp_path / "a.ply").read_bytes().partition(b"end_header\n")
    lines = [*header.decode().replace("binary_little_endian", "ascii").splitlines(), "end_header"]
    lines += ["\t".join(map(str, row)) for row in np.frombuffer(body, "<f4").reshape(100, -1)]
    (tmp_path / "text.PLY").write_bytes(ending.join(lines).encode(encoding))
    assert psnr(lab.draw(tmp_path / "text.PLY"), rendered(model)) > CLOSE


def test_up_and_the_subject_are_found_without_cameras(lab, tmp_path):
    model = cloud(3000, 0)
    model.means[:2000] *= torch.tensor([5.0, 5, 0])
    model.means[2000:] = 0.3 * model.means[2000:] + torch.tensor([0, 0, 0.5])
    model.log_scales[2000:] -= 1.2  # A subject is finer than its surroundings.
    matrix = trimesh.transformations.euler_matrix(2.0, 0.5, 1.0)
    path = saved(transforms.transform(model, matrix), tmp_path / "tilted.ply")
    framing = lab.call("frame", lab.site.add(path))
    assert degrees_between(framing["up"], matrix[:3, 2]) < 2
    assert np.linalg.norm(framing["centre"] - 0.5 * matrix[:3, 2]) < 0.6


def test_equal_parts_are_framed_together(lab, tmp_path):
    row = transforms.merge([transforms.move(cloud(300), (20 * x, 0, 0)) for x in range(5)])
    framing = lab.call("frame", lab.site.add(saved(row, tmp_path / "row.ply")))
    assert framing["centre"][0] == pytest.approx(40, abs=2) and 38 < framing["radius"] < 45


# Looks along +z from (0, 0, -3).
FRONT = CAMERA.replace(world_to_camera=trimesh.transformations.translation_matrix([0, 0, 3]))


def wall(path, texels, z=0.0):
    """An unlit square that fills the view, under two nodes that each move it."""
    corners = np.array([[-1.0, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])
    image = Image.fromarray(np.array(texels, np.uint8))
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image)
    visual = trimesh.visual.TextureVisuals(uv=(corners[:, :2] * [1, -1] + 1) / 2, material=material)
    scene = trimesh.Scene()
    scene.graph.update("parent", matrix=np.diag([2.0, 2, 2, 1]))
    square = trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]], visual=visual)
    moved = trimesh.transformations.translation_matrix([0, 0, z / 2])
    scene.add_geometry(square, parent_node_name="parent", transform=moved)

    def unlit(tree):
        tree["materials"][0]["extensions"] = {"KHR_materials_unlit": {}}
        tree["samplers"], tree["textures"][0]["sampler"] = [{"magFilter": 9728}], 0

    if path.suffix == ".glb":
        path.write_bytes(trimesh.exchange.gltf.export_glb(scene, tree_postprocessor=unlit))
    else:
        for name, data in trimesh.exchange.gltf.export_gltf(
            scene, tree_postprocessor=unlit
        ).items():
            path.with_name(name).write_bytes(data)
    return path


def test_a_mesh_hides_what_is_behind_it_and_nothing_else(lab, tmp_path):
    model = cloud()
    model.log_scales.clamp_(max=-3)
    model = model[(model.means[:, 2] - 0.1).abs() > 0.2]
    mesh = wall(tmp_path / "wall.glb", [[[51, 102, 204]]], z=0.1)
    picture = lab.draw(saved(model, tmp_path / "cloud.ply"), mesh, camera=FRONT)
    model.background = (0.2, 0.4, 0.8)
    assert psnr(picture, rendered(model[model.means[:, 2] < 0.1], FRONT)) > CLOSE
    assert psnr(picture, rendered(model, FRONT)) < 30


def test_a_mesh_cuts_a_slanted_splat_where_they_meet(lab, tmp_path):
    model = cloud(1, 0)
    model.means[:], model.opacity_logits[:], model.sh0[:] = 0, 5, 1.7
    model.log_scales[:] = torch.tensor([-0.5, -0.5, -9])
    model.quaternions[:] = torch.tensor([0.92, 0, -0.38, 0])  # Its +x side is the farther.
    paths = saved(model, tmp_path / "disc.ply"), wall(tmp_path / "wall.glb", [[[0, 0, 0]]])
    row = lab.draw(*paths, camera=FRONT)[32, :, 0]
    assert row[42:48].min() > 200 and row[48:].max() == 0


def test_a_textured_gltf_with_files_beside_it(lab, tmp_path):
    texels = [[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [128, 128, 128]]]
    wall(tmp_path / "model.gltf", texels)
    picture = lab.draw(lab.site.add(tmp_path) + "model.gltf", camera=FRONT)
    assert np.abs(picture[16::32, 24::48] - texels).max() <= 1


def test_a_mesh_without_normals_is_lit_by_its_faces(lab, tmp_path):
    box = trimesh.creation.box()
    box.visual.vertex_colors = [0, 255, 0, 255]
    box.export(tmp_path / "box.glb", include_normals=False)
    picture = lab.draw(tmp_path / "box.glb")
    shades, pixels = np.unique(picture[..., 1], return_counts=True)
    assert picture[..., 0].max() == 0 and len(shades[pixels > 60]) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"extensionsRequired": ["KHR_draco_mesh_compression"]},
            "needs KHR_draco_mesh_compression",
        ),
        ({"extensionsUsed": ["KHR_gaussian_splatting"]}, "is a glTF of splats"),
        ({"scenes": [{"nodes": []}]}, "holds no triangles"),
        ({"scenes": [{"nodes": [0]}], "nodes": [{"children": [0]}]}, "a node has two parents"),
        ({"images": [{"uri": "../outside.png"}]}, "needs the file ../outside.png"),
    ],
)
def test_a_gltf_that_cannot_be_shown(lab, change, message, tmp_path):
    path = wall(tmp_path / "model.gltf", [[[0, 0, 0]]])
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in lab.call("errorOf", lab.site.add(tmp_path) + path.name)
