"""splatkit eval"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from splatkit.cli.output import print_facts
from splatkit.cli.parsing import keywords, parse
from splatkit.core.reading import require_existing
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Score a model on the test photos of a scene that it has not trained on."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    scene: Path | None = None
    """The capture. A run folder knows its own."""
    downscale: float | None = None
    """Box-filter photos to round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    background: Annotated[tuple[float, float, float] | None, tyro.conf.arg(metavar="R G B")] = None
    """The colour behind the model and behind transparent photos, from 0 to 1. By default the
    model's own: black for splats and white for a field, unless it trained on another."""
    method: str | None = None
    """package.module:Class, for a run of your own method that overrides render."""
    compare: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Write each photo, its render and their difference side by side into this folder."""
    lpips: bool = True
    """Also LPIPS, on VGG fed values from 0 to 1 as splatting papers do. The network is a download
    of 553 MB, once, and takes a CPU seconds for each photo."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "eval", arguments)
    require_existing(flags.model)
    from splatkit.api.scoring import evaluate

    scores = evaluate(**keywords(flags, arguments))
    if flags.json:
        print_facts(scores.details, as_json=True)
        return
    worst_first = sorted(scores.per_view.items(), key=lambda item: item[1]["psnr"])
    lines = [
        f"{one['psnr']:5.2f} dB  SSIM {one['ssim']:.3f}  "
        + (f"LPIPS {one['lpips']:.3f}  {name}" if "lpips" in one else name)
        for name, one in worst_first
    ]
    print_facts(scores.details | {"per_view": lines}, as_json=False)
