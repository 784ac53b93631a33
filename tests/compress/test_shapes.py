"""Without photos, no part of a model may be lost, whatever its shape. Cameras here are our own."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from splatkit.cli.main import main
from splatkit.compress.cameras import _Preview, made_up_cameras
from splatkit.compress.parts import tree_of
from splatkit.compress.pruning import find_floaters
from splatkit.core.transforms import even_directions, merge, move, scale
from splatkit.exporting import edits
from splatkit.exporting.scoring import score_on_renders
from splatkit.exporting.skz import compress_skz
from splatkit.exporting.views import rendered_views
from splatkit.formats import read_model, write_model
from splatkit.raster.render import render_view
from tests.compress.scenery import ball, orbit, squared_error
from tests.exporting.worlds import dots, looking, moved


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(edits, "_MEASURED_CAMERAS", (24, 6))
    monkeypatch.setattr(edits, "_TUNED_CAMERAS", (24, 6))
    monkeypatch.setattr(edits, "_SCORED_CAMERAS", (4, 1))


def balls(*places, count=250):
    """At each (size, x, y, z), with the cameras that circle it."""
    parts, views = [], []
    for size, *place in places:
        matrix = np.diag([size, size, size, 1.0])
        matrix[:3, 3] = place
        parts.append(move(scale(ball(count, 1), size), place))
        views.append([moved(camera, matrix) for camera in orbit(ball(count, 1), 3)])
    return merge(parts), views


def painted(points, size):
    return dots(points, size, 0.5 + 0.4 * np.sin(points / size / 5 + points[:, ::-1] / size / 7))


def sheet(xs, ys, zs):
    return np.stack(np.meshgrid(xs, ys, zs), -1).reshape(-1, 3)


def street():
    along, across = np.arange(0, 40, 0.4), np.arange(0, 2, 0.4)
    points = [sheet(along, across, [0]), sheet(along, [-0.4, 2], across)]
    views = [[looking((x, 0.8, 1), (x + 3, y, 0.8)) for y in (-1, 3)] for x in (0, 12, 24, 35)]
    return painted(np.vstack(points), 0.2), views


def closed_rooms():
    """Nothing of their furniture shows from outside."""
    parts, views = [], []
    for x in 0, 13:
        centre = np.array([x, 0, 0])
        walls = painted(6 * even_directions(700).numpy() + centre, 0.55)
        parts += [walls, move(scale(ball(250, 0), 0.5), centre)]
        views.append([looking((x, y, 1), centre) for y in (-2, 2)])
        views.append([looking((x, 2, 0), (x + 1, 6, z)) for z in (-9, 0, 9)])
    return merge(parts), views


def survey():
    side = np.arange(0, 40.0)
    views = [[looking((x, y - 1, 12), (x, y, 0))] for x in (3, 20, 36) for y in (3, 20, 36)]
    return painted(sheet(side, side, [0]), 0.5), views


def object_under_a_sky():
    model, views = balls((1, 0, 0, 0), count=600)
    views.append([looking((0, 3, 0), target) for target in ((9, 0, 1), (-9, 0, 1), (0, 9, 9))])
    return merge([model, painted(500 * even_directions(300).numpy(), 60)]), views


SHAPES = {
    "row": lambda: balls(*((1, 30 * x, 0, 0) for x in range(8))),
    "grid": lambda: balls(*((1, 9 * x, 9 * y, 0) for x in range(3) for y in range(3))),
    "scales": lambda: balls((1, 0, 0, 0), (0.01, 5, 0, 0), (100, 0, 900, 0), count=500),
    "street": street,
    "rooms": closed_rooms,
    "survey": survey,
    "sky": object_under_a_sky,
}


def exported(model, folder, name, *flags):
    write_model(model, folder / "source.ply")
    words = folder / "source.ply", folder / name, "--device", "cpu", *flags
    assert main(["export", *map(str, words)]) == 0
    return read_model(folder / name)


def psnrs(found, model, views):
    return [-10 * math.log10(squared_error(found, model, cameras)) for cameras in views]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("flags", [[], ["--steps", 30]], ids=["default", "tuned"])
def test_every_part_survives(shape, flags, tmp_path):
    model, views = SHAPES[shape]()
    assert min(psnrs(exported(model, tmp_path, "a.skz", *flags), model, views)) > 28


@pytest.mark.parametrize(("name", "flags"), [("a.ply", ["--keep", "60%"]), ("a.sog", [])])
def test_equal_parts_fare_alike_at_any_scale(tmp_path, monkeypatch, name, flags):
    monkeypatch.setattr(edits, "_MEASURED_CAMERAS", (40, 8))
    model, views = balls((1, 0, 0, 0), (1, 30, 0, 0), (0.1, 5, 0, 0), (10, 0, 90, 0), count=400)
    scores = psnrs(exported(model, tmp_path, name, *flags), model, views)
    assert min(scores) > 30 and max(scores) - min(scores) < 5


def test_a_part_among_others_is_pruned_as_it_is_alone(tmp_path):
    def pruned(count):
        model, views = balls(*((1, 30 * x, 0, 0) for x in range(count)), count=400)
        found = exported(model, tmp_path, "a.skz", "--keep", "30%", "--steps", 0)
        return (found.means[:, 0] / 30).round().long().bincount(), psnrs(found, model, views)

    (_, [alone]), (counts, scores) = pruned(1), pruned(5)
    assert counts.tolist() == pytest.approx([120] * 5, rel=0.2)
    assert min(scores) > alone - 1.5


def test_a_part_that_cameras_happen_to_see_from_afar_is_kept(tmp_path):
    model, (near, far) = balls((1, 0, 0, 0), (1, 0, 0, 500), count=400)
    views = rendered_views(model, [*near * 16, looking((0, -60, 500), (0, 0, 500))])
    scores = []
    for made_up in False, True:
        compress_skz(model, tmp_path / "a.skz", views, steps=0, made_up=made_up)
        scores += psnrs(read_model(tmp_path / "a.skz"), model, [far])
    assert scores[0] < 12 and scores[1] > 21


def test_previews_of_a_large_model_are_thinned_and_show_the_same(monkeypatch):
    model, views = balls((1, 0, 0, 0), (1, 0, 0, 500), count=4000)
    ordered, camera = (
        model[torch.from_numpy(tree_of(model.means).indices)],
        views[0][0].resized(200, 150),
    )
    preview, whole = _Preview(ordered, 100), render_view(model, camera).alpha.mean().item()
    shown = preview.before(camera)[0]
    assert len(shown) == 4000 and render_view(shown, camera).alpha.mean() == pytest.approx(whole)
    monkeypatch.setattr("splatkit.compress.cameras._MOST_PREVIEWED_ROWS", 1100)
    shown = preview.before(camera)[0]
    assert len(shown) == 1000
    assert whole < render_view(shown, camera).alpha.mean() < 1.3 * whole


def test_a_capture_of_one_part_does_not_cost_the_others(tiny_run, tiny_scene, tmp_path, capsys):
    other, views = balls((1, 0, 0, 500))
    model = merge([read_model(tiny_run), other])
    found = exported(model, tmp_path, "a.skz", "--scene", tiny_scene, "--steps", 0, "--json")
    assert "renders" in json.loads(capsys.readouterr().out)["scored_on"]
    assert min(psnrs(found, model, views)) > 30


def test_the_score_shows_one_small_ruined_part():
    model, _ = balls(*((1, 30 * x, 0, 0) for x in range(9)), (0.01, 0, 50, 0))
    cameras = made_up_cameras(model, 4, 2, seed=1)
    tinted = replace(model, sh0=model.sh0 + 0.01)
    fine, ruined = (score_on_renders(model, m, cameras) for m in (tinted, tinted[:-250]))
    assert 48 < fine["psnr_worst"] <= fine["psnr"] < 56
    assert ruined["psnr_worst"] < 14 and ruined["psnr"] < 28


def test_the_score_s_cameras_did_not_guide_the_export(tmp_path, monkeypatch):
    made = []

    def noting(*arguments, **options):
        cameras = made_up_cameras(*arguments, **options)
        made.append(torch.stack([camera.position for camera in cameras]))
        return cameras

    monkeypatch.setattr(edits, "made_up_cameras", noting)
    exported(ball(300), tmp_path, "a.ply", "--keep", "50%")
    assert torch.cdist(*made).min() > 0.01


def test_many_small_things_are_no_floaters():
    model, _ = balls(*((1, 30 * x, 0, 0) for x in range(120)), count=40)
    assert not find_floaters(model).any()
