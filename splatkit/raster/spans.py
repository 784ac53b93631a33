"""Which rows of an image each splat reaches, and what each row costs to draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for

# Costs in units of one splat over one pixel; distributed/bands.py fits them to measured times.
SPLAT_LOAD, ROW_LOAD, PIXEL_LOAD = 250.0, 0.0, 46.0


@dataclass(frozen=True, eq=False)
class Spans:
    """Of N splats in one view.

    Attributes:
        tops, bottoms: [N] on the device: a splat reaches the rows from one up to the other.
        begun, ended: [H + 1]: how many splats have their top above a row, and their bottom at or
            above it.
        loads: [H]: the splats' cost in each row.
    """

    tops: Tensor
    bottoms: Tensor
    begun: np.ndarray
    ended: np.ndarray
    loads: np.ndarray

    def count(self, first: int, last: int) -> int:
        """How many splats reach the rows from `first` up to `last`."""
        return int(self.begun[last] - self.ended[first])

    def reaching(self, ranges: Sequence[tuple[int, int]]) -> Tensor:
        """The indices of the splats that reach each range of rows, one range after another."""
        firsts, lasts = torch.tensor(ranges).T[..., None].to(self.tops, non_blocking=True)
        reached = (self.tops < lasts).logical_and_(self.bottoms > firsts)
        if reached.is_cuda:
            return reached.nonzero()[:, 1]
        # On the host, NumPy finds them seven times as fast.
        return torch.from_numpy(np.concatenate([np.flatnonzero(row) for row in reached.numpy()]))


def find_spans(
    views: Sequence[tuple[Tensor, int, int]], loads: tuple[float, float] = (SPLAT_LOAD, ROW_LOAD)
) -> list[Spans]:
    """For each view's splat rows, width and height. It waits for the device once."""
    device, lengths = views[0][0].device, [height + 1 for _, _, height in views]
    tallies = torch.zeros(
        sum(lengths), constant("SPAN_TALLIES"), dtype=torch.float64, device=device
    )
    ends = [splats.new_empty(2, len(splats)).unbind() for splats, _, _ in views]
    for (splats, width, height), (tops, bottoms), own in zip(
        views, ends, tallies.split(lengths), strict=True
    ):
        arguments = Arguments(
            "SpanArguments",
            splats=splats,
            tops=tops,
            bottoms=bottoms,
            tallies=own,
            count=len(splats),
            width=width,
            height=height,
            splat_load=loads[0],
            row_load=loads[1],
        )
        backend_for(device).find_spans(arguments)
    found = []
    for (tops, bottoms), own in zip(ends, tallies.cpu().split(lengths), strict=True):
        begun, ended, row_loads = own.numpy().cumsum(0).T
        found.append(Spans(tops, bottoms, np.append(0, begun[:-1]), ended, row_loads[:-1]))
    return found
