"""What Levenberg-Marquardt cannot train: all that its Jacobian of plain RGB splats leaves out."""

from splatkit.core.errors import InputError
from splatkit.methods.context import Setup
from splatkit.methods.splats.method import SplatMethod
from splatkit.methods.splats.settings import SplatSettings
from splatkit.training.protocols import Method, SupplementedMethod


def check_lm(method: Method, setup: Setup) -> None:
    is_plain = isinstance(method, SplatMethod) and method.is_fusable
    if not is_plain or isinstance(method, SupplementedMethod):
        cause = f"cannot train the method {method.name}, which has a render or loss of its own"
        raise InputError("--optimizer lm", cause, "Use --optimizer adam")
    settings = setup.settings
    has_depths = any(view.source.depth for view in setup.scene.views)
    for name, is_used in (("smoothness", True), ("depth_weight", has_depths)):
        if is_used and getattr(settings, name):
            flag = f"--splats.{name.replace('_', '-')}"
            raise InputError("--optimizer lm", f"cannot go with {flag}", f"Pass {flag} 0")


def check_start(start: float, settings: SplatSettings) -> None:
    """`start` is the share of the run that Adam takes. Only Adam learns a photo's corrections."""
    if start >= 1:
        cause = "begins when growth ends, and growth takes the whole run"
        raise InputError("--optimizer lm", cause, "Pass a --splats.growth.end below 1")
    for name in ("exposure", "refine_poses"):
        if not start and getattr(settings, name):
            flag = f"--splats.{name.replace('_', '-')}"
            cause = f"takes this whole run, and only Adam learns {flag}"
            raise InputError("--optimizer lm", cause, "Give Adam a share, such as --lm.start 0.5")
