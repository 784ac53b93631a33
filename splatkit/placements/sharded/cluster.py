"""Finding the other ranks of a process that torchrun or srun started."""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from splatkit.core.errors import InputError, RankLost
from splatkit.core.files import narrow_path
from splatkit.placements.sharded.watchdog import GRACE_SECONDS

JOIN_SECONDS = 600
_FIRST_SLURM_PORT, _SLURM_PORTS = 20_000, 10_000


@dataclass(frozen=True)
class Job:
    """A launcher's job, and this process's rank in it. `host` and `port` are where ranks meet."""

    rank: int
    size: int
    local_rank: int
    host: str
    port: int
    launcher_keeps_store: bool = False


def find_job(environment: Mapping[str, str]) -> Job | None:
    """None unless torchrun, or srun with several tasks, started this process."""

    def number(name: str, default: int | None = None, limit: float = 2**16) -> int:
        text = environment.get(name, "" if default is None else str(default))
        if not (text.isdecimal() and int(text) < limit):
            cause = f"is {text!r}" if name in environment else "is not set"
            raise InputError(f"The variable {name}", cause, "Start the ranks with torchrun or srun")
        return int(text)

    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys():
        size, keeps = number("WORLD_SIZE"), environment.get("TORCHELASTIC_USE_AGENT_STORE")
        host, port = environment["MASTER_ADDR"], number("MASTER_PORT")
        rank = number("RANK", limit=size)
        return Job(rank, size, number("LOCAL_RANK", rank), host, port, keeps == "True")
    if (size := number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        host = environment.get("MASTER_ADDR") or _first(environment.get("SLURM_STEP_NODELIST", ""))
        step = 16 * number("SLURM_JOB_ID", 0, 2**63) + number("SLURM_STEP_ID", 0, 2**63)
        port = number("MASTER_PORT", _FIRST_SLURM_PORT + step % _SLURM_PORTS)
        return Job(number("SLURM_PROCID", limit=size), size, number("SLURM_LOCALID", 0), host, port)
    return None


def file_store(folder: Path) -> dist.Store:
    """Where the ranks of one machine meet."""
    # On Windows, torch takes the path for one in the system's code page, as of a user named José.
    path: Any = str(narrow_path(folder) / "store")
    return dist.FileStore(path.encode("mbcs", "replace") if sys.platform == "win32" else path)


def meet(job: Job, seconds: float = JOIN_SECONDS) -> dist.Store:
    """Wait `seconds` for every rank, and give a store that holds nothing of an earlier attempt."""
    outcome: SimpleQueue[dist.Store | Exception] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(_meet(job, seconds))
        except Exception as error:
            outcome.put(error)

    # On a thread, since a call to a store whose host has stalled does not return.
    threading.Thread(target=attempt, name="splatkit-meeting", daemon=True).start()
    try:
        found = outcome.get(timeout=seconds + GRACE_SECONDS)
    except Empty:
        raise _not_met(job, seconds) from None
    if isinstance(found, Exception):
        raise found
    return found


def _meet(job: Job, seconds: float) -> dist.Store:
    is_master = job.rank == 0 and not job.launcher_keeps_store
    try:
        store = dist.TCPStore(
            job.host,
            job.port,
            is_master=is_master,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=_listener(job) if is_master else None,
            use_libuv=sys.platform != "win32",  # PyTorch is built without it there.
        )
        name = _fresh_name(dist.PrefixStore("splatkit", store), job, seconds)
    except RankLost:
        raise
    except (RuntimeError, OSError) as error:
        cause = f"is no place for the ranks to meet ({str(error).splitlines()[0]})"
        remedy = "Set MASTER_ADDR to an address of rank 0's host, and MASTER_PORT to a free port"
        raise InputError(f"{job.host}:{job.port}", cause, remedy) from error
    store.set_timeout(timedelta(seconds=JOIN_SECONDS))
    return dist.PrefixStore(f"splatkit/{name}", store)


def _listener(job: Job) -> int:
    """A socket on the rendezvous address alone. The store's own would listen on every address."""
    family, target = _resolved(job)
    return socket.create_server(target, family=family).detach()


def _resolved(job: Job) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(job.host, job.port, type=socket.SOCK_STREAM)
    family, _, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, target


def own_address(job: Job) -> str | None:
    """That of the interface which leads to the rendezvous host, unless the user has named one.

    gloo would take what the host's name resolves to, which is often the loopback address.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return None
    family, target = _resolved(job)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This only picks a route; nothing is sent.
        return str(probe.getsockname()[0])


def _fresh_name(store: dist.Store, job: Job, seconds: float) -> str:
    """torchrun keeps its store over restarts, so rank 0 echoes a token that each has just drawn."""
    token, deadline = secrets.token_hex(8), time.monotonic() + seconds
    store.set(f"token/{job.rank}", token)
    keys = [f"token/{rank}" for rank in range(job.size)]
    while time.monotonic() < deadline:
        if job.rank == 0:
            if store.check(keys):
                store.set("tokens", json.dumps([each.decode() for each in store.multi_get(keys)]))
            if store.add(f"joined/{token}", 0) == job.size - 1:
                store.set(f"met/{token}", "")
                return token
        elif store.check(["tokens"]):
            tokens = json.loads(store.get("tokens"))
            if token in tokens:
                store.add(f"joined/{tokens[0]}", 1)
                store.wait([f"met/{tokens[0]}"])
                return str(tokens[0])
        time.sleep(0.05)
    raise _not_met(job, seconds)


def _not_met(job: Job, seconds: float) -> RankLost:
    where = f"{job.host}:{job.port} within {seconds:g} seconds (see --rank-timeout)"
    return RankLost(f"Not all {job.size} ranks reached {where}")


def _first(hosts: str) -> str:
    """Of a Slurm host list, such as gpu[03-07,12],login1."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
