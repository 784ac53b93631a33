"""splatkit render"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from splatkit.cli.parsing import keywords, parse
from splatkit.core.terminal import printable
from splatkit.exporting.options import FrameOptions
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Draw a model to a video, or to a folder of PNG files."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    out: Path
    """FILE.mp4, or a folder for the pictures."""
    scene: Path | None = None
    """The capture whose cameras to use. A run folder knows its own."""
    options: Annotated[FrameOptions, tyro.conf.arg(name="")] = field(default_factory=FrameOptions)
    downscale: float | None = None
    """Draw the scene's cameras at round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    device: str = "auto"
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "render", arguments)
    from splatkit.api.exports import export_frames

    facts = export_frames(**keywords(flags, arguments))
    count, fps = facts["frames"], facts["fps"]
    what = f"frames ({count / fps:.3g} s)" if fps else "pictures"
    print(printable(f"Wrote {count:,} {what} to {flags.out}"))
