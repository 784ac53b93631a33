"""Starting a run's ranks: on one machine by this process, which is rank 0, or by a launcher."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from splatkit.core.errors import InputError, RankLost, log
from splatkit.core.files import write_text
from splatkit.core.resources import own_program
from splatkit.kernels.backend import choose_device
from splatkit.placements.sharded.cluster import JOIN_SECONDS, Job, file_store, meet, own_address
from splatkit.placements.sharded.ranks import Ranks
from splatkit.placements.sharded.watchdog import GRACE_SECONDS, STUCK_FACTOR, Watchdog
from splatkit.training.config import Config, with_changes
from splatkit.training.reporting import LiveRun, Watcher
from splatkit.training.request import Request
from splatkit.training.run import Result
from splatkit.training.signals import Interrupted

# What each rank does with the request, given the watchers, the ranks and its number on its host.
Work = Callable[[Request, Sequence[Watcher], Ranks, int], Result]
LOOPBACK = "127.0.0.1"
# Hosts may keep their inputs in different places, and name their devices differently.
_PER_HOST = ("scene", "init", "device")
_LAUNCHER_FILE = ".launcher"


@contextmanager
def joined(
    store: dist.Store,
    rank: int,
    size: int,
    address: str | None = LOOPBACK,
    seconds: float = Config.rank_timeout,
    prepare: Callable[[Watchdog], None] = lambda _: None,
) -> Iterator[Ranks]:
    """Be one of the ranks. However the block ends, the others learn of it."""
    watchdog, ranks, cleanly = Watchdog(store, rank, size, seconds), None, False
    try:
        prepare(watchdog)
        ranks = Ranks(store, rank, size, address, watchdog)
        try:
            yield ranks
        except Interrupted:
            cleanly = ranks.leave()
            raise
        cleanly = ranks.leave()
    except BaseException as error:
        if not cleanly:
            watchdog.publish(error)
        raise
    finally:
        if ranks is not None:
            ranks.close(cleanly)
        watchdog.close()


def run_rank(
    work: Work, ranks: Ranks, local_rank: int, request: Request, watchers: Sequence[Watcher] = ()
) -> Result:
    ranks.watchdog.seconds = request.config.rank_timeout
    with _only_errors_logged() if ranks.rank else nullcontext():
        return work(request, watchers, ranks, local_rank)


def run_launched(
    work: Work,
    job: Job,
    resolve: Callable[..., Request],
    overrides: dict[str, Any],
    own: dict[str, Any],
    watchers: Sequence[Watcher],
) -> Result:
    """Under torchrun or srun. Only rank 0 needs the run folder and the config file.

    `resolve` gives the user's request, and takes `resume` and `overwrite` in place of theirs.
    `own` are the request's fields that each rank has from its own program.
    """
    if overrides.get("ranks", job.size) != job.size:
        cause = f"is {overrides['ranks']}, and the launcher started {job.size} processes"
        raise InputError("--ranks", cause, "Leave it out")
    given = {name: value for name, value in overrides.items() if name == "rank_timeout"}
    seconds = with_changes(Config(), given).rank_timeout
    store = meet(job, seconds if given else JOIN_SECONDS)
    with joined(store, job.rank, job.size, own_address(job), seconds) as ranks:
        common = {name: value for name, value in overrides.items() if name not in _PER_HOST}
        if len(set(ranks.gather(repr(sorted(common.items()))))) > 1:
            cause = "were given different settings, and together they train one scene"
            raise InputError(f"The {job.size} ranks", cause, "Run the same command on each")
        request = ranks.lead(
            lambda: dataclasses.replace(_restarted(resolve), method=None, scene=None)
        )
        paths = {name: os.fspath(overrides[name]) for name in _PER_HOST if name in overrides}
        config = dataclasses.replace(request.config, **paths) if job.rank else request.config
        # The folder may be resumed on another machine, so it must not ask for these ranks.
        config = dataclasses.replace(config, ranks=1)
        request = dataclasses.replace(request, config=config, **own)
        marks = [] if config.blocks else [_mark_launcher]
        return run_rank(work, ranks, job.local_rank, request, [*marks, *watchers])


def _restarted(resolve: Callable[..., Request]) -> Request:
    """When torchrun starts its ranks again, they go on with the run that they began."""
    with suppress(InputError, OSError):
        resumed = resolve(resume=True, overwrite=False)
        if (resumed.folder.path / _LAUNCHER_FILE).read_bytes() == _launcher().encode():
            return resumed
    return resolve()


def _mark_launcher(run: LiveRun) -> AbstractContextManager[Callable[[object], None]]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        write_text(Path(run.folder) / _LAUNCHER_FILE, _launcher())
    return nullcontext(lambda progress: None)


def _launcher() -> str:
    parent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {parent.pid} {parent.create_time():.0f}\n"


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    # A filter, since a saved level comes back wrong when ranks share a process.
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    log.addFilter(is_error)
    try:
        yield
    finally:
        log.removeFilter(is_error)


Worker = subprocess.Popen[bytes]
_POLL_SECONDS = 0.05
# Seconds in which even a busy machine imports torch.
_LEAST_START = 60


def run_spawned(work: Work, request: Request, watchers: Sequence[Watcher]) -> Result:
    request.folder.check_free(request.resume, request.overwrite)
    choose_device(request.config.device)
    size, threads = request.config.ranks, max(1, torch.get_num_threads() // request.config.ranks)
    with ExitStack() as stack:
        # A file in a private folder, so that nothing listens beyond the loopback interface.
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="splatkit-")))
        store = file_store(meeting)
        (meeting / "request").write_bytes(_described(work, request))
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
            return run_rank(work, ranks, 0, request, watchers)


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
                # On Windows, an environment's python.exe only starts the real one.
                family = [process, *process.children()]
                if (total := sum(sum(each.cpu_times()[:2]) for each in family)) > used[rank]:
                    used[rank], last_work[rank] = total, now
            if now - last_work[rank] > seconds or now > max(STUCK_FACTOR * seconds, _LEAST_START):
                workers[rank - 1].kill()
                raise RankLost(f"Rank {rank} has stalled while starting (see --rank-timeout)")
        time.sleep(_POLL_SECONDS)


def _described(work: Work, request: Request) -> bytes:
    """Two pickles: where to import from, and the work. A script's own code travels by value."""
    import cloudpickle

    try:
        return pickle.dumps((sys.path, sys.argv)) + cloudpickle.dumps((work, _for_others(request)))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        cause = f"must send your method, losses and scene to other processes, and cannot ({error})"
        remedy = "Keep open files, locks and the like out of what they refer to"
        raise InputError("--ranks", cause, remedy) from error


def _for_others(request: Request) -> Request:
    """The callback stays here. The other ranks need only know that there is one."""
    callback = None if request.additions.callback is None else id
    additions = dataclasses.replace(request.additions, callback=callback)
    return dataclasses.replace(request, additions=additions)


@contextmanager
def _worker(meeting: Path, rank: int, size: int, threads: int) -> Iterator[Worker]:
    command, environment = own_program("splatkit.training.sharded.worker", meeting, rank, size)
    environment |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    # A worker ends when its input does, so none outlives this process.
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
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
