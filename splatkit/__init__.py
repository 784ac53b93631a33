"""3D Gaussian splatting on its own CUDA and CPU rasterizers.

The names here, in `splatkit.compat`, `splatkit.tcnn` and `splatkit.extend` are public; the rest
may change.
"""

from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError
from splatkit.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from splatkit.api import load, render, save, trace, train
    from splatkit.core.camera import Camera
    from splatkit.core.gaussians import Gaussians
    from splatkit.fields.fitted import FittedField
    from splatkit.fields.radiance import RadianceField
    from splatkit.methods.drawing import Player
    from splatkit.raster.render import Frame

__version__ = "0.1.0"
__all__ = [
    "Camera",
    "FittedField",
    "Frame",
    "Gaussians",
    "InputError",
    "Player",
    "RadianceField",
    "load",
    "render",
    "save",
    "trace",
    "train",
]


def __getattr__(name: str) -> Any:
    return lazy_attribute(__name__, name, dict.fromkeys(__all__, "splatkit.api"))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
