"""--ranks N on one machine: this process is rank 0, and starts the others."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from splatkit.core.errors import InputError, RankLost
from splatkit.distributed.start import joined, run_rank
from splatkit.distributed.watchdog import GRACE_SECONDS, STUCK_FACTOR, Watchdog
from splatkit.distributed.worker import IMPORTING_SCRIPT
from splatkit.kernels.backend import choose_device
from splatkit.training.request import Request
from splatkit.training.run import Result
from splatkit.training.watching import Watcher

Worker = subprocess.Popen[bytes]
_POLL_SECONDS = 0.05
# Seconds in which even a busy machine imports torch.
_LEAST_START = 60


def run_spawned(request: Request, watchers: Sequence[Watcher]) -> Result:
    if script := os.environ.get(IMPORTING_SCRIPT):
        cause = "trains when it is imported, and other ranks import it for its method"
        raise InputError(script, cause, 'Train under if __name__ == "__main__":')
    request.folder.check_free(request.resume, request.overwrite)
    choose_device(request.config.device)
    size, threads = request.config.ranks, max(1, torch.get_num_threads() // request.config.ranks)
    with ExitStack() as stack:
        # A file in a private folder, so that nothing listens beyond the loopback interface.
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="splatkit-")))
        store = dist.FileStore(str(meeting / "store"))
        (meeting / "request").write_bytes(_described(request))
        workers = [
            stack.enter_context(_worker(meeting, rank, size, threads)) for rank in range(1, size)
        ]
        _await_start(store, workers, request.config.rank_timeout)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)

        joining = True

        def watch(watchdog: Watchdog) -> None:
            def unblock() -> bool:
                for worker in workers:
                    worker.kill()
                return not (joining or watchdog.is_stuck or ranks.device.type == "cuda")

            watchdog.probe, watchdog.unblock = lambda: _ending(workers), unblock

        with joined(store, 0, size, seconds=request.config.rank_timeout, prepare=watch) as ranks:
            joining = False
            return run_rank(ranks, 0, request, watchers)


def _await_start(store: dist.Store, workers: Sequence[Worker], seconds: float) -> None:
    """Importing may be slow, so a worker that computes is given longer, as one in a step is."""
    starting = {rank: psutil.Process(worker.pid) for rank, worker in enumerate(workers, 1)}
    used, last_work = dict.fromkeys(starting, 0.0), dict.fromkeys(starting, 0.0)
    # Time is counted in polls, so that a job that is suspended as a whole goes on later.
    for now in itertools.count(0, _POLL_SECONDS):
        if ending := _ending(workers):
            raise RankLost(ending)
        starting = {r: each for r, each in starting.items() if not store.check([f"started/{r}"])}
        if not starting:
            return
        for rank, process in starting.items():
            with suppress(psutil.NoSuchProcess):
                if (total := sum(process.cpu_times()[:2])) > used[rank]:
                    used[rank], last_work[rank] = total, now
            if now - last_work[rank] > seconds or now > max(STUCK_FACTOR * seconds, _LEAST_START):
                workers[rank - 1].kill()
                raise RankLost(f"Rank {rank} has stalled while starting (see --rank-timeout)")
        time.sleep(_POLL_SECONDS)


def _described(request: Request) -> bytes:
    """Two pickles: what a worker needs before it can find the request's method, and the request."""
    named = getattr(request.method, "func", request.method)
    in_script = getattr(named, "__module__", None) == "__main__"
    script = getattr(sys.modules["__main__"], "__file__", None) if in_script else None
    try:
        if in_script and script is None:
            raise pickle.PicklingError
        return pickle.dumps((sys.path, sys.argv, script)) + pickle.dumps(request)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        subject = f"--ranks with the method {request.config.method}"
        remedy = "Define it at the top level of a module or a script"
        raise InputError(subject, "other processes cannot import it", remedy) from error


@contextmanager
def _worker(meeting: Path, rank: int, size: int, threads: int) -> Iterator[Worker]:
    command = [sys.executable, "-m", "splatkit.distributed.worker", meeting, str(rank), str(size)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    # A worker ends when its input does, so none outlives this process.
    worker = subprocess.Popen([*map(str, command)], stdin=subprocess.PIPE, env=environment)
    try:
        yield worker
    finally:
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(timeout=GRACE_SECONDS)
        worker.kill()
        worker.wait()


def _ending(workers: Sequence[Worker]) -> str | None:
    """How a worker that failed ended. A signal is the likelier cause, so it comes first."""
    failed = [(status, rank) for rank, each in enumerate(workers, 1) if (status := each.poll())]
    if not failed:
        return None
    status, rank = min(failed)
    if status < 0:
        return f"Rank {rank} was ended by a signal ({signal.strsignal(-status)})"
    return f"Rank {rank} exited with status {status}"
