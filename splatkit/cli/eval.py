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
    """Score a model on every 8th photo of a scene, or on its layout's own test split."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    scene: Path | None = None
    """The capture. A run folder knows its own."""
    downscale: float | None = None
    """Box-filter photos to round(size / F). By default a run folder's own, or 1."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """Use only so many Gaussians: 10%, 0.1, 50k, or as many as a PLY of 5MB holds."""
    device: str = "auto"
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "eval", arguments)
    from splatkit.core.gaussians import Gaussians
    from splatkit.fields.radiance import RadianceField
    from splatkit.training.evaluation import evaluate
    from splatkit.training.run_folder import RunFolder
    from splatkit.training.trained_cameras import TrainedCameras

    paged = paged_model(flags.model, flags.device)
    model: Any = blocked_model(flags.model, flags.device) if paged is None else paged
    model = load_viewable(flags.model, flags.device) if model is None else model
    keep = parse_keep(flags.keep, is_paged=not isinstance(model, Gaussians))
    scene = scene_for(flags.model, flags.scene, flags.downscale, flags.capture, arguments)
    if isinstance(model, Gaussians):
        model = kept(model, keep, scene)
    views = [view for view in scene.views if view.split == "test"]
    scores = evaluate(
        model if isinstance(model, Gaussians | RadianceField) else model.to_score(), scene, views
    )
    if not scores["test_images"]:
        remedy = "Pass --capture.test-every 8, or a scene with test photos"
        raise InputError(scene.path, "has no readable photo to test on", remedy)
    trained = TrainedCameras.read(RunFolder(flags.model).cameras).positions
    if seen := sum(view.name in trained for view in views):
        log.warning(f"The run trained on {seen} of these photos. Train with --eval to spare them.")
        scores["trained_on"] = seen
    print_facts(
        scores | {"gaussians": len(model) if isinstance(model, Sized) else None}, flags.json
    )
