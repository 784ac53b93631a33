"""The header: what every chunk is decoded by."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatkit.core.columns import STANDARD_COLUMNS
from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.core.reading import parse_json, whole_number
from splatkit.core.seen import Seen
from splatkit.formats.skz.container import WIDTHS
from splatkit.formats.skz.row import value_count
from splatkit.formats.skz.tensors import TensorEntry

CHUNK_ROWS = 65_536
ANCHOR_ROWS = 32
POSITION_COMPONENTS = 3
BASE_COMPONENTS = POSITION_COMPONENTS + value_count(0)
_OPTIONAL = ("leading", "seen", "comments")


@dataclass(frozen=True, eq=False)
class RowClass:
    """Each array has one entry for each component."""

    degree: int
    centres: np.ndarray
    steps: np.ndarray
    streams: np.ndarray


@dataclass(frozen=True, eq=False)
class Header:
    chunks: list[int]
    sh_degree: int
    antialiased: bool
    offset: np.ndarray
    background: np.ndarray
    method: str
    ordered: bool
    streams: list[int]
    classes: list[RowClass]
    anchor_steps: np.ndarray
    extras: list[TensorEntry]
    shared: list[TensorEntry]
    leading: list[TensorEntry]
    seen: Seen
    comments: list[str]

    @property
    def version(self) -> int:
        """The lowest that has all that this file uses."""
        return 2 if self.leading else 1

    def to_json(self) -> bytes:
        def plain(item: Any) -> Any:
            return item.tolist() if isinstance(item, np.ndarray) else vars(item)

        keys = vars(self) | {"seen": self.seen.to_lines()}
        keys = {key: value for key, value in keys.items() if key not in _OPTIONAL or value}
        return json.dumps(keys, default=plain, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, content: bytes, version: int) -> Header:
        """Call it inside `parsing`."""
        found = parse_json(content)
        degree = _within(found["sh_degree"], 0, MAX_SH_DEGREE)
        streams = [whole_number(bits) for bits in found["streams"]]
        if set(streams) - set(WIDTHS):
            raise ValueError("a stream has an unknown width")
        for entries in (streams, found["classes"]):
            _within(len(entries), 1, 256)
        extras, shared = ([*map(TensorEntry.parse, found[key])] for key in ("extras", "shared"))
        names = [*STANDARD_COLUMNS, *(entry.name for entry in extras)]
        if len(set(names)) < len(names):
            raise ValueError("two columns share a name")
        chunks = [_within(rows, 1, CHUNK_ROWS) for rows in found["chunks"]]
        leading = [*map(TensorEntry.parse, found["leading"])] if version > 1 else []
        if any(len(entry.shape) != 2 or entry.shape[0] > sum(chunks) for entry in leading):
            raise ValueError("a leading tensor does not fit the rows")
        return cls(
            chunks=chunks,
            sh_degree=degree,
            antialiased=bool(found["antialiased"]),
            offset=_numbers(found["offset"], 3),
            background=_numbers(found["background"], 3),
            method=str(found["method"]),
            ordered=bool(found["ordered"]),
            streams=streams,
            classes=[_row_class(entry, degree, len(streams)) for entry in found["classes"]],
            anchor_steps=_numbers(found["anchor_steps"], BASE_COMPONENTS),
            extras=extras,
            shared=shared,
            leading=leading,
            seen=Seen.from_lines(found.get("seen", ())),
            comments=[*map(str, found.get("comments", ()))],
        )


def predictions(anchors: np.ndarray, anchor_steps: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """What anchors add to residuals. Every decoder must round alike, so the order is fixed."""
    return np.floor(anchors * anchor_steps / steps + 0.5)


def _row_class(entry: dict[str, Any], most_degree: int, stream_count: int) -> RowClass:
    degree = _within(entry["degree"], 0, most_degree)
    count = POSITION_COMPONENTS + value_count(degree)
    centres, steps, streams = (_numbers(entry[k], count) for k in ("centres", "steps", "streams"))
    if steps.min() <= 0:
        raise ValueError("a step is not positive")
    indices = np.array([_within(stream, 0, stream_count - 1) for stream in streams.tolist()])
    return RowClass(degree, centres, steps, indices)


def _within(value: Any, low: int, high: int) -> int:
    if not low <= whole_number(value) <= high:
        raise ValueError(f"{value} is not from {low} to {high}")
    return int(value)


def _numbers(values: Any, count: int) -> np.ndarray:
    numbers = np.array(values, np.float64)
    if numbers.shape != (count,) or not np.isfinite(numbers).all():
        raise ValueError(f"a list does not hold {count} finite numbers")
    return numbers
