"""Measure a disk the way --offload uses it: whole blocks, checksummed, four at a time.

python offload/probe_disk.py FOLDER --size 2GB
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tyro

from splatkit.core.errors import InputError
from splatkit.core.sizes import format_size, parse_size
from splatkit.placements.paged.direct_io import aligned_bytes
from splatkit.placements.paged.log import BlockLog

# A trained block of 4,096 Gaussians at SH degree 3.
_BLOCK_BYTES, _BLOCK_ROWS = 4096 * 716, 4096
_THREADS = 4


def main(folder: tyro.conf.Positional[Path], size: str = "2GB") -> None:
    if not folder.is_dir():
        raise InputError(folder, "is not a folder", "Pass one on the disk to be measured")
    count, free = (
        max(_THREADS, parse_size("--size", size) // _BLOCK_BYTES),
        shutil.disk_usage(folder).free,
    )
    if count * _BLOCK_BYTES > free:
        raise InputError(folder, f"has only {format_size(free)} free", "Pass a smaller --size")
    random = np.random.default_rng(0)
    buffers = aligned_bytes(_THREADS * _BLOCK_BYTES).reshape(_THREADS, -1)
    buffers[:] = random.integers(256, size=buffers.shape, dtype=np.uint8)

    def seconds_for(move: Callable[[int, np.ndarray], None]) -> float:
        keys, started = random.permutation(count).tolist(), time.perf_counter()
        with ThreadPoolExecutor(_THREADS) as pool:
            list(
                pool.map(
                    lambda n: [move(k, buffers[n]) for k in keys[n::_THREADS]], range(_THREADS)
                )
            )
        log.prepare(lambda places: None)
        log.confirm()
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        log = BlockLog(Path(scratch), {})
        writing, reading = seconds_for(log.write), seconds_for(log.read)
    print(f"Free:    {format_size(free)}")
    print(f"Writes:  {format_size(count * _BLOCK_BYTES / writing)}/s")
    print(f"Reads:   {format_size(count * _BLOCK_BYTES / reading)}/s, in random order")
    rows = count * _BLOCK_ROWS / (writing + reading)
    print(f"At SH degree 3, {rows / 1e6:.2f}M Gaussians a second can enter the view, and leave it.")


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except InputError as error:
        raise SystemExit(str(error)) from None
