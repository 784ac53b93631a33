import errno
import itertools
import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

from splatkit.core.errors import InputError
from splatkit.core.rays import rays_at
from splatkit.exporting.frames import picture_names, write_video
from splatkit.methods.drawing import SplatRenderer
from splatkit.scenes.bare_poses import scene_of_poses
from splatkit.scenes.options import SceneOptions
from tests.exporting.worlds import RED, ring
from tests.scenes.captures import OPENGL


def decoded(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return np.array(frames), stream.average_rate, stream.codec_context.name


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def test_video_keeps_its_colours_and_odd_sides_are_padded(tmp_path):
    colours = np.array([(255, 0, 0), (0, 200, 40), (30, 30, 250), (0, 0, 0), (255,) * 3], np.uint8)
    write_video(tmp_path / "a:b.mp4", (np.tile(c, (33, 47, 1)) for c in colours), (47, 33), 29.97)
    frames, rate, codec = decoded(tmp_path / "a:b.mp4")
    assert (frames.shape, float(rate), codec) == ((5, 34, 48, 3), pytest.approx(29.97), "h264")
    assert np.abs(frames - colours[:, None, None].astype(int)).max() <= 4


@pytest.mark.parametrize("path", ["orbit", "cameras"])
def test_a_flight_keeps_the_subject_in_the_middle(splatkit, ball_files, tmp_path, path):
    model, scene = ball_files
    flags = "--scene", scene, "--path", path, "--frames", 7, "--width", 64, "--fps", 24
    splatkit("render", model, "--out", tmp_path / "a.mp4", *flags)
    frames, rate, _ = decoded(tmp_path / "a.mp4")
    assert (len(frames), frames.shape[2], rate) == (7, 64, 24)
    assert np.abs(frames[:, frames.shape[1] // 2, 32] / 255 - RED).max() < 0.06
    assert np.abs(np.diff(frames.astype(int), axis=0)).max((1, 2, 3)).min() > 30


def test_a_model_alone_gives_an_orbit_of_frames(splatkit, ball_files, tmp_path):
    flags = "--out", tmp_path, "--height", 18, "--background", 0, 0, 1, "--up", 0, 0, 1
    splatkit("render", ball_files[0], *flags, "--frames", 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"0000{i}.png" for i in range(3)]
    assert pixels(tmp_path / "00002.png").shape == (18, 32, 3)
    assert pixels(tmp_path / "00002.png")[0, 0].tolist() == [0, 0, 255]
    assert np.abs(pixels(tmp_path / "00002.png")[9, 16] / 255 - RED).max() < 0.06
    assert "longer" in splatkit("render", ball_files[0], *flags, "--frames", 2, status=2).err


def test_render_needs_a_model(splatkit, tmp_path):
    assert "MODEL" in splatkit("render", "--out", tmp_path / "a.mp4", status=2).err


def test_earlier_frames_stay_until_all_the_new_ones_are_drawn(
    splatkit, ball_files, tmp_path, monkeypatch
):
    command = "render", ball_files[0], "--out", tmp_path, "--frames", 3, "--height"
    splatkit(*command, 18)
    draw, calls = SplatRenderer.draw, itertools.count()

    def failing(*arguments):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return draw(*arguments)

    monkeypatch.setattr(SplatRenderer, "draw", failing)
    for status, height in (2, 18), (0, 9):
        splatkit(*command, 9, status=status)
        assert [len(pixels(path)) for path in tmp_path.iterdir()] == [height] * 3


@pytest.mark.parametrize("depth_flag", ["--depth", "--median-depth"])
def test_a_path_file_gives_transparent_frames_and_depth(splatkit, ball_files, tmp_path, depth_flag):
    pose = np.linalg.inv(ring(height=1.0)[0].world_to_camera.numpy()) @ OPENGL
    frames = [{"camera_to_world": pose.ravel().tolist(), "fov": 50}]
    record = {"render_width": 80, "render_height": 60, "camera_path": frames}
    (tmp_path / "path.json").write_text(json.dumps(record))
    flags = "--path", tmp_path / "path.json", "--rgba", depth_flag
    splatkit("render", ball_files[0], "--out", tmp_path, *flags)
    picture, depth = pixels(tmp_path / "00000.png"), np.load(tmp_path / "00000.depth.npy")
    assert (picture.shape, depth.shape, depth.dtype) == ((60, 80, 4), (60, 80), np.float32)
    assert depth[30, 40] == pytest.approx(3, abs=0.02)
    assert (depth[0, 0], picture[0, 0, 3], picture[30, 40, 3]) == (0, 0, 255)
    rim = picture[:25][(picture[:25, :, 3] > 20) & (picture[:25, :, 3] < 200)]
    assert len(rim) and np.abs(rim[:, :3] / 255 - RED).max() < 0.02


def test_a_run_is_drawn_from_its_own_photos_with_refined_poses(splatkit, run_folder, tmp_path):
    poses = {f"images/photo {i}.png": c.world_to_camera.tolist() for i, c in enumerate(ring())}
    poses["images/photo 0.png"] = poses["images/photo 1.png"]
    (run_folder / "poses.json").write_text(json.dumps({"version": 1, "world_to_camera": poses}))
    splatkit("render", run_folder, "--out", tmp_path / "out")
    for drawn, photo in (0, 1), (5, 5):
        picture = pixels(tmp_path / f"out/images/photo {drawn}.png").astype(int)
        assert np.abs(picture - pixels(tmp_path / f"capture/images/photo {photo}.png")).mean() < 0.1


def test_poses_refined_for_another_capture_are_not_used(splatkit, run_folder, tmp_path):
    poses = {"images/photo 0.png": ring()[3].world_to_camera.tolist()}
    (run_folder / "poses.json").write_text(json.dumps({"version": 1, "world_to_camera": poses}))
    assert "other cameras" in splatkit("render", run_folder, "--out", tmp_path / "out").err
    drawn, photo = (pixels(tmp_path / place / "images/photo 0.png") for place in ("out", "capture"))
    assert np.abs(drawn.astype(int) - photo).mean() < 0.1


def test_a_run_whose_photos_are_gone_can_still_be_orbited(splatkit, run_folder, tmp_path):
    shutil.rmtree(tmp_path / "capture")
    flags = "--out", tmp_path / "a.mp4", "--frames", 2, "--width", 32
    assert "without the run's photos" in splatkit("render", run_folder, *flags).err
    assert len(decoded(tmp_path / "a.mp4")[0]) == 2
    assert "not exist" in splatkit("render", run_folder, *flags, "--path", "cameras", status=2).err


def test_a_runs_ply_has_the_orbit_of_its_run(splatkit, tiny_run, tmp_path):
    for name, model in (("run", tiny_run), ("ply", tiny_run / "scene.ply")):
        path = ["--path", "orbit"] * (name == "run")
        splatkit("render", model, "--out", tmp_path / name, *path, "--frames", 2, "--width", 48)
    run, ply = (pixels(tmp_path / name / "00001.png").astype(int) for name in ("run", "ply"))
    assert run.std() > 10 and np.abs(run - ply).max() <= 1


@pytest.mark.parametrize("left", [0, 2, 9])
def test_poses_are_drawn_without_their_photos(splatkit, ball_files, tmp_path, left):
    capture = shutil.copytree(ball_files[1], tmp_path / "capture")
    for index in range(left, 12):
        (capture / f"images/photo {index}.png").unlink()
    out = tmp_path / "out" if left else capture
    splatkit("render", ball_files[0], "--scene", capture, "--out", out)
    for photo in (ball_files[1] / "images").iterdir():
        assert np.abs(pixels(out / "images" / photo.name).astype(int) - pixels(photo)).max() <= 2


@pytest.mark.parametrize("lens", ["OPENCV", "EQUIRECTANGULAR"])
def test_part_of_a_model_is_drawn_from_bare_poses(splatkit, ball_files, tmp_path, lens):
    frames = json.loads((ball_files[1] / "transforms.json").read_text())["frames"]
    record = {"camera_model": lens, "fl_x": 60, "w": 64, "h": 32, "frames": frames}
    (tmp_path / "poses.json").write_text(json.dumps(record))
    flags = "--scene", tmp_path / "poses.json", "--out", tmp_path, "--keep", 0.5, "--downscale", 2
    splatkit("render", ball_files[0], *flags)
    picture = pixels(tmp_path / "images/photo 3.png")
    assert picture.shape == (16, 32, 3) and picture[8, 16].argmax() == 0


def test_poses_need_no_names_and_take_a_size_from_the_flags(splatkit, ball_files, tmp_path):
    frames = json.loads((ball_files[1] / "transforms.json").read_text())["frames"][3:5]
    frames = [{"transform_matrix": frame["transform_matrix"]} for frame in frames]
    record = {"camera_angle_x": 2 * np.arctan(48 / 110), "frames": frames}
    (tmp_path / "poses.json").write_text(json.dumps(record))
    flags = ball_files[0], "--scene", tmp_path / "poses.json", "--out", tmp_path / "out"
    assert "Pass --width and --height" in splatkit("render", *flags, status=2).err
    splatkit("render", *flags, "--width", 96, "--height", 72)
    found, photo = pixels(tmp_path / "out/00001.png"), pixels(ball_files[1] / "images/photo 4.png")
    assert np.abs(found.astype(int) - photo).max() <= 2
    splatkit(
        "render", *flags[:-1], tmp_path / "a.mp4", "--width", 96, "--height", 72, "--frames", 3
    )
    assert len(decoded(tmp_path / "a.mp4")[0]) == 3


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("SIMPLE_RADIAL", "70 48 36 -0.1"),
        ("OPENCV", "70 72 47 35 -0.1 0.02 0.01 -0.02"),
        ("FULL_OPENCV", "70 72 47 35 -0.1 0.02 0.01 -0.02 0.01 0.05 0.01 0.02"),
        ("RADIAL_FISHEYE", "30 48 36 0.02 -0.01"),
        ("EQUIRECTANGULAR", "96 72"),
        ("FOV", "70 70 48 36 0.5"),
    ],
)
def test_a_pose_without_a_photo_keeps_its_lens(tmp_path, model, values):
    (tmp_path / "cameras.txt").write_text(f"1 {model} 96 72 {values}\n")
    (tmp_path / "images.txt").write_text("1 1 0 0 0 0 0 4 1 a.jpg\n\n")
    if model == "FOV":
        with pytest.raises(InputError, match=r"FOV lens of a\.jpg"):
            scene_of_poses(tmp_path, SceneOptions(), None)
        return
    (view,) = scene_of_poses(tmp_path, SceneOptions(), None).views
    x, y = torch.tensor([[3.0, 50, 90], [5, 30, 66]])
    landed = view.source.lens.project(*rays_at(view.camera, x, y).directions.double().numpy())
    assert np.allclose(landed, (x, y), atol=1e-3)


def test_photos_are_never_drawn_over(splatkit, run_folder, tmp_path):
    printed = splatkit("render", run_folder, "--out", tmp_path / "capture", status=2)
    assert "own photos" in printed.err


@pytest.mark.parametrize(
    ("out", "flags", "words"),
    [
        ("a.mp4", ["--rgba"], "transparency"),
        ("a.gif", [], "FILE.mp4"),
        ("a.mp4", ["--path", "spiral"], "orbit"),
        ("a.mp4", ["--path", "cameras"], "--scene"),
        ("a.mp4", ["--fps", "nan"], "fps"),
        ("a.mp4", ["--width", 20000], "H.264"),
        ("frames", ["--up", 0, 0, 0], "--up"),
        ("frames", ["--frames", 0], "frames"),
    ],
)
def test_bad_flags_are_named(splatkit, ball_files, tmp_path, out, flags, words):
    assert words in splatkit("render", ball_files[0], "--out", tmp_path / out, *flags, status=2).err
    assert not list(tmp_path.iterdir())


def test_picture_names_are_distinct_and_stay_inside():
    names = picture_names(["../a.jpg", "A.png", "a-2.tif", "/c:/d/e.1", "e.1.JPG", ".."])
    expected = ["a.png", "A-2.png", "a-2-2.png", "c_/d/e.1.png", "e.1.png", "photo.png"]
    assert [name.as_posix() for name in names] == expected
