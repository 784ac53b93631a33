"""What cameras see of a model's surface, and looking points up in that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.exporting.options import MeshDepth
from splatkit.exporting.region import Region, back_project
from splatkit.methods.drawing import BLACK, Renderer

_FALL = 0.1  # Of the depth.


@dataclass(frozen=True, eq=False)
class Picture:
    """A pinhole's `rgb` [H, W, 3] with no background in it, `depth` [H, W] with 0 for nothing,
    and `alpha` [H, W]."""

    camera: Camera
    rgb: np.ndarray
    depth: np.ndarray
    alpha: np.ndarray

    def depth_at(self, pixels: np.ndarray) -> np.ndarray:
        """Infinite where there is nothing. The pixels [..., 2] must be inside."""
        depth = self.depth[pixels[..., 1].astype(int), pixels[..., 0].astype(int)]
        return np.where(depth > 0, depth, np.inf)


def draw_picture(
    model: Renderer, camera: Camera, depth: MeshDepth = "auto", mask: torch.Tensor | None = None
) -> Picture:
    """The dark pixels of `mask`, a uint8 plane of any size, get no depth."""
    frame = model.draw(camera, BLACK, "median" if depth == "auto" else depth)
    z = frame.depth
    if depth == "auto":
        # The median is the more exact, until it falls through a surface that is not opaque.
        surface = model.surface_depth(camera)
        z = z.where((z - surface).abs() < _FALL * surface, surface)
    z = z.cpu()
    if mask is not None:
        z = z * (torch.nn.functional.interpolate(mask[None, None], z.shape)[0, 0] > 127)
    rgb = (frame.rgb / frame.alpha.clamp_min(0.01)[..., None]).clamp(0, 1)
    return Picture(camera, rgb.cpu().contiguous().numpy(), z.numpy(), frame.alpha.cpu().numpy())


def depth_noise(pictures: Sequence[Picture], region: Region) -> float:
    """How far the pictures disagree about where the region's surfaces are, at three points in four.

    Only a point in front of another picture's surface tells: one behind it may just be hidden.
    """
    points, owners = [], []
    for index, picture in enumerate(pictures):
        found = back_project(picture.camera, picture.depth)[picture.depth > 0]
        found = found[region.holds(found)]
        points.append(found[:: len(found) // 500 + 1])
        owners += [index] * len(points[-1])
    everywhere, gaps = np.concatenate(points), []
    for index, picture in enumerate(pictures):
        pixels, z, inside = pixels_of(picture.camera, everywhere[np.array(owners) != index])
        gap = picture.depth_at(pixels[inside]) - z[inside]
        gaps += gap[(gap > 0) & (gap < _FALL * z[inside])].tolist()
    return float(np.quantile(gaps or [0], 0.75))


def pixels_of(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where a pinhole sees points [..., 3]: pixels, camera z, and whether in its picture."""
    matrix = camera.K.double().numpy() @ camera.world_to_camera.double().numpy()[:3]
    matrix = matrix.astype(points.dtype)
    seen = points @ matrix[:, :3].T + matrix[:, 3]
    z = seen[..., 2]
    pixels = seen[..., :2] / z.clip(1e-20)[..., None]
    x, y = pixels[..., 0], pixels[..., 1]
    return pixels, z, (z > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)


def sampled(picture: np.ndarray, places: torch.Tensor) -> torch.Tensor:
    """[C, N] of a float32 picture [H, W, C], interpolated at x and y [N, 2] from 0 to 1."""
    planes, grid = torch.from_numpy(picture).permute(2, 0, 1)[None], places.float() * 2 - 1
    return torch.nn.functional.grid_sample(
        planes, grid[None, None], padding_mode="border", align_corners=False
    )[0, :, 0]
