"""glTF: its container, as .gltf or .glb, and Gaussians in it as KHR_gaussian_splatting.

glTF has y up, so models turn half a turn about z.
"""

import base64
import dataclasses
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count, sh0_to_rgb, sh_basis
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import (
    damaged,
    parse_json,
    parsing,
    relative_name,
    require_plausible,
    whole_number,
)
from splatkit.core.transforms import (
    even_directions,
    flip_axes,
    merge,
    move,
    quaternion_product,
    transform,
)
from splatkit.formats import packing
from splatkit.formats.comments import custom_of, from_comments, to_comments
from splatkit.formats.packing import alpha_to_logit, from_array, model_bytes, scale_to_log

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
_REEXPORT = "Export it again as PLY, SPZ, or uncompressed glTF that follows the released extension"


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


def write_gltf(model: Gaussians, path: Path) -> None:
    turned = _half_turned(packing.tidy_rows(model, packing.drawable_rows(model, path)), 1)
    # Viewers without the extension draw points, whose colours glTF defines as linear.
    fallback = torch.cat([_to_linear(sh0_to_rgb(turned.sh0)), turned.opacities[:, None]], 1)
    attributes = {
        "POSITION": turned.means,
        "COLOR_0": packing.to_bytes(fallback * 255),
        _ROTATION: turned.quaternions.roll(-1, 1),
        _SCALE: turned.scales,
        _OPACITY: turned.opacities[:, None],
    } | dict(zip(_HARMONICS, [turned.sh0, *turned.sh_rest.unbind(1)], strict=False))
    views: list[dict[str, int]] = []
    accessors: list[dict[str, Any]] = []
    size = 0
    for values in attributes.values():
        kind = "SCALAR" if values.shape[1] == 1 else f"VEC{values.shape[1]}"
        accessor = {"bufferView": len(views), "count": len(values), "type": kind}
        if values.is_floating_point():
            accessors.append(accessor | {"componentType": _FLOAT})
        else:
            accessors.append(accessor | {"componentType": _UNSIGNED_BYTE, "normalized": True})
        view = {"byteOffset": size, "byteLength": values.nbytes, "target": _ARRAY_BUFFER}
        views.append({"buffer": 0} | view)
        size += values.nbytes
    accessors[0] |= {"min": turned.means.amin(0).tolist(), "max": turned.means.amax(0).tolist()}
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
    write_gltf_file(path, document, size, (v.numpy().tobytes() for v in attributes.values()))


def read_gltf(path: Path) -> Gaussians:
    with parsing(path, "glTF description"):
        file = GltfFile(path)
        placed = list(itertools.islice(_placed_primitives(file), _MOST_PRIMITIVES + 1))
        _check_primitives(file, [primitive for primitive, _ in placed])
        parts = []
        for primitive, to_world in placed:
            part = _read_primitive(file, primitive)
            if not torch.equal(to_world, torch.eye(4, dtype=torch.float64)):
                try:
                    part = transform(part, to_world)
                except InputError:
                    log.warning("%s: a node whose transform has no inverse is left out", path)
                    part = part[:0]
            parts.append(part)
        extras = file.document.get("extras")
        own = extras.get("splatkit", {}) if isinstance(extras, dict) else {}
        # glTF's y is up, and is -y after the half turn.
        attributes = custom_of(file.document) | from_comments(path, own.get("comments", []))
    model = _half_turned(merge(sorted(parts, key=lambda part: len(part) == 0)), -1)
    if any(model.offset) and "offset" in attributes:
        model = move(model, attributes.pop("offset"))
    return dataclasses.replace(model, **attributes).map_columns(Tensor.contiguous)


def _half_turned(model: Gaussians, direction: int) -> Gaussians:
    """Half a turn about z, of each Gaussian's own axes too, as splat-transform makes it."""
    turn = model.quaternions.new_tensor([0, 0, 0, direction])
    quaternions = quaternion_product(turn, model.quaternions)
    return dataclasses.replace(flip_axes(model, (-1, -1, 1)), quaternions=quaternions)


def _placed_primitives(file: GltfFile) -> Iterator[tuple[dict[str, Any], Tensor]]:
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


def _read_primitive(file: GltfFile, primitive: dict[str, Any]) -> Gaussians:
    attributes = primitive["attributes"]
    scales = file.accessor(attributes[_SCALE], 3)
    if ((scales < 0) & scales.isfinite()).float().mean() > 0.01:
        cause = f"follows the draft of {_EXTENSION} that stored logarithmic scales"
        raise InputError(file.path, cause, _REEXPORT)
    count = len(attributes.keys() & _HARMONICS)
    if count - 1 not in map(rest_count, range(MAX_SH_DEGREE + 1)):
        raise damaged(file.path, f"its {count} harmonics make no whole degree")
    sh = torch.stack([file.accessor(attributes[name], 3) for name in _HARMONICS[:count]], 1)
    if primitive["extensions"][_EXTENSION].get("colorSpace") == _LINEAR:
        log.warning("%s: its linear colours become sRGB, and so blend differently", file.path)
        sh = _refitted(sh, _to_srgb)
    model = Gaussians(
        file.accessor(attributes["POSITION"], 3),
        scale_to_log(scales),
        file.accessor(attributes[_ROTATION], 4).roll(1, 1),
        alpha_to_logit(file.accessor(attributes[_OPACITY], 1)[:, 0]),
        sh[:, 0],
        sh[:, 1:],
    )
    if "indices" in primitive:
        return model[file.accessor(primitive["indices"], 1, np.int64)[:, 0].long()]
    return model


def _refitted(sh: Tensor, recolour: Callable[[Tensor], Tensor]) -> Tensor:
    """Harmonics [N, K + 1, 3] whose colours best match `recolour` of the given ones."""
    basis = sh_basis(even_directions(48), MAX_SH_DEGREE)[:, : sh.shape[1]].float()
    fit = torch.linalg.pinv(basis)
    return torch.cat([fit @ (recolour(basis @ b + 0.5) - 0.5) for b in sh.split(BLOCK_ROWS)])


def _to_linear(srgb: Tensor) -> Tensor:
    return torch.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)


def _to_srgb(linear: Tensor) -> Tensor:
    dark = 12.92 * linear.clamp_min(0)
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, dark)
