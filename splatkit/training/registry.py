"""Finding a method or an optimiser by the name that the user gave."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.methods.context import Setup
from splatkit.methods.dynamic.method import DynamicMethod
from splatkit.methods.elastic.method import ElasticMethod
from splatkit.methods.reflective.method import ReflectiveMethod
from splatkit.methods.splats.method import SplatMethod
from splatkit.methods.surface.method import SurfaceMethod
from splatkit.training.adam import Adam
from splatkit.training.config import Config
from splatkit.training.lm.optimizer import LevenbergMarquardt
from splatkit.training.lm.refusals import check_lm
from splatkit.training.protocols import Gradients, Method, Optimizer
from splatkit.training.staged import StagedGradients
from splatkit.training.team import Team

MethodFactory = Callable[[Setup], Method]


def _by_scene(setup: Setup) -> Method:
    return DynamicMethod(setup) if setup.scene.is_clip else SplatMethod(setup)


_BUILT_IN: dict[str, MethodFactory] = {
    "auto": _by_scene,
    "splats": SplatMethod,
    "elastic": ElasticMethod,
    "dynamic": DynamicMethod,
    "surface": SurfaceMethod,
    "reflective": ReflectiveMethod,
}


@dataclass(frozen=True, eq=False)
class OptimizerSetup:
    """What an optimiser is built from."""

    config: Config
    setup: Setup
    method: Method
    gradients: Gradients
    team: Team


def _adam(given: OptimizerSetup) -> Adam:
    return Adam(given.method, given.setup.device, given.gradients, given.config.batch)


def _levenberg_marquardt(given: OptimizerSetup) -> LevenbergMarquardt:
    method, gradients, photos = given.method, given.gradients, len(given.setup.scene.views)
    check_lm(method, given.setup)
    assert isinstance(method, SplatMethod) and isinstance(gradients, StagedGradients)
    return LevenbergMarquardt(given.config, method, _adam(given), gradients, given.team, photos)


def find_optimizer(name: str) -> Callable[[OptimizerSetup], Optimizer]:
    """`name` is one that Config accepts."""
    return _levenberg_marquardt if name == "lm" else _adam


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def find_method(name: str) -> MethodFactory:
    """A built-in method, or `package.module:Class`, looked for in the current folder last."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    remedy = f"Use {', '.join(_BUILT_IN)}, nerf, or package.module:Class for a method of your own"
    if ":" not in name:
        raise InputError(f"--method {name}", "is not a method", remedy)
    try:
        with _current_folder_on_path():
            found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--method {name}", f"cannot be imported ({error})", remedy) from error
    if not (isinstance(found, type) and hasattr(found, "initial_table")):
        raise InputError(f"--method {name}", "is not a method's class", remedy)
    return found


@contextmanager
def _current_folder_on_path() -> Iterator[None]:
    sys.path.append(here := str(Path.cwd()))
    try:
        yield
    finally:
        # The imported module, or another thread, may have added entries after it.
        sys.path[:] = [entry for entry in sys.path if entry is not here]


def method_name(factory: MethodFactory) -> str:
    """The name under which `find_method` would find `factory`."""
    named = getattr(factory, "func", factory)  # through functools.partial
    for name, built_in in _BUILT_IN.items():
        if named is built_in:
            return name
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}"
