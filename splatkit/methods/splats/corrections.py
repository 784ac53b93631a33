"""What is learned about each photo rather than about the scene: its exposure and its pose."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.poses import PoseRefiner

EXPOSURE, POSE = "photo_exposure", "photo_pose"

# How far a correction can move each time its photo is seen, at the start of the run.
_STEP_PER_VISIT = {EXPOSURE: 0.05, POSE: 1e-3}
_FINAL_SHARE = 0.03
# An exposure is mostly a gain.
_OFFSET_SHARE = 0.1


class PhotoCorrections:
    """Both corrections are six numbers per training photo, and neither is part of the model."""

    def __init__(self, setup: Setup) -> None:
        self._scene = setup.scene
        wanted = {EXPOSURE: setup.settings.exposure, POSE: setup.settings.refine_poses}
        self.names = [name for name, is_wanted in wanted.items() if is_wanted]

    def initial_tensors(self, device: torch.device) -> dict[str, Tensor]:
        return {name: torch.zeros(len(self._scene.views), 6, device=device) for name in self.names}

    def rates(self, clock: Clock) -> dict[str, float]:
        # Adam spreads a gradient that comes once in n steps into about sqrt(n) full steps, up to
        # the memory of its second moment.
        spread = math.sqrt(min(len(self._scene.views), 1000))
        decay = _FINAL_SHARE**clock.progress
        return {name: _STEP_PER_VISIT[name] * decay / spread for name in self.names}

    def camera(self, table: Table, sample: Sample) -> Camera:
        if POSE not in self.names or sample.index < 0:
            return sample.camera
        pose = self._poses.pose(table[POSE], sample.index, sample.camera)
        return sample.camera.replace(world_to_camera=pose)

    def exposed(
        self, table: Table, sample: Sample, rgb: Tensor, alpha: Tensor, background: Tensor
    ) -> Tensor:
        """A render as this photo would have recorded it.

        Corrections are taken relative to their mean, so the scene keeps the photos' mean look.
        """
        if EXPOSURE not in self.names:
            return rgb
        log_gain, offset = (table[EXPOSURE][sample.index] - table[EXPOSURE].mean(0)).chunk(2)
        offset = _OFFSET_SHARE * offset
        if sample.photo.alpha is None:
            exposed = rgb * log_gain.exp() + offset
        else:
            behind = (1 - alpha[..., None]) * background.to(rgb)
            exposed = (rgb - behind) * log_gain.exp() + offset * alpha[..., None] + behind
        # Where the photo is clipped, the scene may be any brighter.
        return torch.where(sample.photo.rgb == 255, exposed.clamp_max(1), exposed)

    def attachments(self, table: Table) -> dict[str, Any]:
        """The refined poses, in the input's coordinates."""
        if POSE not in self.names:
            return {}
        poses, origin = {}, np.negative(self._scene.offset)
        settled = self._poses.settled_poses(table[POSE])
        for view, pose in zip(self._scene.views, settled, strict=True):
            refined = view.camera.replace(world_to_camera=pose).with_origin(origin)
            poses[view.name] = refined.world_to_camera.tolist()
        return {"poses.json": {"version": 1, "world_to_camera": poses}}

    def way_back(self, table: Table) -> Tensor | None:
        return self._poses.way_back(table[POSE]) if POSE in self.names else None

    @cached_property
    def _poses(self) -> PoseRefiner:
        return PoseRefiner(self._scene)


def depth_loss(rendered: Tensor, sample: Sample) -> Tensor:
    """The mean relative error where the photo has a depth, so that no unit of length enters."""
    measured = sample.photo.depth
    if measured is None:
        return rendered.new_zeros(())
    known = measured > 0
    weights = known if sample.photo.mask is None else known * (sample.photo.mask / 255)
    errors = (rendered - measured).abs() / torch.where(known, measured, 1)
    # The logarithm keeps a far background seen through a hole from drowning everything else.
    return (errors.log1p() * weights).mean()
