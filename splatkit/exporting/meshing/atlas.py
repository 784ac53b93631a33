"""A UV atlas, by xatlas, and the point of the surface that each of its texels shows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from splatkit.formats.mesh import Mesh, mesh_extra, open3d, ray_caster

# Charts are packed at this size at most and scaled up, so a larger texture has wider gutters.
_PACKING_SIDE, _PADDING = 1024, 3
_PIECE = 4000  # Triangles. xatlas takes a time that grows with the square of a chart.
_ROWS_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class Atlas:
    """`uv` [U, 2] from 0 to 1, with v downwards, and each triangle's `corners` [T, 3] among it."""

    uv: np.ndarray
    corners: np.ndarray

    def texels(self, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those that the triangles touch: each one's number in the picture, its triangle, and
        its barycentric weights [N, 2] for the second and the third corner."""
        from scipy import ndimage

        tensor = open3d().core.Tensor
        flat = ray_caster(np.pad(self.uv * side, ((0, 0), (0, 1))), self.corners)
        covered, found = np.zeros((side, side), bool), []
        for top in range(0, side, _ROWS_AT_ONCE):
            strip = covered[top : top + _ROWS_AT_ONCE]
            rays = np.zeros((*strip.shape, 6), np.float32)
            rays[..., 0] = np.arange(side) + 0.5
            rays[..., 1] = np.arange(len(strip))[:, None] + top + 0.5
            rays[..., 2], rays[..., 5] = -1, 1
            hits = flat.cast_rays(tensor.from_numpy(rays))
            strip[:] = np.isfinite(hits["t_hit"].numpy())
            faces, weights = (hits[name].numpy() for name in ("primitive_ids", "primitive_uvs"))
            found.append((np.flatnonzero(strip) + top * side, faces[strip], weights[strip]))

        # Filtering reads the texels around a chart too, and a sliver may cover no texel's middle.
        touched = covered.copy()
        columns, rows = (self.uv * side).astype(int).clip(0, side - 1).T
        touched[rows, columns] = True
        rows, columns = np.nonzero(ndimage.maximum_filter(touched, 3) & ~covered)
        middles = np.column_stack([columns + 0.5, rows + 0.5, 0 * rows]).astype(np.float32)
        hits = flat.compute_closest_points(tensor.from_numpy(middles))
        faces, weights = (hits[name].numpy() for name in ("primitive_ids", "primitive_uvs"))
        found.append((rows * side + columns, faces, np.nan_to_num(weights).clip(0, 1)))
        numbers, faces, weights = map(np.concatenate, zip(*found, strict=True))
        return numbers, faces.astype(np.int32), weights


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


def with_gutters(picture: np.ndarray, is_drawn: np.ndarray) -> np.ndarray:
    """Each empty texel takes its nearest chart's colour, so that mipmaps mix in nothing else."""
    from scipy import ndimage

    nearest = ndimage.distance_transform_edt(~is_drawn, return_distances=False, return_indices=True)
    return picture[tuple(nearest)]
