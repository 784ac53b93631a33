"""Where a reflective model keeps what is not a plain splat's.

Its rows are the base surfels, with one more column. The environment is a second set of surfels,
whose columns are among the shared tensors.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import further_sets

BLEND = "blend_logits"
ENVIRONMENT = "environment."


def environment_columns(shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(ENVIRONMENT): t for n, t in shared.items() if n.startswith(ENVIRONMENT)}


def as_shared(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {ENVIRONMENT + name: column for name, column in columns.items()}


def environment_of(model: Gaussians) -> Gaussians | None:
    """None where the model has lost it or its blend weights, as in a plain format."""
    return further_sets(model).get(ENVIRONMENT) if BLEND in model.extras else None
