import pytest
import torch

from splatkit.formats.sog.checks import grid_sort_errors
from splatkit.formats.sog.grid_sort import grid_sort


def uniform(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def roughness(keys, width):
    grid = keys[: len(keys) // width * width].view(-1, width, keys.shape[1])
    return grid.diff(dim=0).square().mean() + grid.diff(dim=1).square().mean()


@pytest.mark.parametrize(
    ("count", "width", "radius"), [(2, 4, 1), (9, 1, 2), (64, 8, 8), (301, 20, 1), (2500, 52, 3)]
)
def test_the_kernels_do_as_their_twins(count, width, radius, device):
    errors = grid_sort_errors(device, count, width, radius)
    assert errors.pop("blur") < 1e-6
    assert set(errors.values()) == {0}


@pytest.mark.parametrize(("count", "width"), [(0, 4), (1, 4), (3, 4), (7, 1), (64, 8), (1009, 36)])
def test_every_row_gets_exactly_one_cell(count, width, device):
    for keys in (uniform(count, 3), torch.ones(count, 2)):
        assert sorted(grid_sort(keys.to(device), width, passes=2).tolist()) == list(range(count))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_neighbours_become_alike(where):
    keys = uniform(2000, 3).to(where)
    order = grid_sort(keys, 48)
    assert roughness(keys[order], 48) < roughness(keys, 48) / 25
    assert roughness(keys[order], 48) < 0.6 * roughness(keys[grid_sort(keys, 48, radius=0)], 48)
    assert torch.equal(order, grid_sort(keys, 48))


def test_a_shuffled_lattice_is_put_back_together():
    lattice = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    keys = lattice[uniform(256).argsort()]
    assert roughness(keys[grid_sort(keys, 16)], 16) < 1.2 * roughness(lattice, 16)
