import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from splatkit.core.errors import InputError
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.sfm.store import cached


class Builder:
    calls = 0

    def __call__(self, folder, scratch):
        self.calls += 1
        (scratch / "temporary").touch()
        (folder / "result").write_text("done")


def test_simultaneous_starts_build_once():
    build, together = Builder(), threading.Barrier(4)

    def start(_):
        together.wait()
        return (cached("test", [b"a"], build) / "result").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == ["done"] * 4
    assert build.calls == 1


@pytest.mark.parametrize("name", ["result", "manifest.json"])
def test_a_damaged_entry_is_built_again(name):
    build = Builder()
    (cached("test", [b"a"], build) / name).write_text("dome")
    assert (cached("test", [b"a"], build) / "result").read_text() == "done"
    assert build.calls == 2


def test_a_full_disk_leaves_no_entry(cache):
    def fail(folder, scratch):
        (folder / "result").write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(InputError, match="SPLATKIT_CACHE"):
        cached("test", [b"a"], fail)
    assert not list(cache.rglob("result"))


def test_work_goes_on_without_a_usable_cache(cache, caplog):
    cache.write_text("a file in the folder's place")
    assert (cached("test", [b"a"], Builder()) / "result").read_text() == "done"
    assert "SPLATKIT_CACHE" in caplog.text


def test_an_entry_of_version_1_is_reused(cache):
    entry = cache / "test" / "fa4fa80ae732dc5fdbfee973"
    entry.mkdir(parents=True)
    (entry / "manifest.json").write_text('{"version": 1, "files": {}}')
    assert cached("test", [b"a"], None) == entry


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_fingerprints_follow_content_and_not_names(tmp_path, size):
    for name, last in (("a", b"x"), ("b", b"x"), ("c", b"y")):
        (tmp_path / name).write_bytes(bytes(size) + last)
    a, b, c = (fingerprint(tmp_path / name) for name in "abc")
    assert a == b != c


def edit_between_the_samples(path):
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"x")


def test_any_edit_of_a_large_file_is_solved_anew(tmp_path):
    (photo := tmp_path / "photo").write_bytes(bytes(3_000_000))
    build, times = Builder(), photo.stat()
    first = cached("test", [photo], build)
    edit_between_the_samples(photo)
    os.utime(photo, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert cached("test", [photo], build) != first and build.calls == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_releases_entry_of_a_large_file_serves_unless_that_is_newer(cache, tmp_path, is_edited):
    (photo := tmp_path / "photo").write_bytes(bytes(3_000_000))
    os.utime(photo, (1e9, 1e9))
    old = cache / "test" / "74819efbd5c60da6157cc08d"
    old.mkdir(parents=True)
    (old / "manifest.json").write_text('{"version": 1, "files": {}}')
    os.utime(old / "manifest.json", (1.1e9, 1.1e9))
    if is_edited:
        edit_between_the_samples(photo)
    build = Builder()
    cached("test", [photo], build)
    assert build.calls == is_edited and old.exists() == is_edited
