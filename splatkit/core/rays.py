"""The rays through a camera's pixels, in the axes of its `world_to_camera`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatkit.core import optics
from splatkit.core.camera import Camera

_LEAST_COSINE = 1e-3


class Rays(NamedTuple):
    """Origins and directions [3, ...], and the depth [...] that a ray gains over one direction."""

    origins: Tensor
    directions: Tensor
    gains: Tensor


def camera_rays(camera: Camera, device: torch.device) -> tuple[Tensor, Tensor]:
    """Origins and directions [3, H, W], which callers must not change.

    The point at some depth is origin + |depth| * direction: behind a fisheye, depth is negative.
    """
    if camera.K.requires_grad or camera.has_learned_distortion or camera.end_pose is not None:
        return _all_rays(camera, device)
    return _cached_rays(_Optics(camera), device)


def rays_at(camera: Camera, x: Tensor, y: Tensor) -> Rays:
    """Through positions in pixels, differentiably in the camera. Directions have any length."""
    fx, fy, cx, cy = camera.intrinsics
    u, v = (x - cx) / fx, (y - cy) / fy
    if (field := optics.field_of(camera)).has_rim:
        within = field.distorted_radius / torch.hypot(u, v).clamp_min(field.distorted_radius)
        u, v = u * within, v * within
    if camera.distortion is not None:
        u, v = (each.to(x.dtype) for each in optics.undistorted(camera, u, v))
    zero, one = (u.new_full((), value).expand_as(u) for value in (0, 1))
    origins, directions, gains = zero.expand(3, *u.shape), [u, v, one], one
    if camera.lens == "orthographic":
        origins, directions = torch.stack([u, v, zero]), [zero, zero, one]
    elif camera.lens == "fisheye":
        angles = (u * u + v * v).clamp_min(1e-12).sqrt()
        shrink, gains = angles.sin() / angles, angles.cos()
        directions = [u * shrink, v * shrink, gains]
    elif camera.lens == "equirectangular":
        directions = [v.cos() * u.sin(), v.sin(), v.cos() * u.cos()]
    if camera.end_pose is None:
        return Rays(origins, torch.stack(directions), gains)
    by_x, by_y, middle = optics.readout(camera)
    times = (x * by_x + y * by_y + (middle + 0.5))[..., None]
    turn, shift = (each.to(u) for each in optics.readout_motion(camera))
    both = torch.stack([origins, torch.stack(directions)]).movedim(1, -1)
    origins, along = optics.turned(-times * turn, both)
    return Rays((origins + times * shift).movedim(-1, 0), along.movedim(-1, 0), gains)


def is_blind(camera: Camera, x: Tensor, y: Tensor) -> Tensor:
    """Whether positions in pixels lie beyond the lens's rim, where no ray lands."""
    field, ((fx, _, cx), (_, fy, cy), _) = optics.field_of(camera), camera.K.tolist()
    return (torch.hypot((x - cx) / fx, (y - cy) / fy) > field.distorted_radius) & field.has_rim


def blind_pixels(camera: Camera, device: torch.device) -> Tensor | None:
    """[H, W], which callers must not change, or None where the lens fills the picture."""
    return _cached_blind(_Optics(camera), device) if optics.field_of(camera).has_rim else None


def pixel_centres(camera: Camera, device: torch.device) -> tuple[Tensor, ...]:
    """x and y, [H, W] each."""
    x, y = (torch.arange(side, device=device) + 0.5 for side in (camera.width, camera.height))
    return torch.meshgrid(x, y, indexing="xy")


def _all_rays(camera: Camera, device: torch.device) -> tuple[Tensor, Tensor]:
    origins, directions, gains = rays_at(camera, *pixel_centres(camera, device))
    return origins, directions / gains.abs().clamp_min(_LEAST_COSINE)


class _Optics(tuple[Any, ...]):
    """A cache's key, which is the same for cameras that differ only in their poses."""

    camera: Camera

    def __new__(cls, camera: Camera) -> "_Optics":
        terms = () if camera.distortion is None else camera.distortion.tolist()
        numbers = camera.width, camera.height, *camera.K.flatten().tolist(), *terms
        key = super().__new__(cls, (camera.lens, *numbers))
        key.camera = camera
        return key


@functools.lru_cache(maxsize=2)
@torch.inference_mode(False)
def _cached_rays(key: _Optics, device: torch.device) -> tuple[Tensor, Tensor]:
    return _all_rays(key.camera, device)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _cached_blind(key: _Optics, device: torch.device) -> Tensor:
    return is_blind(key.camera, *pixel_centres(key.camera, device))
