"""Projecting Gaussians that move, turn and fade."""

from splatkit.kernels.arguments import Arguments
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import launch_rows

_PROJECT = Kernel("spacetime.cu", "project_clip")
_BACKWARD = Kernel("spacetime.cu", "project_clip_backward")


def _project(driver: Driver, arguments: Arguments) -> None:
    launch_rows(driver, _PROJECT, arguments.struct.project.count, arguments)


def _backward(driver: Driver, arguments: Arguments) -> None:
    launch_rows(driver, _BACKWARD, arguments.struct.forward.project.count, arguments)


LAUNCHERS: dict[str, Launcher] = {"project_clip": _project, "project_clip_backward": _backward}


def representative_kernels() -> list[Kernel]:
    return [_PROJECT, _BACKWARD]
