"""Cleaning work reaches the saved file, as it is on screen."""

import shutil

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.clip import instant
from splatkit.core.transforms import move
from splatkit.raster.spacetime_checks import in_motion
from tests.methods.dynamic.models import with_masks
from tests.methods.elastic.models import made_elastic
from tests.viewer.browser.pages import (
    FRAMING,
    camera_of,
    choose,
    click,
    cloud,
    download,
    drag,
    drop,
    in_view,
    saved,
    settle,
    shows,
)


def select_left(page, edge=320):
    if page.locator("#rectangle").get_attribute("aria-pressed") != "true":
        page.keyboard.press("r")
    drag(page, (2, 70), (edge, 300), (edge, 479))
    return int(page.locator("#selected").text_content().split()[0].replace(",", ""))


def delete_left(page, edge=320):
    count = select_left(page, edge)
    page.keyboard.press("Delete")
    return count


def save(page, path):
    download(page, "Control+s", path)
    return splatkit.load(path, device="cpu")


def is_unsaved(page):
    return page.evaluate("app.stage.scene.items.some((item) => app.saving.isUnsaved(item))")


def test_saving_needs_no_server(site, visit, tmp_path):
    page = visit(site.show(saved(cloud(200), tmp_path / "a.ply"), framing=FRAMING))
    deleted = delete_left(page)
    page.context.set_offline(True)
    kept = save(page, tmp_path / "clean.ply")
    download(page, "#save-page", tmp_path / "a.html")
    page.context.set_offline(False)
    assert len(kept) == 200 - deleted < 150 and shows(page, kept)
    assert shows(visit((tmp_path / "a.html").as_uri()), kept, 40)


@pytest.mark.parametrize("is_folder", [False, True])
def test_saving_needs_no_dropped_file(site, visit, tmp_path, is_folder):
    path = saved(cloud(200, 0), tmp_path / "a.sog")
    if is_folder:
        shutil.unpack_archive(path, path := tmp_path / "a", "zip")
    page = drop(visit(site.show()), path)
    path.rename(tmp_path / "renamed")
    deleted = delete_left(page)
    assert download(page, "Control+s", tmp_path / "clean.ply") == "a-clean.ply"
    assert len(splatkit.load(tmp_path / "clean.ply")) == 200 - deleted < 200


def test_a_clip_is_cleaned_as_it_shows_and_saved_as_a_clip(site, visit, tmp_path):
    file = saved(with_masks(in_motion(cloud(400))), tmp_path / "clip.skz")
    page, model = visit_paused(site, visit, file), splatkit.load(file, device="cpu")
    choose(page, "#time", 0.7)
    deleted = delete_left(settle(page))
    assert download(page, "Control+s", tmp_path / "clean.skz") == "clip-clean.skz"
    kept = splatkit.load(tmp_path / "clean.skz", device="cpu")
    assert len(kept) == 400 - deleted < 380 and kept.method == model.method
    x, y, _ = in_view(camera_of(page), instant(kept, 0.7).means).T
    assert not ((x > 3) & (x < 319) & (y > 71) & (y < 478)).any()
    rows = torch.tensor(page.evaluate("[...app.stage.scene.stored[0].states]")[:400]) == 0
    assert all(torch.equal(kept.extras[name], model.extras[name][rows]) for name in model.extras)
    for time in (0.7, 0.2):
        choose(page, "#time", time)
        assert shows(page, kept, 38, time)


def visit_paused(site, visit, file):
    """A playing clip never comes to rest."""
    page = visit(site.show())
    page.evaluate("app.stage.clock.isPlaying = false")
    return drop(page, file)


def test_an_elastic_model_is_counted_and_saved_at_the_size_on_screen(site, visit, tmp_path):
    file = saved(made_elastic(cloud(2000)), tmp_path / "a.skz")
    page, small = visit(site.show(file, framing=FRAMING)), splatkit.load(file, device="cpu").at(0.1)
    choose(page, "#keep", -1)
    x, y, _ = in_view(camera_of(page), small.means).T
    assert (deleted := delete_left(page)) == ((x > 2) & (x < 320) & (y > 70) & (y < 479)).sum()
    kept = save(page, tmp_path / "clean.ply")
    assert page.locator("#count").text_content() == f"{len(kept)} Gaussians"
    assert len(kept) == 200 - deleted and shows(page, kept)

    download(page, "#save-page", tmp_path / "a.html")
    choose(page, "#keep", 0)
    whole = save(page, tmp_path / "whole.ply")
    page = visit((tmp_path / "a.html").as_uri())
    assert page.locator("#kept").text_content() == "10%"
    choose(page, "#keep", 0)
    assert 700 < len(whole) < 1300 and shows(page, whole, 38)


def test_the_crop_box_is_made_anew_for_the_next_model(site, visit, tmp_path):
    page = visit(site.show(saved(cloud(200), tmp_path / "a.ply"), framing=FRAMING))
    page.keyboard.press("c")
    click(page, ".close")
    drop(page, saved(move(cloud(200), [90, 0, 0]), tmp_path / "b.ply"))
    for key in ("Enter", "c", "Enter"):
        page.keyboard.press(key)
    assert 100 < len(save(page, tmp_path / "clean.ply")) < 200


def test_no_empty_model_is_made_or_saved(site, visit, tmp_path):
    page = visit(site.show(saved(cloud(200), tmp_path / "a.ply"), framing=FRAMING))
    page.keyboard.press("c")
    page.evaluate("app.crop.centre = [50, 0, 0]")
    page.keyboard.press("Enter")
    assert page.locator("#count").text_content() == "200 Gaussians"
    assert "Nothing is inside the box" in page.locator(".note").inner_text()
    for key in ("r", "i", "Delete", "Control+s"):
        page.keyboard.press(key)
    assert "has nothing left to save" in page.locator(".notice").inner_text()


def test_the_visible_model_is_saved_and_no_work_is_forgotten(site, visit, tmp_path):
    files = [saved(cloud(count), tmp_path / f"{count}.ply") for count in (100, 200)]
    page = visit(site.show(*files, framing=FRAMING))
    page.locator(".visible").first.dispatch_event("click")
    assert download(page, "Control+s", tmp_path / "clean.ply") == "200-clean.ply"
    delete_left(page)
    for index in (0, 1):
        page.locator(".visible").nth(index).dispatch_event("click")
    assert download(page, "Control+s", tmp_path / "clean.ply") == "100-clean.ply"
    page.get_by_text("200.ply is hidden, so it was not saved.").wait_for()
    assert is_unsaved(page)


def test_other_deletions_of_the_same_count_are_unsaved(site, visit, tmp_path):
    page = visit(site.show(saved(cloud(200), tmp_path / "a.ply"), framing=FRAMING))
    script = """(sign) => {
        const identity = app.stage.scene.stored[0].matrix;
        let left = 10;
        app.edits.select(identity, (x) => sign * x > 0 && left-- > 0, "set");
        app.edits.deleteSelection();
    }"""
    page.evaluate(script, 1)
    first = save(page, tmp_path / "clean.ply")
    assert not is_unsaved(page)
    page.keyboard.press("Control+z")
    page.evaluate(script, -1)
    assert is_unsaved(page)
    assert not np.array_equal(save(page, tmp_path / "clean.ply").means, first.means)
