"""The pretend GPU's streams. All work is done at once, and they note what nothing put in order.

Each stream, event and the host has a clock: how much of every stream's work it has waited for.
Reading counts as writing does, and a part of an allocation as all of it.
"""

import itertools
import threading
import time
import traceback
import weakref
from contextlib import contextmanager

faults = []
_allocations = weakref.WeakValueDictionary()
_lock = threading.RLock()
_handles = itertools.count(0x5000, 8)
_host, _latest, _copies = {}, {}, []


def note(fault):
    stack = [f for f in traceback.extract_stack() if "site-packages" not in f.filename]
    callers = [f"{f.filename}:{f.lineno}" for f in stack if "pretend_" not in f.filename]
    faults.append(f"{fault}, at {' from '.join(callers[:-4:-1])}")


def _advance(clock, to):
    with _lock:
        clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in to.items()})


def _host_waits(clock):
    with _lock:
        _advance(_host, clock)
        done = [copy for copy in _copies if copy[1] <= _host.get(copy[0], 0)]
        _copies[:] = [copy for copy in _copies if copy[1] > _host.get(copy[0], 0)]
    for *_, finish in done:
        finish()


def synchronize(device=None):
    _host_waits(dict(_latest))


class Stream:
    def __init__(self, *_, **__):
        self.clock, self.cuda_stream = {}, next(_handles)

    def work(self, allocations):
        with _lock:
            _advance(self.clock, _host)
            _latest[self] = self.clock[self] = self.clock.get(self, 0) + 1
            for allocation in allocations:
                if allocation.is_busy_for(self.clock):
                    note("memory that another stream may still be using")
                allocation.uses[self] = self.clock[self]

    def then(self, finish):
        """Call `finish` when the host has waited for the latest work."""
        with _lock:
            _copies.append((self, self.clock[self], finish))

    def wait_stream(self, other):
        _advance(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _host_waits(self.clock)


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        with _lock:
            self.clock, self._time = dict((stream or current_stream()).clock), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _host_waits(self.clock)

    def query(self):
        self.synchronize()
        return True

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)


class _Current(threading.local):
    stream = Stream()
    stream.cuda_stream = 0


_current = _Current()


def current_stream(device=None):
    return _current.stream


@contextmanager
def stream(chosen):
    before, _current.stream = _current.stream, chosen or _current.stream
    try:
        yield
    finally:
        _current.stream = before


class Allocation:
    """Memory that kernels can reach. It lives as long as the storage that holds it."""

    def __init__(self, address, size):
        self.address, self.size, self.owner = address, size, current_stream()
        self.uses, self.recorded = {}, set()
        with _lock:
            _allocations[id(self)] = self

    @staticmethod
    def at(address, size=0):
        with _lock:
            live = [each() for each in _allocations.valuerefs()]
        holders = [a for a in live if a and a.address <= address <= a.address + a.size - size]
        return max(holders, key=lambda each: each.address, default=None)

    def is_busy_for(self, clock, but=()):
        waited = {user: max(clock.get(user, 0), _host.get(user, 0)) for user in self.uses}
        return any(tick > waited[user] for user, tick in self.uses.items() if user not in but)

    def __del__(self):
        # Torch hands freed memory out again at once, on the stream that it was allocated on.
        if _host is not None and self.is_busy_for(self.owner.clock, but=self.recorded):
            note("memory that is freed while another stream may use it, with no record_stream")
