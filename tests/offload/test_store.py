"""The store reopens at its last checkpoint or names the damage, whatever happens to it."""

import errno
import mmap
import os
import random
import signal
import time
from contextlib import closing

import numpy as np
import pytest

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError
from splatkit.placements.paged import direct_io, log
from splatkit.placements.paged.direct_io import ALIGNMENT, aligned_bytes
from splatkit.placements.paged.host_cache import HostCache
from splatkit.placements.paged.log import BlockLog, segment_files
from splatkit.placements.paged.store import INDEX, Snapshot, Store

KEYS, SIZE = 40, 2 * ALIGNMENT


def content(key, version):
    return np.frombuffer(np.random.default_rng([key, version]).bytes(SIZE), np.uint8)


def versions_at(generation):
    """Generation 0 writes every key, and each later one some that depend on it alone."""
    versions = [0] * KEYS
    for number in range(1, generation + 1):
        for key in changed_by(number):
            versions[key] = number
    return versions


def changed_by(generation):
    return random.Random(generation).sample(range(KEYS), 15) if generation else range(KEYS)


def advance(store, generations, committed=lambda generation: None, overlap=True):
    first = store.snapshot.metadata["generation"] + 1 if store.snapshot else 0
    with closing(HostCache(store.log, 8, SIZE, overlap)) as cache:
        for generation in range(first, first + generations):
            for key in changed_by(generation):
                entry = cache.pin_blank(key, SIZE)
                cache.arena[entry.slot] = content(key, generation)
                cache.unpin([entry])
            if generation % 2 == 0:
                cache.flush()
                store.commit(Snapshot({}, {"generation": generation}))
                committed(generation)


def checked_generation(folder):
    with Store(folder, writable=False) as store:
        generation, buffer = store.snapshot.metadata["generation"], aligned_bytes(SIZE)
        for key, version in enumerate(versions_at(generation)):
            store.log.read(key, buffer)
            assert np.array_equal(buffer, content(key, version)), (generation, key)
    return generation


@pytest.fixture
def folder(tmp_path):
    with Store(tmp_path, writable=True) as store:
        advance(store, 5)
    return tmp_path


def counting(function, counts, place):
    def counted(*arguments, **options):
        counts[place] += 1
        try:
            return function(*arguments, **options)
        finally:
            counts[place] -= 1

    return counted


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.forks
def test_a_kill_at_any_moment_costs_only_the_work_since_the_checkpoint(folder):
    """Shared memory tells what the child was doing, and the last commit that it knew to be done."""
    shared, moments = np.frombuffer(mmap.mmap(-1, 32), np.int64), random.Random(0)
    phases = {"write": 1, "_evacuate": 2, "prepare": 3}
    killed_in = np.zeros(4, int)
    for kill in range(50):
        shared[1:] = 0
        if (child := os.fork()) == 0:
            try:
                for name, place in phases.items():
                    setattr(BlockLog, name, counting(getattr(BlockLog, name), shared, place))
                advance(Store(folder, writable=True), 10**6, lambda done: shared.put(0, done))
            finally:
                os._exit(1)
        deadline = time.monotonic() + 30
        least = shared[0] + (kill % 5 == 0)
        while not (shared[0] >= least and shared[1 + kill % 3]) and time.monotonic() < deadline:
            time.sleep(3e-4)
        time.sleep(moments.choice([0, moments.uniform(0, 0.02)]))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        killed_in += shared > 0
        assert checked_generation(folder) >= shared[0]
    assert killed_in[1:].all() and shared[0] > 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("room", [0, 7, 31, 50, 77])
def test_a_full_disk_leaves_the_last_checkpoint(folder, monkeypatch, room, overlap):
    writes, committed = iter(range(room)), [4]

    def write_at(path, offset, data):
        if next(writes, None) is None:
            direct_io.write_at(path, offset, data[:ALIGNMENT])
            raise OSError(errno.ENOSPC, "No space left on device")
        direct_io.write_at(path, offset, data)

    with monkeypatch.context() as patch, Store(folder, writable=True) as store:
        patch.setattr(log, "write_at", write_at)
        with pytest.raises(WriteError, match="No space left"):
            advance(store, 100, committed.append, overlap)
    assert checked_generation(folder) == committed[-1]
    with Store(folder, writable=True) as store:
        advance(store, 2)
    assert checked_generation(folder) == committed[-1] + 2


def test_a_flipped_byte_is_named_or_lies_in_a_dead_record(folder):
    places, named = random.Random(0), 0
    for path in [folder / INDEX] * 20 + places.choices(list(segment_files(folder).values()), k=30):
        sound = path.read_bytes()
        damaged = bytearray(sound)
        damaged[places.randrange(len(sound))] ^= 1 << places.randrange(8)
        path.write_bytes(damaged)
        try:
            assert checked_generation(folder) == 4
        except InputError as error:
            assert error.subject == str(path)
            named += 1
        path.write_bytes(sound)
    assert named > 35


@pytest.mark.parametrize("cause", ["is missing", "cut short"])
def test_a_lost_file_is_named_on_opening(folder, cause):
    path = max(segment_files(folder).values())
    path.unlink() if cause == "is missing" else path.write_bytes(b"")
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        Store(folder, writable=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.forks
def test_a_second_process_is_refused(folder):
    opened, signal_opened = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with Store(folder, writable=True):
                os.write(signal_opened, b"!")
                time.sleep(60)
        finally:
            os._exit(0)
    try:
        os.close(signal_opened)
        assert os.read(opened, 1)
        for options in ({"writable": False}, {"writable": True, "fresh": True}):
            with pytest.raises(InputError, match="in use by another process"):
                Store(folder, **options)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(opened)
    assert checked_generation(folder) == 4


def test_compaction_bounds_the_files(folder):
    with Store(folder, writable=True) as store:
        advance(store, 30)
        assert store.log.bytes_compacted
    assert sum(path.stat().st_size for path in segment_files(folder).values()) < 1.4 * KEYS * SIZE
    assert checked_generation(folder) == 34


def test_starting_afresh_deletes_only_the_store(folder):
    (folder / "notes.blocks").write_text("mine")
    with Store(folder, writable=True, fresh=True) as store:
        assert store.used_bytes()
        store.clear()
        assert store.snapshot is None
    assert {path.name for path in folder.iterdir()} - {"store.lock"} == {"notes.blocks"}
