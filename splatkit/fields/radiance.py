"""A radiance field: density and view-dependent colour at any point, and their integral on rays."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Vector
from splatkit.core.harmonics import sh_basis
from splatkit.core.seen import Seen
from splatkit.fields.field import Change, NeuralField
from splatkit.fields.network import Network
from splatkit.fields.operands import operand, run
from splatkit.fields.rays import Space, encode_directions
from splatkit.fields.reference import unit_points
from splatkit.fields.samplers import OccupancySampler, ProposalSampler, density_of
from splatkit.fields.specs import WIDEST_FUSED, padded
from splatkit.fields.volume import Samples, Segment, composite, list_samples
from splatkit.kernels.arguments import Arguments, constant

LEAST_TRANSMITTANCE = 1e-3
_SAMPLES_PER_RAY = 16  # roughly


@dataclass(frozen=True, eq=False)
class RadianceField:
    """What `--method nerf` learns.

    Attributes:
        geometry: gives the logarithm of the density, and 15 features beside it.
        color: takes those 16, 16 harmonics of the direction, and the appearance code.
        code: the mean of the photos' appearance codes; empty without them.
        viewpoints: a few of the cameras that it was trained from.
        seen: the photos that it has trained on, where that is known.
    """

    geometry: NeuralField
    color: Network
    code: Tensor
    sampler: OccupancySampler | ProposalSampler
    space: Space
    background: Vector = (1.0, 1.0, 1.0)
    viewpoints: tuple[Camera, ...] = ()
    seen: Seen = field(default_factory=Seen)
    method: ClassVar[str] = "nerf"

    def __post_init__(self) -> None:
        color = self.color.spec
        geometry, direction = constant("GEOMETRY_COLUMNS"), constant("DIRECTION_COLUMNS")
        # The fused kernel is written for these.
        if not (
            all(part.grid.spec.dimensions == 3 for part in self.parts)
            and max(self.geometry.network.spec.width, color.width) <= WIDEST_FUSED
            and self.geometry.network.spec.outputs == geometry
            and color.inputs == padded(color.inputs) == geometry + direction + len(self.code)
            and (color.outputs, color.activation, color.output_activation) == (3, "relu", "sigmoid")
        ):
            raise ValueError("these are not the networks of a radiance field")

    @property
    def device(self) -> torch.device:
        return self.geometry.device

    @property
    def is_contracted(self) -> bool:
        return isinstance(self.sampler, ProposalSampler)

    @property
    def parts(self) -> tuple[NeuralField, ...]:
        """The geometry, and then any fields that propose samples."""
        proposals = self.sampler.fields if isinstance(self.sampler, ProposalSampler) else ()
        return self.geometry, *proposals

    def to(self, device: torch.device | str) -> RadianceField:
        return self.changed(lambda tensor: tensor.to(device))

    def parameters(self) -> list[Tensor]:
        """The tensors that a picture is differentiable in, once they require gradients."""
        return [
            self.geometry.grid.table,
            self.geometry.network.weights,
            self.color.weights,
            self.code,
        ]

    def changed(self, change: Change) -> RadianceField:
        return replace(
            self,
            geometry=self.geometry.changed(change),
            color=replace(self.color, weights=change(self.color.weights)),
            code=change(self.code),
            sampler=self.sampler.changed(change),
        )

    def query(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Colours [..., 3] and densities [...], at world points seen along unit directions.

        This is what nerfacc's `rgb_sigma_fn` returns.
        """
        points, directions = torch.broadcast_tensors(points, directions)
        own = self.space.to_own(points.reshape(-1, 3))
        unit = unit_points(own, self.is_contracted)
        geometry = self.geometry(unit)
        harmonics = sh_basis(directions.reshape(-1, 3).float(), 3)
        colors = self.color(torch.cat([geometry, self._with_codes(harmonics)], 1))
        densities = density_of(geometry) / self.space.radius
        if isinstance(self.sampler, OccupancySampler):
            densities = densities * self.sampler.holds(unit)
        if self.space.slab:  # Outside it, the field was never trained.
            densities = densities * self.space.holds(own)
        return colors.view(points.shape), densities.view(points.shape[:-1])

    @torch.no_grad()
    def samples(self, sampling: Arguments, least: float = LEAST_TRANSMITTANCE) -> Samples:
        """In occupied cells, a ray's samples end once less than `least` of the light is left."""
        if self.is_contracted:
            return list_samples(sampling)
        return list_samples(sampling, self.march(sampling, least, with_color=False)[1])

    def integrate(
        self,
        rays: Tensor,
        samples: Samples,
        codes: Tensor | None = None,
        damped_within: float = 0.0,
    ) -> Segment:
        """Differentiable in the field, the rays' origins and directions, and their `codes`.

        Rays crowd together near a camera, and so would their gradients. Within the distance
        `damped_within`, those are scaled by its square (Philip and Deschaintre, 2023).
        """
        points = samples.points
        if rays.requires_grad:
            own, middles = rays[samples.rays], (samples.starts + samples.ends)[:, None] / 2
            points = unit_points(own[:, :3] + middles * own[:, 3:6], self.is_contracted)
        geometry = self.geometry(points)
        colors = self.color(
            geometry, self._with_codes(encode_directions(rays), codes), samples.rays
        )
        densities = density_of(geometry)
        if damped_within and densities.requires_grad:
            shares = (samples.ends / damped_within).square_().clamp_max_(1)
            densities.register_hook(shares.mul)
            colors.register_hook(shares[:, None].mul)
        return composite(samples, densities, colors)

    def trace(self, rays: Tensor, median: float) -> Tensor:
        """What `march` gives, with a gradient where the field or the rays ask for one."""
        with torch.no_grad():
            sampling, _ = self.sampler.sampling(rays, torch.full_like(rays[:, 0], 0.5))
        marched, _ = self.march(sampling, median=median)
        if not (
            torch.is_grad_enabled() and any(x.requires_grad for x in (rays, *self.parameters()))
        ):
            return marched
        segment = self.integrate(rays, self.samples(sampling))
        return torch.column_stack([segment.color, segment.opacity, segment.distance, marched[:, 5]])

    def march(
        self,
        sampling: Arguments,
        least: float = LEAST_TRANSMITTANCE,
        median: float = 0.5,
        with_color: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Sampling and integrating in one kernel, with no gradient.

        Returns colour, opacity, summed distance and the distance at which the light falls to
        `median`, as [R, 6], and how many samples each ray took.
        """
        rays = sampling.values["rays"]
        marched = rays.new_empty(len(rays), constant("MARCHED_FLOATS"))
        counts = rays.new_empty(len(rays), dtype=torch.int32)
        arguments = Arguments(
            "MarchArguments",
            sampling=sampling,
            grid=self.geometry.grid.struct(_SAMPLES_PER_RAY * len(rays)),
            density=self.geometry.network.struct(),
            color=self.color.struct(with_color),
            code=operand(self.code),
            marched=marched,
            counts=counts,
            least_transmittance=least,
            median_transmittance=median,
        )
        run("march_field", arguments, rays)
        return marched, counts

    def _with_codes(self, harmonics: Tensor, codes: Tensor | None = None) -> Tensor:
        if not len(self.code):
            return harmonics
        return torch.cat(
            [harmonics, self.code.expand(len(harmonics), -1) if codes is None else codes], 1
        )
