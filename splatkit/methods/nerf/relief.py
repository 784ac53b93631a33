"""The rough shape of a survey's ground, from its solved points.

Left alone, a slab turns opaque throughout, and its top takes the place of the ground.
"""

from __future__ import annotations

import math

import torch
from scipy.spatial import KDTree
from torch import Tensor

from splatkit.fields.rays import Space
from splatkit.methods.context import Clock

_MOST_POINTS, _LARGEST_SIDE = 500_000, 512
_NEIGHBOURS, _STOPS = 3, 64


def opacity_demand(clock: Clock) -> float:
    """From 0 to 1. Demanded in full while rates are high, opacity fills a slab to its top."""
    return 0.3 * min(1.0, clock.progress / 0.1) + 0.7 * clock.progress**6


class Relief:
    """A height for each cell of a grid across a space's slab, in the space's own coordinates."""

    def __init__(self, space: Space, points: Tensor, device: torch.device) -> None:
        normal = torch.tensor(space.slab[:3])
        across = torch.linalg.svd(normal[None]).Vh[1:]
        axes = torch.cat([across, normal[None]]).T
        own = space.to_own(points[:: len(points) // _MOST_POINTS + 1]) @ axes
        low, high = own[:, :2].quantile(torch.tensor([0.001, 0.999]), 0)
        side = min(_LARGEST_SIDE, 2 * math.isqrt(len(own)))
        cell = (high - low).clamp_min(1e-6) / side
        steps = torch.arange(side) + 0.5
        centres = low + cell * torch.cartesian_prod(steps, steps)
        nearest = KDTree(own[:, :2].numpy()).query(centres.numpy(), _NEIGHBOURS)[1]
        heights = own[torch.as_tensor(nearest), 2].median(1).values.view(side, side)
        self._axes, self._low, self._cell, self._heights = (
            tensor.to(device) for tensor in (axes, low, cell, heights)
        )

    @torch.no_grad()
    def distances(self, rays: Tensor) -> Tensor:
        """[R]: along each ray, to where it first goes under the ground."""
        shares = torch.linspace(0, 1, _STOPS, device=rays.device)
        along = torch.lerp(rays[:, 6:7], rays[:, 7:8], shares)
        places = (rays[:, None, :3] + along[..., None] * rays[:, None, 3:6]) @ self._axes
        cells = ((places[..., :2] - self._low) / self._cell).clamp(0, len(self._heights) - 1)
        is_above = places[..., 2] > self._heights[cells.long().unbind(2)]
        stops_above = is_above.cumprod(1).sum(1)
        return torch.lerp(rays[:, 6], rays[:, 7], ((stops_above - 0.5) / (_STOPS - 1)).clamp(0, 1))
