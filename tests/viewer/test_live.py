"""A run that is watched from a browser."""

import dataclasses
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import splatkit
from splatkit.api.launch import start_run
from splatkit.core.survey import Calibration, Survey
from splatkit.formats.survey_file import write_survey
from splatkit.training.signals import Interrupted
from splatkit.viewer import live
from splatkit.viewer.access import LOOPBACK, address_of, listen
from tests.scene_fixtures import metrics_of
from tests.viewer.serving import canvas_pixels, fact, press, psnr, unfold, until


class HeldRun:
    """Waits at step `limit`, with the viewer served as between steps, so that no test races it."""

    def __init__(self, listener):
        self.url, self.step, self.limit, self.stop = address_of(listener), 0, 1, threading.Event()
        self._listener = listener

    def run(self, settings, out):
        with live.LiveViewer(self._listener, LOOPBACK) as self._viewer:
            return start_run(settings, out=out, watchers=[self.watch])

    @contextmanager
    def watch(self, run):
        run = dataclasses.replace(run, should_stop=self.stop.is_set)
        with self._viewer.watch(run) as report:

            def between_steps(progress):
                self.live, self.view = report.__self__, report.__self__.view
                self.step = progress.step
                report(progress)
                while progress.step >= self.limit and not self.stop.is_set():
                    time.sleep(0.01)
                    report(progress)
                if self.stop.is_set():
                    raise Interrupted

            yield between_steps

    def advance_to(self, step):
        self.limit = step
        until(lambda: self.step >= step)


@pytest.fixture
def held(tiny_scene, tmp_path, monkeypatch):
    for name, value in (("_SCORING_SECONDS", 0.1), ("_REFRESH_SHARE", 0.5), ("_PSNR_SHARE", 0.5)):
        monkeypatch.setattr(live, name, value)
    monkeypatch.setitem(live._REFRESH_SECONDS, "cpu", 0.1)
    settings = {"scene": tiny_scene, "eval": True, "steps": 300, "device": "cpu"}
    with listen(LOOPBACK, 0) as listener, ThreadPoolExecutor(1) as pool:
        held = HeldRun(listener)
        held.task = pool.submit(held.run, settings, tmp_path)
        until(lambda: held.step or held.task.done())
        yield held
        held.stop.set()


def test_watching_pausing_and_five_tabs_leave_the_result_as_it_was(
    open_page, held, tiny_run, tmp_path
):
    page = open_page(held.url, height=300)
    page.get_by_text("Field of view").wait_for()

    def picture_of_this_step():
        (tab,) = until(lambda: held.view.tabs)
        until(lambda: tab.pacer.need(held.step, math.inf) is None and not tab.is_sending)
        until(lambda: psnr(canvas_pixels(page), tab._shown[0].rgb) > 35)
        return tab._shown[0].rgb.astype(float)

    early = picture_of_this_step()
    held.advance_to(100)
    later = picture_of_this_step()
    assert later.std() > 10 and psnr(later, early) < 30
    for title in ("Loss", "PSNR on 3 held-out photos"):
        page.locator(".uplot", has_text=title).wait_for()

    press(page, "Pause")
    page.get_by_role("cell", name="Paused").wait_for()
    step, held.limit = held.step, 160
    press(page, "Save")
    assert f"step {step} " in fact(page, "Saved").inner_text()
    unfold(page, "Export")
    press(page, "Export model")
    fact(page, "Exported").wait_for()
    assert (tmp_path / f"step-{step}.ply").read_bytes() == (tmp_path / "scene.ply").read_bytes()
    write_survey(tmp_path, survey := Survey(Calibration(2.0, scaled=True, metres=1.0)))
    assert held.live._surveyed_model().survey == survey  # As in a resumed run.
    assert held.step == step
    press(page, "Resume")
    until(lambda: held.step >= 160)

    page.set_viewport_size({"width": 120, "height": 90})
    # A page takes seconds of a core to start, so on a busy machine four would outlast one wait.
    for count in range(2, 6):
        page.evaluate("url => { open(url, '', 'width=120,height=90') }", held.url)
        until(lambda count=count: len(held.view.tabs) == count or page.wait_for_timeout(50))
    held.advance_to(220)
    until(
        lambda: all(
            tab.pacer.need(held.step, time.perf_counter()) is None for tab in held.view.tabs
        )
    )
    page.context.close()
    held.limit = 1000

    watched, alone = held.task.result(120).model, splatkit.load(tiny_run)
    assert all(map(torch.equal, watched.columns().values(), alone.columns().values()))
    assert metrics_of(tmp_path)["psnr"] == metrics_of(tiny_run)["psnr"]


def test_a_paused_run_can_still_be_stopped(held):
    held.view._jobs.put(lambda: held.live._toggle_pause(None))
    until(lambda: held.live._is_paused)
    held.stop.set()
    with pytest.raises(Interrupted):
        held.task.result(60)
