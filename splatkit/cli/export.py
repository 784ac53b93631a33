"""splatkit export"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from splatkit.cli.output import print_facts
from splatkit.cli.parsing import keywords, parse
from splatkit.core.reading import require_existing
from splatkit.core.sizes import format_size
from splatkit.exporting.options import (
    Budget,
    Edits,
    FileOptions,
    LodOptions,
    MapOptions,
    PageOptions,
)
from splatkit.scenes.options import SceneOptions

Facts = dict[str, Any]
_SAID_OTHERWISE = ("shows_place", "test_sizes", "background")


@dataclass(frozen=True)
class Flags:
    """Write a model in another format, edited and compressed, and say what that cost."""

    model: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL")]
    """A run folder or a model file."""
    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """Its suffix names the format: .skz (smallest), .sog, .spz, .ply, .splat, .glb and others;
    .html for a page to share; .tif for an orthophoto or a height map; .las or .laz for points;
    .colmap for a folder of the cameras and photos. FOLDER/lod-meta.json is a streamed scene with
    levels of detail. A name such as frame_%04d.ply gives a clip as a sequence of files.
    A fitted field is decoded: to .tif, to a mesh, or to .npy."""
    scene: Path | None = None
    """The capture, to fit the file to and to score it on. A run folder knows its own."""
    downscale: float | None = None
    """Box-filter photos to round(size / F). By default a run folder's own, or 1."""
    time: float | None = None
    """Write this instant of a clip, from 0 to 1. Only .skz, .html and .safetensors hold it all."""
    photo_names: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let an .html page list its cameras by their photos' file names, not by number."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    budget: Annotated[Budget, tyro.conf.arg(name="")] = field(default_factory=Budget)
    edits: Annotated[Edits, tyro.conf.arg(name="")] = field(default_factory=Edits)
    options: Annotated[FileOptions, tyro.conf.arg(name="")] = field(default_factory=FileOptions)
    page: Annotated[PageOptions, tyro.conf.arg(name="")] = field(default_factory=PageOptions)
    map: MapOptions = field(default_factory=MapOptions)
    lod: LodOptions = field(default_factory=LodOptions)
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "export", arguments)
    require_existing(flags.model)
    from splatkit.api.exports import export

    facts = export(**keywords(flags, arguments))
    print_facts(facts if flags.json else _readable(facts), flags.json)


def _readable(facts: Facts) -> Facts:
    """Each figure on one line with what it was before."""
    forms: dict[str, Callable[[Any], str]] = {
        "bytes": format_size,
        "first_picture_bytes": format_size,
        "ratio": "{:.1f}x".format,
        "gaussians": "{:,}".format,
        "psnr": "{:.2f} dB".format,
        "psnr_worst": "{:.2f} dB".format,
        "ssim": "{:.3f}".format,
        "seconds": "{:.1f}".format,
    }
    names = {"bytes": "size", "psnr": "PSNR", "ssim": "SSIM", "sh_degree": "SH degree"}
    names["first_picture_bytes"] = "first picture"
    names["psnr_worst"] = "worst photo" if facts.get("psnr_before") else "worst part"
    lines = {}
    for name, value in facts.items():
        if name in forms and value is not None:
            before = facts.get(f"{name}_before")
            value = forms[name](value) + ("" if before is None else f" (was {forms[name](before)})")
        if not name.endswith("_before") and name not in _SAID_OTHERWISE:
            lines[names.get(name, name)] = value
    return lines
