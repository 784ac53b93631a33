"""Every layer of the CUDA path with no GPU: torch on the pretend GPU, `GpuDriver`, NVRTC and
cuda-bindings as they are, a stand-in for NVIDIA's driver library, and the emulator behind it.

    python -m tests.stand_in TRAIN_FLAGS

trains once that way and once on the CPU kernels, and fails if the scores differ by over 0.2 dB.
"""

import functools
import json
import sys
import tempfile
import weakref
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from unittest import mock

from splatkit.kernels.cuda.driver import CommandDriver
from splatkit.kernels.cuda.gpu import GpuDriver
from tests import pretend_streams as streams
from tests.kernels.cuda.fake_gpu import FIRST_CONTEXT, FakeGpu
from tests.pretend_gpu import pretend_gpu

MOST_DECIBELS = 0.2
# A graph of `Driver.repeat` serves whichever tensors lie at its addresses. Others keep their own.
_repeating = ContextVar("repeating", default=False)


class StandIn(FakeGpu):
    """Work may only point into memory of the pretend GPU, which must live until it has run."""

    def _bind(self, spans, work):
        found = [streams.Allocation.at(*span) for span in spans]
        assert all(found), "a pointer to no memory of the GPU"
        held, by_address = list(map(weakref.ref, found)), _repeating.get()

        def checked():
            there = (streams.Allocation.at(*span) for span in spans)
            allocations = list(there) if by_address else [each() for each in held]
            assert all(allocations), "a graph is replayed onto memory that has been freed"
            streams.current_stream().work(allocations)
            work()

        return checked


def _repeat(*arguments):
    before = _repeating.set(True)
    try:
        CommandDriver.repeat(*arguments)
    finally:
        _repeating.reset(before)


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        library = StandIn(Path(folder))
    library.contexts.append(FIRST_CONTEXT)  # as torch leaves it on a thread that has used the GPU
    return library


@contextmanager
def stand_in_gpu():
    """Fails on leaving if a rule was broken. The process keeps the stand-in library for good."""
    library = _library()
    library.calls.clear()
    library.violations.clear()
    try:
        with pretend_gpu("driver"), mock.patch.object(GpuDriver, "repeat", _repeat):
            yield library
    finally:
        assert not library.violations, "The driver would refuse:\n" + "\n".join(library.violations)


def train_on_both(flags, folder):
    """The metrics of the CPU's run and of the stand-in's, and the driver's calls in the latter."""
    from splatkit.cli.main import main

    def train(device):
        out = folder / device
        if status := main(["train", *flags, "--eval", "--device", device, "--out", str(out)]):
            sys.exit(status)
        return json.loads((out / "metrics.json").read_text())

    on_cpu = train("cpu")
    with stand_in_gpu() as library:
        return on_cpu, train("cuda"), library.calls


def _main(flags):
    with tempfile.TemporaryDirectory() as folder:
        on_cpu, emulated, calls = train_on_both(flags, Path(folder))
    for name, metrics in (("CPU kernels", on_cpu), ("CUDA kernels, emulated", emulated)):
        print(f"{name}: {metrics['psnr']:.3f} dB with {metrics['gaussians']:,} Gaussians")
    graphs, replays = map(calls.count, ("cuGraphInstantiateWithFlags", "cuGraphLaunch"))
    print(f"{graphs} graphs were captured, and replayed {replays:,} times.")
    return int(not abs(on_cpu["psnr"] - emulated["psnr"]) <= MOST_DECIBELS)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
