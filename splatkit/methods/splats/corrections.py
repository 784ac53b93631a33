"""Photo corrections: what lies between the scene and one photo, its appearance and its pose."""

from __future__ import annotations

import dataclasses
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.core.transforms import transform
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.scenes import Scene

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


# A pose error is mostly a turn. In units of the distance to the subject.
_SHIFT_SHARE = 0.3
# In fitting the drift, a camera's turn counts as that of a lever of so many extents. It decides
# only where the cameras stand in a line.
_LEVER = 0.05
_SAMPLED_POINTS = 2000

# The generators of rigid motion: turns about x, y and z, then shifts along them.
_GENERATORS = torch.zeros(6, 4, 4, dtype=torch.float64)
for _axis in range(3):
    _next, _last = (_axis + 1) % 3, (_axis + 2) % 3
    _GENERATORS[_axis, _last, _next], _GENERATORS[_axis, _next, _last] = 1, -1
    _GENERATORS[3 + _axis, _axis, 3] = 1
_TURNS = _GENERATORS[:3, :3, :3]


class PoseRefiner:
    """A correction is six numbers: three turns, two swings about the subject, and an approach.

    A plain sideways shift looks almost like a turn, and Adam would be slow to tell them apart.
    Corrections are taken relative to their mean: the photos hardly show one that all share, and
    the blur of early training would tilt every camera alike.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._given = torch.stack([view.camera.world_to_camera.double() for view in scene.views])
        points = scene.points[:: max(1, len(scene.points) // _SAMPLED_POINTS)].double()
        depths = [_subject_depth(view.camera, points) or scene.extent for view in scene.views]
        self._depths = torch.tensor(depths, dtype=torch.float64)

    def pose(self, corrections: Tensor, index: int, camera: Camera) -> Tensor:
        correction = (corrections[index] - corrections.mean(0)).cpu()
        return _motion(correction, self._depths[index]) @ camera.world_to_camera.double()

    def settled_poses(self, corrections: Tensor) -> Tensor:
        """[photos, 4, 4]: the refined poses that go with `settled`."""
        refined, back = self._refined(corrections)
        poses = refined @ back.inverse()
        poses[:, :3] *= back[:3, :3].det() ** (1 / 3)
        return poses

    def way_back(self, corrections: Tensor) -> Tensor:
        return self._refined(corrections)[1]

    def _refined(self, corrections: Tensor) -> tuple[Tensor, Tensor]:
        """The poses, and the similarity that takes them back to where the given ones stand.

        Nothing holds a scene in place while its cameras move, so it drifts away from held-out
        cameras and from the map.
        """
        corrections = corrections.detach().cpu()
        refined = _motion(corrections - corrections.mean(0), self._depths) @ self._given
        now, given = (poses.inverse()[:, :3, 3] for poses in (refined, self._given))
        middle, lever = now.mean(0), _LEVER * self._scene.extent
        turned = self._given[:, :3, :3].mT @ refined[:, :3, :3]
        wanted = torch.cat([given - now, lever * (turned[:, None] * _TURNS).sum((2, 3)) / 2], 1)
        effects = now.new_zeros(len(now), 6, 7)  # Of three turns, three shifts and a growth.
        effects[:, :3, :3] = torch.einsum("kij,nj->nik", _TURNS, now - middle)
        effects[:, :3, 3:6], effects[:, :3, 6] = torch.eye(3), now - middle
        effects[:, 3:, :3] = lever * torch.eye(3)
        fit = np.linalg.lstsq(effects.flatten(0, 1).numpy(), wanted.flatten().numpy(), rcond=None)
        turn, shift, growth = torch.from_numpy(fit[0]).split([3, 3, 1])
        back = torch.eye(4, dtype=torch.float64)
        back[:3, :3] = growth.exp() * torch.linalg.matrix_exp((turn[:, None, None] * _TURNS).sum(0))
        back[:3, 3] = middle + shift - back[:3, :3] @ middle
        return refined, back


def _motion(corrections: Tensor, depths: Tensor) -> Tensor:
    turns, shifts = corrections[..., :3].double(), _SHIFT_SHARE * corrections[..., 3:].double()
    keeping_aim = shifts[..., [1, 0, 2]] * shifts.new_tensor([1, -1, 0])
    twists = torch.cat([turns + keeping_aim, shifts * depths[..., None]], -1)
    return torch.linalg.matrix_exp((twists[..., None, None] * _GENERATORS).sum(-3))


def _subject_depth(camera: Camera, points: Tensor) -> float:
    """The median depth of the points in view, or 0 if there are none."""
    pose = camera.world_to_camera.double()
    x, y, z = ((points @ pose[:3, :3].T + pose[:3, 3]) @ camera.K.double().T).unbind(1)
    seen = z[(x > 0) & (x < camera.width * z) & (y > 0) & (y < camera.height * z)]
    return seen.median().item() if len(seen) else 0.0


def settled(model: Gaussians, way_back: Tensor | None) -> Gaussians:
    """The model without the drift that it has had along with its cameras."""
    if way_back is None:
        return model
    affine = way_back[:3].to(model.means)
    means = model.means @ affine[:, :3].T + affine[:, 3]
    return dataclasses.replace(transform(model, way_back[:3, :3]), means=means, offset=model.offset)
