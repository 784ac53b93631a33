"""A coloured triangle mesh, ways to tidy it, and its files: PLY, OBJ and GLB.

Open3D's own writers round map coordinates to metres.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.errors import InputError
from splatkit.core.files import atomic_path
from splatkit.core.ply_file import ply_header
from splatkit.core.transforms import origin_near
from splatkit.formats.gltf import write_gltf_file

_LIBRARIES = "libegl1 libgl1 libidn2-0 libudev1 libusb-1.0-0 libx11-6"
_ROWS_AT_ONCE = 65_536
_FLOAT, _UNSIGNED_INT, _VERTEX_BUFFER, _INDEX_BUFFER = 5126, 5125, 34962, 34963  # glTF's codes


def open3d() -> Any:
    """The Open3D package, or an InputError that says how to get it."""
    try:
        import open3d
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError):
            remedy = (
                'Add it with pip install ".[mesh]" in splatkit\'s folder, or pip install open3d'
            )
            raise InputError("Open3D", "is not installed, and meshes need it", remedy) from error
        remedy = f"On Debian or Ubuntu, run: apt install {_LIBRARIES}"
        raise InputError("Open3D", f"cannot be loaded ({error})", remedy) from error
    return open3d


@dataclass(frozen=True, eq=False)
class Mesh:
    """Float64 `vertices` [V, 3], anticlockwise `triangles` [T, 3], sRGB `colors` from 0 to 1."""

    vertices: np.ndarray
    triangles: np.ndarray
    colors: np.ndarray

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
        edges = self._edges()
        edges = ((edges + edges.T) > 0).astype(np.float32)
        counts = np.maximum(edges.sum(1), 1)[:, None]
        vertices = self.vertices.copy()
        for weight in (0.5, -0.53) * rounds:
            vertices += weight * (edges @ vertices / counts - vertices)
        return replace(self, vertices=vertices)

    def simplified(self, most_triangles: int) -> Mesh:
        if len(self.triangles) <= most_triangles:
            return self
        o3d = open3d()
        low, size = self.vertices.min(0), np.ptp(self.vertices, axis=0).max()
        mesh = o3d.geometry.TriangleMesh(
            o3d.utility.Vector3dVector((self.vertices - low) / size * 1000),
            o3d.utility.Vector3iVector(self.triangles),
        )
        mesh.vertex_colors = o3d.utility.Vector3dVector(self.colors.astype(float))
        mesh = mesh.simplify_quadric_decimation(most_triangles)
        vertices = np.asarray(mesh.vertices) / 1000 * size + low
        simple = Mesh(vertices, np.array(mesh.triangles), np.array(mesh.vertex_colors, np.float32))
        return simple.with_vertices(np.ones(len(vertices), bool))

    def normals(self) -> np.ndarray:
        """Unit float32 [V, 3], from the triangles around each vertex by their area."""
        a, b, c = self.triangles.T
        sums = np.zeros_like(self.vertices)
        faces = np.cross(self.vertices[b] - self.vertices[a], self.vertices[c] - self.vertices[a])
        for corner in (a, b, c):
            for axis in range(3):
                sums[:, axis] += np.bincount(corner, faces[:, axis], len(sums))
        sums[~sums.any(1), 2] = 1
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)

    def _edges(self) -> Any:
        from scipy.sparse import csr_array

        ends = self.triangles.ravel(), np.roll(self.triangles, 1, 1).ravel()
        return csr_array((np.ones(self.triangles.size, bool), ends), (len(self.vertices),) * 2)


def mesh_writer(path: Path) -> Callable[[Mesh, Path], None]:
    """The function that writes the format that the suffix names, atomically."""
    writers = {".ply": _write_ply, ".obj": _write_obj, ".glb": _write_glb}
    if path.suffix.lower() not in writers:
        raise InputError(path, "has no mesh format's suffix", "End it in .ply, .obj or .glb")
    if path.is_dir():
        raise InputError(path, "is a folder", "Name a file")
    if _holds_splats(path):
        raise InputError(path, "holds splats, which the mesh would replace", "Rename the mesh")
    return writers[path.suffix.lower()]


def _holds_splats(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16)
    except OSError:
        return False
    return any(word in start for word in (b" f_dc_0", b" packed_position", b"gaussian_splatting"))


def _origin(mesh: Mesh) -> np.ndarray:
    """Zero, unless float32 cannot hold the vertices as they are."""
    return origin_near(torch.from_numpy(mesh.vertices)).numpy()


def _write_ply(mesh: Mesh, path: Path) -> None:
    columns = {
        ("x", "y", "z"): mesh.vertices.astype("<f8" if _origin(mesh).any() else "<f4"),
        ("nx", "ny", "nz"): mesh.normals(),
        ("red", "green", "blue"): np.round(mesh.colors.clip(0, 1) * 255).astype(np.uint8),
    }
    row = [(name, values.dtype) for names, values in columns.items() for name in names]
    vertices = np.rec.fromarrays([part for values in columns.values() for part in values.T], row)
    faces = np.empty(len(mesh.triangles), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.triangles
    header = ply_header([("vertex", len(vertices), vertices.dtype)], []).removesuffix(
        b"end_header\n"
    )
    header += b"element face %d\nproperty list uchar int vertex_indices\nend_header\n" % len(faces)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.writelines([header, vertices.data, faces.data])


def _write_obj(mesh: Mesh, path: Path) -> None:
    digits = 15 if _origin(mesh).any() else 8
    sections = {
        "v" + f" %.{digits}g" * 3 + " %.4f" * 3: np.hstack([mesh.vertices, mesh.colors]),
        "f %d %d %d": mesh.triangles + 1,
    }
    with atomic_path(path) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
        for line, rows in sections.items():
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                block = rows[start : start + _ROWS_AT_ONCE]
                file.write((f"{line}\n" * len(block)) % tuple(block.ravel().tolist()))


def _write_glb(mesh: Mesh, path: Path) -> None:
    origin, srgb = _origin(mesh), mesh.colors.clip(0, 1)
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    attributes = {"POSITION": mesh.vertices - origin, "NORMAL": mesh.normals(), "COLOR_0": linear}
    arrays = [values.astype("<f4") for values in attributes.values()]
    arrays.append(mesh.triangles.astype("<u4").ravel())
    accessors: list[dict[str, Any]] = []
    views, size = [], 0
    for index, array in enumerate(arrays):
        kind, component, target = (
            ("VEC3", _FLOAT, _VERTEX_BUFFER)
            if array.ndim == 2
            else ("SCALAR", _UNSIGNED_INT, _INDEX_BUFFER)
        )
        accessors.append(
            {"bufferView": index, "componentType": component, "count": len(array), "type": kind}
        )
        views.append(
            {"buffer": 0, "byteOffset": size, "byteLength": array.nbytes, "target": target}
        )
        size += array.nbytes
    accessors[0] |= {"min": arrays[0].min(0).tolist(), "max": arrays[0].max(0).tolist()}
    primitive = {
        "attributes": {name: index for index, name in enumerate(attributes)},
        "indices": len(attributes),
        "material": 0,
    }
    # The colours hold the capture's own light already.
    material = {
        "pbrMetallicRoughness": {"metallicFactor": 0},
        "doubleSided": True,
        "extensions": {"KHR_materials_unlit": {}},
    }
    document = {
        "asset": {"version": "2.0", "generator": "splatkit"},
        "extensionsUsed": ["KHR_materials_unlit"],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | ({"translation": origin.tolist()} if origin.any() else {})],
        "meshes": [{"primitives": [primitive]}],
        "materials": [material],
        "accessors": accessors,
        "bufferViews": views,
    }
    write_gltf_file(path, document, size, (array.tobytes() for array in arrays))
