"""splatkit info"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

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
    from splatkit.api.info import describe

    print_facts(describe(flags.path, flags.capture), flags.json)
