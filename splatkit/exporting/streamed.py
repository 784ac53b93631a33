"""A streamed scene: a model of any size as levels of detail, made in bounded memory.

The rows are sorted on disk into regions that memory holds. Each region is cut into leaves, and
merged level by level until all regions together fit in memory. From there on a level is made
whole, and can be fitted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.compress.merging import merge_down
from splatkit.compress.parts import placed_rows
from splatkit.core.errors import InputError, log
from splatkit.core.files import partial_path
from splatkit.core.gaussians import Gaussians
from splatkit.core.terminal import Progress
from splatkit.core.transforms import merge, turned
from splatkit.exporting.edits import EditedModel
from splatkit.exporting.level_fitting import LevelFitter
from splatkit.exporting.options import LodOptions
from splatkit.exporting.request import Request
from splatkit.formats.packing import tidy_rows
from splatkit.formats.sog.streamed import StreamedWriter, writing_streamed
from splatkit.methods.drawing import SplatRenderer, as_plain_splats
from splatkit.placements.paged.cutting import cut_gaussians
from splatkit.placements.paged.external_sort import sorted_regions

# Each level has this share of the one before: about half, and a tenth after three.
_SHRINK = 0.1 ** (1 / 3)
_FEWEST_COARSE_LEVELS = 3
# The index grows with the leaves, and the first picture waits for it.
_USUAL_LEAVES, _LEAF_ROWS = 1024, (1 << 13, 1 << 17)
_FEWEST_FILES, _SMALLEST_FILE = 8, 1 << 14
# The sky lies this many times as far from the middle as most of the model does.
_SKY_DISTANCE, _MOST_OF_THE_MODEL = 8, 0.8
_MOST_SKY_ROWS = 1 << 14


@dataclass(frozen=True)
class Rows:
    """All `count` rows of an edited model. `parts` starts again from the first on each call."""

    parts: Callable[[], Iterator[Gaussians]]
    count: int


def write_streamed(
    edited: EditedModel, request: Request, rows: Rows | None = None
) -> dict[str, Any]:
    """Write the edited model; or `rows`, of which it is then a sample."""
    out, options = request.out, request.lod
    plain = as_plain_splats(edited.model, out)
    sample = _as_stored(plain, edited)
    if not len(sample):
        raise InputError(request.name, "has no Gaussians that can be drawn", "Pass another model")
    fitter = LevelFitter(edited, request.budget.steps)
    rows = rows or Rows(lambda: iter([plain]), len(plain))
    shares = _level_shares(rows.count, options.coarsest)
    file_rows = [
        min(options.file, max(_SMALLEST_FILE, int(share * rows.count) // _FEWEST_FILES))
        for share in shares
    ]
    with writing_streamed(out, sample, file_rows) as writer, partial_path(out.parent) as scratch:
        regions = _regions(rows, edited, sample, options.memory, scratch)
        is_sky = _sky_test(sample, rows.count)
        level, model, leaves = _write_regions(writer, regions, is_sky, rows.count, shares, options)
        _write_whole_levels(writer, model, leaves, shares, level, fitter)
        writer.kind = replace(sample, seen=sample.seen | fitter.seen)
    kept = writer.levels[0].rows + len(writer.environment)
    if kept < rows.count:
        log.warning(f"{out}: {rows.count - kept:,} Gaussians with NaN or infinity are left out.")
    always = out.stat().st_size + writer.environment_bytes
    return {
        "bytes": always + sum(level.bytes for level in writer.levels),
        "first_picture_bytes": always + writer.levels[-1].bytes,
        "gaussians": kept,
        "levels": [level.rows for level in writer.levels],
        "environment": len(writer.environment),
        "fitted_levels": fitter.fitted,
        "sh_degree": sample.sh_degree,
        "up": request.up,
    }


def _level_shares(count: int, coarsest: int) -> list[float]:
    steps = math.ceil(math.log(coarsest / count, _SHRINK))
    return [_SHRINK**level for level in range(max(steps, _FEWEST_COARSE_LEVELS) + 1)]


def _as_stored(part: Gaussians, edited: EditedModel) -> Gaussians:
    """The rows that can be drawn, as plain splats on the CPU, in the file's coordinates."""
    plain = replace(SplatRenderer.of(part).plain(), extras={}, shared={}, method="splats")
    tidy = tidy_rows(plain, torch.arange(len(plain)))
    tidy.opacity_logits.clamp_(-20, 20)  # Infinite ones are how others store 0 and 1.
    columns: dict[str, Any] = tidy.columns()
    plain = replace(plain, **columns)
    if plain.offset != edited.model.offset:  # A move may give each part an offset of its own.
        plain = merge([replace(plain[:0], offset=edited.model.offset), plain])
    return turned(plain[placed_rows(plain)], edited.turn)


def _regions(
    rows: Rows, edited: EditedModel, kind: Gaussians, most: int, scratch: Path
) -> Iterator[Gaussians]:
    """Compact parts of space, each with at most `most` rows and the attributes of `kind`."""
    shapes = {name: column.shape[1:] for name, column in kind.columns().items()}

    def numbers() -> Iterator[np.ndarray]:
        progress = Progress("Sorting Gaussians", rows.count)
        for part in rows.parts():
            columns = _as_stored(part, edited).columns().values()
            yield torch.cat([column[..., None].flatten(1) for column in columns], 1).numpy()
            progress.advance(len(part))

    for region in sorted_regions(numbers, rows.count, most, scratch):
        pieces = torch.from_numpy(region).split([shape.numel() for shape in shapes.values()], 1)
        columns: dict[str, Any] = {
            name: piece.reshape(len(region), *shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }
        yield replace(kind, **columns)


def _sky_test(sample: Gaussians, count: int) -> Callable[[Tensor], Tensor]:
    """Which centres are far from all else. They are few, since every picture waits for them."""
    middle = sample.means.median(0).values
    distances = (sample.means - middle).norm(dim=1).numpy()
    shares = [_MOST_OF_THE_MODEL, max(0, 1 - _MOST_SKY_ROWS / count)]
    usual, least = np.quantile(distances, shares, method="higher").tolist()
    return lambda means: (means - middle).norm(dim=1) > max(_SKY_DISTANCE * usual, least)


def _write_regions(
    writer: StreamedWriter,
    regions: Iterator[Gaussians],
    is_sky: Callable[[Tensor], Tensor],
    count: int,
    shares: list[float],
    options: LodOptions,
) -> tuple[int, Gaussians, Tensor]:
    """Write the sky, and the levels that memory cannot hold. Returns the next, with its leaves."""
    held = min(sum(share * count > options.memory for share in shares), len(shares) - 1)
    leaf_rows = options.leaf or int(np.clip(count // _USUAL_LEAVES, *_LEAF_ROWS))
    progress, first_leaf = Progress("Merging Gaussians", count), 0
    skies, models, numbers = [], [], []
    for region in regions:
        is_far = is_sky(region.means)
        skies.append(region[is_far])
        if not len(model := region[~is_far]):
            continue
        leaves, finest = _leaves(model, leaf_rows), len(model)
        for level in range(held):
            writer.add(level, model, leaves.int() + first_leaf)
            model, leaves = merge_down(model, leaves, round(shares[level + 1] * finest))
        models.append(model)
        numbers.append(leaves.int() + first_leaf)
        first_leaf = int(numbers[-1].max()) + 1
        progress.advance(len(region))
    if len(sky := merge(skies)):
        writer.add_environment(sky)
    return held, merge(models), torch.cat(numbers)


def _leaves(model: Gaussians, most: int) -> Tensor:
    leaves = np.empty(len(model), np.int32)
    reaches = model.scales.amax(1).numpy()
    for number, rows in enumerate(cut_gaussians(model.means.numpy(), reaches, most)):
        leaves[rows] = number
    return torch.from_numpy(leaves)


def _write_whole_levels(
    writer: StreamedWriter,
    model: Gaussians,
    leaves: Tensor,
    shares: list[float],
    first: int,
    fitter: LevelFitter,
) -> None:
    """`model` is level `first`."""
    finest = len(model) / shares[first]
    for level in range(first, len(shares)):
        finer = model if level > first else None
        model, leaves = merge_down(model, leaves, round(shares[level] * finest))
        log.info(f"Level {level} of {len(shares) - 1}: {len(model):,} Gaussians.")
        model = fitter.fit(model, finer, writer.environment) if level else model
        writer.add(level, model, leaves)
