"""Merging a user's models, which may be of different methods, so that each keeps its look."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from splatkit.core import clip, elastic, transforms
from splatkit.core.errors import InputError, log, wrong_type
from splatkit.core.gaussians import Gaussians
from splatkit.methods.drawing import SplatRenderer

_LOG_FOREVER = 12.0  # A row that lasts this long fades by less than float32 can tell.
_FLOAT32_ERROR = 2.0**-24  # The most that rounding moves a number, as a share of it.


def merge(models: Sequence[Gaussians]) -> Gaussians:
    """One model with the rows of all `models` in their order, each where it stands in the world.

    Gradients reach every model. The first gives the device, the background, the antialiasing and
    the map. Models of different methods become plain splats, and elastic ones ordinary. With a lite
    clip among them the result is a clip, which has no view-dependent colour.
    """
    remedy = "Pass a list of splat models, as splatkit.load gives them"
    if not isinstance(models, Sequence):
        raise wrong_type("models", models, remedy)
    for number, model in enumerate(models):
        if not isinstance(model, Gaussians):
            raise wrong_type(f"models[{number}]", model, remedy)
    if len(models) < 2:
        return transforms.merge(models)
    models = [elastic.ordinary(model) for model in _on_one_origin(models)]
    # Two environments cannot be one: each lights its own model.
    if len({model.method for model in models}) > 1 or any(map(transforms.further_sets, models)):
        models = [_plain(model) for model in models]
    return transforms.merge(_as_clips(models) if any(map(clip.is_clip, models)) else models)


def _on_one_origin(models: Sequence[Gaussians]) -> Sequence[Gaussians]:
    """All rows will be float32 around the first model's offset, which must not blur any of them."""
    filled = [(number, model) for number, model in enumerate(models) if len(model)]
    if not filled:
        return models
    first_number, first = filled[0]
    for number, model in filled[1:]:
        if model.offset == first.offset:
            continue
        centre = model.means.detach().nanmedian(0).values.tolist()
        gap = float(np.abs(np.subtract(model.offset, first.offset) + centre).max())
        size = float(model.log_scales.detach().amax(1).nanmedian().exp())
        if gap * _FLOAT32_ERROR > size / 2:
            place = f"{gap:,.0f} units from model {first_number + 1}"
            cause = f"has model {number + 1} at {place}, too far for float32 to keep its detail"
            remedy = "Move one to the other first, with transformed or export --move"
            raise InputError("merge", cause, remedy)
    return [replace(models[0], offset=first.offset), *models[1:]] if first_number else models


def _plain(model: Gaussians) -> Gaussians:
    renderer = SplatRenderer.of(model)
    if renderer.lost:
        log.warning(f"A merged {model.method} model becomes plain splats: {renderer.lost}.")
    return renderer.plain()


def _as_clips(models: Sequence[Gaussians]) -> list[Gaussians]:
    """Clips of one layout, in which the still models stand throughout."""
    clips = [model for model in models if clip.is_clip(model)]
    masked = [model for model in clips if clip.MASK in model.extras]
    remedy = "Merge one instant, from at_time or --time"
    if any(clip.FEATURES in model.extras for model in clips):
        raise InputError("merge", "was given a full clip, whose decoder is its own", remedy)
    if len({int(model.shared[clip.INTERVALS]) for model in masked}) > 1:
        raise InputError("merge", "was given clips whose masks have different intervals", remedy)
    if any(model.sh_degree for model in models):
        log.warning("A clip has no view-dependent colour, so the still models lose theirs.")
    shared = clips[0].shared | (masked[0].shared if masked else {})
    parts: list[Gaussians] = []
    for model in models:
        zeros = model.means.new_zeros
        standing = {
            clip.TIME: zeros(len(model)),
            clip.LOG_DURATION: zeros(len(model)) + _LOG_FOREVER,
            clip.MOTION: zeros(len(model), 3, 3),
            clip.SPIN: zeros(len(model), 4),
        }
        if masked:
            always = torch.full((len(model), 4), 255, device=model.device)
            standing[clip.MASK] = always.to(masked[0].extras[clip.MASK].dtype)
        own = {} if parts else shared  # The first model's are the result's.
        part = replace(model, extras=standing | model.extras, shared=own, method="dynamic")
        parts.append(part.with_sh_degree(0))
    return parts
