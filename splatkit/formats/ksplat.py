"""Reading GaussianSplats3D's .ksplat: a header, a header for each section, then the sections.

Level 0 stores float32. Levels 1 and 2 store float16, and positions as 16 bits about the centres
of buckets; level 2 has its harmonics in 8 bits.
"""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.errors import InputError
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count, rgb_to_sh0
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import damaged, parsing
from splatkit.formats.packing import (
    alpha_to_logit,
    empty_model,
    fill_rows,
    floats,
    scale_to_log,
)

_HEADER_BYTES, _SECTION_HEADER_BYTES = 4096, 1024
_HEADER = struct.Struct("<BB2xI12xH14x2f")
_SECTION = struct.Struct("<4IfH2xI4x2IH")
# What a zero in a header stands for.
_USUAL_STEPS, _USUAL_SH_RANGE = 32767, 1.5


class _Section(NamedTuple):
    """It has `room` for more than its `rows` where it was written before they were known."""

    rows: int
    room: int
    bucket_size: int
    buckets: int
    bucket_side: float
    bucket_bytes: int
    steps: int
    full_buckets: int
    partial_buckets: int
    degree: int

    def row_type(self, level: int) -> np.dtype:
        real, rest = "<f2" if level else "<f4", 3 * rest_count(self.degree)
        shape = [("mean", "<u2" if level else real, 3), ("scale", real, 3), ("rotation", real, 4)]
        return np.dtype([*shape, ("rgba", "u1", 4), ("sh", "u1" if level == 2 else real, (rest,))])

    def size(self, level: int) -> int:
        buckets = 4 * self.partial_buckets + self.bucket_bytes * self.buckets
        return buckets + self.room * self.row_type(level).itemsize


def looks_like_ksplat(start: bytes) -> bool:
    """It has no signature, but its header is version 0.1 and then nearly all zeros."""
    header = start[:_HEADER_BYTES]
    return len(header) == _HEADER_BYTES and header[:4] == b"\0\1\0\0" and not any(header[64:])


def read_ksplat(path: Path) -> StoredModel:
    with path.open("rb") as file, parsing(path, "header"):
        major, minor, section_count, level, low, high = _HEADER.unpack(file.read(_HEADER.size))
        if major or not minor or level > 2:
            cause = f"is .ksplat version {major}.{minor} at level {level}, which is unknown"
            raise InputError(path, cause, "Export it again, or as PLY")
        sections = []
        for index in range(section_count):
            file.seek(_HEADER_BYTES + index * _SECTION_HEADER_BYTES)
            sections.append(section := _Section(*_SECTION.unpack(file.read(_SECTION.size))))
            if section.degree > MAX_SH_DEGREE or section.rows > section.room:
                raise ValueError(f"section {index} has SH degree {section.degree}, or no room")
        position = _HEADER_BYTES + section_count * _SECTION_HEADER_BYTES
        if position + sum(section.size(level) for section in sections) > path.stat().st_size:
            raise damaged(path, "it ends early")
        degree = max((section.degree for section in sections), default=0)
        model = empty_model(path, sum(section.rows for section in sections), rest_count(degree))
        first, sh_range = 0, (low or -_USUAL_SH_RANGE, high or _USUAL_SH_RANGE)
        for section in sections:
            file.seek(position)
            _read_section(file, section, level, sh_range, model[first : first + section.rows])
            first, position = first + section.rows, position + section.size(level)
    return model


def _read_section(
    file: BinaryIO, section: _Section, level: int, sh_range: tuple[float, float], into: StoredModel
) -> None:
    partial = np.frombuffer(file.read(4 * section.partial_buckets), "<u4")
    centres = np.frombuffer(file.read(section.bucket_bytes * section.buckets), "<f4").reshape(-1, 3)
    full = np.full(min(section.full_buckets, len(centres)), section.bucket_size)
    bucket_ends, row_type = np.concatenate([full, partial]).cumsum(), section.row_type(level)
    steps, (low, high) = section.steps or _USUAL_STEPS, sh_range
    for start in range(0, section.rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, section.rows - start)
        rows = np.frombuffer(file.read(count * row_type.itemsize), row_type)
        means, rgba, stored = (floats(rows[name]) for name in ("mean", "rgba", "sh"))
        if level:
            buckets = np.searchsorted(bucket_ends, np.arange(start, start + count), "right")
            means = (means / steps - 1) * section.bucket_side / 2 + floats(centres[buckets])
        if level == 2:
            stored = low + stored * (high - low) / 255
        fill_rows(
            into,
            start,
            means=means,
            log_scales=scale_to_log(floats(rows["scale"])),
            quaternions=floats(rows["rotation"]),
            opacity_logits=alpha_to_logit(rgba[:, 3] / 255),
            sh0=rgb_to_sh0(rgba[:, :3] / 255),
        )
        # Each degree has all its red values, then green, then blue.
        for degree in range(1, section.degree + 1):
            first, end = rest_count(degree - 1), rest_count(degree)
            by_channel = stored[:, 3 * first : 3 * end].reshape(count, 3, -1)
            into.sh_rest[start : start + count, first:end] = by_channel.swapaxes(1, 2)
