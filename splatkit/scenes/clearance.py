"""How much empty space a solve shows in front of each camera."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.camera import Camera

_MOST_POINTS = 50_000
_FEWEST_SEEN = 30
# A few of a solve's points are astray.
_STRAY_SHARE = 0.005
_LEAST_AGREEMENT = 0.7


def face_one_way(cameras: Sequence[Camera]) -> bool:
    """As in a survey from the air, where no photo looks at the space in front of another."""
    ahead = torch.stack([camera.world_to_camera[2, :3] for camera in cameras])
    return bool(ahead.mean(0).norm() > _LEAST_AGREEMENT)


def clearances(cameras: Sequence[Camera], points: Tensor) -> Tensor:
    """The depth of the nearest points in each camera's picture, or 0 where it shows too few."""
    points, found = points[:: len(points) // _MOST_POINTS + 1].double(), []
    for camera in cameras:
        pose = camera.K.double() @ camera.world_to_camera[:3].double()
        u, v, z = (points @ pose[:, :3].T + pose[:, 3]).unbind(1)
        seen = z[(u > 0) & (u < z * camera.width) & (v > 0) & (v < z * camera.height)]
        found.append(float(seen.quantile(_STRAY_SHARE)) if len(seen) >= _FEWEST_SEEN else 0.0)
    return torch.tensor(found)
