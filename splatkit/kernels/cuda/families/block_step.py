"""Levenberg-Marquardt with one block for each Gaussian."""

from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import launch_rows

_ADD_BLOCKS = Kernel("block_step.cu", "add_blocks", (("SH_DEGREE", 0),))


def _block_step(sh_degree: int) -> Kernel:
    return Kernel("block_step.cu", "block_step", (("SH_DEGREE", sh_degree),))


def _launch_step(driver: Driver, arguments: Arguments) -> None:
    forward = arguments.struct.forward
    launch_rows(driver, _block_step(forward.sh_degree), forward.count, arguments)


def _launch_adding(driver: Driver, arguments: Arguments) -> None:
    launch_rows(driver, _ADD_BLOCKS, arguments.struct.forward.count, arguments)


LAUNCHERS: dict[str, Launcher] = {"block_step": _launch_step, "add_blocks": _launch_adding}


def representative_kernels() -> list[Kernel]:
    return [_ADD_BLOCKS, _block_step(0), _block_step(MAX_SH_DEGREE)]
