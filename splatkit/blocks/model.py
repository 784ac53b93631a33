"""A blocked model, of which only the blocks in view are loaded and drawn."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.blocks.manifest import Manifest
from splatkit.blocks.partition import Cells, faded, rays
from splatkit.blocks.trimming import own_part
from splatkit.core.camera import Camera
from splatkit.core.elastic import ordinary
from splatkit.core.errors import InputError
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import Rendering
from splatkit.core.transforms import merge
from splatkit.formats import read_any
from splatkit.methods.drawing import BLACK, Depth, Renderer, renderer_for
from splatkit.methods.splats.corrections import settled
from splatkit.training.run_folder import RunFolder

# Beyond those in view, so that a camera that turns back does not wait for the disk.
_SPARE_BLOCKS = 2
_OUTLINE_SIDE = 5
# Rays are judged on a grid of this many a side.
_GRID = 33
# Where no block finds a surface in its own cell, the one that comes nearest counts most.
_FALLBACK_WEIGHT = 1e-4
_REACH = 20


class BlockedModel(Renderer):
    """Trimmed splats are drawn together, as the merged model has them. Other blocks are drawn
    apart, and each counts by how far inside its cell a pixel lies.

    Attributes:
        loads: how many times a block has been read.
    """

    def __init__(
        self, folder: Path, device: torch.device, manifest: Manifest | None = None
    ) -> None:
        self.folder, self.device, self.loads = folder, device, 0
        self.manifest = manifest or Manifest.read(folder)
        self._lock, first = threading.Lock(), self._read(0)
        self.is_splats, self.background = isinstance(first, Gaussians), first.background
        self._joins = self.is_splats and self.manifest.is_trimmed
        self._held = OrderedDict({0: self._to_draw(first, 0)})
        self._nothing: Any = self._held[0][torch.arange(0)] if self._joins else None
        self._joined: dict[tuple[int, ...], Renderer] = {}
        self.method: str = first.method
        self.vignettes = getattr(first, "vignettes", ())

    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        is_bent = camera.distortion is not None or camera.end_pose is not None
        if not self._joins and (is_bent or camera.lens == "equirectangular"):
            cause = f"cannot be drawn through a camera that is {camera.kind}"
            raise InputError("This model in blocks", cause, "Use a pinhole, or draw one block")
        cells, local = self.manifest.cells, camera.with_origin(self.manifest.offset)
        needed = tuple(cells.needed_by(local).tolist())
        if self._joins:
            return self._together(needed).draw(camera, background, depth)
        with self._lock:
            renderers = self._blocks(needed)
        color = self.background if background is None else background
        return blended(renderers, cells, camera, local, color, depth, self.device)

    def framing(self, cameras: Sequence[Camera], up: Vector | None = None) -> Framing:
        """By the ground alone, so that no block is loaded."""
        cells, steps = self.manifest.cells, np.linspace(-5, 5, _OUTLINE_SIDE)
        around = np.stack(np.meshgrid(steps, steps), 2).reshape(-1, 2) * cells.margin
        points = cells.ground.points((cells.centres[:, None] + around).reshape(-1, 2))
        means = torch.from_numpy(points).float()
        zeros = torch.zeros_like(means)
        outline = Gaussians(
            means,
            zeros + np.log(cells.margin),
            torch.ones(len(means), 4),
            zeros[:, 0],
            zeros,
            zeros[:, None][:, :0],
            offset=self.manifest.offset,
        )
        return frame_model(outline, cameras, up=up or tuple(cells.ground.axes[2]))

    def describe(self) -> dict[str, Any]:
        manifest = self.manifest
        facts = {"method": self.method, "blocks": len(manifest.folders)}
        return facts | {"updates": len(manifest.updates), "offset": list(manifest.offset)}

    def parts(self) -> Iterator[Gaussians]:
        """Of splats: the merged model, one block at a time."""
        for block in range(len(self.manifest.cells)):
            yield own_part(self._read(block), self.manifest, block)

    def _together(self, needed: tuple[int, ...]) -> Renderer:
        with self._lock:
            if needed not in self._joined:
                self._joined.clear()
                parts = list(self._blocks(needed).values())
                self._joined[needed] = renderer_for(merge(parts or [self._nothing]))
            return self._joined[needed]

    def _to_draw(self, model: Any, block: int) -> Any:
        """Gaussians to join with others, or else a renderer."""
        if self._joins:
            return ordinary(own_part(model, self.manifest, block)).to(self.device)
        return renderer_for(model.to(self.device))

    def _blocks(self, needed: Sequence[int]) -> dict[int, Any]:
        spare = [block for block in self._held if block not in needed]
        for block in spare[:-_SPARE_BLOCKS]:
            del self._held[block]
        for block in needed:
            if block not in self._held:
                self._held[block] = self._to_draw(self._read(block), block)
            self._held.move_to_end(block)
        return {block: self._held[block] for block in needed}

    def _read(self, block: int) -> Any:
        path = self.manifest.folder_of(self.folder, block) / "model.safetensors"
        if not path.is_file():
            remedy = "Put it back; if an update has just replaced it, open the model again"
            raise InputError(path, "is missing, and the model lists it", remedy)
        self.loads += 1
        model: Any = read_any(path)
        alignment = self.manifest.alignments.get(self.manifest.folders[block])
        return model if alignment is None else settled(model, torch.from_numpy(alignment))


def open_blocked(path: Path, device: torch.device) -> BlockedModel | None:
    return BlockedModel(path, device) if RunFolder(path).manifest.is_file() else None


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
    places = cells.ground.places(origins + depths[:, None] * directions)
    beyond = torch.from_numpy(cells.beyond(block, places))
    weights = faded(beyond, cells.margin) * torch.from_numpy(depths > 0)
    weights += _FALLBACK_WEIGHT / (1 + (beyond.clip(0) / cells.margin) ** 2)
    return weights.float().view(camera.height, camera.width, 1)


def _span(is_near: np.ndarray, pixels: int) -> slice:
    """The pixels up to the grid lines beside those that are marked."""
    marked, step = np.flatnonzero(is_near), pixels / (_GRID - 1)
    return slice(max(0, int((marked[0] - 1) * step)), min(pixels, int((marked[-1] + 1) * step) + 1))


def _window(camera: Camera, rows: slice, columns: slice) -> Camera:
    K = camera.K.clone()
    K[:2, 2] -= K.new_tensor([columns.start, rows.start])
    return camera.replace(K=K, width=columns.stop - columns.start, height=rows.stop - rows.start)
