"""Grid sizes."""

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel


def blocks_for(items: int, per_block: int) -> int:
    return -(-items // per_block)


def pixels_per_lane(channels: int) -> int:
    """More pixels share the cost of a splat's warp sum, as long as they fit in registers."""
    return 2 if channels <= 16 else 1


def launch_rows(driver: Driver, kernel: Kernel, rows: int, arguments: Arguments) -> None:
    """One thread per row. One block runs even with no rows, since thread 0 keeps the counters."""
    threads = constant("ROW_THREADS")
    driver.launch(kernel, max(1, blocks_for(rows, threads)), threads, arguments)
