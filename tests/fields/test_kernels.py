"""Every kernel of neural fields against its twin, on every back end."""

import dataclasses
from typing import get_args

import pytest
import torch

from splatkit.fields import checks
from splatkit.fields.field import FieldSpec
from splatkit.fields.grid import Grid
from splatkit.fields.optimise import sparse_adam
from splatkit.fields.settings import GridSettings
from splatkit.fields.specs import Activation, GridSpec, NetworkSpec, TiledGridSpec
from splatkit.fields.volume import composite
from tests.emulator import run_under_address_sanitizer

GRIDS = {
    "hash": GridSpec(3, 5, 2, 3, 1.7, log2_rows=8),
    "dense": GridSpec(3, 3, 2, 4, 1.405, log2_rows=0),
    "coarse": GridSettings("coarse").sized(3, 9, 0).spec(3),
    "probes": checks.GRID,
    "flat hash": GridSpec(2, 7, 1, 2, 1.9, log2_rows=6, is_smooth=True),
    "flat dense": GridSpec(2, 3, 1, 5, 2, log2_rows=0, is_smooth=True),
    "flat probes": GridSpec(2, 4, 2, 6, 2, log2_rows=6, probes=16, log2_slots=8),
    "spacetime": GridSpec(4, 4, 2, 2, 1.8, log2_rows=7, is_smooth=True),
    "spacetime probes": GridSpec(4, 3, 8, 3, 1.6, log2_rows=6, probes=2, log2_slots=10),
    "tiled": TiledGridSpec(3, 5, 2, 3, 1.7, log2_rows=0),
}
NETWORKS = [
    NetworkSpec(16, 1, 16, 1, "tanh", "exponential"),
    NetworkSpec(48, 21, 32, 3, "softplus", "squareplus"),
    NetworkSpec(16, 3, 128, 2, "leakyrelu"),
    NetworkSpec(32, 17, 256, 2, "relu", "sigmoid"),
    NetworkSpec(16, 2, 16, 2, "sine", "sine"),
]


def assert_within(errors, tolerance):
    assert max(errors.values()) < tolerance, errors


def network_tolerance(device):
    return checks.HALF_TOLERANCE if checks.uses_halves(device) else 2e-5


def test_the_doctor_finds_nothing(device):
    for _, errors, tolerance in (*checks.field_checks(device), *checks.tcnn_checks(device)):
        assert_within(errors(), tolerance)


@pytest.mark.parametrize("name", GRIDS)
def test_grid_values_and_gradients(device, name):
    for order in (1, 2):
        assert_within(checks.grid_errors(GRIDS[name], device, order=order), 2e-5)


@pytest.mark.parametrize("spec", NETWORKS, ids=lambda spec: spec.activation)
def test_network_values_and_gradients(device, spec):
    for order in (1, 2):
        assert_within(checks.network_errors(spec, device, 77, order), network_tolerance(device))


def test_a_block_sums_weight_gradients_over_several_rounds(device, monkeypatch):
    monkeypatch.setattr("splatkit.kernels.cuda.families.fields._BACKWARD_BLOCKS", 2)
    assert_within(checks.network_errors(checks.COLOR, device, 1100), network_tolerance(device))
    assert_within(checks.network_errors(checks.COLOR, device, 300, 2), network_tolerance(device))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_each_activation_inside_and_at_the_end(activation):
    spec = NetworkSpec(16, 5, 16, 2, activation, activation)
    spec = (
        dataclasses.replace(spec, hidden_layers=1, output_activation="none")
        if activation == "exponential"
        else spec
    )
    for order in (1, 2):
        assert_within(checks.network_errors(spec, torch.device("cpu"), order=order), 2e-5)


def test_fused_query_pads_an_odd_encoding(device):
    spec = FieldSpec(GRIDS["flat hash"], NetworkSpec(7, 3, 16, 1))
    assert_within(checks.query_errors(spec, device), network_tolerance(device))


def test_compositing_in_plain_distances(device):
    assert_within(checks.composite_errors(False, device), 1e-5)


def test_marching_proposed_samples_with_a_code(device):
    assert_within(checks.march_errors(True, device, code=16), network_tolerance(device))


def test_lanes_take_further_rays_and_stop_early(device, monkeypatch):
    monkeypatch.setattr("splatkit.kernels.cuda.families.fields._FEWEST_MARCHING_BLOCKS", 1)
    field, rays = checks.sample_radiance(False).to(device), checks.sample_rays(400).to(device)
    sampling, _ = field.sampler.sampling(rays, torch.full_like(rays[:, 0], 0.25))
    marched, counts = field.march(sampling, least=0.8, with_color=False)
    samples = field.samples(sampling, least=0)
    weights = composite(samples, (field.geometry(samples.points)[:, 0] - 1).exp()).weights
    stops = []
    for own in weights.cpu().split(samples.firsts.diff().tolist()):
        stops.append(min(len(own), int((own.cumsum(0) <= 0.2).sum()) + 1))
    assert counts.tolist() == stops and sum(stops) < len(samples)
    assert marched[:, :3].abs().max() == 0


def test_wild_and_empty_inputs_stay_in_bounds(device):
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3.0, 0.0, 1.0])
    points = torch.cartesian_prod(wild, wild, wild).to(device)
    field = checks.sample_radiance(False).to(device)
    table = field.geometry.grid.table.requires_grad_()
    is_tame = (points.abs() <= 3).all(1)
    found = field.geometry(points)
    assert found[is_tame].isfinite().all() and found[is_tame].std(0).min() > 0
    assert torch.allclose(found[is_tame], field.geometry(points[is_tame]), atol=1e-6)
    field.geometry(points[:0]).sum().backward()
    assert table.grad.abs().max() == 0
    found.sum().backward()

    rays = torch.cat([points, points.flip(0), points[:, :2]], 1)
    for some in (rays, rays[:0]):
        sampling, _ = field.sampler.sampling(some, torch.full_like(some[:, 0], 0.5))
        assert field.samples(sampling).firsts.diff().le(52).all()


def test_a_gradient_that_is_not_finite_changes_nothing(device):
    values, gradients = torch.ones(4, device=device), torch.tensor([torch.nan, torch.inf, 0, 2.0])
    moments = [torch.zeros_like(values), torch.zeros_like(values)]
    sparse_adam(values, gradients.to(device), moments, 0.25)
    assert values.tolist() == pytest.approx([1, 1, 1, 0.75]) and moments[1].isfinite().all()


def test_no_kernel_strays_outside_a_tensor():
    result = run_under_address_sanitizer(__file__, "-k", "emulated and (doctor or wild)")
    assert " passed" in result.stdout


def test_the_hash_is_instant_ngps():
    spec = GridSpec(3, 1, 1, coarsest=100, log2_rows=10)
    vertex = torch.tensor([[17, 42, 88]])
    found = Grid(spec, torch.arange(1024.0)[:, None])((vertex - 0.5) / 99)
    assert found.item() == pytest.approx((17 ^ 42 * 2654435761 ^ 88 * 805459861) % 1024, abs=0.1)


@pytest.mark.parametrize("lens", ["pinhole", "orthographic", "fisheye"])
@pytest.mark.parametrize("slab", [(), (0.6, 0.0, 0.8, -1.5, -0.5)], ids=["open", "slab"])
def test_rays_of_pixels(device, lens, slab):
    errors = checks.ray_errors(lens, device, slab)
    assert max(errors.values()) < 1e-5, errors
