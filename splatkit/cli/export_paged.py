"""splatkit export, for a model that memory does not hold."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError

if TYPE_CHECKING:
    from splatkit.cli.export import Flags
    from splatkit.core.gaussians import Gaussians
    from splatkit.offload.model import PagedModel
    from splatkit.offload.selection import Selection


def is_streamed(flags: Flags) -> bool:
    """Whether the file can be written a part at a time."""
    name, edits = flags.out.name.lower(), flags.edits
    is_plain = name.endswith((".ply", ".safetensors")) and not name.endswith(".compressed.ply")
    return is_plain and not (edits.merge or edits.drop_floaters or flags.budget.most_bytes())


def export_streamed(model: PagedModel, flags: Flags) -> dict[str, Any]:
    from splatkit.compress.subject import edited
    from splatkit.core.transforms import merge
    from splatkit.formats.native import write_native_parts
    from splatkit.formats.ply import write_ply_parts
    from splatkit.products.whereabouts import check_model

    selection, edits = _selection(model, flags), replace(flags.edits, crop=None)
    parts = (edited(part, edits).model for part in selection.parts() if len(part))
    first = next(parts)
    # A move may give each part an offset of its own, and the file has one.
    rest = (part if part.offset == first.offset else merge([first[:0], part]) for part in parts)
    write = write_ply_parts if flags.out.suffix.lower() == ".ply" else write_native_parts
    write(itertools.chain([first], rest), selection.count, flags.out)
    return {
        "bytes": flags.out.stat().st_size,
        "gaussians": selection.count,
        "gaussians_before": len(model),
        "sh_degree": first.sh_degree,
        "shows_place": check_model(flags.out, first),
    }


def load_selected(model: PagedModel, flags: Flags) -> tuple[Gaussians, Flags]:
    """The rows that --crop and --keep leave, and the flags that are then still to be followed."""
    from splatkit.core.transforms import merge

    selection = _selection(model, flags)
    if selection.count > model.most_rows:
        cause = (
            f"has {selection.count:,} Gaussians to export, and this needs them all in memory, "
            f"where the run's limits hold {model.most_rows:,}"
        )
        remedy = "Pass --crop or --keep, or write a plain .ply or .safetensors"
        raise InputError(flags.model, cause, remedy)
    if flags.budget.count(1) is not None:
        flags = replace(flags, budget=replace(flags.budget, keep=None))
    return merge(list(selection.parts())), flags


def _selection(model: PagedModel, flags: Flags) -> Selection:
    from splatkit.offload.selection import Selection

    selection = Selection(model, flags.edits.crop)
    if not selection.count:
        subject = "--crop" if len(model) else flags.model
        raise InputError(subject, "holds no Gaussians", "splatkit info gives a model's bounds")
    if (count := flags.budget.count(selection.count)) is not None:
        selection.keep(count)
    return selection
