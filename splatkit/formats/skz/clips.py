"""A clip's columns, rounded as finely as the positions and rotations that they change."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.gaussians import Gaussians

_LONGEST_REACH = 0.75  # Of the clip, from a row's centre.
_DURATION_STEP, _TURN_STEP, _FEATURE_STEP = 1 / 16, 1 / 64, 1 / 32
_STEPS_PER_DURATION, _FINEST_TIME_STEP = 64, 2.0**-14
_MOST_LEVELS = 20


def with_unit_quaternions(model: Gaussians) -> Gaussians:
    """The same clip with quaternions as the file has them: of length 1, and with w >= 0."""
    clip.check(model)
    quaternions = model.quaternions.detach()
    factors = (
        (1 / quaternions.norm(dim=1, keepdim=True)).nan_to_num(1, 1).copysign(quaternions[:, :1])
    )
    extras = model.extras | {clip.SPIN: model.extras[clip.SPIN].detach() * factors}
    return dataclasses.replace(model, quaternions=quaternions * factors, extras=extras)


def rounded(model: Gaussians, exponents: Tensor) -> tuple[Gaussians, dict[str, float]]:
    """The clip, and each column's step. Positions are stored in steps of 2 ** `exponents`.

    A column has one step in the file, so each row is rounded to a power of two times that.
    """
    extras = dict(model.extras)
    durations = extras[clip.LOG_DURATION].exp()
    reach = durations.clamp(_FINEST_TIME_STEP, _LONGEST_REACH)[:, None]
    sides = exponents.float().exp2()[:, None]
    speeds = extras[clip.MOTION][:, 0].norm(dim=1)
    wanted = {
        clip.TIME: (durations / _STEPS_PER_DURATION)
        .minimum(sides[:, 0] / speeds)
        .clamp(_FINEST_TIME_STEP, 1 / 64),
        clip.MOTION: (sides / reach ** torch.arange(1, 4))[..., None],
        clip.SPIN: _TURN_STEP / reach,
    }
    steps = {clip.LOG_DURATION: _DURATION_STEP, clip.FEATURES: _FEATURE_STEP}
    for name, own in wanted.items():
        powers = own.log2().nan_to_num(0, 100, -100).round()
        least = float(powers.flatten().kthvalue(1 + powers.numel() // 100).values)
        own, steps[name] = powers.clamp(least, least + _MOST_LEVELS).exp2(), 2.0**least
        extras[name] = (extras[name] / own).round() * own
    return dataclasses.replace(model, extras=extras), steps
