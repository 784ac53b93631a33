"""Ranks as threads of this process. They talk over real gloo sockets, and start in no time."""

import threading

import pytest
import torch
import torch.distributed as dist

from splatkit.api import launch
from splatkit.training.request import resolve
from splatkit.training.sharded.start import joined, run_rank

CPU = torch.device("cpu")


def outcomes(size, task, device=CPU, seconds=60.0):
    """What `task(ranks)` returns or raises on each rank."""
    store, found = dist.HashStore(), [None] * size

    def run(rank):
        try:
            with (
                joined(store, rank, size, seconds=seconds) as ranks,
                # A GPU's backward passes share a thread, where ranks would wait for each other.
                torch.autograd.set_multithreading_enabled(False),
            ):
                ranks.watchdog.unblock = lambda: True  # It must never end the test's process.
                if device is not None:
                    ranks.use(device)
                found[rank] = task(ranks)
        except BaseException as error:
            found[rank] = error.with_traceback(None) if hasattr(error, "remedy") else error

    threads = [threading.Thread(target=run, args=[rank], daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(300)
    assert not any(thread.is_alive() for thread in threads), found
    return found


def on_ranks(size, task, device=CPU):
    found = outcomes(size, task, device)
    for each in sorted(found, key=lambda each: type(each).__name__ == "RankLost"):
        if isinstance(each, BaseException):
            raise each
    return found


def train_on(size, settings, watchers=(), **request):
    """Rank 0's result."""
    asked = resolve({"device": "cpu"} | settings, **request)
    before = torch.get_num_threads()
    try:
        return on_ranks(
            size, lambda ranks: run_rank(launch.run_here, ranks, 0, asked, watchers), None
        )[0]
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def ranks_as_threads():
    """--ranks then starts no process."""

    def run(work, request, watchers):
        return on_ranks(
            request.config.ranks, lambda ranks: run_rank(work, ranks, 0, request), None
        )[0]

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "run_spawned", run)
        yield
    torch.set_num_threads(threads)
