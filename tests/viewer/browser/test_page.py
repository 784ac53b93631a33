"""The page, through the mouse, the keys and the touch screen."""

import numpy as np
import pytest
import torch
import trimesh

import splatkit
from splatkit.core import transforms
from tests.viewer.browser.pages import (
    FRAMING,
    camera_of,
    choose,
    click,
    cloud,
    degrees_between,
    download,
    drag,
    in_view,
    open_files,
    picture_of,
    rendered,
    saved,
    settle,
    shows,
    touch,
)
from tests.viewer.serving import pixels_of, psnr

MODEL = cloud(300)
NAME = "<b onmouseover=x>a & é.ply"
ROLL = trimesh.transformations.rotation_matrix(0.3, [0, 0, 1])
SIDE = FRAMING.camera(0.3, 96, 72)
ABOVE = [[0, 1, 0, 0.1], [1, 0, 0, 0], [0, 0, -1, 3]]
CAMERAS = {
    "<i>rolled</i>.jpg": SIDE.replace(world_to_camera=ROLL @ SIDE.world_to_camera.numpy()),
    "above.jpg": SIDE.replace(world_to_camera=ABOVE),
}


@pytest.fixture(scope="module")
def lasting_page(site, open_lasting_page, tmp_path_factory):
    path = saved(MODEL, tmp_path_factory.mktemp("page") / "model.ply")
    url = site.show(path, title=NAME, framing=FRAMING, cameras=CAMERAS)
    return settle(open_lasting_page(url, device_scale_factor=0.2, has_touch=True))


@pytest.fixture
def page(lasting_page, open_lasting_page):
    """At the first view, with nothing edited."""
    yield lasting_page
    assert not lasting_page.locator(".notice").all_inner_texts()
    open_lasting_page.check()
    lasting_page.evaluate("""() => {
        while (app.edits.done.length) app.edits.undo();
        for (const item of app.stage.scene.items.slice(1)) app.stage.remove(item);
        document.activeElement.blur();
        document.getElementById("orbit").click();
        app.navigation.startAt(app.navigation.unturned);
    }""")


def origin_of(page):
    return in_view(camera_of(page), np.zeros(3))


def states_of(page):
    return np.array(page.evaluate("[...app.stage.scene.stored[0].states]"))[: len(MODEL)]


def test_it_opens_at_the_given_view_and_says_what_it_shows(page):
    first = FRAMING.camera(0, 128, 96)
    assert psnr(picture_of(page), rendered(MODEL, first)) > 45
    assert page.title() == page.locator("h1").text_content() == NAME
    assert page.locator("#count").text_content() == "300 Gaussians"
    assert page.locator("#backend").text_content() == "WebGPU"


def test_orbit_pan_and_zoom_by_mouse(page):
    start = camera_of(page)
    drag(page, (300, 200), (400, 220))
    assert origin_of(page) == pytest.approx([320, 240, FRAMING.distance])
    turned = camera_of(page)
    assert turned.position[0] < -0.5 and turned.position[2] > start.position[2]
    assert turned.world_to_camera[0, 2] == pytest.approx(0)
    assert float(page.locator("#fps").text_content().removesuffix(" FPS")) > 0

    drag(page, (300, 200), (340, 170), button="right")
    assert origin_of(page) == pytest.approx([360, 210, FRAMING.distance])
    page.mouse.wheel(0, -60)
    page.wait_for_function("() => app.stage.rig.goal.distance < app.stage.rig.sceneSize")
    assert origin_of(page)[2] < 0.95 * FRAMING.distance
    page.keyboard.press("f")
    torch.testing.assert_close(camera_of(page).world_to_camera, start.world_to_camera)


def test_flying(page):
    start = camera_of(page)
    page.keyboard.press("v")
    drag(page, (300, 200), (400, 200))
    turned = camera_of(page)
    torch.testing.assert_close(turned.position, start.position)
    assert origin_of(page)[0] < 250

    right, down, forward = turned.world_to_camera[:3, :3]
    for key, direction in {"w": forward, "a": -right, "e": -down, "ArrowUp": None}.items():
        before = camera_of(page)
        page.keyboard.down(key)
        page.evaluate("new Promise((done) => app.stage.addEventListener('frame', done))")
        page.evaluate("new Promise((done) => app.stage.addEventListener('frame', done))")
        page.keyboard.up(key)
        after = camera_of(page)
        if direction is None:
            assert after.world_to_camera[2, 2] > before.world_to_camera[2, 2]
        else:
            assert degrees_between(after.position - before.position, direction) < 0.1


def test_touch(page):
    touch(page, [(200, 200)], [(300, 200)])
    assert camera_of(page).position[0] < -0.5
    touch(page, [(280, 240), (360, 240)], [(240, 240), (400, 240)])
    assert origin_of(page)[2] == pytest.approx(FRAMING.distance / 2)
    before = origin_of(page)
    touch(page, [(200, 200), (400, 200)], [(200, 240), (400, 240)])
    assert origin_of(page) - before == pytest.approx([0, 40, 0], abs=1)


def test_a_double_click_focuses_on_what_is_drawn_there(page):
    camera = camera_of(page)
    frame = splatkit.render(MODEL, camera)
    solid = (frame.alpha.squeeze() > 0.97).nonzero()
    y, x = solid[(solid - torch.tensor([180, 380])).abs().sum(1).argmin()].tolist()
    page.evaluate("new Promise((done) => setTimeout(done, 800))")  # Past the last touch.
    page.mouse.dblclick(x, y)
    target = in_view(camera, settle(page).evaluate("app.stage.rig.goal.target"))
    assert target[:2] == pytest.approx([x, y], abs=0.5)
    assert target[2] == pytest.approx(frame.depth[y, x].item(), abs=0.2)
    torch.testing.assert_close(camera_of(page).position, camera.position)


def test_training_cameras(page):
    assert page.locator("#camera option").all_text_contents()[1:] == list(CAMERAS)
    rolled, above = CAMERAS.values()
    for key, camera in (("]", rolled), ("]", above), ("[", rolled)):
        page.keyboard.press(key)
        found = camera_of(page).resized(96, 72)
        torch.testing.assert_close(found.world_to_camera, camera.world_to_camera)
        torch.testing.assert_close(found.K, camera.K)
    choose(page, "#camera", 1)
    drag(page, (300, 200), (301, 200))
    assert degrees_between(camera_of(page).world_to_camera[0, :3], ABOVE[0][:3]) < 1

    page.evaluate("app.stage.rig.zoom(4)")
    click(page, "#frusta")
    ink = "(c) => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    assert settle(page).locator("#overlay").evaluate(ink)
    click(page, "#frusta")


def test_the_url_keeps_the_view(page, open_page):
    drag(page, (300, 200), (380, 150))
    drag(page, (300, 200), (320, 210), button="right")
    expected = camera_of(page).world_to_camera
    other = open_page(page.url.replace("/#", "/?renderer=webgl#"), device_scale_factor=0.1)
    torch.testing.assert_close(camera_of(other).world_to_camera, expected, atol=1e-3, rtol=0)
    assert other.locator("#backend").text_content() == "WebGL2"
    other.evaluate("location.hash = '#view=1,1,1,1,1,1,0,0,0,x,NaN'")
    torch.testing.assert_close(camera_of(other).world_to_camera, expected, atol=1e-3, rtol=0)


def test_screenshot_and_display_settings(page, tmp_path):
    settings = {"#sh-degree": 0, "#background": "#3366cc", "#field-of-view": 70, "#up": "+x"}
    for selector, value in (settings | {"#splat-scale": 0.5}).items():
        choose(page, selector, value)
    camera = camera_of(page)
    assert camera.K[0, 0] == pytest.approx(240 / np.tan(np.radians(35)))
    assert camera.world_to_camera[0, 0] == pytest.approx(0) and camera.world_to_camera[1, 0] < 0
    assert download(page, "p", tmp_path / "shot.png") == "model.png"
    model = MODEL.with_sh_degree(0)
    model.background, model.log_scales = (0.2, 0.4, 0.8), model.log_scales + np.log(0.5)
    expected = rendered(model, camera.resized(128, 96))
    assert psnr(pixels_of((tmp_path / "shot.png").read_bytes()), expected) > 45
    choose(page, "#resolution", "half")
    assert settle(page).evaluate("app.stage.canvas.width") == 64
    usual = {"#sh-degree": 3, "#background": "#000000", "#splat-scale": 1, "#resolution": "auto"}
    for selector, value in usual.items():
        choose(page, selector, value)


def test_the_panel_and_the_help_open_and_close(page):
    for opening, closing, selector in (("m", "m", "#panel"), ("?", "Escape", "#keys")):
        page.keyboard.press(opening)
        assert page.locator(selector).is_visible()
        page.keyboard.press(closing)
        assert page.locator(selector).is_hidden()


def test_select_delete_undo_and_save(page, tmp_path):
    x, y, _ = in_view(camera_of(page), MODEL.means).T
    page.keyboard.press("r")
    drag(page, (200, 120), (330, 300))
    drag(page, (330, 120), (400, 200), key="Shift")
    drag(page, (200, 260), (330, 300), key="Control")
    chosen = (x > 200) & (y > 120) & (((x < 330) & (y < 260)) | ((x < 400) & (y < 200)))
    assert np.array_equal(states_of(page), chosen) and chosen.sum() > 30
    assert page.locator("#selected").text_content() == f"{chosen.sum()} Gaussians selected"
    assert not shows(page, MODEL)

    page.keyboard.press("Delete")
    kept = MODEL[torch.from_numpy(~chosen)]
    assert shows(page, kept) and page.locator("#count").text_content() == f"{len(kept)} Gaussians"
    page.keyboard.press("Control+z")
    assert np.array_equal(states_of(page), chosen)
    page.keyboard.press("Control+Shift+z")
    assert download(page, "Control+s", tmp_path / "clean.ply") == "model-clean.ply"
    for name, column in splatkit.load(tmp_path / "clean.ply", device="cpu").columns().items():
        assert torch.equal(
            column, splatkit.load(saved(kept, tmp_path / "k.ply")).columns()[name].cpu()
        )


def test_lasso_brush_and_inversion(page):
    x, y, _ = in_view(camera_of(page), MODEL.means).T
    page.keyboard.press("l")
    drag(page, (200, 100), (440, 100), (200, 340))
    beyond = np.max([200 - x, 100 - y, x + y - 540], 0)
    clear = np.abs(beyond) > 1.5
    assert np.array_equal(states_of(page)[clear], beyond[clear] < 0)
    page.keyboard.press("b")
    choose(page, "#brush-size", 120)
    drag(page, (320, 240))
    page.keyboard.press("i")
    beyond = np.hypot(x - 320, y - 240) - 60
    clear = np.abs(beyond) > 1.5
    assert np.array_equal(states_of(page)[clear], beyond[clear] > 0)
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    assert not states_of(page).any()


def test_crop(page):
    page.keyboard.press("c")
    half = page.evaluate("app.crop.halves[0]")
    drag(page, *in_view(camera_of(page), [[half, 0, 0], [0.1, 0, 0]])[:, :2])
    inside = (MODEL.means.abs().amax(1) < half) & (MODEL.means[:, 0] < 0.1)
    assert not shows(page, MODEL) and not states_of(page).any()
    page.keyboard.press("Enter")
    assert np.array_equal(states_of(page) == 0, inside) and shows(page, MODEL[inside])
    click(page, "#undo")
    assert shows(page, MODEL)


def test_a_dropped_model_is_added_moved_hidden_and_closed(page, tmp_path):
    other = cloud(100, seed=5)
    script = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(bytes)], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [NAME, list(saved(other, tmp_path / "other.ply").read_bytes())])
    page.get_by_text("400 Gaussians").wait_for(state="attached")
    assert page.locator(".name").all_text_contents() == ["model.ply", NAME]
    choose(page, "[aria-label='Position x']", 0.5)
    choose(page, "[aria-label='Degrees about z']", 90)
    matrix = np.array([[0, -1, 0, 0.5], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    assert shows(page, transforms.merge([MODEL, transforms.transform(other, matrix)]))
    click(page, ".visible")
    assert shows(page, MODEL)
    click(page, ".close")
    assert page.locator(".name").all_text_contents() == ["model.ply"]


def test_a_mesh_is_stood_upright_at_the_focus(page, tmp_path):
    trimesh.creation.box([1, 6, 1]).apply_translation([9, 9, 9]).export(tmp_path / "post.glb")
    open_files(page, tmp_path / "post.glb")
    assert page.locator(".detail").last.text_content() == "12 triangles"
    assert in_view(camera_of(page), [9, 9, 9])[:2] == pytest.approx([320, 240])
    page.keyboard.press("f")
    click(page, ".stand")
    page.wait_for_function("() => app.stage.scene.items[1].size < 1")
    matrix = np.reshape(page.evaluate("app.stage.scene.meshes[0].matrix"), (4, 4)).T
    foot, head = (matrix @ [9, y, 9, 1] for y in (6, 12))
    assert foot[:3] == pytest.approx([0, 0, 0]) and degrees_between(head[:3], FRAMING.up) < 0.01
    assert not shows(page, MODEL)
    click(page, ".frame")
    page.wait_for_function("() => app.stage.rig.goal.target[2] > 0")
    assert in_view(camera_of(page), head[:3] / 2)[:2] == pytest.approx([320, 240])
    page.locator(".visible").first.dispatch_event("click")
    page.mouse.dblclick(322, 200)
    target = settle(page).evaluate("app.stage.rig.goal.target")
    page.locator(".visible").first.dispatch_event("click")
    # The side of the post that faces the camera.
    hit, eye = (np.linalg.inv(matrix) @ [*at, 1] for at in (target, camera_of(page).position))
    assert hit[2] == pytest.approx(9 + 0.5 * np.sign(eye[2] - 9))


def test_a_broken_file_gets_a_message_and_the_scene_stays(page, tmp_path):
    content = saved(MODEL, tmp_path / "whole.ply").read_bytes()
    open_files(page, {"name": NAME, "mimeType": "text/plain", "buffer": content[:5000]})
    notice = f"{NAME}: is damaged (it ends early). Download or export it again."
    assert page.get_by_role("alert").inner_text().strip() == notice
    click(page, ".dismiss")
    assert shows(page, MODEL)


def test_an_onnx_model_without_the_runtime_names_the_command(page, open_lasting_page):
    open_files(page, {"name": "wave.onnx", "mimeType": "text/plain", "buffer": b"."})
    assert page.locator(".notice code").text_content() == "splatkit fetch onnx"
    click(page, ".dismiss")
    assert "404" in open_lasting_page.problems.pop()
