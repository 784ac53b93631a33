"""Short-lived Gaussians: seeds on what moves, and later ones where training finds large errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from splatkit.methods.dynamic.stereo import SIGHTING_FLOATS, Glance, Rig, blurred, sight
from splatkit.scenes import View
from splatkit.scenes.times import stand_of

Item = TypeVar("Item")

_MOST_INSTANTS, _MOST_CAMERAS, _BACKGROUND_FRAMES = 50, 16, 7
# Mean differences over the channels, of colours from 0 to 1.
_LEAST_CHANGE, _LEAST_ERROR = 0.05, 0.05
_PIXELS_PER_SEED, _MOST_SEEDS_PER_VIEW = 60, 200
_PIXELS_PER_SAMPLE, _MOST_SAMPLES_PER_VIEW = 4, 300
# Whatever is missing lies in front of what is drawn in its place, or nearly so.
_BEHIND_DRAWN = 1.05


def seeding_times(rig: Rig) -> list[float]:
    return _spread(list(rig.instants), _MOST_INSTANTS)


def moving_seeds(rig: Rig, generator: torch.Generator) -> Tensor:
    """Sightings of what differs from its camera's usual picture. That takes cameras that stand."""
    usual: dict[bytes, Tensor] = {}

    def glance_at(view: View) -> Glance | None:
        """With a last plane that says where the picture has changed."""
        stand = stand_of(view)
        if len(rig.stands[stand]) < 3 or (glance := Glance.of(view)) is None:
            return None
        if stand not in usual:
            frames = filter(None, map(Glance.of, _spread(rig.stands[stand], _BACKGROUND_FRAMES)))
            colors = [frame.planes[:3] for frame in frames] or [glance.planes[:3]]
            usual[stand] = torch.stack(colors).median(0).values
        changed = (glance.planes[:3] - usual[stand]).abs().mean(0, keepdim=True) > _LEAST_CHANGE
        return replace(glance, planes=torch.cat([glance.planes, changed]))

    found = [torch.zeros(0, SIGHTING_FLOATS)]
    for time in seeding_times(rig):
        glances: dict[View, Glance | None] = {}
        for view in _spread(rig.instants[time], _MOST_CAMERAS):
            group = [view, *rig.neighbours(view)]
            glances |= {each: glance_at(each) for each in group if each not in glances}
            own, *others = (glances[each] for each in group)
            if own is not None:
                changed, (near, far) = own.planes[-1] > 0, rig.depth_range(own.camera)
                count = min(int(changed.sum()) // _PIXELS_PER_SEED, _MOST_SEEDS_PER_VIEW)
                depths = near, torch.full(changed.shape, far)
                found.append(sight(own, [*filter(None, others)], changed, count, depths, generator))
                found[-1][:, -1] = time  # Tracking pairs instants, and not each camera's own clock.
    return torch.cat(found)


def guided_samples(
    rig: Rig, view: View, error: Tensor, depth: Tensor, generator: torch.Generator
) -> Tensor:
    """Sightings where `error` [H, W] is large over a patch. `depth` is 0 where none is drawn."""
    if (own := Glance.of(view)) is None:
        return torch.zeros(0, SIGHTING_FLOATS)
    near, far = rig.depth_range(own.camera)
    planes = torch.stack([error, depth.where(depth > 0, far)])
    error, depth = adaptive_avg_pool2d(planes, own.usable.shape).cpu()  # type: ignore[arg-type]
    patches = blurred(error[None])[0]
    wrong = patches.minimum(error) > max(_LEAST_ERROR, 2 * float(patches.mean()))
    if not (count := min(int(wrong.sum()) // _PIXELS_PER_SAMPLE, _MOST_SAMPLES_PER_VIEW)):
        return torch.zeros(0, SIGHTING_FLOATS)
    others = [*filter(None, map(Glance.of, rig.neighbours(view)))]
    return sight(own, others, wrong, count, (near, _BEHIND_DRAWN * depth), generator)


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most`, evenly, with the first and the last."""
    places = torch.linspace(0, len(items) - 1, min(most, len(items))).round().long()
    return [items[place] for place in places.tolist()]
