"""splatkit export"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from splatkit.cli.export_field import export_field
from splatkit.cli.export_page import export_page
from splatkit.cli.export_paged import export_streamed, is_streamed, load_selected
from splatkit.cli.export_products import (
    COLMAP_SUFFIX,
    MAP_SUFFIXES,
    export_capture,
    export_colmap,
    export_map,
)
from splatkit.cli.export_subject import subject_of
from splatkit.cli.inputs import optional_scene_for, paged_model
from splatkit.cli.output import print_facts
from splatkit.cli.parsing import parse
from splatkit.compress.budget import Budget
from splatkit.compress.edits import Edits
from splatkit.core.errors import InputError, log
from splatkit.core.sizes import format_size
from splatkit.products.map_options import MapOptions
from splatkit.scenes.options import SceneOptions

if TYPE_CHECKING:
    from splatkit.compress.subject import Subject
    from splatkit.core.gaussians import Gaussians
    from splatkit.scenes import Scene

Facts = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    """Write a model in another format, edited and compressed, and say what that cost."""

    model: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL")]
    """A run folder or a model file."""
    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """Its suffix names the format: .skz (smallest), .sog, .spz, .ply, .splat, .glb and others;
    .html for a page to share; .tif for an orthophoto or a height map; .colmap for a folder of the
    cameras and photos. A fitted field is decoded: to .tif, to a mesh, or to .npy."""
    scene: Path | None = None
    """The capture, to fit the file to and to score it on. A run folder knows its own."""
    downscale: float | None = None
    """Box-filter photos to round(size / F). By default a run folder's own, or 1."""
    time: float | None = None
    """Write this instant of a clip, from 0 to 1. Only .skz, .html and .safetensors hold it all."""
    photo_names: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let an .html page list its cameras by their photos' file names, not by number."""
    device: str = "auto"
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    budget: Annotated[Budget, tyro.conf.arg(name="")] = field(default_factory=Budget)
    edits: Annotated[Edits, tyro.conf.arg(name="")] = field(default_factory=Edits)
    map: MapOptions = field(default_factory=MapOptions)
    capture: SceneOptions = field(default_factory=SceneOptions)


def _model_file(subject: Subject, flags: Flags) -> Facts:
    return _write_and_score(subject, flags, flags.out)


def _page(subject: Subject, flags: Flags) -> Facts:
    return export_page(subject, flags, _write_and_score)


# What is not a model file, by OUT's suffix. Each writes `flags.out` and returns what to print.
_PRODUCTS: dict[str, Callable[[Subject, Flags], Facts]] = {
    **dict.fromkeys(MAP_SUFFIXES, export_map),
    COLMAP_SUFFIX: export_colmap,
    ".html": _page,
}
_UNSIZED = (*MAP_SUFFIXES, COLMAP_SUFFIX)
_SAID_OTHERWISE = ("shows_place", "test_sizes", "background")


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "export", arguments)
    started = time.perf_counter()
    from splatkit.formats import is_model, read_field, read_model
    from splatkit.kernels.backend import choose_device

    if (field := read_field(flags.model)) is not None:
        return print_facts(export_field(field, flags), flags.json)
    write, paged = _writer(flags), paged_model(flags.model, flags.device)
    if paged is None and write is export_colmap and not is_model(flags.model):
        facts = export_capture(flags)
    elif paged is None:
        facts = _export(
            read_model(flags.model).to(choose_device(flags.device)), write, flags, arguments
        )
    elif is_streamed(flags):
        with closing(paged):
            facts = export_streamed(paged, flags)
    else:
        with closing(paged):
            model, remaining = load_selected(paged, flags)
        facts = _export(model, write, remaining, arguments) | {"gaussians_before": len(paged)}
    facts = {"file": str(flags.out), **facts, "seconds": time.perf_counter() - started}
    print_facts(facts if flags.json else _readable(facts), flags.json)


def _export(
    model: Gaussians,
    write: Callable[[Subject, Flags], Facts],
    flags: Flags,
    arguments: Sequence[str],
) -> Facts:
    from splatkit.compress.subject import is_shown_by
    from splatkit.training.held_out import seen_by

    if not len(model):
        raise InputError(flags.model, "holds no Gaussians", "Pass another model")
    scene = _scene(flags, arguments)
    if scene and flags.out.suffix.lower() not in _UNSIZED and not is_shown_by(model, scene):
        cause = "The model does not look like its photos, as after a move or a crop"
        log.warning(f"Going on without {scene.path}. {cause}.")
        scene = None
    if scene:
        model = replace(model, seen=seen_by(flags.model, scene, model.seen))
    subject, flags = subject_of(model, flags, scene)
    return write(replace(subject, tune_on_photos=not _learned_exposure(flags.model)), flags)


def _writer(flags: Flags) -> Callable[[Subject, Flags], Facts]:
    """Refuses a bad OUT before any work is done."""
    from splatkit.formats import SUFFIXES

    out, sources = flags.out, [flags.model, *flags.edits.merge]
    own = "model.safetensors", "checkpoint.safetensors", "scene.ply"
    kept = [*sources, *(source / name for source in sources for name in own)]
    if out.exists() and any(source.exists() and out.samefile(source) for source in kept):
        raise InputError(out, "is the model that is being exported", "Pass another name")
    if flags.map != MapOptions() and out.suffix.lower() not in MAP_SUFFIXES:
        raise InputError(out, "is no map, which the --map flags are for", "End its name in .tif")
    if flags.photo_names and out.suffix.lower() != ".html":
        raise InputError(out, "is no page, which --photo-names is for", "End its name in .html")
    if flags.budget != Budget() and out.suffix.lower() in _UNSIZED:
        cause = "is no model file, which --size, --keep and --steps are for"
        raise InputError(out, cause, "Leave them out")
    if flags.budget.steps and out.name.lower().endswith(tuple(set(SUFFIXES) - {".skz"})):
        raise InputError("--steps", "is for .skz, which alone is fine-tuned", "Leave it out")
    if product := _PRODUCTS.get(out.suffix.lower()):
        return product
    if not out.name.lower().endswith(SUFFIXES) or out.is_dir():
        cause = "is a folder" if out.is_dir() else "has no suffix that names a format"
        names = ", ".join(filter(None, [*SUFFIXES, *_PRODUCTS]))
        raise InputError(out, cause, f"Pass a file name that ends in one of {names}")
    return _model_file


def _scene(flags: Flags, arguments: Sequence[str]) -> Scene | None:
    # Exported photos keep their size, whatever size the run trained at.
    downscale = flags.downscale or (1 if flags.out.suffix.lower() == COLMAP_SUFFIX else None)
    return optional_scene_for(flags.model, flags.scene, downscale, flags.capture, arguments)


def _learned_exposure(model: Path) -> bool:
    """Such a run has left each photo's exposure behind, and tuning must not bring it back."""
    from splatkit.training.config import Config
    from splatkit.training.config_file import read_config
    from splatkit.training.run_folder import RunFolder

    stored = RunFolder(model).config
    return stored.is_file() and read_config(stored, Config()).splats.exposure


def _write_and_score(subject: Subject, flags: Flags, path: Path) -> Facts:
    """Write a model file at `path`, and measure it as it decodes."""
    from splatkit.compress.writing import write_within
    from splatkit.formats import read_model
    from splatkit.products.whereabouts import check_model

    write_within(subject, path, flags.budget)
    decoded, size = read_model(path).to(subject.model.device), path.stat().st_size
    source_size = sum(map(_stored_size, [flags.model, *flags.edits.merge]))
    return {
        "bytes": size,
        "bytes_before": source_size,
        "ratio": source_size / size,
        "gaussians": len(decoded),
        "gaussians_before": len(subject.whole),
        "sh_degree": decoded.sh_degree,
        **subject.score(decoded),
        "shows_place": check_model(flags.out, decoded),
    }


def _stored_size(model: Path) -> int:
    """A run folder counts as its PLY, and a loose SOG as all of its images."""
    for file in (model / "scene.ply", model / "model.safetensors", model):
        if file.is_file() and file.suffix != ".json":
            return file.stat().st_size
    images = (model if model.is_dir() else model.parent).rglob("*.webp")
    return sum(image.stat().st_size for image in images) or model.stat().st_size


def _readable(facts: Facts) -> Facts:
    """Each figure on one line with what it was before."""
    forms: dict[str, Callable[[Any], str]] = {
        "bytes": format_size,
        "ratio": "{:.1f}x".format,
        "gaussians": "{:,}".format,
        "psnr": "{:.2f} dB".format,
        "psnr_worst": "{:.2f} dB".format,
        "ssim": "{:.3f}".format,
        "seconds": "{:.1f}".format,
    }
    names = {"bytes": "size", "psnr": "PSNR", "ssim": "SSIM", "sh_degree": "SH degree"}
    names["psnr_worst"] = "worst photo" if facts.get("psnr_before") else "worst part"
    lines = {}
    for name, value in facts.items():
        if name in forms and value is not None:
            before = facts.get(f"{name}_before")
            value = forms[name](value) + ("" if before is None else f" (was {forms[name](before)})")
        if not name.endswith("_before") and name not in _SAID_OTHERWISE:
            lines[names.get(name, name)] = value
    return lines
