"""PlayCanvas compressed PLY: 16 bytes a Gaussian, relative to the bounds of its chunk of 256."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatkit.core.files import atomic_path
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rgb_to_sh0, sh0_to_rgb
from splatkit.core.ply_file import BLOCK_ROWS, PlyFile, ply_header
from splatkit.core.reading import damaged
from splatkit.formats import packing
from splatkit.formats.comments import PLAYCANVAS_UP, from_comments, to_comments
from splatkit.formats.packing import alpha_to_logit, empty_model, fill_rows
from splatkit.formats.ply import numbered, rest_names, table

_CHUNK = 256
_VECTOR_BITS, _ROTATION_BITS, _COLOUR_BITS = (11, 10, 11), (2, 10, 10, 10), (8, 8, 8, 8)
_POSITION, _SCALE, _COLOUR = (
    [f"{end}_{prefix}{axis}" for end in ("min", "max") for axis in axes]
    for prefix, axes in (("", "xyz"), ("scale_", "xyz"), ("", "rgb"))
)
_CHUNK_ROW = np.dtype([(name, "<f4") for name in _POSITION + _SCALE + _COLOUR])
_PACKED = [f"packed_{name}" for name in ("position", "rotation", "scale", "color")]
_VERTEX_ROW = np.dtype([(name, "<u4") for name in _PACKED])
_SH_RANGE = 4.0
# Thinner than this share of its length, a Gaussian looks no different; it only widens the bounds.
_THINNEST_LOG_RATIO = -14.0


def is_compressed(ply: PlyFile) -> bool:
    return "vertex" in ply.elements and "packed_position" in ply.elements["vertex"].names


def write_compressed_ply(model: Gaussians, path: Path) -> None:
    rows = packing.drawable_rows(model, path)
    rows = rows[_tight_order(model.means.detach().cpu()[rows].double().numpy())]
    sh_row = np.dtype([(name, "u1") for name in numbered("f_rest", 3 * model.sh_rest.shape[1])])
    elements = [
        ("chunk", math.ceil(len(rows) / _CHUNK), _CHUNK_ROW),
        ("vertex", len(rows), _VERTEX_ROW),
    ]
    elements += [("sh", len(rows), sh_row)] if model.sh_degree else []
    clipped = displaced = 0
    with atomic_path(path) as partial, partial.open("wb") as file:
        positions = [file.write(ply_header(elements, to_comments(model)))]
        for _, count, row in elements[:2]:
            positions.append(positions[-1] + count * row.itemsize)
        for block_rows in rows.split(BLOCK_ROWS):
            block = packing.tidy_rows(model, block_rows)
            chunks, vertices, harmonics = _encode(block)
            for index, section in enumerate((chunks, vertices, harmonics)):
                file.seek(positions[index])
                positions[index] += file.write(section.tobytes())
            clipped += packing.count_outside(block.sh_rest, -_SH_RANGE, _SH_RANGE)
            stored = _from_bounds(
                _fractions(vertices[:, 0], _VECTOR_BITS), torch.from_numpy(chunks[:, :6])
            )
            displaced += packing.count_displaced(block, stored)
    packing.warn_clipped(path, len(rows), harmonics=clipped)
    packing.warn_displaced(path, len(rows), displaced)


def read_compressed_ply(ply: PlyFile) -> Gaussians:
    vertex, chunk, sh = (ply.elements.get(name) for name in ("vertex", "chunk", "sh"))
    if not (vertex and chunk):
        raise damaged(ply.path, "it is a compressed PLY without chunks")
    if missing := (set(_PACKED) - set(vertex.names)) | ({*_POSITION, *_SCALE} - set(chunk.names)):
        raise damaged(ply.path, f"it lacks the properties {', '.join(sorted(missing))}")
    if chunk.count * _CHUNK < vertex.count or (sh and sh.count != vertex.count):
        raise damaged(ply.path, "its elements disagree on the number of Gaussians")
    rest = rest_names(ply.path, sh.names) if sh else []
    attributes = {"usual_up": PLAYCANVAS_UP} | from_comments(ply.path, ply.comments)
    model = empty_model(ply.path, vertex.count, len(rest) // 3, **attributes)
    all_chunks = ply.read("chunk")
    for start, rows in ply.blocks("vertex"):
        chunks = all_chunks[start // _CHUNK : (start + BLOCK_ROWS) // _CHUNK]
        positions, rotations, scales, colours = (rows[name] for name in _PACKED)
        rotation = packing.unpack_bits(rotations, _ROTATION_BITS)
        rgb, alpha = _fractions(colours, _COLOUR_BITS).split([3, 1], 1)
        if set(_COLOUR) <= set(chunk.names):
            rgb = _from_bounds(rgb, table(chunks, _COLOUR))
        fill_rows(
            model,
            start,
            means=_from_bounds(_fractions(positions, _VECTOR_BITS), table(chunks, _POSITION)),
            log_scales=_from_bounds(_fractions(scales, _VECTOR_BITS), table(chunks, _SCALE)),
            quaternions=packing.from_smallest_three(rotation[:, 0], rotation[:, 1:] / 511.5 - 1),
            opacity_logits=alpha_to_logit(alpha[:, 0]),
            sh0=rgb_to_sh0(rgb),
        )
    for start, rows in ply.blocks("sh") if rest else ():
        codes = table(rows, rest)
        centred = codes + 0.5 - 0.5 * (codes == 0) + 0.5 * (codes == 255)
        sh_rest = (centred / 128 - 1) * _SH_RANGE
        fill_rows(model, start, sh_rest=sh_rest.view(len(rows), 3, -1).transpose(1, 2))
    return model


def _tight_order(points: np.ndarray) -> Tensor:
    """The leaves of a k-d tree, one per chunk. A Morton curve's jumps would stretch some chunks."""
    order, spans = np.arange(len(points)), [(0, len(points))]
    while spans:
        start, end = spans.pop()
        chunks = math.ceil((end - start) / _CHUNK)
        if half := chunks // 2 * _CHUNK:
            inside = points[order[start:end]]
            along_longest = inside[:, np.ptp(inside, axis=0).argmax()]
            order[start:end] = order[start:end][np.argpartition(along_longest, half)]
            spans += [(start, start + half), (start + half, end)]
    return torch.from_numpy(order)


def _encode(block: Gaussians) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of the three elements, for whole chunks of Gaussians."""
    thinnest = block.log_scales.amax(1, keepdim=True) + _THINNEST_LOG_RATIO
    positions, position_bounds = _to_bounds(block.means)
    scales, scale_bounds = _to_bounds(block.log_scales.maximum(thinnest))
    rgb, colour_bounds = _to_bounds(sh0_to_rgb(block.sh0))
    largest, others = packing.smallest_three(block.quaternions)
    rotations = torch.cat([largest[:, None] / 3, (others + 1) / 2], 1)
    fractions = [positions, rotations, scales, torch.cat([rgb, block.opacities[:, None]], 1)]
    widths = [_VECTOR_BITS, _ROTATION_BITS, _VECTOR_BITS, _COLOUR_BITS]
    words = [
        packing.pack_bits((values * (2 ** torch.tensor(bits) - 1)).round(), bits)
        for values, bits in zip(fractions, widths, strict=True)
    ]
    harmonics = (block.sh_rest.transpose(1, 2) / _SH_RANGE + 1) * 128
    chunks = torch.cat([position_bounds, scale_bounds, colour_bounds], 1)
    return chunks.numpy(), np.stack(words, 1), packing.to_bytes(harmonics.floor()).numpy()


def _to_bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    """Values [N, 3] as fractions of their chunks' ranges, and those as [chunks, low and high]."""
    chunks = torch.cat([values, values[-1:].expand(-len(values) % _CHUNK, 3)]).view(-1, _CHUNK, 3)
    low, high = chunks.double().aminmax(dim=1, keepdim=True)
    fractions = (chunks - low) / (high - low).clamp_min(1e-300)
    return fractions.view(-1, 3)[: len(values)], torch.cat([low, high], 2)[:, 0].float()


def _from_bounds(fractions: Tensor, bounds: Tensor) -> Tensor:
    low, high = bounds.double()[torch.arange(len(fractions)) // _CHUNK].split(3, 1)
    return (low + fractions * (high - low)).float()


def _fractions(words: np.ndarray, widths: tuple[int, ...]) -> Tensor:
    return packing.unpack_bits(words, widths) / (2 ** torch.tensor(widths) - 1)
