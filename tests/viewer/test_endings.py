"""What the server view says and keeps when a connection, a viewer or a run ends."""

import errno
import json
import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import splatkit
from splatkit.cli import train
from splatkit.cli.main import main
from splatkit.core.files import WriteError
from splatkit.core.transforms import move
from splatkit.methods.drawing import renderer_for
from splatkit.scenes import load_scene
from splatkit.training.saver import Saver
from splatkit.viewer import live
from splatkit.viewer.access import address_of
from splatkit.viewer.server_view import ServerView
from tests.exporting.worlds import GREEN, RED, ball, dots
from tests.viewer.serving import (
    Tunnel,
    canvas_pixels,
    choose,
    chosen,
    fact,
    news,
    press,
    psnr,
    showing,
    unfold,
    until,
)

SMALL = {"width": 600, "height": 160}


@pytest.fixture
def views(monkeypatch):
    """Each server view that is started."""
    started, enter = [], ServerView.__enter__
    monkeypatch.setattr(ServerView, "__enter__", lambda view: started.append(view) or enter(view))
    return started


def opened(open_page, url):
    page = open_page(url, **SMALL)
    page.get_by_text("Field of view").wait_for()
    return page


def shown(view):
    """What the newest tab was sent last, if it is sharp and up to date."""
    tab = view.tabs[-1] if view.tabs else None
    is_done = tab and not tab.is_sending and tab.pacer.need(view.revision, 1e18) is None
    return SimpleNamespace(tab=tab, picture=tab._shown[0], wish=tab._shown[1]) if is_done else None


def test_a_tab_keeps_its_own_view_through_a_reload_and_an_outage(
    open_page, views, tiny_run, tiny_scene
):
    scene = load_scene(tiny_scene)
    name = scene.views[3].name
    with ExitStack() as stack:
        url = stack.enter_context(showing(tiny_run, mode="server", scene=scene))
        with closing(Tunnel(url)) as tunnel:
            page, view = opened(open_page, tunnel.url), views[0]
            choose(page, "Look through", name)
            choose(page, "Compare", "Difference")
            first = until(lambda: (s := shown(view)) and s.wish.comparison == "Difference" and s)

            def is_back(before):
                now = until(lambda: (s := shown(view)) and s.tab is not before.tab and s)
                until(lambda: psnr(canvas_pixels(page), first.picture.rgb) > 25)
                assert chosen(page, "Look through") == name
                assert now.tab.pacer.wanted.viewpoint.looks_like(first.wish.viewpoint)
                return now

            page.reload()
            reloaded = is_back(first)

            tunnel.cut()
            assert "picture is old" in news(page, "does not answer")
            until(lambda: len(tunnel.refused) > 1)
            # Failed websockets make a browser delay later ones, in the end beyond any patience.
            assert not any(b"websocket" in request.lower() for request in tunnel.refused)
            tunnel.lead_to(url)
            page.locator("#news").wait_for(state="detached")
            is_back(reloaded)

            with page.expect_popup() as popup:
                page.evaluate("url => open(url, '', 'noopener,width=600,height=160')", tunnel.url)
            assert chosen(popup.value, "Look through") == "(choose one)"
            assert chosen(page, "Look through") == name
            popup.value.close()

            tunnel.cut()
            tunnel.lead_to(stack.enter_context(showing()))
            news(page, "Open the link that it printed")
            page.close()
    assert all("Failed to load resource" in problem for problem in open_page.problems)
    open_page.problems.clear()


def test_a_path_through_two_models_films_both_and_a_stopped_viewer_says_so(
    open_page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = Path("red ball.ply"), Path("green.ply")
    splatkit.save(ball(500), files[0])
    splatkit.save(move(dots(ball(500).means, 0.09, GREEN), (0, 0, 2)), files[1])
    with showing(*files, mode="server") as url:
        page = opened(open_page, url)
        unfold(page, "Camera path")
        for button in ("Add key frame", "Add key frame 2"):
            press(page, button)
        page.get_by_role("button", name="Save path", disabled=False).dispatch_event("click")
        fact(page, "Path saved").wait_for()
        page.reload()  # Notices are gone, and the command is not.
        unfold(page, "Camera path")
        command = shlex.split(fact(page, "Path saved").inner_text().partition(": ")[2])
    assert news(page, "The viewer was stopped").endswith("splatkit view 'red ball.ply' green.ply")
    assert main([*command[1:-1], "frames", "--frames", "1", "--width", "64"]) == 0
    pixels = np.asarray(Image.open("frames/00000.png")) / 255
    assert all((np.abs(pixels - color).max(2) < 0.05).sum() > 20 for color in (RED, GREEN))


@pytest.fixture
def training(open_page, views, tiny_scene, tmp_path, monkeypatch):
    """`splatkit train --viewer` with a page open. It waits at its first step until `go` is set."""
    run = SimpleNamespace(out=tmp_path / "run", go=threading.Event(), stop=threading.Event())
    urls, between_steps = [], live.LiveView.between_steps

    def waiting(self, progress):
        between_steps(self, progress)
        while not run.go.wait(0.02):
            between_steps(self, progress)

    monkeypatch.setattr(live.LiveView, "between_steps", waiting)
    monkeypatch.setattr(live, "announce", lambda listener: urls.append(address_of(listener)))
    for module in ("signals", "run"):
        requests = contextmanager(lambda: (yield run.stop.is_set))
        monkeypatch.setattr(f"splatkit.training.{module}.stop_requests", requests)
    flags = ["train", "--scene", str(tiny_scene), "--out", str(run.out), "--steps", "40", "--eval"]
    with ThreadPoolExecutor(1) as pool:
        run.task = pool.submit(main, [*flags, "--viewer", "--port", "0", "--device", "cpu"])
        try:
            until(lambda: urls or (run.task.done() and pytest.fail(f"Status {run.task.result()}")))
            run.page, run.view = opened(open_page, urls[0]), views[0]
            yield run
        finally:
            run.stop.set()
            run.go.set()


def test_the_page_goes_on_to_show_the_result_with_its_key_frames(training, monkeypatch):
    page, view = training.page, training.view
    monkeypatch.setattr(train, "_was_typed", lambda: True)
    monkeypatch.setitem(live.GRACE_SECONDS, "open", 1.0)
    unfold(page, "Camera path")
    press(page, "Add key frame")
    page.get_by_role("button", name="Add key frame 2").wait_for()
    training.go.set()
    assert "held-out photos" in fact(page, "Scores").inner_text()
    assert fact(page, "State").inner_text().startswith("Finished")
    assert not page.get_by_role("button", name="Pause").count()

    press(page, "Next")
    choose(page, "Compare", "Off")
    now = until(lambda: (s := shown(view)) and s.tab.photos.name and not s.wish.photo and s)
    camera = view._stage.camera(now.wish.viewpoint, now.wish.width, now.wish.height)
    saved = renderer_for(splatkit.load(training.out)).draw(camera).as_bytes().numpy()
    assert saved.std() > 5 and psnr(now.picture.rgb.astype(float), saved) > 50
    press(page, "Add key frame 2")
    page.get_by_role("button", name="Add key frame 3").wait_for()
    keys = view._key_frames._flight().keys
    assert not training.task.done()
    page.close()
    assert training.task.result(60) == 0

    with ServerView(lambda: renderer_for(splatkit.load(training.out)), [training.out]) as later:
        for kept, key in zip(later._key_frames._flight().keys, keys, strict=True):
            np.testing.assert_allclose(kept.world_to_camera, key.world_to_camera, atol=1e-6)


def test_a_tab_that_was_left_open_does_not_hold_up_a_script(training, monkeypatch):
    monkeypatch.setitem(live.GRACE_SECONDS, "used", 0.3)
    training.go.set()
    assert training.task.result(60) == 0
    assert news(training.page, "Training has finished").endswith(f"splatkit view {training.out}")
    assert json.loads((training.out / "metrics.json").read_text())["steps"] == 40


def test_a_last_save_that_fails_is_not_called_finished(training, monkeypatch):
    def fail(_):
        raise WriteError(training.out, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))

    monkeypatch.setattr(Saver, "_write_model", fail)
    training.go.set()
    assert training.task.result(60) == 2
    assert os.strerror(errno.ENOSPC) in news(training.page, "has failed")
    assert "inished" not in training.page.locator("body").inner_text()


def test_a_run_that_is_stopped_says_how_to_go_on(training):
    assert fact(training.page, "State").inner_text() == "Training"
    training.stop.set()
    training.go.set()
    assert training.task.result(60) == 1
    assert "--resume" in news(training.page, "Stopped and saved")
    assert not fact(training.page, "State").is_visible()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a terminal of its own")
def test_a_typed_command_is_told_from_one_in_a_script(tmp_path):
    asking = "from splatkit.cli.train import _was_typed as typed; print('typed', typed())"
    command = shlex.join([sys.executable, "-c", asking])
    (tmp_path / "job.sh").write_text(f"{command}\ntrue\n")
    ours, theirs = os.openpty()
    shell = ["setsid", "-wc", "sh", "-mc", f"{command}; sh job.sh; true"]
    said = subprocess.check_output(shell, stdin=theirs, stderr=theirs, cwd=tmp_path, text=True)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert said.split() == ["typed", "True", "typed", "False"]
