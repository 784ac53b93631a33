"""splatkit fit"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from splatkit.cli.output import print_facts
from splatkit.cli.parsing import parse
from splatkit.core.reading import require_existing
from splatkit.fitting.settings import FitSettings


@dataclass(frozen=True)
class Flags:
    """Fit a neural field to an image, to the signed distance of a closed mesh, or to a volume."""

    kind: tyro.conf.Positional[Literal["image", "sdf", "volume"]]
    input: tyro.conf.Positional[Path]
    """image: TIFF, PNG, JPEG or WebP. sdf: PLY, OBJ, STL, OFF or glTF. volume: .npy, .npz or a
    TIFF stack."""
    out: Path | None = None
    """The folder for the results. By default runs/NAME, numbered so as never to replace a run."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the run that --out holds."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    settings: Annotated[FitSettings, tyro.conf.arg(name="")] = field(default_factory=FitSettings)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "fit", arguments)
    require_existing(flags.input)
    from splatkit.fitting.run import fit
    from splatkit.training.run_folder import default_folder

    out = flags.out or default_folder(flags.input.stem or flags.kind)
    metrics = fit(flags.kind, flags.input, out, flags.settings, flags.overwrite)
    print_facts({"folder": str(out)} | metrics, flags.json)
