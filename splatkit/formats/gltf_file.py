"""The glTF container, as .glb or .gltf: its JSON document, accessors and node hierarchy."""

import base64
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.files import atomic_path
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.reading import damaged, parse_json, relative_name, whole_number
from splatkit.formats.packing import from_array

GLB_MAGIC = b"glTF"
COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4}
_HEADER, _CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")


class GltfFile:
    """A glTF file held in memory. Use it inside `parsing`: its JSON is taken at its word."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, memoryview] = {}
        content = path.read_bytes()
        if content.startswith(GLB_MAGIC):
            chunks = _glb_chunks(path, memoryview(content))
            content = bytes(chunks[b"JSON"]).rstrip(b"\0")
            self._binary_chunk = chunks.get(b"BIN\0", memoryview(b""))
        else:
            self._binary_chunk = memoryview(b"")
        self.document = parse_json(content)

    def item(self, kind: str, index: Any) -> dict[str, Any]:
        return self.document[kind][whole_number(index)]

    def stored_size(self) -> int:
        """The bytes that the buffers really hold."""
        return sum(len(self._buffer(index)) for index in range(len(self.document["buffers"])))

    def accessor(self, index: Any, width: int, dtype: type = np.float32) -> Tensor:
        """An accessor's values [count, width], with normalisation and sparse changes applied."""
        accessor = self.item("accessors", index)
        if WIDTHS[accessor["type"]] != width:
            raise ValueError(f"accessor {index} is a {accessor['type']}")
        stored = np.dtype(COMPONENT_TYPES[accessor["componentType"]])
        shape = (whole_number(accessor["count"]), width)
        if "bufferView" in accessor:
            values = from_array(self._array(accessor, shape, stored), dtype)
        else:
            values = torch.from_numpy(np.zeros(shape, dtype))
        if sparse := accessor.get("sparse"):
            count = whole_number(sparse["count"])
            index_type = np.dtype(COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = from_array(self._array(sparse["indices"], (count, 1), index_type), np.int64)
            changes = self._array(sparse["values"], (count, width), stored)
            values[rows[:, 0]] = from_array(changes, dtype)
        if accessor.get("normalized") and stored.kind != "f":
            values = (values / np.iinfo(stored).max).clamp_min(-1)
        return values

    def placed_meshes(self) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Each mesh of the default scene, with its float64 4x4 transform to the world."""
        identity = torch.eye(4, dtype=torch.float64)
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


def _local_transform(node: dict[str, Any]) -> Tensor:
    def numbers(name: str, default: list[int]) -> Tensor:
        values = np.array(node.get(name, default), np.float64).reshape(len(default))
        if not np.isfinite(values).all():
            raise ValueError(f"a node's {name} is not finite")
        return torch.from_numpy(values)

    if "matrix" in node:
        return numbers("matrix", [0] * 16).view(4, 4).T
    rotation = quaternion_to_matrix(numbers("rotation", [0, 0, 0, 1]).roll(1))
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] = rotation * numbers("scale", [1, 1, 1])
    matrix[:3, 3] = numbers("translation", [0, 0, 0])
    return matrix
