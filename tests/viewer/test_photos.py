"""Comparing photos with renders, and knowing which were held out."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import splatkit
from splatkit.methods.drawing import renderer_for
from splatkit.scenes import load_scene
from splatkit.training.run_folder import TrainedCameras
from splatkit.viewer.photos import Album, compared, held_out_views
from splatkit.viewer.stage import Stage
from splatkit.viewer.tab import Wish, fulfil
from tests.exporting.worlds import ball

BELOW_THE_LABEL = slice(22, None)


@pytest.mark.parametrize(("columns", "rows"), [(3, 1), (1, 3), (2, 2)])
def test_the_three_pictures_fill_a_window_of_any_shape(tiny_run, tiny_scene, columns, rows):
    renderer, view = renderer_for(splatkit.load(tiny_run)), load_scene(tiny_scene).views[1]
    width, height = view.camera.width, view.camera.height
    sheet, _ = compared(renderer, view, "Side by side", columns * width, rows * height)
    grid = sheet.reshape(rows, height, columns, width, 3).swapaxes(1, 2)
    tiles = grid.reshape(-1, height, width, 3)
    photo, render = view.read().rgb.int().numpy(), renderer.draw(view.camera).as_bytes().numpy()
    expected = photo, render, (4 * np.abs(photo - render)).clip(max=255)
    for tile, name, plane in zip(tiles, ("Photo", "Render", "Difference"), expected, strict=False):
        assert np.array_equal(tile[BELOW_THE_LABEL], plane[BELOW_THE_LABEL])
        assert np.array_equal(compared(renderer, view, name, width, height)[0], tile)


def test_without_its_photo_a_camera_shows_the_render_and_says_why(tiny_run, tiny_scene, tmp_path):
    view = load_scene(shutil.copytree(tiny_scene, tmp_path / "scene")).views[0]
    view.path.unlink()
    renderer = renderer_for(splatkit.load(tiny_run))
    wish = Wish(Stage(renderer.framing([])).home, 9, 9, photo=view, comparison="Photo")
    picture = fulfil(wish, renderer, view.camera)
    assert np.array_equal(picture.rgb, renderer.draw(view.camera).as_bytes())
    assert view.path.name in picture.score


def test_photos_are_held_out_only_where_the_model_says_so(tiny_run, tiny_scene, tmp_path):
    scene = load_scene(tiny_scene)
    assert (tests := scene.split(True)[1])
    for model in (tiny_run, tiny_run / "scene.ply", shutil.copy(tiny_run / "scene.ply", tmp_path)):
        assert held_out_views(tmp_path / model, scene) == tests
    TrainedCameras.of(scene).write(tmp_path / "cameras.json")  # As without --eval.
    splatkit.save(ball(50), tmp_path / "foreign.ply")
    assert held_out_views(tmp_path, scene) == held_out_views(tmp_path / "foreign.ply", scene) == []


@pytest.mark.parametrize("first", [0, 3])
def test_a_few_of_many_cameras_have_their_share_of_held_out_ones(tiny_scene, first):
    scene = load_scene(tiny_scene)
    views = [replace(scene.views[0], name=f"{number:04}.jpg") for number in range(1600)]
    album = Album(replace(scene, views=views), views[first::8])
    drawn = album.some(list(album.views), 200)
    assert (len(drawn), len(album.held_out.intersection(drawn))) == (200, 25)
