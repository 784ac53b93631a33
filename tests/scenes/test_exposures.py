"""Exposure that follows the viewpoint is told from flicker, and stays in the scene."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import splatkit
from splatkit.scenes.stereo.exposures import find_exposures, predictable
from tests.scene_fixtures import metrics_of

WALK = np.arange(60.0)[:, None]
DRIFT = 0.2 * np.sin(WALK / 6) * np.ones(3)


def flicker(count, seed, size=0.2):
    gains = np.random.default_rng(seed).uniform(-size, size, (count, 1)) * np.ones(3)
    return gains - gains.mean(0)


@pytest.mark.parametrize("count", [8, 15, 30, 60])
def test_chance_does_not_pass_for_the_viewpoint(count):
    found = [predictable(flicker(count, n), WALK[:count], np.zeros(count)) for n in range(100)]
    assert sum(each is not None for each in found) <= 1


def test_a_drift_is_told_from_the_flicker_on_it():
    noise = flicker(60, 0, 0.1)
    assert (predictable(DRIFT + noise, WALK, np.zeros(60)) - DRIFT).std() < 0.6 * noise.std()


def test_one_odd_photo_is_no_part_of_the_drift():
    gains = DRIFT + 0.6 * (WALK == 30)
    assert np.abs(predictable(gains, WALK, np.zeros(60)) - DRIFT).max() < 0.05


def test_metering_is_found_where_neighbours_tell_nothing():
    gains = flicker(30, 1)
    assert predictable(gains, WALK[:30], np.zeros(30)) is None
    assert (predictable(gains, WALK[:30], -2 * gains[:, 0]) - gains).std() < 0.01


@pytest.fixture(scope="module")
def orbit(make_scene):
    """Darker from one side, in the held-out photos too, and the log gains of the others."""
    scene = splatkit.load_scene(make_scene(views=32), eval=True)
    middle = torch.stack([view.camera.position for view in scene.views]).mean(0)

    def gain(view):
        return 0.25 * torch.nn.functional.normalize(view.camera.position - middle, dim=0)[0] - 0.25

    train, test = (
        [(view.camera, view.image * gain(view).exp().item()) for view in views]
        for views in (scene.train, scene.test)
    )
    gains = np.array([gain(view).item() for view in scene.train])
    return splatkit.make_scene(train, test, points=scene.points, colors=scene.colors), gains


def test_gains_are_measured_at_the_points(orbit):
    scene, gains = orbit
    found = find_exposures(replace(scene, views=scene.split(True)[0]))
    assert (found.following[:, 1] - gains).std() < 0.3 * gains.std()
    assert found.stray.std() < 0.2 * gains.std()


def test_a_new_view_has_the_exposure_of_its_place(orbit, tmp_path):
    scores = []
    for settings in ({}, {"exposure": False}, {"correction_caution": 0}):
        out = tmp_path / str(len(scores))
        splatkit.train(orbit[0], out=out, steps=250, device="cpu", splats=settings)
        scores.append(metrics_of(out)["psnr"])
    default, uncorrected, neutral = scores
    assert default > uncorrected - 0.2 and default > neutral + 0.3
    assert 1 < metrics_of(tmp_path / "0")["corrections"]["following_stops"] < 2
