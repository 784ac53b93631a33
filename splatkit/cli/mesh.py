"""splatkit mesh"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from splatkit.cli.output import print_facts
from splatkit.cli.parsing import keywords, parse
from splatkit.core.reading import require_existing
from splatkit.exporting.options import MeshOptions, Switch
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Fuse a model's depth, as the scene's cameras see it, into a triangle mesh."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    out: tyro.conf.Positional[Path]
    """A .glb or .obj file, which gets a texture, or a .ply, which gets vertex colours."""
    scene: Path | None = None
    """The capture whose cameras to use. A run folder knows its own."""
    options: Annotated[MeshOptions, tyro.conf.arg(name="")] = field(default_factory=MeshOptions)
    downscale: float | None = None
    """Draw depth at round(size / F). By default a run folder's own, or 1."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    json: Switch = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "mesh", arguments)
    require_existing(flags.model)
    from splatkit.api.exports import export_mesh

    facts = export_mesh(**keywords(flags, arguments))
    print_facts(facts if flags.json else facts | {"shows_place": None}, flags.json)
