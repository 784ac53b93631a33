"""Closing the small holes that fusion leaves where few cameras looked or their depths disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from splatkit.core.mesh import Mesh
from splatkit.exporting.meshing.pictures import Picture, pixels_of

_PINHOLE = 24  # Edges around a hole that is too small for any picture to see through.


def without_holes(mesh: Mesh, most_edges: int, pictures: Sequence[Picture] = ()) -> Mesh:
    """Put a fan of triangles in each hole, but for openings that most `pictures` see through."""
    edges, owners = mesh.open_edges()
    loops = [loop for loop in _loops(edges) if len(loop) <= most_edges]
    if not loops:
        return mesh
    sizes, rim = np.array([len(loop) for loop in loops]), np.concatenate(loops)
    firsts, loop_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(loops)), sizes)
    starts, ends = edges[rim].T

    def means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, firsts) / sizes[:, None]

    middles = means(mesh.vertices[starts])
    spokes = mesh.vertices[ends] - middles[loop_of], mesh.vertices[starts] - middles[loop_of]
    facing, around = means(np.cross(*spokes)), means(mesh.face_normals()[owners[rim]])
    # A fan on the outer rim of a sheet would lie on its back.
    lengths = np.linalg.norm(facing, axis=1)
    is_hole = (facing * around).sum(1) > -0.8 * lengths
    radii = np.sqrt(means(np.square(spokes[0])).sum(1))
    is_hole &= (sizes <= _PINHOLE) | ~_are_seen_through(middles, facing, radii, pictures)
    hubs = len(mesh.vertices) + np.cumsum(is_hole) - 1
    fans = np.column_stack([ends, starts, hubs[loop_of]])[is_hole[loop_of]]
    return Mesh(
        np.vstack([mesh.vertices, middles[is_hole]]),
        np.vstack([mesh.triangles, fans], dtype=np.int32),
        np.vstack([mesh.colors, means(mesh.colors[starts])[is_hole]], dtype=np.float32),
    )


def _loops(edges: np.ndarray) -> Iterator[list[int]]:
    """The numbers of the edges of each closed path that meets no vertex twice."""
    starts, ends = edges.T.tolist()
    leaving = defaultdict(list)
    for edge, start in enumerate(starts):
        leaving[start].append(edge)
    for vertex in starts:
        path: list[int] = []
        step_at = {}
        while leaving[vertex]:
            step_at[vertex] = len(path)
            path.append(leaving[vertex].pop())
            if (vertex := ends[path[-1]]) in step_at:
                path, loop = path[: step_at[vertex]], path[step_at[vertex] :]
                for edge in loop:
                    del step_at[starts[edge]]
                yield loop


def _are_seen_through(
    middles: np.ndarray, facing: np.ndarray, radii: np.ndarray, pictures: Sequence[Picture]
) -> np.ndarray:
    votes = np.zeros(len(middles))
    for picture in pictures:
        pixels, z, inside = pixels_of(picture.camera, middles)
        inside &= ((picture.camera.position.numpy() - middles) * facing).sum(1) > 0
        beyond = (picture.depth_at(pixels[inside]) - z[inside]) / radii[inside].clip(1e-300)
        votes[inside] += (beyond > 2) * 1.0 - (np.abs(beyond) <= 2)
    return votes > 0
