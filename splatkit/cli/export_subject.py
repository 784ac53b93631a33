"""What `splatkit export` takes of a model that holds many: one size of an elastic model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from splatkit.core.errors import InputError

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
    from splatkit.core import elastic

    edits, budget = flags.edits, flags.budget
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
