"""Text, JSON and numbers as people and their tools save them."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError

EXPORT_AGAIN = "Copy or export it again"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Comments and trailing commas, which hand-edited files have. Strings are matched to skip them.
_JSON_EXTRAS = re.compile(r'"(?:[^"\\]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)|,(?=\s*[]}])', re.DOTALL)


@contextmanager
def reading(path: Path, where: str = "") -> Iterator[None]:
    """Turn whatever a damaged or oddly shaped file makes its parser raise into an InputError."""
    at = f"{where}: " if where else ""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        cause = f"cannot be read ({error.strerror or error})"
        raise InputError(path, cause, "Check the path and its permissions") from error
    except KeyError as error:
        raise InputError(path, f"{at}{error} is missing", EXPORT_AGAIN) from error
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise InputError(path, f"{at}{error}", EXPORT_AGAIN) from error


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or, failing those, the Western Windows code page."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_text(path: Path) -> str:
    """The file's text with every line ending as a line feed."""
    with reading(path):
        return decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        text = read_text(path)
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            for _ in range(2):  # A comment may hide that a comma is the last.
                text = _JSON_EXTRAS.sub(_blank_unless_string, text)
            return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg})"
        raise InputError(path, cause, "Correct it, or export the file again") from error
    except InputError:
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(path, f"is not usable JSON ({error})", EXPORT_AGAIN) from error


def _blank_unless_string(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


def starts_with(path: Path, *words: str) -> bool:
    """Whether all of `words` occur near the start of a text file. False if it cannot be read."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            text = decode(file.read(1 << 16))
    except OSError:
        return False
    return all(word in text for word in words)


def number(value: Any) -> float:
    """A float from a number or from text, with a decimal comma or a typographic minus too."""
    if isinstance(value, str):
        value = value.replace("\N{MINUS SIGN}", "-")
        if value.count(",") == 1 and "." not in value:
            value = value.replace(",", ".")
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{value!r:.40} is not a number")


def whole(value: Any) -> int:
    """An integer, also where it is spelled 800.0 or 8e2."""
    if isinstance(value, str) and value.isascii() and value.isdigit():
        return int(value)
    parsed = number(value)
    if not parsed.is_integer() or (isinstance(value, str) and value[-4:-3] == ","):
        raise ValueError(f"{value!r:.40} is not a plain whole number")
    return int(parsed)


def numbers(values: Any) -> np.ndarray:
    """A float64 array from nested lists of anything `number` takes. JSON's null gives NaN."""
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        cells = np.array(values, dtype=object)
        return np.array([number(cell) for cell in cells.flat]).reshape(cells.shape)
