"""What the method `dynamic` adds to the recipe of splat training."""

from dataclasses import dataclass
from typing import Literal

from splatkit.core.limits import check_fields


@dataclass(frozen=True)
class DynamicSettings:
    """For scenes that move."""

    model: Literal["lite", "full"] = "lite"
    """lite blends colours; full blends features, which a small network turns into colours that
    change with the view and the time. Other viewers draw only a full model's base colours."""
    guided: bool = True
    """Add Gaussians where the training views' error is large."""
    prune: float = 0.8
    """The share of the Gaussians that is removed after growth, by the spatial-temporal score."""
    masks: bool = True
    """Record which Gaussians show in each stretch of frames, and draw only those."""

    def __post_init__(self) -> None:
        check_fields(self, prune=(0, 0.99))
