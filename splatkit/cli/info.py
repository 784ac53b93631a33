"""splatkit info"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from splatkit.cli.inputs import blocked_model, paged_model
from splatkit.cli.output import print_facts
from splatkit.cli.parsing import parse
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Describe and check a scene or a model."""

    path: tyro.conf.Positional[Path]
    """A capture, a run folder or a model file."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "info", arguments)
    from splatkit.formats import is_model
    from splatkit.scenes import describe_capture

    if (paged := paged_model(flags.path, "cpu")) is not None:
        facts = {"kind": "paged model", "path": str(flags.path)} | paged.describe()
    elif blocked := blocked_model(flags.path, "cpu"):
        facts = {"kind": "blocked model", "path": str(flags.path)} | blocked.describe()
        if blocked.is_splats:
            facts |= _describe_model(flags.path)
    elif is_model(flags.path) or flags.path.suffix.lower() == ".ply":
        facts = {"kind": "model"} | _describe_model(flags.path)
    elif (flags.path / "checkpoint.safetensors").is_file():
        facts = {"kind": "unfinished run"} | _describe_checkpoint(flags.path)
    else:
        facts = {"kind": "scene"} | describe_capture(flags.path, flags.capture)
    print_facts(facts, flags.json)


def _describe_model(path: Path) -> dict[str, Any]:
    from splatkit.formats import read_any
    from splatkit.formats.field_file import Field, describe_field

    model = read_any(path)
    if isinstance(model, Field):
        return {"path": str(path)} | describe_field(model)
    finite = model.finite_rows()
    means, broken = model.means[finite], len(model) - int(finite.sum())
    return {
        "path": str(path),
        "method": model.method,
        "gaussians": len(model),
        "sh_degree": model.sh_degree,
        "antialiased": model.antialiased,
        "background": list(model.background),
        "offset": list(model.offset),
        "bounds": [means.amin(0).tolist(), means.amax(0).tolist()] if len(means) else None,
        "extra_columns": list(model.extras),
        "warnings": [f"{broken:,} Gaussians hold NaN or infinity."] if broken else [],
    }


def _describe_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    from splatkit.training.checkpoint import Checkpoint
    from splatkit.training.run_folder import RunFolder

    saved = Checkpoint.read(RunFolder(path).checkpoint, torch.device("cpu"))
    rows = {"gaussians": len(saved.table), "sh_degree": saved.identity["SH degree"]}
    return {
        "path": str(path),
        "method": saved.identity["method"],
        **(rows if saved.table.columns else {}),
        "steps": saved.steps,
        "warnings": ["The run has not finished; splatkit train --resume continues it."],
    }
