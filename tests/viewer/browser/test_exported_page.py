"""`splatkit export MODEL scene.html`, opened from disk."""

import json

import splatkit
from splatkit.cli.main import main
from splatkit.exporting import page as page_module
from splatkit.exporting.page import write_page
from tests.viewer.browser.pages import CAMERA, camera_of, cloud, picture_of, rendered, saved
from tests.viewer.serving import psnr


def test_the_command_writes_a_page_that_works_offline(open_page, tmp_path, capsys):
    model, out = cloud(200, background=(0.2, 0.4, 0.8)), tmp_path / "a scene.html"
    source = saved(model, tmp_path / "model.ply")
    assert main(["export", str(source), str(out), "--json", "--steps", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == out.stat().st_size
    page = open_page(out.as_uri(), offline=True, device_scale_factor=0.2)
    assert psnr(picture_of(page), rendered(model, camera_of(page).resized(128, 96))) > 30
    assert page.locator("#backend").text_content() == "WebGPU" and page.title() == "a scene"


def test_size_is_that_of_the_page(tmp_path, capsys):
    out = tmp_path / "scene.html"
    command = ["export", str(saved(cloud(), tmp_path / "a.ply")), str(out), "--steps", "0"]
    assert main([*command, "--size", "50kB"]) == 2
    assert "the viewer alone takes" in capsys.readouterr().err and not out.exists()
    assert main(command) == 0
    most = out.stat().st_size - 8000
    assert main([*command, "--size", f"{most}B"]) == 0
    assert 0.95 * most < out.stat().st_size <= most


def test_without_webgpu_it_draws_edits_and_saves(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "_PIECE_BYTES", 3000)
    source, name = saved(cloud(200), tmp_path / "model.spz"), "</script><!--é.jpg"
    model = splatkit.load(source, device="cpu")
    write_page(tmp_path / "scene.html", source, cameras={name: CAMERA})
    url = (tmp_path / "scene.html").as_uri()
    page = open_page(url, webgpu=False, offline=True, device_scale_factor=0.2)
    assert psnr(picture_of(page), rendered(model, camera_of(page).resized(128, 96))) > 45
    assert page.locator("#backend").text_content() == "WebGL2"
    assert page.locator("#camera option").last.text_content() == name

    for key in ("]", "c", "Enter"):
        page.keyboard.press(key)
    with page.expect_download() as started:
        page.keyboard.press("Control+s")
    started.value.save_as(tmp_path / "clean.ply")
    kept = splatkit.load(tmp_path / "clean.ply", device="cpu")
    assert 0 < len(kept) < len(model)
    assert psnr(picture_of(page), rendered(kept, camera_of(page).resized(128, 96))) > 45
