"""The time that goes into compiling and loading kernels, which is not time spent training."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_seconds: defaultdict[torch.device, float] = defaultdict(float)


def loading_seconds(device: torch.device) -> float:
    """How long this process has waited for `device`'s kernels. On the CPU that is always 0."""
    return _seconds[device]


@contextmanager
def counted_as_loading(device: torch.device) -> Iterator[None]:
    """Whatever is counted within the block counts once."""
    before, began = _seconds[device], time.perf_counter()
    try:
        yield
    finally:
        _seconds[device] = max(_seconds[device], before + time.perf_counter() - began)
