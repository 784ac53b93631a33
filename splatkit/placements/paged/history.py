"""What the steps since a block left would have done to it.

Out of view a row has no gradient, so Adam's moments only decay, and the value drifts by a multiple
of the first moment over the root of the second (as in GS-Scale, Lee et al., 2025).
"""

import math
from collections.abc import Sequence

import numpy as np

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.placements.placement import Rates
from splatkit.raster.stages import BETAS, EPSILON

_RATIO = BETAS[0] / math.sqrt(BETAS[1])
# After this many steps, less than float32's precision is left of the first moment.
_REMEMBERED = 160
_WEIGHTS = _RATIO ** np.arange(_REMEMBERED, 0, -1)[:, None]


class History:
    """
    Attributes:
        steps: the updates so far.
        most_drift: for each standard column, a bound on the drift that is still to come.
    """

    def __init__(
        self,
        names: Sequence[str] = STANDARD_COLUMNS,
        drift: np.ndarray | None = None,
        most_drift: dict[str, float] | None = None,
    ) -> None:
        """Row s of `drift` is that of a block which left after s steps, for each learned column."""
        self._names = names
        self._drift = np.zeros((1, len(names))) if drift is None else drift
        self.steps = len(self._drift) - 1
        self.most_drift = most_drift or dict.fromkeys(STANDARD_COLUMNS, 0.0)

    def copy(self) -> "History":
        return History(self._names, self.drift.copy(), self.most_drift)

    @property
    def drift(self) -> np.ndarray:
        return self._drift[: self.steps + 1]

    @property
    def epsilon(self) -> float:
        return EPSILON * math.sqrt(1 - BETAS[1] ** max(1, self.steps))

    def record(self, rates: Rates) -> None:
        """The applied rates have the bias correction in them, which keeps them below the given."""
        self.steps += 1
        if self.steps == len(self._drift):
            self._drift = np.concatenate([self._drift, np.zeros_like(self._drift)])
        recent = self._drift[max(0, self.steps - _REMEMBERED) : self.steps]
        recent += _WEIGHTS[-len(recent) :] * np.array(
            [rates.applied.get(n, 0.0) for n in self._names]
        )
        self.most_drift = {
            name: rates.given.get(name, 0.0) * _RATIO / (1 - _RATIO) for name in STANDARD_COLUMNS
        }

    def gaps(self, stamps: np.ndarray) -> np.ndarray:
        """[columns, len(stamps), 3]: the drift and the two decays since each count of steps."""
        gaps = np.empty((len(self._names), len(stamps), 3), np.float32)
        gaps[..., 0] = self._drift[stamps].T
        with np.errstate(under="ignore"):
            gaps[..., 1:] = np.power(BETAS, (self.steps - stamps)[:, None])
        return gaps
