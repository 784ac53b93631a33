"""splatkit render"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from splatkit.cli.parsing import keywords, parse
from splatkit.core.errors import InputError
from splatkit.core.reading import require_existing
from splatkit.core.terminal import printable
from splatkit.exporting.options import FrameOptions
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Draw a model to a video, or to a folder of PNG files."""

    models: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="MODEL")]
    """A run folder or a model file. Several splat models are drawn together."""
    out: Path
    """FILE.mp4, or a folder for the pictures."""
    scene: Path | None = None
    """The capture whose cameras to use, with or without its photos. A run folder knows its own."""
    options: Annotated[FrameOptions, tyro.conf.arg(name="")] = field(default_factory=FrameOptions)
    downscale: float | None = None
    """Draw the scene's cameras at round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "render", arguments)
    require_existing(*flags.models)
    from splatkit.api.exports import export_frames

    given = keywords(flags, arguments)
    paths = given.pop("models")
    if not paths:
        raise InputError("MODEL", "is missing", "Pass a run folder or a model file")
    facts = export_frames(**given | (_together(flags, given) if paths[1:] else {"model": paths[0]}))
    count, fps = facts["frames"], facts["fps"]
    what = f"frames ({count / fps:.3g} s)" if fps else "pictures"
    print(printable(f"Wrote {count:,} {what} to {flags.out}"))


def _together(flags: Flags, given: dict[str, Any]) -> dict[str, Any]:
    """As `splatkit view` shows them, with the cameras of the first run folder."""
    from splatkit.api.inputs import optional_scene_for
    from splatkit.core.transforms import merge
    from splatkit.formats import read_model
    from splatkit.kernels.backend import choose_device

    model = merge([read_model(path) for path in flags.models]).to(choose_device(flags.device))
    run = next(filter(Path.is_dir, flags.models), None)
    scene = optional_scene_for(run, flags.scene, flags.downscale, given["capture"])
    return {"model": model, "scene": scene, "downscale": None, "capture": None}
