import json
import math

import numpy as np
import pytest

from splatkit.core.errors import InputError
from splatkit.exporting.path_file import read_path_file
from splatkit.exporting.paths import at_size
from tests.exporting.worlds import pixel_of


def level(x=0.0):
    """Camera-to-world in OpenGL axes: at (x, -5, 1), looking along y, with z up."""
    return [1, 0, 0, x, 0, 0, -1, -5, 0, 1, 0, 1, 0, 0, 0, 1]


def exported(**changes):
    frames = [{"camera_to_world": level(x), "fov": 90, "aspect": 2} for x in range(4)]
    record = {"camera_type": "perspective", "render_width": 200, "render_height": 100}
    return record | {"fps": 2, "seconds": 2, "camera_path": frames} | changes


@pytest.fixture
def read(tmp_path):
    def read(content):
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "path.json").write_bytes(text)
        return read_path_file(tmp_path / "path.json", 0.01)

    return read


def positions(cameras):
    return np.array([camera.position.numpy() for camera in cameras])


def test_axes_are_opengl_and_the_field_of_view_is_vertical(read):
    path = read(exported())
    cameras = path.cameras(4)
    assert (path.fps, path.seconds, cameras[0].width, cameras[0].height) == (2, 2, 200, 100)
    assert np.allclose(positions(cameras), [[x, -5, 1] for x in range(4)])
    assert np.allclose(pixel_of(cameras[0], (0, 0, 6)), (100, 0))
    assert np.allclose(pixel_of(cameras[0], (5, 0, 1)), (150, 50))


def test_another_number_of_frames_covers_the_same_way(read):
    assert np.allclose(positions(read(exported()).cameras(7))[:, 0], np.arange(7) / 2)


def test_the_blender_add_on_gives_seconds_without_fps(read):
    assert read(exported(fps=None, seconds=0.5)).fps == 8


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_path(read, encoding):
    text = json.dumps(exported(render_width=200.0, fps="2"), indent=1).replace("\n", "\r\n")
    path = read(text.encode(encoding))
    assert (path.fps, path.keys[0].width) == (2, 200)
    assert np.array_equal(positions(path.keys), positions(read(exported()).keys))


def test_key_frames_are_met_at_their_times(read):
    keys = [{"matrix": level(x)} for x in (0, 1, 5)]
    keys[2] |= {"override_transition_enabled": True, "override_transition_sec": 3, "fov": 30}
    path = read({"keyframes": keys, "default_fov": 60, "default_transition_sec": 1})
    cameras = path.cameras(5)
    assert path.seconds == 4
    assert np.allclose(positions(cameras)[[0, 1, 4], 0], (0, 1, 5))
    assert cameras[4].K[1, 1] == pytest.approx(540 / math.tan(math.radians(15)))


def test_a_cycle_of_key_frames_does_not_repeat_its_first(read):
    keys = [{"matrix": json.dumps(np.reshape(level(x), (4, 4)).T.ravel().tolist())} for x in (0, 2)]
    path = read({"keyframes": keys, "default_fov": 60, "is_cycle": True})
    assert np.allclose(positions(path.cameras(4))[:, 0], (0, 1, 2, 1), atol=0.01)


def test_whole_intrinsics_of_the_file_and_of_a_frame(read):
    record = exported(fx=80, fy="82", cx=90.5, distortion=[0.1, 0, 0, 0])
    record["camera_path"][1] |= {"fl_x": 70, "cy": 40, "k1": -0.2, "p2": 0.01}
    record["camera_path"][2] |= {"lens": "fisheye", "K": [[60, 0, 99], [0, 61, 51], [0, 0, 1]]}
    record["camera_path"][3] |= {"distortion": [], "camera_to_world_end": level(3.5)}
    cameras = read(record).cameras(4)
    assert [camera.intrinsics for camera in cameras[:3]] == [
        (80, 82, 90.5, 50),
        (70, 70, 90.5, 40),
        (60, 61, 99, 51),
    ]
    assert cameras[1].distortion.tolist() == [-0.2, 0, 0, 0.01, *[0] * 8]
    assert [camera.kind for camera in cameras[2:]] == [
        "distorted fisheye",
        "pinhole with a rolling shutter",
    ]
    assert np.allclose(np.linalg.inv(cameras[3].end_pose)[:3, 3], (3.5, -5, 1))
    with pytest.raises(InputError, match="one kind of lens to another"):
        read(record).cameras(7)


def test_a_lens_pasted_from_a_transforms_file_keeps_its_model_and_its_size(read):
    lens = {"camera_model": "OPENCV_FISHEYE", "w": 400, "h": 200, "fl_x": 80, "cx": 190, "k4": 0.01}
    camera = read(lens | exported()).cameras(4)[0]
    assert camera.lens == "fisheye" and camera.distortion.tolist() == [0, 0, 0, 0.01]
    assert (camera.width, camera.height, *camera.intrinsics) == (200, 100, 40, 40, 95, 50)
    camera = read(lens | {"camera_path": exported()["camera_path"]}).cameras(4)[0]
    assert (camera.width, camera.height, *camera.intrinsics) == (400, 200, 80, 80, 190, 100)


def test_frames_in_between_keep_the_whole_lens(read):
    keys = [{"matrix": level(x), "matrix_end": level(x + 0.25), "cx": 90 + 10 * x} for x in (0, 2)]
    keys[1]["distortion"] = [0.2, 0, 0, 0, 0.1]
    middle = read({"keyframes": keys, "fx": 80, "fy": 100, "cy": 45}).cameras(3)[1]
    assert middle.intrinsics == pytest.approx((80, 100, 100, 45))
    assert middle.distortion.tolist() == pytest.approx([0.1, 0, 0, 0, 0.05])
    assert np.allclose(np.linalg.inv(middle.end_pose)[:3, 3], (1.25, -5, 1))


def test_a_panorama_is_whole_at_any_size(read):
    for camera in read(exported(camera_type="equirectangular", render_height=80)).cameras(7):
        assert at_size(camera, 64, 64).intrinsics == pytest.approx(
            (32 / math.pi, 64 / math.pi, 32, 32)
        )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"frames": []}, "no camera path"),
        (exported(camera_type="vr180"), "the lens vr180 is none of"),
        (exported(camera_model="FOV"), "the lens fov is none of"),
        (exported(fx=-5), r"camera_path\[0\]: K is"),
        (exported(distortion=[0.1, 0.2]), r"camera_path\[0\]: distortion has 2 coefficients"),
        (exported(lens="fisheye", p1=0.1), "p1 is given, which the fisheye lens does not have"),
        (exported(camera_type="orthographic"), "needs fx"),
        (exported(render_width=10**9), "render_width"),
        (exported(fps=-1), "fps"),
        (exported(camera_path=[{"fov": 50}]), r"camera_path\[0\].*camera_to_world"),
        (exported(camera_path=[{"camera_to_world": [0] * 16, "fov": 50}]), "no rotation"),
        (exported(camera_path=[{"camera_to_world": level(), "fov": 180}]), "fov is 180"),
        (exported(camera_path=[{"camera_to_world": level(), "fov": 0}]), "fov is 0"),
        (exported(camera_path=[{"camera_to_world": level()}]), "'fov' is missing"),
    ],
)
def test_what_cannot_be_filmed_is_named(read, content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_damage_ends_in_a_path_or_one_clear_error(read):
    clean, random, refused = json.dumps(exported()).encode(), np.random.default_rng(0), 0
    for at in random.integers(len(clean), size=150):
        inserted = random.choice([b"", b"-", b"e999", b"null", b"[", b'"', b"9" * 30])
        try:
            path = read(clean[:at] + bytes(inserted) + clean[at + 1 :])
        except InputError:
            refused += 1
        else:
            assert np.isfinite(positions(path.cameras(3))).all()
    assert refused > 50
