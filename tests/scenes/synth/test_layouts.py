import json
import math

import numpy as np
import pytest
from PIL import Image

from splatkit.scenes import SceneOptions, load_scene
from splatkit.scenes.synth import LAYOUTS, generate_scene

WIDTH, HEIGHT = 32, 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_as_the_true_cameras_at_map_coordinates(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    folder, shift = tmp_path / "scene", (4e5, 5e6, 200)
    generate_scene(
        "city",
        folder,
        views=10,
        width=WIDTH,
        layout=layout,
        shift=shift,
    )
    truth = json.loads((folder / "truth.json").read_text())["photos"]
    scene = load_scene(folder)
    views = {int(view.path.stem): view for view in scene.views}
    focal = WIDTH / 2 / math.tan(math.radians(28))
    assert sorted(views) == list(range(len(truth)))
    for index, photo in enumerate(truth):
        camera, pose = views[index].camera, np.array(photo["world_to_camera"])
        position = camera.position.numpy().astype(float) + scene.offset
        np.testing.assert_allclose(camera.world_to_camera[:3, :3], pose[:, :3], atol=1e-6)
        np.testing.assert_allclose(position, -pose[:, 3] @ pose[:, :3], 0, 1e-5)
        np.testing.assert_allclose(camera.K, [[focal, 0, 16], [0, focal, 12], [0, 0, 1]], 0, 1e-5)
        assert (camera.width, camera.height) == (WIDTH, HEIGHT)
        assert (views[index].split == "train") == bool(index % 8)
    assert np.array_equal(views[3].read().rgb, np.asarray(Image.open(views[3].path)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_and_depths_lie_where_loading_looks(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "scene"
    generate_scene("city", folder, views=3, width=16, layout=layout, depths=True, cut_out="mask")
    monkeypatch.setattr("splatkit.scenes.load.seeded", lambda scene, *_: scene)
    for view in load_scene(folder, SceneOptions(depths="auto")).views:
        assert view.source.mask.path.stem == view.source.depth.path.stem == view.path.stem
