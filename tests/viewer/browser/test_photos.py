"""Looking through a capture's photos in the page of `splatkit view`."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

import splatkit
from splatkit.exporting.options import PageOptions
from splatkit.viewer import site as site_module
from splatkit.viewer.exhibits import open_exhibit
from tests.viewer.browser.pages import (
    FRAMING,
    camera_of,
    click,
    cloud,
    drag,
    from_data_url,
    in_view,
    rendered,
    saved,
    settle,
)
from tests.viewer.serving import psnr

MODEL = cloud(200, 0, up=(0.0, 0.0, 1.0))
GREY = 40


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Its photos are plain grey, and its principal point is off centre."""
    folder, frames = tmp_path_factory.mktemp("capture"), []
    for number in range(3):
        Image.new("RGB", (96, 64), (GREY,) * 3).save(folder / f"{number}.png")
        pose = FRAMING.camera(number / 3).world_to_camera.inverse().numpy() * [1, -1, -1, 1]
        frames.append({"file_path": f"{number}.png", "transform_matrix": pose.tolist()})
    lens = {"fl_x": 80, "fl_y": 70, "cx": 40, "cy": 36, "w": 96, "h": 64}
    trimesh.PointCloud(MODEL.means.numpy()).export(folder / "points.ply")
    description = {**lens, "frames": frames, "ply_file_path": "points.ply"}
    (folder / "transforms.json").write_text(json.dumps(description))
    return splatkit.load_scene(folder)


@pytest.fixture
def page(site, visit, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(site_module, "held_out_views", lambda _, scene: scene.views[1:2])
    exhibits = [open_exhibit(saved(MODEL, tmp_path / "a.ply"))]
    served = site_module.Site(exhibits, scene, tmp_path, PageOptions(title="Mine"))
    manifest = json.loads(served.find("/scene.json"))
    urls = [manifest["files"][0]["url"], *(each["photo"] for each in manifest["cameras"])]
    site.files |= {f"/{url}": served.find(f"/{url}") for url in urls}
    site.files["/scene.json"] = json.dumps(manifest | {"surveys": {}}).encode()
    return visit(site.url)


def pane(page, name):
    page.locator("#comparison[aria-busy=false]").wait_for()
    return from_data_url(page.locator(f"#{name}-pane canvas").evaluate("(c) => c.toDataURL()"))


def test_a_photo_shows_beside_its_render_and_their_difference(page, scene):
    assert page.title() == "Mine"
    page.keyboard.press("]")
    page.keyboard.press("]")
    assert page.locator("#comparison figure:visible").count() == 3
    assert page.locator("#photo-held-out").is_visible()
    expected = rendered(MODEL, scene.views[1].camera)
    assert psnr(pane(page, "render"), expected) > 40
    assert np.abs(pane(page, "photo").astype(int) - GREY).max() <= 1
    assert psnr(pane(page, "difference"), (4 * np.abs(expected - GREY)).clip(0, 255)) > 30

    for name in ("Photo", "Render"):
        page.keyboard.press("\\")
        assert page.locator("#comparison figcaption:visible").all_text_contents() == [name]
    drag(page, (300, 200), (340, 200))
    assert settle(page).locator("#comparison").is_hidden()
    page.get_by_role("button", name="Photos").click()
    assert page.locator("#photo-name").inner_text() == "1.png"


def test_held_out_cameras_are_orange(page, scene):
    page.evaluate("app.stage.rig.zoom(3); app.stage.rig.arrive()")
    click(page, "#frusta")
    script = "(c) => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    pixels = np.reshape(settle(page).locator("#overlay").evaluate(script), (48, 64, 4))
    places = in_view(camera_of(page), [view.camera.position.tolist() for view in scene.views])
    orange = np.argwhere(pixels[..., 0] > pixels[..., 2])[:, ::-1] * 10
    nearest = np.linalg.norm(orange[:, None] - places[:, :2], axis=2).argmin(1)
    assert set(nearest) == {1} and (pixels[..., 2] > pixels[..., 0]).any()
    assert page.locator("#camera option").nth(2).text_content() == "1.png (held out)"
