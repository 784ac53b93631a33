"""splatkit synth"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from splatkit.cli.parsing import parse
from splatkit.core.errors import InputError
from splatkit.core.terminal import command_line

_CLIP_FLAGS = ("views", "frames", "width", "height", "seed", "layout")


@dataclass(frozen=True)
class Flags:
    """Generate a scene with known ground truth."""

    kind: tyro.conf.Positional[Literal["object", "city", "mirror", "dynamic"]]
    """A still life, an aerial survey that grows with --views, shiny things, or a clip."""
    out: tyro.conf.Positional[Path]
    """A new or empty folder."""
    views: int | None = None
    """How many photos, or cameras of a clip."""
    frames: int | None = None
    """The instants of a clip."""
    width: int | None = None
    """In pixels. One side implies the other."""
    height: int | None = None
    """In pixels."""
    seed: int = 0
    """Varies cameras, points and flaws. The world stays the same."""
    layout: str | None = None
    """How cameras and points are stored; docs/reference/data-sets.md lists the layouts."""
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
    from splatkit.scenes.synth.clip import generate_clip

    defaults = vars(Flags(flags.kind, flags.out))
    given = {name: value for name, value in vars(flags).items() if value != defaults[name]}
    is_clip = flags.kind == "dynamic"
    for name in given:
        if name not in _CLIP_FLAGS if is_clip else name == "frames":
            flag = f"--{name.replace('_', '-')}"
            raise InputError(flag, f"does not apply to synth {flags.kind}", "Leave it out")
    if is_clip:
        generate_clip(flags.out, **given)
    else:
        generate_scene(flags.kind, flags.out, **given)
    print(f"To train it: {command_line('splatkit', 'train', '--scene', flags.out, '--eval')}")
