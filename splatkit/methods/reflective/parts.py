"""Where a reflective model keeps what is not a plain splat's.

Its rows are the base surfels, with columns for the blend weight and the gloss. The shared tensors
hold the environment, which is a second set of surfels, the lights and the low-pass filter's width.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import LIGHT_DIRECTIONS, further_sets
from splatkit.raster.structs import STANDARD_DILATION

BLEND = "blend_logits"
ENVIRONMENT = "environment."
GLOSS = "gloss"
LIGHT_SHARPNESS, LIGHT_COLORS = "lights.log_sharpness", "lights.log_gains"
DILATION = "dilation"


def environment_columns(shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(ENVIRONMENT): t for n, t in shared.items() if n.startswith(ENVIRONMENT)}


def as_shared(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {ENVIRONMENT + name: column for name, column in columns.items()}


def environment_of(model: Gaussians) -> Gaussians | None:
    """None where the model has lost it or its blend weights, as in a plain format."""
    return further_sets(model).get(ENVIRONMENT) if BLEND in model.extras else None


def has_highlights(model: Gaussians) -> bool:
    return GLOSS in model.extras and {LIGHT_DIRECTIONS, LIGHT_SHARPNESS, LIGHT_COLORS} <= {
        *model.shared
    }


def dilation_of(model: Gaussians) -> float:
    return model.shared[DILATION].item() if DILATION in model.shared else STANDARD_DILATION
