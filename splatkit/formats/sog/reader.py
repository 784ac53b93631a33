"""Reading SOG versions 1 to 3, and streamed SOG."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.errors import InputError
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import (
    damaged,
    parsing,
    require_memory,
    require_plausible,
    whole_number,
)
from splatkit.formats.comments import custom_of, from_comments
from splatkit.formats.packing import (
    alpha_to_logit,
    as_gaussians,
    as_stored,
    empty_model,
    fill_rows,
    floats,
    from_smallest_three,
    model_bytes,
)
from splatkit.formats.sog.bundle import Bundle, open_bundle

PALETTE_COLUMNS = 64
_NEWEST_VERSION, _NEWEST_STREAMED_VERSION = 3, 1


def read_sog(path: Path) -> StoredModel:
    """`path` is a ZIP archive, a meta.json or a lod-meta.json, which gives its finest level."""
    parts, size = [], 0
    for part in read_sog_parts(path):
        parts.append(part)
        size += model_bytes(len(part), part.sh_rest.shape[1])
        require_memory(path, size if len(parts) == 1 else 2 * size)  # Merging makes a second copy.
    return _merged(parts) if parts[1:] else parts[0]


def _merged(parts: list[StoredModel]) -> StoredModel:
    from splatkit.core.transforms import merge

    return as_stored(merge([as_gaussians(part) for part in parts]))


def read_sog_parts(path: Path, level: int = 0) -> Iterator[StoredModel]:
    """A streamed SOG's level, a file at a time, and then its environment. Others are one part."""
    with parsing(path, "SOG description"), open_bundle(path) as bundle:
        meta = bundle.json()
        if "tree" in meta:
            yield from _read_streamed(bundle, meta, level)
        else:
            yield _read_single(bundle, meta)


def streamed_levels(path: Path) -> list[int]:
    """Each level's count of Gaussians, by the index alone. Empty for a SOG that is not streamed."""
    with parsing(path, "SOG description"), open_bundle(path) as bundle:
        meta, counts = bundle.json(), Counter[int]()
        if "tree" not in meta:
            return []
        for name in meta["filenames"]:
            bundle.beside(name).size()  # An upload that broke off lacks some.
        for lods in _leaves(meta):
            counts.update({int(key): whole_number(own["count"]) for key, own in lods.items()})
        return [counts[level] for level in sorted(counts)]


def _read_single(bundle: Bundle, meta: dict[str, Any]) -> StoredModel:
    version = whole_number(meta.get("version", 1))
    if not 1 <= version <= _NEWEST_VERSION:
        remedy = "Upgrade splatkit, or export it as SOG 2"
        raise InputError(bundle.path, f"is SOG version {version}", remedy)
    count = whole_number(meta["means"]["shape"][0] if version == 1 else meta["count"])
    names = [*meta["means"]["files"]]
    names += [meta[key]["files"][0] for key in ("scales", "quats", "sh0")]
    names += [meta["shN"]["files"][1]] if "shN" in meta else []
    palette = _palette(bundle, meta["shN"]) if "shN" in meta else np.zeros((1, 0, 3))
    stored_size = sum(bundle.beside(name).size() for name in set(names))
    require_plausible(bundle.path, count, model_bytes(count, palette.shape[1]), stored_size)
    images = [bundle.beside(name).image(count).reshape(-1, 4)[:count] for name in names]
    model = empty_model(bundle.path, count, palette.shape[1], **_attributes(bundle, meta))
    scale_table, colour_table = _byte_values(meta["scales"], 3), _byte_values(meta["sh0"], 3)
    opacity_table, channels = _opacity_logits(meta, version), np.arange(3)
    low, high = _bounds(meta["means"], 3)
    for start in range(0, count, BLOCK_ROWS):
        fine, coarse, scales, quats, colours, *labels = (
            image[start : start + BLOCK_ROWS].astype(np.int32) for image in images
        )
        logarithms = low + (fine + 256 * coarse)[:, :3] * ((high - low) / 65535)
        fill_rows(
            model,
            start,
            means=np.sign(logarithms) * np.expm1(np.abs(logarithms)),
            log_scales=scale_table[scales[:, :3], channels],
            quaternions=_rotations(bundle, quats, version),
            opacity_logits=opacity_table[colours[:, 3]],
            sh0=colour_table[colours[:, :3], channels],
        )
        if labels:
            places = np.array([1, 1 << 8, 1 << 16 if version == 3 else 0, 0])
            entries = labels[0] @ places
            if entries.max() >= len(palette):
                raise damaged(bundle.path, "a label lies outside its palette of harmonics")
            fill_rows(model, start, sh_rest=palette[entries])
    return model


def _leaves(meta: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each leaf's ranges of rows, by level."""
    nodes = [meta["tree"]]
    while nodes:
        node = nodes.pop()
        nodes += node.get("children", [])
        yield node.get("lods", {})


def _read_streamed(bundle: Bundle, meta: dict[str, Any], level: int) -> Iterator[StoredModel]:
    if (version := whole_number(meta.get("version", 1))) > _NEWEST_STREAMED_VERSION:
        raise InputError(bundle.path, f"is streamed SOG version {version}", "Upgrade splatkit")
    ranges: dict[str, set[tuple[int, int]]] = defaultdict(set)
    for own in filter(None, (lods.get(str(level)) for lods in _leaves(meta))):
        file, start, count = (whole_number(own[key]) for key in ("file", "offset", "count"))
        ranges[meta["filenames"][file]].add((start, start + count))
    if not ranges:
        raise damaged(bundle.path, f"its tree lists no Gaussians at level {level}")
    names = [*sorted(ranges), *filter(None, [meta.get("environment")])]
    attributes, first = _attributes(bundle, meta), None
    # Files may differ in their degree, and the parts of a model must not.
    degree = max(_degree(bundle, name) for name in names)
    for name in names:
        with _opened(bundle, name) as own_bundle:
            part = _read_single(own_bundle, own_bundle.json())
        used = np.full(len(part), name not in ranges)
        for start, end in ranges.get(name, ()):
            if end > len(part):
                raise damaged(bundle.path, f"its tree lists more Gaussians than {name} holds")
            used[start:end] = True
        first = as_stored(as_gaussians(part[:0]).with_sh_degree(degree)) if first is None else first
        yield dataclasses.replace(_merged([first, part[used]]), **attributes)


def _degree(bundle: Bundle, name: str) -> int:
    with _opened(bundle, name) as own:
        section = own.json().get("shN", {"bands": 0})
    return min(whole_number(section.get("bands", MAX_SH_DEGREE)), MAX_SH_DEGREE)


def _opened(bundle: Bundle, name: str) -> AbstractContextManager[Bundle]:
    part = bundle.beside(name)
    return nullcontext(part) if bundle.archive else open_bundle(bundle.path.parent / part.entry)


def _attributes(bundle: Bundle, meta: dict[str, Any]) -> dict[str, Any]:
    attributes = custom_of(meta) | from_comments(bundle.path, meta.get("comments", []))
    if meta.get("model") == "antialiased" or meta.get("antialias") is True:
        attributes["antialiased"] = True
    return attributes


def _palette(bundle: Bundle, section: dict[str, Any]) -> np.ndarray:
    """The harmonics [entries, K, 3] that the labels choose from."""
    entries = whole_number(section.get("count", 1 << 16))
    most_pixels = (max(entries, 1 << 16) + 4 * PALETTE_COLUMNS) * rest_count(4)
    source = bundle.beside(section["files"][0])
    require_plausible(bundle.path, entries, 12 * most_pixels, source.size())
    image = source.image(1, most_pixels)
    rest, remainder = divmod(image.shape[1], PALETTE_COLUMNS)
    if remainder or ("bands" in section and rest != rest_count(section["bands"])):
        raise damaged(bundle.path, f"its palette of harmonics is {image.shape[1]} pixels wide")
    codes = image[..., :3].reshape(-1, rest, 3)[:entries]
    return _byte_values(section, 1)[:, 0][codes]


def _byte_values(section: dict[str, Any], channels: int) -> np.ndarray:
    """What each byte means, [256, channels]: a codebook's entry, or a step between two bounds."""
    if "codebook" not in section:
        low, high = _bounds(section, channels)
        return floats(low + np.arange(256)[:, None] * ((high - low) / 255))
    # JSON has no infinity, so writers leave null, which becomes NaN in the rows that use it.
    codebook = floats(np.array(section["codebook"], np.float64).reshape(256, 1))
    return codebook.repeat(channels, 1)


def _bounds(section: dict[str, Any], channels: int) -> tuple[np.ndarray, np.ndarray]:
    bounds = np.array([section["mins"], section["maxs"]], np.float64).reshape(2, -1)
    if bounds.shape[1] < channels or not np.isfinite(bounds).all():
        raise ValueError("mins and maxs need one finite number per channel")
    return bounds[0, :channels], bounds[1, :channels]


def _opacity_logits(meta: dict[str, Any], version: int) -> np.ndarray:
    if version == 1:
        return _byte_values(meta["sh0"], 4)[:, 3]
    codes = np.arange(256, dtype=np.float32)
    return alpha_to_logit(codes / 255 if version == 2 else (codes / 204) ** 2)


def _rotations(bundle: Bundle, pixels: np.ndarray, version: int) -> np.ndarray:
    if version == 3:
        half_angles = (pixels[:, :3] - 128) / 127 * (math.pi / 2)
        length = np.linalg.norm(half_angles, axis=1, keepdims=True)
        return np.hstack([np.cos(length), half_angles * np.sinc(length / math.pi)])
    if pixels[:, 3].min() < 252:
        raise damaged(bundle.path, "its image of rotations is not valid")
    return from_smallest_three(pixels[:, 3] - 252, floats(pixels[:, :3]) / 127.5 - 1)
