"""What `splatkit export` takes of a model that holds many: one size of it, or one instant."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from splatkit.core.errors import InputError, log

if TYPE_CHECKING:
    from splatkit.cli.export import Flags
    from splatkit.compress.subject import Subject
    from splatkit.core.gaussians import Gaussians
    from splatkit.scenes import Scene

# The formats that keep a method's own tensors.
_WHOLE_SUFFIXES = (".skz", ".safetensors", ".html")


def subject_of(model: Gaussians, flags: Flags, scene: Scene | None) -> tuple[Subject, Flags]:
    """The edited model, and the flags that are still to be followed."""
    from splatkit.compress.subject import edited
    from splatkit.core import clip, elastic

    edits, budget = flags.edits, flags.budget
    if clip.is_clip(model):
        return _of_clip(model, flags, scene), flags
    if flags.time is not None:
        raise InputError("--time", f"is for a clip, and {flags.model} stands still", "Leave it out")
    if not elastic.is_elastic(model):
        return edited(model, edits, scene), flags
    if (count := budget.count(len(model))) is not None:
        if budget.steps and not budget.size:
            raise InputError("--steps", "is needless for an elastic model's subset", "Leave it out")
        whole = edited(elastic.ordinary(model), replace(edits, drop_floaters=False)).whole
        subject = edited(elastic.subset(model, count), edits, scene)
        remaining = replace(flags, budget=replace(budget, keep=None))
        return replace(subject, whole=whole, is_subset=True), remaining
    if flags.out.suffix.lower() not in _WHOLE_SUFFIXES and not budget.most_bytes():
        model = elastic.ordinary(model)
    elif edits.reshapes or edits.merge:
        cause = "is elastic, and its levels cannot follow --scale, --rotate or --merge"
        raise InputError(flags.model, cause, "Choose one size with --keep, such as 100%")
    return edited(model, edits, scene), flags


def _of_clip(model: Gaussians, flags: Flags, scene: Scene | None) -> Subject:
    from splatkit.compress.subject import edited
    from splatkit.core import clip

    edits, suffix = flags.edits, flags.out.suffix.lower()
    is_whole = flags.time is None and suffix in _WHOLE_SUFFIXES
    if clip.FEATURES in model.extras and (suffix == ".html" or not is_whole):
        log.warning(f"{flags.out} will show the full model's base colours, without its decoder.")
    if is_whole:
        if edits.moves or edits.merge or edits.drop_floaters or flags.budget.steps:
            cause = "is a clip, which cannot be moved, merged, rid of floaters or tuned"
            raise InputError(flags.model, cause, "Choose one instant with --time")
        return edited(model, edits, scene)
    if flags.time is None:
        log.info(f"A {suffix} file holds one instant. This is the first; --time chooses another.")
    instant = clip.instant(model, clip.checked_time("--time", flags.time or 0.0))
    if not len(instant):
        raise InputError(flags.model, "shows nothing at that time", "Choose another --time")
    return replace(edited(instant, edits, scene), use_photos=False)
