"""What cannot be paged: all that moves a row out of view, or that needs the whole view at once."""

from splatkit.core.errors import InputError
from splatkit.methods.splats.method import SplatMethod
from splatkit.training.config import Config
from splatkit.training.protocols import Method

_UNPAGEABLE_HOOKS = "render", "loss", "backward", "after_update", "model"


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
    if not isinstance(method, SplatMethod):
        raise refusal(method, "it is no SplatMethod")
    for name in _UNPAGEABLE_HOOKS:
        if getattr(type(method), name) is not getattr(SplatMethod, name):
            raise refusal(method, f"it has its own `{name}`")
    if not method.is_fusable:
        raise refusal(method, "its step cannot be fused")
    return method


def refusal(method: Method, reason: str) -> InputError:
    cause = f"cannot go with --offload, since {reason}"
    return InputError(f"--method {method.name}", cause, "Leave one of them out")
