"""Runs leave passers-by out, in every placement, and leave still scenes alone."""

import functools
import logging

import pytest
import torch

import splatkit
from splatkit.core.camera import Camera
from splatkit.methods.context import Clock, Setup
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.passers import Passers, witnesses
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import metrics_of

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
STEPS, PLACE = 160, (slice(12, 42), slice(22, 36))


@pytest.fixture(scope="module")
def clean(make_scene):
    return splatkit.load_scene(make_scene(width=64), eval=True)


@pytest.fixture(scope="module")
def spoiled(clean):
    """A green figure, in one photo alone."""
    pairs = [(view.camera, view.image) for view in clean.train]
    pairs[4][1][PLACE] = torch.tensor([0.1, 0.9, 0.2])
    return splatkit.make_scene(pairs, clean.test, points=clean.points, colors=clean.colors)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def train(scene, **settings):
        out = tmp_path_factory.mktemp("passers")
        settings = {"steps": STEPS, "max_gaussians": 3000, "device": "cpu"} | settings
        return splatkit.train(scene, out=out, **settings), metrics_of(out)

    return train


@pytest.fixture(scope="module")
def ghost(clean, spoiled, train):
    """A model's tint where the figure stood, as a share of that of one which has trained on it."""
    view = clean.train[4]

    def tint(model):
        return (splatkit.render(model, view.camera).rgb - view.image)[PLACE].mean((0, 1)).norm()

    @functools.cache
    def haunted(method):
        return tint(train(spoiled, method=method, splats={"ignore_passers": False})[0])

    return lambda model: tint(model) / haunted(model.method)


def dimness(frame, view):
    return 0.5 * (frame.rgb - view.image).abs().mean()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch": 2},
        {"ranks": 2},
        {"offload": True},
        {"losses": [dimness]},
        {"method": "surface"},
        {"optimizer": "lm"},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_a_figure_in_one_photo_leaves_no_ghost(spoiled, train, ghost, tmp_path, settings, caplog):
    caplog.set_level(logging.INFO, "splatkit")
    model, metrics = train(
        spoiled, **settings | ({"offload": tmp_path} if "offload" in settings else {})
    )
    assert ghost(model) < 0.3
    assert 0.14 / 14 < metrics["passers_share"] < 0.6 / 14
    assert "Passers-by: in 1 of 14 photos" in caplog.text or "ranks" in settings


def test_something_at_the_rim_stays_where_no_other_photo_could_show_it(clean, train):
    pairs = [(view.camera, view.image) for view in clean.train]
    pairs[4][1][12:42, :12] = torch.tensor([0.1, 0.9, 0.2])
    scene = splatkit.make_scene(pairs, clean.test, points=clean.points, colors=clean.colors)
    assert train(scene)[1]["passers_share"] == 0


def test_a_still_scene_trains_as_without(clean, train):
    on, off = (train(clean, splats={"ignore_passers": is_on})[1] for is_on in (True, False))
    assert on["passers_share"] == 0 and "passers_share" not in off
    assert on["psnr"] == pytest.approx(off["psnr"], abs=0.1)


def test_a_resumed_run_remembers_them(spoiled, train, tmp_path):
    def stop(progress):
        if progress.step == 80:
            raise KeyError

    settings = {"steps": STEPS, "max_gaussians": 3000, "device": "cpu", "out": tmp_path}
    with pytest.raises(KeyError):
        splatkit.train(spoiled, callback=stop, **settings)
    resumed = splatkit.train(spoiled, resume=True, **settings)
    assert torch.equal(resumed.means, train(spoiled)[0].means)


def test_inspections_grow_rare(clean):
    passers = Passers(Setup(clean, SplatSettings(), torch.device("cpu")), is_on=True)
    epochs = [e for e in range(200) if passers.inspects_at(Clock(1 + e * len(clean.views), 0))]
    assert epochs[:5] == [0, 1, 2, 3, 4] and len(epochs) < 25 and epochs[-1] > 150


def test_witnesses_show_the_same_ground():
    """Along a strip of 200 photos, each overlaps the nine before and after it."""
    K, image = [[16, 0, 8], [0, 16, 8], [0, 0, 1]], torch.zeros(16, 16, 3)
    poses = torch.eye(4).repeat(200, 1, 1)
    poses[:, 0, 3] = -torch.arange(200.0)
    points = torch.rand(500, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [200, 1, 0]
    )
    pairs = [(Camera(pose, K, 16, 16), image) for pose in poses]
    chosen = witnesses(splatkit.make_scene(pairs, points=points + torch.tensor([0, 0, 10])), 0)[100]
    assert 100 not in chosen and set(chosen) > {*range(94, 100), *range(101, 107)}
