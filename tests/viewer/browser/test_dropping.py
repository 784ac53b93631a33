"""Files and folders that are dropped on the page, and which way up they stand."""

import shutil

import numpy as np
import pytest

import splatkit
from splatkit.core.transforms import move
from tests.shared_data import shared_path
from tests.viewer.browser.pages import (
    CAMERA,
    FRAMING,
    camera_of,
    click,
    cloud,
    download,
    drop,
    in_view,
    saved,
    up_of,
)


def up_on_screen(page, index, own):
    """How much of an item's direction points to the top of the picture."""
    matrix = np.reshape(page.evaluate(f"app.stage.scene.items[{index}].body.matrix"), (4, 4)).T
    return -camera_of(page).world_to_camera[1, :3].numpy() @ matrix[:3, :3] @ own


def test_other_writers_files_stand_upright_one_after_another(site, visit):
    samples = shared_path("formats/samples").resolve()
    ups = {"scaniverse-camera.v2.spz": 1, "guitar.compressed.ply": -1, "logo-sog-v1": -1}
    page = visit(site.show())
    # Software takes seconds to draw these.
    page.evaluate("() => { app.stage.renderer.draw = async () => {}; }")
    for index, (name, y) in enumerate(ups.items()):
        assert up_on_screen(drop(page, samples / name), index, [0, y, 0]) > 0.9


def test_a_turn_is_one_click_and_is_kept(site, visit, tmp_path):
    file = saved(cloud(90), tmp_path / "a.ply")
    page = drop(visit(site.show()), file)
    start, ups = camera_of(page).position, []
    for _ in range(6):
        page.get_by_role("button", name="Turn").click()
        ups.append(tuple(up_of(page)))
    assert ups[0] == (0, 1, 0) and ups[-1] == (0, -1, 0) and len(set(ups)) == 6
    assert camera_of(page).position == pytest.approx(start)

    for key in "ttf":
        page.keyboard.press(key)
    assert up_of(page) == [0, 0, 1]
    download(page, "Control+s", tmp_path / "clean.ply")
    assert splatkit.load(tmp_path / "clean.ply").up == (0, 0, 1)
    download(page, "#save-page", tmp_path / "a.html")
    link = page.url
    assert up_of(drop(visit(link), file)) == [0, 0, 1]
    assert up_of(drop(visit(link), shutil.copy(file, tmp_path / "b.ply"))) == [0, -1, 0]
    assert up_of(visit((tmp_path / "a.html").as_uri())) == [0, 0, 1]


def test_folders_open_or_say_what_they_lack(site, visit, tmp_path):
    for name in ("run/previews", "sog", "photos", "3dgs/iteration_7", "3dgs/iteration_30"):
        (tmp_path / name).mkdir(parents=True)
    counts = {"run/scene.ply": 40, "run/previews/other.ply": 5, "3dgs/input.ply": 5}
    counts |= {"3dgs/iteration_7/point_cloud.ply": 7, "3dgs/iteration_30/point_cloud.ply": 30}
    for name, count in counts.items():
        saved(cloud(count), tmp_path / name)
    shutil.unpack_archive(saved(cloud(50, 0), tmp_path / "a.sog"), tmp_path / "sog", "zip")
    (tmp_path / "photos/1.jpg").touch()

    page = visit(site.show())
    for name in ("run", "sog", "3dgs", "photos"):
        drop(page, tmp_path / name)
    assert page.locator(".detail").all_text_contents() == [f"{n} Gaussians" for n in (40, 50, 30)]
    assert page.locator(".notice").inner_text().startswith("photos: is a folder without a model")
    assert page.title() == "run"


def test_a_second_file_is_brought_into_view(site, visit, tmp_path):
    first = saved(cloud(90), tmp_path / "a.ply")
    page = visit(site.show(first, framing=FRAMING, cameras={"a.jpg": CAMERA}))
    far = move(cloud(90), [500, 0, 40])
    drop(page, saved(far, tmp_path / "far.ply"))
    x, y, depth = in_view(camera_of(page), far.means.numpy() + far.offset).T
    assert ((depth > 0) & (abs(x - 320) < 320) & (abs(y - 240) < 240)).mean() > 0.95
    assert np.ptp(y) > 200

    for _ in range(2):
        click(page, ".close")
    drop(page, tmp_path / "far.ply")
    assert page.title() == "far" and page.locator("#cameras").get_attribute("hidden") is not None
