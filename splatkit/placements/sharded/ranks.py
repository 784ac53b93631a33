"""A team of processes, joined by torch.distributed.

Small messages go from host to host over gloo, so the host never waits for a GPU to learn a count.
Rows go over NCCL where every rank has a GPU of its own, and otherwise over gloo too.
"""

from __future__ import annotations

import functools
import ipaddress
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.kernels.backend import backend_for
from splatkit.placements.placement import Team
from splatkit.placements.sharded.watchdog import GRACE_SECONDS, Watchdog

P = ParamSpec("P")
T = TypeVar("T")

# Rank 0 may solve poses or sit paused in the viewer for any time. The watchdog finds lost ranks.
_PATIENCE = timedelta(days=20)
_FIRST_MESSAGE_BYTES = 1024
# gloo sums in a ring, over many hops. Up to this size, sending each rank a copy is quicker.
_MOST_BYTES_IN_ONE_HOP = 1 << 19


# Waits for a transfer, and gives what arrived.
Arrival = Callable[[], Tensor]


class Ranks(Team):
    """`address` is the one that gloo listens on, or None to leave that to gloo.

    Attributes:
        sent_bytes: of the rows that this rank has sent to others.
        tile_height: a multiple of every rank's.
        neighbours: how many ranks, this one included, share its device's memory.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, address: str | None, watchdog: Watchdog
    ) -> None:
        self.rank, self.size, self.watchdog = rank, size, watchdog
        self.device, self.sent_bytes = torch.device("cpu"), 0
        self.tile_height = self.neighbours = 1
        self._store, self._address, self._uses_nccl = store, address, False
        self._offered: list[Callable[..., Any]] = []
        with self._explaining(), _starting_patient_threads():
            self._control: Any = _gloo(dist.PrefixStore("control", store), rank, size, address)
        self._data = self._control

    @property
    def transport(self) -> str:
        return "nccl" if self._uses_nccl else "gloo"

    def use(self, device: torch.device) -> None:
        """Choose how rows travel, once every rank knows its device."""
        self.device, on_gpu = device, device.type == "cuda"
        place = (
            str(torch.cuda.get_device_properties(device).uuid) if on_gpu else socket.gethostname()
        )
        kinds, places, tile_heights = zip(
            *self.gather((device.type, place, backend_for(device).tile_height)), strict=True
        )
        if len(set(kinds)) > 1:
            raise InputError("--device", "is a GPU on some ranks only", "Pass --device cpu or cuda")
        self.tile_height, self.neighbours = max(tile_heights), places.count(place)
        if not on_gpu:
            return
        torch.cuda.set_device(device)
        if len(set(places)) < self.size or not dist.is_nccl_available():
            log.warning(
                "Ranks share a GPU, or PyTorch lacks NCCL, so rows travel through the host."
            )
            return
        if dist.is_initialized():
            cause = "sets up its own process group, and this process already has one"
            raise InputError("Training over ranks", cause, "Call destroy_process_group first")
        if self._address and ipaddress.ip_address(self._address).is_loopback:
            # NCCL would listen on the first outward interface.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.PrefixStore("data", self._store)
        dist.init_process_group(
            "nccl", store=store, rank=self.rank, world_size=self.size, device_id=device
        )
        self._data, self._uses_nccl = dist.group.WORLD, True

    def leave(self) -> bool:
        """Wait until no rank needs another. From then on, none counts as lost."""
        self.share([0])
        self.watchdog.close()
        self.share([0])
        return True

    def close(self, cleanly: bool) -> None:
        if self._uses_nccl:
            if not cleanly:
                self._data.abort()
            dist.destroy_process_group()
        groups, self._control, self._data = [self._control], None, None
        self._offered.clear()
        # gloo waits for its transfers when it is dropped, and one to a silent host never ends.
        dropping = threading.Thread(target=groups.clear, daemon=True)
        dropping.start()
        dropping.join(GRACE_SECONDS / 4)

    def total(self, values: Tensor) -> Tensor:
        on_gpu = self._uses_nccl and values.is_cuda
        summed = (values if on_gpu else values.cpu()).contiguous()
        if not on_gpu and 0 < summed.nbytes * (self.size - 1) <= _MOST_BYTES_IN_ONE_HOP:
            copies = summed.detach().expand(self.size, *summed.shape).contiguous()
            arrived = torch.empty_like(copies)
            self._wait(self._control.alltoall_base(arrived, copies, [], []))
            summed = functools.reduce(Tensor.add_, arrived.unbind())
        elif summed.numel():
            self._wait((self._data if on_gpu else self._control).allreduce([summed.view(-1)]))
        return summed.to(values.device)

    def send(self, tensor: Tensor, rank: int) -> None:
        if tensor.numel():
            with self._explaining():
                self._control.send([tensor.cpu()], rank, 0).wait()

    def receive(self, into: Tensor, rank: int) -> Tensor:
        """Fill a tensor on the host with what `rank` sends."""
        if into.numel():
            with self._explaining():
                self._control.recv([into], rank, 0).wait()
        return into

    def agree(self, seconds: float, stop: bool) -> tuple[float, bool]:
        self.watchdog.expect_progress()
        seconds_and_stops = self.share([seconds, stop])
        return float(seconds_and_stops[0, 0]), bool(seconds_and_stops[:, 1].any())

    def share(self, numbers: Sequence[float]) -> np.ndarray:
        """[ranks, K]: every rank's K numbers."""
        return self.swap_counts(np.tile(np.array(numbers, np.float64), (self.size, 1)))()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, which must be small."""
        message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = self.share([len(message)])[:, 0].astype(int).tolist()
        arrived = message.new_empty(sum(lengths))
        sent = [len(message)] * self.size
        self._wait(self._control.alltoall_base(arrived, message.repeat(self.size), lengths, sent))
        return [pickle.loads(each.numpy().tobytes()) for each in arrived.split(lengths)]

    def swap_counts(self, counts: np.ndarray) -> Callable[[], np.ndarray]:
        """Begin to send row r of `counts` to rank r. The function gives a row from each rank."""
        arrived = np.empty_like(counts)
        work = self._control.alltoall_base(
            torch.from_numpy(arrived), torch.from_numpy(counts), [], []
        )

        def wait() -> np.ndarray:
            self._wait(work)
            return arrived

        return wait

    def swap(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        """Begin to send `sent[r]` consecutive rows to each rank r, and to get `received[r]`."""
        self.sent_bytes += rows.nbytes - rows[: sent[self.rank]].nbytes
        leaving = rows.detach() if self._uses_nccl else rows.detach().cpu()
        arrived, device = leaving.new_empty(sum(received), *rows.shape[1:]), rows.device
        if not rows.shape[1:].numel():
            return lambda: arrived.to(device)
        with self._explaining():
            work = self._data.alltoall_base(arrived, leaving, list(received), list(sent))

        def wait() -> Tensor:
            self._wait(work)
            return arrived.to(device)

        return wait

    def route(self, picks: Sequence[Tensor], count: int) -> RankRoute:
        """`picks[r]` holds the indices, among this rank's `count` rows, of those for rank r."""
        sent = [len(each) for each in picks]
        received = self.swap_counts(np.array(sent))().tolist()
        return RankRoute(self, torch.cat(list(picks)), count, sent, received)

    def lead(self, task: Callable[[], T]) -> T:
        if self.rank:
            while (message := self._announce(None))[0] == "call":
                self._offered[message[1]](*message[2], **message[3])
            if message[0] == "error":
                raise message[1]
            return message[1]
        try:
            with self.watchdog.excused():
                result = task()
        except InputError as error:
            self._announce(("error", InputError(error.subject, error.cause, error.remedy)))
            raise
        self._announce(("done", result))
        return result

    def offer(self, collective: Callable[P, T]) -> Callable[P, T]:
        """A function that a led task may call, to have every rank run `collective`."""
        number = len(self._offered)
        self._offered.append(collective)

        def call(*arguments: P.args, **options: P.kwargs) -> T:
            self._announce(("call", number, arguments, options))
            return collective(*arguments, **options)

        return call

    def _announce(self, message: Any) -> Any:
        """Rank 0's `message`. Most fit in one broadcast, which begins with their length."""
        body = b"" if self.rank else pickle.dumps(message)
        data = bytearray(
            (len(body).to_bytes(8, "little") + body).ljust(_FIRST_MESSAGE_BYTES, b"\0")
        )
        first, rest = data[:_FIRST_MESSAGE_BYTES], data[_FIRST_MESSAGE_BYTES:]
        self._broadcast(first)
        if (missing := 8 + int.from_bytes(first[:8], "little") - len(first)) > 0:
            rest = rest or bytearray(missing)
            self._broadcast(rest)
        return pickle.loads(first[8:] + rest) if self.rank else message

    def _broadcast(self, data: bytearray) -> None:
        self._wait(self._control.broadcast([torch.frombuffer(data, dtype=torch.uint8)]))

    def _wait(self, work: Any) -> None:
        with self._explaining():
            work.wait()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self.watchdog.waiting():
                yield
        except RuntimeError as error:
            raise self.watchdog.explain(error) from error


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started within do not preempt others when they wake.

    gloo's network thread spins on a lock that the thread it has preempted holds, so where all
    cores are busy each message would cost a time slice.
    """
    is_changed = False
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes refuse it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                is_changed = True
    try:
        yield
    finally:
        if sys.platform == "linux" and is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _gloo(store: dist.Store, rank: int, size: int, address: str | None) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, _PATIENCE)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], _PATIENCE
    return gloo(store, rank, size, options)


@dataclass(frozen=True, eq=False)
class RankRoute:
    """The sparse all-to-all: chosen rows go to chosen ranks, and sums come back the same way.

    `picked` indexes this rank's `count` rows: `sent[0]` for rank 0, then those for rank 1...
    """

    ranks: Ranks
    picked: Tensor
    count: int
    sent: Sequence[int]
    received: Sequence[int]

    def send(self, rows: Tensor) -> Tensor:
        return self.begin_send(rows)()

    def send_back(self, rows: Tensor) -> Tensor:
        return self.begin_send_back(rows)()

    def begin_send(self, rows: Tensor) -> Arrival:
        return self.ranks.swap(rows.index_select(0, self.picked), self.sent, self.received)

    def begin_send_back(self, rows: Tensor) -> Arrival:
        arrival = self.ranks.swap(rows.contiguous(), self.received, self.sent)
        shape = rows.shape[1:]

        def summed() -> Tensor:
            returned = arrival()
            return returned.new_zeros(self.count, *shape).index_add_(0, self.picked, returned)

        return summed
