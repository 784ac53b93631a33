"""The parts of the server view that need no browser."""

import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from websockets.asyncio.server import ServerConnection

from splatkit.core.framing import Framing
from splatkit.exporting.path_file import read_path_file
from splatkit.viewer.guarded_viser import _PacedConnection
from splatkit.viewer.key_frames import Flight
from splatkit.viewer.live import History
from splatkit.viewer.stage import HOME_DISTANCE, Stage, Viewpoint
from splatkit.viewer.tab import Budget, Pacer, Picture, Wish
from splatkit.viewer.text import fact_table

# Tilted, and at the coordinates of a map.
FRAMING = Framing(np.array([0, -0.8, 0.6]), np.array([5e5, 5e6, 300]), 40.0, np.array([1.0, 0, 0]))


def assert_same_camera(first, second):
    torch.testing.assert_close(first.position, second.position, rtol=0, atol=1e-4)
    torch.testing.assert_close(first.world_to_camera[:3, :3], second.world_to_camera[:3, :3])
    torch.testing.assert_close(first.K, second.K)


def test_the_stage_is_upright_and_small_and_loses_nothing():
    stage, camera = Stage(FRAMING), FRAMING.camera(0.3, 320, 200)
    viewpoint = stage.viewpoint(camera)
    assert math.hypot(*viewpoint.position) == pytest.approx(HOME_DISTANCE)
    assert viewpoint.axes[2, 0] == pytest.approx(0, abs=1e-9) and viewpoint.axes[2, 1] < 0
    assert_same_camera(stage.camera(viewpoint, 320, 200), camera)


@pytest.mark.parametrize(("is_loop", "frames"), [(False, 30), (True, 45)])
def test_render_reads_a_saved_flight_by_its_frames_or_its_keys(tmp_path, is_loop, frames):
    keys = [FRAMING.camera(phase, 320, 200) for phase in (0, 0.2, 0.5)]
    flight, path = Flight(keys, 0.5, is_loop), tmp_path / "path.json"
    flight.write(path)
    every_frame = read_path_file(path, 0.01)
    assert (len(every_frame.keys), every_frame.fps) == (frames, 30)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"camera_path": []}))
    for cameras in (every_frame.keys, read_path_file(path, 0.01).cameras(frames)):
        assert_same_camera(cameras[0], keys[0])
        for read, flown in zip(cameras, flight.cameras(), strict=True):
            assert_same_camera(read, flown)


def test_frames_are_small_while_moving_and_smaller_where_drawing_is_slow():
    here, there = (Wish(Viewpoint((1, 0, 0, 0), (x, 0, 0), 1.0), 1920, 1080) for x in (0, 1))
    pacer = Pacer(here)
    pacer.wish(there, 10.0)
    assert pacer.need(0, 10.0) == "quick"
    first = pacer.size(there, "quick")
    pacer.drew(there, "quick", 0, 9.5, 10.0)
    assert 240 <= pacer.size(there, "quick")[0] < first[0] < 1920
    assert (pacer.need(0, 10.1), pacer.need(0, 11.0)) == (None, "sharp")
    assert pacer.size(there, "sharp") == (1920, 1080)
    pacer.drew(there, "sharp", 0, 11.0, 11.1)
    assert (pacer.need(0, 12.0), pacer.need(1, 12.0)) == (None, "refresh")


def test_a_budget_keeps_its_share():
    budget, now, spent = Budget(0.05), 0.0, 0.0
    while now < 600:
        now += 0.1
        if budget.allows(now):
            now, spent = now + 0.3, spent + 0.3
            budget.charge(0.3, now)
    assert spent / now == pytest.approx(0.05, rel=0.05)


def test_a_third_picture_waits_until_the_first_has_arrived(monkeypatch):
    receipts = []

    async def send(*_):
        pass

    async def ping(_):
        receipts.append(asyncio.Future())
        return receipts[-1]

    async def scenario():
        connection = object.__new__(_PacedConnection)
        await connection.send(bytes(50_000))
        second = asyncio.create_task(connection.send(bytes(50_000)))
        await connection.send(b"a button's new label")
        await asyncio.sleep(0.01)
        assert not second.done()
        receipts[0].set_result(0.0)
        await asyncio.wait_for(second, 30)

    monkeypatch.setattr(ServerConnection, "send", send)
    monkeypatch.setattr(ServerConnection, "ping", ping)
    # Playwright may be keeping this thread's event loop.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, scenario()).result()


def test_a_long_history_stays_small_and_true():
    history = History()
    for step in range(5000):
        history.add(step, math.nan if step == 7 else 2.0 * step)
    steps, values = history.points()
    assert 100 <= len(steps) <= 200 and steps[-1] > 4950
    np.testing.assert_allclose(values, 2 * steps)


def test_depth_is_light_near_and_black_where_empty():
    depth = np.array([[1, 10, 100, 0]], np.float32)
    picture = Picture(np.zeros((1, 4, 3), np.uint8), np.uint8(255) * (depth > 0), depth)
    lightness = picture.pixels("Depth")[0].sum(1).tolist()
    assert lightness == sorted(set(lightness), reverse=True) and lightness[-1] == 0
    assert not Picture(picture.rgb, 0 * picture.alpha, 0 * depth).pixels("Depth").any()


def test_a_name_is_text_even_with_bytes_that_are_no_unicode():
    assert b"&lt;img&gt;\\udcff" in fact_table({"Model": "<img>\udcff"}).encode()
