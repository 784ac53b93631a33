import math

import pytest
import torch

from splatkit.compress.harmonics import DIRECTION_CELLS, direction_cells, rounded_harmonics
from splatkit.core.harmonics import sh_basis
from splatkit.core.transforms import even_directions

ROWS, STEP = 300, 0.2
SPHERE = even_directions(2000).float()
CONE = SPHERE[SPHERE[:, 0] > 0.6]


def harmonics_of(degree):
    shape = ROWS, (degree + 1) ** 2, 3
    return 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(degree))


def rounded(harmonics, seen_from, step=STEP):
    cells = direction_cells(seen_from).bincount(minlength=DIRECTION_CELLS).expand(ROWS, -1)
    steps, weights = torch.full(harmonics.shape[:2], step), torch.full((ROWS,), 20 / step**2)
    return rounded_harmonics(harmonics, steps, weights, cells)


def error(found, harmonics, directions):
    basis = sh_basis(directions, math.isqrt(found.shape[1]) - 1)
    return (basis @ (found - harmonics)).square().mean()


def test_a_row_seen_from_one_side_stores_less_and_looks_better_from_there():
    harmonics = harmonics_of(3)
    plain, (found, degrees) = (harmonics / STEP).round() * STEP, rounded(harmonics, CONE)
    assert error(found, harmonics, CONE) < 0.7 * error(plain, harmonics, CONE)
    assert found.count_nonzero() < 0.8 * plain.count_nonzero()
    torch.testing.assert_close(found[:, 1:] / STEP, (found[:, 1:] / STEP).round())
    assert not found[torch.arange(16) >= (degrees[:, None] + 1) ** 2].any()
    # From behind, its colour is hardly wilder than it was.
    assert error(found, 0, -CONE) < 1.4 * error(harmonics, 0, -CONE)


@pytest.mark.parametrize("degree", range(4))
@pytest.mark.parametrize("seen_from", [SPHERE, SPHERE[:0]], ids=["everywhere", "nowhere"])
def test_with_no_side_to_favour_it_is_plain_rounding(degree, seen_from):
    harmonics = harmonics_of(degree)
    found, degrees = rounded(harmonics, seen_from, 0.01)
    assert (found - harmonics).abs().max() < 0.007 and (degrees == degree).all()


def test_what_rounds_to_nothing_goes_into_the_base_colour():
    harmonics, ahead = harmonics_of(2), SPHERE[SPHERE[:, 0] > 0.95]
    found, degrees = rounded(harmonics, ahead, 30.0)
    cut = harmonics * (torch.arange(9) == 0)[:, None]
    assert not degrees.any()
    assert error(found, harmonics, ahead) < 0.3 * error(cut, harmonics, ahead)
