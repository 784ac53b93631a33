"""Captures that move."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core.errors import InputError
from splatkit.core.framing import frame_model
from splatkit.exporting.paths import cameras_to_frame
from splatkit.methods.dynamic.sampling import moving_seeds
from splatkit.methods.dynamic.stereo import Rig
from splatkit.scenes import SceneOptions, describe_capture, load_scene
from splatkit.scenes.synth.clip import generate_clip
from splatkit.scenes.times import seeding_views
from tests.scene_fixtures import metrics_of
from tests.shared_data import shared_path

SIZE = {"views": 4, "frames": 5, "width": 48}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for layout in ("videos", "nerfstudio"):
        generate_clip(folder / layout, layout=layout, **SIZE)
    return folder


@pytest.fixture(autouse=True)
def own_cache(clips, monkeypatch):
    monkeypatch.setenv("SPLATKIT_CACHE", str(clips / "cache"))


@pytest.fixture
def videos(clips, tmp_path):
    return shutil.copytree(clips / "videos", tmp_path / "videos")


def test_videos_give_the_same_views_as_pictures(clips, videos):
    # As in the data set, the numbers may have gaps.
    (videos / "cam03.mp4").rename(videos / "cam10.MP4")
    (videos / "cam02.mp4").rename(videos / "cam9.mp4")
    scene, pictures = load_scene(videos), load_scene(clips / "nerfstudio")
    expected = [view for view in pictures.views if view.split != "val"]
    found = sorted(scene.views, key=lambda view: view.name.replace("cam9", "cam09"))
    assert scene.seconds == pytest.approx(2, abs=0.5)
    for view, other in zip(found, expected, strict=True):
        assert (view.split, view.camera.time) == (other.split, other.camera.time)
        torch.testing.assert_close(view.camera.world_to_camera, other.camera.world_to_camera)
        assert (view.read().rgb.float() - other.read().rgb).abs().mean() < 3
    assert [view.camera.time for view in pictures.views if view.split == "val"][:2] == [
        1 / 8,
        3 / 8,
    ]


def test_a_video_of_another_length_is_named(videos, tmp_path):
    generate_clip(tmp_path / "short", layout="videos", **(SIZE | {"frames": 3}))
    shutil.copy(tmp_path / "short" / "cam02.mp4", videos)
    with pytest.raises(
        InputError, match=r"cam02\.mp4: has 3 frames, where the other videos have 5"
    ):
        load_scene(videos)


def test_a_missing_camera_is_named(videos):
    (videos / "cam01.mp4").unlink()
    with pytest.raises(InputError, match=r"4 poses, but there are 3 videos.*number 1\).*restore"):
        load_scene(videos)


def test_too_few_rows_are_refused(videos):
    np.save(videos / "poses_bounds.npy", np.load(videos / "poses_bounds.npy")[:3])
    with pytest.raises(InputError, match=r"poses_bounds\.npy: has 3 poses, but there are 4 videos"):
        load_scene(videos)


def test_a_damaged_video_is_named(videos):
    (videos / "cam01.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match=r"cam01\.mp4: cannot be read as a video"):
        load_scene(videos)


def rewritten(clips, tmp_path, change):
    folder = shutil.copytree(clips / "nerfstudio", tmp_path / "clip")
    for path in folder.glob("transforms_*.json"):
        document = json.loads(path.read_text())
        change(document)
        path.write_text(json.dumps(document))
    return folder


def test_times_in_any_unit_run_from_0_to_1(clips, tmp_path):
    def in_seconds(document):
        for frame in document["frames"]:
            frame["time"] = str(100 + 8 * frame["time"])

    scenes = load_scene(rewritten(clips, tmp_path, in_seconds)), load_scene(clips / "nerfstudio")
    assert len({tuple(view.camera.time for view in scene.views) for scene in scenes}) == 1


def test_times_that_fill_little_of_the_clip_are_warned_of(clips, tmp_path):
    def in_seconds(document):
        for frame in document["frames"]:
            frame["time"] /= 5

    folder = rewritten(clips, tmp_path, in_seconds)
    assert "only from 0 to 0.2" in describe_capture(folder)["warnings"][0]


@pytest.mark.parametrize(("lag", "together"), [(0.01, 3), (1 / 3, 1)])
def test_cameras_share_instants_unless_they_take_turns(clips, tmp_path, lag, together):
    def by_own_clocks(document):
        for frame in document["frames"]:
            frame["time"] = 4 * frame["time"] + lag * int(frame["file_path"].split("cam")[1][:2])

    scene = load_scene(rewritten(clips, tmp_path, by_own_clocks))
    rig = Rig(dataclasses.replace(scene, views=scene.split(True)[0]))
    assert [len(views) for views in rig.instants.values()] == [together] * (15 // together)
    if together > 1:
        assert len(seeding_views(scene)) == together
        times = moving_seeds(rig, torch.Generator().manual_seed(0))[:, -1].unique()
        assert 0 < len(times) <= 5


def test_frames_without_a_time_are_named(clips, tmp_path):
    folder = rewritten(clips, tmp_path, lambda document: document["frames"][1].pop("time"))
    assert "3 of 24 frames, such as images/cam00/" in describe_capture(folder)["warnings"][0]
    assert not load_scene(folder).is_clip


def test_one_moving_camera_trains_as_in_d_nerf(make_scene, tmp_path):
    folder = shutil.copytree(make_scene(layout="blender", cut_out="alpha"), tmp_path / "scene")
    for path in folder.glob("transforms_*.json"):
        document = json.loads(path.read_text())
        for index, frame in enumerate(document["frames"]):
            frame["time"] = index / (len(document["frames"]) - 1)
        path.write_text(json.dumps(document))
    flags = ["--scene", folder, "--out", tmp_path / "run", "--eval", "--steps", 150]
    assert main(["train", *map(str, flags), "--max-gaussians", "3000"]) == 0
    still = ["--method=splats", "--max-gaussians=3000", f"--out={tmp_path}/still"]
    assert main(["train", *map(str, flags), *still]) == 0
    # Nothing moves here. Splats that last learn from every photo, and a clip's from a few.
    moving, lasting = metrics_of(tmp_path / "run"), metrics_of(tmp_path / "still")
    assert moving["psnr"] > max(20, lasting["psnr"] - 2.2) and moving["ssim"] > lasting["ssim"]
    assert 'method = "dynamic"' in (tmp_path / "run" / "config.toml").read_text()


def test_synth_refuses_the_other_kinds_flags(tmp_path):
    assert main(["synth", "dynamic", str(tmp_path / "a"), "--depths"]) == 2
    assert main(["synth", "object", str(tmp_path / "a"), "--frames", "3"]) == 2


def test_a_real_clip():
    facts = describe_capture(shared_path("data/balance_4cam"))
    assert (facts["images"], facts["instants"]) == (136, 34)


@pytest.mark.parametrize("layout", ["videos", "nerfstudio"])
def test_users_choose_the_frames_and_the_held_out_camera(clips, layout):
    options = SceneOptions(frames="1:4", test_camera="cam02")
    scene, whole = load_scene(clips / layout, options), load_scene(clips / layout)
    assert [(int(v.name[-6:-4]), v.camera.time) for v in scene.test] == [(1, 0), (2, 0.5), (3, 1)]
    assert all("cam02" in view.name for view in scene.test)
    assert len(scene.train) == 9 and "cam00" in scene.train[0].name
    assert scene.seconds == pytest.approx(whole.seconds / 2)
    stepped = load_scene(clips / layout, SceneOptions(frames="::2"))
    assert [int(view.name[-6:-4]) for view in stepped.test] == [0, 2, 4]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"frames": "4:"}, "has 5 frames, and 1 of them in the range 4:"),
        *[
            ({"frames": text}, "Use a range such as")
            for text in ("3", "3:2", "-1:", "1:4:0", "a:b")
        ],
        ({"test_camera": "cam0"}, "has no cameras named 'cam0'.*cam00.*cam01"),
        ({"test_camera": "images"}, "has 4 cameras named"),
    ],
)
def test_a_choice_that_the_clip_lacks_is_refused(clips, options, words):
    with pytest.raises(InputError, match=words):
        load_scene(clips / "nerfstudio", SceneOptions(**options))


def test_photos_have_no_range_of_frames(tiny_scene):
    with pytest.raises(InputError, match="is neither a video nor a clip"):
        load_scene(tiny_scene, SceneOptions(frames="0:4"))


def test_with_too_few_cameras_the_run_says_so_and_views_stay_beside_one(clips, tmp_path, caplog):
    model = splatkit.train(clips / "nerfstudio", out=tmp_path / "run", eval=True, steps=20)
    assert "3 cameras are too few" in caplog.text
    scene = load_scene(clips / "nerfstudio")
    stands = torch.stack([view.camera.position for view in scene.train])
    framing = frame_model(model, cameras_to_frame(scene))
    path = torch.stack([framing.camera(phase / 8).position for phase in range(8)])
    assert 0.01 < torch.cdist(path, stands).amin(1).max() / framing.distance < 0.05
    splatkit.export(tmp_path / "run", tmp_path / "a.html", time=0.5)
    manifest = (tmp_path / "a.html").read_text("utf-8").rpartition('id="manifest">')[2]
    first = json.loads(manifest.partition("</script>")[0])["framing"]["position"]
    assert (stands - torch.tensor(first)).norm(dim=1).min() < 1e-3
