"""Named tensors and JSON metadata in one safetensors file, with a kind, a version and a checksum.

The safetensors library reads these files. They are written here, because its writer needs all
tensors in host memory at once and refuses tensors that share storage.
"""

from __future__ import annotations

import itertools
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import safetensors

from splatkit.core.errors import InputError
from splatkit.core.files import atomic_path
from splatkit.core.lazy import torch
from splatkit.core.reading import damaged, reading

if TYPE_CHECKING:
    from torch import Tensor


_KEY = "splatkit"
_BLOCK_BYTES = 1 << 20
_LONGEST_HEADER = 1 << 20
_BFLOAT16 = np.dtype([("bfloat16", "u2")])  # Numpy has none, so its arrays only carry the bits.
_DTYPES = {"BF16": _BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}")
    for kind, sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for size in sizes
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Tensors = Mapping[str, "Tensor"]


def as_tensor(array: np.ndarray) -> Tensor:
    """On the same memory."""
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> np.ndarray:
    """On the same memory, if that is the host's."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.uint16).numpy(force=True).view(_BFLOAT16)
    return tensor.numpy(force=True)


def kind_of(path: Path) -> str | None:
    """None for a file that splatkit did not write. Reads no more than the header."""
    try:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
        return str(json.loads(json.loads(header)["__metadata__"][_KEY])["kind"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write_tensor_file(
    path: Path, kind: str, version: int, tensors: Tensors, metadata: dict[str, Any]
) -> None:
    """Store `tensors`, from any device, atomically. Equal content gives equal bytes."""
    write_tensor_parts(path, kind, version, 0, [({}, tensors)], metadata)


def write_tensor_parts(
    path: Path,
    kind: str,
    version: int,
    rows: int,
    parts: Iterable[tuple[Tensors, Tensors]],
    metadata: dict[str, Any],
) -> None:
    """`write_tensor_file` for tensors of `rows` rows that are never in memory at once.

    Each of one or more parts is a pair: the next rows of those tensors, and the tensors that are
    stored whole, which are taken from the first part.
    """
    # The round trip gives the metadata the form that a reader sees: lists, and keys as text.
    content = {"kind": kind, "version": version, "metadata": json.loads(json.dumps(metadata))}
    description = json.dumps(content, sort_keys=True)
    parts = iter(parts)
    first, whole = next(parts)
    shapes = {name: (rows, *tensor.shape[1:]) for name, tensor in first.items()}
    table = _table(
        {
            name: _without_data(shapes.get(name, tensor.shape), _array_type(tensor))
            for name, tensor in {**first, **whole}.items()
        }
    )
    with atomic_path(path) as partial, partial.open("w+b") as file:
        start = file.write(_header(description, table, 0))
        reached = {name: entry["data_offsets"][0] for name, entry in table.items()}
        for part in itertools.chain([{**first, **whole}], (part for part, _ in parts)):
            for name in sorted(part, key=reached.__getitem__):
                file.seek(start + reached[name])
                reached[name] += sum(map(file.write, _blocks(part[name])))
        if any(reached[name] != entry["data_offsets"][1] for name, entry in table.items()):
            raise ValueError(f"the parts of {path} do not hold {rows} rows")
        checksum = _file_checksum(file, start, _layout_checksum(description, table))
        file.seek(0)
        file.write(_header(description, table, checksum))


class TensorFile:
    """A checked file, whose tensors are read a range of rows at a time. Close it after use.

    Attributes:
        shapes: for each name in sorted order, an array without data of its shape and type.
    """

    def __init__(self, path: Path, kind: str, newest_version: int) -> None:
        self.path = path
        with reading(path), ExitStack() as stack:
            self._file = stack.enter_context(path.open("rb"))
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    notes = file.metadata() or {}
                    content = _content(path, notes, kind, newest_version)
                    self.shapes = {
                        name: _stored_shape(path, file.get_slice(name))
                        for name in sorted(file.keys())
                    }
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise damaged(path, f"it is not a whole safetensors file ({error})") from error
            self.metadata: dict[str, Any] = content["metadata"]
            self.version: int = content["version"]
            self._table = _table(self.shapes)
            self._start = 8 + int.from_bytes(self._file.read(8), "little")
            layout = _layout_checksum(notes[_KEY], self._table)
            if notes.get("crc32") != f"{_file_checksum(self._file, self._start, layout):08x}":
                raise damaged(path, "its checksum does not match its content")
            stack.pop_all()

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """A tensor on the CPU, or some consecutive rows of it."""
        return as_tensor(self.read_array(name, rows))

    def read_array(self, name: str, rows: slice | None = None) -> np.ndarray:
        shape, skipped = self.shapes[name], 0
        if rows is not None:
            shape, skipped = shape[rows], shape[: rows.start or 0].nbytes
        with reading(self.path):
            array = np.empty(shape.shape, shape.dtype)
            self._file.seek(self._start + self._table[name]["data_offsets"][0] + skipped)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def close(self) -> None:
        self._file.close()


def read_tensor_file(
    path: Path, kind: str, newest_version: int
) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """The tensors (on the CPU, sorted by name), the metadata and the version of a file."""
    with closing(TensorFile(path, kind, newest_version)) as file:
        return {name: file.read(name) for name in file.shapes}, file.metadata, file.version


def _without_data(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.empty((), dtype), shape)


def _array_type(tensor: Tensor) -> np.dtype:
    return as_array(torch.empty(0, dtype=tensor.dtype)).dtype


def _stored_shape(path: Path, stored: Any) -> np.ndarray:
    try:
        return _without_data(stored.get_shape(), _DTYPES[stored.get_dtype()])
    except (KeyError, ValueError):
        raise damaged(path, "a tensor has an unknown type, or no possible shape") from None


def _file_checksum(file: BinaryIO, start: int, checksum: int) -> int:
    file.seek(start)
    while block := file.read(_BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _content(path: Path, notes: dict[str, str], kind: str, newest_version: int) -> dict[str, Any]:
    remedy = f"Pass a {kind} file that splatkit wrote"
    if _KEY not in notes:
        raise InputError(path, "is a safetensors file from another program", remedy)
    try:
        content = json.loads(notes[_KEY])
        found_kind, version, _ = content["kind"], content["version"], content["metadata"]
        is_newer = version > newest_version
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, "its description cannot be parsed") from error
    if found_kind != kind:
        raise InputError(path, f"holds a {found_kind}, not a {kind}", remedy)
    if is_newer:
        cause = f"is a version {version} {kind}, and this splatkit reads up to {newest_version}"
        raise InputError(path, cause, "Upgrade splatkit")
    return content


def _table(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each tensor's header entry, in file order. The widest types come first, so all align."""
    table, start = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        tensor = tensors[name]
        table[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, start + tensor.nbytes],
        }
        start += tensor.nbytes
    return table


def _layout_checksum(description: str, table: dict[str, Any]) -> int:
    return zlib.crc32((description + json.dumps(table)).encode())


def _header(description: str, table: dict[str, Any], checksum: int) -> bytes:
    notes = {_KEY: description, "crc32": f"{checksum:08x}"}
    text = json.dumps({"__metadata__": notes} | table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _blocks(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order, a bounded number at a time."""
    if tensor.numel() == 0:
        return
    rows = torch.atleast_1d(tensor.detach())
    for block in rows.split(max(1, 16 * _BLOCK_BYTES // rows[0].nbytes)):
        flat = block.cpu().contiguous().as_strided((block.numel(),), (1,))
        yield flat.view(torch.uint8).numpy().data
