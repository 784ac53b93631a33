"""Keeping track of which cells of a bounded field hold anything."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.fields.field import NeuralField
from splatkit.fields.samplers import OccupancySampler, density_of

INTERVAL = 16
_WARM_UP = 256
_DECAY = 0.85
_LEAST_THICKNESS = 0.01
# After the warm-up, one in so many of the empty cells is looked at again each time.
_EMPTY_STRIDE = 8


def initial_occupancy(steps_across: int, device: torch.device) -> dict[str, Tensor]:
    shape = [32 if steps_across < 128 else 64 if steps_across < 384 else 128] * 3
    return {
        "occupancy.thickness": torch.zeros(shape, device=device),
        "occupancy.clearance": torch.zeros(shape, dtype=torch.uint8, device=device),
    }


@torch.no_grad()
def update_occupancy(
    thickness: Tensor,
    sampler: OccupancySampler,
    geometry: NeuralField,
    step: int,
    generator: torch.Generator,
) -> None:
    """`thickness` is the fading maximum of a sample's optical depth in each cell."""
    side, flat = len(thickness), thickness.view(-1)
    is_due = sampler.clearance.view(-1) <= 1
    stride = 1 if step <= _WARM_UP else _EMPTY_STRIDE
    is_due[step // INTERVAL % stride :: stride] = True
    cells = is_due.nonzero()[:, 0].int()
    corners = torch.stack([cells % side, cells // side % side, cells // side**2], 1)
    points = (corners + torch.rand(corners.shape, generator=generator, device=flat.device)) / side
    flat[cells] = (_DECAY * flat[cells]).maximum(density_of(geometry(points)) * sampler.step)
    occupied = thickness >= thickness.mean().clamp_max(_LEAST_THICKNESS)
    sampler.clearance.copy_(OccupancySampler.of(occupied, sampler.step).clearance)
