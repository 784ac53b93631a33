"""The photos that a model has trained on, so that none of them is ever scored as held out.

A photo is known by its mark: a digest of its file, then a perceptual hash that survives resizing
and compression. A mark holds no name, no place, and too little to show the picture.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable
from dataclasses import dataclass, replace

DIGEST_BYTES, MARK_BYTES = 4, 16
# Some viewers read only the first 10 kB of a PLY to find the end of its header.
_MOST_SHARED_MARKS = 320
_MARKS_PER_LINE = 30
_SAMPLE, _UNKNOWN = "some", "unknown"


@dataclass(frozen=True, repr=False)
class Seen:
    """Empty where nothing is known.

    Attributes:
        is_sample: the marks stand for a larger number.
        has_unknown: some of the model comes from one of which nothing is known.
    """

    marks: frozenset[bytes] = frozenset()
    is_sample: bool = False
    has_unknown: bool = False

    @classmethod
    def from_lines(cls, lines: Iterable[str]) -> Seen:
        """Raises ValueError, or TypeError, for anything but what `to_lines` gives."""
        lines = list(lines)
        coded = (line for line in lines if line not in (_SAMPLE, _UNKNOWN))
        data = b"".join(base64.b64decode(line, validate=True) for line in coded)
        if len(data) % MARK_BYTES:
            raise ValueError("the record of the photos that were trained on is cut short")
        marks = frozenset(data[at : at + MARK_BYTES] for at in range(0, len(data), MARK_BYTES))
        return cls(marks, _SAMPLE in lines, _UNKNOWN in lines)

    def to_lines(self) -> list[str]:
        marks, step = sorted(self.marks), _MARKS_PER_LINE
        groups = (b"".join(marks[at : at + step]) for at in range(0, len(marks), step))
        lines = [base64.b64encode(group).decode() for group in groups]
        return lines + [_SAMPLE] * self.is_sample + [_UNKNOWN] * self.has_unknown

    def for_sharing(self) -> Seen:
        """Few enough for a file's header. Marks sort by digest, so the first are a fair sample."""
        if len(self.marks) <= _MOST_SHARED_MARKS:
            return self
        return replace(
            self, marks=frozenset(sorted(self.marks)[:_MOST_SHARED_MARKS]), is_sample=True
        )

    def __or__(self, other: Seen) -> Seen:
        has_unknown = self.has_unknown or other.has_unknown or bool(self) != bool(other)
        return Seen(self.marks | other.marks, self.is_sample or other.is_sample, has_unknown)

    def __len__(self) -> int:
        return len(self.marks)

    def __repr__(self) -> str:
        return f"Seen({'over ' * self.is_sample}{len(self):,} photos)"
