"""Reading SOG versions 1 to 3, and the finest level of a streamed SOG."""

import dataclasses
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rest_count
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import (
    damaged,
    parsing,
    require_memory,
    require_plausible,
    whole_number,
)
from splatkit.core.transforms import merge
from splatkit.formats.comments import PLAYCANVAS_UP, from_comments
from splatkit.formats.packing import (
    alpha_to_logit,
    empty_model,
    fill_rows,
    from_array,
    from_smallest_three,
    model_bytes,
)
from splatkit.formats.sog.bundle import Bundle, open_bundle

PALETTE_COLUMNS = 64
_NEWEST_VERSION = 3


def read_sog(path: Path) -> Gaussians:
    """`path` is a ZIP archive, a meta.json or a lod-meta.json."""
    with parsing(path, "SOG description"), open_bundle(path) as bundle:
        meta = bundle.json()
        return _read_streamed(bundle, meta) if "tree" in meta else _read_single(bundle, meta)


def _read_single(bundle: Bundle, meta: dict[str, Any]) -> Gaussians:
    version = whole_number(meta.get("version", 1))
    if not 1 <= version <= _NEWEST_VERSION:
        remedy = "Upgrade splatkit, or export it as SOG 2"
        raise InputError(bundle.path, f"is SOG version {version}", remedy)
    count = whole_number(meta["means"]["shape"][0] if version == 1 else meta["count"])
    names = [*meta["means"]["files"]]
    names += [meta[key]["files"][0] for key in ("scales", "quats", "sh0")]
    names += [meta["shN"]["files"][1]] if "shN" in meta else []
    palette = _palette(bundle, meta["shN"]) if "shN" in meta else torch.zeros(1, 0, 3)
    stored_size = sum(bundle.beside(name).size() for name in set(names))
    require_plausible(bundle.path, count, model_bytes(count, palette.shape[1]), stored_size)
    images = [bundle.beside(name).image(count).reshape(-1, 4)[:count] for name in names]
    model = empty_model(bundle.path, count, palette.shape[1], **_attributes(bundle, meta))
    scale_table, colour_table = _byte_values(meta["scales"], 3), _byte_values(meta["sh0"], 3)
    opacity_table, channels = _opacity_logits(meta, version), torch.arange(3)
    low, high = _bounds(meta["means"], 3)
    for start in range(0, count, BLOCK_ROWS):
        fine, coarse, scales, quats, colours, *labels = (
            from_array(image[start : start + BLOCK_ROWS], np.int64) for image in images
        )
        logarithms = low + (fine + 256 * coarse)[:, :3] * ((high - low) / 65535)
        fill_rows(
            model,
            start,
            means=logarithms.sign() * logarithms.abs().expm1(),
            log_scales=scale_table[scales[:, :3], channels],
            quaternions=_rotations(bundle, quats, version),
            opacity_logits=opacity_table[colours[:, 3]],
            sh0=colour_table[colours[:, :3], channels],
        )
        if labels:
            places = torch.tensor([1, 1 << 8, 1 << 16 if version == 3 else 0, 0])
            entries = (labels[0] * places).sum(1)
            if entries.max() >= len(palette):
                raise damaged(bundle.path, "a label lies outside its palette of harmonics")
            fill_rows(model, start, sh_rest=palette[entries])
    return model


def _read_streamed(bundle: Bundle, meta: dict[str, Any]) -> Gaussians:
    ranges, nodes = defaultdict(set), [meta["tree"]]
    while nodes:
        node = nodes.pop()
        nodes += node.get("children", [])
        if finest := node.get("lods", {}).get("0"):
            file, start, count = (whole_number(finest[key]) for key in ("file", "offset", "count"))
            ranges[meta["filenames"][file]].add((start, start + count))
    if not ranges:
        raise damaged(bundle.path, "its tree lists no Gaussians at the finest level")
    parts, size = [], 0
    for name, spans in sorted(ranges.items()):
        whole = _read_named(bundle, name)
        used = torch.zeros(len(whole), dtype=torch.bool)
        for start, end in spans:
            if end > len(whole):
                raise damaged(bundle.path, f"its tree lists more Gaussians than {name} holds")
            used[start:end] = True
        parts.append(whole[used])
        size += model_bytes(len(parts[-1]), whole.sh_rest.shape[1])
        require_memory(bundle.path, 2 * size)  # Merging makes a second copy.
    if meta.get("environment"):
        parts.append(_read_named(bundle, meta["environment"]))
    return dataclasses.replace(merge(parts), **_attributes(bundle, meta))


def _read_named(bundle: Bundle, name: str) -> Gaussians:
    part = bundle.beside(name)
    if bundle.archive is not None:
        return _read_single(part, part.json())
    with open_bundle(bundle.path.parent / part.entry) as loose:
        return _read_single(loose, loose.json())


def _attributes(bundle: Bundle, meta: dict[str, Any]) -> dict[str, Any]:
    attributes = {"usual_up": PLAYCANVAS_UP} | from_comments(bundle.path, meta.get("comments", []))
    if meta.get("model") == "antialiased" or meta.get("antialias") is True:
        attributes["antialiased"] = True
    return attributes


def _palette(bundle: Bundle, section: dict[str, Any]) -> Tensor:
    """The harmonics [entries, K, 3] that the labels choose from."""
    entries = whole_number(section.get("count", 1 << 16))
    most_pixels = (max(entries, 1 << 16) + 4 * PALETTE_COLUMNS) * rest_count(4)
    source = bundle.beside(section["files"][0])
    require_plausible(bundle.path, entries, 12 * most_pixels, source.size())
    image = source.image(1, most_pixels)
    rest, remainder = divmod(image.shape[1], PALETTE_COLUMNS)
    if remainder or ("bands" in section and rest != rest_count(section["bands"])):
        raise damaged(bundle.path, f"its palette of harmonics is {image.shape[1]} pixels wide")
    codes = from_array(image[..., :3].reshape(-1, rest, 3)[:entries], np.int32)
    return _byte_values(section, 1)[:, 0][codes]


def _byte_values(section: dict[str, Any], channels: int) -> Tensor:
    """What each byte means, [256, channels]: a codebook's entry, or a step between two bounds."""
    if "codebook" not in section:
        low, high = _bounds(section, channels)
        return (low + torch.arange(256)[:, None] * ((high - low) / 255)).float()
    # JSON has no infinity, so writers leave null, which becomes NaN in the rows that use it.
    codebook = from_array(np.array(section["codebook"], np.float64).reshape(256, 1))
    return codebook.expand(256, channels)


def _bounds(section: dict[str, Any], channels: int) -> tuple[Tensor, Tensor]:
    bounds = np.array([section["mins"], section["maxs"]], np.float64).reshape(2, -1)
    if bounds.shape[1] < channels or not np.isfinite(bounds).all():
        raise ValueError("mins and maxs need one finite number per channel")
    return torch.from_numpy(bounds[0, :channels]), torch.from_numpy(bounds[1, :channels])


def _opacity_logits(meta: dict[str, Any], version: int) -> Tensor:
    if version == 1:
        return _byte_values(meta["sh0"], 4)[:, 3]
    codes = torch.arange(256)
    return alpha_to_logit(codes / 255 if version == 2 else (codes / 204) ** 2)


def _rotations(bundle: Bundle, pixels: Tensor, version: int) -> Tensor:
    if version == 3:
        half_angles = (pixels[:, :3] - 128) / 127 * (math.pi / 2)
        length = half_angles.norm(dim=1, keepdim=True)
        return torch.cat([length.cos(), half_angles * torch.sinc(length / math.pi)], 1)
    if pixels[:, 3].min() < 252:
        raise damaged(bundle.path, "its image of rotations is not valid")
    return from_smallest_three(pixels[:, 3] - 252, pixels[:, :3] / 127.5 - 1)
