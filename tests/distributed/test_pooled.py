"""--ranks with --offload."""

import errno
import shutil
from contextlib import closing

import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core.files import WriteError
from splatkit.core.transforms import merge
from splatkit.placements.paged.store import Store, stores_in
from splatkit.raster.checks import relative_error
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_cameras
from splatkit.training.paged.model import PagedModel
from tests.distributed.threads import train_on
from tests.offload.fields import stored_table
from tests.scene_fixtures import metrics_of

CPU = torch.device("cpu")


def settings(scene, folder, working_set="20MB", **splats):
    paging = {"block_rows": 128, "working_set": working_set, "cache": "1MB"}
    common = {"scene": str(scene), "steps": 20, "eval": True, "max_gaussians": 3000}
    return common | {"offload": str(folder / "store"), "paging": paging, "splats": splats}


def stored(folder):
    with closing(PagedModel(folder / "store", CPU)) as model:
        return merge(list(model.parts())), model.steps


@pytest.fixture(scope="module")
def finished(tiny_scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    train_on(2, settings(tiny_scene, folder), out=folder / "run")
    return folder


@pytest.fixture
def copied(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path


def resume(folder, ranks=2, steps=25):
    more = {"offload": str(folder / "store"), "steps": steps}
    return train_on(ranks, more, out=folder / "run", resume=True)


@pytest.mark.parametrize(("working_set", "is_split"), [("20MB", False), ("450kB", True)])
def test_steps_equal_those_of_one_rank(tiny_scene, tmp_path, working_set, is_split):
    still = {"growth": {"strategy": "none"}, "refine_poses": True, "exposure": True}
    one, three = tmp_path / "one", tmp_path / "three"
    few = {"steps": 6}
    splatkit.train(out=one, device="cpu", **settings(tiny_scene, one, **still) | few)
    train_on(3, settings(tiny_scene, three, working_set, **still) | few, out=three)
    assert bool(metrics_of(three)["ranks"][0]["offload"]["split_views"]) == is_split
    assert metrics_of(three)["psnr"] == pytest.approx(metrics_of(one)["psnr"], abs=0.01)
    camera = world_cameras(load_scene(tiny_scene))[1]
    pictures = [splatkit.render(splatkit.load(run), camera).rgb for run in (three, one)]
    assert relative_error(*pictures) < 1e-3
    assert torch.equal(stored(three)[0].means, splatkit.load(three / "scene.ply").means)


def test_the_stores_hold_even_shares_of_the_runs_model(finished, tiny_scene):
    model, counts = stored(finished)[0], metrics_of(finished / "run")["ranks"]
    assert torch.equal(splatkit.load(finished / "run/scene.ply").sh_rest, model.sh_rest)
    assert all(0.4 < rank["gaussians"] / len(model) < 0.6 for rank in counts)
    camera = world_cameras(load_scene(tiny_scene))[0]
    with closing(PagedModel(finished / "store", CPU)) as paged:
        assert relative_error(paged.draw(camera).rgb, splatkit.render(model, camera).rgb) < 1e-4
    assert main(["info", str(finished / "store")]) == 0


def test_ranks_grow_as_one_does(tiny_scene, tmp_path):
    one, two, more = tmp_path / "one", tmp_path / "two", {"steps": 60, "max_gaussians": 6000}
    splatkit.train(out=one, device="cpu", **settings(tiny_scene, one) | more)
    train_on(2, settings(tiny_scene, two) | more, out=two)
    assert metrics_of(two)["gaussians"] == pytest.approx(metrics_of(one)["gaussians"], rel=0.05)
    assert metrics_of(two)["psnr"] == pytest.approx(metrics_of(one)["psnr"], abs=0.5)


@pytest.mark.parametrize(("dying", "steps"), [("rank-000", 20), ("rank-001", 25)])
def test_a_death_inside_a_commit_leaves_one_checkpoint_on_all_ranks(
    copied, monkeypatch, dying, steps
):
    confirm = Store.confirm

    def die(store):
        if store.folder.name == dying:
            raise SystemError
        confirm(store)

    with monkeypatch.context() as patch, pytest.raises(Exception):  # noqa: B017
        patch.setattr(Store, "confirm", die)
        resume(copied)
    assert stored(copied)[1] == steps
    resume(copied, steps=30)
    assert stored(copied)[1] == 30


def test_one_full_disk_leaves_the_last_checkpoint(copied, monkeypatch):
    prepare, before = Store.prepare, stored(copied)[0]

    def fail(store, snapshot):
        if store.folder.name == "rank-001":
            error = OSError(errno.ENOSPC, "No space left on device")
            raise WriteError(store.folder, error) from error
        prepare(store, snapshot)

    monkeypatch.setattr(Store, "prepare", fail)
    with pytest.raises(splatkit.InputError, match=r"rank-001.*No space"):
        resume(copied)
    assert torch.equal(stored(copied)[0].means, before.means)


def test_stores_that_do_not_belong_together_are_named(copied, finished):
    resume(copied)
    shutil.rmtree(copied / "store/rank-001")
    with pytest.raises(splatkit.InputError, match=r"rank-001.*is missing"):
        stored(copied)
    shutil.copytree(finished / "store/rank-001", copied / "store/rank-001")
    for use in (stored, lambda folder: resume(folder, steps=30)):
        with pytest.raises(splatkit.InputError, match=r"rank-001.*another checkpoint"):
            use(copied)


def test_other_ranks_start_from_it_or_replace_it(copied, tiny_scene):
    new, still = copied / "new", {"growth": {"strategy": "none"}}
    first = {"init": str(copied / "store"), "steps": 1}
    train_on(3, settings(tiny_scene, new, **still) | first, out=new)
    assert len(stored(new)[0]) == len(stored(copied)[0])
    again = settings(tiny_scene, copied) | {"steps": 2}
    splatkit.train(out=copied / "run", device="cpu", overwrite=True, **again)
    assert stored(copied)[1] == 2 and not list(copied.glob("store/rank-*/index*"))


def in_order(model):
    return model[model.means[:, 0].argsort()].columns()


def test_a_run_resumes_on_any_number_of_ranks(copied, finished, tmp_path_factory):
    def moments(folder):
        table = stored_table(folder)
        return [table.state_of("sh0", kind) for kind in ("first", "second")]

    shutil.copytree(finished, same := tmp_path_factory.mktemp("same"), dirs_exist_ok=True)
    for steps in (22, 24, 26):
        resume(same, steps=steps)
    resume(copied, ranks=3, steps=20)
    torch.testing.assert_close(moments(copied), moments(finished), atol=0, rtol=0)
    torch.testing.assert_close(in_order(stored(copied)[0]), in_order(stored(finished)[0]))
    resume(copied, ranks=3, steps=22)
    assert all(rank["gaussians"] > 400 for rank in metrics_of(copied / "run")["ranks"])
    splatkit.train(out=copied / "run", resume=True, offload=copied / "store", steps=24)
    assert stores_in(copied / "store") == [copied / "store"]
    resume(copied, steps=26)
    assert len(stores_in(copied / "store")) == 2 and stored(copied)[1] == 26
    psnrs = [metrics_of(folder / "run")["psnr"] for folder in (copied, same)]
    assert psnrs[0] == pytest.approx(psnrs[1], abs=0.005)


@pytest.mark.parametrize("dying", ["commit", "clear", "take_files"])
def test_a_death_while_the_blocks_are_dealt_again_loses_nothing(copied, monkeypatch, dying):
    before, works, calls = stored(copied)[0], getattr(Store, dying), iter(range(1))

    def die(*arguments):
        if next(calls, None) is None:
            raise SystemError
        works(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Exception):  # noqa: B017
        patch.setattr(Store, dying, die)
        resume(copied, ranks=3)
    resume(copied, steps=20)
    assert len(stores_in(copied / "store")) == 2
    torch.testing.assert_close(in_order(stored(copied)[0]), in_order(before))
