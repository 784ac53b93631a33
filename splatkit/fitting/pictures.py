"""Pictures of fitted fields, from above one corner of their unit cube, with z up."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from splatkit.core.images import to_bytes
from splatkit.fields.field import FittedField
from splatkit.fields.volume import Samples, composite

Distance = Callable[[Tensor], Tensor]
_EYE, _LIGHT = (1.9, -1.3, 1.7), (0.45, -0.35, 0.82)
_HALF_VIEW = 0.3
_SURFACE_SIDE, _MOST_STEPS, _HIT = 512, 128, 3e-4
_VOLUME_SIDE, _VOLUME_SAMPLES, _LIGHT_CELLS, _OPTICAL_DEPTH = 256, 96, 48, 40.0


def lattice(side: int, device: torch.device) -> Tensor:
    """The centres of side³ cells of the unit cube, with x running fastest."""
    steps = (torch.arange(side, device=device) + 0.5) / side
    return torch.cartesian_prod(steps, steps, steps).flip(1)


@torch.no_grad()
def traced_surface(distance: Distance, device: torch.device) -> Tensor:
    """Sphere tracing: a ray may always go as far as the nearest surface is."""
    eye, directions, reached, far = _rays(_SURFACE_SIDE, device)
    active = (reached < far).nonzero()[:, 0]
    for _ in range(_MOST_STEPS):
        steps = distance(eye + reached[active, None] * directions[active])[:, 0]
        reached[active] += 0.9 * steps
        active = active[(steps.abs() > _HIT) & (reached[active] < far[active])]
        if not len(active):
            break
    hits = reached < far
    points = (eye + reached[:, None] * directions)[hits]
    nudges = 2e-3 * torch.eye(3, device=device)
    normals = functional.normalize(
        torch.cat([distance(points + n) - distance(points - n) for n in nudges], 1)
    )
    lit = 0.2 + 0.75 * (normals @ eye.new_tensor(_LIGHT)).clamp_min(0)
    picture = torch.ones_like(directions)
    picture[hits] = lit[:, None] * eye.new_tensor([1.0, 0.85, 0.65])
    return to_bytes(picture.view(_SURFACE_SIDE, _SURFACE_SIDE, 3)).cpu()


@torch.no_grad()
def lit_volume(model: FittedField, field: Distance | None = None) -> Tensor:
    """Single scattering of a light from straight above. `field` stands in for the model's own."""
    device, domain = model.device, model.domain
    extent = torch.tensor(domain.shape[::-1], device=device) / domain.side

    def density(points: Tensor) -> Tensor:
        points = points - (1 - extent) / 2
        inside = ((points > 0) & (points < extent)).all(1)
        return _OPTICAL_DEPTH * (field or model.field)(points)[:, 0].clamp(0, 1) * inside

    cells = density(lattice(_LIGHT_CELLS, device)).view(1, 1, *[_LIGHT_CELLS] * 3)
    light = (-cells.flip(2).cumsum(2).flip(2) / (2 * _LIGHT_CELLS)).exp()
    eye, directions, near, far = _rays(_VOLUME_SIDE, device)
    shares, colors = torch.linspace(0, 1, _VOLUME_SAMPLES + 1, device=device), []
    for rays in torch.arange(len(near), device=device).split(
        4096 if device.type == "cpu" else len(near)
    ):
        edges = near[rays, None].lerp(far.maximum(near)[rays, None], shares)
        starts, ends = edges[:, :-1], edges[:, 1:]
        points = (eye + (starts + ends)[..., None] / 2 * directions[rays, None]).flatten(0, 1)
        firsts = _VOLUME_SAMPLES * torch.arange(len(rays) + 1, dtype=torch.int32, device=device)
        samples = Samples(firsts, points, starts.flatten(), ends.flatten(), firsts[:0])
        lit = functional.grid_sample(light, 2 * points[None, None, None] - 1, align_corners=False)
        segment = composite(samples, density(points), (0.3 + 0.7 * lit).view(-1, 1).expand(-1, 3))
        colors.append(
            segment.color + (1 - segment.opacity[:, None]) * eye.new_tensor([0.1, 0.2, 0.4])
        )
    return to_bytes(torch.cat(colors).view(_VOLUME_SIDE, _VOLUME_SIDE, 3)).cpu()


def _rays(side: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The eye, each pixel's direction, and the distances at which it enters and leaves the cube."""
    eye = torch.tensor(_EYE, device=device)
    forward = functional.normalize(0.5 - eye, dim=0)
    right = functional.normalize(torch.linalg.cross(forward, eye.new_tensor([0, 0, 1])), dim=0)
    across = torch.linspace(-_HALF_VIEW, _HALF_VIEW, side, device=device)
    axes = torch.stack([torch.linalg.cross(forward, right), right])
    directions = functional.normalize(forward + torch.cartesian_prod(across, across) @ axes)
    low, high = -eye / directions, (1 - eye) / directions
    return eye, directions, low.minimum(high).amax(1), low.maximum(high).amin(1)
