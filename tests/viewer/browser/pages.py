"""Small scenes, and ways to look at them through the browser."""

import base64
import math

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.framing import Framing
from splatkit.core.resources import resource_folder
from tests.viewer.serving import pixels_of, psnr

FRAMING = Framing(np.array([0.0, 0, 1]), np.zeros(3), 1.0, np.array([0.0, -1, 0]))
CAMERA = FRAMING.camera(0.1, 96, 64)
STATE = "async () => { window.app = await splatkit; await app.stage.idle(); }"


def cloud(count=600, degree=3, seed=0, **attributes):
    """Overlapping Gaussians of every shape, whose colours depend strongly on the view."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator)

    rest = 0.25 * normal((degree + 1) ** 2 - 1, 3)
    columns = 0.5 * normal(3), 0.7 * normal(3) - 3.2, normal(4), 2 * normal(), normal(3), rest
    return splatkit.Gaussians(*columns, **attributes)


def saved(model, path):
    splatkit.save(model, path)
    return path


def rendered(model, camera=CAMERA):
    return 255 * splatkit.render(model, camera).rgb.detach().clamp(0, 1).numpy()


def node_modules(name):
    folder = resource_folder("viewer") / "node_modules" / name
    if not folder.is_dir():
        pytest.skip("needs `npm ci` in viewer/")
    return folder


def from_data_url(url):
    return pixels_of(base64.b64decode(url.partition(",")[2]))


def view_of(camera):
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    return {
        "worldToCamera": camera.world_to_camera.T.flatten().tolist(),
        **{"fx": fx, "fy": fy, "cx": cx, "cy": cy, "near": camera.near},
        **{"width": camera.width, "height": camera.height},
    }


class Lab:
    """Calls lab.js."""

    def __init__(self, site, page):
        self.site, self.page = site, page

    def call(self, name, argument):
        script = "async ([name, argument]) => (await import('./lab.js'))[name](argument)"
        return self.page.evaluate(script, [name, argument])

    def draw(self, *files, camera=CAMERA, background=(0, 0, 0), **options):
        urls = [file if isinstance(file, str) else self.site.add(file) for file in files]
        frame = {"urls": urls, "view": view_of(camera), "background": list(background)}
        return from_data_url(self.call("draw", frame | options))

    def error_of(self, path):
        return self.call("errorOf", self.site.add(path))


def settle(page):
    page.evaluate(STATE)
    return page


def camera_of(page):
    """Where the page's camera is, once it has come to rest."""
    return camera_from(settle(page).evaluate("app.stage.view"))


def camera_from(view):
    K = [[view["fx"], 0, view["cx"]], [0, view["fy"], view["cy"]], [0, 0, 1]]
    pose = np.reshape(view["worldToCamera"], (4, 4)).T
    return splatkit.Camera(pose, K, view["width"], view["height"], near=view["near"])


def picture_of(page):
    script = (
        "async () => new Uint8Array(await (await app.stage.screenshot()).arrayBuffer()).toBase64()"
    )
    return pixels_of(base64.b64decode(settle(page).evaluate(script)))


def degrees_between(first, second):
    first, second = (torch.as_tensor(vector).numpy() for vector in (first, second))
    cosine = np.dot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)
    return math.degrees(math.acos(np.clip(cosine, -1, 1)))


def open_files(page, *files):
    page.locator("#chooser").set_input_files(list(files))
    page.locator(".job").wait_for(state="detached")


def drag(page, *points, button="left", key=None):
    page.mouse.move(*points[0])
    if key:
        page.keyboard.down(key)
    page.mouse.down(button=button)
    for point in points[1:]:
        page.mouse.move(*point)
    page.mouse.up(button=button)
    if key:
        page.keyboard.up(key)


def click(page, selector):
    page.locator(selector).last.dispatch_event("click")


def choose(page, selector, value):
    script = """(field, value) => {
        field.value = value;
        for (const type of ["input", "change"]) field.dispatchEvent(new Event(type));
    }"""
    page.locator(selector).last.evaluate(script, str(value))


def in_view(camera, points):
    """Pixel x and y, and depth."""
    pose = camera.world_to_camera.numpy()
    seen = (np.asarray(points, float) @ pose[:3, :3].T + pose[:3, 3]) @ camera.K.numpy().T
    return np.concatenate([seen[..., :2] / seen[..., 2:], seen[..., 2:]], -1)


def shows(page, model, decibels=45, time=None):
    picture = picture_of(page)
    camera = camera_of(page).resized(picture.shape[1], picture.shape[0]).replace(time=time)
    return psnr(picture, rendered(model, camera)) > decibels


def download(page, key, path):
    """`key` may be a button's selector."""
    with page.expect_download() as started:
        click(page, key) if key.startswith("#") else page.keyboard.press(key)
    started.value.save_as(path)
    return started.value.suggested_filename


def drop(page, *paths):
    """As from a file manager, folders too. Returns once they are open or refused."""
    outcomes = "document.querySelectorAll('#items li, .notice').length"
    before, session = page.evaluate(outcomes), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 50, "y": 99, "data": data})
    page.wait_for_function(f"() => {outcomes} > {before} && !document.querySelector('.job')")
    return settle(page)


def touch(page, *moments):
    """Each moment lists where the fingers are."""
    session = page.context.new_cdp_session(page)
    for index, fingers in enumerate([*moments, []]):
        kind = "touchStart" if index == 0 else "touchMove" if fingers else "touchEnd"
        points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def up_of(page):
    return settle(page).evaluate("app.stage.rig.up")
