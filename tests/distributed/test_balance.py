import itertools

import numpy as np
import pytest

from splatkit.placements.sharded.partition import share_out
from splatkit.raster.bands import Margins

MARGINS = Margins(10, 16)


@pytest.mark.parametrize("seed", range(30))
def test_every_row_has_one_owner(seed):
    generator = np.random.default_rng(seed)
    heights = generator.integers(1, 300, generator.integers(1, 6))
    loads = [1 + generator.pareto(1.0, height) for height in heights]
    ranks = int(generator.integers(1, 40))
    shares = share_out(loads, ranks, MARGINS)
    rows = [(s.view, row) for s in shares for row in range(s.band.top, s.band.bottom)]
    assert rows == [(view, row) for view, height in enumerate(heights) for row in range(height)]
    assert all(a.rank <= b.rank < ranks for a, b in itertools.pairwise(shares))
    assert len({(share.rank, share.view) for share in shares}) == len(shares)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_a_lopsided_view_is_shared_evenly(ranks):
    rows = np.arange(1000)
    loads = 1 + 50 * np.exp(-(((rows - 850) / 90) ** 2))
    shares = share_out([loads], ranks, MARGINS)
    assert max(each.sum() for each in np.array_split(loads, ranks)) > 1.5 * loads.sum() / ranks
    drawn = [loads[share.band.first : share.band.last].sum() for share in shares]
    assert len(shares) == ranks and max(drawn) < 1.15 * np.mean(drawn)


def test_equal_views_go_whole_to_as_many_ranks():
    shares = share_out([np.ones(500)] * 4, 4, MARGINS)
    assert [(s.rank, s.view, s.band.top, s.band.bottom) for s in shares] == [
        (number, number, 0, 500) for number in range(4)
    ]
