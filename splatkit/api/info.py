"""Describing and checking whatever a path holds."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.api.inputs import open_unloaded
from splatkit.blocks.model import BlockedModel
from splatkit.core.terminal import Progress
from splatkit.core.transforms import calibrated
from splatkit.formats import is_model, read_field, read_model
from splatkit.formats.dispatch import levels_of, read_model_parts
from splatkit.formats.field_file import describe_field
from splatkit.placements.checkpoint import Checkpoint
from splatkit.scenes import SceneOptions, describe_capture
from splatkit.training.run_folder import RunFolder


def describe(path: Path, capture: SceneOptions) -> dict[str, Any]:
    """Of a capture, a run folder or a model file, ready for JSON."""
    model = open_unloaded(path, torch.device("cpu"))
    if isinstance(model, BlockedModel):
        facts = {"kind": "blocked model", "path": str(path)} | model.describe()
        return facts | _describe_model(path) if model.is_splats else facts
    if model is not None:
        return {"kind": "paged model", "path": str(path)} | model.describe()
    if is_model(path) or path.suffix.lower() == ".ply":
        return {"kind": "model"} | _describe_model(path)
    if RunFolder(path).checkpoint.is_file():
        return {"kind": "unfinished run"} | _describe_checkpoint(path)
    return {"kind": "scene"} | describe_capture(path, capture)


def _describe_model(path: Path) -> dict[str, Any]:
    if (field := read_field(path)) is not None:
        return {"path": str(path)} | describe_field(field)
    levels = levels_of(path)
    # A streamed scene may be far larger than memory.
    parts = read_model_parts(path) if levels else iter([read_model(path)])
    first, progress = next(parts), Progress("Reading Gaussians", sum(levels[:1]))
    model, count, broken, corners = calibrated(first), 0, 0, []
    for part in map(calibrated, itertools.chain([first], parts)):
        means = part.means[part.finite_rows()]
        count, broken = count + len(part), broken + len(part) - len(means)
        if len(means):
            corners += [
                end + end.new_tensor(np.subtract(part.offset, model.offset))
                for end in means.aminmax(dim=0)
            ]
        progress.advance(len(part))
    return {
        "path": str(path),
        "method": model.method,
        "gaussians": count,
        **({"levels": levels} if levels else {}),
        "sh_degree": model.sh_degree,
        "antialiased": model.antialiased,
        "background": list(model.background),
        "offset": list(model.offset),
        "crs": model.crs or None,
        "up": model.up and list(model.up),
        "bounds": [end.tolist() for end in torch.stack(corners).aminmax(dim=0)]
        if corners
        else None,
        **first.survey.describe(),
        "extra_columns": list(model.extras),
        "warnings": [f"{broken:,} Gaussians hold NaN or infinity."] if broken else [],
    }


def _describe_checkpoint(path: Path) -> dict[str, Any]:
    saved = Checkpoint.read(RunFolder(path).checkpoint, torch.device("cpu"))
    rows = {"gaussians": len(saved.table), "sh_degree": saved.identity["SH degree"]}
    return {
        "path": str(path),
        "method": saved.identity["method"],
        **(rows if saved.table.columns else {}),
        "steps": saved.steps,
        "warnings": ["The run has not finished; splatkit train --resume continues it."],
    }
