"""Moving blocks of rows between their stored form and the working set."""

from functools import partial

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import blocks_for

_UNPACK = Kernel("paging.cu", "unpack_blocks")
_PACK = Kernel("paging.cu", "pack_blocks")
_BOUND = Kernel("paging.cu", "bound_blocks")


def _move(kernel: Kernel, driver: Driver, arguments: Arguments) -> None:
    struct, threads = arguments.struct, constant("ROW_THREADS")
    grid = (blocks_for(struct.block_rows * struct.width, threads), struct.count, 1)
    driver.launch(kernel, grid, threads, arguments)


def _bound(driver: Driver, arguments: Arguments) -> None:
    driver.launch(_BOUND, arguments.struct.count, constant("ROW_THREADS"), arguments)


LAUNCHERS: dict[str, Launcher] = {
    "unpack_blocks": partial(_move, _UNPACK),
    "pack_blocks": partial(_move, _PACK),
    "bound_blocks": _bound,
}


def representative_kernels() -> list[Kernel]:
    return [_UNPACK, _PACK, _BOUND]
