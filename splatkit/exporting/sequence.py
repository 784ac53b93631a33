"""A clip as numbered files, one for each instant, as in `frame_%04d.ply`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from splatkit.core import clip
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.terminal import reporting
from splatkit.exporting.edits import EditedModel
from splatkit.exporting.frames import replacing_together
from splatkit.exporting.request import Request, check_request
from splatkit.exporting.upright import up_of_model
from splatkit.exporting.whereabouts import check_model
from splatkit.exporting.writing import write_within
from splatkit.formats import SUFFIXES, read_model
from splatkit.scenes import Scene
from splatkit.scenes.times import instants

_NUMBER = re.compile(r"%(0[1-9])?d(?![a-zA-Z0-9])")
_USUAL_RATE, _MOST_FILES = 30, 100_000


def is_sequence(request: Request) -> bool:
    return bool(_NUMBER.search(request.out.name)) or request.file.frames is not None


def write_sequence(
    model: Gaussians,
    request: Request,
    scene: Scene | None,
    edit: Callable[[Gaussians], EditedModel],
) -> dict[str, Any]:
    """`edit` makes an instant ready to be written. Limits on size count for each file."""
    _check(model, request)
    count, folder = request.file.frames or _usual_count(model, scene), request.out.parent
    *names, after = (_numbered(request.out.name, number) for number in range(count + 1))
    for name in names:  # The model's own file may be among them.
        check_request(replace(request, out=folder / name))
    if (folder / after).exists():
        cause = "is the rest of a longer sequence, and would pass for this one's"
        raise InputError(folder / after, cause, "Remove those files, or pass another name")
    if clip.FEATURES in model.extras:
        log.warning(f"{request.out} will show the full model's base colours, without its decoder.")
    if scene is None and request.up != "keep":  # By its own shape, each instant would find another.
        model = replace(model, up=up_of_model(model))
    with replacing_together(folder, names) as staging:
        for number in reporting(range(count), "Writing file"):
            if not len(instant := clip.instant(model, time := number / (count - 1))):
                remedy = "Export the other instants one by one, with --time"
                raise InputError(request.name, f"shows nothing at the time {time:.3g}", remedy)
            edited = replace(edit(instant), use_photos=False)
            write_within(edited, staging / names[number], request.budget, request.file.spz_version)
    seconds = float(model.shared.get(clip.SECONDS, 0))
    return {
        "files": count,
        "fps": round((count - 1) / seconds, 3) if seconds else None,
        "bytes": sum((folder / name).stat().st_size for name in names),
        "up": request.up,
        "shows_place": check_model(request.out, read_model(folder / names[0])),
    }


def _numbered(name: str, number: int) -> Path:
    return Path(_NUMBER.sub(lambda found: found[0] % number, name))


def _check(model: Gaussians, request: Request) -> None:
    out, frames = request.out, request.file.frames
    if not _NUMBER.search(out.name):
        raise InputError(
            out, "is no sequence, which --frames is for", "Name it like frame_%04d.ply"
        )
    if not clip.is_clip(model):
        cause = f"names a sequence of files, and {request.name} stands still"
        raise InputError(out, cause, "Leave the % out of the name")
    if not out.name.lower().endswith(SUFFIXES):
        remedy = f"End its name in one of {', '.join(SUFFIXES)}"
        raise InputError(out, "names a sequence, which is of model files", remedy)
    if request.time is not None:
        raise InputError("--time", "is one instant, and a sequence has all", "Leave it out")
    if frames is not None and not 2 <= frames <= _MOST_FILES:
        raise InputError("--frames", f"is {frames}", f"Choose from 2 to {_MOST_FILES:,}")


def _usual_count(model: Gaussians, scene: Scene | None) -> int:
    if scene and scene.is_clip:
        return len(instants([view for view in scene.views if view.split != "val"]))
    return max(1, round(_USUAL_RATE * float(model.shared.get(clip.SECONDS, 1)))) + 1
