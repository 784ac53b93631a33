"""--keep, for the commands that draw a model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from splatkit.core.errors import InputError
from splatkit.core.keep import Keep

if TYPE_CHECKING:
    from splatkit.core.gaussians import Gaussians
    from splatkit.scenes import Scene


def parse_keep(text: str | None, *, is_paged: bool) -> Keep | None:
    if text is None:
        return None
    if is_paged:
        remedy = "Write the part with splatkit export --keep, and pass that file"
        raise InputError("--keep", "needs a model of Gaussians that memory holds", remedy)
    return Keep.parse("--keep", text)


def kept(model: Gaussians, keep: Keep | None, scene: Scene | None) -> Gaussians:
    """What `splatkit export --keep` would write to a PLY."""
    if keep is None or not len(model):
        return model
    from splatkit.compress.pruning import prune, say_pruned
    from splatkit.compress.subject import Subject
    from splatkit.core import elastic

    count = keep.rows(len(model), model.sh_degree, model.seen)
    if elastic.is_elastic(model):
        return elastic.subset(model, count)
    say_pruned(count, len(model))
    return prune(model, Subject(model, model, model, scene).cameras, count)
