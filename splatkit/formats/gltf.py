"""glTF: its container, as .gltf or .glb, and Gaussians in it as KHR_gaussian_splatting.

glTF has y up, so models turn half a turn about z.
"""

from __future__ import annotations

import base64
import dataclasses
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from splatkit.core.columns import Columns, StoredModel
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count, sh0_to_rgb, sh_basis
from splatkit.core.lazy import torch
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import (
    damaged,
    parse_json,
    parsing,
    relative_name,
    require_plausible,
    whole_number,
)
from splatkit.formats import packing
from splatkit.formats.comments import custom_of, from_comments, to_comments
from splatkit.formats.packing import (
    alpha_to_logit,
    as_gaussians,
    as_stored,
    model_bytes,
    scale_to_log,
)

if TYPE_CHECKING:
    from splatkit.core.gaussians import Gaussians


GLB_MAGIC = b"glTF"
COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4}
_HEADER, _CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")
_EXTENSION = "KHR_gaussian_splatting"
_ROTATION, _SCALE, _OPACITY = (f"{_EXTENSION}:{name}" for name in ("ROTATION", "SCALE", "OPACITY"))
_HARMONICS = [
    f"{_EXTENSION}:SH_DEGREE_{degree}_COEF_{index}"
    for degree in range(MAX_SH_DEGREE + 1)
    for index in range(2 * degree + 1)
]
_SRGB, _LINEAR = "srgb_rec709_display", "lin_rec709_display"
_POINTS, _ARRAY_BUFFER, _UNSIGNED_BYTE, _FLOAT = 0, 34962, 5121, 5126
_MOST_PRIMITIVES = 100_000  # Nodes times primitives: a small file can ask for billions.
_CACHED_ROWS = 1 << 12
_REEXPORT = "Export it again as PLY, SPZ, or uncompressed glTF that follows the released extension"


class GltfFile:
    """A glTF file held in memory. Use it inside `parsing`: its JSON is taken at its word."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, memoryview] = {}
        # Numpy asks for large pages, which are much cheaper to fill than those of `bytes`.
        whole = np.fromfile(path, np.uint8).data.toreadonly()
        if whole[:4] == GLB_MAGIC:
            chunks = _glb_chunks(path, whole)
            content = bytes(chunks[b"JSON"]).rstrip(b"\0")
            self._binary_chunk = chunks.get(b"BIN\0", memoryview(b""))
        else:
            content, self._binary_chunk = bytes(whole), memoryview(b"")
        self.document = parse_json(content)

    def item(self, kind: str, index: Any) -> dict[str, Any]:
        return self.document[kind][whole_number(index)]

    def stored_size(self) -> int:
        """The bytes that the buffers really hold."""
        return sum(len(self._buffer(index)) for index in range(len(self.document["buffers"])))

    def accessor(self, index: Any, width: int, dtype: type = np.float32) -> np.ndarray:
        """An accessor's values [count, width], with normalisation and sparse changes applied.

        They may be a view of the file.
        """
        accessor = self.item("accessors", index)
        if WIDTHS[accessor["type"]] != width:
            raise ValueError(f"accessor {index} is a {accessor['type']}")
        stored = np.dtype(COMPONENT_TYPES[accessor["componentType"]])
        shape = (whole_number(accessor["count"]), width)
        if "bufferView" in accessor:
            values: np.ndarray = self._array(accessor, shape, stored).astype(
                dtype, copy="sparse" in accessor
            )
        else:
            values = np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            count = whole_number(sparse["count"])
            index_type = np.dtype(COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = self._array(sparse["indices"], (count, 1), index_type).astype(np.int64)
            changes = self._array(sparse["values"], (count, width), stored)
            values[rows[:, 0]] = changes
        if accessor.get("normalized") and stored.kind != "f":
            values = (values / np.iinfo(stored).max).clip(min=-1)
        return values

    def placed_meshes(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Each mesh of the default scene, with its float64 4x4 transform to the world."""
        identity = np.eye(4)
        nodes = self.document.get("nodes", [])
        if not nodes:
            yield from ((mesh, identity) for mesh in self.document.get("meshes", []))
            return
        if self.document.get("scenes"):
            roots = self.item("scenes", self.document.get("scene", 0)).get("nodes", [])
        else:
            children = {child for node in nodes for child in node.get("children", [])}
            roots = [index for index in range(len(nodes)) if index not in children]
        pending, seen = [(index, identity) for index in reversed(roots)], set()
        while pending:
            index, parent = pending.pop()
            if index in seen:
                raise ValueError(f"node {index} has two parents or is its own ancestor")
            seen.add(index)
            node = self.item("nodes", index)
            to_world = parent @ _local_transform(node)
            if "mesh" in node:
                yield self.item("meshes", node["mesh"]), to_world
            pending += [(child, to_world) for child in reversed(node.get("children", []))]

    def _array(self, source: dict[str, Any], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        view = self.item("bufferViews", source["bufferView"])
        start, length = whole_number(view.get("byteOffset", 0)), whole_number(view["byteLength"])
        data = self._buffer(whole_number(view["buffer"]))[start : start + length]
        row_size, offset = shape[1] * dtype.itemsize, whole_number(source.get("byteOffset", 0))
        stride = whole_number(view.get("byteStride") or row_size)
        if stride < row_size or offset + (shape[0] - 1) * stride + row_size > len(data):
            raise damaged(self.path, f"it declares {shape[0]:,} rows in {len(data):,} bytes")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))

    def _buffer(self, index: int) -> memoryview:
        if index not in self._buffers:
            uri = self.item("buffers", index).get("uri")
            if uri is None:
                self._buffers[index] = self._binary_chunk
            elif uri.startswith("data:"):
                self._buffers[index] = memoryview(base64.b64decode(uri.partition(",")[2]))
            else:
                beside = self.path.parent / relative_name(self.path, unquote(uri))
                self._buffers[index] = memoryview(beside.read_bytes())
        return self._buffers[index]


def write_gltf_file(
    path: Path, document: dict[str, Any], size: int, blocks: Iterable[bytes]
) -> None:
    """Write a document whose one buffer is `size` bytes, a multiple of 4. A .gltf embeds it."""
    buffer: dict[str, Any] = {"byteLength": size}
    is_binary = path.suffix.lower() == ".glb"
    if not is_binary:
        encoded = base64.b64encode(b"".join(blocks)).decode()
        buffer["uri"] = f"data:application/octet-stream;base64,{encoded}"
    text = json.dumps(document | {"buffers": [buffer]}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    total = _HEADER.size + 2 * _CHUNK.size + len(text) + size
    if is_binary and total >= 2**32:
        cause = f"would take {total / 1e9:.1f} GB, and GLB ends at 4.29 GB"
        raise InputError(path, cause, "Lower the SH degree, keep fewer Gaussians, or write .ply")
    with atomic_path(path) as partial, partial.open("wb") as file:
        if is_binary:
            file.write(_HEADER.pack(GLB_MAGIC, 2, total) + _CHUNK.pack(len(text), b"JSON"))
            file.write(text + _CHUNK.pack(size, b"BIN\0"))
            file.writelines(blocks)
        else:
            file.write(text)


def _glb_chunks(path: Path, content: memoryview) -> dict[bytes, memoryview]:
    _, version, total = _HEADER.unpack_from(content)
    if version != 2:
        raise InputError(path, f"is a version {version} GLB", "Export it as glTF 2.0")
    if total > len(content):
        raise damaged(path, f"it has {len(content):,} of its {total:,} bytes")
    chunks: dict[bytes, memoryview] = {}
    position = _HEADER.size
    while position < total and len(chunks) < 2:
        size, kind = _CHUNK.unpack_from(content, position)
        position += _CHUNK.size + size
        if position > total or kind in chunks:
            raise damaged(path, "its chunks do not add up")
        chunks[kind] = content[position - size : position]
    return chunks


def _local_transform(node: dict[str, Any]) -> np.ndarray:
    def numbers(name: str, default: list[int]) -> np.ndarray:
        values = np.array(node.get(name, default), np.float64).reshape(len(default))
        if not np.isfinite(values).all():
            raise ValueError(f"a node's {name} is not finite")
        return values

    if "matrix" in node:
        return numbers("matrix", [0] * 16).reshape(4, 4).T
    rotation = quaternion_to_matrix(np.roll(numbers("rotation", [0, 0, 0, 1]), 1))
    matrix = np.eye(4)
    matrix[:3, :3] = rotation * numbers("scale", [1, 1, 1])
    matrix[:3, 3] = numbers("translation", [0, 0, 0])
    return matrix


def write_gltf(model: Gaussians, path: Path) -> None:
    tidy = packing.tidy_rows(model, packing.drawable_rows(model, path))
    turned, opacities = _half_turned(as_stored(tidy), 1), tidy.opacities[:, None].numpy()
    # Viewers without the extension draw points, whose colours glTF defines as linear.
    fallback = np.hstack([_to_linear(sh0_to_rgb(turned.sh0)), opacities])
    attributes = {
        "POSITION": turned.means,
        "COLOR_0": packing.to_bytes(torch.from_numpy(fallback * 255)).numpy(),
        _ROTATION: np.roll(turned.quaternions, -1, 1),
        _SCALE: tidy.scales.numpy(),
        _OPACITY: opacities,
    } | dict(zip(_HARMONICS, [turned.sh0, *turned.sh_rest.swapaxes(0, 1)], strict=False))
    views: list[dict[str, int]] = []
    accessors: list[dict[str, Any]] = []
    size = 0
    for values in attributes.values():
        kind = "SCALAR" if values.shape[1] == 1 else f"VEC{values.shape[1]}"
        accessor = {"bufferView": len(views), "count": len(values), "type": kind}
        if values.dtype.kind == "f":
            accessors.append(accessor | {"componentType": _FLOAT})
        else:
            accessors.append(accessor | {"componentType": _UNSIGNED_BYTE, "normalized": True})
        view = {"byteOffset": size, "byteLength": values.nbytes, "target": _ARRAY_BUFFER}
        views.append({"buffer": 0} | view)
        size += values.nbytes
    accessors[0] |= {"min": turned.means.min(0).tolist(), "max": turned.means.max(0).tolist()}
    primitive = {
        "attributes": {name: index for index, name in enumerate(attributes)},
        "mode": _POINTS,
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": _SRGB}},
    }
    document = {
        "asset": {"version": "2.0", "generator": "splatkit"},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
    }
    # An offset could be the node's translation, but splat-transform refuses node transforms.
    if comments := to_comments(model):
        document["extras"] = {"splatkit": {"comments": comments}}
    write_gltf_file(path, document, size, map(_bytes_of, attributes.values()))


def _bytes_of(values: np.ndarray) -> bytes:
    """Whole rows are gathered, which is several times as fast as their numbers one by one."""
    return values.view(f"V{values[0].nbytes}").tobytes()


def read_gltf(path: Path) -> StoredModel:
    with parsing(path, "glTF description"):
        file = GltfFile(path)
        placed = list(itertools.islice(_placed_primitives(file), _MOST_PRIMITIVES + 1))
        _check_primitives(file, [primitive for primitive, _ in placed])
        parts = [(_read_primitive(file, primitive), to_world) for primitive, to_world in placed]
        extras = file.document.get("extras")
        own = extras.get("splatkit", {}) if isinstance(extras, dict) else {}
        # glTF's y is up, and is -y after the half turn.
        attributes = custom_of(file.document) | from_comments(path, own.get("comments", []))
    if len(parts) == 1 and np.array_equal(parts[0][1], np.eye(4)):
        model = _half_turned(parts[0][0], -1)
    else:
        model = _assembled(path, parts, attributes)
    return dataclasses.replace(model, **attributes).map_columns(_owned)


def _owned(column: np.ndarray) -> np.ndarray:
    return np.require(column, requirements=["C_CONTIGUOUS", "WRITEABLE"])


def _assembled(
    path: Path, parts: list[tuple[StoredModel, np.ndarray]], attributes: dict[str, Any]
) -> StoredModel:
    """Parts where their nodes put them. An offset of their own takes up that in `attributes`."""
    from splatkit.core.transforms import merge, move, transform

    placed = []
    for stored, to_world in parts:
        part = as_gaussians(stored.map_columns(_owned))
        try:
            placed.append(
                part if np.array_equal(to_world, np.eye(4)) else transform(part, to_world)
            )
        except InputError:
            log.warning("%s: a node whose transform has no inverse is left out", path)
            placed.append(part[:0])
    model = _half_turned(as_stored(merge(sorted(placed, key=lambda part: len(part) == 0))), -1)
    if any(model.offset) and "offset" in attributes:
        model = as_stored(move(as_gaussians(model), attributes.pop("offset")))
    return model


def _half_turned(model: StoredModel, direction: int) -> StoredModel:
    """Half a turn about z, of each Gaussian's own axes too, as splat-transform makes it.

    It negates the harmonics of odd order, which are every other one. The model is changed in place.
    """
    model.means = model.means * np.array([-1, -1, 1], np.float32)
    signs = np.ones(model.sh_rest.shape[1:], np.float32)
    signs[::2] = -1
    model.sh_rest *= signs
    model.quaternions = model.quaternions[:, ::-1] * packing.floats(
        direction * np.array([-1, -1, 1, 1])
    )
    x, y, z = model.offset
    model.offset = (0.0 - x, 0.0 - y, z)
    return model


def _placed_primitives(file: GltfFile) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    for mesh, to_world in file.placed_meshes():
        for primitive in mesh["primitives"]:
            if _EXTENSION in primitive.get("extensions", {}):
                yield primitive, to_world


def _check_primitives(file: GltfFile, primitives: list[dict[str, Any]]) -> None:
    """Refuse, by name, what is not the released extension, and counts that cannot be true."""
    for name in file.document.get("extensionsUsed", []):
        if "spz" in name:
            raise InputError(file.path, f"uses the draft extension {name}", _REEXPORT)
    for name in file.document.get("extensionsRequired", []):
        if "compression" in name:
            raise InputError(file.path, f"is compressed with {name}", _REEXPORT)
    if not primitives:
        cause = f"is a glTF scene with no Gaussian splats ({_EXTENSION})"
        raise InputError(file.path, cause, "Pass a splat model; meshes cannot be loaded as one")
    if len(primitives) > _MOST_PRIMITIVES:
        cause = f"places more than {_MOST_PRIMITIVES:,} sets of Gaussians"
        raise InputError(file.path, cause, "Export it again with its meshes joined")
    total = size = 0
    for primitive in primitives:
        attributes = primitive["attributes"]
        if not {_ROTATION, _SCALE, _OPACITY, _HARMONICS[0]} <= attributes.keys():
            raise InputError(file.path, f"follows an early draft of {_EXTENSION}", _REEXPORT)
        if (kernel := primitive["extensions"][_EXTENSION].get("kernel", "ellipse")) != "ellipse":
            raise InputError(file.path, f"uses the splat kernel {kernel!r}", _REEXPORT)
        counts = {whole_number(file.item("accessors", i)["count"]) for i in attributes.values()}
        if len(counts) > 1:
            raise damaged(file.path, "its attributes disagree on the number of Gaussians")
        if "indices" in primitive:
            counts.add(whole_number(file.item("accessors", primitive["indices"])["count"]))
        total += max(counts)
        size += model_bytes(max(counts), len(attributes.keys() & _HARMONICS[1:]))
    require_plausible(file.path, total, size, file.stored_size())


def _read_primitive(file: GltfFile, primitive: dict[str, Any]) -> StoredModel:
    attributes = primitive["attributes"]
    scales = file.accessor(attributes[_SCALE], 3)
    if ((scales < 0) & np.isfinite(scales)).sum() > 0.01 * scales.size:
        cause = f"follows the draft of {_EXTENSION} that stored logarithmic scales"
        raise InputError(file.path, cause, _REEXPORT)
    count = len(attributes.keys() & _HARMONICS)
    if count - 1 not in map(rest_count, range(MAX_SH_DEGREE + 1)):
        raise damaged(file.path, f"its {count} harmonics make no whole degree")
    sh0, *rest = (file.accessor(attributes[name], 3) for name in _HARMONICS[:count])
    sh_rest = np.empty((len(sh0), count - 1, 3), np.float32)
    for start in range(0, len(sh0), _CACHED_ROWS):
        rows = slice(start, start + _CACHED_ROWS)
        for index, coefficient in enumerate(rest):
            sh_rest[rows].view("V12")[:, index] = coefficient[rows].view("V12")  # See `_bytes_of`.
    if primitive["extensions"][_EXTENSION].get("colorSpace") == _LINEAR:
        log.warning("%s: its linear colours become sRGB, and so blend differently", file.path)
        sh = _refitted(np.hstack([sh0[:, None], sh_rest]), _to_srgb)
        sh0, sh_rest = sh[:, 0], sh[:, 1:]
    model = Columns(
        file.accessor(attributes["POSITION"], 3),
        scale_to_log(scales),
        np.roll(file.accessor(attributes[_ROTATION], 4), 1, 1),
        alpha_to_logit(file.accessor(attributes[_OPACITY], 1)[:, 0]),
        sh0,
        sh_rest,
    )
    if "indices" in primitive:
        return model[file.accessor(primitive["indices"], 1, np.int64)[:, 0].astype(np.int64)]
    return model


def _refitted(sh: np.ndarray, recolour: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Harmonics [N, K + 1, 3] whose colours best match `recolour` of the given ones."""
    from splatkit.core.transforms import even_directions

    basis = sh_basis(even_directions(48), MAX_SH_DEGREE)[:, : sh.shape[1]].float().numpy()
    fit, blocks = np.linalg.pinv(basis), np.split(sh, range(BLOCK_ROWS, len(sh), BLOCK_ROWS))
    return np.concatenate([fit @ (recolour(basis @ block + 0.5) - 0.5) for block in blocks])


def _to_linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb > 0.04045, ((srgb.clip(min=0) + 0.055) / 1.055) ** 2.4, srgb / 12.92)


def _to_srgb(linear: np.ndarray) -> np.ndarray:
    dark = 12.92 * linear.clip(min=0)
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, dark)
