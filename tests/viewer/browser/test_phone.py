"""The page on a small touch screen."""

import itertools

import numpy as np
import pytest

from splatkit.raster.spacetime_checks import in_motion
from tests.viewer.browser.pages import FRAMING, choose, click, cloud, saved, settle, touch

BOXES = """(selector) => [...document.querySelectorAll(selector)]
    .filter((each) => each.checkVisibility())
    .map((each) => each.getBoundingClientRect().toJSON())"""


@pytest.fixture(scope="module")
def page(site, open_lasting_page, tmp_path_factory):
    file = saved(in_motion(cloud(600, 0)), tmp_path_factory.mktemp("phone") / "clip.skz")
    url = site.show(file, title="A long title " * 9, framing=FRAMING)
    phone = {"has_touch": True, "is_mobile": True, "device_scale_factor": 0.1}
    page = open_lasting_page(url, webgpu=False, width=375, height=553, **phone)
    page.locator("#play").tap()
    page.locator("#edit").tap()
    return settle(page)


def test_strokes_add_up_and_can_be_taken_back(page):
    def stroke(x):
        touch(page, [(x, 200)], [(x, 240)], [(x, 300)])
        return set(np.flatnonzero(page.evaluate("[...app.stage.scene.stored[0].states]")))

    # The clip stopped at a time that depends on the load, and Chromium drops a tap just after a
    # fast stroke, as one that only ends a fling.
    choose(page, "#time", 0.5)
    click(page, "#brush")
    first, both = stroke(150), stroke(230)
    assert first and first < both
    click(page, "#select-less")
    assert stroke(150) == both - first
    click(page, "#deselect")
    click(page, "#brush")


def test_every_button_of_the_bars_shows_its_name(page):
    for _ in ("viewing", "editing"):
        page.locator("#edit").tap()
        for button in page.locator("nav button:visible, #corner button:visible").all():
            name, whole = button.locator("span").bounding_box(), button.bounding_box()
            assert 10 < name["width"] <= whole["width"] and whole["width"] >= 36


@pytest.mark.parametrize(("button", "card"), [("#share", "#sharing"), ("#crop", "#crop-options")])
def test_nothing_covers_the_panel_or_leaves_the_screen(page, button, card):
    page.evaluate("document.getElementById('panel').hidden = false")
    page.locator(button).tap()
    boxes = page.evaluate(BOXES, "header, #corner, #panel, footer .card")
    assert page.locator("#timeline").is_visible() and page.locator(card).is_visible()
    for box in boxes:
        assert min(box["x"], box["y"]) >= 0 and box["right"] <= 375 and box["bottom"] <= 553
    for a, b in itertools.combinations(boxes, 2):
        sides = (("right", "left"), ("bottom", "top"))
        assert any(a[end] <= b[start] or b[end] <= a[start] for end, start in sides)
