"""What is known of every block without reading it, and which blocks a camera can see."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.optics import sees_around

# `stamp` counts the steps that the record includes. `bounds` are as in cuda/arguments/paging.h.
BLOCK = np.dtype(
    [("key", "i8"), ("stamp", "i8"), ("rows", "i4"), ("trained", "?"), ("bounds", "f4", 7)]
)
_GROUP = 64
# Beyond a Gaussian's own reach, the dilation on screen adds up to 1.83 pixels.
_MARGIN_PIXELS = 2.5
_JACOBIAN_MARGIN = 0.15


class Directory:
    """Neighbours in `blocks` should be neighbours in space, since they are culled in groups."""

    def __init__(self, blocks: np.ndarray) -> None:
        self.blocks = blocks
        self.rows = int(blocks["rows"].sum(dtype=np.int64))
        starts = np.arange(0, len(blocks), _GROUP)
        self._groups = np.maximum.reduceat(blocks["bounds"], starts).astype(np.float64)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Directory:
        blocks = np.empty(len(tensors["blocks/key"]), BLOCK)
        for name in BLOCK.names or ():
            blocks[name] = tensors[f"blocks/{name}"].numpy()
        return cls(blocks)

    def tensors(self) -> dict[str, Tensor]:
        names = BLOCK.names or ()
        return {f"blocks/{name}": torch.from_numpy(self.blocks[name].copy()) for name in names}

    def __len__(self) -> int:
        return len(self.blocks)

    def replace(self, indices: np.ndarray, blocks: np.ndarray) -> None:
        """With the same rows as before, wherever they are now."""
        self.blocks[indices] = blocks
        np.maximum.at(self._groups, indices // _GROUP, blocks["bounds"])

    def visible(self, frustum: Frustum) -> np.ndarray:
        """The sorted indices of the blocks that may draw on a pixel. No other block does."""
        groups = np.flatnonzero(frustum.meets(self._groups))
        members = (groups[:, None] * _GROUP + np.arange(_GROUP)).ravel()
        members = members[members < len(self)]
        return members[frustum.meets(self.blocks["bounds"][members])]


class Frustum:
    """The planes of a camera, moved out to where the rasterizer's own culling ends.

    It draws a Gaussian whose reach, through the Jacobian at its centre, touches the image. That is
    a sphere's test against a plane, with the radius stretched by the Jacobian's length.
    """

    def __init__(self, camera: Camera) -> None:
        pose = camera.world_to_camera.detach().cpu().numpy().astype(np.float64)[:3]
        # In camera space: a normal, a constant, and the stretch.
        planes: list[tuple[float, ...]] = [(0, 0, 1, -camera.near, 0.0)]
        if math.isfinite(camera.far):
            planes.append((0, 0, -1, camera.far, 0.0))
        if sees_around(camera) or camera.end_pose is not None:
            planes = [(0, 0, 0, 1, 0.0)]  # which nothing lies beyond
        for axis, size in enumerate((camera.width, camera.height) * camera.is_plain):
            focal, centre = camera.K[axis, axis].item(), camera.K[axis, 2].item()
            steepest = (max(abs(centre), abs(size - centre)) + _JACOBIAN_MARGIN * size) / focal
            for sign, pixels in ((1, centre), (-1, size - centre)):
                slope = (pixels + _MARGIN_PIXELS) / focal
                normal = (0, sign) if axis else (sign, 0)
                if camera.lens == "pinhole":
                    planes.append((*normal, slope, 0, math.hypot(1, steepest)))
                else:
                    planes.append((*normal, 0, slope, 1.0))
        table = np.array(planes, np.float64).T
        normals = pose[:, :3].T @ table[:3]
        stretch = table[4] * np.linalg.norm(pose[:, :3], 2) - np.abs(normals).sum(0)
        self._weights = np.maximum(np.vstack([-normals, normals, stretch]), 0)
        self._constants = pose[:, 3] @ table[:3] + table[3]

    def meets(self, bounds: np.ndarray) -> np.ndarray:
        return (bounds @ self._weights + self._constants >= 0).all(1)

    def holds(self, points: np.ndarray) -> np.ndarray:
        return self.meets(np.hstack([-points, points, np.zeros((len(points), 1))]))
