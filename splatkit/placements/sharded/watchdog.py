"""Noticing that a rank is gone, and saying why.

A process that dies closes its connections, so the others know at once. A host that hangs or is cut
off closes nothing. So each rank counts a beat in the rendezvous store and watches the next one's.

A rank may also beat and yet get nowhere. In training, that shows by its staying away from the
others. Before it, work may take any time, so it shows by some ranks waiting while none computes.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import torch.distributed as dist

from splatkit.core.errors import InputError, RankLost, log
from splatkit.kernels.failures import plain_failure

GRACE_SECONDS = 5.0
_LONGEST_BEAT = 1.0
_FAILURE, _STOP, _WORK, _WAITS = "failure", "stop", "work", "waits"
# Of one core. The threads of an idle process take less.
_LEAST_LOAD = 0.05
_SLOW_DISK = 20e6  # Bytes a second.
# A step may be slow for good reasons, so being stuck takes this many times the limit on silence.
STUCK_FACTOR = 5


class Watchdog:
    """Once a rank is lost, this process has GRACE_SECONDS to call `close`, or it is ended.

    A thread that waits inside a collective cannot be woken in any gentler way.

    Attributes:
        seconds: of silence, after which a rank is lost.
        probe: says how a rank ended, where this process can see that directly.
        unblock: tries to end all waits, and says whether that is sure to work.
        wants_stop: where ranks train apart, says whether this one was asked to stop. All then are.
        is_stuck: whether it is this rank that holds the others up.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        self.seconds = seconds
        self._busy: float | None = None
        self._is_starting, self._is_waiting, self.is_stuck = True, False, False
        self.wants_stop: Callable[[], bool] | None = None
        self.probe: Callable[[], str | None] = lambda: None
        self.unblock: Callable[[], bool] = bool
        self._store, self._rank, self._next = store, rank, (rank + 1) % size
        self._failure: Exception | None = None
        self._to_publish: list[str] | None = None
        self._unanswered, self._counting = 0.0, threading.Lock()
        self._failed, self._closed, self._woken = (threading.Event() for _ in range(3))
        self._threads = [
            threading.Thread(target=target, name="splatkit-watchdog", daemon=True)
            for target in (self._talk, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Around work that may take any time."""
        with self._counting:
            was_training, self._busy = self._busy is not None, None
        try:
            yield
        finally:
            if was_training:
                self.expect_progress()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            with self.excused():
                yield
        finally:
            self._is_waiting = False

    def expect_progress(self) -> None:
        """From now on, a rank that stays away from the others is stuck."""
        with self._counting:
            self._busy, self._is_starting = 0.0, False

    def explain(self, error: RuntimeError) -> Exception:
        """The error to raise for a collective that failed."""
        for _ in range(5):
            self._woken.set()
            self._failed.wait(0.1)
        if self._failure is None:
            log.debug("%s", error)
        return self._failure or RankLost("The connection to another rank was lost")

    def publish(self, error: BaseException) -> None:
        """Tell the other ranks why this one is about to leave."""
        if isinstance(error, InputError):
            self._to_publish = [error.subject, error.cause, error.remedy]
        elif not isinstance(error, RankLost):
            detail = plain_failure(error) or f"{type(error).__name__}: {error}"
            detail = detail.strip(":. ").splitlines()[0]
            self._to_publish = [f"Rank {self._rank} failed ({detail})"]
        else:
            return
        self._woken.set()
        self._failed.wait(_LONGEST_BEAT)

    def close(self) -> None:
        self._closed.set()
        self._woken.set()
        for thread in self._threads:
            thread.join(_LONGEST_BEAT)

    @property
    def _beat(self) -> float:
        return min(_LONGEST_BEAT, self.seconds / 10)

    def _talk(self) -> None:
        """Silence is counted in beats, so that a job that is suspended as a whole goes on later."""
        store, heard, silent = self._store, 0, 0.0
        idling = _Idling(store)
        while not (self._closed.is_set() or self._failed.is_set()):
            ending = self.probe()
            try:
                store.add(f"beat/{self._rank}", 1)
                if (beats := store.add(f"beat/{self._next}", 0)) != heard:
                    heard, silent = beats, 0.0
                words = self._to_publish or ([ending] if ending else None)
                if words is None and silent > self.seconds:
                    words = [f"Rank {self._next} has not answered for {self.seconds:g} seconds"]
                if words is None and (stuck := self._how_stuck(idling)):
                    words, self.is_stuck = [f"Rank {self._rank} {stuck}"], True
                self._share_stop()
                if words:
                    store.compare_set(_FAILURE, "", json.dumps(words))
                if store.check([_FAILURE]):
                    words = json.loads(store.get(_FAILURE))
                    self._fail(InputError(*words) if len(words) > 1 else RankLost(*words))
            except RuntimeError:
                self._fail(RankLost("The connection to the rendezvous host was lost"))
            self._unanswered = 0.0
            if not self._woken.wait(self._beat):
                silent += self._beat
                idling.beat = self._beat
                with self._counting:
                    self._busy = None if self._busy is None else self._busy + self._beat
            self._woken.clear()

    def _how_stuck(self, idling: _Idling) -> str | None:
        if self._is_waiting:
            self._store.add(_WAITS, 1)
        if (self._busy or 0) > (limit := STUCK_FACTOR * self.seconds):
            return f"has been stuck in a step for {limit:g} seconds"
        if self._is_starting and idling.seconds(self._is_waiting) > self.seconds:
            return f"has stalled for {self.seconds:g} seconds while the others wait for it"
        return None

    def _share_stop(self) -> None:
        if (wants_stop := self.wants_stop) is None:
            return
        if wants_stop():
            self._store.set(_STOP, "")
        elif self._store.check([_STOP]):
            signal.raise_signal(signal.SIGTERM)

    def _watch(self) -> None:
        """On its own thread, since a call to a store that is cut off does not return."""
        while not self._failed.is_set():
            if self._closed.wait(self._beat):
                return
            self._unanswered += self._beat
            if self._unanswered > self.seconds:
                silence = f"has not answered rank {self._rank} for {self.seconds:g} seconds"
                self._fail(RankLost(f"The rendezvous host {silence}"))
        if not self.unblock() and not self._closed.wait(GRACE_SECONDS):
            log.error("%s", self._failure)
            os._exit(2 if isinstance(self._failure, InputError) else 1)

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._failed.set()


class _Idling:
    """For how long some rank has waited while none computed. Only one thread may use it.

    Attributes:
        beat: the seconds that have passed since the last look.
    """

    def __init__(self, store: dist.Store) -> None:
        self.beat = self._idle = 0.0
        self._store, self._used, self._counts = store, _effort(), [0, 0]

    def seconds(self, is_waiting: bool) -> float:
        beat, self.beat = self.beat, 0.0
        if not beat:
            return self._idle
        before, self._used = self._used, _effort()
        computes = not is_waiting and self._used - before > _LEAST_LOAD * beat
        work, waits = self._counts
        self._counts = [self._store.add(_WORK, int(computes)), self._store.add(_WAITS, 0)]
        if is_waiting or self._counts[0] != work:
            self._idle = 0.0
        elif self._counts[1] != waits:
            self._idle += beat
        return self._idle


def _effort() -> float:
    """The seconds of this process's other threads, and as many for what it has read and written."""
    seconds = time.process_time() - time.thread_time()
    if sys.platform == "linux":
        with suppress(AttributeError, psutil.Error):  # Some kernels keep no such count.
            moved = psutil.Process().io_counters()
            seconds += (moved.read_chars + moved.write_chars) / _SLOW_DISK
    return seconds
