"""Exporting a model that memory does not hold: a part at a time, or else a selection of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from splatkit.core import clip, elastic
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import merge, turned
from splatkit.exporting.edits import apply_edits
from splatkit.exporting.export import Facts, SceneFinder, export_rows, export_splats
from splatkit.exporting.options import Budget, Edits
from splatkit.exporting.request import Request
from splatkit.exporting.sequence import is_sequence
from splatkit.exporting.streamed import Rows
from splatkit.exporting.whereabouts import check_model
from splatkit.formats.native import write_native_parts
from splatkit.formats.ply import write_ply_parts
from splatkit.methods.drawing import for_format
from splatkit.training.held_out import seen_by
from splatkit.training.paged.model import PagedModel
from splatkit.training.paged.selection import FileModel, Selection

_SAMPLED_ROWS, _FEWEST_HELD = 200_000, 1 << 16


def export_paged(model: PagedModel, request: Request, find_scene: SceneFinder) -> Facts:
    """As `export_splats`, for a model that memory does not hold."""
    if request.is_streamed and can_stream(model.empty, request):
        memory = min(request.lod.memory, max(_FEWEST_HELD, model.most_rows))
        return stream_parts(
            model, replace(request, lod=replace(request.lod, memory=memory)), find_scene
        )
    if _is_written_in_parts(model.empty, request):
        return _write_in_parts(model, request)
    count, (selected, request) = len(model), _load_selected(model, request)
    model.close()
    return export_splats(selected, request, find_scene) | {"gaussians_before": count}


def can_stream(kind: Gaussians, request: Request) -> bool:
    """Whether a streamed scene can be made without the whole model in memory."""
    needs_whole = request.edits.merge or request.edits.drop_floaters or request.time is not None
    is_subset = elastic.is_elastic(kind) and request.budget.keep is not None
    return not (needs_whole or is_subset or clip.is_clip(kind))


def stream_parts(model: PagedModel | FileModel, request: Request, find_scene: SceneFinder) -> Facts:
    selection, edits = _selection(model, request), replace(request.edits, crop=None)
    stride = -(-selection.count // min(_SAMPLED_ROWS, request.lod.memory))
    picked = (
        elastic.ordinary(part)[::stride].map_columns(torch.clone) for part in selection.parts()
    )
    first = next(picked)
    sample = merge([first, *(replace(part, shared={}) for part in picked)])

    def parts() -> Iterator[Gaussians]:
        for part in filter(len, selection.parts()):
            yield apply_edits(elastic.ordinary(part), edits).model

    rows, is_cropped = Rows(parts, selection.count), request.edits.crop is not None
    facts = export_rows(sample, rows, replace(request, edits=edits), find_scene(), is_cropped)
    return facts | {"gaussians_before": len(model)}


def _is_written_in_parts(kind: Gaussians, request: Request) -> bool:
    """Whether the file can be written a part at a time."""
    name, edits = request.out.name.lower(), request.edits
    is_changed = edits != Edits() or request.budget != Budget()
    if request.up != "keep" or is_sequence(request):
        return False
    if request.time is not None or (
        is_changed and (clip.is_clip(kind) or elastic.is_elastic(kind))
    ):
        return False
    is_plain = name.endswith((".ply", ".safetensors")) and not name.endswith(".compressed.ply")
    return is_plain and not (edits.merge or edits.drop_floaters or request.budget.most_bytes())


def _write_in_parts(model: PagedModel, request: Request) -> Facts:
    selection, edits = _selection(model, request), replace(request.edits, crop=None)
    parts = (apply_edits(part, edits).model for part in selection.parts() if len(part))
    first = for_format(next(parts), request.out)
    if request.source:
        first = replace(first, seen=seen_by(request.source, None, first.seen))
    # A move may give each part an offset of its own, and the file has one.
    rest = (part if part.offset == first.offset else merge([first[:0], part]) for part in parts)
    every = itertools.chain([first], rest)
    if request.out.suffix.lower() == ".ply":
        stored = (turned(clip.posed(p, 0.0) if clip.is_clip(p) else p, None) for p in every)
        write_ply_parts(stored, selection.count, request.out)
    else:
        write_native_parts(every, selection.count, request.out)
    return {
        "bytes": request.out.stat().st_size,
        "gaussians": selection.count,
        "gaussians_before": len(model),
        "sh_degree": first.sh_degree,
        "shows_place": check_model(request.out, first),
    }


def _load_selected(model: PagedModel, request: Request) -> tuple[Gaussians, Request]:
    """The rows that --crop and --keep leave, and what is then still to be followed."""
    selection = _selection(model, request)
    if selection.count > model.most_rows:
        cause = (
            f"has {selection.count:,} Gaussians to export, and this needs them all in memory, "
            f"where the run's limits hold {model.most_rows:,}"
        )
        remedy = "Pass --crop or --keep, or write a plain .ply, a .safetensors or a lod-meta.json"
        raise InputError(request.name, cause, remedy)
    selected = merge(list(selection.parts()))
    if request.budget.count(1) is not None and not clip.is_clip(selected):
        request = replace(request, budget=replace(request.budget, keep=None))
        if elastic.is_elastic(selected):
            selected = elastic.subset(selected, len(selected))
    return selected, request


def _selection(model: PagedModel | FileModel, request: Request) -> Selection:
    selection = Selection(model, request.edits.crop)
    if not selection.count:
        name = "--crop" if len(model) else request.name
        raise InputError(name, "holds no Gaussians", "splatkit info gives a model's bounds")
    if elastic.is_elastic(model.empty):
        selection.keep_first(request.budget.count(len(model)))
    elif (count := request.budget.count(selection.count)) is not None and not clip.is_clip(
        model.empty
    ):
        selection.keep(count)
    return selection
