"""A radiance field in the server view, as it trains and afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import splatkit
from splatkit.api.launch import start_run
from splatkit.cli import view
from splatkit.cli.main import main
from splatkit.viewer import live
from splatkit.viewer.access import LOOPBACK, address_of, listen
from tests.viewer.serving import canvas_pixels, until


def test_a_field_is_watched_and_then_viewed(open_page, make_scene, tmp_path, monkeypatch):
    settings = {
        "scene": make_scene(cut_out="alpha"),
        "method": "nerf",
        "steps": 60,
        "device": "cpu",
    }
    settings["nerf"] = {"batch": 2048, "grid": {"log2_rows": 10}}
    drawn = []

    @contextmanager
    def watch(run):
        with viewer.watch(run) as report:
            yield report
            watcher = report.__self__
            drawn.append(watcher._probe.measure(run.preview()))
            watcher._export(None)

    with listen(LOOPBACK, 0) as listener, live.LiveViewer(listener, LOOPBACK) as viewer:
        start_run(settings, out=tmp_path, watchers=[watch])
    assert drawn[0] > 10
    assert isinstance(splatkit.load(tmp_path / "step-60.safetensors"), splatkit.RadianceField)

    urls, stop = [], threading.Event()
    monkeypatch.setattr(view, "open_browser", lambda listener: urls.append(address_of(listener)))
    monkeypatch.setattr(
        "splatkit.training.signals.stop_requests", contextmanager(lambda: (yield stop.is_set))
    )
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(main, ["view", str(tmp_path), "--port", "0", "--device", "cpu"])
        try:
            until(lambda: urls or task.done())
            page = open_page(urls[0], height=200)
            page.get_by_text("Field of view").wait_for()
            # The subject is orange, and the page has no such colour of its own.
            until(lambda: (canvas_pixels(page) @ [1, 0, -1] > 30).mean() > 0.02)
        finally:
            stop.set()
        assert task.result() == 0
