"""2D Gaussians. The blender launches their blending kernels, on its own lists."""

from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import launch_rows, pixels_per_lane


def blend(features: int) -> Kernel:
    return Kernel("blend_surfels.cu", "blend_surfels", _channel_defines(features))


def blend_backward(features: int) -> Kernel:
    return Kernel("blend_surfels.cu", "blend_surfels_backward", _channel_defines(features))


def _channel_defines(features: int) -> tuple[tuple[str, int], ...]:
    depths = constant("DEPTH_CHANNELS")
    pixels = pixels_per_lane(features + depths)
    return ("FEATURES", features), ("WITH_DEPTH", depths), ("PIXELS_PER_LANE", pixels)


def _per_row(name: str, sh_degree: int = MAX_SH_DEGREE) -> Kernel:
    return Kernel("project_surfels.cu", name, (("SH_DEGREE", sh_degree),))


def _project(driver: Driver, arguments: Arguments) -> None:
    flat = arguments.struct.flat
    launch_rows(driver, _per_row("project_surfels", flat.sh_degree), flat.count, arguments)


def _orient_backward(driver: Driver, arguments: Arguments) -> None:
    flat = arguments.struct.forward.flat
    launch_rows(driver, _per_row("orient_surfels_backward", flat.sh_degree), flat.count, arguments)


LAUNCHERS: dict[str, Launcher] = {
    "project_surfels": _project,
    "orient_surfels_backward": _orient_backward,
}


def representative_kernels() -> list[Kernel]:
    return [*map(_per_row, LAUNCHERS), blend(7), blend_backward(7)]
