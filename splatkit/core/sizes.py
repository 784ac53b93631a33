"""Sizes in bytes, as people write them."""

import re

from splatkit.core.errors import InputError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_LEAST_BARE_BYTES = 100_000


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
