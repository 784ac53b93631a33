"""Moving a simplified mesh's vertices until it looks like the photos.

Fusion thickens thin parts and leaves skirts on edges, and simplifying cuts corners. A texture hides
neither. So the mesh is drawn with a rough texture, and compared with pictures of it. Moving
the border between two pixels trades one's colour for the other's, and that gives the gradient of
outlines and of texture alike. Places are in voxels about the region's middle.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, max_pool2d, pad

from splatkit.core.mesh import Mesh, open3d, ray_caster
from splatkit.core.terminal import reporting
from splatkit.exporting.meshing.atlas import Atlas
from splatkit.exporting.meshing.pictures import Picture
from splatkit.exporting.region import Region, back_project

_TILE = 16  # Pixels a side.
_STEPS = 40
_STEPS_A_PASS, _MOST_TILES = 6, 800  # In a step.
_RATE, _FARTHEST = 0.4, 4  # In voxels.
# How far a step draws a vertex's shift towards its neighbours', where triangles are a square voxel.
# Larger ones have more pixels to go by, and need less.
_STIFFNESS = 0.5
_SIDEWAYS = 0.5  # Sliding along the surface sharpens corners, but much of it folds triangles over.
_COVER = 0.5  # An outline's weight beside a colour channel's.
# Of a batch's pixels: each with the next along x, and along y.
_NEIGHBOURS = (np.s_[:, :, :-1], np.s_[:, :, 1:]), (np.s_[:, :-1], np.s_[:, 1:])


def refined(
    mesh: Mesh,
    atlas: Atlas,
    pictures: Sequence[Picture],
    region: Region,
    voxel: float,
    is_fixed: np.ndarray,
) -> Mesh:
    """No vertex moves more than a few voxels, and those that the mask `is_fixed` picks stay."""
    tiles, random = _Tiles(pictures, region, voxel), np.random.default_rng(0)
    if not len(tiles.places):
        return mesh
    texture = _RoughTexture(atlas, int(np.clip(mesh.atlas_side() / tiles.pixel_size, 256, 1024)))
    start, normals, around = (mesh.vertices - region.middle) / voxel, mesh.normals(), mesh.around()
    freedom = np.full((len(start), 1), _SIDEWAYS)
    freedom[mesh.open_edges()[0]] = 1
    areas = np.bincount(mesh.triangles.ravel(), mesh.areas().repeat(3)) / (6 * voxel**2)
    stiffness = (_STIFFNESS / (around @ areas).clip(0.8))[:, None]
    shifts, momentum, power = np.zeros_like(start), np.zeros_like(start), np.zeros_like(freedom)
    for step in reporting(range(-_STEPS_A_PASS, _STEPS), "Refining step"):
        gradient = _gradient(replace(mesh, vertices=start + shifts), texture, tiles.batch(random))
        if step < 0:  # The first pass only paints the texture.
            continue
        across = (gradient * normals).sum(1, keepdims=True) * normals
        gradient = across + freedom * (gradient - across)
        # Adam, with a floor that keeps plain places from wandering.
        momentum += 0.4 * (gradient - momentum)
        power += (np.square(gradient).sum(1, keepdims=True) - power) / min(step + 1, 10)
        scale, left = np.sqrt(power) + 0.5 * np.sqrt(np.median(power)) + 1e-4, 1 - step / _STEPS
        shifts -= _RATE * left * momentum / scale
        shifts += stiffness * (0.2 + left) * (around @ shifts - shifts)
        shifts /= (np.linalg.norm(shifts, axis=1, keepdims=True) / _FARTHEST).clip(1)
        shifts[is_fixed] = 0
    return replace(mesh, vertices=mesh.vertices + voxel * shifts)


@dataclass(frozen=True, eq=False)
class _Batch:
    """Square tiles of pixels [N, S, S, ...].

    Attributes:
        pixels: their places in their pictures.
        rays: origins, and directions that are 1 long in depth.
        projections: [N, 3, 3], from a direction to its pixel times its depth, and that depth.
        wanted: colour times cover, the weighted cover, and depth.
    """

    pixels: Tensor
    rays: Tensor
    projections: Tensor
    wanted: Tensor


class _Tiles:
    """The parts of the pictures that show the region. `places` are a picture's number, x and y."""

    def __init__(self, pictures: Sequence[Picture], region: Region, voxel: float) -> None:
        self._targets, places, pixel_sizes = [], [], []
        for index, picture in enumerate(pictures):
            is_solid = picture.depth > 0
            inside = is_solid & region.holds(back_project(picture.camera, picture.depth))
            cover = picture.alpha * (inside | ~is_solid)
            # What is opaque and has no depth was masked. At no distance, it hides the mesh.
            depth = np.where(is_solid | (cover > 0.5), picture.depth / voxel, 1e9)
            target = np.dstack([picture.rgb * cover[..., None], _COVER * cover, depth])
            self._targets.append(torch.from_numpy(target).float().permute(2, 0, 1)[None])
            shown = max_pool2d(torch.from_numpy(inside).float()[None], _TILE, ceil_mode=True)
            places += [(index, x * _TILE, y * _TILE) for _, y, x in shown.nonzero().tolist()]
            pixel_sizes += (picture.depth[inside][::50] / picture.camera.intrinsics[0]).tolist()
        self.places, self.pixel_size = torch.tensor(places), np.median(pixel_sizes or [0])
        cameras = [picture.camera.with_origin(region.middle) for picture in pictures]
        self._eyes = torch.stack([camera.position / voxel for camera in cameras]).float()
        matrices = [camera.K.double() @ camera.world_to_camera[:3, :3] for camera in cameras]
        self._projections = torch.stack(matrices).float()

    def batch(self, random: np.random.Generator) -> _Batch:
        count = min(len(self.places) // _STEPS_A_PASS + 1, _MOST_TILES)
        places = self.places[np.sort(random.choice(len(self.places), count, replace=False))]
        corners = places[:, 1:] + torch.from_numpy(random.uniform(-1.5, 2.5, (count, 2))).float()
        steps, indices = torch.arange(_TILE), places[:, 0]
        pixels = corners[:, None, None] + torch.stack(
            torch.meshgrid(steps, steps, indexing="xy"), -1
        )
        wanted = []
        for index in indices.unique().tolist():
            target = self._targets[index]
            grid = pixels[indices == index] / torch.tensor(target.shape[:1:-1]) * 2 - 1
            found = grid_sample(target, grid.view(1, -1, _TILE, 2), align_corners=False)
            wanted.append(found[0].permute(1, 2, 0).unflatten(0, (-1, _TILE)))
        projections = self._projections[indices]
        directions = pad(pixels, (0, 1), value=1) @ projections.inverse().mT[:, None]
        eyes = self._eyes[indices, None, None].expand_as(directions)
        return _Batch(pixels, torch.cat([eyes, directions], -1), projections, torch.cat(wanted))


class _RoughTexture:
    """The running mean of the colours that were wanted of each texel."""

    def __init__(self, atlas: Atlas, side: int) -> None:
        self._corners = torch.from_numpy(atlas.uv[atlas.corners] * 2 - 1)
        self._sums = torch.zeros(1, 4, side, side)  # Of colours, and of their weights.

    @torch.enable_grad()
    def exchange(self, faces: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
        """The colours [N, 3] at these points of the mesh, before `wanted` is painted there."""
        grid = (self._corners[faces] * weights[..., None]).sum(1)[None, None]
        found = grid_sample(self._sums.requires_grad_(), grid, align_corners=False)[0, :, 0].T
        (painted,) = torch.autograd.grad(found, self._sums, pad(wanted, (0, 1), value=1))
        self._sums, found = 0.85 * self._sums.detach() + painted, found.detach()
        return (found[:, :3] + 1e-3 * wanted) / (found[:, 3:] + 1e-3)


def _gradient(mesh: Mesh, texture: _RoughTexture, batch: _Batch) -> np.ndarray:
    """Of the batch's squared error, for each vertex."""
    rays = open3d().core.Tensor.from_numpy(batch.rays.numpy())
    hits = ray_caster(mesh.vertices, mesh.triangles).cast_rays(rays)
    depth, faces, weights = (
        torch.from_numpy(hits[name].numpy()) for name in ("t_hit", "primitive_ids", "primitive_uvs")
    )
    # Not where something that is no part of the mesh stands in front, nor outside the picture.
    counts = batch.wanted[..., 4] > 0.9 * depth.nan_to_num(posinf=0)
    is_hit = depth.isfinite() & counts
    faces, weights = faces.long()[is_hit], weights[is_hit]
    weights = torch.cat([1 - weights.sum(1, keepdim=True), weights], 1)
    drawn = torch.zeros_like(batch.wanted[..., :4])
    colors = texture.exchange(faces, weights, batch.wanted[is_hit][:, :3])
    drawn[is_hit] = pad(colors, (0, 1), value=_COVER)
    errors = drawn - batch.wanted[..., :4]

    slopes = torch.zeros_like(batch.pixels)
    for axis, (a, b) in enumerate(_NEIGHBOURS):
        slope = ((drawn[a] - drawn[b]) * (errors[a] + errors[b])).sum(-1) * (counts[a] & counts[b])
        # The border between two pixels moves with the nearer one.
        slopes[a][..., axis] += slope * (depth[a] < depth[b])
        slopes[b][..., axis] += slope * (depth[a] >= depth[b])
    along = -(slopes * batch.pixels).sum(-1, keepdim=True)
    pulls = (torch.cat([slopes, along], -1) @ batch.projections[:, None] / depth[..., None])[is_hit]
    corners = torch.from_numpy(mesh.triangles)[faces].flatten().numpy()
    shares = (weights[..., None] * pulls[:, None]).view(-1, 3).numpy()
    return np.column_stack([np.bincount(corners, share, len(mesh.vertices)) for share in shares.T])
