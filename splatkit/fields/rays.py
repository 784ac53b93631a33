"""Rays in a field's own coordinates: rows of origin, unit direction, near and far."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Vector
from splatkit.core.harmonics import sh_basis
from splatkit.core.optics import sees_around
from splatkit.core.rays import is_blind, rays_at
from splatkit.fields.operands import operand, run
from splatkit.kernels.arguments import Arguments, constant

FARTHEST = 1000.0


@dataclass(frozen=True)
class Space:
    """The cube of the world that becomes the cube from -1 to 1.

    Attributes:
        radius: half of its side.
        near: in radii. Nothing is drawn closer to a camera.
        slab: if given, a unit normal and two heights along it, in the cube's own coordinates.
            Nothing is drawn outside them.
    """

    centre: Vector
    radius: float
    near: float = 0.0
    slab: tuple[float, ...] = ()

    def to_own(self, points: Tensor) -> Tensor:
        centre = torch.tensor(self.centre, dtype=torch.float64, device=points.device)
        return ((points.double() - centre) / self.radius).float()

    def holds(self, own_points: Tensor) -> Tensor:
        """Whether each lies within the slab."""
        normal, (low, high) = own_points.new_tensor(self.slab[:3]), self.slab[3:]
        heights = own_points @ normal
        return (heights >= low) & (heights <= high)

    def rays(self, camera: Camera, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Rays [R, 8] through the centres of pixels, which are numbered row by row.

        Also the depth that each gains over a distance of 1, in the world's units.
        """
        if not camera.is_plain or (
            torch.is_grad_enabled() and camera.world_to_camera.requires_grad
        ):
            return self.plain_rays(camera, pixels)
        (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
        pose = np.linalg.inv(camera.world_to_camera.tolist())
        rays = pixels.new_empty(len(pixels), constant("FIELD_RAY_FLOATS"), dtype=torch.float32)
        gains = rays.new_empty(len(pixels))
        arguments = Arguments(
            "PixelRaysArguments",
            pixels=pixels.long().contiguous(),
            rays=rays,
            gains=gains,
            count=len(pixels),
            width=camera.width,
            lens=constant(f"LENS_{camera.lens.upper()}"),
            focal=(fx, fy),
            centre=(cx, cy),
            turn=pose[:3, :3].flatten().tolist(),
            position=((pose[:3, 3] - self.centre) / self.radius).tolist(),
            near_depth=camera.near,
            far_depth=camera.far,
            radius=self.radius,
            nearest=self._nearest(camera),
            has_slab=bool(self.slab),
            slab=self.slab,
        )
        run("pixel_rays", arguments, rays)
        return rays, gains

    def plain_rays(self, camera: Camera, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The twin of that kernel, for any camera, and differentiable in it."""
        x, y = pixels % camera.width + 0.5, pixels // camera.width + 0.5
        starts, local, depths = rays_at(camera, x, y)
        pose = torch.linalg.inv(camera.world_to_camera.double())
        axes = pose[:3, :3].T.to(x)
        origins = self.to_own(pose[:3, 3]).to(x) + starts.T @ axes / self.radius
        directions = local.T @ axes
        lengths = directions.norm(dim=1, keepdim=True)
        gains = depths[:, None] * self.radius / lengths
        ahead = gains.detach().clamp_min(1e-12 * self.radius)
        if sees_around(camera):
            ahead = torch.full_like(ahead, self.radius)
        near = (camera.near / ahead).clamp(self._nearest(camera), 1e9)
        far = (camera.far / ahead).clamp_max(1e9)
        if not camera.is_plain:
            far = near.where(is_blind(camera, x, y)[:, None], far)
        directions = directions / lengths
        if self.slab:
            near, far = self._within_slab(origins.detach(), directions.detach(), near, far)
        return torch.cat([origins, directions, near, far], 1), gains[:, 0]

    def _nearest(self, camera: Camera) -> float:
        return 0.0 if camera.lens == "orthographic" else self.near

    def _within_slab(
        self, origins: Tensor, directions: Tensor, near: Tensor, far: Tensor
    ) -> tuple[Tensor, Tensor]:
        normal, heights = origins.new_tensor(self.slab).split([3, 2])
        rises = directions @ normal[:, None]
        rises = torch.where(rises.abs() < 1e-9, 1e-9, rises)
        entry, leaving = ((heights - origins @ normal[:, None]) / rises).aminmax(
            dim=1, keepdim=True
        )
        near = near.maximum(entry).clamp_max(1e9)
        return near, far.minimum(leaving).maximum(near)


def encode_directions(rays: Tensor) -> Tensor:
    """The harmonics [R, 16] of their directions. One kernel, where no gradient is wanted."""
    if rays.requires_grad:
        return sh_basis(rays[:, 3:6].float(), 3)
    rays = operand(rays)
    columns = rays.new_empty(len(rays), constant("DIRECTION_COLUMNS"))
    arguments = Arguments("DirectionArguments", rays=rays, columns=columns, count=len(rays))
    run("encode_directions", arguments, rays)
    return columns
