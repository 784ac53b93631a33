"""A page for visitors: how it opens, and what travels in links and saved pages."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core.transforms import merge, move
from splatkit.exporting.options import PageOptions
from splatkit.exporting.page import page_settings
from tests.viewer.browser.pages import (
    CAMERA,
    FRAMING,
    camera_of,
    choose,
    click,
    cloud,
    download,
    drag,
    drop,
    saved,
    settle,
    shows,
)

TITLE = '[1] </script><b>"é" & #2'
MODEL = cloud(200)
BLUE = replace(MODEL, background=(0.2, 0.4, 0.8))


def manifest_of(path):
    return json.loads(re.findall('id="manifest">({.*?)</script>', path.read_text("utf-8"))[-1])


def is_at(page, camera):
    return torch.allclose(camera_of(page).world_to_camera, camera.world_to_camera, atol=1e-3)


@pytest.fixture
def page(site, visit, tmp_path):
    file = saved(MODEL, tmp_path / "a.ply")
    photos = {"secret.jpg": "photos/0.jpg"}
    cameras = {"secret.jpg": CAMERA}
    return visit(site.show(file, framing=FRAMING, cameras=cameras, photos=photos, server="server/"))


def test_it_opens_for_viewing_and_editing_is_one_click_away(page):
    page.set_viewport_size({"width": 1280, "height": 720})
    page.reload()
    settle(page)
    assert all(page.locator(each).is_hidden() for each in ("#panel", "#brush", "#save", "#count"))
    page.get_by_role("button", name="Edit").click()
    assert all(page.locator(each).is_visible() for each in ("#brush", "#save", "#count"))
    page.set_viewport_size({"width": 640, "height": 480})


def test_title_background_and_start_view_travel(page, visit, tmp_path):
    drag(page, (300, 200), (390, 230))
    page.keyboard.press("c")
    page.get_by_role("button", name="Share").click()
    page.get_by_label("Title").clear()
    page.get_by_label("Title").press_sequentially(TITLE)
    choose(page, "#background", "#3366cc")
    chosen = camera_of(page)
    download(page, "#save-page", file := tmp_path / "saved.html")

    for url in (page.url, file.as_uri()):
        page = visit(url)
        assert page.title() == page.locator("h1").text_content() == TITLE
        assert is_at(page, chosen) and shows(page, BLUE, 40)
        drag(page, (300, 200), (200, 200))
        page.keyboard.press("f")
        assert is_at(page, chosen)
    assert not re.search("secret|photos/0", file.read_text("utf-8"))
    assert page.locator("#photos").is_hidden() and not manifest_of(file)["server"]

    download(page, "#save-page", again := tmp_path / "again.html")
    assert again.stat().st_size == pytest.approx(file.stat().st_size, abs=200)


def test_a_saved_page_has_the_models_on_screen_where_they_stand(page, visit, tmp_path):
    other = cloud(60, seed=3)
    drop(page, saved(cloud(70), tmp_path / "private.ply"))
    click(page, ".visible")
    drop(page, saved(other, tmp_path / "other.ply"))
    choose(page, "[aria-label='Position x']", 0.5)
    download(page, "#save-page", file := tmp_path / "saved.html")
    assert [each["name"] for each in manifest_of(file)["files"]] == ["a.ply", "other.ply"]
    assert shows(visit(file.as_uri()), merge([MODEL, move(other, [0.5, 0, 0])]), 40)


def test_a_links_bad_setting_costs_no_other(page, visit):
    page = visit(page.url.partition("#")[0] + "#background=[1,null]&title=Kept&placements=7x")
    assert page.title() == "Kept" and shows(page, MODEL)
    assert page.locator(".notice").count() == 2


def test_flags_choose_the_same(page, visit, tmp_path):
    drag(page, (300, 200), (390, 230))
    chosen, out = camera_of(page), tmp_path / "flags.html"
    flags = ["--title", TITLE, "--background", "0.2", "0.4", "0.8", "--start-view", page.url]
    assert main(["export", str(tmp_path / "a.ply"), str(out), "--steps", "0", *flags]) == 0
    page = visit(out.as_uri())
    assert page.title() == TITLE and is_at(page, chosen) and shows(page, BLUE, 30)


def test_a_photos_name_is_a_start_view():
    view = page_settings(PageOptions(start_view="a.jpg"), FRAMING, {"a.jpg": CAMERA})["framing"]
    assert view["position"] == pytest.approx(CAMERA.position.tolist())
    assert np.abs(view["target"]).max() < 1e-6 and view["fieldOfView"] == pytest.approx(45)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.html", {"start_view": "b.jpg"}, "names no view and no photo"),
        ("a.html", {"start_view": "x#view=1,1,1,1,1,1,0,0,1,45,0"}, "names no view"),
        ("a.html", {"background": (255, 255, 255)}, "from 0 to 1"),
        ("a.ply", {"title": "A"}, "is no page, which --title is for"),
    ],
)
def test_bad_flags_are_refused(name, options, message, tmp_path):
    with pytest.raises(splatkit.InputError, match=message):
        splatkit.export(MODEL, tmp_path / name, **options)
