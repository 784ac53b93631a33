"""Each control of the server view, in one page."""

import math
import re
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.errors import log
from splatkit.exporting.path_file import read_path_file
from splatkit.methods.drawing import SplatRenderer, renderer_for
from splatkit.scenes import load_scene
from splatkit.viewer import export_button
from splatkit.viewer.photos import compared
from splatkit.viewer.tab import _LONGEST_SIDES, Tab
from tests.viewer.serving import (
    canvas_pixels,
    choose,
    chosen,
    fact,
    pause,
    pixels_of,
    press,
    psnr,
    showing,
    unfold,
    until,
)

NAME = "<img src=x onerror=alert(1)> **run**"
# They would cover most of so small a canvas.
SEE_THROUGH_NOTICES = "[role=alert] {opacity: 0 !important; pointer-events: none !important}"


class Session:
    """`drawn` lists the cameras of the pictures sent; `width` is that of a sharp picture."""

    def __init__(self, run, scene):
        self.run, self.scene, self.model, self.drawn = run, scene, splatkit.load(run), []

    def after(self, action, condition=lambda camera: True):
        """The first sharp picture's camera, of those that follow `action` and meet `condition`."""
        start = len(self.drawn)
        action()
        return until(
            lambda: [c for c in self.drawn[start:] if c.width == self.width and condition(c)]
        )[0]

    def reset(self):
        press(self.page, "Reset")
        until(lambda: is_at(self.drawn[-1], self.home) and self.drawn[-1].width == self.width)

    def screenshot(self):
        with self.page.expect_download() as download:
            press(self.page, "Screenshot")
        return pixels_of(download.value.path().read_bytes())

    def click(self, x, y):
        box = self.page.locator("canvas").first.bounding_box()
        self.page.mouse.click(box["x"] + x, box["y"] + y)

    def drag(self, across):
        self.page.mouse.move(150, 200)
        self.page.mouse.down()
        self.page.mouse.move(150 + across, 200, steps=2)
        self.page.mouse.up()


def is_at(camera, other):
    return torch.allclose(camera.world_to_camera, other.world_to_camera.double(), atol=2e-3)


@pytest.fixture(scope="module")
def shared(tiny_run, tiny_scene, tmp_path_factory, open_lasting_page):
    run = shutil.copytree(tiny_run, tmp_path_factory.mktemp("viewed") / NAME)
    model = splatkit.load(run)
    model.sh_rest[:, :3] = 0.2  # The run is too short to learn any.
    splatkit.save(model, run / "model.safetensors")
    session, send = Session(run, load_scene(tiny_scene)), Tab.send

    def noting(tab, picture, wish, need):
        send(tab, picture, wish, need)
        session.drawn.append(tab._stage.camera(wish.viewpoint, *picture.depth.shape[::-1]))

    with (
        pytest.MonkeyPatch.context() as patch,
        showing(run, scene=session.scene) as url,
    ):
        patch.setattr(Tab, "send", noting)
        session.page = page = open_lasting_page(f"{url}server/", webgpu=False, height=300)
        page.get_by_text("Field of view").wait_for()
        page.add_style_tag(content=SEE_THROUGH_NOTICES)
        canvas = page.locator("canvas").first
        until(lambda: session.drawn and session.drawn[-1].width == canvas.bounding_box()["width"])
        session.home = session.drawn[-1]
        session.width = session.home.width
        yield session
        page.close()


@pytest.fixture
def session(shared, open_lasting_page):
    shared.reset()
    yield shared
    open_lasting_page.check()


def test_the_page_shows_what_render_draws(session):
    expected = renderer_for(session.model).draw(session.home).as_bytes().numpy()
    assert expected.std() > 20
    until(lambda: psnr(canvas_pixels(session.page), expected) > 35)
    assert np.array_equal(session.screenshot(), expected)


def test_the_name_is_shown_as_text(session):
    assert session.page.title() == f"{NAME} - splatkit"
    assert str(session.run) in session.page.locator(".facts").first.inner_text()


def test_depth_alpha_and_the_extra_views(session):
    frame = splatkit.render(session.model, session.home)
    shown = {}
    for layer in ("Alpha", "Depth", "Base colour", "Centres", "Colour"):
        session.after(lambda layer=layer: choose(session.page, "Show", layer))
        shown[layer] = session.screenshot()
    assert psnr(shown["Alpha"][..., 0], 255 * frame.alpha.numpy()) > 50
    solid = (frame.alpha > 0.9).numpy()
    assert np.corrcoef(shown["Depth"].sum(2)[solid], frame.depth.numpy()[solid])[0, 1] < -0.7
    base = renderer_for(session.model.with_sh_degree(0)).draw(session.home).as_bytes().numpy()
    assert psnr(shown["Base colour"], base) > 50
    assert 0 < shown["Centres"].mean() < shown["Colour"].mean() / 2


def test_moving_draws_small_pictures_and_then_a_sharp_one(session):
    start = len(session.drawn)
    session.after(lambda: session.drag(60), lambda camera: not is_at(camera, session.home))
    assert min(camera.width for camera in session.drawn[start:]) < session.width


def test_keys_fly(session):
    forward, start = session.home.world_to_camera[2, :3], session.home.position
    session.after(
        lambda: session.page.keyboard.press("w", delay=300),
        lambda camera: (camera.position - start) @ forward > 0.001,
    )


def test_focus_and_field_of_view(session):
    page, home = session.page, session.home
    x, y = home.width // 4, 3 * home.height // 4
    ray = home.K.inverse() @ torch.tensor([x, y, 1.0]).double()
    ray = home.world_to_camera[:3, :3].T @ ray / ray.norm()
    page.keyboard.down("Shift")
    session.after(
        lambda: session.click(x, y), lambda camera: camera.world_to_camera[2, :3] @ ray > 0.9999
    )
    page.keyboard.up("Shift")
    focal = home.height / 2 / math.tan(math.radians(45))
    box = page.get_by_role("textbox").first
    session.after(lambda: box.fill("90"), lambda camera: abs(camera.K[1, 1] - focal) < 0.01)


def test_resolution_caps_the_picture(session, monkeypatch):
    monkeypatch.setitem(_LONGEST_SIDES, "Low (960)", 96)
    choose(session.page, "Resolution", "Low (960)")
    until(lambda: max(session.drawn[-1].width, session.drawn[-1].height) == 96)
    session.after(lambda: choose(session.page, "Resolution", "Medium (1920)"))


def test_cameras_show_their_photos_and_can_be_looked_through(session):
    page, view = session.page, session.scene.views[5]
    choose(page, "Compare", "Off")
    box = page.get_by_role("checkbox", name="Show cameras")
    box.dispatch_event("click")
    page.wait_for_function(
        """count => Object.values(__viserSceneTree.getState())
            .filter(node => node?.message.props?._image_data).length === count""",
        arg=len(session.scene.views),
    )
    orange = page.evaluate(
        """Object.values(__viserSceneTree.getState())
            .filter(node => node?.message.props?.color?.join() === "255,140,60")
            .map(node => Number(node.message.name.split("/")[2]))"""
    )
    splits = [view.split for view in session.scene.views]
    assert orange and sorted(orange) == [n for n, split in enumerate(splits) if split == "test"]
    camera = session.after(
        lambda: choose(page, "Look through", view.name), lambda camera: is_at(camera, view.camera)
    )
    # Its own frustum must not be in the way.
    until(
        lambda: (
            psnr(canvas_pixels(page), renderer_for(session.model).draw(camera).as_bytes().numpy())
            > 30
        )
    )
    page.mouse.move(camera.width / 2, camera.height / 2)
    session.after(lambda: page.mouse.wheel(0, 200), lambda camera: not is_at(camera, view.camera))
    until(lambda: chosen(page, "Look through") == "(choose one)")
    session.after(
        lambda: session.click(camera.width / 2 + 3, camera.height / 2 + 9),
        lambda camera: is_at(camera, view.camera),
    )
    until(lambda: chosen(page, "Look through") == view.name)
    box.dispatch_event("click")
    following = session.scene.views[6].camera
    session.after(lambda: press(page, "Next"), lambda camera: is_at(camera, following))


def test_a_photo_is_shown_beside_its_render_and_their_difference(session):
    page = session.page
    view = next(view for view in session.scene.views if view.split == "test")
    photo = 255 * view.image.numpy()
    render = renderer_for(session.model).draw(view.camera).as_bytes().numpy()
    choose(page, "Compare", "Side by side")
    session.after(
        lambda: choose(page, "Look through", view.name), lambda camera: is_at(camera, view.camera)
    )
    score = float(fact(page, "Held-out PSNR").inner_text().split()[0])
    assert score == pytest.approx(psnr(photo, render), abs=0.02)
    for comparison in ("Photo", "Render", "Difference", "Side by side"):
        session.after(lambda comparison=comparison: choose(page, "Compare", comparison))
        size = session.home.width, session.home.height
        expected, _ = compared(renderer_for(session.model), view, comparison, *size)
        until(lambda expected=expected: psnr(canvas_pixels(page), expected) > 30)
    session.reset()
    fact(page, "Held-out PSNR").wait_for(state="detached")
    choose(page, "Compare", "Off")


def test_key_frames_become_a_path_that_render_reads(session):
    page, view = session.page, session.scene.views[2]
    unfold(page, "Camera path")
    page.get_by_role("textbox").nth(1).fill("0.5")
    pause(page)
    page.get_by_role("checkbox", name="Loop").dispatch_event("click")
    choose(page, "Video size", "1280 x 720")
    press(page, "Add key frame")
    session.after(
        lambda: choose(page, "Look through", view.name), lambda camera: is_at(camera, view.camera)
    )
    for name in ("Add key frame 2", "Add key frame 3"):
        press(page, name)
    page.get_by_role("button", name="Add key frame 4").wait_for()
    press(page, "Last")
    page.get_by_role("button", name="Add key frame 3").wait_for()
    press(page, "Save path")
    command = shlex.split(fact(page, "Path saved").inner_text().partition(": ")[2])
    assert command[:4] == ["splatkit", "render", str(session.run), "--path"]
    cameras = read_path_file(Path(command[4]), 0.01).keys
    assert (len(cameras), cameras[0].width) == (30, 1280)
    assert is_at(cameras[0], session.home) and is_at(cameras[15], view.camera)

    session.after(lambda: press(page, "Play"), lambda camera: is_at(camera, cameras[-1]))
    press(page, "All")
    page.get_by_role("button", name="Save path", disabled=True).wait_for()


def test_export_shows_its_progress_writes_a_new_file_and_offers_it(session, monkeypatch):
    page = session.page
    taken = session.run / f"{NAME}-export.spz"
    taken.write_text("somebody's work")
    unfold(page, "Export")
    choose(page, "Format", ".spz")
    may_end, write = threading.Event(), export_button.write_model

    def slowly(*arguments):
        log.warning("Sorting: 3 of 8")
        may_end.wait(60)
        write(*arguments)

    monkeypatch.setattr(export_button, "write_model", slowly)
    press(page, "Export model")
    until(lambda: re.search(r"export-2.spz, for [1-9]\d* s", fact(page, "Writing").inner_text()))
    assert fact(page, "Now").inner_text() == "Sorting: 3 of 8"
    assert page.get_by_role("progressbar").is_visible()
    may_end.set()
    with page.expect_download() as download:
        page.get_by_role("link", name="export-2.spz").dispatch_event("click")
    written = session.run / f"{NAME}-export-2.spz"
    assert download.value.path().read_bytes() == written.read_bytes()
    assert len(splatkit.load(written)) == len(session.model)
    assert taken.read_text() == "somebody's work"
    assert str(written) in fact(page, "Exported").inner_text()
    page.get_by_role("progressbar").wait_for(state="hidden")


def test_a_picture_that_fails_is_reported_and_the_next_is_drawn(session, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(SplatRenderer, "draw", fail)
        choose(session.page, "Show", "Alpha")
        session.page.get_by_text("cannot draw this view (CUDA out of memory)").wait_for()
    assert is_at(session.after(lambda: choose(session.page, "Show", "Colour")), session.home)
