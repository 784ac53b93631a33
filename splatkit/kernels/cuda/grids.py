"""Grid sizes."""

from dataclasses import replace
from typing import Any

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel


def blocks_for(items: int, per_block: int) -> int:
    return -(-items // per_block)


def pixels_per_lane(channels: int) -> int:
    """More pixels share the cost of a splat's warp sum, as long as they fit in registers."""
    return 2 if channels <= 16 else 1


def specialised(kernel: Kernel, is_batched: bool, with_optics: bool = False) -> Kernel:
    """One plain view has kernels to itself. A batch's also sort by an order of the splats' own."""
    if not (is_batched or with_optics):
        return kernel
    defines = *kernel.defines, ("BATCHED", 1), *[("WITH_OPTICS", 1)] * with_optics
    return replace(kernel, defines=defines)


def projection_variants(kernel: Kernel) -> list[Kernel]:
    return [specialised(kernel, True, with_optics) for with_optics in (False, True)]


def launch_views(driver: Driver, kernel: Kernel, project: Any, arguments: Arguments) -> None:
    """One thread per row and view. `project` is the ProjectArguments within `arguments`."""
    kernel = specialised(kernel, project.views > 1, bool(project.optics))
    threads = constant("ROW_THREADS")
    grid = max(1, blocks_for(project.count, threads)), project.views
    driver.launch(kernel, grid, threads, arguments)


def launch_rows(driver: Driver, kernel: Kernel, rows: int, arguments: Arguments) -> None:
    """One thread per row. One block runs even with no rows, since thread 0 keeps the counters."""
    threads = constant("ROW_THREADS")
    driver.launch(kernel, max(1, blocks_for(rows, threads)), threads, arguments)
