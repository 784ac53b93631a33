"""splatkit.evaluate"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from splatkit.api import PathLike
from splatkit.api.inputs import Settings, Viewable, capture_for, kept, opened, scene_for
from splatkit.blocks.model import BlockedModel
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import write_png
from splatkit.core.seen import Seen
from splatkit.methods.drawing import SplatRenderer, renderer_for
from splatkit.scenes import Scene, View
from splatkit.training.evaluation import Onlooker, side_by_side, vignettes_of
from splatkit.training.held_out import score_held_out, seen_by, stored_drawing
from splatkit.training.run_folder import RunFolder


@dataclass(frozen=True)
class Scores:
    """Means over the held-out photos. All are None where the model has trained on every one.

    Attributes:
        lpips: on VGG, fed values from 0 to 1 as splatting papers do. None too where it was not
            measured; `details["lpips_reason"]` says why.
        per_view: each photo's own scores, by its name.
        details: what `splatkit eval --json` prints.
    """

    psnr: float | None
    ssim: float | None
    lpips: float | None
    per_view: dict[str, dict[str, float]] = field(repr=False)
    details: dict[str, Any] = field(repr=False)


def evaluate(
    model: Viewable | PathLike,
    scene: Scene | PathLike | None = None,
    *,
    downscale: float | None = None,
    keep: float | str | None = None,
    background: Sequence[float] | None = None,
    method: str | None = None,
    compare: PathLike | None = None,
    lpips: bool = True,
    device: str | torch.device = "auto",
    capture: Settings | None = None,
) -> Scores:
    """Score a model on those of a scene's test photos that it has not trained on.

    Args:
        model: a model, a model file, or a run folder, which knows its own scene.
        The others are the flags of `splatkit eval`. A model in memory stays on its device.
    """
    color = _color(background)
    if method and keep:
        raise InputError("--keep", "cannot go with --method", "Leave one of them out")
    with opened(model, device) as (model, path):
        if method and not path:
            raise InputError("--method", "draws a run's checkpoint", "Pass the run's folder")
        own = path and stored_drawing(path, method, model.device, color)
        capture = capture_for(path or model, scene, capture)
        scene = scene_for(path, scene, downscale, capture, seeds=False, needs_photos=True)
        seen = getattr(model, "seen", None)
        seen = seen_by(path, scene, seen) if path else seen or Seen()
        model = kept(model, keep, scene)
        views = [view for view in scene.views if view.split == "test"]
        is_run = keep is None and path is not None and path.is_dir()
        found = score_held_out(
            own or renderer_for(model),
            scene,
            views,
            seen,
            RunFolder(path).ply if path and is_run and (own or not _is_plain(model)) else None,
            background=color,
            vignettes=vignettes_of(model),
            per_view=True,
            lpips=lpips,
            onlooker=None if compare is None else _comparer(Path(compare), scene, views),
        )
    if not found["test_sizes"]:
        remedy = "Load it with eval=True, or pass --capture.test-every 8 or a scene that has some"
        raise InputError(scene.path, "has no readable photo to test on", remedy)
    if not found.get("known_held_out", True):
        log.info(
            f"{path or 'The model'} does not name all that it trained on. "
            "These photos may be among it."
        )
    found["gaussians"] = len(model) if isinstance(model, Sized) else None
    return Scores(found["psnr"], found["ssim"], found["lpips"], found["per_view"], found)


def _is_plain(model: Viewable) -> bool:
    """Whether a PLY holds all of its rows as they are drawn."""
    if isinstance(model, Gaussians):
        return type(renderer_for(model)) is SplatRenderer
    return not isinstance(model, BlockedModel)


def _comparer(folder: Path, scene: Scene, views: Sequence[View]) -> Onlooker:
    from splatkit.exporting.frames import picture_names

    if folder.resolve() in {view.path.parent.resolve() for view in scene.views}:
        raise InputError(folder, "holds the capture's photos", "Pass another folder as --compare")
    names = [view.name for view in views]
    files = dict(zip(names, picture_names(names, [".compared.png"] * len(names)), strict=True))
    return lambda view, *pair: write_png(folder / files[view.name], side_by_side(*pair))


def _color(given: Any) -> Vector | None:
    if given is None:
        return None
    try:
        red, green, blue = map(float, given)
        if all(0 <= part <= 1 for part in (red, green, blue)):
            return red, green, blue
    except (TypeError, ValueError):
        pass
    raise InputError("--background", f"is {given!r:.40}", "Pass three numbers from 0 to 1")
