"""Exports as other programs see them, which know nothing of splatkit's comments."""

import dataclasses
import gzip
import json
import math
import shutil

import laspy
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatkit as sk
from splatkit.core.transforms import flip_axes, merge, move, rotate
from splatkit.formats import dispatch
from splatkit.formats.packing import as_gaussians
from splatkit.scenes.up import up_of
from tests.exporting.worlds import GREEN, RED, ball, floor, moved, ring
from tests.formats.models import assert_within
from tests.viewer.serving import psnr

TILT = Rotation.from_euler("xyz", [110, 20, -35], degrees=True).as_matrix()
AXES = {"y": (0, 1, 0), "-y": (0, -1, 0), "z": (0, 0, 1)}


@pytest.fixture(scope="module")
def shiny():
    model = merge([ball(300), floor(4, 16)]).with_sh_degree(2)
    generator = torch.Generator().manual_seed(0)
    model.sh_rest += 0.2 * torch.randn(8, 3, generator=generator)
    model.log_scales += 0.3 * torch.randn(len(model), 3, generator=generator)
    return model


def as_stored(path):
    model = dataclasses.replace(as_gaussians(dispatch.read_stored(path)), turn=None)
    return flip_axes(model, (-1, -1, 1)) if path.suffix == ".glb" else model


def ball_over_floor(model):
    """The direction from the floor's middle to the ball's."""
    is_red = model.sh0[:, 0] > model.sh0[:, 1]
    rise = model.means[is_red].mean(0) - model.means[~is_red].mean(0)
    return (rise / rise.norm()).numpy()


@pytest.mark.parametrize(
    ("name", "flags", "axis"),
    [
        ("a.spz", [], "y"),
        ("a.glb", [], "y"),
        ("a.sog", [], "-y"),
        ("a.compressed.ply", [], "-y"),
        ("a.spz", ["--up", "-y", "--spz-version", 2], "-y"),
        ("a.glb", ["--up", "z"], "z"),
        ("a.ply", ["--up", "y"], "y"),
    ],
)
def test_a_file_stands_upright_and_loads_back(splatkit, shiny, tmp_path, name, flags, axis):
    model, out = dataclasses.replace(rotate(shiny, TILT), offset=(5e5, 4e6, 90.0)), tmp_path / name
    sk.save(model, tmp_path / "model.ply")
    facts = json.loads(splatkit("export", tmp_path / "model.ply", out, *flags, "--json").out)
    assert facts["up"] == axis and facts["psnr"] > 30
    stored, back = as_stored(out), sk.load(out)
    assert ball_over_floor(stored) == pytest.approx(AXES[axis], abs=0.02)
    assert back.offset == model.offset and back.up == pytest.approx(TILT[:, 2], abs=0.02)
    assert_within(back, model, position=0.01)

    # The harmonics have turned with it, so a camera that has turned too sees the same.
    turn, camera = np.eye(4), moved(ring()[1], np.block([[TILT, np.zeros((3, 1))], [0, 0, 0, 1]]))
    turn[:3, :3] = Rotation.align_vectors(stored.means, back.means)[0].as_matrix()
    stored.offset = model.offset = (0, 0, 0)
    pictures = sk.render(stored, moved(camera, turn)), sk.render(model, camera)
    assert psnr(*(255 * picture.rgb.clamp(0, 1).numpy() for picture in pictures)) > 30


@pytest.mark.parametrize(("name", "north"), [("a.spz", -1), ("a.glb", -1), ("a.sog", 1)])
def test_a_survey_turns_a_quarter_about_east(shiny, tmp_path, name, north):
    sk.export(move(dataclasses.replace(shiny, up=(0, 0, 1)), [3, 7, 0]), tmp_path / name)
    x, _, z = as_stored(tmp_path / name).means.mean(0).tolist()
    assert (x, z) == pytest.approx((3, 7 * north), abs=0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.ply", {}), ("a.spz", {"up": "keep"}), ("a.spz", {"rotate": (0, 0, 9)})],
)
def test_what_keeps_the_models_axes(shiny, tmp_path, name, options):
    sk.export(shiny, tmp_path / name, **options)
    assert ball_over_floor(as_stored(tmp_path / name)) == pytest.approx((0, 0, 1), abs=0.01)


def test_a_splat_file_turns_and_says_that_it_cannot_record_that(shiny, tmp_path, caplog):
    assert sk.export(shiny.with_sh_degree(0), tmp_path / "a.splat", up="-y")["psnr"] > 35
    assert ball_over_floor(sk.load(tmp_path / "a.splat")) == pytest.approx((0, -1, 0), abs=0.01)
    assert "cannot store Turn" in caplog.text


def test_the_cameras_say_what_the_shape_cannot(tmp_path):
    matrix, model = np.eye(4), rotate(ball(500), TILT)
    matrix[:3, :3] = TILT
    cameras = [moved(camera, matrix) for camera in ring()]
    views = [(camera, sk.render(model, camera).rgb.detach()) for camera in cameras]
    scene = sk.make_scene(views, points=model.means)
    sk.export(model, tmp_path / "a.spz", scene=scene)
    assert as_stored(tmp_path / "a.spz").means.mean(0) == pytest.approx([0, 1, 0], abs=0.02)
    assert up_of(dataclasses.replace(scene, up=(0, 1, 0))) == (0, 1, 0)


def test_a_runs_files_say_which_way_is_up(tiny_run, tmp_path, caplog):
    alone = shutil.copy(tiny_run / "scene.ply", tmp_path)
    assert sk.load(tiny_run).up == sk.load(alone).up == pytest.approx((0, 0, 1), abs=0.02)
    assert torch.equal(as_stored(tiny_run / "scene.ply").means, sk.load(tiny_run).means)


@pytest.mark.parametrize(("flags", "version"), [([], 3), (["--spz-version", 2], 2)])
def test_the_version_of_an_spz(splatkit, ball_files, tmp_path, flags, version):
    model, capture = ball_files
    splatkit("export", model, tmp_path / "a.spz", "--size", "9KB", "--scene", capture, *flags)
    assert gzip.decompress((tmp_path / "a.spz").read_bytes())[4] == version


def test_flags_that_do_not_fit_the_format(splatkit, ball_files, tmp_path):
    for name, *flags in (["a.skz", "--up", "y"], ["a.sog", "--spz-version", 2]):
        assert flags[0] in splatkit("export", ball_files[0], tmp_path / name, *flags, status=2).err
    with pytest.raises(sk.InputError, match="up: is 'x'"):
        sk.export(ball_files[0], tmp_path / "a.spz", up="x")


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_points_on_a_map(tmp_path, suffix):
    offset, out = (487213.4827, 5291846.7391, 412.3186), tmp_path / f"a{suffix}"
    model = dataclasses.replace(merge([ball(50), floor(4, 5)]), offset=offset, crs="EPSG:32632")
    model.opacity_logits[0], model.means[-1, 0] = -4, math.nan
    facts, cloud = sk.export(model, out), laspy.read(out)
    assert (facts["points"], facts["crs"], facts["shows_place"]) == (74, "EPSG:32632", True)
    assert cloud.header.parse_crs().to_epsg() == 32632
    assert cloud.header.are_points_compressed == (suffix == ".laz")
    assert np.abs(cloud.xyz - offset - model.means[:-1].numpy()).max() < 1e-4
    colors = np.column_stack([cloud.red, cloud.green, cloud.blue]) / 65535
    assert colors[[0, -1]] == pytest.approx(np.array([RED, GREEN]), abs=1e-4)
    assert np.flatnonzero(cloud.withheld).tolist() == [0]


def test_points_without_a_map_keep_their_coordinates_however_far(tmp_path):
    model = ball(50)
    model.means[0] = 3e6
    assert sk.export(model, tmp_path / "a.las")["crs"] is None
    assert np.abs(laspy.read(tmp_path / "a.las").xyz - model.means.numpy()).max() < 0.01


@pytest.mark.parametrize("of_model", [True, False])
def test_points_follow_a_scenes_georeference(ball_files, tmp_path, of_model):
    origin, scene = [620_000, 3_340_000, 300], sk.load_scene(ball_files[1])
    record = {"crs": "EPSG:32614", "origin": origin, "scale": 2.5, "rotation": TILT.tolist()}
    scene, model = dataclasses.replace(scene, georeference=record), sk.load(ball_files[0])
    sk.export(
        *(model,) if of_model else (scene,), tmp_path / "a.laz", scene=scene if of_model else None
    )
    points, cloud = (
        (model.means if of_model else scene.points).numpy(),
        laspy.read(tmp_path / "a.laz"),
    )
    assert np.abs(cloud.xyz - (2.5 * points.astype(float) @ TILT.T + origin)).max() < 1e-3
    assert cloud.header.parse_crs().to_epsg() == 32614


def test_points_leave_out_the_sky(ball_files, tmp_path):
    model = merge([sk.load(ball_files[0]), move(ball(20), [0, 0, 300])])
    assert sk.export(model, tmp_path / "a.las", scene=ball_files[1])["points"] == len(model) - 20
