"""How evenly views are cut, and how many bytes that sends. One process times each band in turn.

    OMP_NUM_THREADS=1 python distributed/bands.py MODEL SCENE [--fit]

The lopsided view is the first one, without the Gaussians that lie in its upper 60%, as under a
clear sky. --fit finds the costs of splatkit/raster/spans.py for this device.
"""

import itertools
import statistics
from dataclasses import dataclass

import numpy as np
import subject
import torch
from scipy.optimize import nnls

from splatkit.core.table import Table
from splatkit.kernels.backend import backend_for
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.placements.sharded.partition import share_out
from splatkit.raster.bands import LOSS_MARGIN, Band, Margins
from splatkit.raster.project import Splats
from splatkit.raster.spans import PIXEL_LOAD, ROW_LOAD, SPLAT_LOAD, Spans, find_spans
from splatkit.training.step import Step

CLOCK = Clock(1, 0.0)
# Out: a row and a colour. Back: their gradients, and the absolute ones while the model grows.
BYTES_PER_SPLAT = 4 * (8 + 3) + 4 * (8 + 3 + 2)


@dataclass(eq=False)
class Projection:
    """One view of a table, whose bands can be timed."""

    method: SplatMethod
    table: Table
    sample: Sample

    def __post_init__(self) -> None:
        count, device = len(self.table), self.table.device
        self.splats = [torch.empty(count, width, device=device) for width in (8, 3)]
        self.step = Step(self.method, Placement(self.table))
        (self.view,) = self.step.views_of([self.sample], CLOCK)
        weights = self.method.loss_weights(CLOCK)
        self.step.stages.begin(self.method.background(CLOCK), weights, None, waits=True)
        self.step.project(self.view, self.table, self.splats)
        self.width, self.height = self.sample.camera.width, self.sample.camera.height
        self.margins = Margins(LOSS_MARGIN, backend_for(device).tile_height)
        self.spans = self.spans_for((SPLAT_LOAD, ROW_LOAD))

    def spans_for(self, loads: tuple[float, float]) -> Spans:
        return find_spans([(self.splats[0], self.width, self.height)], loads)[0]

    def balanced(self, ranks: int) -> list[Band]:
        loads = self.spans.loads + PIXEL_LOAD * self.width
        return [share.band for share in share_out([loads], ranks, self.margins)]

    def equal(self, ranks: int) -> list[Band]:
        cuts = [self.height * rank // ranks for rank in range(ranks + 1)]
        return [self.margins.band(*rows, self.height) for rows in itertools.pairwise(cuts)]

    def milliseconds(self, band: Band) -> float:
        picked = self.spans.reaching([(band.first, band.last)])

        def draw() -> None:
            splats = [each.index_select(0, picked) for each in self.splats]
            self.step.draw(self.view, self.table, band, Splats(*splats, self.width, self.height))

        return subject.milliseconds(draw, self.table.device)

    def unevenness(self, bands: list[Band], ranks: int) -> float:
        times = [self.milliseconds(band) for band in bands]
        return max(times) / (sum(times) / ranks)

    def bytes_sent(self, ranks: int) -> float:
        """A rank keeps the share of a band's splats that it owns itself."""
        copies = sum(self.spans.count(band.first, band.last) for band in self.balanced(ranks))
        return BYTES_PER_SPLAT * copies * (ranks - 1) / ranks


def lopsided(view: Projection) -> Projection:
    kept = view.splats[0][:, 1] > 0.6 * view.height
    table = Table({name: column[kept] for name, column in view.table.columns.items()})
    return Projection(view.method, table, view.sample)


def projections(method: SplatMethod, samples: list[Sample]) -> list[Projection]:
    table = method.initial_table()
    return [Projection(method, table, each) for each in samples]


def fit(views: list[Projection]) -> None:
    terms, times = [], []
    for view in views:
        area = view.spans_for((0, 0)).loads
        per_splat = (view.spans_for((1e6, 0)).loads - area) / 1e6
        per_row = view.spans_for((0, 1)).loads - area
        rows = np.stack([area, per_splat, per_row, np.full_like(area, view.width)], 1)
        for band in view.equal(3) + view.equal(6):
            terms.append(rows[band.first : band.last].sum(0))
            times.append(view.milliseconds(band))
    relative = np.array(terms) / np.array(times)[:, None]
    weights, residual = nnls(relative, np.ones(len(times)))
    costs = ", ".join(f"{weight / weights[0]:.1f}" for weight in weights[1:])
    print(f"SPLAT_LOAD, ROW_LOAD, PIXEL_LOAD = {costs}")
    print(f"They predict a band's time to {residual / len(times) ** 0.5:.1%}.")


def main() -> None:
    parser = subject.parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4, 8])
    parser.add_argument("--views", type=int, default=6)
    parser.add_argument("--fit", action="store_true")
    flags = parser.parse_args()
    views = projections(*subject.load(flags, flags.views))
    if flags.fit:
        fit(views + [lopsided(view) for view in views[::2]])
        return
    skewed = lopsided(views[0])
    visible = statistics.fmean(view.spans.count(0, view.height) for view in views)
    print(f"{visible:,.0f} of {len(views[0].table):,} Gaussians are visible. Busiest over mean:")
    print("| Ranks | Lopsided, equal rows | Lopsided, balanced | Photos, equal rows ", end="")
    print("| Photos, balanced | Bytes for each visible splat |\n" + "|---" * 6 + "|")
    for ranks in flags.ranks:
        cells = [
            statistics.fmean(view.unevenness(cut(view, ranks), ranks) for view in group)
            for group in ([skewed], views)
            for cut in (Projection.equal, Projection.balanced)
        ]
        sent = statistics.fmean(view.bytes_sent(ranks) for view in views) / visible
        print(f"| {ranks} | {' | '.join(f'{cell:.2f}' for cell in cells)} | {sent:.0f} |")


if __name__ == "__main__":
    main()
