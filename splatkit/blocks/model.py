"""A blocked model, of which only the blocks in view are loaded and drawn."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.blocks.blending import blended
from splatkit.blocks.manifest import Manifest
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import Rendering
from splatkit.formats import read_any
from splatkit.methods.drawing import Depth, Renderer, renderer_for
from splatkit.training.run_folder import RunFolder

# Beyond those in view, so that a camera that turns back does not wait for the disk.
_SPARE_BLOCKS = 2
_OUTLINE_SIDE = 5


class BlockedModel(Renderer):
    """Blocks are drawn apart and feathered. To merge, each gives the Gaussians in its cell.

    Attributes:
        loads: how many times a block has been read.
    """

    def __init__(
        self, folder: Path, device: torch.device, manifest: Manifest | None = None
    ) -> None:
        self.folder, self.device, self.loads = folder, device, 0
        self.manifest = manifest or Manifest.read(folder)
        self._lock, first = threading.Lock(), self._read(0)
        self._held = OrderedDict({0: renderer_for(first.to(device))})
        self.is_splats, self.background = isinstance(first, Gaussians), first.background
        self.method: str = first.method

    def draw(
        self, camera: Camera, background: Vector | None = None, depth: Depth = "expected"
    ) -> Rendering:
        cells, local = self.manifest.cells, camera.with_origin(self.manifest.offset)
        with self._lock:
            renderers = self._blocks(cells.needed_by(local).tolist())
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
        """Of splats: every block's own Gaussians, one block at a time."""
        cells = self.manifest.cells
        for block in range(len(cells)):
            model = self._read(block)
            means = model.means.double().numpy() + np.subtract(model.offset, self.manifest.offset)
            owners = cells.owners(cells.ground.places(np.nan_to_num(means)))
            yield replace(model[torch.from_numpy(owners == block)], shared={})

    def _blocks(self, needed: Sequence[int]) -> dict[int, Renderer]:
        spare = [block for block in self._held if block not in needed]
        for block in spare[:-_SPARE_BLOCKS]:
            del self._held[block]
        for block in needed:
            if block not in self._held:
                self._held[block] = renderer_for(self._read(block).to(self.device))
            self._held.move_to_end(block)
        return {block: self._held[block] for block in needed}

    def _read(self, block: int) -> Any:
        path = self.manifest.folder_of(self.folder, block) / "model.safetensors"
        if not path.is_file():
            remedy = "Put it back; if an update has just replaced it, open the model again"
            raise InputError(path, "is missing, and the model lists it", remedy)
        self.loads += 1
        return read_any(path)


def open_blocked(path: Path, device: torch.device) -> BlockedModel | None:
    return BlockedModel(path, device) if RunFolder(path).manifest.is_file() else None
