import numpy as np
import pytest
from PIL import Image

from splatkit.scenes import describe_capture, load_scene
from tests.shared_data import shared_path


@pytest.mark.parametrize("form", ["binary", "text"])
def test_caliterra_agrees_with_pycolmap(form, tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    path = shared_path("data/caliterra")
    model = pycolmap.Reconstruction(path / "sparse/0")
    if form == "text":
        model.write_text(tmp_path)
        (tmp_path / "images").symlink_to(path / "images")
    scene = load_scene(tmp_path if form == "text" else path)
    images = sorted(model.images.values(), key=lambda image: image.name)
    assert [view.name for view in scene.views] == [image.name for image in images]
    for view, image in zip(scene.views, images, strict=True):
        assert np.allclose(view.camera.world_to_camera[:3], image.cam_from_world().matrix())
        assert np.allclose(view.camera.K, image.camera.calibration_matrix())
    expected = np.array([[*point.xyz, *point.color / 255] for point in model.points3D.values()])
    found = np.hstack([scene.points, scene.colors])
    assert np.allclose(np.sort(found, 0), np.sort(expected, 0), atol=1e-4)


def test_bonsai_has_the_usual_split_and_downscales_as_pillow_does():
    path = shared_path("data/bonsai")
    train, test = load_scene(path).downscaled(4).split(True)
    assert (len(train), len(test)) == (255, 37)
    with Image.open(path / "images" / test[1].name) as image:
        expected = np.array(image.resize((200, 133), Image.Resampling.BOX))
    assert np.array_equal(test[1].read().rgb, expected)


@pytest.mark.parametrize(
    ("name", "layout", "images", "test_images", "masks"),
    [
        ("balance_4cam", "transforms", 136, 34, 0),
        ("caliterra", "colmap", 75, 10, 0),
        ("fern", "llff", 20, 3, 0),
        ("fox", "transforms", 50, 7, 0),
        ("gold_cape", "llff", 119, 15, 119),
        ("lego", "transforms", 138, 25, 0),
    ],
)
def test_real_captures_pass_every_check(name, layout, images, test_images, masks):
    found = describe_capture(shared_path(f"data/{name}"))
    keys = "layout", "images", "test_images", "masks", "warnings"
    assert [found[key] for key in keys] == [layout, images, test_images, masks, []]
