"""A closed mesh, and signed distances to it. Open3D answers the queries."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError
from splatkit.fitting.polygons import read_polygons
from splatkit.formats.reading import reading
from splatkit.products.mesh import open3d

_SUFFIXES = (".ply", ".obj", ".stl", ".off", ".glb", ".gltf")
_MARGIN = 1.1
# Inside and outside are told by a vote of rays, since one may graze an edge.
_SIGN_RAYS = 3


class Solid:
    """The cube at `origin` with `side` holds it. All else is in that cube's unit coordinates."""

    def __init__(self, path: Path) -> None:
        vertices, triangles = _closed(path, *_read(path))
        low, high = vertices.min(0), vertices.max(0)
        self.side = _MARGIN * float((high - low).max())
        self.origin = (low + high - self.side) / 2
        vertices = ((vertices - self.origin) / self.side).astype(np.float32)
        self.bounds, self._corners = (vertices.min(0), vertices.max(0)), vertices[triangles]
        edges = self._corners[:, 1:] - self._corners[:, :1]
        self._areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1).cumsum(dtype=float)
        if not self._areas[-1] > 0:
            raise InputError(path, "has no surface", "Pass a mesh that encloses a volume")
        o3d = open3d()
        self._tensor, self._scene = o3d.core.Tensor, o3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(self._tensor(vertices), self._tensor(triangles.astype(np.uint32)))

    def surface_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = np.searchsorted(self._areas, rng.random(count) * self._areas[-1])
        shares = rng.dirichlet(np.ones(3), count).astype(np.float32)
        return np.einsum("nc,ncx->nx", shares, self._corners[chosen])

    def distances(self, points: np.ndarray) -> np.ndarray:
        """Negative inside."""
        return self._scene.compute_signed_distance(
            self._tensor(points), nsamples=_SIGN_RAYS
        ).numpy()

    def holds(self, points: np.ndarray) -> np.ndarray:
        return self._scene.compute_occupancy(self._tensor(points), nsamples=_SIGN_RAYS).numpy() > 0


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path), path.open("rb"):
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(path, "has no mesh format's suffix", f"Use {', '.join(_SUFFIXES)}")
    o3d = open3d()
    remedy = "Pass a whole mesh file; a point cloud or a splat model is none"
    try:
        if path.suffix.lower() in (".obj", ".off"):
            vertices, triangles = read_polygons(path)
        else:
            with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
                mesh = o3d.io.read_triangle_mesh(str(path))
            vertices, triangles = np.array(mesh.vertices), np.array(mesh.triangles)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise InputError(path, "cannot be read as a mesh", remedy) from error
    if not len(triangles):
        raise InputError(path, "holds no triangles that can be read", remedy)
    if not np.isfinite(vertices).all() or triangles.min() < 0 or triangles.max() >= len(vertices):
        raise InputError(path, "has corners that are missing, NaN or infinite", remedy)
    return vertices, triangles


def _closed(
    path: Path, vertices: np.ndarray, triangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Vertices are joined by position first, since files split them at seams and creases."""
    vertices, joined = np.unique(vertices[triangles.ravel()] + 0.0, axis=0, return_inverse=True)
    triangles = joined.reshape(-1, 3)
    triangles = triangles[(triangles != np.roll(triangles, 1, 1)).all(1)]
    ends = np.sort(np.stack([triangles, np.roll(triangles, 1, 1)], 2).reshape(-1, 2), 1)
    edges, uses = np.unique(ends[:, 0] * len(vertices) + ends[:, 1], return_counts=True)
    if len(open_edges := edges[uses % 2 == 1]):
        where = ", ".join(f"{value:.6g}" for value in vertices[open_edges[0] // len(vertices)])
        cause = f"is not closed, so it has no inside: {len(open_edges):,} edges border a hole"
        cause += f", one at ({where})"
        raise InputError(path, cause, "Fill its holes in a mesh editor")
    if not len(triangles):
        raise InputError(path, "has no surface", "Pass a mesh that encloses a volume")
    return vertices, triangles
