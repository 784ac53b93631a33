"""A UV atlas, by xatlas, and the point of the surface that each of its texels shows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from splatkit.core.mesh import Mesh, mesh_extra, open3d, ray_caster

# Charts are packed at this size at most and scaled up, so a larger texture has wider gutters.
_PACKING_SIDE, _PADDING = 1024, 3
_PIECE = 4000  # Triangles. xatlas takes a time that grows with the square of a chart.
_ROWS_AT_ONCE = 96
_WIDEST_GUTTER = 32  # Texels that are filled exactly. Five mipmaps do not reach farther.
_HIT = "primitive_ids", "primitive_uvs"


@dataclass(frozen=True, eq=False)
class Atlas:
    """`uv` [U, 2] from 0 to 1, with v downwards, and each triangle's `corners` [T, 3] among it."""

    uv: np.ndarray
    corners: np.ndarray

    def texels(self, side: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Those that the triangles touch, a strip of the picture at a time: each one's number, its
        triangle, and its barycentric weights [N, 2] for the second and the third corner."""
        from scipy import ndimage

        tensor = open3d().core.Tensor
        flat = ray_caster(np.pad(self.uv * side, ((0, 0), (0, 1))), self.corners)
        x, y = (self.uv * side).astype(int).clip(0, side - 1).T
        for top in range(0, side, _ROWS_AT_ONCE):
            # With one more row above and below.
            rays = np.zeros((min(_ROWS_AT_ONCE, side - top) + 2, side, 6), np.float32)
            rays[..., 0] = np.arange(side) + 0.5
            rays[..., 1] = np.arange(len(rays))[:, None] + top - 0.5
            rays[..., 2], rays[..., 5] = -1, 1
            hits = flat.cast_rays(tensor.from_numpy(rays))
            faces, weights = (hits[name].numpy()[1:-1] for name in _HIT)
            covered = np.isfinite(hits["t_hit"].numpy())

            # Filtering reads the texels around a chart too, and a sliver may cover no middle.
            touched, is_here = covered.copy(), (y >= top - 1) & (y < top - 1 + len(rays))
            touched[y[is_here] - top + 1, x[is_here]] = True
            touched = ndimage.maximum_filter(touched, 3)[1:-1]
            if (is_beside := touched & ~covered[1:-1]).any():
                middles = np.pad(rays[1:-1, :, :2][is_beside], ((0, 0), (0, 1)))
                hits = flat.compute_closest_points(tensor.from_numpy(middles))
                faces[is_beside], near = (hits[name].numpy() for name in _HIT)
                weights[is_beside] = np.nan_to_num(near).clip(0, 1)
            if len(numbers := np.flatnonzero(touched) + top * side):
                yield numbers, faces[touched].astype(np.int32), weights[touched]


def unwrap(mesh: Mesh, side: int) -> Atlas:
    xatlas = mesh_extra("xatlas")
    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    packing.resolution, packing.padding = min(side, _PACKING_SIDE), _PADDING
    # Its tolerances are absolute, and suit triangles of about this size.
    vertices = (mesh.vertices - mesh.vertices.mean(0)) / np.sqrt(mesh.areas().mean()) * 10
    pieces = _pieces(vertices[mesh.triangles].mean(1), np.arange(len(mesh.triangles)))
    for piece in pieces:
        used, triangles = np.unique(mesh.triangles[piece], return_inverse=True)
        atlas.add_mesh(
            vertices[used].astype(np.float32), triangles.reshape(-1, 3).astype(np.uint32)
        )
    atlas.generate(pack_options=packing)
    uv, corners, count = [], np.empty_like(mesh.triangles), 0
    for index, piece in enumerate(pieces):
        _, triangles, places = atlas[index]
        corners[piece] = triangles + count
        uv.append(places)
        count += len(places)
    return Atlas(np.concatenate(uv), corners)


def _pieces(middles: np.ndarray, faces: np.ndarray) -> list[np.ndarray]:
    """`faces`, halved along their longest side until each piece is small."""
    if len(faces) <= _PIECE:
        return [faces]
    order = middles[faces, np.ptp(middles[faces], axis=0).argmax()].argsort()
    return [piece for half in np.array_split(faces[order], 2) for piece in _pieces(middles, half)]


def fill_gutters(picture: np.ndarray, is_drawn: np.ndarray) -> None:
    """Each empty texel takes its nearest chart's colour, so that mipmaps mix in nothing else."""
    from scipy.ndimage import distance_transform_edt

    for top in range(0, len(picture), 4 * _ROWS_AT_ONCE):
        first, bottom = max(0, top - _WIDEST_GUTTER), top + 4 * _ROWS_AT_ONCE
        if (drawn := is_drawn[first : bottom + _WIDEST_GUTTER]).any():
            nearest = distance_transform_edt(~drawn, return_distances=False, return_indices=True)
            picture[top:bottom] = picture[first:][tuple(nearest[:, top - first : bottom - first])]
