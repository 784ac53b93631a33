"""Copying, moving and overwriting a paged run never costs a model."""

import errno
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core.transforms import merge
from splatkit.placements.paged import log
from splatkit.placements.paged.store import REPLACEMENT, Store
from splatkit.training.loop import Trainer
from splatkit.training.paged.model import open_paged
from splatkit.training.paged.placer import PagedPlacer
from tests.distributed.threads import ranks_as_threads  # noqa: F401

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
RELEASE = Path(__file__).parents[1] / "release/files"
SMALL = "--device cpu --max-gaussians 100 --paging.block-rows 32 --paging.no-model-files"
on_ranks = pytest.mark.parametrize("ranks", [1, 2])


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def train(out, flags):
    return main(["train", "--scene", str(RELEASE / "object"), "--out", out, *flags.split()])


def start(out, flags="", steps=2, store="store"):
    return train(out, f"{SMALL} --offload {store} --steps {steps} {flags}")


def resume(out, steps, flags=""):
    return train(out, f"--resume --steps {steps} {flags}")


def held(run):
    """The step of a run's model, and its colours."""
    with closing(open_paged(Path(run), torch.device("cpu"))) as model:
        return model.steps, merge(list(model.parts())).sh0.tolist()


def stores():
    return sorted({path.parts[0] for path in Path().glob("*/**/index.safetensors")})


@on_ranks
@pytest.mark.parametrize("change", ["--resume", "--overwrite"])
def test_a_copy_gets_a_store_of_its_own(change, ranks):
    assert start("run", f"--ranks {ranks}") == 0
    before = held("run")
    shutil.copytree("run", "copy")
    for steps in (3, 4):
        assert start("copy", f"{change} --ranks {ranks}", steps) == 0
        assert held("copy")[0] == steps and held("run") == before
    assert stores() == ["store", "store-2"]
    after = held("copy")
    assert start("run", f"{change} --ranks {ranks}", 5) == 0
    assert held("store")[0] == 5 and held("copy") == after


def test_where_files_cannot_be_linked_they_are_copied(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    start("run")
    before = held("run")
    shutil.copytree("run", "copy")
    assert resume("copy", 2) == 0 and held("store-2") == before
    assert start("run", "--overwrite", 3) == 0 and held("store")[0] == 3


def test_a_copy_is_told_from_an_original_that_has_moved_with_or_without_its_store():
    start("run")
    before = held("run")
    shutil.copytree("run", "first")
    shutil.copytree("run", "second")
    Path("store").rename("moved store")
    assert main(["train", "--out=first", "--resume", "--steps=3", "--offload=moved store"]) == 0
    Path("moved store").rename("store")
    Path("run").rename("moved")
    assert resume("second", 3) == 0 and held("moved") == before


def test_a_copy_does_not_pass_off_the_originals_later_model_as_its_own(capsys):
    start("run")
    shutil.copytree("run", "copy")
    resume("run", 3)
    assert main(["eval", "copy"]) == resume("copy", 4) == 2
    assert capsys.readouterr().err.count("has since changed") == 2


def test_a_moved_run_keeps_its_store():
    start("run")
    Path("run").rename("moved")
    assert resume("moved", 3) == 0 and held("store")[0] == 3
    Path("store").rename("ssd")
    assert resume("moved", 4, "--offload ssd") == 0 and held("moved")[0] == 4
    assert start("moved", "--overwrite", 1, "ssd") == 0 and held("ssd")[0] == 1
    assert stores() == ["ssd"]


@pytest.mark.parametrize(("run", "store"), [("a", "a"), ("a", "a/store"), ("a/run", "a/store")])
def test_a_store_that_is_copied_along_is_the_copys(run, store):
    start(run, store=store)
    before, copy = held(run), run.replace("a", "b")
    shutil.copytree("a", "b")
    assert resume(copy, 3) == 0 and held(store.replace("a", "b"))[0] == 3
    assert start(copy, "--overwrite", 1, store.replace("a", "b")) == 0 and held(copy)[0] == 1
    assert held(run) == before and stores() == ["a", "b"]


def test_a_run_that_does_not_say_whether_it_is_a_copy_is_taken_for_one():
    shutil.copytree(RELEASE / "offload", "offload")
    shutil.copytree("offload", "copy", ignore=shutil.ignore_patterns("store"))
    before = held("offload")
    assert resume("copy", 42) == 0
    assert held("copy")[0] == 42 and held("offload") == before


@pytest.mark.parametrize(("old_ranks", "ranks"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_the_old_model_stays_until_the_new_one_is_complete(monkeypatch, old_ranks, ranks):
    start("run", f"--ranks {old_ranks}")
    before, run = held("run"), Trainer.run
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", lambda self, _: run(self, lambda: self.schedule.done >= 3))
        assert start("run", f"--overwrite --ranks {ranks}", 6) != 0
    assert held("run") == held("store") == before
    assert resume("run", 6) == 0
    assert held("run")[0] == 6 and held("store") == held("run")
    assert len(list(Path("store").rglob("index.safetensors"))) == ranks
    assert not Path("store", REPLACEMENT).exists()


def test_a_full_disk_leaves_the_old_model(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    start("run")
    before = held("run")
    monkeypatch.setattr(log, "write_at", full)
    assert start("run", "--overwrite") == 2 and held("run") == before


@pytest.mark.parametrize("dying", [(PagedPlacer, "replaced_run"), (Store, "take_files")])
@pytest.mark.parametrize("then", ["--resume", "--overwrite"])
def test_a_kill_while_the_stores_change_places_loses_nothing(monkeypatch, dying, then):
    def die(*_):
        raise SystemError

    start("run")
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(*dying, die)
        start("run", "--overwrite", 3)
    new = held("run")
    assert new[0] == 3
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(Trainer, "run", die)
        start("run", then, 4)
    assert held("run") == held("store") == new


def test_a_reader_of_the_old_store_keeps_it(caplog):
    start("run")
    with Store(Path("store"), writable=False):
        assert start("run", "--overwrite", 3) == 0
    assert "in use" in caplog.text and (held("run")[0], held("store")[0]) == (3, 2)


def test_a_store_knows_the_photos_that_it_trained_on():
    start("run")
    assert main(["export", "store", "all.safetensors"]) == 0
    assert len(splatkit.load("all.safetensors").seen) == 9
