"""Finding the other ranks of a process that torchrun or srun started."""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from splatkit.core.errors import InputError, RankLost
from splatkit.distributed.watchdog import GRACE_SECONDS

JOIN_SECONDS = 600
_FIRST_SLURM_PORT, _SLURM_PORTS = 20_000, 10_000


@dataclass(frozen=True)
class Seat:
    """This process's place in a launcher's job. `host` and `port` are the rendezvous store's."""

    rank: int
    size: int
    local_rank: int
    host: str
    port: int
    launcher_keeps_store: bool = False


def find_seat(environment: Mapping[str, str]) -> Seat | None:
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
        return Seat(rank, size, number("LOCAL_RANK", rank), host, port, keeps == "True")
    if (size := number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        host = environment.get("MASTER_ADDR") or _first(environment.get("SLURM_STEP_NODELIST", ""))
        step = 16 * number("SLURM_JOB_ID", 0, 2**63) + number("SLURM_STEP_ID", 0, 2**63)
        port = number("MASTER_PORT", _FIRST_SLURM_PORT + step % _SLURM_PORTS)
        return Seat(
            number("SLURM_PROCID", limit=size), size, number("SLURM_LOCALID", 0), host, port
        )
    return None


def meet(seat: Seat, seconds: float = JOIN_SECONDS) -> dist.Store:
    """Wait `seconds` for every rank, and give a store that holds nothing of an earlier attempt."""
    outcome: SimpleQueue[dist.Store | Exception] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(_meet(seat, seconds))
        except Exception as error:
            outcome.put(error)

    # On a thread, since a call to a store whose host has stalled does not return.
    threading.Thread(target=attempt, name="splatkit-meeting", daemon=True).start()
    try:
        found = outcome.get(timeout=seconds + GRACE_SECONDS)
    except Empty:
        raise _not_met(seat, seconds) from None
    if isinstance(found, Exception):
        raise found
    return found


def _meet(seat: Seat, seconds: float) -> dist.Store:
    is_master = seat.rank == 0 and not seat.launcher_keeps_store
    try:
        store = dist.TCPStore(
            seat.host,
            seat.port,
            is_master=is_master,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=_listener(seat) if is_master else None,
        )
        name = _fresh_name(dist.PrefixStore("splatkit", store), seat, seconds)
    except RankLost:
        raise
    except (RuntimeError, OSError) as error:
        cause = f"is no place for the ranks to meet ({str(error).splitlines()[0]})"
        remedy = "Set MASTER_ADDR to an address of rank 0's host, and MASTER_PORT to a free port"
        raise InputError(f"{seat.host}:{seat.port}", cause, remedy) from error
    store.set_timeout(timedelta(seconds=JOIN_SECONDS))
    return dist.PrefixStore(f"splatkit/{name}", store)


def _listener(seat: Seat) -> int:
    """A socket on the rendezvous address alone. The store's own would listen on every address."""
    family, target = _resolved(seat)
    return socket.create_server(target, family=family).detach()


def _resolved(seat: Seat) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(seat.host, seat.port, type=socket.SOCK_STREAM)
    family, _, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, target


def own_address(seat: Seat) -> str | None:
    """That of the interface which leads to the rendezvous host, unless the user has named one.

    gloo would take what the host's name resolves to, which is often the loopback address.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return None
    family, target = _resolved(seat)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This only picks a route; nothing is sent.
        return str(probe.getsockname()[0])


def _fresh_name(store: dist.Store, seat: Seat, seconds: float) -> str:
    """torchrun keeps its store over restarts, so rank 0 echoes a token that each has just drawn."""
    token, deadline = secrets.token_hex(8), time.monotonic() + seconds
    store.set(f"token/{seat.rank}", token)
    keys = [f"token/{rank}" for rank in range(seat.size)]
    while time.monotonic() < deadline:
        if seat.rank == 0:
            if store.check(keys):
                store.set("tokens", json.dumps([each.decode() for each in store.multi_get(keys)]))
            if store.add(f"joined/{token}", 0) == seat.size - 1:
                store.set(f"met/{token}", "")
                return token
        elif store.check(["tokens"]):
            tokens = json.loads(store.get("tokens"))
            if token in tokens:
                store.add(f"joined/{tokens[0]}", 1)
                store.wait([f"met/{tokens[0]}"])
                return str(tokens[0])
        time.sleep(0.05)
    raise _not_met(seat, seconds)


def _not_met(seat: Seat, seconds: float) -> RankLost:
    where = f"{seat.host}:{seat.port} within {seconds:g} seconds (see --rank-timeout)"
    return RankLost(f"Not all {seat.size} ranks reached {where}")


def _first(hosts: str) -> str:
    """Of a Slurm host list, such as gpu[03-07,12],login1."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
