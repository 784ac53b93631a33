"""A splat PLY's values as CSV, the way splat-transform exports them and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.errors import InputError
from splatkit.core.ply_file import (
    BLOCK_ROWS,
    PlyElement,
    PlyProperty,
    parse_number,
    without_prefix,
)
from splatkit.core.reading import parsing
from splatkit.core.text import decode, encoding_of, read_start
from splatkit.formats.ply import model_from_rows

_HEADER = re.compile(
    r"""([,;\t|])[ "']*(?:scal(?:ar)?_)*rot_[12][ "']*(?:\1|$)""", re.IGNORECASE | re.MULTILINE
)
_KNOWN = re.compile(r"[xyz]|(scale|rot|f_dc|f_rest)_\d+|opacity(_linear)?|red|green|blue")


def looks_like_csv(start: bytes) -> bool:
    return _HEADER.search(decode(start)) is not None


def read_csv(path: Path) -> StoredModel:
    with parsing(path, "table"):
        lines = _lines(path)
        names = [*map(_column_name, next(lines, (0, []))[1])]
        places = {name: index for index, name in enumerate(names) if _KNOWN.fullmatch(name)}
        if repeated := [name for name in places if names.count(name) > 1]:
            raise InputError(path, f"has two columns named {repeated[0]}", "Remove one of them")
        properties = [PlyProperty(name, np.dtype(np.float64)) for name in places]
        vertex = PlyElement("vertex", sum(1 for _ in lines), properties)
        return model_from_rows(path, vertex, _blocks(path, vertex, places, len(names)))


def _column_name(cell: str) -> str:
    """CloudCompare begins its header with two slashes."""
    return without_prefix(cell.lower().removeprefix("//"))


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, numbered, without titles, comments and empty rows."""
    with path.open("rb") as stored:
        start = read_start(stored, 1 << 16)
    header = _HEADER.search(decode(start))
    with path.open(encoding=encoding_of(start), errors="replace", newline="") as file:
        reader = csv.reader(file, delimiter=header[1] if header else ",", skipinitialspace=True)
        rows = ([cell.strip().strip("'\x1a") for cell in row] for row in reader)
        try:
            table = itertools.dropwhile(lambda row: "rot_0" not in map(_column_name, row), rows)
            for cells in table:
                # A spreadsheet's #N/A in the first column is a bad row, not a comment.
                if any(cells[1:]) or (any(cells) and not cells[0].startswith("#")):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}") from error


def _blocks(
    path: Path, vertex: PlyElement, places: dict[str, int], width: int
) -> Iterator[tuple[int, np.ndarray]]:
    lines = itertools.islice(_lines(path), 1, None)
    for start in range(0, vertex.count, BLOCK_ROWS):
        rows = []
        for number, cells in itertools.islice(lines, BLOCK_ROWS):
            if len(cells) <= max(places.values()) or any(cells[width:]):
                cause = f"line {number} has {len(cells)} values under {width} column names"
                raise InputError(path, cause, "Correct that line, or export the file again")
            try:
                rows.append(tuple(parse_number(cells[index]) for index in places.values()))
            except ValueError as error:
                cause = f"line {number} has a value that is no number ({str(error)[:100]})"
                raise InputError(path, cause, "Correct that line") from None
        yield start, np.array(rows, vertex.dtype)
