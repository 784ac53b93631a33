"""The rays through a camera's pixels."""

import functools

import torch
from torch import Tensor

from splatkit.core.camera import Camera, Lens


def camera_rays(camera: Camera, device: torch.device) -> tuple[Tensor, Tensor]:
    """Origins and directions [3, H, W] in the camera's axes, which callers must not change.

    Directions have z = 1, so a point at some depth is origin + depth * direction.
    """
    rays = _rays if camera.K.requires_grad else _cached_rays
    return rays(camera.lens, camera.intrinsics, camera.width, camera.height, device)


def _rays(
    lens: Lens, intrinsics: tuple[float, ...], width: int, height: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    fx, fy, cx, cy = intrinsics
    x = (torch.arange(width, device=device) + (0.5 - cx)) / fx
    y = (torch.arange(height, device=device) + (0.5 - cy)) / fy
    offsets = torch.stack(torch.meshgrid(x, y, indexing="xy"))
    zero = offsets.new_zeros(1, 1, 1).expand(3, height, width)
    if lens == "orthographic":
        return torch.cat([offsets, zero[:1]]), torch.cat([zero[:2], zero[:1] + 1])
    if lens == "fisheye":
        angles = offsets.square().sum(0).clamp_min(1e-12).sqrt()
        offsets = offsets * angles.clamp_max(1.57).tan() / angles
    return zero, torch.cat([offsets, zero[:1] + 1])


_cached_rays = functools.lru_cache(maxsize=2)(torch.inference_mode(False)(_rays))
