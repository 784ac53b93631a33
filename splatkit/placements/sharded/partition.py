"""Who draws which rows of some views, and the route that takes each rank the splats it needs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatkit.placements.sharded.ranks import RankRoute, Ranks
from splatkit.raster.bands import Band, Margins
from splatkit.raster.spans import PIXEL_LOAD, find_spans


class Partition:
    """Every rank makes one together, from its own splats [views, N, 8] and the views' sizes.

    Attributes:
        shares: of all ranks, and `own` of this one.
        route: for tensors of views x N rows.
        view_loads: the cost of each whole view.
    """

    def __init__(
        self, ranks: Ranks, splats: Tensor, sizes: Sequence[tuple[int, int]], margin: int
    ) -> None:
        views, count = splats.shape[:2]
        spans = find_spans([(rows, *size) for rows, size in zip(splats, sizes, strict=True)])
        summed = ranks.total(torch.from_numpy(np.concatenate([each.loads for each in spans])))
        by_view = np.split(summed.numpy(), np.cumsum([height for _, height in sizes[:-1]]))
        loads = [rows + PIXEL_LOAD * size[0] for rows, size in zip(by_view, sizes, strict=True)]
        self.view_loads = [float(rows.sum()) for rows in loads]
        self.shares = share_out(loads, ranks.size, Margins(margin, ranks.tile_height))
        self.own = [share for share in self.shares if share.rank == ranks.rank]

        sent = np.zeros((ranks.size, views), np.int64)
        ranges: list[list[tuple[int, int]]] = [[] for _ in range(views)]
        for share in self.shares:
            rows = share.band.first, share.band.last
            sent[share.rank, share.view] = spans[share.view].count(*rows)
            ranges[share.view].append(rows)
        counts_arrival = ranks.swap_counts(sent)
        # Shares run through the views and the ranks together, so this is in the order of both.
        picks = [spans[view].reaching(ranges[view]) + view * count for view in range(views)]
        received = counts_arrival()
        self.route = RankRoute(
            ranks, torch.cat(picks), views * count, sent.sum(1).tolist(), received.sum(1).tolist()
        )
        self._counts = [int(received[:, share.view].sum()) for share in self.own]
        self._by_view = _by_view(received, splats.device) if len(self.own) > 1 else None

    def per_share(self, arrived: Tensor) -> Sequence[Tensor]:
        """What `route` has brought, as one tensor for each of `own`."""
        ordered = arrived if self._by_view is None else arrived.index_select(0, self._by_view)
        return ordered.split(self._counts) if self.own else ()

    def as_arrived(self, rows: Tensor) -> Tensor:
        """Those of `per_share`, joined, in the order that `route` sends back."""
        if self._by_view is None:
            return rows
        return torch.empty_like(rows).index_copy_(0, self._by_view, rows)


def _by_view(received: np.ndarray, device: torch.device) -> Tensor:
    """The order that regroups runs of `received` [sender, view] rows by view, then by sender."""
    lengths = received.T.ravel()
    starts = (received.cumsum() - received.ravel()).reshape(received.shape).T.ravel()
    shifts, repeats = torch.from_numpy(np.stack([starts - lengths.cumsum() + lengths, lengths]))
    total = int(lengths.sum())
    spread = shifts.to(device).repeat_interleave(repeats.to(device), output_size=total)
    return spread + torch.arange(total, device=device)


_TOLERANCE = 0.002


@dataclass(frozen=True)
class Share:
    """A band of one of the views, for one rank to draw. `load` includes its margins."""

    rank: int
    view: int
    band: Band
    load: float


def share_out(loads: Sequence[np.ndarray], ranks: int, margins: Margins) -> list[Share]:
    """Give each rank one run of the views' rows, laid end to end. A rank may get none.

    `loads` holds the positive cost of each row of each view. Shares come in the order of the rows.
    """
    sums = [[0.0, *view.cumsum().tolist()] for view in loads]
    total = sum(view[-1] for view in sums)
    # Filling each rank in turn up to a limit finds a cut wherever one exists, so the limit can be
    # bisected. It lies just above the mean unless the bands are mostly margin.
    low, excess = total / ranks, 0.05
    while (best := _filled(sums, ranks, margins, high := low * (1 + excess))) is None:
        low, excess = high, 2 * excess
    while high - low > _TOLERANCE * high:
        limit = (low + high) / 2
        if (cuts := _filled(sums, ranks, margins, limit)) is None:
            low = limit
        else:
            best, high = cuts, limit
    shares = []
    for rank, view, top, bottom in best:
        band = margins.band(top, bottom, len(loads[view]))
        shares.append(Share(rank, view, band, sums[view][band.last] - sums[view][band.first]))
    return shares


def _filled(
    sums: list[list[float]], ranks: int, margins: Margins, limit: float
) -> list[tuple[int, int, int, int]] | None:
    """Each band's rank, view, top and bottom, or None if rows are left over at this limit."""
    cuts, rank, room = [], 0, limit
    for view, above in enumerate(sums):
        top, height = 0, len(above) - 1
        while top < height:
            if rank == ranks:
                return None
            start = above[margins.above(top)]
            if above[-1] - start <= room:
                cuts.append((rank, view, top, height))
                room -= above[-1] - start
                break
            bottom = bisect_right(above, start + room) - 1 - margins.rows
            if bottom > top:
                cuts.append((rank, view, top, bottom))
                top = bottom
            rank, room = rank + 1, limit
    return cuts
