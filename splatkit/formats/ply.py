"""Splat PLY: written in the original 3DGS layout, read by property name in any dialect."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from splatkit.core import clip
from splatkit.core.columns import StoredModel
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.lazy import torch
from splatkit.core.ply_file import BLOCK_ROWS, PlyElement, PlyFile, ply_header
from splatkit.core.reading import damaged
from splatkit.formats.comments import from_comments, to_comments
from splatkit.formats.packing import (
    alpha_to_logit,
    empty_model,
    fill_rows,
    standard_rows,
)

if TYPE_CHECKING:
    from splatkit.core.gaussians import Gaussians


_XYZ, _RGB = ("x", "y", "z"), ("red", "green", "blue")
# The thickness given to a 2D Gaussian, as the logarithm of its share of the shorter side.
_FLAT_LOG_THICKNESS = -7.0


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def table(rows: np.ndarray, names: Sequence[str], dtype: type = np.float32) -> np.ndarray:
    """Some fields of a structured array as [rows, names]. It may be a view of them."""
    if not names:
        return np.zeros((len(rows), 0), dtype)
    return np.asarray(structured_to_unstructured(rows[list(names)]), dtype)


def rest_names(path: Path, names: Sequence[str]) -> list[str]:
    """The f_rest properties among `names`, in numerical order."""
    rest = numbered("f_rest", sum(bool(re.fullmatch(r"f_rest_\d+", name)) for name in names))
    if len(rest) % 3 or not set(rest) <= set(names):
        raise damaged(path, f"its {len(rest)} f_rest properties are not a whole set")
    return rest


def holds_splats(ply: PlyFile) -> bool:
    """False for point clouds and meshes."""
    names = ply.elements["vertex"].names if "vertex" in ply.elements else ()
    return not {"scale_0", "rot_0", "f_dc_0", "packed_position"}.isdisjoint(names)


def write_ply(model: Gaussians, path: Path) -> None:
    write_ply_parts([model], len(model), path)


def write_ply_parts(parts: Iterable[Gaussians], rows: int, path: Path) -> None:
    """A model of `rows` rows, in one or more parts. All but the rows is taken from the first."""
    parts = (clip.posed(part, 0.0) if clip.is_clip(part) else part for part in parts)
    first = next(parts)
    names = [*_XYZ, "nx", "ny", "nz", *numbered("f_dc", 3)]
    names += numbered("f_rest", 3 * first.sh_rest.shape[1])
    names += ["opacity", *numbered("scale", 3), *numbered("rot", 4)]
    row = np.dtype([(name, "<f4") for name in names])
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(ply_header([("vertex", rows, row)], to_comments(first)))
        for part in itertools.chain([first], parts):
            for start in range(0, len(part), BLOCK_ROWS):
                file.write(_as_stored(standard_rows(part, slice(start, start + BLOCK_ROWS))))


def _as_stored(block: Gaussians) -> memoryview:
    columns = [
        block.means,
        torch.zeros_like(block.means),
        block.sh0,
        block.sh_rest.transpose(1, 2).flatten(1),
        block.opacity_logits[:, None],
        block.log_scales,
        block.quaternions,
    ]
    return torch.cat(columns, 1).contiguous().numpy().data


def read_ply(ply: PlyFile) -> StoredModel:
    if not holds_splats(ply):
        is_mesh = "face" in ply.elements and ply.elements["face"].count > 0
        cause = f"is a {'mesh' if is_mesh else 'point cloud'}, not a Gaussian splat model"
        raise InputError(ply.path, cause, "Pass a trained model, or train one with splatkit train")
    attributes = from_comments(ply.path, ply.comments)
    return model_from_rows(ply.path, ply.elements["vertex"], ply.blocks("vertex"), **attributes)


def is_plain(ply: PlyFile) -> bool:
    """Whether it has 3D Gaussians whose blocks can be decoded each on its own."""
    vertex = ply.elements.get("vertex")
    if vertex is None or not {"x", "scale_2"} <= set(vertex.names):
        return False
    return vertex.count > 0 and vertex.dtype["x"] != np.float64


def read_ply_parts(ply: PlyFile) -> Iterator[StoredModel]:
    attributes = from_comments(ply.path, ply.comments)
    for _, rows in ply.blocks("vertex"):
        block = dataclasses.replace(ply.elements["vertex"], count=len(rows))
        yield model_from_rows(ply.path, block, [(0, rows)], **attributes)


def model_from_rows(
    path: Path, vertex: PlyElement, blocks: Iterable[tuple[int, np.ndarray]], **attributes: Any
) -> StoredModel:
    """Decode blocks of rows whose fields carry the property names of a splat PLY."""
    _require_properties(path, vertex.names)
    rest = rest_names(path, vertex.names)
    if "filter_3d" in vertex.names:
        attributes["antialiased"] = True
    if "scale_2" not in vertex.names:
        log.warning("%s: its 2D Gaussians are loaded as thin 3D ones", path)
    model = empty_model(path, vertex.count, len(rest) // 3, **attributes)
    origin = np.zeros(3)
    for start, rows in blocks:
        if vertex.dtype["x"] == np.float64:
            means = table(rows, _XYZ, np.float64)
            origin = _origin_near(means) if start == 0 else origin
            means = means - origin
        else:
            means = table(rows, _XYZ)
        log_scales, opacity_logits = _scales_and_opacities(rows, vertex.names)
        fill_rows(
            model,
            start,
            means=means,
            log_scales=log_scales,
            quaternions=table(rows, numbered("rot", 4)),
            opacity_logits=opacity_logits,
            sh0=_base_colours(rows, vertex.names),
            sh_rest=table(rows, rest).reshape(len(rows), 3, len(rest) // 3).swapaxes(1, 2),
        )
    model.offset = tuple((origin + model.offset).tolist())
    return model


def _origin_near(means: np.ndarray) -> np.ndarray:
    from splatkit.core.transforms import origin_near

    return origin_near(torch.tensor(means)).numpy()


def _require_properties(path: Path, names: Sequence[str]) -> None:
    needed = [*_XYZ, *numbered("scale", 2), *numbered("rot", 4)]
    needed += _RGB if "red" in names and "f_dc_0" not in names else numbered("f_dc", 3)
    needed += [] if "opacity_linear" in names else ["opacity"]
    if missing := [name for name in needed if name not in names]:
        cause = f"lacks the splat properties {', '.join(missing)}"
        raise InputError(path, cause, "Export it as a standard 3D Gaussian splatting PLY")


def _base_colours(rows: np.ndarray, names: Sequence[str]) -> np.ndarray:
    if "f_dc_0" in names:
        return table(rows, numbered("f_dc", 3))
    stored = rows.dtype["red"]
    return rgb_to_sh0(table(rows, _RGB) / (1 if stored.kind == "f" else np.iinfo(stored).max))


def _scales_and_opacities(rows: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    log_scales = table(rows, numbered("scale", 3 if "scale_2" in names else 2))
    if "scale_2" not in names:
        thickness = log_scales.min(1, keepdims=True) + _FLAT_LOG_THICKNESS
        log_scales = np.hstack([log_scales, thickness])
    if "opacity" in names:
        logits = table(rows, ["opacity"])[:, 0]
    else:
        logits = alpha_to_logit(table(rows, ["opacity_linear"])[:, 0])
    if "filter_3d" in names:
        # Mip-Splatting keeps its smoothing filter apart: it widens a Gaussian and dims it to match.
        log_filter = np.log(np.abs(table(rows, ["filter_3d"])))
        widened = np.logaddexp(2 * log_scales, 2 * log_filter) / 2
        logits = alpha_to_logit(np.exp((log_scales - widened).sum(1)) / (1 + np.exp(-logits)))
        log_scales = widened
    return log_scales, logits
