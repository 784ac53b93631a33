"""Niantic's SPZ, versions 2 to 4: a header, six fixed-point columns and extension records.

Versions up to 3 are one gzip stream. Version 4 has a plain header and one zstd frame per array.
The comments go in gzip's own header, since older readers refuse any byte after the arrays, and in
version 4 in an extension record. Release 0.1 wrote that record in every version.
"""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.geometry import morton_order
from splatkit.core.harmonics import rest_count
from splatkit.core.lazy import torch
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import damaged, parsing, require_plausible
from splatkit.formats import packing
from splatkit.formats.comments import SEEN, from_comments, to_comments
from splatkit.formats.packing import alpha_to_logit, empty_model, fill_rows, floats, model_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.gaussians import Gaussians


VERSIONS = (2, 3, 4)
_MAGIC, _GZIP_MAGIC = b"NGSP", b"\x1f\x8b\x08"
_GZIP_FLAGS, _GZIP_HEADER_BYTES, _HAS_COMMENT = 3, 10, 16  # RFC 1952.
# Python's gzip, through which release 0.1 wrote, names no time and no system.
_OWN_GZIP_HEADER = _GZIP_MAGIC + bytes(6) + b"\xff"
_HEADER = struct.Struct("<4sIIBBBB")
_TABLE_OFFSET, _RECORD = struct.Struct("<I12x"), struct.Struct("<II")
_ANTIALIASED, _HAS_EXTENSIONS = 1, 2
_EXTENSIONS_LIMIT, _COMMENTS_LIMIT = 1 << 24, 1 << 22
_BLOCK_BYTES = 1 << 22
_AXES_EXTENSION, _COMMENTS_EXTENSION = 0xADBE0003, 0x534B0001
_LARGEST_POSITION = 2**23 - 1
_USUAL_FRACTIONAL_BITS, _MOST_FRACTIONAL_BITS = 12, 30
_COLOUR_GAIN = 0.15
_ROTATION_BITS = (2, 10, 10, 10)
# Harmonics are stored as multiples of this many 128ths, which the compressor turns into size.
_SH_STEP = 8


@dataclass
class SpzContent:
    """`arrays` are uint8 [N, width]: positions, alphas, colours, scales, rotations, harmonics."""

    version: int
    sh_degree: int
    fractional_bits: int
    antialiased: bool
    arrays: list[np.ndarray]
    extensions: dict[int, bytes]
    comments: bytes = b""
    is_own: bool = False  # splatkit wrote it.


def looks_like_spz(start: bytes) -> bool:
    if start.startswith(_GZIP_MAGIC):
        if len(_gzip_comment(start)) > len(start) // 2:  # Many labels make it that long.
            return True
        try:
            start = zlib.decompressobj(wbits=31).decompress(start, len(_MAGIC))
        except zlib.error:
            return False
    return start.startswith(_MAGIC)


def write_spz_file(path: Path, content: SpzContent) -> None:
    arrays = [array.reshape(-1).data for array in content.arrays if array.size]
    extensions = dict(content.extensions)
    if content.comments and content.version == 4:
        extensions[_COMMENTS_EXTENSION] = content.comments
    records = b"".join(_RECORD.pack(kind, len(data)) + data for kind, data in extensions.items())
    header = _HEADER.pack(
        *(_MAGIC, content.version, len(content.arrays[0]), content.sh_degree),
        content.fractional_bits,
        _ANTIALIASED * content.antialiased + _HAS_EXTENSIONS * bool(records),
        len(arrays) if content.version == 4 else 0,
    )
    with atomic_path(path) as partial, partial.open("wb") as file:
        if content.version < 4:
            _write_gzip(file, [header, *arrays, records], content.comments)
            return
        import zstandard

        compressor = zstandard.ZstdCompressor(level=12, write_checksum=True)
        frames = [compressor.compress(array) for array in arrays]
        table_offset = _TABLE_OFFSET.pack(_HEADER.size + _TABLE_OFFSET.size + len(records))
        table = [struct.pack("<QQ", len(f), len(a)) for f, a in zip(frames, arrays, strict=True)]
        file.writelines([header, table_offset, records, *table, *frames])


def _write_gzip(file: BinaryIO, parts: list[bytes | memoryview], comment: bytes) -> None:
    """Python's gzip module writes no comment."""
    from zlib_ng import zlib_ng

    compressor = zlib_ng.compressobj(5, wbits=31)  # As small as zlib's 6, four times as fast.
    start = bytearray(compressor.flush(zlib.Z_SYNC_FLUSH))
    if comment:
        start[_GZIP_FLAGS] = _HAS_COMMENT
        start[_GZIP_HEADER_BYTES:_GZIP_HEADER_BYTES] = comment + b"\0"
    file.write(start)
    file.writelines(map(compressor.compress, parts))
    file.write(compressor.flush())


def _gzip_comment(start: bytes) -> bytes:
    has_one = start.startswith(_GZIP_MAGIC + bytes([_HAS_COMMENT]))
    return start[_GZIP_HEADER_BYTES:].partition(b"\0")[0] if has_one else b""


def read_spz_file(path: Path) -> SpzContent:
    import zstandard
    from zlib_ng import gzip_ng, zlib_ng

    with path.open("rb") as file, parsing(path, "layout"):
        start = file.read(_COMMENTS_LIMIT)
        is_gzip = start.startswith(_GZIP_MAGIC)
        file.seek(0)
        try:
            content = _read_content(path, gzip_ng.GzipNGFile(fileobj=file) if is_gzip else file)
        except (EOFError, gzip.BadGzipFile, zstandard.ZstdError, zlib_ng.error) as error:  # type: ignore[misc]
            raise damaged(path, f"it cannot be decompressed ({error})") from error
    content.comments = content.extensions.pop(_COMMENTS_EXTENSION, _gzip_comment(start))
    content.is_own = bool(content.comments) or start.startswith(_OWN_GZIP_HEADER)
    return content


def _read_content(path: Path, stream: BinaryIO | gzip.GzipFile) -> SpzContent:
    _, version, count, degree, bits, flags, _ = _HEADER.unpack(stream.read(_HEADER.size))
    if version not in VERSIONS:
        remedy = "Export it as SPZ 2, 3 or 4, or as PLY"
        raise InputError(path, f"is SPZ version {version}, which splatkit does not read", remedy)
    if degree > 4:
        raise damaged(path, f"it declares SH degree {degree}")
    require_plausible(path, count, model_bytes(count, rest_count(degree)), path.stat().st_size)
    widths = [9, 1, 3, 3, 3 if version == 2 else 4, 3 * rest_count(degree)]
    sizes = [count * width for width in widths]
    if version == 4:
        (table_offset,) = _TABLE_OFFSET.unpack(stream.read(_TABLE_OFFSET.size))
        records = _take(path, stream, min(table_offset - stream.tell(), _EXTENSIONS_LIMIT))
        contents = _read_frames(path, stream, sizes)
    else:
        contents = [_take(path, stream, size) for size in sizes]
        records = bytearray(stream.read(_EXTENSIONS_LIMIT + 1))  # The end holds gzip's checksum.
        if len(records) > (_EXTENSIONS_LIMIT if flags & _HAS_EXTENSIONS else 0):
            raise damaged(path, f"it holds more than the {count:,} Gaussians that it declares")
    arrays = [
        np.frombuffer(data, np.uint8).reshape(count, width)
        for data, width in zip(contents, widths, strict=True)
    ]
    extensions = _parse_records(records) if flags & _HAS_EXTENSIONS else {}
    return SpzContent(version, degree, bits, bool(flags & _ANTIALIASED), arrays, extensions)


def _read_frames(path: Path, stream: BinaryIO | gzip.GzipFile, sizes: list[int]) -> list[bytearray]:
    import zstandard

    table = [struct.unpack("<QQ", stream.read(16)) if size else (0, 0) for size in sizes]
    if [raw for _, raw in table] != sizes:
        raise damaged(path, "its arrays do not match its number of Gaussians")
    if sum(packed for packed, _ in table) > path.stat().st_size - stream.tell():
        raise damaged(path, "it ends early")
    contents = []
    for packed, size in table:
        with zstandard.ZstdDecompressor().stream_reader(stream.read(packed)) as frame:
            contents.append(_take(path, frame, size))
            if frame.read(1):
                raise damaged(path, "an array is longer than declared")
    return contents


def _take(path: Path, stream: BinaryIO | gzip.GzipFile, size: int) -> bytearray:
    """Exactly `size` bytes. Memory grows with the bytes that exist, not with those claimed."""
    data = bytearray()
    while len(data) < size:
        if not (block := stream.read(min(size - len(data), _BLOCK_BYTES))):
            raise damaged(path, "it ends early")
        data += block
    return data


def _parse_records(records: bytearray) -> dict[int, bytes]:
    extensions, position = {}, 0
    while position < len(records):
        kind, size = _RECORD.unpack_from(records, position)
        position += _RECORD.size + size
        if position > len(records):
            raise ValueError("an extension is cut short")
        extensions[kind] = bytes(records[position - size : position])
    return extensions


def write_spz(model: Gaussians, path: Path, version: int = 3) -> None:
    """Version 3 opens in the most viewers, 4 is smaller, and 2 has coarser rotations."""
    if version not in VERSIONS:
        raise InputError("SPZ version", f"is {version}", "Choose 2, 3 or 4")
    rows = packing.drawable_rows(model, path)
    means = model.means.detach().cpu()[rows].double()
    reach = means.abs().amax(1)
    bits = _fractional_bits(reach, model.log_scales.detach().cpu()[rows].amax(1))
    fits = reach * 2**bits <= _LARGEST_POSITION
    if not fits.any():
        raise InputError(path, "cannot hold positions this large", "Move the model to the origin")
    if not fits.all():
        message = "%s: %d Gaussians lie too far out for this format and are left out"
        log.warning(message, path, int((~fits).sum()))
    rows = rows[fits][morton_order(means[fits])]
    blocks, faults = [], np.zeros(4, np.int64)
    for block_rows in rows.split(BLOCK_ROWS):
        block = packing.tidy_rows(model, block_rows)
        blocks.append(_encode(block, bits, version))
        faults += (
            # Flat Gaussians lose nothing visible when only their thin axes are clipped.
            packing.count_outside(block.log_scales.amax(1), -10, 6),
            packing.count_outside(block.sh0, -0.5 / _COLOUR_GAIN, 0.5 / _COLOUR_GAIN),
            packing.count_outside(block.sh_rest, -1, 1),
            packing.count_displaced(block, (block.means * 2**bits).round() / 2**bits),
        )
    comments = [line for line in to_comments(model) if not line.startswith("SplatRenderMode")]
    # Other readers warn of an unknown extension, which the record of photos alone is not worth.
    is_needed = version < 4 or not all(line.startswith(SEEN) for line in comments)
    text = "\n".join(comments).encode() if is_needed else b""
    arrays = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
    content = SpzContent(version, model.sh_degree, bits, model.antialiased, arrays, {}, text)
    write_spz_file(path, content)
    size, colour, harmonics, displaced = faults.tolist()
    packing.warn_clipped(path, len(rows), size=size, colour=colour, harmonics=harmonics)
    packing.warn_displaced(path, len(rows), displaced)


def read_spz(path: Path) -> StoredModel:
    content = read_spz_file(path)
    comments = content.comments.decode(errors="replace").splitlines()
    attributes = from_comments(path, comments) | {"antialiased": content.antialiased}
    count, rest = len(content.arrays[0]), rest_count(content.sh_degree)
    model = empty_model(path, count, rest, **attributes)
    for start in range(0, count, BLOCK_ROWS):
        positions, alphas, colours, scales, rotations, harmonics = (
            array[start : start + BLOCK_ROWS] for array in content.arrays
        )
        low, middle, high = floats(positions).reshape(-1, 3, 3).transpose(2, 0, 1)
        fixed = low + 2**8 * middle + 2**16 * (high - 256 * floats(high > 127))
        fill_rows(
            model,
            start,
            means=fixed * 2.0**-content.fractional_bits,
            log_scales=floats(scales) / 16 - 10,
            quaternions=np.roll(_decode_rotations(rotations), 1, 1),
            opacity_logits=alpha_to_logit(floats(alphas[:, 0]) / 255),
            sh0=(floats(colours) / 255 - 0.5) / _COLOUR_GAIN,
            sh_rest=floats(harmonics).reshape(len(alphas), rest, 3) / 128 - 1,
        )
    # Scaniverse has y up, as the specification asks. Converters such as splat-transform keep a
    # PLY's axes. Neither says so, but only the former writes version 2 or trains antialiased.
    if content.version == 2 or not content.is_own:
        is_by_the_book = content.version == 2 or content.antialiased
        model.usual_up = (0.0, 1.0 if is_by_the_book else -1.0, 0.0)
    return _in_ply_axes(path, model, content.extensions.get(_AXES_EXTENSION, b""))


def _fractional_bits(reach: Tensor, log_sizes: Tensor) -> int:
    """Enough bits for the typical Gaussian's size, and few enough that the scene does not wrap."""

    def most_bits(distance: Tensor) -> int:
        return math.floor(math.log2(_LARGEST_POSITION / max(float(distance), 1e-30)))

    size_bits = math.ceil(-max(float(log_sizes.median()), -40) / math.log(2))
    wanted = min(max(size_bits + 5, _USUAL_FRACTIONAL_BITS), _MOST_FRACTIONAL_BITS)
    bits = most_bits(reach.max())
    if bits < max(size_bits + 2, 0):
        # Reaching the farthest Gaussians would ruin all the others.
        bits = most_bits(reach.kthvalue(max(1, len(reach) * 99 // 100)).values)
    return max(0, min(wanted, bits))


def _encode(block: Gaussians, bits: int, version: int) -> list[np.ndarray]:
    fixed = (block.means.double() * 2**bits).round().long()
    harmonics = (block.sh_rest.flatten(1) * (128 / _SH_STEP)).round_().mul_(_SH_STEP).add_(128)
    columns = [
        (fixed[:, :, None] >> torch.tensor([0, 8, 16])).flatten(1) & 255,
        block.opacities[:, None] * 255,
        (block.sh0 * _COLOUR_GAIN + 0.5) * 255,
        (block.log_scales + 10) * 16,
        _encode_rotations(block.quaternions.roll(-1, 1), version),
        harmonics,
    ]
    return [packing.to_bytes(column).numpy() for column in columns]


def _encode_rotations(xyzw: Tensor, version: int) -> Tensor:
    if version == 2:
        return (torch.where(xyzw[:, 3:] < 0, -xyzw, xyzw)[:, :3] + 1) * 127.5
    largest, others = packing.smallest_three(xyzw)
    codes = (others.abs() * 511).round() + 512 * (others < 0)
    words = packing.pack_bits(torch.cat([largest[:, None], codes], 1), _ROTATION_BITS)
    return torch.from_numpy(words.view(np.uint8).reshape(-1, 4))


def _decode_rotations(stored: np.ndarray) -> np.ndarray:
    if stored.shape[1] == 3:
        xyz = floats(stored) / 127.5 - 1
        return np.column_stack([xyz, np.sqrt((1 - np.square(xyz).sum(1)).clip(min=0))])
    fields = packing.unpack_bits(stored.view("<u4")[:, 0], _ROTATION_BITS)
    codes = fields[:, 1:]
    return packing.from_smallest_three(
        fields[:, 0], floats((codes & 511) * (1 - 2 * (codes >> 9))) / 511
    )


def _in_ply_axes(path: Path, stored: StoredModel, declared: bytes) -> StoredModel:
    """Turn a file that names its axes to right-down-forward. Unmarked files stay as stored."""
    code = int.from_bytes(declared, "little")
    if code > 16:
        log.warning("%s: its axes (code %d) are unknown and are left as stored", path, code)
    if not 1 <= code <= 16:
        return stored
    from splatkit.core.transforms import flip_axes, rotate

    model = packing.as_gaussians(stored)
    model.usual_up = (0.0, -1.0, 0.0)
    right, up, forward, is_z_vertical = ((code - 1) >> bit & 1 for bit in range(4))
    # By the codes' names. Niantic's converter inverts y and z for LFD, RFD, LBU and RBU.
    if is_z_vertical:
        model = rotate(model, [[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    return packing.as_stored(flip_axes(model, (2 * right - 1, 1 - 2 * up, 2 * forward - 1)))
