"""The photos that a model has trained on, so that none of them is ever scored as held out.

A photo is known by its mark: a digest of its file, then a perceptual hash that survives resizing
and compression. A mark holds no name, no place, and too little to show the picture.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable
from dataclasses import dataclass

DIGEST_BYTES, MARK_BYTES = 4, 16
# Some viewers read only the first 10 kB of a PLY to find the end of its header.
_MOST_SHARED_MARKS = 320
_MARKS_PER_LINE = 30
_SAMPLE = "some"


@dataclass(frozen=True, repr=False)
class Seen:
    """Empty where nothing is known. `is_sample` says that the model saw more than these."""

    marks: frozenset[bytes] = frozenset()
    is_sample: bool = False

    @classmethod
    def from_lines(cls, lines: Iterable[str]) -> Seen:
        """Raises ValueError, or TypeError, for anything but what `to_lines` gives."""
        lines = list(lines)
        data = b"".join(base64.b64decode(line, validate=True) for line in lines if line != _SAMPLE)
        if len(data) % MARK_BYTES:
            raise ValueError("the record of the photos that were trained on is cut short")
        starts = range(0, len(data), MARK_BYTES)
        return cls(frozenset(data[at : at + MARK_BYTES] for at in starts), _SAMPLE in lines)

    def to_lines(self) -> list[str]:
        marks, step = sorted(self.marks), _MARKS_PER_LINE
        groups = (b"".join(marks[at : at + step]) for at in range(0, len(marks), step))
        return [base64.b64encode(group).decode() for group in groups] + [_SAMPLE] * self.is_sample

    def for_sharing(self) -> Seen:
        """Few enough for a file's header. Marks sort by digest, so the first are a fair sample."""
        if len(self.marks) <= _MOST_SHARED_MARKS:
            return self
        return Seen(frozenset(sorted(self.marks)[:_MOST_SHARED_MARKS]), is_sample=True)

    def __or__(self, other: Seen) -> Seen:
        return Seen(self.marks | other.marks, self.is_sample or other.is_sample)

    def __len__(self) -> int:
        return len(self.marks)

    def __repr__(self) -> str:
        return f"Seen({'over ' * self.is_sample}{len(self):,} photos)"
