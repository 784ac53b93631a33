"""Fusing rendered depth into a surface, in Open3D's sparse grid of signed distances.

Open3D works in units of one voxel about the region's middle, so neither the scene's unit nor its
place on Earth matters to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.mesh import Mesh, open3d
from splatkit.core.sizes import format_size
from splatkit.core.terminal import reporting
from splatkit.exporting.meshing.pictures import draw_picture
from splatkit.exporting.meshing.planes import Plane, flattened_depth
from splatkit.exporting.options import MeshDepth
from splatkit.exporting.region import (
    Region,
    back_project,
    with_longer_side,
)
from splatkit.methods.drawing import Renderer

_BLOCK = 8  # Voxels a side.
_TRUNCATION = _BLOCK // 2  # In voxels, to either side of a surface.
_BYTES_A_BLOCK = 24_000  # Its voxels, the tables of marching cubes, and its share of the mesh.
_KEY_RANGE = (2**20,) * 3
# Beyond so many views, one is fused only if this share of it shows blocks that have too few.
_LEAST_VIEWS, _NEW_SHARE, _ENOUGH_VIEWS = 96, 0.02, 16
_GLIMPSE_SIDE = 48
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
Masks = Callable[[int], torch.Tensor | None]


def fuse(
    model: Renderer,
    cameras: Sequence[Camera],
    region: Region,
    *,
    memory: int,
    voxel_size: float | None = None,
    min_views: int = 3,
    depth: MeshDepth = "auto",
    masks: Masks = lambda index: None,
    planes: Sequence[Plane] = (),
    noise: float = 0.0,
) -> tuple[Mesh, float]:
    """The surface within `region` that `min_views` cameras agree on, and the voxel size used.

    By default a voxel is as wide as a pixel, or as the depth's `noise` up to two pixels, since
    finer ones would tear. It is as much wider as `memory` demands.
    `masks` gives each camera's [H, W] uint8 plane, whose dark pixels are not fused.
    Depth is laid onto the flat places of `planes` first, so that they do not tear.
    """
    open3d()
    most_blocks, min_views = max(memory // _BYTES_A_BLOCK, 64), min(min_views, len(cameras))
    voxel = wanted = voxel_size or min(max(noise, region.pixel_size), 2 * region.pixel_size)
    while True:
        grid = _Grid(model, cameras, region, voxel, depth, masks, planes, memory // 8)
        blocks = grid.occupied_blocks(min_views, 16 * most_blocks)
        if blocks is not None and len(blocks) <= most_blocks:
            break
        excess = 9 if blocks is None else len(blocks) / most_blocks
        if voxel_size:
            needed = "far more" if blocks is None else format_size(excess * memory)
            cause = f"{voxel:g} needs {needed}, and --memory is {format_size(memory)}"
            raise InputError("--voxel-size", cause, "Raise either of them, or choose a --box")
        voxel *= 1.05 * math.sqrt(excess)
    if voxel > wanted:
        log.info(f"Voxels are {voxel / region.pixel_size:.1f} pixels wide, to fit --memory.")
    return grid.surface(blocks, min_views), voxel


@dataclass(frozen=True, eq=False)
class _DepthMap:
    """A rendered view in the grid's coordinates, and the sorted keys of the blocks it touches."""

    camera: Camera
    depth: np.ndarray
    rgb: np.ndarray
    blocks: np.ndarray


@dataclass(eq=False)
class _Grid:
    """Views are needed twice, and kept from the first time while there is `room`, in bytes."""

    model: Renderer
    cameras: Sequence[Camera]
    region: Region
    voxel: float
    depth: MeshDepth
    masks: Masks
    planes: Sequence[Plane]
    room: int
    kept: dict[int, _DepthMap] = field(default_factory=dict)
    used: list[int] = field(default_factory=list)

    def occupied_blocks(self, min_views: int, limit: int) -> np.ndarray | None:
        """The keys of the blocks that enough views touch. None once over `limit` are touched."""
        if (self.region.high - self.region.low).max() / self.voxel > _KEY_RANGE[0]:
            return None
        keys, counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
        order = np.random.default_rng(0).permutation(len(self.cameras)).tolist()
        for index in reporting(order, "Measuring view"):
            if len(self.used) >= _LEAST_VIEWS and self._is_spare(
                index, keys[counts >= max(_ENOUGH_VIEWS, 2 * min_views)]
            ):
                continue
            self.used.append(index)
            view = self._render(index)
            self.room -= view.rgb.nbytes + view.depth.nbytes
            if self.room >= 0:
                self.kept[index] = view
            touched = view.blocks
            known = _are_among(touched, keys)
            places = np.searchsorted(keys, touched)
            counts[places[known]] += 1
            keys = np.insert(keys, places[~known], touched[~known])
            counts = np.insert(counts, places[~known], 1)
            if len(keys) > limit:
                return None
        return keys[counts >= min_views]

    def surface(self, blocks: np.ndarray, min_views: int) -> Mesh:
        if not len(blocks):
            return Mesh.empty()
        o3d = open3d()
        tensor, image, floats = o3d.core.Tensor, o3d.t.geometry.Image, [o3d.core.float32] * 3
        # Not ScalableTSDFVolume, which returns an empty mesh without a word. Open3D doubles its
        # table unless it has room for a view's blocks as if all were new; unused room is not paged.
        voxels: Any = o3d.t.geometry.VoxelBlockGrid(
            ("tsdf", "weight", "color"), floats, (1, 1, 3), 1.0, _BLOCK, len(blocks) + 1024
        )
        for index in reporting(sorted(self.used), "Fusing view"):
            view = self.kept.pop(index, None) or self._render(index)
            keys = view.blocks[_are_among(view.blocks, blocks)]
            for start in range(0, len(keys), 1024):
                voxels.integrate(
                    tensor(_unpacked(keys[start : start + 1024]).astype(np.int32)),
                    image(tensor.from_numpy(view.depth)),
                    image(tensor.from_numpy(view.rgb)),
                    tensor(view.camera.K.detach().double().numpy()),
                    tensor(view.camera.world_to_camera.numpy()),
                    depth_scale=1.0,
                    depth_max=math.inf,
                    trunc_voxel_multiplier=float(_TRUNCATION),
                )
        found = voxels.extract_triangle_mesh(weight_threshold=min_views - 0.5)
        del voxels
        if "indices" not in found.triangle or not len(found.triangle.indices):
            return Mesh.empty()
        vertices = found.vertex.positions.numpy().astype(float) * self.voxel + self.region.middle
        return Mesh(vertices, found.triangle.indices.numpy(), found.vertex.colors.numpy())

    def _is_spare(self, index: int, well_seen: np.ndarray) -> bool:
        """Whether a glimpse of this view shows next to nothing but those blocks."""
        camera = with_longer_side(self.cameras[index], _GLIMPSE_SIDE)
        depth = self.model.surface_depth(camera).cpu().numpy()
        points = back_project(camera, depth)
        local = (points[(depth > 0) & self.region.holds(points)] - self.region.middle) / self.voxel
        is_new = ~_are_among(_packed(np.floor(local / _BLOCK)), well_seen)
        return bool(is_new.sum() <= _NEW_SHARE * len(is_new))

    def _render(self, index: int) -> _DepthMap:
        camera = self.cameras[index]
        # More than a pixel to a voxel would not be looked at.
        shrink = min(1, self.region.pixel_size / self.voxel * 1.5)
        camera = with_longer_side(camera, shrink * max(camera.width, camera.height))
        picture = draw_picture(self.model, camera, self.depth, self.masks(index))
        rgb, depth = picture.rgb, flattened_depth(self.planes, camera, picture.depth)
        points = back_project(camera, depth)
        inside = (depth > 0) & self.region.holds(points)
        local = (points[inside] - self.region.middle) / self.voxel
        cells = _unpacked(np.unique(_packed(np.floor(local / _TRUNCATION))))
        blocks = np.unique(_packed((cells[:, None] + _CORNERS).reshape(-1, 3) // 2))

        pose = camera.with_origin(self.region.middle).world_to_camera.clone()
        pose[:3, 3] /= self.voxel
        depth = (depth / self.voxel).astype(np.float32)
        camera = camera.replace(world_to_camera=pose)
        return _DepthMap(camera, depth, rgb, blocks)


def _packed(cells: np.ndarray) -> np.ndarray:
    return np.ravel_multi_index(tuple(cells.astype(np.int64).T + _KEY_RANGE[0] // 2), _KEY_RANGE)


def _unpacked(keys: np.ndarray) -> np.ndarray:
    return np.column_stack(np.unravel_index(keys, _KEY_RANGE)) - _KEY_RANGE[0] // 2


def _are_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, keys, "right") > np.searchsorted(ordered, keys)
