"""A triangle mesh's files: PLY, OBJ and GLB.

Open3D's own writers round map coordinates to metres.
"""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.errors import InputError
from splatkit.core.files import atomic_path, write_text
from splatkit.core.mesh import Mesh, Texture
from splatkit.core.ply_file import ply_header
from splatkit.core.transforms import origin_near
from splatkit.formats.gltf import write_gltf_file

_ROWS_AT_ONCE = 65_536
# glTF's codes.
_FLOAT, _UNSIGNED_INT, _VERTEX_BUFFER, _INDEX_BUFFER = 5126, 5125, 34962, 34963
_LINEAR, _LINEAR_MIPMAPS, _CLAMP = 9729, 9987, 33071


def mesh_writer(path: Path) -> Callable[[Mesh, Path], list[Path]]:
    """The function that writes the format that the suffix names, atomically. It returns the files
    that it put beside that one."""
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


def _jpeg(texture: Texture) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    # Subsampled colour would cross the gutters.
    Image.fromarray(texture.image).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _write_ply(mesh: Mesh, path: Path) -> list[Path]:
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
    return []


def _write_obj(mesh: Mesh, path: Path) -> list[Path]:
    place = "v" + f" %.{15 if _origin(mesh).any() else 8}g" * 3
    if (texture := mesh.texture) is None:
        colored = np.hstack([mesh.vertices, mesh.colors])
        _write_rows(path, "", {place + " %.4f" * 3: colored, "f %d %d %d": mesh.triangles + 1})
        return []
    sections = {
        place: mesh.vertices,
        "vt %.7f %.7f": texture.uv * (1, -1) + (0, 1),
        "vn %.4f %.4f %.4f": mesh.normals(),
        "f" + " %d/%d/%d" * 3: np.dstack([mesh.triangles, texture.corners, mesh.triangles]) + 1,
    }
    material, image = _unused_companions(path)
    with ExitStack() as undo:
        with atomic_path(image) as partial:
            partial.write_bytes(_jpeg(texture))
        undo.callback(image.unlink)
        # Illumination model 0 is unlit.
        lines = f"newmtl {image.stem}", "Kd 1 1 1", "Ks 0 0 0", "illum 0", f"map_Kd {image.name}"
        write_text(material, "\n".join(lines) + "\n")
        undo.callback(material.unlink)
        _write_rows(path, f"mtllib {material.name}\nusemtl {image.stem}\n", sections)
        undo.pop_all()
    return [material, image]


def _unused_companions(path: Path) -> tuple[Path, Path]:
    """Names for an OBJ's material and image that replace nothing: fox.jpg may be a photo, or an
    earlier texture that was painted on. Readers split a name at spaces, and differ on encodings."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")[:100] or "mesh"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    pairs = ((path.with_name(f"{name}.mtl"), path.with_name(f"{name}.jpg")) for name in names)
    return next(pair for pair in pairs if not any(map(os.path.lexists, pair)))


def _write_rows(path: Path, header: str, sections: dict[str, np.ndarray]) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
        file.write(header)
        for line, rows in sections.items():
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                block = rows[start : start + _ROWS_AT_ONCE]
                file.write((f"{line}\n" * len(block)) % tuple(block.ravel().tolist()))


def _write_glb(mesh: Mesh, path: Path) -> list[Path]:
    origin, texture, triangles = _origin(mesh), mesh.texture, mesh.triangles
    attributes = {"POSITION": mesh.vertices - origin, "NORMAL": mesh.normals()}
    if texture is None:
        srgb = mesh.colors.clip(0, 1)
        attributes["COLOR_0"] = np.where(
            srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92
        )
    else:  # A vertex has one place in the texture, so those on a seam are repeated.
        vertex_of = np.zeros(len(texture.uv), int)
        vertex_of[texture.corners], triangles = triangles, texture.corners
        attributes = {name: values[vertex_of] for name, values in attributes.items()}
        attributes["TEXCOORD_0"] = texture.uv
    arrays = [values.astype("<f4") for values in attributes.values()]
    blocks: list[bytes] = []
    views: list[dict[str, int]] = []
    accessors: list[dict[str, Any]] = []

    def add(data: bytes, **more: int) -> int:
        start = sum(map(len, blocks))
        views.append({"buffer": 0, "byteOffset": start, "byteLength": len(data), **more})
        blocks.append(data + bytes(-len(data) % 4))
        return len(views) - 1

    for array in arrays:
        view, kind = add(array.tobytes(), target=_VERTEX_BUFFER), f"VEC{array.shape[1]}"
        accessors.append(
            {"bufferView": view, "componentType": _FLOAT, "count": len(array), "type": kind}
        )
    accessors[0] |= {"min": arrays[0].min(0).tolist(), "max": arrays[0].max(0).tolist()}
    view = add(triangles.astype("<u4").tobytes(), target=_INDEX_BUFFER)
    accessors.append(
        {
            "bufferView": view,
            "componentType": _UNSIGNED_INT,
            "count": triangles.size,
            "type": "SCALAR",
        }
    )
    primitive = {
        "attributes": {name: index for index, name in enumerate(attributes)},
        "indices": len(attributes),
        "material": 0,
    }
    # The colours hold the capture's own light already.
    surface: dict[str, Any] = {"metallicFactor": 0}
    material = {
        "pbrMetallicRoughness": surface,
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
    if texture is not None:
        surface["baseColorTexture"] = {"index": 0}
        filters = {"magFilter": _LINEAR, "minFilter": _LINEAR_MIPMAPS}
        document["samplers"] = [filters | {"wrapS": _CLAMP, "wrapT": _CLAMP}]
        document["images"] = [{"bufferView": add(_jpeg(texture)), "mimeType": "image/jpeg"}]
        document["textures"] = [{"sampler": 0, "source": 0}]
    write_gltf_file(path, document, sum(map(len, blocks)), blocks)
    return []
