"""Baking a mesh's texture from the photos that its model trained on, or from the model.

A texel is a blend of the few views that see it best. Its colour depends on its place on the surface
and not on its chart, and a view's weight fades to nothing before another takes its place, so
there are seams neither between charts nor between photos.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.terminal import reporting
from splatkit.exporting.meshing.atlas import Atlas, with_gutters
from splatkit.exporting.meshing.photos import LAST_RESORT, Source, enlarged, reduction
from splatkit.exporting.meshing.pictures import pixels_of
from splatkit.formats.mesh import Mesh, Texture, open3d, ray_caster
from splatkit.methods.drawing import Renderer
from splatkit.scenes import View

_VIEWS = 16  # For each texel.
_PATCH = 6  # Texels a side that choose their views together.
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
    use_photos: bool = True,
) -> tuple[Texture, int]:
    """The texture, and how many photos went into it. `views` are in the mesh's coordinates."""
    origin = mesh.vertices.mean(0)  # Float32 cannot hold map coordinates.
    mesh = replace(mesh, vertices=mesh.vertices - origin)
    texels = _Texels(mesh, atlas, side)
    points, normals = texels.blend(mesh.vertices), texels.patch_means(texels.blend(mesh.normals()))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)
    cameras = [view.camera.with_origin(origin) for view in views]
    chosen, shares = _best_views(mesh, texels.patch_means(points), normals, cameras, pixel_size)

    # Where no view sees the surface, it keeps the colours that were fused.
    sums = np.pad(texels.blend(mesh.colors), ((0, 0), (0, 1)), constant_values=1)
    sums *= LAST_RESORT**2
    # A photo that is much finer than the texture would alias.
    finest, photos = 1.25 * side * pixel_size / mesh.atlas_side(), 0
    for index, view in enumerate(reporting(views, "Baking view")):
        patches, ranks = np.nonzero(chosen == index)
        if len(patches):
            view = enlarged(view, finest)
            source = Source.of(model, view, use_photos)
            photos += source.guide is not None
            own = texels.of_patches(patches)
            pixels, z, _ = pixels_of(view.camera.with_origin(origin), points.take(own, 0))
            share = np.repeat(shares[patches, ranks], texels.sizes[patches])
            found = source.colors(
                torch.from_numpy(pixels), torch.from_numpy(z), torch.from_numpy(share)
            )
            torch.from_numpy(sums).index_add_(0, torch.from_numpy(own), found)

    image, is_drawn = np.zeros((side, side, 3), np.uint8), np.zeros((side, side), bool)
    image.reshape(-1, 3)[texels.numbers] = (sums[:, :3] / sums[:, 3:]).clip(0, 1) * 255 + 0.5
    is_drawn.flat[texels.numbers] = True
    return Texture(atlas.uv, atlas.corners, with_gutters(image, is_drawn)), photos


class _Texels:
    """An atlas's texels, in the order of their patches: the parts of triangles in small squares."""

    def __init__(self, mesh: Mesh, atlas: Atlas, side: int) -> None:
        numbers, faces, weights = atlas.texels(side)
        squares = numbers // side // _PATCH * side + numbers % side // _PATCH
        order = (keys := squares * len(mesh.triangles) + faces).argsort()
        self.numbers, self._faces, self._weights = numbers[order], faces[order], weights[order]
        self._firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self.sizes, self._triangles = np.diff(self._firsts, append=len(order)), mesh.triangles

    def blend(self, values: np.ndarray) -> np.ndarray:
        """From the vertices [V, C] to the texels, as float32."""
        first, *others = values.astype(np.float32)[self._triangles.T]
        found = first.take(self._faces, 0)
        for other, weight in zip(others, self._weights.T, strict=True):
            found += (other - first).take(self._faces, 0) * weight[:, None]
        return found

    def patch_means(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._firsts) / self.sizes[:, None].astype(np.float32)

    def of_patches(self, patches: np.ndarray) -> np.ndarray:
        sizes = self.sizes[patches]
        return np.repeat(self._firsts[patches] - sizes.cumsum() + sizes, sizes) + np.arange(
            sizes.sum()
        )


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
