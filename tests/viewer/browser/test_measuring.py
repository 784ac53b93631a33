"""Measuring, scale and level, labels and viewpoints, through the mouse and the touch screen."""

import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatkit
from benchmarks.measuring import measure
from splatkit.core import transforms
from splatkit.core.clip import TEMPORAL_COLUMNS
from splatkit.core.survey import Calibration, Mark, Survey, Viewpoint
from splatkit.exporting.page import write_page
from splatkit.exporting.upright import stood_up
from splatkit.formats import dispatch
from splatkit.formats.packing import as_gaussians
from splatkit.formats.survey_file import read_survey, write_survey
from tests.exporting.worlds import GREEN, RED, dots, pixel_of
from tests.viewer.browser.pages import camera_of, click, drop, open_files, saved, settle, up_of
from tests.viewer.serving import showing

TEXT = '=<img src=x onerror="alert(1)">, Süd 🌲</script>'
UTM = np.array([587_654.0, 3_338_123.0, 310.0])
# On the floor, and on the table that stands 1 above it.
A, B, C, D = np.array([[-1.5, -0.5, 0], [1.5, -0.5, 0], [1.5, 1.5, 0], [-1.5, 1.5, 0]])
TOP = np.array([0.1, 0.4, 1.0])
# From metres to coordinates such as a solver leaves.
CAPTURE = np.eye(4)
CAPTURE[:3] = np.column_stack([0.3 * Rotation.from_rotvec([2, 0.3, -0.2]).as_matrix(), [1, 2, 3]])
SMALL = {"device_scale_factor": 0.15, "webgpu": False}


def sheet(reach, side, height, color):
    x, y = np.meshgrid(*[np.linspace(-reach, reach, side)] * 2)
    points = np.stack([x, y + 0.5, 0 * x + height], -1).reshape(-1, 3)
    model = dots(points, 1.5 * reach / side, color, up=(0.0, 0.0, 1.0))
    model.log_scales[:, 2] -= 4
    return model


def room():
    """Haze that takes over half of the light hangs over it, and faint specks."""
    haze = dots([[0, -1, 2.5]], 3.0, (0.5, 0.5, 0.5))
    haze.log_scales[:, 2], haze.opacity_logits[:] = -3, 0.4
    specks = dots(np.random.default_rng(0).uniform((-2, -2, 1.5), 2, (150, 3)), 0.08, RED)
    specks.opacity_logits[:] = -2
    return transforms.merge([sheet(2, 30, 0, GREEN), sheet(0.4, 8, 1, RED), haze, specks])


class Surveyor:
    """Takes points in the room's metres, which `matrix` puts in the page's world."""

    def __init__(self, page, matrix=None, touch=False):
        self.page, self.matrix = settle(page), np.eye(4) if matrix is None else matrix
        self.point_at = page.touchscreen.tap if touch else page.mouse.click
        if page.get_attribute("#measure", "aria-pressed") != "true":
            page.click("#measure")
        self.look()

    def placed(self, point, w=1):
        return (self.matrix @ [*point, w])[:3].tolist()

    def look(self):
        view = {"position": self.placed([0, -3.5, 6]), "target": self.placed([0, -0.9, 0])}
        script = "view => app.stage.rig.goTo({up: app.stage.rig.up, fieldOfView: 50, ...view})"
        self.page.evaluate(script, view)
        self.page.evaluate("app.stage.rig.arrive()")

    def pixel(self, point):
        return pixel_of(camera_of(self.page), self.placed(point)).tolist()

    def pick(self, mode, *points):
        self.page.click(f"#measure-{mode}")
        for point in points:
            self.point_at(*self.pixel(point))
        return self.result()

    def answer(self, text):
        self.page.locator("#survey-bar input:visible").fill(text)
        self.page.keyboard.press("Enter")
        self.result()

    def result(self):
        self.page.evaluate("app.surveyor.tool.settled.then(() => app.surveyor.notebook.settled)")
        return self.page.inner_text("#survey-result")

    def numbers(self, mode, *points):
        return numbers_in(self.pick(mode, *points))

    def calibrate(self):
        self.pick("scale", A, B)
        self.page.select_option("#survey-unit", "cm")
        self.answer("300")
        self.page.select_option("#survey-unit", "m")
        self.pick("level", A, B, D)
        self.look()


def numbers_in(text):
    return [float(number) for number in re.findall(r"(?<= )-?\d+\.\d+", text)]


def downloaded(page, action, folder):
    with page.expect_download() as download:
        action()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


@pytest.fixture(scope="module")
def lasting_page(site, open_lasting_page):
    permissions = ["clipboard-read", "clipboard-write"]
    return settle(open_lasting_page(site.show(), permissions=permissions, **SMALL))


@pytest.fixture
def page(lasting_page, open_lasting_page):
    """With nothing open."""
    yield lasting_page
    notices = lasting_page.locator(".notice[role=alert]").all_inner_texts()
    lasting_page.evaluate("for (const item of app.stage.scene.items) app.stage.remove(item)")
    assert not notices
    open_lasting_page.check()


def test_distances_heights_and_areas_are_true_through_haze(page, tmp_path):
    open_files(page, saved(room(), tmp_path / "room.ply"))
    user = Surveyor(page)
    assert user.numbers("distance", A, C)[0] == pytest.approx(13**0.5, rel=0.002)
    assert user.numbers("height", B, TOP) == pytest.approx([1, np.hypot(1.4, 0.9)], abs=0.005)
    user.pick("area", A, C, B, D)
    assert "crosses itself" in user.result()
    assert user.numbers("area", A, B, C, D, A) == pytest.approx([6, 6, 10], rel=0.003)
    page.click("#survey-copy")
    assert page.evaluate("navigator.clipboard.readText()") == user.result()
    page.evaluate("app.stage.rig.move([50, 0, 0]), app.stage.rig.arrive()")
    assert user.pick("point", [50, 0, 0]) == "There is no surface there."
    user.look()

    user.pick("distance", [-1, 0, 0], [1, 0, 0])
    page.mouse.move(*user.pixel([1, 0, 0]))
    page.mouse.down()
    page.mouse.move(*user.pixel([0.5, 0, 0]), steps=2)
    page.mouse.up()
    assert numbers_in(user.result())[0] == pytest.approx(1.5, rel=0.003)
    page.keyboard.press("Control+z")
    assert numbers_in(user.result())[0] == pytest.approx(2, rel=0.003)

    user.pick("label", TOP)
    user.answer(TEXT)
    save = page.locator("#survey-save")
    table = downloaded(page, lambda: save.dispatch_event("click"), tmp_path)
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows[::4]] == ["Distance 1", "Area 1", "Distance 2"]
    assert float(rows[4]["area"]) == pytest.approx(6, rel=0.003)
    assert rows[-1]["name"] == f"'{TEXT}"
    assert [float(rows[-1][axis]) for axis in "xyz"] == pytest.approx(TOP, abs=0.005)


@pytest.mark.parametrize(
    "name", ["a.ply", "a.compressed.ply", "a.spz", "a.sog", "a.skz", "streamed/lod-meta.json"]
)
def test_each_format_gives_eastings_and_northings(page, site, tmp_path, name):
    model, path = replace(room(), offset=tuple(UTM), crs="EPSG:32614"), tmp_path / name
    if path.suffix == ".json":
        splatkit.export(model, path, steps=0, lod={"coarsest": 100})
        folder = f"/files/{len(site.files)}/"
        site.files |= {
            folder + str(f.relative_to(path.parent)): f for f in path.parent.rglob("*.*")
        }
        url = f"{site.url}{folder[1:]}{path.name}"
        page.evaluate("url => app.library.open([{name: 'lod-meta.json', url}])", url)
    else:
        open_files(page, saved(stood_up(model, path), path))
    matrix = np.eye(4)
    matrix[:3, 3] = UTM
    text = Surveyor(page, matrix).pick("point", TOP)
    assert re.fullmatch(r"easting \S+, northing \S+, height \S+ \(EPSG:32614\)", text)
    assert numbers_in(text) == pytest.approx(UTM + TOP, abs=0.01, rel=0)


def test_coordinates_are_the_models_own_wherever_it_is_put(page, tmp_path):
    open_files(page, saved(room(), tmp_path / "room.ply"))
    script = """() => {
        const [item] = app.stage.scene.items;
        item.placement = [5, 6, 7, 90, 0, 0, 3];
        app.navigation.setUp([0, -1, 0]);
        return item.body.matrix;
    }"""
    user = Surveyor(page, np.reshape(page.evaluate(script), (4, 4)).T)
    assert user.numbers("point", TOP) == pytest.approx(TOP, abs=0.005)
    assert user.numbers("height", A, TOP)[0] == pytest.approx(1, abs=0.005)


def test_a_clip_is_measured_at_the_time_that_it_shows(page, tmp_path):
    model = sheet(2, 30, 0, GREEN)
    count, rise = len(model), torch.zeros(len(model), 3, 3)
    rise[:, 0, 2] = 2
    columns = torch.zeros(count), torch.full((count,), 3.0), rise, torch.zeros(count, 4)
    rising = replace(
        model, extras=dict(zip(TEMPORAL_COLUMNS, columns, strict=True)), method="dynamic"
    )
    open_files(page, saved(rising, tmp_path / "clip.skz"))
    page.evaluate("Object.assign(app.stage.clock, {time: 0.5, isPlaying: false})")
    assert Surveyor(page).numbers("point", TOP) == pytest.approx(TOP, abs=0.02)


def test_a_dropped_file_is_saved_with_its_scale_and_level(page, tmp_path):
    open_files(page, saved(transforms.transform(room(), CAPTURE), tmp_path / "room.ply"))
    Surveyor(page, CAPTURE).calibrate()
    copy = downloaded(page, lambda: page.keyboard.press("Control+s"), tmp_path)
    out = tmp_path / "metres.spz"
    splatkit.save(stood_up(splatkit.load(copy), out), out)
    x, y, z = as_gaussians(dispatch.read_stored(out)).means.T
    assert torch.stack([x, -z, y], 1)[y.abs() < 0.5].amax(0) == pytest.approx([3.5, 3, 0], abs=0.02)

    # The export is in metres, and opens where the capture was.
    page.evaluate("app.stage.remove(app.stage.scene.items[0])")
    open_files(page, out)
    assert Surveyor(page, CAPTURE).numbers("point", TOP) == pytest.approx(TOP - A, abs=0.01)


def test_splatkit_view_keeps_all_beside_the_model_and_can_undo_it(open_page, tmp_path):
    path = saved(
        replace(transforms.transform(room(), CAPTURE), up=(0.0, -1.0, 0.0)), tmp_path / "room.ply"
    )
    original = path.read_bytes()
    with showing(path) as url:
        user = Surveyor(page := open_page(url, **SMALL), CAPTURE)
        user.pick("level", A, [0, -0.45, 0], B)
        assert "nearly in a line" in page.inner_text(".notice")
        page.click(".notice .dismiss")
        user.calibrate()
        up = np.array(user.placed([0, 0, 1], 0)) / 0.3
        assert page.evaluate("app.stage.rig.up") == pytest.approx(up, abs=0.002)
        assert not page.evaluate("app.saving.isUnsaved(app.stage.scene.items[0])")
        metres = transforms.places(splatkit.load(path))
        assert metres == pytest.approx(room().means.numpy() - A, abs=0.01)

        page.reload()
        user = Surveyor(page, CAPTURE)
        assert user.pick("height", A, TOP).startswith("height difference 1.00")
        page.locator("#survey-reset").dispatch_event("click")
        user.result()
        assert read_survey(path).calibration is None
        page.click("#survey-undo")
        user.result()
        assert read_survey(path).calibration.scale == pytest.approx(1 / 0.3, rel=0.002)
    assert path.read_bytes() == original

    user.look()
    user.pick("point", C)
    assert "splatkit view does not answer" in page.inner_text(".notice")
    assert page.evaluate("app.saving.isUnsaved(app.stage.scene.items[0])")
    open_page.problems.clear()


def test_a_map_keeps_its_place_when_scaled_and_a_page_hides_it(open_page, tmp_path):
    """The capture is in its own coordinates, which control points have put on a map."""
    run, (scale, turn) = tmp_path / "run", (0.3, CAPTURE[:3, :3] / 0.3)
    saved(transforms.transform(room(), CAPTURE), run / "model.safetensors")
    origin = UTM - turn.T @ CAPTURE[:3, 3] / scale
    place = {
        "crs": "EPSG:32614",
        "origin": origin.tolist(),
        "scale": 1 / scale,
        "rotation": turn.T.tolist(),
    }
    (run / "metrics.json").write_text(json.dumps({"georeference": place}))
    with showing(run) as url:
        user = Surveyor(open_page(url, **SMALL), CAPTURE)
        assert user.numbers("point", TOP) == pytest.approx(UTM + TOP, abs=0.005, rel=0)
        assert set(user.page.evaluate("app.surveyor.manifest.map")) == {"start", "metres"}
        user.pick("scale", A, B)
        user.answer("3.3")
        expected = UTM + A + 1.1 * (TOP - A)
        assert user.numbers("point", TOP) == pytest.approx(expected, abs=0.01, rel=0)
    laspy = pytest.importorskip("laspy")
    splatkit.export(run, tmp_path / "a.las")
    points = laspy.read(tmp_path / "a.las")
    assert points.header.parse_crs().to_epsg() == 32614
    assert min(points.z) == pytest.approx(UTM[2], abs=0.01)
    assert np.linalg.norm(points.xyz - expected, axis=1).min() < 0.1

    assert splatkit.export(run, tmp_path / "a.html", map_coordinates=True, steps=0)["shows_place"]
    user = Surveyor(open_page((tmp_path / "a.html").as_uri(), **SMALL), CAPTURE)
    assert user.numbers("point", TOP) == pytest.approx(expected, abs=0.02, rel=0)


def test_labels_and_viewpoints_travel_in_a_page_and_work_by_touch(open_page, tmp_path):
    path, out = saved(room(), tmp_path / "room.ply"), tmp_path / "room.html"
    view = Viewpoint(TEXT, (3.0, 0.0, 2.0), (0.0, 0.0, 1.0), (0.0, 0.0, 1.0), 40.0, 0.0)
    label = Mark("label", TEXT, (tuple(TOP),))
    write_survey(path, Survey(Calibration(2.0, scaled=True, metres=1.0), (label,), (view,)))
    write_page(out, saved(splatkit.load(path), tmp_path / "room.skz"))
    phone = SMALL | {"width": 375, "height": 667, "has_touch": True, "is_mobile": True}
    page = settle(open_page(out.as_uri(), **phone))
    page.get_by_role("button", name=TEXT).tap()
    assert camera_of(page).position.tolist() == pytest.approx([3, 0, 2])
    assert page.is_visible("#overlay") and not page.locator("img[onerror]").count()

    user = Surveyor(page, touch=True)
    assert user.numbers("distance", A, B)[0] == pytest.approx(6, rel=0.01)
    assert " m, " in user.result()
    user.pick("view")
    user.answer("From above")
    save = page.locator("#save-page")
    again = downloaded(page, lambda: save.dispatch_event("click"), tmp_path / "again")
    page = settle(open_page(again.as_uri(), **SMALL))
    assert page.locator("#viewpoints button").all_text_contents() == [TEXT, "From above"]
    names = page.locator("#survey-list input").evaluate_all("all => all.map(one => one.value)")
    assert names == [TEXT, "Distance 1", TEXT, "From above"]


def test_distances_on_a_trained_model_are_within_a_percent(open_page, site, make_scene, tmp_path):
    scene, run = make_scene(views=25, width=128, depths=True), tmp_path / "run"
    splatkit.train(
        scene, out=run, eval=True, steps=600, max_gaussians=15_000, capture={"depths": "off"}
    )
    errors = measure(open_page(site.show(), **SMALL), run, views=3, pairs=7)
    assert np.median(errors["corners"]) < 0.01


def labelled(path, name):
    label = Mark("label", name, ((0, 0, 0),))
    write_survey(path, Survey(Calibration(3, scaled=True, metres=1), (label,)))
    return path


def labels_in(page):
    script = """async () => {
        await app.surveyor.notebook.opened;
        return app.surveyor.marks.map(({ name }) => name);
    }"""
    return settle(page).evaluate(script)


@pytest.mark.parametrize("kind", ["run", "file", "replaced file"])
def test_a_survey_that_is_dropped_with_its_model_is_read(page, tmp_path, kind):
    model = saved(sheet(2, 5, 0, GREEN), tmp_path / "scene.ply")
    if kind == "run":
        (tmp_path / "config.toml").touch()
    labelled(model, "Gate")
    if kind == "replaced file":
        saved(sheet(3, 5, 0, GREEN), model)
    drop(page, *([tmp_path] if kind == "run" else tmp_path.iterdir()))
    assert labels_in(page) == ["Gate"] * (kind != "replaced file")


def test_a_saved_page_has_each_models_own_survey_and_map(open_page, tmp_path):
    run, other = tmp_path / "run", saved(sheet(2, 5, 0, RED), tmp_path / "other.ply")
    saved(sheet(2, 5, 0, GREEN), run / "model.safetensors")
    place = {"crs": "EPSG:32614", "origin": UTM.tolist(), "scale": 7}
    (run / "metrics.json").write_text(json.dumps({"georeference": place}))

    def save_and_open(name):
        path = downloaded(page, lambda: click(page, "#save-page"), tmp_path / name)
        assert not re.search("32614|587654", path.read_text("utf-8"))
        return settle(open_page(path.as_uri(), **SMALL))

    def hide_the_run(page):
        page.locator("#items .visible").first.dispatch_event("click")

    with showing(run, labelled(other, "Gate")) as url:
        page = settle(open_page(url, **SMALL))
        both = save_and_open("both")
        assert both.evaluate("app.surveyor.notebook.frame.calibration.scale") == 7
        hide_the_run(both)
        assert labels_in(both) == ["Gate"]
        hide_the_run(page)
        assert save_and_open("other").evaluate("app.surveyor.notebook.map") is None


def test_an_spz_holds_more_labels_than_its_first_block(page, tmp_path):
    marks = tuple(Mark("label", f"{number:200}", ((0, 0, 0),)) for number in range(250))
    model = replace(sheet(2, 5, 0, GREEN), survey=Survey(marks=marks))
    open_files(page, saved(model, tmp_path / "a.spz"))
    assert labels_in(page) == [mark.name for mark in marks]


def test_a_sog_in_its_captures_axes_is_measured_upright(page, tmp_path):
    """As the release wrote them."""
    open_files(page, saved(replace(sheet(2, 40, 0, GREEN), up=None), tmp_path / "a.sog"))
    assert up_of(page) == pytest.approx([0, 0, 1])
