"""What the methods `surface` and `reflective` add to the recipe."""

from dataclasses import dataclass
from typing import Literal

from splatkit.core.limits import check_fields

NormalAxes = Literal["right-up-back", "left-up-back", "right-down-forward"]


@dataclass(frozen=True)
class SurfaceSettings:
    """The losses that shape 2D Gaussians, in the methods surface and reflective."""

    normal_weight: float = 0.04
    """The weight of the disagreement between the surfels' normals and those of their depth map."""
    distortion_weight: float = 0.0
    """The weight of the spread of relative depth along each ray."""
    start: float = 0.05
    """The share of the run after which those two count."""
    normals: str = ""
    """A folder of normal maps that are named as the photos are, relative to the scene or absolute.
    Empty: no normal priors."""
    normal_axes: NormalAxes = "right-up-back"
    """Where the red, green and blue of those maps point, as the camera sees it."""
    prior_weight: float = 0.01
    """The weight of the disagreement with those maps."""

    def __post_init__(self) -> None:
        check_fields(self, start=(0, 1))


@dataclass(frozen=True)
class ReflectionSettings:
    """The environment of the method reflective, and its schedule."""

    start: float = 0.075
    """The share of the run after which reflections are traced."""
    environment_share: float = 0.25
    """The environment's final count of Gaussians, as a share of the base's budget."""
    propagation_interval: int = 300
    """Steps between rounds that spread reflective surfels over their neighbours; 0 for none."""
    propagation_end: float = 0.45
    """The share of the run after which those stop, and the surface losses fall to a tenth."""
    detach_rays: bool = False
    """Pass no gradient from reflections to depth and normals. This is for comparison only."""

    def __post_init__(self) -> None:
        check_fields(self, start=(0, 1), environment_share=(0.001, 100), propagation_end=(0, 1))
