"""One picture from blocks that draw apart: each counts by how far inside its cell a pixel lies."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from splatkit.blocks.cells import Cells
from splatkit.blocks.ground import rays
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Vector
from splatkit.core.images import Rendering
from splatkit.methods.drawing import BLACK, Depth, Renderer

# Rays are judged on a grid of this many a side.
_GRID = 33
# Where no block finds a surface in its own cell, the one that comes nearest counts most.
_FALLBACK_WEIGHT = 1e-4
_REACH = 20


def blended(
    blocks: Mapping[int, Renderer],
    cells: Cells,
    camera: Camera,
    local: Camera,
    background: Vector,
    depth: Depth,
    device: torch.device,
) -> Rendering:
    """`local` is `camera` in the cells' coordinates. A block draws only its own window."""
    sums = torch.zeros(camera.height, camera.width, 6, device=device)
    firsts, lasts = _passages(cells, local)
    for block, renderer in blocks.items():
        if not (is_near := _is_near(cells, block, firsts, lasts)).any():
            continue
        rows, columns = _span(is_near.max(1), camera.height), _span(is_near.max(0), camera.width)
        drawn = renderer.draw(_window(camera, rows, columns), BLACK, depth)
        weights = _weights(cells, block, _window(local, rows, columns), drawn).to(device)
        planes = drawn.rgb, drawn.alpha[..., None], drawn.depth[..., None]
        sums[rows, columns] += torch.cat([*planes, torch.ones_like(planes[1])], 2) * weights
    means = sums[..., :5] / sums[..., 5:].clamp_min(1e-30)
    rgb = means[..., :3] + (1 - means[..., 3:4]) * means.new_tensor(background)
    return Rendering(rgb, means[..., 3], means[..., 4])


def _passages(cells: Cells, camera: Camera) -> np.ndarray:
    """[2, grid, grid, 2]: where each ray comes between the ground's heights, and leaves them."""
    grid = np.linspace(0, 1, _GRID)
    shares = np.stack(np.meshgrid(grid, grid), 2).reshape(-1, 2)
    ground, (origins, directions) = cells.ground, rays(camera, shares)
    first = np.nan_to_num(ground.lengths(origins, directions, ground.high), posinf=0)
    last = np.minimum(
        ground.lengths(origins, directions, ground.low), first + _REACH * ground.distance
    )
    places = ground.places(origins + np.stack([first, last])[..., None] * directions)
    return places.reshape(2, _GRID, _GRID, 2)


def _is_near(cells: Cells, block: int, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """[grid, grid]: the rays that pass a cell."""
    slack = 2 * cells.margin
    is_near = cells.crossed(block, firsts, lasts, slack)
    # Towards the horizon, a whole cell may lie between two rays.
    for marks, places in ((is_near, lasts), (is_near.T, lasts.swapaxes(0, 1))):
        marks[:-1] |= ~marks[1:] & cells.crossed(block, places[:-1], places[1:], slack)
    return is_near


def _weights(cells: Cells, block: int, camera: Camera, drawn: Rendering) -> torch.Tensor:
    x, y = ((np.arange(side) + 0.5) / side for side in (camera.width, camera.height))
    origins, directions = rays(camera, np.stack(np.meshgrid(x, y), 2).reshape(-1, 2))
    depths = drawn.depth.flatten().cpu().numpy()
    beyond = cells.beyond(block, cells.ground.places(origins + depths[:, None] * directions))
    inside = np.clip(0.5 - beyond / (2 * cells.margin), 0, 1)
    weights = inside**2 * (3 - 2 * inside) * (depths > 0)
    weights += _FALLBACK_WEIGHT / (1 + (beyond.clip(0) / cells.margin) ** 2)
    return torch.from_numpy(weights).float().view(camera.height, camera.width, 1)


def _span(is_near: np.ndarray, pixels: int) -> slice:
    """The pixels up to the grid lines beside those that are marked."""
    marked, step = np.flatnonzero(is_near), pixels / (_GRID - 1)
    return slice(max(0, int((marked[0] - 1) * step)), min(pixels, int((marked[-1] + 1) * step) + 1))


def _window(camera: Camera, rows: slice, columns: slice) -> Camera:
    K = camera.K.clone()
    K[:2, 2] -= K.new_tensor([columns.start, rows.start])
    return camera.replace(K=K, width=columns.stop - columns.start, height=rows.stop - rows.start)
