"""OBJ and OFF meshes as triangles.

Open3D skips an OBJ's quads, and rounds both to float32, which ruins geo-referenced coordinates.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from splatkit.scenes.text import read_text

Listed = tuple[list[list[float]], list[list[int]]]


def read_polygons(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Vertices and triangles. Damage raises ValueError or IndexError."""
    lines = (line.partition("#")[0] for line in read_text(path).replace("\\\n", " ").split("\n"))
    parse = _obj if path.suffix.lower() == ".obj" else _off
    points, faces = parse(filter(None, map(str.split, lines)))
    vertices, by_size = np.array(points, np.float64).reshape(len(points), 3), defaultdict(list)
    for face in faces:
        by_size[len(face)].append(face)
    groups = [_triangles(vertices, np.array(same)) for size, same in by_size.items() if size > 2]
    return vertices, np.concatenate([np.zeros((0, 3), np.int64), *groups])


def _obj(lines: Iterator[list[str]]) -> Listed:
    points: list[list[float]] = []
    faces = []
    for kind, *words in lines:
        if kind == "v":
            points.append([float(word) for word in words[:3]])
        elif kind == "f":
            numbers = (int(word.partition("/")[0]) for word in words)
            faces.append([n + len(points) if n < 0 else n - 1 for n in numbers])
    return points, faces


def _off(lines: Iterator[list[str]]) -> Listed:
    header = next(lines, [""])
    if not header[0].endswith("OFF"):
        raise ValueError("it does not begin with OFF")
    point_count, face_count = map(int, (header[1:] or next(lines, []))[:2])
    points = [[float(word) for word in row[:3]] for row in islice(lines, point_count)]
    rows = islice(lines, face_count)
    return points, [[int(word) for word in row[1 : 1 + int(row[0])]] for row in rows]


def _triangles(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Of faces [N, K]. A fan would reach outside a concave one."""
    if faces.shape[1] == 3:
        return faces
    corners = vertices[faces] - vertices[faces[:, :1]]
    following = np.roll(corners, -1, 1)
    normals, edges = np.cross(corners, following).sum(1), following - corners
    turns = np.einsum("nkx,nx->nk", np.cross(np.roll(edges, 1, 1), edges), normals)
    is_concave = (turns < 0).any(1)
    concave = zip(faces[is_concave], corners[is_concave], normals[is_concave], strict=True)
    return np.concatenate([_fans(faces[~is_concave]), *(_ears(*each) for each in concave)])


def _fans(faces: np.ndarray) -> np.ndarray:
    corners = np.broadcast_arrays(faces[:, :1], faces[:, 1:-1], faces[:, 2:])
    return np.stack(corners, 2).reshape(-1, 3)


def _ears(face: np.ndarray, corners: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Cuts off, one by one, corners whose triangle holds no other corner."""
    found, tip, misses = [], 0, 0
    while misses < len(face) > 3:
        ear = np.arange(tip - 1, tip + 2) % len(face)
        a, b, c = corners[ear]
        sides = [(corners - p) @ np.cross(normal, q - p) for p, q in ((a, b), (b, c), (c, a))]
        is_other = (corners[:, None] != corners[ear]).any(2).all(1)
        if sides[0][ear[2]] > 0 and not (is_other & (np.min(sides, 0) >= 0)).any():
            found.append(face[None, ear])
            face, corners, misses = np.delete(face, ear[1]), np.delete(corners, ear[1], 0), 0
        else:
            tip, misses = tip + 1, misses + 1
    return np.concatenate([*found, _fans(face[None])])
