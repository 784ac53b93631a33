"""Bytes as text: UTF-8, UTF-16 or the Western Windows code page."""

import math
from typing import BinaryIO

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # Any bytes are Latin-1.


def encoding_of(data: bytes) -> str:
    """The codec in which to read `data`, or a file that starts with it."""
    from charset_normalizer import from_bytes

    # Names and numbers are not prose, so nothing may be judged by how well it reads: the library
    # would take "d°/1.jpg" in UTF-8 for Windows-1252. A sample of one byte turns that off.
    matches = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )
    best = matches[0]
    return "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding


def read_start(file: BinaryIO, size: int) -> bytes:
    """Up to `size` bytes, which do not end in half a character of UTF-8."""
    return file.read(size).rstrip(bytes(range(0x80, 0x100)))


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace")
