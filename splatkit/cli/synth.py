"""splatkit synth"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from splatkit.cli.output import command_line
from splatkit.cli.parsing import parse


@dataclass(frozen=True)
class Flags:
    """Generate a scene with known ground truth."""

    kind: tyro.conf.Positional[Literal["object", "city", "mirror"]]
    """A still life, or an aerial survey that grows with --views."""
    out: tyro.conf.Positional[Path]
    """A new or empty folder."""
    views: int | None = None
    width: int | None = None
    height: int | None = None
    seed: int = 0
    layout: str = "colmap"
    """How cameras and points are stored; docs/generated-scenes.md lists the layouts."""
    depths: tyro.conf.FlagCreatePairsOff[bool] = False
    """Also write each photo's depth."""
    cut_out: Literal["alpha", "mask"] | None = None
    """Mark the backdrop as transparent, or as black in masks."""
    scale: float = 1.0
    """Store the world multiplied by this."""
    shift: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """And then moved by this."""
    exposure_stops: float = 0.0
    """Vary the training photos' exposure by up to this much either way."""
    pose_noise_degrees: float = 0.0
    """Turn each stored training camera by this much."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "synth", arguments)
    from splatkit.scenes.synth import generate_scene

    generate_scene(**vars(flags))
    print(f"To train it: {command_line('splatkit', 'train', '--scene', flags.out, '--eval')}")
