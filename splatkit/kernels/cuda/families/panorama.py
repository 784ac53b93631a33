"""Joining a panorama's middle and its caps."""

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import blocks_for

_JOIN = Kernel("panorama.cu", "join_panorama")


def _join(driver: Driver, arguments: Arguments) -> None:
    struct, threads = arguments.struct, constant("ROW_THREADS")
    grid = blocks_for(struct.width, threads), struct.height, struct.pictures
    driver.launch(_JOIN, grid, threads, arguments)


LAUNCHERS: dict[str, Launcher] = {"join_panorama": _join}


def representative_kernels() -> list[Kernel]:
    return [_JOIN]
