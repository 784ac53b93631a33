"""Sizes as people write them: of a file in bytes, and of a model as a share, count or size."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass

from splatkit.core.errors import InputError
from splatkit.core.seen import Seen

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_LEAST_BARE_BYTES = 100_000
# A comma may only set off thousands, so that 1,5% is not taken for 15%.
_AMOUNT = re.compile(r"\s*([1-9]\d{0,2}(?:,\d{3}){1,5}|\d{1,18}(?:\.\d*)?|\.\d+)\s*([%kKmM]?)\s*")
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
_REMEDY = "Pass a share above 0 and up to 100%, a count such as 50000, or a size such as 5MB"
# More than the header of a PLY with every harmonic and comment.
_PLY_HEADER_BYTES, _BYTES_PER_MARK = 2000, 22


def parse_size(subject: str, text: str) -> int:
    """Bytes in a text such as 500MB (powers of 1000) or 1.5 GiB (powers of 1024)."""
    match = _SIZE.fullmatch(text[:40])
    if match is None or len(text) > 40 or float(match[1]) == 0:
        raise InputError(subject, f"{text!r} is not a size", "Write it like 500MB or 24GB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_size_flag(subject: str, text: str) -> int:
    """`parse_size`, but for a small number without a unit, which is hardly meant as bytes."""
    size = parse_size(subject, text)
    if size < _LEAST_BARE_BYTES and not text.strip()[-1].isalpha():
        remedy = f"Write {text.strip()}MB, or {text.strip()}B if bytes are meant"
        raise InputError(subject, f"{text!r} has no unit", remedy)
    return size


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@dataclass(frozen=True)
class Keep:
    """One of `share`, `count` and `size` is set. Errors name `subject`."""

    subject: str
    share: float = 0.0
    count: int = 0
    size: int = 0

    @classmethod
    def parse(cls, subject: str, given: object) -> Keep:
        """A whole number is a count, and one with a decimal point is a share. 1 may be either."""
        if str(given).strip() == "1":
            remedy = "Write 100% to keep all, or a count of 2 or more"
            raise InputError(subject, "is 1, which may mean all or one Gaussian", remedy)
        if isinstance(given, str):
            if match := _AMOUNT.fullmatch(given):
                digits, unit = match[1], match[2].lower()
                number = float(digits.replace(",", ""))
                if unit == "%" or (unit == "" and "." in digits):
                    if 0 < (share := number / 100 if unit else number) <= 1:
                        return cls(subject, share=share)
                elif number * _UNITS[unit] >= 1:
                    return cls(subject, count=round(number * _UNITS[unit]))
            elif given.strip().lower().endswith("b"):
                return cls(subject, size=max(1, parse_size(subject, given)))
        elif isinstance(given, numbers.Integral):
            if int(given) >= 1 and not isinstance(given, bool):
                return cls(subject, count=int(given))
        elif isinstance(given, numbers.Real) and 0 < float(given) <= 1:
            return cls(subject, share=float(given))
        raise InputError(subject, f"is {given!r}", _REMEDY)

    def rows(self, available: int, sh_degree: int, seen: Seen | None = None) -> int:
        """How many of `available` Gaussians. A size is that of their PLY, and so of memory."""
        if self.share:
            return min(available, max(1, round(self.share * available)))
        if self.count:
            return min(available, self.count)
        row_bytes = 4 * (14 + 3 * (sh_degree + 1) ** 2)
        header = _PLY_HEADER_BYTES + _BYTES_PER_MARK * len(seen.for_sharing() if seen else ())
        if (fitting := math.floor((self.size - header) / row_bytes)) < 1:
            raise too_small(self.subject, self.size, header + row_bytes)
        return min(available, fitting)


def too_small(subject: str, size: int, least: int) -> InputError:
    cause = f"is {format_size(size)}, and a file of one Gaussian takes {format_size(least)}"
    return InputError(subject, cause, "Pass a larger size")
