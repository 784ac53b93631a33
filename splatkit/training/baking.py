"""Plain splats that are fitted to a reflective model's own frames.

No formula gives them: highlights belong to pixels and not to surfels, and a standard renderer
blurs each splat more than the model does.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import to_bytes
from splatkit.core.photo import Photo
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.drawing import BLACK, as_plain_splats, draw_model
from splatkit.methods.settings import WITHOUT_CORRECTIONS, GrowthSettings, Rates, SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.scenes import Scene
from splatkit.scenes.scene import world_cameras
from splatkit.training.schedule import ViewOrder
from splatkit.training.step import Step

_USUAL_STEPS, _VISITS = 400, 3
# Fewer steps would shake the splats more than they mend.
_FEWEST_STEPS = 30
_RECIPE = SplatSettings(
    sh_interval=0,
    opacity_penalty=0.0,
    safe_visits=0.0,
    rates=Rates(means=5e-5, means_decay=0.2, log_scales=3e-2, quaternions=3e-3, cool_from=0.3),
    growth=GrowthSettings(strategy="none"),
)


def baked_for(
    path: Path, model: Gaussians, scene: Scene, most_steps: int = sys.maxsize
) -> Gaussians:
    """A reflective model as plain splats for the file `path`; any other model as it is.

    They train briefly to look like the model from the scene's cameras. No photo is read.
    """
    if model.method != "reflective":
        return model
    plain, cameras = as_plain_splats(model, path), world_cameras(scene)
    steps = min(most_steps, max(_USUAL_STEPS, _VISITS * len(cameras)))
    if steps < _FEWEST_STEPS or not len(plain):
        return plain
    own = {"sh_degree": plain.sh_degree, "antialiased": plain.antialiased}
    settings = replace(_RECIPE, **own, **WITHOUT_CORRECTIONS)  # type: ignore[arg-type]
    table = Table({n: c.detach().float().contiguous().clone() for n, c in plain.columns().items()})
    step = Step(SplatMethod(Setup(scene, settings, plain.device)), Placement(table))
    order, done = ViewOrder(len(cameras), 0), 0
    while done < steps:
        camera = cameras[index := order.at(done)]
        sample = Sample(index, camera.with_origin(plain.offset), _photo_of(model, camera))
        step([sample], Clock(done + 1, done / steps))
        done += step.settle().steps
    columns = step.up_to_date(table, steps).columns
    step.release()
    return replace(plain, **columns)  # type: ignore[arg-type]


@torch.no_grad()
def _photo_of(model: Gaussians, camera: Camera) -> Photo:
    frame = draw_model(model, camera, background=BLACK)
    return Photo(to_bytes(frame.rgb).contiguous(), to_bytes(frame.alpha))
