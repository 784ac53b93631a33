"""What your own method or densification rule builds on. docs/methods.md shows how."""

from splatkit.core.photo import Photo
from splatkit.core.table import Census, Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.densification import Densification, ScoredDensification
from splatkit.methods.splats.method import SplatMethod
from splatkit.raster.blend import Blended, blend
from splatkit.raster.loss import photometric_loss
from splatkit.raster.project import Splats, project

__all__ = [
    "Blended",
    "Census",
    "Clock",
    "Densification",
    "Photo",
    "Sample",
    "ScoredDensification",
    "Setup",
    "SplatMethod",
    "Splats",
    "Table",
    "blend",
    "photometric_loss",
    "project",
]
