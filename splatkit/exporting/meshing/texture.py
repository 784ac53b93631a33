"""Baking a mesh's texture from the photos that its model trained on, or from the model.

A texel is a blend of the few views that see it best. Its colour depends on its place on the surface
and not on its chart, and a view's weight fades to nothing before another takes its place, so
there are seams neither between charts nor between photos.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.mesh import Mesh, Texture, open3d, ray_caster
from splatkit.core.terminal import reporting
from splatkit.exporting.meshing.atlas import Atlas, fill_gutters
from splatkit.exporting.meshing.photos import LAST_RESORT, Source, enlarged, reduction
from splatkit.exporting.meshing.pictures import pixels_of
from splatkit.methods.drawing import Renderer
from splatkit.scenes import View

_VIEWS = 16  # For each texel.
_PATCH = 6  # Texels a side that choose their views together.
_TEXEL_BYTES, _PATCH_BYTES = 32, 450  # The most that each holds while it is baked.
_SIDES = 256, 4096  # Of a texture whose size is not given.
_FEWEST_TEXELS = 32  # For a triangle.
_FEATHER = 0.05  # Of a photo's side, at its edges.


def texture_side(mesh: Mesh, views: Sequence[View], pixel_size: float) -> int:
    """The power of two at which a texel is about as wide as a pixel of the photos at their own
    size. One of the views' cameras is `pixel_size` wide on the surface."""
    wanted = mesh.atlas_side() / pixel_size * np.median([reduction(view) for view in views])
    wanted = max(wanted, math.sqrt(_FEWEST_TEXELS * len(mesh.triangles)))
    return int(np.clip(2 ** math.ceil(math.log2(wanted) - 0.25), *_SIDES))


def bake(
    mesh: Mesh,
    atlas: Atlas,
    side: int,
    model: Renderer,
    views: Sequence[View],
    pixel_size: float,
    memory: int,
    use_photos: bool = True,
) -> tuple[Texture, int]:
    """The texture, and how many photos went into it. `views` are in the mesh's coordinates.

    Texels take no more than `memory` bytes at a time. If they need more, photos are read again.
    """
    origin = mesh.vertices.mean(0)  # Float32 cannot hold map coordinates.
    mesh = replace(mesh, vertices=mesh.vertices - origin)
    cameras = [view.camera.with_origin(origin) for view in views]
    # A photo that is much finer than the texture would alias.
    finest, photos = 1.25 * side * pixel_size / mesh.atlas_side(), set()
    image, is_drawn = np.zeros((side, side, 3), np.uint8), np.zeros((side, side), bool)
    for strips in _passes(mesh, atlas, side, memory):
        places = np.concatenate([strip.patch_places for strip in strips])
        normals = np.concatenate([strip.patch_normals for strip in strips])
        chosen, shares = _best_views(mesh, places, normals, cameras, pixel_size)
        ends = np.cumsum([len(strip.patch_places) for strip in strips])[:-1]
        for index in reporting(np.unique(chosen[shares > 0]).tolist(), "Baking view"):
            view = enlarged(views[index], finest)
            source, camera = Source.of(model, view, use_photos), view.camera.with_origin(origin)
            if source.guide is not None:
                photos.add(index)
            own = shares.sum(1, where=chosen == index)
            for strip, share in zip(strips, np.split(own, ends), strict=True):
                strip.paint(source, camera, share)
        for strip in strips:
            image.reshape(-1, 3)[strip.numbers] = strip.colors()
            is_drawn.flat[strip.numbers] = True
        del chosen, shares, strips[:]
    fill_gutters(image, is_drawn)
    return Texture(atlas.uv, atlas.corners, image), len(photos)


class _Strip:
    """Some rows' texels, in the order of their patches: the parts of triangles in small squares."""

    def __init__(
        self, corners: np.ndarray, side: int, texels: tuple[np.ndarray, np.ndarray, np.ndarray]
    ) -> None:
        """`corners` [3, T, 9] hold the place, the normal and the colour of each triangle's."""
        numbers, faces, weights = texels
        squares = numbers // side // _PATCH * side + numbers % side // _PATCH
        order = (keys := squares * corners.shape[1] + faces).argsort()
        self.numbers, faces, weights = numbers[order].astype(np.int32), faces[order], weights[order]
        self._firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self._sizes = np.diff(self._firsts, append=len(order))

        values = corners[0].take(faces, 0) * (1 - weights.sum(1, keepdims=True))
        for corner, weight in zip(corners[1:], weights.T, strict=True):
            values += corner.take(faces, 0) * weight[:, None]
        means = np.add.reduceat(values, self._firsts) / self._sizes[:, None].astype(np.float32)
        self._places, self.patch_places, normals = values[:, :3].copy(), means[:, :3], means[:, 3:6]
        self.patch_normals = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)
        # Where no view sees the surface, it keeps the colours that were fused.
        self._sums = np.pad(values[:, 6:], ((0, 0), (0, 1)), constant_values=1)
        self._sums *= LAST_RESORT**2

    @property
    def bytes(self) -> int:
        return _TEXEL_BYTES * len(self.numbers) + _PATCH_BYTES * len(self._sizes)

    def paint(self, source: Source, camera: Camera, shares: np.ndarray) -> None:
        """Add a view's colours, with its share in each patch."""
        if not len(patches := np.flatnonzero(shares)):
            return
        sizes = self._sizes[patches]
        own = np.repeat(self._firsts[patches] - sizes.cumsum() + sizes, sizes)
        own += np.arange(len(own))
        pixels, z, _ = pixels_of(camera, self._places.take(own, 0))
        found = source.colors(*map(torch.from_numpy, (pixels, z, shares[patches].repeat(sizes))))
        torch.from_numpy(self._sums).index_add_(0, torch.from_numpy(own), found)

    def colors(self) -> np.ndarray:
        return (self._sums[:, :3] / self._sums[:, 3:]).clip(0, 1) * 255 + 0.5


def _passes(mesh: Mesh, atlas: Atlas, side: int, memory: int) -> Iterator[list[_Strip]]:
    """The texture's strips, as many at a time as `memory` holds."""
    values = np.hstack([mesh.vertices, mesh.normals(), mesh.colors], dtype=np.float32)
    corners, strips = values[mesh.triangles.T], list[_Strip]()
    for texels in atlas.texels(side):
        strip = _Strip(corners, side, texels)
        if strips and strip.bytes + sum(each.bytes for each in strips) > memory:
            yield strips
            strips = []
        strips.append(strip)
    yield strips


def _best_views(
    mesh: Mesh, points: np.ndarray, normals: np.ndarray, cameras: Sequence[Camera], lift: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the numbers of the cameras that see it best, or -1, and their shares."""
    surface, tensor = ray_caster(mesh.vertices, mesh.triangles), open3d().core.Tensor
    chosen = np.full((len(points), _VIEWS + 1), -1, np.int32)
    merits, least = np.zeros(chosen.shape, np.float32), np.zeros(len(points), np.float32)
    # Along a camera's path each view would beat the last, and all would need their rays.
    for index in reporting(
        np.random.default_rng(0).permutation(len(cameras)).tolist(), "Choosing view"
    ):
        camera = cameras[index]
        pixels, z, inside = pixels_of(camera, points)
        seen = np.flatnonzero(inside)
        (x, y), towards = pixels[seen].T, camera.position.float().numpy() - points[seen]
        margin = np.minimum(np.minimum(x, camera.width - x), np.minimum(y, camera.height - y))
        # Pixels on a unit of area, and fewer towards the edges.
        merit = np.einsum("ij,ij->i", towards, normals[seen]) / z[seen]
        merit *= (camera.K[0, 0].item() * lift / z[seen]) ** 2
        merit *= (margin / (_FEATHER * min(camera.width, camera.height))).clip(max=1)
        better = merit > least[seen]
        seen, merit = seen[better], merit[better]
        if not len(seen):
            continue
        rays = np.hstack(
            [points[seen] + lift / 2 * normals[seen], towards[better]], dtype=np.float32
        )
        clear = ~surface.test_occlusions(tensor.from_numpy(rays), tfar=1.0).numpy()
        seen, merit = seen[clear], merit[clear]
        worst = merits[seen].argmin(1)
        merits[seen, worst], chosen[seen, worst] = merit, index
        least[seen] = merits[seen].min(1)
    # Less the runner-up's, so that a view comes and goes at no weight. Equal views still count.
    shares = merits - np.float32(0.99) * least[:, None]
    return chosen, shares / shares.max(1, keepdims=True).clip(1e-30)
