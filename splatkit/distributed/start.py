"""A run as one rank of many, whoever started the processes."""

from __future__ import annotations

import dataclasses
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from splatkit.blocks.training import check_supported, run_blocks
from splatkit.core.errors import InputError, log
from splatkit.core.files import write_text
from splatkit.distributed.cluster import JOIN_SECONDS, Seat, meet, own_address
from splatkit.distributed.copies import check_same_files, check_same_scene
from splatkit.distributed.placer import ShardPlacer, device_of
from splatkit.distributed.pooled.placer import PooledPlacer
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.tiles import TilePlacer
from splatkit.distributed.watchdog import Watchdog
from splatkit.scenes import load_scene
from splatkit.training.config import Config
from splatkit.training.config_file import with_changes
from splatkit.training.field_run import FieldRun
from splatkit.training.registry import MethodFactory
from splatkit.training.request import Request
from splatkit.training.run import Result, Run
from splatkit.training.signals import Interrupted, stop_requests
from splatkit.training.watching import LiveRun, Watcher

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
    ranks: Ranks, local_rank: int, request: Request, watchers: Sequence[Watcher] = ()
) -> Result:
    ranks.watchdog.seconds = request.config.rank_timeout
    with _only_errors_logged() if ranks.rank else nullcontext():
        if request.config.blocks:
            return _run_blocks(ranks, local_rank, request, watchers)
        if request.config.method == "nerf":
            return FieldRun(request, TilePlacer(ranks, local_rank)).execute(watchers)
        if request.config.offload:
            return Run(request, PooledPlacer(ranks, local_rank, request)).execute(watchers)
        placer = ShardPlacer(ranks, local_rank)
        result = Run(request, placer).execute(watchers)
    return dataclasses.replace(result, held=placer.shards.own_model) if ranks.rank else result


def _run_blocks(
    ranks: Ranks, local_rank: int, request: Request, watchers: Sequence[Watcher]
) -> Result:
    config, path = request.config, Path(request.config.scene)
    check_supported(config)
    if not config.update:
        check_same_scene(ranks, load_scene(path, config.capture, hold_out=config.eval))
    elif path.exists():
        check_same_files(ranks, path, sorted(filter(Path.is_file, [path, *path.rglob("*")])))
    # Blocks train apart, so no step tells the ranks that one of them was asked to stop.
    with stop_requests() as wants_stop:
        ranks.watchdog.wants_stop = wants_stop
        try:
            return run_blocks(request, ranks, device_of(local_rank, config), watchers)
        finally:
            ranks.watchdog.wants_stop = None


def run_launched(
    seat: Seat,
    resolve: Callable[..., Request],
    overrides: dict[str, Any],
    method: MethodFactory | None,
    watchers: Sequence[Watcher],
) -> Result:
    """Under torchrun or srun. Only rank 0 needs the run folder and the config file.

    `resolve` gives the user's request, and takes `resume` and `overwrite` in place of theirs.
    """
    if overrides.get("ranks", seat.size) != seat.size:
        cause = f"is {overrides['ranks']}, and the launcher started {seat.size} processes"
        raise InputError("--ranks", cause, "Leave it out")
    given = {name: value for name, value in overrides.items() if name == "rank_timeout"}
    seconds = with_changes(Config(), given).rank_timeout
    store = meet(seat, seconds if given else JOIN_SECONDS)
    with joined(store, seat.rank, seat.size, own_address(seat), seconds) as ranks:
        common = {name: value for name, value in overrides.items() if name not in _PER_HOST}
        if len(set(ranks.gather(repr(sorted(common.items()))))) > 1:
            cause = "were given different settings, and together they train one scene"
            raise InputError(f"The {seat.size} ranks", cause, "Run the same command on each")
        request = ranks.lead(lambda: dataclasses.replace(_restarted(resolve), method=None))
        own = {name: os.fspath(overrides[name]) for name in _PER_HOST if name in overrides}
        config = dataclasses.replace(request.config, **own) if seat.rank else request.config
        # The folder may be resumed on another machine, so it must not ask for these ranks.
        config = dataclasses.replace(config, ranks=1)
        request = dataclasses.replace(request, config=config, method=method)
        marks = [] if config.blocks else [_mark_launcher]
        return run_rank(ranks, seat.local_rank, request, [*marks, *watchers])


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
