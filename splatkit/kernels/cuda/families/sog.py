"""What writing a SOG takes: k-means and the grid sort."""

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import launch_rows

_FIND_CHEAPEST = Kernel("kmeans.cu", "find_cheapest")
_FIND_WIDEST = Kernel("grid_sort.cu", "find_widest")
_CODE_PATCHES = Kernel("grid_sort.cu", "code_patches")
_BLUR = [Kernel("grid_sort.cu", name) for name in ("sum_rows", "mean_neighbourhoods")]
_REARRANGE = Kernel("grid_sort.cu", "rearrange_quartets")


def _find_cheapest(driver: Driver, arguments: Arguments) -> None:
    launch_rows(driver, _FIND_CHEAPEST, arguments.struct.count * constant("PRICE_TILE"), arguments)


def _code_patches(driver: Driver, arguments: Arguments) -> None:
    launch_rows(driver, _FIND_WIDEST, 1 << arguments.struct.level, arguments)
    launch_rows(driver, _CODE_PATCHES, arguments.struct.count, arguments)


def _mean_neighbourhoods(driver: Driver, arguments: Arguments) -> None:
    for kernel in _BLUR:
        launch_rows(driver, kernel, arguments.struct.count * constant("GRID_KEYS"), arguments)


def _rearrange_quartets(driver: Driver, arguments: Arguments) -> None:
    struct = arguments.struct
    launch_rows(driver, _REARRANGE, struct.block_count * struct.side**2 // 4, arguments)


LAUNCHERS: dict[str, Launcher] = {
    "find_cheapest": _find_cheapest,
    "code_patches": _code_patches,
    "mean_neighbourhoods": _mean_neighbourhoods,
    "rearrange_quartets": _rearrange_quartets,
}


def representative_kernels() -> list[Kernel]:
    return [_FIND_CHEAPEST, _FIND_WIDEST, _CODE_PATCHES, *_BLUR, _REARRANGE]
