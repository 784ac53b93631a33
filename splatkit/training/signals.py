"""Ctrl-C and the signals of schedulers, turned into a request to stop at the next whole step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A closed terminal, a cluster's warnings, the limit on CPU time, and Windows' Ctrl-Break.
_WARNINGS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
WARNING_SIGNALS = tuple(getattr(signal, name) for name in _WARNINGS if hasattr(signal, name))
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS)


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved."""


class _Requests:
    def __init__(self) -> None:
        self._received: list[int] = []

    def __call__(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)

    def any(self) -> bool:
        return bool(self._received)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether to stop. A second Ctrl-C does not wait.

    Within another such block it shares that one's requests, so none is lost between two runs.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and isinstance(outer := signal.getsignal(signal.SIGINT), _Requests):
        yield outer.any
        return
    requests = _Requests()
    # A warning that is ignored, as under nohup, or that the calling program handles, stays so.
    numbers = [
        number
        for number in STOP_SIGNALS
        if number not in WARNING_SIGNALS or signal.getsignal(number) == signal.SIG_DFL
    ]
    before = {number: signal.signal(number, requests) for number in numbers if on_main_thread}
    try:
        yield requests.any
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
