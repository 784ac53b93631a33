"""Gradients that are differentiated again, as an eikonal loss does."""

import pytest
import torch
from torch.autograd import grad

from splatkit.fields import checks, reference
from splatkit.fields.grid import Grid
from splatkit.fields.network import Network, initial_weights
from splatkit.fields.specs import GridSpec, NetworkSpec
from splatkit.kernels.backend import backend_for
from splatkit.raster.checks import relative_error

GRID = GridSpec(3, 8, 2, 3, 1.2, log2_rows=7)
NETWORK = NetworkSpec(16, 1, 16, 1, "tanh", "exponential")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parts(device="cpu", dtype=torch.float32):
    points = torch.rand(40, 3, generator=torch.Generator().manual_seed(0))
    tensors = points, 0.3 * normal(GRID.rows, 2), initial_weights(NETWORK, torch.Generator())
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def ours(points, table, weights):
    return Network(NETWORK, weights)(Grid(GRID, table)(points))


def twin(points, table, weights):
    return reference.run_network(NETWORK, weights, reference.encode(GRID, table, points))


def slopes(values, points):
    return grad(values.sum(), points, create_graph=True)[0]


def eikonal(field, points, *learned):
    distances = field(points, *learned)
    return distances.square().sum() + (slopes(distances, points).norm(dim=1) - 1).square().sum()


def at_projected_points(field, points, *learned):
    """The second look-up's points depend on the table."""
    distances = field(points, *learned)
    return eikonal(field, points - 0.01 * distances * slopes(distances, points), *learned)


def curvature(field, points, *learned):
    normals = slopes(field(points, *learned), points)
    return slopes(normals[:, 0], points).square().sum()


def of_parameter_gradients(field, points, *learned):
    moved = points - 0.01 * field(points, *learned)
    found = grad(field(moved, *learned).square().sum(), learned, create_graph=True)
    return sum(each.square().sum() for each in found)


def assert_as_the_twin(loss, device, tolerance):
    given, exact = parts(device), parts(dtype=torch.float64)
    pairs = zip(grad(loss(ours, *given), given), grad(loss(twin, *exact), exact), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < tolerance


def test_an_eikonal_loss_needs_only_kernels(device, monkeypatch):
    for operation in ("grid._Lookup", "network._Run"):
        monkeypatch.delattr(f"splatkit.fields.{operation}.twin")
    assert_as_the_twin(eikonal, device, 1e-2 if checks.uses_halves(device) else 1e-4)


@pytest.mark.parametrize("loss", [at_projected_points, curvature, of_parameter_gradients])
def test_other_losses_on_gradients(loss):
    assert_as_the_twin(loss, "cpu", 1e-4)


def test_the_gradient_of_points_alone_computes_none_for_parameters(monkeypatch):
    backend, passes = backend_for(torch.device("cpu")), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda *call: (passes.append(call[1].values), run(*call)))
    points, table, weights = parts()
    slopes(ours(points, table[:], weights[:]), points)
    of_network, of_grid = passes[2:]
    assert of_network["weight_gradients"] is None and of_grid["table_gradients"] is None


def assert_as_finite_differences(operation, tensors, steps, tolerance):
    """Of the first tensor's gradient, along one random change of each tensor in turn."""

    def measure(inputs, parameters, pull):
        inputs = inputs if inputs.requires_grad else inputs.clone().requires_grad_()
        (found,) = grad(operation(inputs, parameters), inputs, pull, create_graph=True)
        return found.double() * normal(*found.shape, seed=1).to(found.device)

    given = [tensor.clone().requires_grad_() for tensor in tensors]
    for index, found in enumerate(grad(measure(*given).sum(), given)):
        # With the gradient's signs, the terms add up rather than cancel.
        change = steps[index] * found.sign() * normal(*found.shape, seed=2).to(found).sigmoid()
        up, down = (
            measure(*tensors[:index], tensors[index] + sign * change, *tensors[index + 1 :])
            for sign in (1, -1)
        )
        expected = (up - down).sum().item() / 2
        assert (found * change).sum().item() == pytest.approx(expected, rel=tolerance), index


@pytest.mark.parametrize(
    "spec", [GRID, GridSpec(4, 4, 2, 2, 1.8, 7, is_smooth=True)], ids=["linear", "smooth"]
)
def test_a_grid_against_finite_differences(device, spec):
    points = normal(60, spec.dimensions).sigmoid()
    for level in spec.layout:  # No step may cross into another cell.
        points = points[((points * level.scale).frac() - 0.5).abs().amin(1) > 0.01]
    tensors = points, normal(spec.rows, 2), normal(len(points), spec.columns)
    given = [tensor.to(device) for tensor in tensors]
    assert_as_finite_differences(lambda x, table: Grid(spec, table)(x), given, (5e-4, 1, 1), 2e-3)


@pytest.mark.parametrize("spec", [NETWORK, checks.WIDE], ids=["tanh", "wide sine"])
def test_a_network_against_finite_differences(device, spec):
    def network(inputs, weights):
        return Network(spec, weights)(inputs)

    weights = initial_weights(spec, torch.Generator())
    tensors = 0.3 * normal(30, spec.inputs), weights, normal(30, spec.outputs)
    given = [tensor.to(device) for tensor in tensors]
    assert_as_finite_differences(network, given, (0.01, 0.01, 1), 2e-2)
