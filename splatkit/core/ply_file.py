"""The PLY container: its header, and any element's rows as structured arrays, block by block.

Nothing here knows what the rows mean. List properties, such as a mesh's faces, are skipped.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.core.reading import damaged, reading, require_memory
from splatkit.core.text import decode, encoding_of, read_start

BLOCK_ROWS = 1 << 14
_HEADER_LIMIT = 1 << 20
_TYPES = {
    name: np.dtype(code)
    for code, names in {
        "i1": "char int8",
        "u1": "uchar uint8",
        "i2": "short int16",
        "u2": "ushort uint16",
        "i4": "int int32",
        "u4": "uint uint32",
        "i8": "int64",
        "u8": "uint64",
        "f2": "half float16",
        "f4": "float float32",
        "f8": "double float64",
    }.items()
    for name in names.split()
}
_ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")
# Before binary rows, which are no UTF-8, its byte order mark reads as three letters.
_MAGIC = re.compile(r"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\r|\n)", re.IGNORECASE)


class PlyProperty(NamedTuple):
    name: str
    type: np.dtype
    length_type: np.dtype | None = None  # Set for a list.

    @property
    def least_size(self) -> int:
        return (self.type if self.length_type is None else self.length_type).itemsize


@dataclass
class PlyElement:
    name: str
    count: int
    properties: list[PlyProperty] = field(default_factory=list)

    @property
    def names(self) -> tuple[str, ...]:
        """The properties that are not lists."""
        return self.dtype.names or ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(p.name, p.type) for p in self.properties if p.length_type is None])

    @property
    def has_lists(self) -> bool:
        return any(p.length_type is not None for p in self.properties)


@dataclass
class PlyFile:
    """A PLY file whose header has been read, and checked against the file's size."""

    path: Path
    encoding: str
    comments: list[str]
    elements: dict[str, PlyElement]
    header_size: int
    text_encoding: str

    def read(self, name: str) -> np.ndarray:
        """All rows of an element, as a structured array with one field per property."""
        element = self.elements[name]
        require_memory(self.path, element.count * element.dtype.itemsize)
        with reading(self.path):
            rows = np.empty(element.count, element.dtype)
        for start, block in self.blocks(name):
            rows[start : start + len(block)] = block
        return rows

    def blocks(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """The same rows, BLOCK_ROWS at a time, each block with the index of its first row."""
        element = self.elements[name]
        earlier = list(itertools.takewhile(lambda e: e is not element, self.elements.values()))
        source = self._text_blocks if self.encoding == "ascii" else self._binary_blocks
        with reading(self.path):
            yield from zip(itertools.count(0, BLOCK_ROWS), source(element, earlier))

    def _binary_blocks(
        self, element: PlyElement, earlier: list[PlyElement]
    ) -> Iterator[np.ndarray]:
        stored = element.dtype.newbyteorder(">" if self.encoding == "binary_big_endian" else "<")
        with self.path.open("rb") as file:
            file.seek(self.header_size)
            for other in earlier:
                if other.has_lists:
                    for count in _block_sizes(other.count):
                        self._rows_without_lists(file, other, count)
                else:
                    file.seek(other.count * other.dtype.itemsize, 1)
            for count in _block_sizes(element.count):
                if element.has_lists:
                    data = self._rows_without_lists(file, element, count)
                else:
                    data = self._take(file, count * stored.itemsize)
                yield np.frombuffer(data, stored, count).astype(element.dtype, copy=False)

    def _rows_without_lists(self, file: BinaryIO, element: PlyElement, count: int) -> bytes:
        kept, is_big = [], self.encoding == "binary_big_endian"
        for _ in range(count):
            for _, value_type, length_type in element.properties:
                if length_type is None:
                    kept.append(self._take(file, value_type.itemsize))
                else:
                    data = self._take(file, length_type.itemsize)
                    length = int.from_bytes(data, "big" if is_big else "little")
                    file.seek(min(length * value_type.itemsize, 1 << 40), 1)
        return b"".join(kept)

    def _take(self, file: BinaryIO, size: int) -> bytes:
        data = file.read(size)
        if len(data) < size:
            raise damaged(self.path, "it ends before its last row")
        return data

    def _text_blocks(self, element: PlyElement, earlier: list[PlyElement]) -> Iterator[np.ndarray]:
        with self.path.open(encoding=self.text_encoding, errors="replace") as file:
            lines = (
                (number, text) for number, line in enumerate(file, 1) if (text := line.strip())
            )
            next((line for line in lines if line[1].lower() == "end_header"), None)
            skipped = sum(other.count for other in earlier if other.properties)
            rows = itertools.islice(lines, skipped, None)
            for count in _block_sizes(element.count):
                block = list(itertools.islice(rows, count))
                if len(block) < count:
                    raise damaged(self.path, f"it has fewer than its {element.count:,} rows")
                yield self._parse_rows(element, block)
            is_last = len(earlier) + 1 == len(self.elements)
            if is_last and (extra := next(rows, None)) and extra[1] != "\x1a":
                log.warning(
                    "%s: the header declares %d rows; line %d and those after it are ignored",
                    *(self.path, element.count, extra[0]),
                )

    def _parse_rows(self, element: PlyElement, lines: list[tuple[int, str]]) -> np.ndarray:
        try:
            values = np.loadtxt([text for _, text in lines], comments=None, ndmin=2)
        except ValueError:
            values = np.empty(0)
        if element.has_lists or values.shape != (len(lines), len(element.names)):
            values = np.array([self._parse_row(element, *line) for line in lines])
        rows = np.empty(len(lines), element.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for index, name in enumerate(element.names):
                rows[name] = values[:, index]
        return rows

    def _parse_row(self, element: PlyElement, number: int, text: str) -> list[float]:
        """The slow path: rows with lists or unusual spellings, and finding the line at fault."""
        words, values, position = text.split(), [], 0
        try:
            for _, _, length_type in element.properties:
                value = parse_number(words[position]) if position < len(words) else 0.0
                position += 1 if length_type is None else 1 + max(0, int(value))
                if length_type is None:
                    values.append(value)
        except (ValueError, OverflowError):
            cause = f"line {number} has {words[position][:40]!r} where a number belongs"
            raise InputError(self.path, cause, "Correct that line") from None
        if position != len(words):
            cause = f"line {number} has {len(words)} values, and the header declares {position}"
            raise InputError(self.path, cause, "Correct that line, or export the file again")
        return values


def parse_number(word: str) -> float:
    """A number as programs print it, with a decimal comma or Microsoft's NaN and infinity too."""
    word = word.lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?(nan\(\w*\)|1\.#(ind|qnan|snan)0*)", word):
        return float("nan")
    return float(re.sub(r"1\.#inf0*$", "inf", word))


def looks_like_ply(start: bytes) -> bool:
    """Whether a file that begins with these bytes is a PLY."""
    return _MAGIC.match(decode(start)) is not None


def open_ply(path: Path) -> PlyFile:
    """Read a PLY's header. A file too short for the rows it declares is refused here."""
    with reading(path), path.open("rb") as file:
        start = read_start(file, _HEADER_LIMIT)
        file_size = file.seek(0, 2)
    text = start.decode(text_encoding := encoding_of(start), "replace")
    magic = _MAGIC.match(text)
    if magic is None:
        raise InputError(path, "is not a PLY file", "Pass a file that starts with the line 'ply'")
    # Binary rows may begin with a line feed, so the first line says what ends the last one.
    newline = r"\r" if magic[1] == "\r" else r"\r?\n"
    end = re.search(rf"[\r\n][ \t]*end_header[ \t]*({newline}|\Z)", text, re.IGNORECASE)
    if end is None:
        raise damaged(path, "its header has no end_header line")
    header = text[: end.end()].encode(text_encoding)
    ply = PlyFile(path, "", [], {}, len(header), text_encoding)
    for line in re.split(r"[\r\n]+", decode(header).strip())[1:-1]:
        try:
            _parse_header_line(ply, line.strip(" \t"))
        except (KeyError, IndexError, ValueError):
            raise damaged(path, f"its header has the invalid line {line[:60]!r}") from None
    for element in ply.elements.values():
        _drop_prefixes(element)
    if not ply.encoding or (text_encoding == "utf_16" and ply.encoding != "ascii"):
        raise damaged(path, "its header has no usable format line")
    _check_size(ply, file_size - ply.header_size, has_crlf=magic[1] == "\r\n")
    return ply


def ply_header(elements: Iterable[tuple[str, int, np.dtype]], comments: Sequence[str]) -> bytes:
    """The header of a little-endian file, given each element's name, row count and row type."""
    type_names = {dtype: name for name, dtype in reversed(_TYPES.items())}
    lines = ["ply", "format binary_little_endian 1.0"]
    for name, count, row in elements:
        lines.append(f"element {name} {count}")
        lines += [f"property {type_names[row[column]]} {column}" for column in row.names or ()]
    # Last, since some readers take the third line for the first element.
    lines += [f"comment {text}" for text in comments]
    return "\n".join([*lines, "end_header", ""]).encode()


def _parse_header_line(ply: PlyFile, line: str) -> None:
    keyword, *words = line.split() or [""]
    keyword = keyword.lower()
    if keyword in ("comment", "obj_info"):
        ply.comments.append(line[len(keyword) :].strip(" \t"))
    elif keyword == "format" and words[0].lower() in _ENCODINGS:
        ply.encoding = words[0].lower()
    elif keyword == "element":
        name, count = words[0].lower(), int(words[1])
        if count < 0 or name in ply.elements:
            raise ValueError(line)
        ply.elements[name] = PlyElement(name, count)
    elif keyword == "property":
        properties = list(ply.elements.values())[-1].properties
        *types, name = (word.lower() for word in words)
        if any(name == other.name for other in properties):
            raise ValueError(line)
        length_type = _TYPES[types[1]] if types[0] == "list" else None
        properties.append(PlyProperty(name, _TYPES[types[-1]], length_type))
    elif keyword:
        raise ValueError(line)


def _drop_prefixes(element: PlyElement) -> None:
    for index, each in enumerate(element.properties):
        name = without_prefix(each.name)
        if name != each.name and all(name != other.name for other in element.properties):
            element.properties[index] = each._replace(name=name)


def without_prefix(name: str) -> str:
    """CloudCompare, and converters for it, put a prefix on each property that it does not know."""
    return re.sub(r"^(scalar_|scal_)+(?=.)", "", name)


def _check_size(ply: PlyFile, body_size: int, has_crlf: bool) -> None:
    is_text, elements = ply.encoding == "ascii", ply.elements.values()
    least = -1 if is_text else 0  # A text file's last line needs no line break.
    for element in elements:
        sizes = [2 if is_text else p.least_size for p in element.properties]
        least += element.count * sum(sizes)
        if least > body_size:
            cause = f"its header declares {element.count:,} {element.name} rows"
            raise damaged(ply.path, f"{cause}, more than its {body_size:,} bytes of data can hold")
    if is_text or any(element.has_lists for element in elements) or body_size - least <= 2:
        return
    if has_crlf:
        raise damaged(ply.path, "its binary rows were changed by a conversion of line endings")
    log.warning("%s: %d bytes after the last row are ignored", ply.path, body_size - least)


def _block_sizes(count: int) -> Iterator[int]:
    return (min(BLOCK_ROWS, count - start) for start in range(0, count, BLOCK_ROWS))
