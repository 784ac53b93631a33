"""A scale and a level that were set in the browser, in all that is made of the model."""

import base64
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from scipy.spatial.transform import Rotation

import splatkit as api
from splatkit.core import transforms
from splatkit.core.survey import Calibration, Mark, Survey, Viewpoint
from splatkit.exporting.calibration import calibrated_georeference, page_map
from splatkit.exporting.geotiff import georeferenced_frame
from splatkit.formats import dispatch, read_model, write_model
from splatkit.formats.packing import as_gaussians
from splatkit.formats.survey_file import survey_path, write_survey
from splatkit.scenes.georeference import ECEF, LOCAL
from tests.exporting.worlds import BALL_CENTRE, ball

TEXT = '<img src=x onerror="alert(1)">  Süd\nend_header 🌲 \ud83c'
# As if the world's y were up, and its unit 2.5 m.
TURN = Rotation.from_euler("xz", [90, 30], degrees=True)
SET = Calibration(2.5, tuple(np.roll(TURN.as_quat(), 1)), (1.0, 2.0, 3.0), True, True, metres=1)
VIEW = Viewpoint("Gate", (0.0, -4.0, 2.0), (0.0, 0.0, 1.0), (0.0, 0.0, 1.0), 45.0, 0.0)
SURVEY = Survey(SET, (Mark("label", TEXT, ((0.0, 0.0, 2.0),)),), (VIEW,))
CENTRE = SET.placed(BALL_CENTRE)


def stored(path):
    """As other programs see it."""
    return as_gaussians(dispatch.read_stored(path))


def assert_ball(points, centre, radius, tolerance=0.02):
    distances = np.linalg.norm(np.asarray(points) - centre, axis=1)
    assert np.median(np.abs(distances / radius - 1)) < tolerance


@pytest.fixture
def ball_file(tmp_path):
    write_model(ball(400), path := tmp_path / "ball.ply")
    write_survey(path, SURVEY)
    return path


@pytest.fixture
def run(run_folder):
    write_survey(run_folder, SURVEY)
    return run_folder


@pytest.mark.parametrize(
    ("name", "up"),
    [
        ("a.ply", "z"),
        ("a.compressed.ply", "-y"),
        ("a.sog", "-y"),
        ("a.spz", "y"),
        ("streamed/lod-meta.json", "-y"),
    ],
)
def test_other_programs_get_metres_and_splatkit_the_capture(ball_file, tmp_path, name, up):
    out = tmp_path / name
    assert api.export(ball_file, out)["psnr"] > 30
    file = stored(out)
    x, y, z = CENTRE
    centre = {"z": (x, y, z), "y": (x, z, -y), "-y": (x, -z, y)}[up]
    assert_ball(file.means + torch.tensor(file.offset), centre, 2.5)
    assert file.offset == (0, 0, 0)
    assert file.scales.median() == pytest.approx(0.25, rel=0.05)
    back = read_model(out)
    assert_ball(back.means, BALL_CENTRE, 1)
    assert back.survey == SURVEY
    assert back.up == pytest.approx((0, 1, 0))


@pytest.mark.parametrize("name", ["a.safetensors", "a.glb"])
def test_the_survey_travels_in_the_file(ball_file, tmp_path, name):
    api.export(ball_file, tmp_path / name)
    back = read_model(tmp_path / name)
    assert back.survey == SURVEY
    assert_ball(back.means, BALL_CENTRE, 1)


def test_a_splat_file_is_in_metres_for_good(ball_file, tmp_path):
    assert api.export(ball_file, tmp_path / "a.splat")["psnr"] > 30
    assert_ball(read_model(tmp_path / "a.splat").means, CENTRE, 2.5)


def test_an_export_of_an_export_is_calibrated_once_and_can_be_undone(ball_file, tmp_path):
    first, second = tmp_path / "first.ply", tmp_path / "second.ply"
    api.export(ball_file, first)
    api.export(first, second)
    assert_ball(stored(second).means, CENTRE, 2.5, 1e-5)
    write_survey(first, Survey())
    api.export(first, second)
    assert_ball(stored(second).means, BALL_CENTRE, 1, 1e-5)


def test_edits_are_in_calibrated_coordinates(ball_file, tmp_path):
    out, top = tmp_path / "a.ply", [-99, -99, CENTRE[2], 99, 99, 99]
    api.export(ball_file, out, crop=top)
    assert len(stored(out)) == pytest.approx(200, abs=5)
    assert stored(out).means[:, 2].min() >= CENTRE[2] - 1e-5
    api.export(ball_file, out, move=(10, 0, 0), merge=[ball_file])
    moved = read_model(out)
    assert_ball(moved.means, np.add(CENTRE, (10, 0, 0)), 2.5, 1e-5)
    assert moved.survey.calibration == Calibration(scaled=True, metres=1)
    (label,) = moved.survey.marks
    assert label.points[0] == pytest.approx(np.add(SET.placed(np.array([0, 0, 2])), (10, 0, 0)))


def test_a_large_file_is_calibrated_a_part_at_a_time(tmp_path):
    write_model(ball(3000), source := tmp_path / "ball.ply")
    write_survey(source, SURVEY)
    out = tmp_path / "streamed/lod-meta.json"
    api.export(source, out, lod={"memory": 1024}, crop=[-99, -99, CENTRE[2], 99, 99, 99])
    assert len(stored(out)) == pytest.approx(1500, abs=20)
    assert_ball(stored(out).means, CENTRE[[0, 2, 1]] * (1, -1, 1), 2.5)


def test_a_run_and_its_exports_still_score(run, ball_files, tmp_path):
    api.export(run, tmp_path / "a.ply")
    assert api.evaluate(run).psnr > 45
    assert api.evaluate(tmp_path / "a.ply", ball_files[1]).psnr > 45


def test_info_reports_calibrated_bounds(ball_file, splatkit):
    facts = json.loads(splatkit("info", ball_file, "--json").out)
    assert np.array(facts["bounds"]) == pytest.approx(np.add(CENTRE, [[-2.5], [2.5]]), abs=0.05)
    assert facts["up"] == pytest.approx([0, 0, 1])
    assert facts["calibration"]["scale"] == 2.5
    assert (facts["labels"], facts["viewpoints"]) == ([TEXT], ["Gate"])
    assert "scale: 2.5" in splatkit("info", ball_file).out


def test_a_mesh_and_its_box_are_in_metres(run, tmp_path):
    o3d = pytest.importorskip("open3d")
    box = np.add(CENTRE, [[-3, -2, -3], [3, 2, 3]]).ravel().tolist()
    facts = api.export_mesh(run, tmp_path / "a.ply", box=box, voxel_size=0.15, min_fragment=10)
    vertices = np.asarray(o3d.io.read_triangle_mesh(str(tmp_path / "a.ply")).vertices)
    assert_ball(vertices, CENTRE, 2.5, 0.06)
    assert facts["point_error"]["median"] < 0.2


def test_maps_points_and_cameras_are_in_metres(run, tmp_path):
    laspy = pytest.importorskip("laspy")
    write_survey(run, Survey(Calibration(2.5, shift=(100, 0, 7), scaled=True, levelled=True)))
    options = {"heights": True, "pixel_size": 0.25, "bounds": (97, -3, 103, 3)}
    api.export(run, tmp_path / "a.tif", map=options)
    assert np.nanmax(tifffile.imread(tmp_path / "a.tif")) == pytest.approx(7 + 5, abs=0.1)
    api.export(run, tmp_path / "a.las")
    assert max(laspy.read(tmp_path / "a.las").z) == pytest.approx(7 + 5, abs=0.01)
    api.export(run, tmp_path / "a.colmap")
    camera = api.load_scene(tmp_path / "a.colmap").train[0].camera
    assert camera.position.tolist() == pytest.approx([110, 0, 14.5], abs=1e-3)


def test_a_model_on_a_map_keeps_its_place_and_its_precision(tmp_path):
    place = np.array([587_000.0, 3_338_000.0, 310.0])
    model = replace(ball(400), offset=tuple(place), crs="EPSG:32614")
    about_it = Calibration(1.02, shift=tuple(-0.02 * place), scaled=True, on_map=True)
    api.export(replace(model, survey=Survey(about_it)), out := tmp_path / "a.ply")
    assert stored(out).crs == "EPSG:32614"
    assert_ball(
        stored(out).means.double().numpy() + stored(out).offset,
        np.add(place, (0, 0, 1.02)),
        1.02,
        1e-5,
    )
    assert read_model(out).offset == pytest.approx(place, abs=1e-5)


@pytest.mark.parametrize(
    ("record", "offset"),
    [
        (
            {
                "crs": "EPSG:2277",
                "origin": [3e6, 1e7, 500],
                "scale": 7.0,
                "rotation": TURN.as_matrix().tolist(),
            },
            (0, 0, 0),
        ),
        ({"crs": LOCAL, "latitude": 47.0, "longitude": 8.0, "altitude": 400.0}, (0, 0, 0)),
        ({"crs": ECEF}, (4_315_000.0, 606_000.0, 4_642_000.0)),
    ],
)
def test_the_page_and_the_maps_agree_on_a_place(record, offset):
    point, given = np.add(offset, [[3.0, -2, 1]]), page_map(record, offset)
    on_map = georeferenced_frame(record, np.array(offset))
    start = Calibration(**given["start"], on_map=True)
    assert start.placed(point) + given["place"]["origin"] == pytest.approx(
        on_map.placed(point), abs=1e-6
    )
    after = georeferenced_frame(
        calibrated_georeference(record, offset, start), start.placed(point)[0]
    )
    assert after.placed(start.placed(point)) == pytest.approx(on_map.placed(point), abs=1e-6)
    assert after.crs_name == on_map.crs_name
    assert given["metres"] == pytest.approx(1200 / 3937 if "2277" in record["crs"] else 1)


def test_a_survey_outlasts_a_resume_but_not_an_overwrite(ball_files, tmp_path, splatkit):
    train = ["train", "--scene", ball_files[1], "--out", run := tmp_path / "run", "--downscale", 3]
    train += ["--max-gaussians", 500, "--steps"]
    splatkit(*train, 10)
    write_survey(run, SURVEY)
    splatkit(*train, 20, "--resume")
    assert read_model(run).survey == read_model(run / "scene.ply").survey == SURVEY
    splatkit(*train, 10, "--overwrite")
    assert not read_model(run).survey


def test_a_paged_run_is_calibrated_as_it_is_read(ball_files, tmp_path, splatkit):
    run, out = tmp_path / "run", tmp_path / "a.ply"
    flags = [
        "--downscale",
        3,
        "--steps",
        5,
        "--max-gaussians",
        500,
        "--offload",
        tmp_path / "store",
    ]
    splatkit("train", "--scene", ball_files[1], "--out", run, *flags)
    heights = SET.placed(read_model(run).means.numpy())[:, 2]
    (run / "model.safetensors").unlink()
    write_survey(run, SURVEY)
    facts = json.loads(splatkit("info", run, "--json").out)
    assert (facts["kind"], facts["calibration"]["scale"]) == ("paged model", 2.5)
    api.export(run, out, crop=[-999, -999, 4, 999, 999, 999])
    assert np.sort(stored(out).means[:, 2]) == pytest.approx(
        np.sort(heights[heights >= 4]), abs=1e-4
    )


def test_a_survey_is_not_applied_to_a_later_file_of_the_same_name(ball_file, caplog):
    write_model(transforms.scale(ball(400), 3), ball_file)
    assert not read_model(ball_file).survey
    assert "has since been replaced" in caplog.text
    earlier = survey_path(ball_file).read_bytes()
    write_survey(ball_file, Survey(viewpoints=(VIEW,)))
    assert ball_file.with_name("ball.ply.survey-earlier.json").read_bytes() == earlier


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.5", "0"),
        ("2.5", "NaN"),
        ('"label"', '"area"'),
        ('"version": 1', '"version": 2'),
        ("{", ""),
    ],
)
def test_a_damaged_survey_is_named(ball_file, splatkit, old, new):
    path = survey_path(ball_file)
    path.write_text(path.read_text().replace(old, new, 1))
    assert "ball.ply.survey.json: is damaged" in splatkit("info", ball_file, status=2).err


def test_the_first_version_of_the_file_opens(run_folder):
    shutil.copy(
        Path(__file__).parents[1] / "formats/data/survey-v1.json", run_folder / "survey.json"
    )
    survey = read_model(run_folder).survey
    assert survey.calibrated(BALL_CENTRE) == pytest.approx(CENTRE)
    assert (survey.marks, survey.viewpoints) == (SURVEY.marks, SURVEY.viewpoints)


def test_a_page_has_the_labels_and_the_maps_metres_but_not_its_place(run, tmp_path):
    place = {"crs": "EPSG:32614", "origin": [587_654, 3_338_123, 310], "scale": 7}
    (run / "metrics.json").write_text(json.dumps({"georeference": place}))
    page = tmp_path / "a.html"
    assert not api.export(run, page, steps=0, keep=300)["shows_place"]
    manifest, model = re.findall(r'(?:id="manifest"|class="model")>([^<]*)', page.read_text())[-2:]
    assert json.loads(manifest)["map"]["start"]["scale"] == 7
    assert "32614" not in manifest and "587654" not in manifest
    (tmp_path / "a.skz").write_bytes(base64.b64decode(model))
    assert read_model(tmp_path / "a.skz").survey == SURVEY


def test_streaming_a_run_into_its_own_folder_costs_it_no_survey(run):
    for shift in (0, 5):
        api.export(run, run / "lod-meta.json", steps=0, move=(shift, 0, 0))
        write_survey(run / "lod-meta.json", Survey())
        assert read_model(run).survey == SURVEY
        write_survey(run, SURVEY)


@pytest.mark.parametrize("name", ["a.ply", "a.spz"])
def test_a_file_holds_the_marks_of_a_long_job(ball_file, tmp_path, name):
    outlines = np.random.default_rng(0).random((200, 8, 3)).tolist()
    marks = tuple(Mark("area", "Roof", tuple(map(tuple, each))) for each in outlines)
    write_survey(ball_file, Survey(marks=marks))
    api.export(ball_file, tmp_path / name)
    assert read_model(tmp_path / name).survey.marks == marks


def test_exported_cameras_fit_the_exported_model(run, tmp_path, splatkit):
    """Other programs get both in metres. splatkit loads the model as it was captured."""
    api.export(run, model := tmp_path / "a.ply")
    api.export(run, cameras := tmp_path / "a.colmap")
    assert api.evaluate(model, cameras, lpips=False).psnr > 45
    write_model(transforms.calibrated(read_model(run)), moved := tmp_path / "moved.ply")
    assert api.evaluate(moved, cameras, lpips=False).psnr > 45
    train = ["train", "--scene", cameras, "--out", tmp_path / "more", "--steps", 1, "--init", model]
    assert "at the scale and the level" in splatkit(*train, status=2).err


def test_a_streamed_scene_s_page_measures_in_the_map_s_metres(run, tmp_path):
    place = {"crs": "EPSG:32614", "origin": [587_654, 3_338_123, 310], "scale": 7}
    (run / "metrics.json").write_text(json.dumps({"georeference": place}))
    for is_asked in (False, True):
        facts = api.export(run, tmp_path / "lod-meta.json", steps=0, map_coordinates=is_asked)
        page = (tmp_path / "index.html").read_text("utf-8")
        manifest = re.findall(r'id="manifest">([^<]*)', page)[-1]
        assert json.loads(manifest)["map"]["start"]["scale"] == 7
        assert ("587654" in manifest) == facts["shows_place"] == is_asked
