"""A decoded photo, as the loss reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Photo:
    """Contiguous planes of one size, all but `depth` 8-bit.

    Attributes:
        rgb: [H, W, 3], premultiplied by `alpha` where there is one.
        alpha: [H, W] or None. Transparency is empty space: the background shows through it.
        mask: [H, W] or None. Pixels count in the loss and in scores in proportion to it.
        depth: [H, W] float32 or None. Camera z in scene units, 0 where unknown.
    """

    rgb: Tensor
    alpha: Tensor | None = None
    mask: Tensor | None = None
    depth: Tensor | None = None

    @property
    def nbytes(self) -> int:
        planes = self.rgb, self.alpha, self.mask, self.depth
        return sum(plane.nbytes for plane in planes if plane is not None)

    def to(self, device: torch.device | str) -> Photo:
        optional = self.alpha, self.mask, self.depth
        return Photo(self.rgb.to(device), *(p if p is None else p.to(device) for p in optional))

    def rows(self, first: int, last: int) -> Photo:
        """The rows from `first` up to `last`, with no copy."""
        optional = self.alpha, self.mask, self.depth
        return Photo(self.rgb[first:last], *(p if p is None else p[first:last] for p in optional))

    def over(self, background: Tensor) -> Tensor:
        """Float colours [H, W, 3] from 0 to 1, in front of the colour `background` [3]."""
        rgb = self.rgb / 255
        return rgb if self.alpha is None else rgb + (1 - self.alpha[..., None] / 255) * background
