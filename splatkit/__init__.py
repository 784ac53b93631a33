"""3D Gaussian splatting on its own CUDA and CPU rasterizers.

The names here, in `splatkit.compat`, `splatkit.tcnn` and `splatkit.extend` are public; the rest
may change.
"""

from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError
from splatkit.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from splatkit.api import load, render, save, trace, train
    from splatkit.api.benchmark import benchmark
    from splatkit.api.exports import export, export_frames, export_mesh
    from splatkit.api.inputs import load_scene
    from splatkit.api.results import Results
    from splatkit.api.scoring import Scores, evaluate
    from splatkit.core.camera import Camera
    from splatkit.core.gaussians import Gaussians
    from splatkit.fields.field import FittedField
    from splatkit.fields.radiance import RadianceField
    from splatkit.methods.drawing import Player
    from splatkit.methods.merging import merge
    from splatkit.raster.render import Frame
    from splatkit.scenes.own_views import make_scene
    from splatkit.scenes.scene import Scene, View

__version__ = "0.1.0"
__all__ = [
    "Camera",
    "FittedField",
    "Frame",
    "Gaussians",
    "InputError",
    "Player",
    "RadianceField",
    "Results",
    "Scene",
    "Scores",
    "View",
    "benchmark",
    "evaluate",
    "export",
    "export_frames",
    "export_mesh",
    "load",
    "load_scene",
    "make_scene",
    "merge",
    "render",
    "save",
    "trace",
    "train",
]
_HOMES = dict.fromkeys(__all__, "splatkit.api") | {
    "Camera": "splatkit.core.camera",
    "Gaussians": "splatkit.core.gaussians",
    "Player": "splatkit.methods.drawing",
    "Results": "splatkit.api.results",
    "Scene": "splatkit.scenes",
    "Scores": "splatkit.api.scoring",
    "View": "splatkit.scenes",
    "benchmark": "splatkit.api.benchmark",
    "evaluate": "splatkit.api.scoring",
    **dict.fromkeys(("export", "export_frames", "export_mesh"), "splatkit.api.exports"),
    "load_scene": "splatkit.api.inputs",
    "make_scene": "splatkit.scenes.own_views",
    "merge": "splatkit.methods.merging",
}


def __getattr__(name: str) -> Any:
    return lazy_attribute(__name__, name, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
