"""The rows of an image that one rank draws.

A rank draws a band of an image's rows. SSIM looks 5 rows away, so a pixel's gradient depends on the
image within 10. A band draws that margin too, and keeps the gradients of its own rows. For the
value, take S(X) as the loss summed over rows X as if they were a whole image: S(A) + S(B) - S(A and
B) = S(A or B) wherever A and B overlap by 10 rows, since no window then meets both cuts. Each band
subtracts its overlap with the next, which also gives the gradients of a loss's own tensors.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

LOSS_MARGIN = 10


@dataclass(frozen=True)
class Margins:
    """How far beyond its own rows a band is drawn.

    Attributes:
        tile_height: drawing starts where one of the whole image's tiles does, to round alike.
    """

    rows: int
    tile_height: int

    def above(self, row: int) -> int:
        return max(0, row - self.rows) // self.tile_height * self.tile_height

    def band(self, top: int, bottom: int, height: int) -> Band:
        last = min(height, bottom + self.rows)
        shared_from = last if bottom == height else self.above(bottom)
        return Band(top, bottom, self.above(top), last, shared_from, height)


@dataclass(frozen=True)
class Band:
    """Ranges include their start and not their end.

    Attributes:
        top, bottom: its own rows.
        first, last: the rows that it draws.
        shared_from: the first row that the next band draws; `last` where there is none.
        height: of the whole image.
    """

    top: int
    bottom: int
    first: int
    last: int
    shared_from: int
    height: int

    @classmethod
    def whole(cls, height: int) -> Band:
        return cls(0, height, 0, height, height, height)

    @property
    def is_whole(self) -> bool:
        return self.bottom - self.top == self.height

    @property
    def own_rows(self) -> slice:
        """Among those that it draws."""
        return slice(self.top - self.first, self.bottom - self.first)

    def windows(self, weight: float) -> list[tuple[int, float]]:
        """Its share of `weight` times a mean over the image, as weights on means of its own rows.

        Each mean runs from the given row to `last`. The first alone gives gradients to pixels.
        """
        windows = [(self.first, 1), *[(self.shared_from, -1)] * (self.shared_from < self.last)]
        return [(row, sign * weight * (self.last - row) / self.height) for row, sign in windows]

    def clear_margins(self, plane: Tensor) -> None:
        plane[: self.own_rows.start].zero_()
        plane[self.own_rows.stop :].zero_()
