"""Clips in the browser."""

import dataclasses

import numpy as np
import pytest

import splatkit
from splatkit.core import routes
from splatkit.raster.spacetime_checks import in_motion
from tests.methods.dynamic.models import with_masks
from tests.viewer.browser.pages import (
    CAMERA,
    FRAMING,
    camera_of,
    cloud,
    picture_of,
    rendered,
    saved,
)
from tests.viewer.serving import psnr


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return saved(with_masks(in_motion(cloud(900))), tmp_path_factory.mktemp("clip") / "clip.skz")


@pytest.mark.parametrize("renderer", ["webgpu", "webgl"])
def test_the_shader_moves_a_clip_as_the_kernels_do(lab, file, renderer):
    model, url = splatkit.load(file), lab.site.add(file)
    for time in (0, 0.4, 0.85, 1):
        expected = rendered(model, CAMERA.replace(time=time))
        assert psnr(lab.draw(url, renderer=renderer, time=time), expected) > 45


def test_the_page_plays_a_clip_and_follows_the_slider(site, open_lasting_page, file):
    page = open_lasting_page(site.show(file, framing=FRAMING), device_scale_factor=0.1)
    page.wait_for_function("() => document.getElementById('time').valueAsNumber > 0")
    assert page.locator("#loop-seconds").input_value() == "4"
    page.locator("#time").fill("0.7")
    picture = picture_of(page)
    camera = camera_of(page).resized(picture.shape[1], picture.shape[0]).replace(time=0.7)
    assert psnr(picture, rendered(splatkit.load(file), camera)) > 40
    open_lasting_page.check()


def test_the_view_rides_with_a_clip_s_one_camera(site, open_lasting_page, file):
    start = FRAMING.camera().position.numpy()
    shots = [[start, FRAMING.target], [start + 0.5, FRAMING.target - 0.3]]
    route = routes.in_time(np.array(shots), np.array([0, 1]))
    framing = dataclasses.replace(FRAMING, route=route, is_timed=True)
    page = open_lasting_page(site.show(file, framing=framing), device_scale_factor=0.1)
    page.wait_for_function("() => document.getElementById('time').valueAsNumber > 0")
    page.locator("#time").fill("0.7")
    picture = picture_of(page)
    camera = framing.camera(0.7, picture.shape[1], picture.shape[0]).replace(time=0.7)
    assert psnr(picture, rendered(splatkit.load(file), camera)) > 35
    open_lasting_page.check()
