"""Placing pixels in space, by where the other cameras of that instant see the same colours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from splatkit.core.camera import Camera
from splatkit.core.coverage import is_one_take
from splatkit.core.errors import InputError
from splatkit.scenes import Scene, View
from splatkit.scenes.times import instants, stand_of

_THUMBNAIL = 256
_NEIGHBOURS, _DEPTHS = 6, 128
# What a camera that does not see a point counts as: worse than a match, better than a mismatch.
_UNSEEN_COST = 0.15
SIGHTING_FLOATS = 8


@dataclass(frozen=True, eq=False)
class Glance:
    """A small copy of a photo, on the host.

    Attributes:
        planes: [C, H, W], all that is compared. The first three are the colours.
        usable: [H, W] bool, where the photo shows something that counts.
    """

    camera: Camera
    planes: Tensor
    usable: Tensor

    @classmethod
    def of(cls, view: View) -> Glance | None:
        """None for a photo that cannot be read, which training will name."""
        camera = view.camera
        scale = min(1, _THUMBNAIL / max(camera.width, camera.height))
        camera = camera.resized(*(max(1, round(s * scale)) for s in (camera.width, camera.height)))
        try:
            photo = replace(view, camera=camera).read()
        except InputError:
            return None
        rgb = photo.rgb.permute(2, 0, 1) / 255
        usable = torch.ones(rgb.shape[1:], dtype=torch.bool)
        for plane in (photo.alpha, photo.mask):
            usable &= True if plane is None else plane > 127
        return cls(camera, torch.cat([rgb, blurred(rgb)]), usable)


class Rig:
    """Which training views share an instant, and which share a camera that stands still."""

    def __init__(self, scene: Scene) -> None:
        self._points = scene.points[:: 1 + len(scene.points) // 4096]
        self._extent = scene.extent
        stands = defaultdict(list)
        for view in scene.views:
            stands[stand_of(view)].append(view)
        self.instants = instants(scene.views)
        self._together = {view: views for views in self.instants.values() for view in views}
        self.stands: dict[bytes, list[View]] = dict(stands)
        self.is_one_take = is_one_take([view.camera for view in scene.views])

    @property
    def frame_time(self) -> float:
        """The usual time from one instant to the next."""
        return float(np.median(np.diff(list(self.instants)))) if len(self.instants) > 1 else 1.0

    def neighbours(self, view: View) -> list[View]:
        """The nearest other cameras of the same instant."""
        others = [other for other in self._together[view] if other is not view]
        position = view.camera.position
        return sorted(others, key=lambda v: float(v.camera.position.dist(position)))[:_NEIGHBOURS]

    def depth_range(self, camera: Camera) -> tuple[float, float]:
        """From well in front of the scene's points to the farthest of them."""
        pixels, depths = _projected(camera, self._points)
        depths = depths[(pixels.abs() < 1).all(-1) & (depths > camera.near)]
        if len(depths) < 8:
            return 0.2 * self._extent, 10 * self._extent
        near, far = depths.quantile(torch.tensor([0.02, 0.98])).tolist()
        return max(0.5 * near, camera.near), far


def blurred(planes: Tensor) -> Tensor:
    return avg_pool2d(planes, 5, 1, 2, count_include_pad=False)


def sight(
    own: Glance,
    others: Sequence[Glance],
    wanted: Tensor,
    count: int,
    depths: tuple[float, Tensor],
    generator: torch.Generator,
) -> Tensor:
    """Rows of position, colour, size and time, for up to `count` of the `wanted` pixels [H, W].

    `depths` are the nearest, and each pixel's farthest [H, W]. Without other cameras, the depth is
    drawn from the far part of that range.
    """
    candidates = (wanted & own.usable).nonzero()
    y, x = candidates[torch.randperm(len(candidates), generator=generator)[:count]].T
    if not len(x):
        return torch.zeros(0, SIGHTING_FLOATS)
    camera, near, far = own.camera, depths[0], depths[1][y, x, None]
    to_world = torch.linalg.inv(camera.world_to_camera).float()
    pixels = torch.stack([x + 0.5, y + 0.5, torch.ones(len(x))], 1)
    rays = pixels @ (to_world[:3, :3] @ torch.linalg.inv(camera.K).float()).T
    jitter = torch.rand(len(x), 1, generator=generator)
    if others:
        # Even in inverse depth, which is even in the other pictures.
        tried = 1 / (1 / far).lerp(
            1 / far.clamp_max(near), (torch.arange(_DEPTHS) + jitter) / _DEPTHS
        )
        points = to_world[:3, 3] + rays[:, None] * tried[..., None]
        costs = torch.stack([_costs(own.planes[:, y, x], points, other) for other in others])
        # The better cameras decide, since the rest may have something in the way.
        best = costs.topk(1 + 2 * len(others) // 3, 0, largest=False).values
        found = tried.gather(1, best.mean(0).argmin(1, keepdim=True))
    else:
        found = far * (1 - 0.3 * jitter)
    sizes = found * max(1.0, 0.3 * (len(candidates) / len(x)) ** 0.5) / float(camera.K[0, 0])
    times = torch.full_like(found, camera.time or 0.0)
    return torch.cat([to_world[:3, 3] + rays * found, own.planes[:3, y, x].T, sizes, times], 1)


def _costs(expected: Tensor, points: Tensor, other: Glance) -> Tensor:
    """[P, D]: how unlike `expected` [C, P] the other camera sees `points` [P, D, 3]."""
    pixels, depths = _projected(other.camera, points)
    seen = grid_sample(other.planes[None], pixels[None], padding_mode="border", align_corners=False)
    costs = (seen[0] - expected[..., None]).abs().mean(0)
    return costs.where((pixels.abs() < 1).all(-1) & (depths > 0), _UNSEEN_COST)


def _projected(camera: Camera, points: Tensor) -> tuple[Tensor, Tensor]:
    """Positions [..., 2] from -1 to 1 across the picture, and depths."""
    matrix = (camera.K.double() @ camera.world_to_camera.double()[:3]).float()
    seen = points @ matrix[:, :3].T + matrix[:, 3]
    half_size = torch.tensor([camera.width / 2, camera.height / 2])
    return seen[..., :2] / seen[..., 2:].clamp_min(1e-20) / half_size - 1, seen[..., 2]
