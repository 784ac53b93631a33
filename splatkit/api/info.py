"""Describing and checking whatever a path holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from splatkit.api.inputs import open_unloaded
from splatkit.blocks.model import BlockedModel
from splatkit.core.transforms import calibrated
from splatkit.formats import is_model, read_any
from splatkit.formats.field_file import Field, describe_field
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
    model = read_any(path)
    if isinstance(model, Field):
        return {"path": str(path)} | describe_field(model)
    finite = model.finite_rows()
    survey, model = model.survey, calibrated(model)
    means, broken = model.means[finite], len(model) - int(finite.sum())
    return {
        "path": str(path),
        "method": model.method,
        "gaussians": len(model),
        "sh_degree": model.sh_degree,
        "antialiased": model.antialiased,
        "background": list(model.background),
        "offset": list(model.offset),
        "crs": model.crs or None,
        "up": model.up and list(model.up),
        "bounds": [means.amin(0).tolist(), means.amax(0).tolist()] if len(means) else None,
        **survey.describe(),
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
