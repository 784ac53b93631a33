"""splatkit eval"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from splatkit.cli.inputs import blocked_model, load_viewable, paged_model, scene_for
from splatkit.cli.keep import kept, parse_keep
from splatkit.cli.output import print_facts
from splatkit.cli.parsing import parse
from splatkit.core.errors import InputError, log
from splatkit.scenes.options import SceneOptions


@dataclass(frozen=True)
class Flags:
    """Score a model on the test photos of a scene that it has not trained on."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    scene: Path | None = None
    """The capture. A run folder knows its own."""
    downscale: float | None = None
    """Box-filter photos to round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    background: Annotated[tuple[float, float, float] | None, tyro.conf.arg(metavar="R G B")] = None
    """The colour behind the model and behind transparent photos, from 0 to 1. By default the
    model's own: black for splats and white for a field, unless it trained on another."""
    method: str | None = None
    """package.module:Class, for a run of your own method that overrides render."""
    device: str = "auto"
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)

    def __post_init__(self) -> None:
        if not all(0 <= part <= 1 for part in self.background or ()):
            raise InputError(
                "--background", f"is {self.background}", "Pass three numbers from 0 to 1"
            )
        if self.method and self.keep:
            raise InputError("--keep", "cannot go with --method", "Leave one of them out")


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "eval", arguments)
    from splatkit.core.gaussians import Gaussians
    from splatkit.methods.drawing import renderer_for
    from splatkit.training.held_out import score_held_out, seen_by
    from splatkit.training.own_render import stored_drawing

    paged = paged_model(flags.model, flags.device)
    model: Any = blocked_model(flags.model, flags.device) if paged is None else paged
    model = load_viewable(flags.model, flags.device) if model is None else model
    keep = parse_keep(flags.keep, is_paged=not isinstance(model, Gaussians))
    drawing = stored_drawing(flags.model, flags.method, model.device, flags.background)
    scene = scene_for(
        flags.model, flags.scene, flags.downscale, flags.capture, arguments, seeds=False
    )
    seen = seen_by(flags.model, scene, getattr(model, "seen", None))
    if isinstance(model, Gaussians):
        model = kept(model, keep, scene)
    views = [view for view in scene.views if view.split == "test"]
    scores = score_held_out(
        drawing or renderer_for(model), scene, views, seen, background=flags.background
    )
    if not scores["test_sizes"]:
        remedy = "Pass --capture.test-every 8, or a scene with test photos"
        raise InputError(scene.path, "has no readable photo to test on", remedy)
    if not scores.get("known_held_out", True):
        log.info(
            f"{flags.model} does not name all that it trained on. These photos may be among it."
        )
    scores["gaussians"] = len(model) if isinstance(model, Sized) else None
    print_facts(scores, flags.json)
