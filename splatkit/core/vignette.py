"""A lens's vignette: what a model's picture is multiplied by, to look like a photo through it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from splatkit.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


# Focal lengths within this share of each other are taken to be of one lens.
SAME_LENS = 0.1
# Photos are gamma-encoded, and stops count linear light.
STOPS_PER_LOG_GAIN = 2.2 / math.log(2)


class Vignette(NamedTuple):
    """Its logarithm averages to 0 over a photo, so the model keeps the photos' mean brightness.

    Attributes:
        focal: the lens's focal length, in units of the photo's diagonal.
        falloff, bend: the log gain's terms in the square and the fourth power of the radius.
    """

    focal: float
    falloff: float
    bend: float

    @property
    def corner_stops(self) -> float:
        """How much darker the corners are than the centre."""
        centre, corner = self.log_gain(torch.tensor([0.0, 1.0])).tolist()
        return STOPS_PER_LOG_GAIN * (centre - corner)

    def gains(self, width: int, height: int) -> Tensor:
        """[H, W, 1]."""
        xs, ys = (2 * torch.arange(side) + 1.0 - side for side in (width, height))
        return self.log_gain((xs**2 + ys[:, None] ** 2) / (width**2 + height**2)).exp()[..., None]

    def log_gain(self, radius2: Tensor) -> Tensor:
        """At these squared radii, which are 1 in the corners."""
        return self.falloff * (radius2 - 1 / 3) + self.bend * ((radius2 - 0.4) ** 2 - 0.053)


def relative_focal(K: Tensor, width: int, height: int) -> float:
    fx, fy, _ = K.diagonal().tolist()
    return 1 / math.hypot(width / fx, height / fy)


def nearest_lens(focals: Sequence[float], focal: float) -> int | None:
    """Which of these relative focal lengths is of the same lens, if any."""
    distances = [abs(math.log(each / focal)) for each in focals]
    return distances.index(min(distances)) if min(distances, default=1) < SAME_LENS else None


def through_lens(rgb: Tensor, vignettes: Sequence[Vignette], K: Tensor) -> Tensor:
    """A picture [H, W, 3] with the vignette of the lens whose intrinsics are K, if it is known."""
    height, width, _ = rgb.shape
    lens = nearest_lens([each.focal for each in vignettes], relative_focal(K, width, height))
    if lens is None:
        return rgb
    return rgb * vignettes[lens].gains(width, height).to(rgb)
