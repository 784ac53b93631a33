"""How the CUDA back end serves `Backend.run`. Each module here is one family of kernels, with

LAUNCHERS: for each operation's name, the function that queues its kernels;
representative_kernels(): the specialisations that the tests compile.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType

from splatkit.kernels.arguments import Arguments
from splatkit.kernels.cuda.driver import Driver

Launcher = Callable[[Driver, Arguments], None]


def families() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


@functools.cache
def launchers() -> dict[str, Launcher]:
    return {name: launch for family in families() for name, launch in family.LAUNCHERS.items()}
