"""Whole runs with --offload, and the commands that read them."""

import errno
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import splatkit
from splatkit.cli.main import main
from splatkit.core.ply_file import ply_header
from splatkit.core.transforms import merge
from splatkit.methods.drawing import SplatRenderer
from splatkit.placements.paged import budget, log
from splatkit.placements.paged.store import INDEX
from splatkit.raster.checks import relative_error, sample_camera, sample_real_camera
from splatkit.scenes import load_scene
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.paged.model import PagedModel, open_paged
from tests.scene_fixtures import QUICK_FLAGS, metrics_of

CPU = torch.device("cpu")
SMALL = ["--paging.block-rows=256", "--paging.working-set=700kB", "--paging.cache=1MB"]


def train(scene, folder, *flags, steps=25):
    paths = ["--scene", scene, "--out", folder / "run", "--offload", folder / "store"]
    common = ["--steps", steps, "--device", "cpu", "--eval", *QUICK_FLAGS, *SMALL]
    return main(["train", *map(str, [*paths, *common, *flags])])


def stored_model(store):
    with closing(PagedModel(store, CPU)) as model:
        return merge(list(model.parts())), model.steps


def ordered(model):
    return model[torch.from_numpy(np.lexsort(model.means.numpy().T))]


@pytest.fixture(scope="module")
def finished(tiny_scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paged")
    assert train(tiny_scene, folder, "--max-gaussians=6000") == 0
    return folder


@pytest.fixture
def copied(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_a_run_ends_as_one_in_memory_does(finished, tiny_scene, tmp_path):
    flags = ["--config", finished / "run/config.toml", "--offload=", "--out", tmp_path]
    assert main(["train", *map(str, flags)]) == 0
    ours, expected = metrics_of(finished / "run"), metrics_of(tmp_path)
    assert ours["psnr"] == pytest.approx(expected["psnr"], abs=1)
    assert ours["gaussians"] == pytest.approx(expected["gaussians"], rel=0.05)
    assert ours["offload"]["split_views"] and ours["offload"]["bytes_read"]
    stored = stored_model(finished / "store")[0]
    for file in ("scene.ply", "model.safetensors"):
        assert torch.equal(splatkit.load(finished / "run" / file).sh_rest, stored.sh_rest)


def test_the_commands_work_without_model_files(finished, tmp_path, capsys):
    run = shutil.copytree(finished / "run", tmp_path / "run")
    whole = splatkit.load(run)
    for name in ("scene.ply", "model.safetensors"):
        (run / name).unlink()
    assert torch.equal(splatkit.load(run).sh_rest, whole.sh_rest)

    assert main(["eval", str(run), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["psnr"] == pytest.approx(metrics_of(run)["psnr"], abs=1e-3)
    assert main(["info", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["gaussians"] == len(whole)
    frames = ["--path=orbit", "--frames=1", "--width=32"]
    assert main(["render", str(finished / "store"), f"--out={tmp_path}/frames", *frames]) == 0
    assert np.array(Image.open(tmp_path / "frames/00000.png")).std() > 20

    assert main(["export", str(run), f"{tmp_path}/all.ply", "--move", "1", "0", "0"]) == 0
    moved = splatkit.load(tmp_path / "all.ply")
    assert relative_error(moved.means - torch.tensor([1, 0, 0]), whole.means) < 1e-6
    assert main(["export", str(run), f"{tmp_path}/all.spz"]) == 2
    assert "--crop" in capsys.readouterr().err
    streamed = f"{tmp_path}/site/lod-meta.json"
    assert main(["export", str(run), streamed, "--sh-degree=0", "--steps=0"]) == 0
    assert splatkit.load(streamed).means.sum(0).tolist() == pytest.approx(whole.means.sum(0), abs=1)
    assert main(["export", str(run), f"{tmp_path}/few.safetensors", "--keep=10%"]) == 0
    few = splatkit.load(tmp_path / "few.safetensors")
    assert len(few) == round(len(whole) / 10) and few.scales.mean() > 1.5 * whole.scales.mean()
    assert main(["view", str(run), "--mode=browser", "--no-open", "--port=0"]) == 2
    assert "only the server" in capsys.readouterr().err
    box = [-9, -9, -9, whole.means[:, 0].quantile(0.1).item(), 9, 9]
    assert main(["export", str(run), f"{tmp_path}/part.spz", "--crop", *map(str, box)]) == 0
    assert 0 < len(splatkit.load(tmp_path / "part.spz")) <= 0.1 * len(whole) + 1


@pytest.mark.parametrize("depth", ["expected", "median", "surface"])
def test_a_model_is_drawn_as_in_memory(finished, depth):
    arguments = sample_camera(), (0.2, 0.4, 0.6), depth
    with closing(open_paged(finished / "run", CPU)) as model:
        ours = model.draw(*arguments)
    expected = SplatRenderer.of(splatkit.load(finished / "run")).draw(*arguments)
    assert expected.depth.any()
    assert relative_error(ours.rgb, expected.rgb) < 1e-6
    assert relative_error(ours.depth, expected.depth) < 1e-6


def test_real_cameras_draw_a_model_as_in_memory_or_are_refused(finished):
    whole = SplatRenderer.of(splatkit.load(finished / "run"))
    with closing(open_paged(finished / "run", CPU)) as model:
        for camera in (sample_real_camera(), sample_real_camera(lens="fisheye")):
            assert relative_error(model.draw(camera).rgb, whole.draw(camera).rgb) < 1e-6
        with pytest.raises(splatkit.InputError, match="panorama"):
            model.draw(sample_camera(lens="equirectangular"))


def test_threads_may_share_a_model(finished):
    cameras = [sample_camera(40 + 8 * number, 30) for number in range(4)]
    with closing(PagedModel(finished / "store", CPU)) as model, ThreadPoolExecutor(4) as pool:

        def use(camera):
            return model.draw(camera).rgb, merge(list(model.parts())).means

        torch.testing.assert_close(list(pool.map(use, cameras)), list(map(use, cameras)))


def test_a_moved_store_resumes_and_seeds_another_run(copied, tiny_scene):
    assert train(tiny_scene, copied, "--resume", steps=27) == 0
    model, steps = stored_model(copied / "store")
    assert steps == 27

    frozen = [f"--splats.rates.{name.replace('_', '-')}=0" for name in model.columns()]
    flags = ["--init", copied / "store", "--paging.precision=half", *frozen]
    assert train(tiny_scene, copied / "next", *flags, steps=1) == 0
    seeded = ordered(stored_model(copied / "next/store")[0])
    assert torch.equal(seeded.means, ordered(model).means)


def test_a_cloud_larger_than_memory_is_sorted_in(tiny_scene, tmp_path, monkeypatch):
    points = load_scene(tiny_scene).points.numpy()
    rows = np.zeros(len(points), [(n, "<f4") for n in "xyz"] + [(n, "u1") for n in "rgb"])
    rows["x"], rows["y"], rows["z"], rows["r"] = *points.T, 255
    (tmp_path / "cloud.ply").write_bytes(
        ply_header([("vertex", len(rows), rows.dtype)], []) + rows.tobytes()
    )
    monkeypatch.setattr("splatkit.scenes.load._CLOUD_POINTS", 200)
    monkeypatch.setattr(budget, "_LEAST_SCRATCH_BYTES", 0)
    flags = ["--capture.points", tmp_path / "cloud.ply", "--splats.rates.means=0", "--splats.sky"]
    assert train(tiny_scene, tmp_path, *flags, "--paging.working-set=600kB", steps=1) == 0
    model = stored_model(tmp_path / "store")[0]
    near = model[torch.isin(model.means, torch.from_numpy(points)).all(1)]
    assert np.array_equal(ordered(near).means, points[np.lexsort(points.T)])
    is_far = model.means.norm(dim=1) > 50
    assert is_far.any() and len(model) > len(near) + is_far.sum()  # A sky, and seeds by stereo.
    assert near.sh0[:, 0].min() > 1.7 and near.sh0[:, 1].max() < -1.7


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.forks
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_killed_run_resumes(copied, tiny_scene):
    index = copied / "store" / INDEX
    before = index.stat().st_mtime_ns
    # Not a fork, which is refused where earlier tests have left this process a large address space.
    flags = tiny_scene, copied, "--resume", "--checkpoint-seconds=0"
    child = multiprocessing.get_context("spawn").Process(None, train, None, flags, {"steps": 10**4})
    child.start()
    while index.stat().st_mtime_ns == before and child.is_alive():
        time.sleep(0.01)
    time.sleep(0.1)
    child.kill()
    child.join()
    steps = stored_model(copied / "store")[1]
    assert steps > 25 and train(tiny_scene, copied, "--resume", steps=steps + 1) == 0


def test_a_disk_that_fills_up_loses_only_the_steps_since_the_checkpoint(
    copied, tiny_scene, monkeypatch, capsys
):
    before, write_at, writes = stored_model(copied / "store")[0], log.write_at, iter(range(9))

    def failing(*arguments):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(log, "write_at", failing)
        assert train(tiny_scene, copied, "--resume", steps=40) == 2
    assert "No space left" in capsys.readouterr().err
    after, steps = stored_model(copied / "store")
    assert steps == 25 and torch.equal(after.means, before.means)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--batch=2"], "--batch 2"),
        (["--splats.smoothness=0.1"], "--splats.smoothness"),
        (["--host-memory=50MB"], "--host-memory"),
        (["--paging.cache=100kB"], "--paging.cache"),
        (["--paging.block-rows=100"], "multiple of 16"),
        (["--max-gaussians=900000000000"], "Use a larger disk"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_scene, tmp_path, capsys, flags, named):
    assert train(tiny_scene, tmp_path, *flags) == 2
    assert named in capsys.readouterr().err and not (tmp_path / "run/config.toml").exists()


def test_a_run_that_does_not_fit_in_memory_suggests_the_flags(
    tiny_scene, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("splatkit.core.memory.free_bytes", lambda *_: 10**5)
    assert train(tiny_scene, tmp_path, "--offload=") == 2
    assert "--offload DIR, --host-memory SIZE" in capsys.readouterr().err


def test_a_store_is_never_taken_over_or_mistaken(copied, tiny_scene, capsys):
    index = (copied / "store" / INDEX).read_bytes()
    cases = {
        "already holds the blocks": ["--out", copied / "other"],
        "or delete that folder": ["--out", copied / "other", "--overwrite"],
        "the model to start from": ["--init", copied / "store", "--overwrite"],
        "--host-memory": ["--overwrite", "--host-memory=24MB"],
        "another --paging.precision": ["--resume", "--paging.precision=half"],
        "holds no checkpoint": ["--resume", "--offload", copied / "empty"],
        "--offload run": ["--resume", "--offload="],
    }
    for named, flags in cases.items():
        assert train(tiny_scene, copied, *flags) == 2 and named in capsys.readouterr().err
    assert (copied / "store" / INDEX).read_bytes() == index


def test_a_kill_between_the_first_commit_and_its_pointer_loses_nothing(copied, tiny_scene):
    (copied / "run/checkpoint.safetensors").rename(copied / "run/checkpoint.pending")
    assert train(tiny_scene, copied, "--resume", steps=26) == 0
    assert metrics_of(copied / "run")["offload"]["rows_in_view"]
    assert (
        stored_model(copied / "store")[1] == 26 and not (copied / "run/checkpoint.pending").exists()
    )


def test_a_large_frame_leaves_less_memory_for_blocks(finished, monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda *_: 2 * (2**26 + 54_050_000))
    with closing(PagedModel(finished / "store", CPU)) as model:
        before = model._budget
        assert before.cache_slots <= model.describe()["blocks"] + 2
        model.draw(sample_camera(1030, 1024))
        assert model._budget.cache_slots < before.cache_slots


def test_a_store_of_version_1_is_read(tmp_path):
    model, steps = stored_model(
        shutil.copytree(Path(__file__).parent / "store-version-1", tmp_path / "s")
    )
    assert (len(model), model.sh_degree, steps) == (20, 0, 2)
    assert model.means.sum().item() == pytest.approx(0)


@pytest.mark.parametrize("method", ["surface", "elastic", "dynamic"])
def test_a_store_holds_any_methods_model(tiny_scene, tmp_path, monkeypatch, method):
    """In several regions, and with views that are split."""
    scene, paging = tiny_scene, {"block_rows": 64, "working_set": "800kB", "order": "shuffled"}
    if method == "dynamic":
        generate_clip(scene := tmp_path / "clip", views=4, width=32, frames=4)
        paging |= {"block_rows": 16, "working_set": "100kB"}
    settings = {"method": method, "steps": 100, "eval": True, "device": "cpu"}
    # Elastic needs all the rows of a view at once, which a small working set holds of few seeds.
    growth = {"interval": 20, "end": 0.3}
    settings |= {"splats": {"sh_degree": 0, "stereo_seeds": 0, "growth": growth}}
    settings |= {"max_gaussians": 200, "dynamic": {"prune": 0.2}} if method == "dynamic" else {}
    expected = splatkit.train(scene, out=tmp_path / "memory", **settings)
    run, store = tmp_path / "run", tmp_path / "store"
    written = splatkit.train(scene, out=run, offload=store, paging=paging, **settings)
    assert metrics_of(run)["offload"]["split_views"]
    psnrs = [metrics_of(folder)["psnr"] for folder in (run, tmp_path / "memory")]
    assert psnrs[0] == pytest.approx(psnrs[1], abs=0.3)
    assert len(written) == pytest.approx(len(expected), rel=0.05)
    assert (written.method, written.extras.keys()) == (method, expected.extras.keys())
    assert written.shared.keys() == expected.shared.keys()

    stored = stored_model(store)[0]
    torch.testing.assert_close(
        (stored.columns(), stored.shared), (written.columns(), written.shared)
    )
    loaded = splatkit.load_scene(scene, eval=True)
    with closing(PagedModel(store, CPU)) as model:
        for view in loaded.test:
            whole = splatkit.render(written, view.camera).rgb
            assert relative_error(model.draw(view.camera).rgb, whole) < 1e-4
    if method == "elastic":
        ours, theirs = (splatkit.evaluate(m.at(0.2), loaded).psnr for m in (written, expected))
        assert ours == pytest.approx(theirs, abs=0.5)
    flags = {"elastic": ["--keep=20%"], "dynamic": ["--time=0.7"], "surface": []}[method]
    monkeypatch.setattr(PagedModel, "most_rows", property(lambda _: 9999, lambda *_: 0), False)
    for name, source in (("paged", store), ("whole", run / "model.safetensors")):
        assert main(["export", str(source), str(tmp_path / f"{name}.ply"), *flags]) == 0
    exported = [ordered(splatkit.load(tmp_path / f"{name}.ply")) for name in ("paged", "whole")]
    torch.testing.assert_close(*(model.columns() for model in exported))
    assert exported[0].method == exported[1].method
    if method == "dynamic":
        assert splatkit.export(store, tmp_path / "frames" / "%d.ply", frames=2)["files"] == 2
    flags = [*(flags if method == "dynamic" else []), "--sh-degree=0", "--steps=0"]
    assert main(["export", str(store), str(tmp_path / "lod-meta.json"), *flags]) == 0
    assert len(splatkit.load(tmp_path)) == len(exported[0] if method == "dynamic" else written)
