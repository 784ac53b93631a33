"""Plain-torch twins of the kernels, in any precision and differentiable to any order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from splatkit.fields.specs import GridSpec, Level, NetworkSpec

_ROW_PRIMES = (1, 2654435761, 805459861, 3674653429)
_SLOT_PRIMES = (1, 3674653429, 2097192037, 1434869437)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "leakyrelu": lambda x: functional.leaky_relu(x, 0.01),
    "exponential": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda x: functional.softplus(x, beta=10),
    "squareplus": lambda x: (x + (x * x + 0.04).sqrt()) / 2,
    "sine": torch.sin,
}


def encode(
    spec: GridSpec,
    table: Tensor,
    points: Tensor,
    offsets: Tensor | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    """Points [N, D] to features [N, levels * features]. With `shares`, probes get gradients."""
    corners = torch.tensor([*itertools.product((0, 1), repeat=spec.dimensions)]).to(points.device)
    encoded = []
    for level in spec.layout:
        position = points * level.scale + 0.5
        low = position.detach().floor()
        upper = (position - low)[:, None]
        upper = upper * upper * (3 - 2 * upper) if spec.is_smooth else upper
        weights = torch.where(corners == 1, upper, 1 - upper).prod(-1)
        vertices = (low.long()[:, None] + corners).unbind(-1)
        features = features_at(spec, level, vertices, table, offsets, shares)
        encoded.append((weights[..., None] * features).sum(1))
    return torch.cat(encoded, 1)


def features_at(
    spec: GridSpec,
    level: Level,
    vertices: Sequence[Tensor],
    table: Tensor,
    offsets: Tensor | None,
    shares: Tensor | None = None,
) -> Tensor:
    """`vertices` has the whole coordinates along each axis, which broadcast together."""

    def index(primes: tuple[int, ...], is_hashed: bool) -> Tensor:
        total = vertices[0].new_zeros(())
        for axis, along in enumerate(vertices):
            stride = level.side and level.side**axis % 2**32
            total = total ^ along * primes[axis] if is_hashed else total + along * stride
        return total % 2**32

    rows = index(_ROW_PRIMES, level.hashes_rows) * (spec.probes if level.slots else 1)
    rows = rows % level.rows + level.first_row
    if not level.slots:
        return _rows(table, rows)
    assert offsets is not None
    slots = index(_SLOT_PRIMES, level.hashes_slots) % level.slots + level.first_slot
    chosen = _rows(table, rows + offsets[slots])
    if shares is None:
        return chosen
    candidates = _rows(table, rows[..., None] + torch.arange(spec.probes, device=rows.device))
    mixture = (_rows(shares, slots)[..., None] * candidates.detach()).sum(-2)
    return chosen + (mixture - mixture.detach())


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def run_network(spec: NetworkSpec, weights: Tensor, inputs: Tensor, halves: bool = False) -> Tensor:
    """With `halves`, the factors of every product are rounded as tensor cores take them."""

    def rounded(values: Tensor) -> Tensor:
        return values + (values.half().to(values) - values).detach() if halves else values

    matrices = weights.split([rows * columns for rows, columns in spec.shapes])
    for index, (matrix, shape) in enumerate(zip(matrices, spec.shapes, strict=True)):
        activation = spec.output_activation if index == spec.hidden_layers else spec.activation
        inputs = _ACTIVATIONS[activation](rounded(inputs) @ rounded(matrix).view(shape).T)
    return inputs[:, : spec.outputs]


def mark_of(distance: Tensor) -> Tensor:
    """From 0 to 1: evenly in distance up to 1, and evenly in its inverse beyond."""
    return torch.where(distance < 1, distance / 2, 1 - 0.5 / distance.clamp_min(1))


def distance_of(mark: Tensor) -> Tensor:
    return torch.where(mark < 0.5, 2 * mark, 0.5 / (1 - mark))


def unit_points(points: Tensor, is_contracted: bool) -> Tensor:
    """From a field's own coordinates to the unit cube of its grid."""
    if not is_contracted:
        return (points + 1) / 2
    reach = points.abs().amax(-1, keepdim=True).clamp_min(1)
    return 0.5 + points * (2 - 1 / reach) / (4 * reach)


def occupied_samples(
    rays: Tensor, shifts: Tensor, occupied: Tensor, step: float
) -> tuple[Tensor, Tensor]:
    """Distances [R, K] of every step that a ray could take, and which of them are samples."""
    steps = int((rays[:, :3].norm(dim=1).max() + 2) / step) + 1
    distances = (torch.arange(steps, device=rays.device) + shifts[:, None]) * step
    points = unit_points(rays[:, None, :3] + distances[..., None] * rays[:, None, 3:6], False)
    x, y, z = (points * len(occupied)).long().clamp(0, len(occupied) - 1).unbind(-1)
    inside = ((points >= 0) & (points <= 1)).all(-1)
    return distances, inside & (distances >= rays[:, 6:7]) & (distances < rays[:, 7:]) & occupied[
        z, y, x
    ]


def composite(
    starts: Tensor, ends: Tensor, densities: Tensor, colors: Tensor, is_contracted: bool
) -> tuple[Tensor, Tensor]:
    """Samples [R, S] to a segment's sums [R, 7], and their weights."""
    thickness = densities * (ends - starts)
    weights = (thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp())
    low, high = (mark_of(starts), mark_of(ends)) if is_contracted else (starts, ends)
    marks = (low + high) / 2
    pairs = weights[:, None] * weights[..., None] * (marks[:, None] - marks[..., None]).abs()
    distortion = pairs.sum((1, 2)) + (weights.square() * (high - low)).sum(1) / 3
    values = torch.cat(
        [colors, torch.stack([torch.ones_like(marks), (starts + ends) / 2, marks], -1)], -1
    )
    return torch.cat([(weights[..., None] * values).sum(1), distortion[:, None]], 1), weights


def resample(edges: Tensor, weights: Tensor, shifts: Tensor, count: int, even: float) -> Tensor:
    cumulative = functional.pad((weights + even / weights.shape[1]).cumsum(1), (1, 0))
    wanted = (torch.arange(count + 1, device=edges.device) + shifts[:, None]) / (count + 1)
    wanted = wanted * cumulative[:, -1:]
    above = torch.searchsorted(cumulative, wanted, right=True).clamp_max(weights.shape[1])
    low, high = cumulative.gather(1, above - 1), cumulative.gather(1, above)
    return edges.gather(1, above - 1).lerp(edges.gather(1, above), (wanted - low) / (high - low))
