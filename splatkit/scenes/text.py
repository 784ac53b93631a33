"""Text, JSON and numbers as people and their tools save them."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from splatkit.core.errors import InputError
from splatkit.core.text import decode

if TYPE_CHECKING:
    import numpy as np


EXPORT_AGAIN = "Copy or export it again"
_MALFORMED = (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, RecursionError)
# What C's printf makes of a number that is not finite, on Windows too: -nan(ind), 1.#QNAN0.
_NOT_FINITE = r"[-+]?(?:nan(?:\(\w*\))?|inf|1[.,]#[a-z]+\d*(?:e[-+]\d+)?)"
_INSIDE_STRING = r'[^"\n]{0,999}"\s*[],:}]'  # The next quote closes one.
_NOT_FINITE_IN_JSON = re.compile(
    rf"(?<=[\[,:\s]){_NOT_FINITE}(?=\s*[],}}])(?!{_INSIDE_STRING})", re.IGNORECASE
)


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
    except _MALFORMED as error:
        raise InputError(path, f"{at}{error}", EXPORT_AGAIN) from error


def read_text(path: Path) -> str:
    """The file's text with every line ending as a line feed."""
    with reading(path):
        return decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")


def read_record(path: Path) -> Any:
    """JSON that splatkit wrote. Its names may escape bytes that are no UTF-8; pyjson5's may not."""
    with reading(path):
        return json.loads(read_text(path))


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path) -> Any:
    """JSON, or JSON5 with the comments and trailing commas of a file edited by hand."""
    import pyjson5

    text = _NOT_FINITE_IN_JSON.sub("NaN", text)
    try:
        return pyjson5.loads(text)
    except pyjson5.Json5Exception as error:
        near = re.search(r"near (\d+)", error.message or "")
        line = text.count("\n", 0, int(near[1]) if near else None) + 1
        cause = f"line {line} is not valid JSON"
        raise InputError(path, cause, "Correct it, or export the file again") from error


def read_table(path: Path, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows of a CSV file below the first that names these columns, with their line numbers.

    Columns are named in lower case. A row has only the cells that are not empty.
    """
    lines = read_text(path).split("\n")
    for start, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            names = [cell.strip().strip('"# ').lower() for cell in line.split(delimiter)]
            if set(columns) <= set(names):
                rows = enumerate((_row(names, row, delimiter) for row in lines[start:]), start + 1)
                return [(at, row) for at, row in rows if row and lines[at - 1] != line]
    raise InputError(path, f"has no header with the columns {', '.join(columns)}", EXPORT_AGAIN)


def _row(names: list[str], line: str, delimiter: str) -> dict[str, str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return {name: cell.strip() for name, cell in zip(names, cells, strict=False) if cell.strip()}


def starts_with(path: Path, *words: str) -> bool:
    """Whether these ASCII words all occur near the start of a file. False if it cannot be read."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = decode(file.read(1 << 16)).lower()
    except OSError:
        return False
    return all(word.lower() in start for word in words)


def read_xml(path: Path) -> ElementTree.Element:
    # The declaration goes, since an editor may have saved the file in another encoding.
    text = re.sub(r"\A\s*<\?xml [^>]*>", "", read_text(path))
    if "<!ENTITY" in text:
        raise InputError(path, "defines XML entities, which no camera file does", EXPORT_AGAIN)
    try:
        return ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(path, f"is not valid XML ({error})", EXPORT_AGAIN) from error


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
        if isinstance(value, str) and re.fullmatch(_NOT_FINITE, value.strip(), re.IGNORECASE):
            return math.nan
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
    import numpy as np  # Here, since `--help` reads settings through this module.

    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        cells = np.array(values, dtype=object)
        return np.array([number(cell) for cell in cells.flat]).reshape(cells.shape)
