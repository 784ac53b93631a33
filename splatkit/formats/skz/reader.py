"""Reading .skz, a chunk at a time."""

from pathlib import Path

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.reading import damaged, parsing, require_plausible
from splatkit.formats.comments import from_comments
from splatkit.formats.skz.container import Cursor, Records, unpack_streams
from splatkit.formats.skz.header import (
    ANCHOR_ROWS,
    BASE_COMPONENTS,
    POSITION_COMPONENTS,
    Header,
    predictions,
)
from splatkit.formats.skz.positions import decode_positions
from splatkit.formats.skz.row import from_values, value_count

_LARGEST_HEADER = 1 << 23
_GRID_BYTES = 32
# A symbol and its escape; also more than any decoded number takes.
_MOST_BYTES_PER_NUMBER = 8


def read_skz(path: Path) -> StoredModel:
    with path.open("rb") as file, np.errstate(all="ignore"):
        records = Records(path, file)
        with parsing(path, "header"):
            header = Header.from_json(records.next(_LARGEST_HEADER), records.version)
            count = sum(header.chunks)
            if count == 0:
                raise ValueError("it lists no chunks")
            numbers = 4 + value_count(header.sh_degree) + sum(e.elements for e in header.extras)
            others = sum(entry.elements for entry in (*header.shared, *header.leading))
            require_plausible(path, count, 4 * (count * numbers + others), records.left)
        shared = _read_shared(path, header, records) if records.version > 1 else {}
        columns: dict[str, np.ndarray] = {}
        leading: dict[str, list[np.ndarray]] = {entry.name: [] for entry in header.leading}
        widest, start = numbers + sum(entry.shape[1] for entry in header.leading), 0
        for index, rows in enumerate(header.chunks):
            with parsing(path, f"chunk {index}"):
                cursor = Cursor(records.next(rows * widest * _MOST_BYTES_PER_NUMBER + 1024))
                chunk = _decode_chunk(header, rows, cursor)
                for entry in header.leading:
                    own = min(max(entry.shape[0] - start, 0), rows)
                    leading[entry.name].append(entry.decode(cursor, entry.shape[1], own).T)
                cursor.finish()
            for name, part in chunk.items():
                if name not in columns:
                    columns[name] = np.empty((count, *part.shape[1:]), part.dtype)
                columns[name][start : start + rows] = part
            start += rows
        if records.version == 1:
            shared = _read_shared(path, header, records)
        for name, parts in leading.items():
            shared[name] = np.ascontiguousarray(np.concatenate(parts))
        if records.left:
            raise damaged(path, f"{records.left:,} bytes follow its last record")
    attributes = from_comments(path, header.comments) | {
        "antialiased": header.antialiased,
        "offset": tuple(header.offset.tolist()),
        "background": tuple(header.background.tolist()),
        "method": header.method,
        "seen": header.seen,
    }
    return StoredModel.from_columns(columns, shared=shared, **attributes)


def _read_shared(path: Path, header: Header, records: Records) -> dict[str, np.ndarray]:
    if not header.shared:
        return {}
    with parsing(path, "record of shared tensors"):
        numbers = sum(entry.elements for entry in header.shared)
        cursor = Cursor(records.next(numbers * _MOST_BYTES_PER_NUMBER))
        shared = {
            entry.name: entry.decode(cursor, 1, entry.elements).reshape(entry.shape)
            for entry in header.shared
        }
        cursor.finish()
    return shared


def _decode_chunk(header: Header, rows: int, cursor: Cursor) -> dict[str, np.ndarray]:
    grid = cursor.take(_GRID_BYTES).view("<f8")
    components = _decode_components(header, rows, cursor)
    means = decode_positions(grid, components[:, :POSITION_COMPONENTS], cursor)
    columns = from_values(components[:, POSITION_COMPONENTS:])
    columns["means"] = means.astype(np.float32)
    for entry in header.extras:
        column = entry.decode(cursor, entry.elements, rows).T.reshape(rows, *entry.shape)
        columns[entry.name] = column
    return columns


def _decode_components(header: Header, rows: int, cursor: Cursor) -> np.ndarray:
    classes = cursor.take(rows)
    if classes.max() >= len(header.classes):
        raise ValueError("a row is of an unknown class")
    anchors = np.zeros((BASE_COMPONENTS, -(-rows // ANCHOR_ROWS)), np.int8)
    for component in np.flatnonzero(header.anchor_steps).tolist():
        anchors[component] = cursor.take(anchors.shape[1]).view(np.int8)
    sizes = np.bincount(classes, minlength=len(header.classes))
    counts = np.zeros(len(header.streams), np.int64)
    for index in np.flatnonzero(sizes):
        np.add.at(counts, header.classes[index].streams, sizes[index])
    streams = unpack_streams(cursor, counts.tolist(), header.streams)

    components = np.zeros((rows, POSITION_COMPONENTS + value_count(header.sh_degree)), np.float32)
    groups = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])
    for kind, members in zip(header.classes, groups, strict=True):
        if (size := len(members)) == 0:
            continue
        block = np.empty((len(kind.streams), size), np.float32)
        for component, stream in enumerate(kind.streams.tolist()):
            block[component], streams[stream] = streams[stream][:size], streams[stream][size:]
        block[:BASE_COMPONENTS] += predictions(
            anchors[:, members // ANCHOR_ROWS],
            header.anchor_steps[:, None],
            kind.steps[:BASE_COMPONENTS, None],
        )
        block *= kind.steps.astype(np.float32)[:, None]
        block += kind.centres.astype(np.float32)[:, None]
        components[members, : len(block)] = block.T
    return components
