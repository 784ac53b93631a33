"""A closed mesh as a field of signed distances, which is sphere-traced and meshed again."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splatkit.core.errors import InputError, log
from splatkit.core.mesh import Mesh, open3d
from splatkit.core.reading import reading
from splatkit.fields.field import Domain, FittedField
from splatkit.fitting.pictures import lattice, traced_surface
from splatkit.fitting.polygons import read_polygons
from splatkit.fitting.target import Advice, integers
from splatkit.formats.mesh import mesh_writer

_SUFFIXES = (".ply", ".obj", ".stl", ".off", ".glb", ".gltf")
_MARGIN = 1.1
# Inside and outside are told by a vote of rays, since one may graze an edge.
_SIGN_RAYS = 3
_POOL = {"cpu": 2**20, "cuda": 2**23}
_POOL_BATCHES = 64
_OCTAVES_AWAY = (-10, -5)  # of the samples near the surface
_TEST_POINTS = 2**20
_MOST_MESH_CELLS, _COARSENING = 512, 4
_GREY = 0.8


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


class SdfTarget:
    """Distances are exact but slow to find, so those near and far from the surface are pooled."""

    decoded_name, channels = "mesh.ply", 1

    def __init__(self, path: Path, device: torch.device, scratch: Path) -> None:
        self._solid, self._device = Solid(path), device
        self.domain = Domain(
            tuple(self._solid.origin.tolist()), self._solid.side, span=self._solid.side
        )
        self._pool: Tensor | None = None

    def advice(self, on_gpu: bool) -> Advice:
        return Advice(1024, 19, 2**30, 0.003) if on_gpu else Advice(256, 16, 2**25, 0.003)

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        if self._pool is None:
            size = min(_POOL[self._device.type], _POOL_BATCHES * count)
            self._pool = self._samples(size, np.random.default_rng(generator.initial_seed()))
        drawn = self._pool.index_select(0, integers(len(self._pool), count, generator))
        return drawn[:, :3], drawn[:, 3:]

    def loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        return ((found - wanted).abs() / (wanted.abs() + 0.01)).mean()

    @torch.no_grad()
    def assess(self, model: FittedField, decoded: Path) -> tuple[dict[str, Any], Tensor]:
        """Intersection over union is counted on fresh points of the mesh's bounding box."""
        rng = np.random.default_rng([0, 1])
        points = rng.uniform(*self._solid.bounds, (_TEST_POINTS, 3)).astype(np.float32)
        on_surface = self._solid.surface_points(_TEST_POINTS // 8, rng)
        found, missed = (
            model.field(torch.from_numpy(each).to(model.device)).cpu().numpy()[:, 0]
            for each in (points, on_surface)
        )
        inside = self._solid.holds(points)
        facts: dict[str, Any] = {
            "iou": int((inside & (found < 0)).sum()) / max(1, int((inside | (found < 0)).sum())),
            "surface_error": float(np.abs(missed).mean()) * self.domain.side,
        }
        mesh = surface_mesh(model)
        if len(mesh.triangles):
            mesh_writer(decoded)(mesh, decoded)
        else:
            log.warning("The field has no surface yet, so there is no mesh. Pass more --steps.")
        return facts | {"triangles": len(mesh.triangles)}, traced_surface(model.field, model.device)

    def close(self) -> None:
        self._pool = None

    def _samples(self, count: int, rng: np.random.Generator) -> Tensor:
        """Points and distances: a quarter on the surface, an eighth anywhere, the rest near."""
        on, anywhere = count // 4, count // 8
        points = self._solid.surface_points(count, rng)
        spreads = np.exp2(rng.uniform(*_OCTAVES_AWAY, (count - on, 1)))
        points[on:] += spreads * rng.standard_normal((count - on, 3))
        points[count - anywhere :] = rng.random((anywhere, 3))
        points = points.clip(0, 1)
        distances = np.pad(self._solid.distances(points[on:]), (on, 0))
        return torch.from_numpy(np.column_stack([points, distances])).to(self._device)


def write_surface(model: FittedField, path: Path) -> None:
    write, mesh = mesh_writer(path), surface_mesh(model)
    if not len(mesh.triangles):
        raise InputError(
            path, "would be empty, since the field has no surface", "Fit it for longer"
        )
    write(mesh, path)


@torch.no_grad()
def surface_mesh(model: FittedField) -> Mesh:
    """The field is asked on all of a coarse lattice, and on a fine one only near its surface."""
    o3d, cells = (
        open3d(),
        min(max(model.field.grid.spec.layout[-1].resolution, 64), _MOST_MESH_CELLS),
    )
    coarse = cells // _COARSENING
    cells = coarse * _COARSENING
    rough = model.field(lattice(coarse, model.device)).view(1, 1, coarse, coarse, coarse)
    distances = functional.interpolate(rough, scale_factor=_COARSENING, mode="trilinear")[0, 0]
    for z, plane in enumerate(distances):
        y, x = (plane.abs() < 2 / coarse).nonzero().unbind(1)
        plane[y, x] = model.field((torch.stack([x, y, torch.full_like(x, z)], 1) + 0.5) / cells)[
            :, 0
        ]
    if not distances.min() < 0:
        return Mesh.empty()
    # A border that is outside closes the mesh. Open3D's triangles face the lower values.
    inward = o3d.core.Tensor(-functional.pad(distances, [1] * 6, value=1 / cells).cpu().numpy())
    surface = o3d.t.geometry.TriangleMesh.create_isosurfaces(inward)
    unit = (surface.vertex.positions.numpy().astype(np.float64) - 0.5) / cells
    vertices = np.array(model.domain.origin) + model.domain.side * unit
    triangles = surface.triangle.indices.numpy().astype(np.int32)
    return Mesh(vertices, triangles, np.full(vertices.shape, _GREY, np.float32))
