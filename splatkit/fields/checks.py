"""The distance of the kernels of neural fields from their twins, in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from splatkit.core.camera import Lens
from splatkit.core.harmonics import sh_basis
from splatkit.fields import reference
from splatkit.fields.field import FieldSpec, NeuralField
from splatkit.fields.grid import Grid
from splatkit.fields.network import Network, initial_weights
from splatkit.fields.optimise import BETAS, EPSILON, choose_probes, sparse_adam
from splatkit.fields.radiance import RadianceField
from splatkit.fields.rays import Space, encode_directions
from splatkit.fields.samplers import OccupancySampler, ProposalSampler
from splatkit.fields.specs import GridSpec, NetworkSpec, padded
from splatkit.fields.volume import Samples, composite, list_samples, ray_sampling, resample
from splatkit.kernels.backend import backend_for
from splatkit.raster.checks import relative_error, sample_camera

Errors = dict[str, float]
GRID = GridSpec(3, 8, 4, 4, 1.3, log2_rows=7, probes=4, log2_slots=9)
GEOMETRY = NetworkSpec(32, 16, hidden_layers=1)
COLOR = NetworkSpec(32, 3, output_activation="sigmoid")
WIDE = NetworkSpec(32, 3, 256, 1, "sine")
# Tensor cores round the factors of every product to 11 bits.
HALF_TOLERANCE = 3e-3
_ROWS = 150  # more than a block takes
_SLAB = (0.0, 0.6, 0.8, -1.0, 0.3)


def field_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Errors], float]]:
    """Each check's name, the function that measures it, and its tolerance."""
    yield "feature grid with learned probes", partial(grid_errors, GRID, device), 1e-4
    yield "fused network", partial(network_errors, COLOR, device), HALF_TOLERANCE
    fused = partial(query_errors, FieldSpec(GRID, GEOMETRY), device)
    yield "grid and network in one", fused, HALF_TOLERANCE
    yield "rays of pixels", partial(ray_errors, "pinhole", device), 1e-4
    yield "sampling along rays", partial(sampling_errors, device), 1e-4
    yield "volume compositing", partial(composite_errors, True, device), 1e-4
    yield "fused ray marching", partial(march_errors, False, device), HALF_TOLERANCE
    yield "sparse Adam and choice of probes", partial(optimiser_errors, 4, device), 1e-4


def tcnn_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Errors], float]]:
    """As `field_checks`, for the kernels that a radiance field does not use."""
    yield "second derivative of a grid", partial(grid_errors, GRID, device, order=2), 1e-4
    for order, name in enumerate(("wide network", "second derivative of a network"), 1):
        yield name, partial(network_errors, WIDE, device, 70, order), HALF_TOLERANCE


def uses_halves(device: torch.device) -> bool:
    return backend_for(device).name.startswith("cuda")


def grid_errors(spec: GridSpec, device: torch.device, count: int = _ROWS, order: int = 1) -> Errors:
    offsets = _uniform(spec.slots).mul(spec.probes).byte() if spec.slots else None
    points, half = _uniform(count, spec.dimensions), count // 2
    # Half of them follow each other closely, as along a ray.
    points[:half] = (points[:half].cumsum(0) / 20).frac()
    inputs = {"points": points, "table": _normal(spec.rows, spec.features)}
    if spec.slots:
        inputs["shares"] = _normal(spec.slots, spec.probes).softmax(1)

    def found(points: Tensor, table: Tensor, shares: Tensor | None = None) -> Tensor:
        return Grid(spec, table, None if offsets is None else offsets.to(device), shares)(points)

    def expected(points: Tensor, table: Tensor, shares: Tensor | None = None) -> Tensor:
        return reference.encode(spec, table, points, offsets, shares)

    return _compared(found, expected, inputs, device, order)


def network_errors(
    spec: NetworkSpec, device: torch.device, count: int = _ROWS, order: int = 1
) -> Errors:
    """Columns after the first 16 come by ray. Gradients are as small as a large batch's."""
    rays, by_ray = _uniform(count).mul(7).int(), padded(spec.inputs) - 16
    inputs = {"inputs": _normal(count, 16), "weights": initial_weights(spec, _generator())}
    inputs |= {"ray_inputs": _normal(7, by_ray)} if by_ray else {}

    def found(weights: Tensor, inputs: Tensor, ray_inputs: Tensor | None = None) -> Tensor:
        return 1e-9 * Network(spec, weights)(inputs, ray_inputs, rays.to(device))

    def expected(weights: Tensor, inputs: Tensor, ray_inputs: Tensor | None = None) -> Tensor:
        joined = inputs if ray_inputs is None else torch.cat([inputs, ray_inputs[rays]], 1)
        return 1e-9 * reference.run_network(spec, weights, joined, uses_halves(device))

    return _compared(found, expected, inputs, device, order)


def query_errors(spec: FieldSpec, device: torch.device, count: int = _ROWS) -> Errors:
    field, points = sample_field(spec), _uniform(count, spec.grid.dimensions)
    found = field.changed(lambda tensor: tensor.to(device))(points.to(device))
    return {"values": relative_error(found, twin_of(field, points))}


def ray_errors(lens: Lens, device: torch.device, slab: tuple[float, ...] = _SLAB) -> Errors:
    space = Space((0.5, -1, 2), 2.0, 0.1, slab)
    camera = sample_camera(15, 10, lens=lens).replace(far=5.0)
    pixels = torch.arange(_ROWS).flip(0)
    with torch.no_grad():
        rays, gains = space.rays(camera, pixels.to(device))
        twins, twin_gains = space.plain_rays(camera, pixels)
    return {
        "origins and directions": relative_error(rays[:, :6], twins[:, :6]),
        "ends": relative_error(rays[:, 6:], twins[:, 6:]),
        "gains": relative_error(gains, twin_gains),
        "harmonics": relative_error(encode_directions(rays), sh_basis(twins[:, 3:6], 3)),
    }


def sampling_errors(device: torch.device) -> Errors:
    rays, shifts, occupied, step = sample_rays(_ROWS), _uniform(_ROWS), sample_occupancy(), 0.031
    distances, taken = reference.occupied_samples(rays.double(), shifts, occupied, step)
    sampler = OccupancySampler.of(occupied.to(device), step)
    sampling, _ = sampler.sampling(rays.to(device), shifts.to(device))
    samples = list_samples(sampling, taken.sum(1).to(device))
    points = (rays[:, None, :3] + distances[..., None] * rays[:, None, 3:6])[taken]

    edges, weights = _uniform(_ROWS, 20).sort().values, _uniform(_ROWS, 19) ** 8
    found = resample(edges.to(device), weights.to(device), shifts.to(device), 11, 0.05)
    between = list_samples(ray_sampling(rays.to(device), edges=edges.to(device)))
    middles = reference.distance_of(edges.double()).unfold(1, 2, 1).mean(2)
    far_points = (rays[:, None, :3] + middles[..., None] * rays[:, None, 3:6]).flatten(0, 1)
    return {
        "distances": relative_error(samples.ends, distances[taken] + step / 2),
        "points": relative_error(samples.points, reference.unit_points(points, False)),
        "edges": relative_error(found, reference.resample(edges, weights, shifts, 11, 0.05)),
        "contracted": relative_error(between.points, reference.unit_points(far_points, True)),
    }


def composite_errors(is_contracted: bool, device: torch.device) -> Errors:
    edges = _uniform(_ROWS, 14).mul(0.3).cumsum(1)
    starts, ends = edges[:, :-1], edges[:, 1:]
    taken = torch.arange(13) < (torch.arange(_ROWS) % 14)[:, None]
    firsts = torch.nn.functional.pad(taken.sum(1).cumsum(0), (1, 0)).int()
    listed = (firsts, torch.zeros(0), starts[taken], ends[taken], torch.zeros(0))
    samples = Samples(*(tensor.to(device) for tensor in listed), is_contracted)  # type: ignore[call-arg, arg-type]

    def found(densities: Tensor, colors: Tensor) -> Tensor:
        segment = composite(samples, densities[taken], colors[taken])
        *sums, weights = vars(segment).values()
        return torch.cat([torch.column_stack(sums).flatten(), weights])

    def expected(densities: Tensor, colors: Tensor) -> Tensor:
        spans = (starts.double(), ends.double())
        sums, weights = reference.composite(*spans, densities * taken, colors, is_contracted)
        return torch.cat([sums.flatten(), weights[taken]])

    inputs = {"densities": _normal(_ROWS, 13).exp(), "colors": _uniform(_ROWS, 13, 3)}
    return _compared(found, expected, inputs, device)


def march_errors(is_contracted: bool, device: torch.device, code: int = 0) -> Errors:
    """Against the separate kernels, each of which has a twin."""
    field, rays = sample_radiance(is_contracted, code).to(device), sample_rays(_ROWS).to(device)
    sampling, _ = field.sampler.sampling(rays, torch.full_like(rays[:, 0], 0.5))
    marched, _ = field.march(sampling, least=0)
    segment = field.integrate(rays, field.samples(sampling, least=0))
    return {
        "colour": relative_error(marched[:, :3], segment.color),
        "opacity": relative_error(marched[:, 3], segment.opacity),
        "distance": relative_error(marched[:, 4], segment.distance),
    }


def optimiser_errors(probes: int, device: torch.device) -> Errors:
    start, gradient = (
        _normal(_ROWS, probes),
        _normal(_ROWS + 1, probes)[1:] * (_uniform(_ROWS, 1) > 0.3),
    )
    moments = [_normal(_ROWS + 2, probes)[2:], _uniform(_ROWS, probes)]

    def stepped(gradient: Tensor) -> Tensor:
        first = BETAS[0] * moments[0] + (1 - BETAS[0]) * gradient
        second = BETAS[1] * moments[1] + (1 - BETAS[1]) * gradient**2
        return start - torch.where(gradient != 0, 0.5 * first / (second.sqrt() + EPSILON), 0)

    def copied(*tensors: Tensor) -> list[Tensor]:
        return [tensor.to(device, copy=True) for tensor in tensors]

    values, cleared = copied(start, gradient)
    sparse_adam(values, cleared, copied(*moments), 0.5)
    logits, shares, offsets = copied(start, start.softmax(1), start.argmax(1).byte())
    (shares.grad,) = copied(gradient)
    choose_probes(logits, shares, offsets, copied(*moments), 0.5)
    expected = stepped(torch.autograd.functional.vjp(lambda x: x.softmax(1), start, gradient)[1])
    return {
        "values": relative_error(values, stepped(gradient)),
        "shares": relative_error(shares, expected.softmax(1)),
        "offsets": relative_error(offsets, expected.argmax(1)),
        "left gradients": float(cleared.abs().sum() + shares.grad.abs().sum()),
    }


def sample_field(spec: FieldSpec) -> NeuralField:
    tensors = spec.initial_tensors("", _generator())
    tensors[".table"] *= 2e4
    return spec.in_training("", tensors).changed(Tensor.detach)


def twin_of(field: NeuralField, points: Tensor) -> Tensor:
    grid, network = field.grid, field.network
    encoded = reference.encode(grid.spec, grid.table.double(), points.double(), grid.offsets)
    encoded = torch.nn.functional.pad(encoded, (0, padded(grid.spec.columns) - grid.spec.columns))
    return reference.run_network(network.spec, network.weights.double(), encoded)


def sample_occupancy() -> Tensor:
    return (_uniform(4, 4, 4) > 0.7).float().kron(torch.ones(4, 4, 4)) > _uniform(16, 16, 16) + 0.2


def sample_rays(count: int = 70) -> Tensor:
    """From inside and outside the cube; one runs along an axis, and some miss."""
    origins = 1.5 * _normal(count, 3)
    directions = torch.nn.functional.normalize(_uniform(count, 3) * 2 - 1 - origins)
    origins[0], directions[0] = torch.tensor([0.3, -0.2, -2]), torch.tensor([0, 0, 1])
    directions[1::9] *= -1
    near = _uniform(count, 1)
    return torch.cat([origins, directions, near, near + 3], 1)


def sample_radiance(is_contracted: bool, code: int = 0) -> RadianceField:
    geometry = sample_field(FieldSpec(GRID, GEOMETRY))
    spec = NetworkSpec(COLOR.inputs + code, 3, output_activation="sigmoid")
    color = Network(spec, initial_weights(spec, _generator()))
    occupancy = OccupancySampler.of(sample_occupancy(), 0.07)
    sampler = ProposalSampler((geometry,), (12, 7)) if is_contracted else occupancy
    return RadianceField(geometry, color, _normal(code), sampler, Space((0.5, -1, 2), 2.0))


def _compared(
    found: Callable[..., Tensor],
    expected: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    device: torch.device,
    order: int = 1,
) -> Errors:
    """Of the second order, the values are the gradient of the first input, given some `pull`."""

    def results(function: Callable[..., Tensor], *where: object) -> dict[str, Tensor]:
        given = {n: x.to(*where, copy=True).requires_grad_() for n, x in inputs.items()}  # type: ignore[call-overload]
        values, first = function(**given), next(iter(given.values()))
        if order == 2:
            pull = given["pull"] = _normal(*values.shape).flip(0).to(values).requires_grad_()
            (values,) = torch.autograd.grad(values, first, pull, create_graph=True)
        outer = _normal(*values.shape).to(values)
        gradients = torch.autograd.grad(values, [*given.values()], outer, materialize_grads=True)
        names = (f"gradient of {name}" for name in given)
        return {"values": values, **dict(zip(names, gradients, strict=True))}

    ours, twins = results(found, device), results(expected, torch.float64)
    return {name: relative_error(ours[name], twins[name]) for name in twins}


def _generator(*shape: int) -> torch.Generator:
    return torch.Generator().manual_seed(sum(shape) + len(shape))


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape, generator=_generator(*shape))


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=_generator(*shape))
