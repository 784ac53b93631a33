"""A coloured triangle mesh, ways to tidy it, and the libraries of the `mesh` extra."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatkit.core.errors import InputError

_LIBRARIES = "libegl1 libgl1 libidn2-0 libudev1 libusb-1.0-0 libx11-6"


def mesh_extra(name: str) -> Any:
    """A package of the `mesh` extra, or an InputError that says how to get it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = f'Add it with pip install ".[mesh]" in splatkit\'s folder, or pip install {name}'
        raise InputError(name, "is not installed, and meshes need it", remedy) from error


def open3d() -> Any:
    try:
        return mesh_extra("open3d")
    except (ImportError, OSError) as error:
        remedy = f"On Debian or Ubuntu, run: apt install {_LIBRARIES}"
        raise InputError("Open3D", f"cannot be loaded ({error})", remedy) from error


def ray_caster(vertices: np.ndarray, triangles: np.ndarray) -> Any:
    """Open3D's RaycastingScene. It works in float32, which cannot hold map coordinates."""
    o3d = open3d()
    caster, tensor = o3d.t.geometry.RaycastingScene(), o3d.core.Tensor
    caster.add_triangles(tensor(vertices.astype(np.float32)), tensor(triangles.astype(np.uint32)))
    return caster


@dataclass(frozen=True, eq=False)
class Texture:
    """An sRGB `image` [H, W, 3] of bytes, places `uv` [U, 2] in it from 0 to 1 with v downwards,
    and each triangle's `corners` [T, 3] among those."""

    uv: np.ndarray
    corners: np.ndarray
    image: np.ndarray


@dataclass(frozen=True, eq=False)
class Mesh:
    """Float64 `vertices` [V, 3], anticlockwise `triangles` [T, 3], sRGB `colors` from 0 to 1."""

    vertices: np.ndarray
    triangles: np.ndarray
    colors: np.ndarray
    texture: Texture | None = None

    @classmethod
    def empty(cls) -> Mesh:
        return cls(np.zeros((0, 3)), np.zeros((0, 3), np.int32), np.zeros((0, 3), np.float32))

    def with_vertices(self, keep: np.ndarray) -> Mesh:
        """The triangles whose corners the mask `keep` all picks, and no unused vertices."""
        triangles = self.triangles[keep[self.triangles].all(1)]
        used = np.zeros(len(keep), bool)
        used[triangles] = True
        renumbered = (np.cumsum(used) - 1).astype(np.int32)
        return Mesh(self.vertices[used], renumbered[triangles], self.colors[used])

    def without_fragments(self, fewest_triangles: int) -> Mesh:
        """Drop the connected pieces of under `fewest_triangles`, or a tenth of the largest."""
        from scipy.sparse.csgraph import connected_components

        if not len(self.triangles):
            return self
        count, piece_of = connected_components(self._edges(), directed=False)
        sizes = np.bincount(piece_of[self.triangles[:, 0]], minlength=count)
        return self.with_vertices(sizes[piece_of] >= min(fewest_triangles, sizes.max() / 10))

    def smoothed(self, rounds: int) -> Mesh:
        """Taubin's filter: each step towards the neighbours is followed by one back, so the
        ripples go and the volume stays."""
        around, vertices = self.around(), self.vertices - self.vertices[:1]
        for weight in (0.5, -0.53) * rounds:
            vertices += weight * (around @ vertices - vertices)
        return replace(self, vertices=vertices + self.vertices[:1])

    def around(self) -> Any:
        """The sparse matrix that averages values [V, C] over each vertex's neighbours."""
        edges = self._edges()
        edges = ((edges + edges.T) > 0).astype(float)
        edges.data /= np.repeat(counts := np.diff(edges.indptr), counts)
        return edges

    def simplified(self, most_triangles: int) -> Mesh:
        if len(self.triangles) <= most_triangles:
            return self
        from scipy.spatial import KDTree

        simplify = mesh_extra("fast_simplification").simplify
        # It allows errors that grow from 1e-9 in steps, so edges of this length go in order.
        low, unit = self.vertices.min(0), 1000 * np.sqrt(2 * self.areas().mean())
        vertices, triangles = (self.vertices - low) / unit, self.triangles
        for haste in (2.5, 4, 7):
            if len(triangles) > most_triangles:
                vertices, triangles = simplify(
                    vertices, triangles, target_count=most_triangles, agg=haste
                )
        # Where a thin part has collapsed, two triangles lie back to back.
        _, kind, counts = np.unique(
            np.sort(triangles), axis=0, return_inverse=True, return_counts=True
        )
        is_single = counts[kind.ravel()] == 1
        triangles, vertices = triangles[is_single | ~is_single.any()], vertices * unit + low
        nearest = KDTree(self.vertices, balanced_tree=False).query(vertices, 4)[1]
        simple = Mesh(vertices, triangles, self.colors[nearest].mean(1))
        return simple.with_vertices(np.ones(len(vertices), bool))

    def open_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges [E, 2] that one triangle alone has, as it runs them, and that triangle."""
        starts, ends = self.triangles.ravel(), np.roll(self.triangles, -1, 1).ravel()
        keys = np.minimum(starts, ends).astype(np.int64) << 32 | np.maximum(starts, ends)
        order = keys.argsort()
        is_new = np.diff(keys[order], prepend=-1, append=-1) != 0
        alone = np.sort(order[is_new[:-1] & is_new[1:]])
        return np.column_stack([starts[alone], ends[alone]]), alone // 3

    def face_normals(self) -> np.ndarray:
        """Unit [T, 3], or zero for a triangle with no area."""
        faces = self._crosses()
        return faces / np.linalg.norm(faces, axis=1, keepdims=True).clip(1e-300)

    def areas(self) -> np.ndarray:
        return np.linalg.norm(self._crosses(), axis=1) / 2

    def atlas_side(self) -> float:
        """About that of a square that would hold the surface's charts, which cover half of it."""
        return float(np.sqrt(2 * self.areas().sum()))

    def normals(self) -> np.ndarray:
        """Unit float32 [V, 3], from the triangles around each vertex by their area."""
        sums, faces = np.zeros_like(self.vertices), self._crosses()
        for corner in self.triangles.T:
            for axis in range(3):
                sums[:, axis] += np.bincount(corner, faces[:, axis], len(sums))
        sums[~sums.any(1), 2] = 1
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)

    def _crosses(self) -> np.ndarray:
        a, b, c = self.vertices[self.triangles.T]
        return np.cross(b - a, c - a)

    def _edges(self) -> Any:
        from scipy.sparse import csr_array

        ends = self.triangles.ravel(), np.roll(self.triangles, 1, 1).ravel()
        return csr_array((np.ones(self.triangles.size, bool), ends), (len(self.vertices),) * 2)
