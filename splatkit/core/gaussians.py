"""A splat model."""

from __future__ import annotations

from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core import clip, elastic, transforms
from splatkit.core.columns import STANDARD_COLUMNS, GaussianColumns
from splatkit.core.sizes import Keep
from splatkit.core.survey import Vector

__all__ = ["STANDARD_COLUMNS", "Gaussians", "Vector"]


class Gaussians(GaussianColumns):
    """N Gaussians: the columns of `GaussianColumns`, and the ordinary models that they hold."""

    def at(self, budget: float | int | str) -> Gaussians:
        """An ordinary model within a budget: a share such as 0.1, a count, or "10%" or "5MB".

        An elastic model gives its first rows, adjusted to cover for the rest. Any other is pruned,
        with a warning. A size is that of the result as a PLY.
        """
        count = Keep.parse("budget", budget).rows(len(self), self.sh_degree, self.seen)
        choose = elastic.subset if elastic.is_elastic(self) else elastic.largest_rows
        return choose(self, count)

    def transformed(self, matrix: Tensor | ArrayLike) -> Gaussians:
        """A copy that is moved, turned and scaled by a 4x4 similarity, harmonics and motion too.

        Gradients reach this model's columns and the matrix. A matrix that stretches is taken for
        an ordinary model, without gradients.
        """
        moved, own = transforms.transform(self, matrix), set(map(id, self.columns().values()))
        return moved.map_columns(lambda column: column.clone() if id(column) in own else column)

    def at_time(self, time: float) -> Gaussians:
        """An instant of a clip, from 0 to 1, as an ordinary model. Any other model is itself."""
        time = clip.checked_time("time", time)
        return clip.instant(self, time) if clip.is_clip(self) else self
