"""The byte layer: a signature, checksummed zlib records, and streams of like symbols in them."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.reading import damaged

MAGIC = b"SKZ\x1a"
VERSIONS = (1, 2)
_RECORD = struct.Struct("<III")
_ZLIB_START, _LAST_BLOCK = b"\x78\x9c", b"\x03\x00"
SYMBOLS = 256
WIDTHS = (1, 2, 4, 8)
_MOST_STREAMS = 40
# Each stream costs a Huffman table in each chunk.
_SYMBOLS_PER_STREAM = 10_000
_MOST_ESCAPES = 0.03
_ROUNDS = 8


def start(version: int) -> bytes:
    return MAGIC + struct.pack("<I", version)


def record(parts: Iterable[bytes]) -> bytes:
    """One zlib stream, in which each part has deflate blocks, and so Huffman codes, of its own."""
    pieces, size, adler = [_ZLIB_START], 0, zlib.adler32(b"")
    for part in filter(None, parts):
        # Chance matches cost more than they save in noise, and real ones save a lot in text.
        strategies = zlib.Z_HUFFMAN_ONLY, zlib.Z_FILTERED
        pieces.append(min((_deflate(part, strategy) for strategy in strategies), key=len))
        size, adler = size + len(part), zlib.adler32(part, adler)
    data = b"".join([*pieces, _LAST_BLOCK, struct.pack(">I", adler)])
    return _RECORD.pack(len(data), size, zlib.crc32(data)) + data


def _deflate(part: bytes, strategy: int) -> bytes:
    compressor = zlib.compressobj(4, wbits=-15, memLevel=9, strategy=strategy)
    return compressor.compress(part) + compressor.flush(zlib.Z_SYNC_FLUSH)


class Records:
    """Reads a file's records in turn."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.left = path.stat().st_size
        (self.version,) = struct.unpack("<I", self._read(len(start(0)))[len(MAGIC) :])
        if self.version not in VERSIONS:
            cause = (
                f"is a version {self.version} .skz, and this splatkit reads up to {VERSIONS[-1]}"
            )
            raise InputError(path, cause, "Upgrade splatkit, or check that the file is intact")

    def next(self, largest: int) -> bytes:
        """The next record's content, which a sound file keeps within `largest` bytes."""
        stored, size, checksum = _RECORD.unpack(self._read(_RECORD.size))
        data = self._read(stored)
        if zlib.crc32(data) != checksum:
            raise damaged(self._path, "a checksum does not match its content")
        if size > largest:
            raise damaged(self._path, f"a record declares {size:,} bytes, more than it can need")
        inflater = zlib.decompressobj()
        try:
            content = inflater.decompress(data, size + 1)
        except zlib.error as error:
            raise damaged(self._path, f"a record cannot be inflated ({error})") from error
        if len(content) != size or not inflater.eof:
            raise damaged(self._path, "a record is not of the size that it declares")
        return content

    def _read(self, size: int) -> bytes:
        if size > self.left:
            raise damaged(self._path, "it is cut short")
        self.left -= size
        return self._file.read(size)


class Cursor:
    """Reads a record's parts in turn. Raises ValueError where they do not fill it exactly."""

    def __init__(self, content: bytes) -> None:
        self._rest = np.frombuffer(content, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._rest):
            raise ValueError("it ends early")
        part, self._rest = self._rest[:size], self._rest[size:]
        return part

    def planes(self, count: int, dtype: np.dtype | str) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        return self.take(count * width).reshape(width, count).T.copy().view(dtype).reshape(count)

    def finish(self) -> None:
        if len(self._rest):
            raise ValueError("it has bytes to spare")


def to_planes(numbers: np.ndarray) -> Iterator[bytes]:
    """The lowest byte of each little-endian number, then the second byte of each, and so on."""
    rows = np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).reshape(-1, numbers.itemsize)
    return (plane.tobytes() for plane in rows.T)


def to_zigzag(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers.astype("<i4", copy=False)
    return ((numbers << 1) ^ (numbers >> 31)).view("<u4")


def from_zigzag(codes: np.ndarray) -> np.ndarray:
    return (codes >> 1).view(np.int32) ^ -(codes & 1).view(np.int32)


def choose_streams(histograms: np.ndarray, chunks: int) -> tuple[np.ndarray, list[int]]:
    """A stream for each of the histograms [H, SYMBOLS], and each stream's bits per symbol.

    This is k-means, where the distance to a stream is the size under that stream's code.
    """
    totals = histograms.sum(1)
    count = int(np.clip(totals.sum() / chunks / _SYMBOLS_PER_STREAM, 3, _MOST_STREAMS))
    magnitudes = np.log(histograms @ np.arange(SYMBOLS) / totals.clip(1) + 0.02)
    labels = ((magnitudes - magnitudes.min()) / (np.ptp(magnitudes) + 1e-9) * count).astype(int)
    for _ in range(_ROUNDS):
        pooled = np.eye(count)[labels].T @ histograms + 0.01
        labels = (histograms @ np.log(pooled / pooled.sum(1, keepdims=True)).T).argmax(1)
    _, labels = np.unique(labels, return_inverse=True)
    return labels, [_width(histograms[labels == s].sum(0)) for s in range(labels.max() + 1)]


def _width(histogram: np.ndarray) -> int:
    most = _MOST_ESCAPES * histogram.sum()
    return next((bits for bits in WIDTHS if histogram[2**bits - 1 :].sum() <= most), 8)


def pack_streams(streams: Sequence[np.ndarray], widths: Sequence[int]) -> Iterator[bytes]:
    """The symbols of each stream of zigzag codes, then the escapes."""
    escapes = []
    for codes, bits in zip(streams, widths, strict=True):
        escape = 2**bits - 1
        escapes.append(codes[codes >= escape] - escape)
        symbols = np.minimum(codes, escape).astype(np.uint8)
        symbols = np.pad(symbols, (0, -len(codes) % (8 // bits))).reshape(-1, 8 // bits)
        packed = np.zeros(len(symbols), np.uint8)
        for place, column in enumerate(symbols.T):
            packed |= column << place * bits
        yield packed.tobytes()
    yield from to_planes(np.concatenate(escapes).astype("<u4"))


def unpack_streams(
    cursor: Cursor, counts: Sequence[int], widths: Sequence[int]
) -> list[np.ndarray]:
    """Each stream's residuals, as int32."""
    streams, places = [], []
    for count, bits in zip(counts, widths, strict=True):
        table = np.arange(256, dtype=np.uint32)[:, None] >> np.arange(0, 8, bits, dtype=np.uint32)
        packed = cursor.take(-(-count * bits // 8))
        streams.append(from_zigzag(table & 2**bits - 1).take(packed, 0).reshape(-1)[:count])
        places.append(np.flatnonzero(streams[-1] == -(2 ** (bits - 1))))
    escapes = cursor.planes(sum(map(len, places)), "<u4")
    for residuals, where, bits in zip(streams, places, widths, strict=True):
        residuals[where] = from_zigzag(escapes[: len(where)] + np.uint32(2**bits - 1))
        escapes = escapes[len(where) :]
    return streams
