"""What shows from a place, and where there is room to stand, judged from a sample of a model."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import sh0_to_rgb
from splatkit.core.up import unit

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_MOST_GAUSSIANS = 30_000
_COLUMNS, _ROWS, _MOST_IN_FOG = 18, 12, 300
_PLAIN_CONTRAST = 0.03  # What a surface of one colour is worth, beside an empty sky.
_FLOATERS = 6  # Fewer Gaussians than this are no obstacle.
_STOPS_ON_THE_WAY = 7
_CONE, _WALL_COVER = math.radians(12), 0.5


class Sights:
    """`points` [N, 3] are the centres of some solid Gaussians in the world, and `sizes` theirs."""

    def __init__(self, model: Gaussians) -> None:
        stride = len(model) // _MOST_GAUSSIANS + 1
        sample = model[::stride].map_columns(torch.Tensor.detach).to("cpu")
        sample = sample[sample.finite_rows()]
        if (solid := sample.opacities > 0.1).sum() >= 0.1 * len(sample):
            sample = sample[solid]
        self.points = sample.means.double().numpy() + model.offset
        _, middling, self.sizes = np.sort(sample.scales.double().numpy(), 1).T
        self._widths = np.sqrt(self.sizes * middling)
        # Each also stands for those that the sample left out.
        self._opacities = stride * sample.opacities.double().numpy()
        self._areas = math.pi * self._widths**2 * self._opacities
        self._brightness = sh0_to_rgb(sample.sh0).clamp(0, 1).mean(1).double().numpy()

    def detail(self, position: np.ndarray, rotation: np.ndarray, field_of_view: float) -> float:
        """How much there is to see. Blank sides, blurred ones and empty space count for little.

        Training leaves the most Gaussians where the photos showed the most. So this counts those
        that are not hidden in each cell of a coarse picture, and weighs them by their contrast.
        """
        x, y, z = rotation @ (self.points - position).T
        zoom = _ROWS / 2 / math.tan(field_of_view / 2) / np.where(z > 0, z, np.nan)
        x, y = x * zoom + _COLUMNS / 2, y * zoom + _ROWS / 2
        shown = np.flatnonzero((x >= 0) & (x < _COLUMNS) & (y >= 0) & (y < _ROWS))
        cells = y[shown].astype(int) * _COLUMNS + x[shown].astype(int)
        order = np.lexsort((z[shown], cells))
        cells, shown = cells[order], shown[order]
        hiding = np.minimum(self._areas[shown] * zoom[shown] ** 2, 3)
        before = hiding.cumsum() - hiding
        seen = np.exp(before[cells.searchsorted(cells)] - before)

        # Fog is made of Gaussians that cover many cells, often from outside the picture.
        spreads = self._widths * zoom
        wide = np.flatnonzero(spreads > 1)
        wide = wide[z[wide].argsort()][:_MOST_IN_FOG]
        rows, columns = np.divmod(np.arange(_ROWS * _COLUMNS), _COLUMNS)
        gaps = np.hypot(x[wide, None] - columns - 0.5, y[wide, None] - rows - 0.5)
        fog = self._opacities[wide, None] * np.exp(-np.square(gaps / spreads[wide, None]) / 2)
        fog = np.pad(fog.cumsum(0), ((1, 0), (0, 0)))
        seen *= np.exp(-fog[z[wide].searchsorted(z[shown]), cells])

        count, first, second = (
            np.bincount(cells, seen * self._brightness[shown] ** power) for power in range(3)
        )
        variance = (second - first**2 / np.maximum(count, 1)).clip(0) / np.maximum(count, 1)
        return float((np.sqrt(count) * (_PLAIN_CONTRAST + np.sqrt(variance))).sum())

    def depth(self, position: np.ndarray, forward: np.ndarray) -> float:
        """How far away most of a wide view is, which down a street is much nearer than its end."""
        distances = np.linalg.norm(self.points - position, axis=1)
        shown = (self.points - position) @ forward > 0.85 * distances
        if shown.sum() < _FLOATERS:
            return math.nan
        ordered = np.sort(distances[shown])
        shares = (1 / np.maximum(ordered, ordered[_FLOATERS - 1]) ** 2).cumsum()
        return float(ordered[shares.searchsorted(shares[-1] / 2)])

    def clearance(self, places: np.ndarray) -> np.ndarray:
        """How far each of `places` [..., 3] is from anything."""
        if len(self.points) < _FLOATERS:
            return np.full(places.shape[:-1], np.inf)
        # Exact neighbours are slow to find from far away, and a tenth more does not matter.
        return np.asarray(self._tree.query(places, [_FLOATERS], eps=0.1)[0])[..., 0]

    def narrowest(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The least clearance on the straight way from each start [N, 3] to its end."""
        shares = np.linspace(0, 1, _STOPS_ON_THE_WAY)[:, None, None]
        return self.clearance(starts + shares * (ends - starts)).min(0)

    def room(self, centre: np.ndarray, radius: float, directions: np.ndarray) -> np.ndarray:
        """How far one can step back from a sphere's centre before something hides the sphere."""
        distances = np.linalg.norm(self.points - centre, axis=1)
        outside = np.flatnonzero(distances > radius)
        outside = outside[distances[outside].argsort()]
        distances, rays = distances[outside], unit(self.points[outside] - centre)
        shares = np.minimum(self._areas[outside] / (math.pi * (_CONE * distances) ** 2), 0.2)
        covered = (shares * (directions @ rays.T > math.cos(_CONE))).cumsum(1)
        return np.append(distances, np.inf)[(covered < _WALL_COVER).sum(1)]

    @cached_property
    def _tree(self) -> KDTree:
        from scipy.spatial import KDTree

        return KDTree(self.points, balanced_tree=False)
