"""Clips from one phone."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatkit
from splatkit.cli.main import main
from splatkit.core.framing import frame_model
from splatkit.exporting.paths import Tour, cameras_to_frame
from splatkit.methods.dynamic import one_take
from splatkit.methods.dynamic.stereo import Rig
from splatkit.scenes import SceneOptions, load_scene
from splatkit.scenes.sfm import solve
from splatkit.scenes.sfm.mapping import Mapping
from tests.methods.dynamic import takes
from tests.scene_fixtures import metrics_of

CLIP = SceneOptions(clip=True)
QUICK = ["--eval", "--steps", "200", "--downscale", "2", "--max-gaussians", "6000"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Solved once, as a still scene, from about half of its frames."""
    folder = tmp_path_factory.mktemp("take")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLATKIT_CACHE", str(folder / "cache"))
        patch.setattr("splatkit.scenes.sfm.video._FEWEST_FRAMES", 10)
        load_scene(takes.film(folder / "walk.mkv"))
        yield folder / "walk.mkv"


@pytest.fixture(scope="module")
def run(video):
    words = ["train", "--scene", str(video), "--method", "dynamic", *QUICK]
    assert main([*words, "--out", str(video.with_name("run"))]) == 0
    return video.with_name("run")


def positions(cameras):
    return np.array([camera.position.tolist() for camera in cameras])


def to_truth(scene):
    """A function from the scene's coordinates to those that it was filmed in."""
    true = [np.linalg.inv(takes.pose(time, 1.6, 8)) for time in takes.TIMES]
    found = positions(view.camera for view in scene.views)
    scale = np.linalg.norm(true[-1][:3, 3] - true[0][:3, 3]) / np.linalg.norm(found[-1] - found[0])
    turn = true[10][:3, :3] @ scene.views[10].camera.world_to_camera[:3, :3].numpy()
    return lambda points: scale * (points - found[10]) @ turn.T + true[10][:3, 3]


def test_every_frame_has_its_timestamp_and_a_camera_in_the_cached_solve(video, monkeypatch):
    monkeypatch.setattr(solve, "map_photos", None)
    still, scene = load_scene(video), load_scene(video, CLIP)
    assert not still.is_clip and len(still.views) <= 10
    assert [view.camera.time for view in scene.views] == pytest.approx(takes.TIMES)
    assert scene.seconds == pytest.approx(1)
    assert [view.name for view in scene.test] == ["000004.jpg", "000012.jpg"]
    cameras = {view.name: view.camera for view in scene.views}
    assert all(v.camera.world_to_camera.equal(cameras[v.name].world_to_camera) for v in still.views)
    true = [np.linalg.inv(takes.pose(time, 1.6, 8))[:3, 3] for time in takes.TIMES]
    assert np.abs(to_truth(scene)(positions(cameras.values())) - true).max() < 0.04


def test_a_solve_of_the_release_serves_a_clip(video, monkeypatch):
    """Its report does not say what was asked for."""
    read = solve.read_report
    monkeypatch.setattr(solve, "map_photos", None)
    monkeypatch.setattr(
        solve, "read_report", lambda entry: {k: v for k, v in read(entry).items() if k != "asked"}
    )
    assert len(load_scene(video, CLIP).views) == takes.FRAMES


def test_a_range_of_frames_is_all_that_is_solved(video):
    scene = load_scene(video, SceneOptions(clip=True, frames="6:17:2"))
    assert [int(view.name[:6]) for view in scene.views] == [6, 8, 10, 12, 14, 16]
    stamps = takes.MILLISECONDS[6:17:2] - takes.MILLISECONDS[6]
    assert [view.camera.time for view in scene.views] == pytest.approx(stamps / stamps[-1])
    assert {int(path.stem) for path in (scene.solve / "images").iterdir()} <= set(range(6, 17))
    with pytest.raises(splatkit.InputError, match=r"walk\.mkv: has 1 frames in the range"):
        load_scene(video, SceneOptions(clip=True, frames="20:"))


def test_seeds_lie_on_what_moves_and_move_with_it(video):
    scene = load_scene(video, CLIP)
    seeds, motions = one_take.moving_seeds(Rig(scene), 5000, torch.Generator().manual_seed(0))
    is_red = seeds[:, 3] > 1.5 * seeds[:, 4]
    assert len(seeds) > 2000 and is_red.float().mean() > 0.6
    seeds, motions, truth = seeds[is_red].numpy(), motions[is_red].numpy(), to_truth(scene)
    points = truth(seeds[:, :3])
    assert np.median(points[:, 2]) == pytest.approx(takes.BOARD_DISTANCE, rel=0.25)
    # A wrong depth gives a wrong velocity, which still must look right.
    now, later = takes.TIMES[16:18]
    is_now, step = np.isclose(seeds[:, 7], now), later - now
    points, motions = seeds[is_now, :3], motions[is_now]
    before, after = (view.camera for view in scene.views[16:18])

    def seen(points, K, pose):
        x, y, z = np.asarray(K) @ np.asarray(pose)[:3] @ np.insert(points, 3, 1, 1).T
        return np.stack([x / z, y / z, z / z], 1)

    to_world = np.linalg.inv(takes.pose(now, 1.6, 8))
    rays = seen(points, before.K, before.world_to_camera) @ np.linalg.inv(takes.K).T
    eye, rays = to_world[:3, 3], rays @ to_world[:3, :3].T
    true = eye + rays * (takes.BOARD_DISTANCE - eye[2]) / rays[:, 2:]
    true += takes.board_corner(later) - takes.board_corner(now)
    true = seen(true, takes.K, takes.pose(later, 1.6, 8))
    moved, resting = (
        np.median(np.linalg.norm(seen(each, after.K, after.world_to_camera) - true, axis=1))
        for each in (points + step * motions[:, 0] + step**2 * motions[:, 1], points)
    )
    assert moved < 0.5 and resting > 2


def test_a_video_trains_as_a_clip_that_beats_a_still_model(run, video, tmp_path):
    words = ["train", "--scene", str(video), "--method", "splats", "--capture.clip", *QUICK]
    assert main([*words, "--out", str(tmp_path)]) == 0
    assert metrics_of(run)["test_images"] == metrics_of(tmp_path)["test_images"] == 2
    assert metrics_of(run)["psnr"] > metrics_of(tmp_path)["psnr"] + 1.5


def test_its_run_needs_neither_the_video_nor_the_cache(run, video, tmp_path, monkeypatch, capsys):
    moved = shutil.copytree(run, tmp_path / "far" / "away" / "run")
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    video.rename(hidden := video.with_suffix(".hidden"))
    try:
        assert main(["eval", str(moved), "--json"]) == 0
        psnr = json.loads(capsys.readouterr().out)["psnr"]
        assert main(["train", "--out", str(moved), "--resume", "--steps", "204"]) == 0
        facts = splatkit.export(moved, tmp_path / "%d.ply")
    finally:
        hidden.rename(video)
    assert psnr == pytest.approx(metrics_of(run)["psnr"], abs=0.01)
    assert (facts["files"], facts["fps"]) == (takes.FRAMES, 20)


def test_beside_its_model_alone_the_video_is_still_a_clip(run, video, tmp_path):
    file = shutil.copy(run / "model.safetensors", tmp_path)
    given = {"scene": video, "downscale": 2}
    for model in (file, splatkit.load(file)):
        scores = splatkit.evaluate(model, **given, lpips=False)
        assert scores.psnr == pytest.approx(metrics_of(run)["psnr"], abs=0.01)
    assert splatkit.export(file, tmp_path / "%d.splat", **given)["files"] == takes.FRAMES
    assert splatkit.export_frames(file, tmp_path / "frames", **given)["frames"] == takes.FRAMES


def test_its_video_has_the_pace_and_the_shape_of_the_phone_s(run, tmp_path):
    assert splatkit.export_frames(run, tmp_path / "a.mp4", width=48)["frames"] == 30
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.streams.video[0].height == 32


def test_default_paths_keep_to_where_the_camera_was_at_the_time(run, video):
    scene, model = load_scene(video, CLIP), splatkit.load(run)
    cameras = cameras_to_frame(scene)
    framing, true = frame_model(model, cameras), positions(cameras)
    near = 0.07 * np.linalg.norm(true[-1] - true[0])
    assert np.linalg.norm(positions(map(framing.camera, takes.TIMES)) - true, axis=1).max() < near
    assert np.linalg.norm(positions([framing.camera()]) - true[0]) < near
    tour = positions(Tour(cameras, [v.name for v in scene.views], framing.distance).cameras(51))
    assert np.linalg.norm(tour[np.round(50 * takes.TIMES).astype(int)] - true, axis=1).max() < near
    held = frame_model(model, cameras_to_frame(scene, takes.TIMES[15]))
    sway = np.linalg.norm(positions(map(held.camera, takes.TIMES)) - true[15], axis=1)
    assert 0.01 * held.distance < sway.max() < 0.05 * held.distance


@pytest.mark.parametrize("pan", [0, 20])
def test_a_phone_that_stays_on_one_spot_needs_no_solve(video, tmp_path, monkeypatch, caplog, pan):
    monkeypatch.setattr(solve, "map_photos", None)
    caplog.set_level("INFO")
    scene = splatkit.load_scene(
        takes.film(tmp_path / "a.mkv", 0, pan), downscale=2, eval=True, capture={"clip": True}
    )
    first, *_, last = (view.camera.world_to_camera[:3, :3].numpy() for view in scene.views)
    assert np.degrees(Rotation.from_matrix(last @ first.T).magnitude()) == pytest.approx(pan, abs=2)
    model = splatkit.train(scene, out=tmp_path / "run", steps=150, max_gaussians=6000)
    # What the frame before would score.
    pairs = [(scene.views[n].image, scene.views[n - 1].image) for n in (4, 12)]
    held = np.mean([-10 * (a - b).square().mean().log10() for a, b in pairs])
    assert splatkit.evaluate(model, scene).psnr > held + 1
    assert "stays on one spot" in caplog.text and "One camera shows each instant" in caplog.text


def test_a_phone_that_moves_too_little_to_solve_goes_on_as_if_it_turned(
    video, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("splatkit.scenes.video_clip._ONLY_TURNS", 1)
    monkeypatch.setattr(solve, "map_photos", lambda *_: Mapping(None, {}, {}))
    scene = load_scene(takes.film(tmp_path / "a.mkv", 0.05, 5), CLIP)
    assert len(scene.views) == takes.FRAMES and "as if the camera only turned" in caplog.text
    with pytest.raises(splatkit.InputError, match="no cameras could be found"):
        load_scene(takes.film(tmp_path / "b.mkv", 0.3, 5), CLIP)


def test_what_is_no_clip_is_refused_by_name(video, tmp_path):
    with pytest.raises(splatkit.InputError, match=r"has no times.*clip"):
        splatkit.train(splatkit.load_scene(video), out=tmp_path / "run", method="dynamic")
    with pytest.raises(splatkit.InputError, match="is no rig of standing cameras"):
        load_scene(video, SceneOptions(clip=True, test_camera="walk"))
    for name in ("a.mkv", "b.mkv"):
        shutil.copy(video, tmp_path / name)
    with pytest.raises(splatkit.InputError, match=r"holds 2 videos.*pass one"):
        load_scene(tmp_path, CLIP)
