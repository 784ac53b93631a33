"""splatkit info"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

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
    print_facts(describe(flags.path, flags.capture), flags.json)


def describe(path: Path, capture: SceneOptions) -> dict[str, Any]:
    """Each kind imports only what it needs, and the usual ones do without torch."""
    from splatkit.formats import is_model
    from splatkit.formats.describe import describe_model

    if _may_be_unloaded(path) and (facts := _describe_unloaded(path)):
        return facts
    if is_model(path) or path.suffix.lower() == ".ply":
        return {"kind": "model"} | describe_model(path)
    if (checkpoint := path / "checkpoint.safetensors").is_file():
        return {"kind": "unfinished run", "path": str(path)} | _describe_checkpoint(checkpoint)
    from splatkit.scenes import describe_capture

    return {"kind": "scene"} | describe_capture(path, capture)


def _may_be_unloaded(path: Path) -> bool:
    """Whether it is a folder with blocks, or with tensor files that no ordinary run has."""
    from splatkit.formats.tensor_file import kind_of

    patterns = "*.safetensors", "*.pending", "rank-*/*.safetensors"
    kinds = {kind_of(file) for pattern in patterns for file in path.glob(pattern)}
    return bool(kinds - {"model", "field", "checkpoint"}) or (path / "blocks.json").is_file()


def _describe_unloaded(path: Path) -> dict[str, Any] | None:
    import torch

    from splatkit.api.inputs import open_unloaded
    from splatkit.blocks.model import BlockedModel
    from splatkit.formats.describe import describe_model

    model = open_unloaded(path, torch.device("cpu"))
    if isinstance(model, BlockedModel):
        facts = {"kind": "blocked model", "path": str(path)} | model.describe()
        return facts | describe_model(path) if model.is_splats else facts
    return None if model is None else {"kind": "paged model", "path": str(path)} | model.describe()


def _describe_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    from splatkit.placements.checkpoint import Checkpoint

    saved = Checkpoint.read(path, torch.device("cpu"))
    rows = {"gaussians": len(saved.table), "sh_degree": saved.identity["SH degree"]}
    return {
        "method": saved.identity["method"],
        **(rows if saved.table.columns else {}),
        "steps": saved.steps,
        "warnings": ["The run has not finished; splatkit train --resume continues it."],
    }
