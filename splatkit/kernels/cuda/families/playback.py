"""Projecting Gaussians whose harmonics are packed as halves."""

from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import launch_views, projection_variants


def _kernel(sh_degree: int) -> Kernel:
    return Kernel("projection.cu", "project_packed", (("SH_DEGREE", sh_degree),))


def _project(driver: Driver, arguments: Arguments) -> None:
    project = arguments.struct.project
    launch_views(driver, _kernel(project.sh_degree), project, arguments)


LAUNCHERS: dict[str, Launcher] = {"project_packed": _project}


def representative_kernels() -> list[Kernel]:
    plain = [_kernel(degree) for degree in range(MAX_SH_DEGREE + 1)]
    return plain + projection_variants(plain[-1])
