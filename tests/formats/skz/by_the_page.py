"""A decoder that follows docs/formats/skz.md line by line and shares nothing with the package."""

import io
import json
import math
import struct
import zlib

CODES = {"float16": "e", "float32": "f", "float64": "d", "int8": "b", "uint8": "B"}
CODES |= {"int16": "h", "int32": "i", "int64": "q", "bool": "?"}


def decode(content):
    """The header, each row as a dict of columns, and the shared tensors as flat lists."""
    file = io.BytesIO(content)
    signature, version = struct.unpack("<4sI", file.read(8))
    assert signature == b"SKZ\x1a"
    header = json.load(record(file))
    data = record(file) if header["shared"] and version == 2 else None
    rows, shared = [], {entry["name"]: [] for entry in header.get("leading", ())}
    for count in header["chunks"]:
        content = record(file)
        start, rows = len(rows), rows + chunk(content, count, header)
        for entry in header.get("leading", ()):
            own = min(max(entry["shape"][0] - start, 0), count)
            elements = [numbers(content, own, entry) for _ in range(entry["shape"][1])]
            shared[entry["name"]] += [element[r] for r in range(own) for element in elements]
        assert not content.read()
    data = record(file) if header["shared"] and version == 1 else data
    shared |= {e["name"]: numbers(data, math.prod(e["shape"]), e) for e in header["shared"]}
    assert not file.read()
    return header, rows, shared


def record(file):
    stored, inflated, checksum = struct.unpack("<III", file.read(12))
    data = file.read(stored)
    assert zlib.crc32(data) == checksum
    data = zlib.decompress(data)
    assert len(data) == inflated
    return io.BytesIO(data)


def zigzag(code):
    return (code >> 1) ^ -(code & 1)


def planes(data, count, code):
    block = data.read(count * struct.calcsize("<" + code))
    return [struct.unpack("<" + code, block[index::count])[0] for index in range(count)]


def numbers(data, count, entry):
    if entry["step"]:
        return [zigzag(code) * entry["step"] for code in planes(data, count, "I")]
    return planes(data, count, CODES[entry["dtype"]])


def fields(data, widths):
    bits = int.from_bytes(data.read(math.ceil(sum(widths) / 8)), "little")
    found = []
    for width in widths:
        found.append(bits & (1 << width) - 1)
        bits >>= width
    return found


def chunk(data, count, header):
    *origin, unit = struct.unpack("<4d", data.read(32))
    classes, anchor_steps = data.read(count), header["anchor_steps"]
    anchors = {j: planes(data, math.ceil(count / 32), "b") for j in range(13) if anchor_steps[j]}
    symbols = []
    for stream, bits in enumerate(header["streams"]):
        total = sum(header["classes"][label]["streams"].count(stream) for label in classes)
        symbols.append([(s, s == 2**bits - 1) for s in fields(data, [bits] * total)])
    escapes = iter(planes(data, sum(escaped for s in symbols for _, escaped in s), "I"))
    streams = [iter([zigzag(s + (next(escapes) if e else 0)) for s, e in each]) for each in symbols]

    values = [[0.0] * (10 + 3 * (header["sh_degree"] + 1) ** 2) for _ in range(count)]
    for label, kind in enumerate(header["classes"]):
        for j, step in enumerate(kind["steps"]):
            for r in (r for r in range(count) if classes[r] == label):
                q = next(streams[kind["streams"][j]])
                if j in anchors:
                    q += math.floor(anchors[j][r >> 5] * anchor_steps[j] / step + 0.5)
                values[r][j] = kind["centres"][j] + q * step

    lows = iter(fields(data, [int(value[1] - value[0]) for value in values for _ in range(3)]))
    state, rows = [0, 0, 0], []
    for value in values:
        shift, top, octant = map(int, value[:3])
        for axis in range(3):
            state[axis] ^= (((octant >> axis) & 1) << top) | (next(lows) << shift)
        means = [origin[a] + ((state[a] >> shift) + 0.5) * 2**shift * unit for a in range(3)]
        rows.append({"means": means, **attributes(value)})
    for entry in header["extras"]:
        elements = [numbers(data, count, entry) for _ in range(math.prod(entry["shape"]))]
        for r, row in enumerate(rows):
            row[entry["name"]] = [element[r] for element in elements]
    return rows


def attributes(value):
    a, b, c = value[6:9]
    s = a * a + b * b + c * c
    alpha = min(max(value[9], 2**-12), 1 - 2**-12)
    colors = []
    for k in range(10, len(value), 3):
        y, u, v = value[k] / 3**0.5, value[k + 1] / 2**0.5, value[k + 2] / 6**0.5
        colors.append([y + u + v, y - 2 * v, y - u + v])
    return {
        "log_scales": value[3:6],
        "quaternions": [part / (1 + s) for part in (1 - s, 2 * a, 2 * b, 2 * c)],
        "opacity_logits": math.log(alpha / (1 - alpha)),
        "sh0": colors[0],
        "sh_rest": colors[1:],
    }
