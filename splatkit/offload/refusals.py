"""What cannot be paged: all that moves a row out of view, or that needs the whole view at once."""

from splatkit.core.errors import InputError
from splatkit.methods.splats.method import SplatMethod
from splatkit.training.config import Config
from splatkit.training.protocols import Method


def check_settings(config: Config) -> None:
    splats = config.splats
    unsupported = {
        f"--optimizer {config.optimizer}": config.optimizer != "adam",
        f"--batch {config.batch}": config.batch != 1,
        "--splats.growth.strategy mcmc": splats.growth.strategy == "mcmc",
        f"--splats.smoothness {splats.smoothness:g}": splats.smoothness > 0,
    }
    for setting, is_asked in unsupported.items():
        if is_asked:
            raise InputError(setting, "cannot go with --offload", "Leave one of them out")


def check_method(method: Method) -> SplatMethod:
    hooks = "after_update", "model"
    if not (
        isinstance(method, SplatMethod)
        and method.is_fusable
        and all(getattr(type(method), name) is getattr(SplatMethod, name) for name in hooks)
    ):
        cause = "cannot go with --offload, since it draws or moves Gaussians in a way of its own"
        raise InputError(f"--method {method.name}", cause, "Leave one of them out")
    return method
