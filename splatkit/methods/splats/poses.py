"""Refined poses on the host: what a correction means, and undoing the drift that it allows."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.kernels.arguments import constant
from splatkit.scenes.scene import Scene, photo_numbers

# A pose error is mostly a turn. In units of the distance to the subject.
_SHIFT_SHARE = 0.3
# In fitting the drift, a camera's turn counts as that of a lever of between so many extents.
_LEVERS = 0.05, 20
_SAMPLED_POINTS = 2000

# The generators of rigid motion: turns about x, y and z, then shifts along them.
_GENERATORS = torch.zeros(6, 4, 4, dtype=torch.float64)
for _axis in range(3):
    _next, _last = (_axis + 1) % 3, (_axis + 2) % 3
    _GENERATORS[_axis, _last, _next], _GENERATORS[_axis, _next, _last] = 1, -1
    _GENERATORS[3 + _axis, _axis, 3] = 1
_TURNS = _GENERATORS[:3, :3, :3]


class PoseRefiner:
    """A photo's correction is three turns, two swings about the subject, and an approach.

    A plain sideways shift looks almost like a turn, so it would be hard to tell them apart.

    Attributes:
        photos: for each view, the number of its photo. The faces of a panorama move as one.
        faces: [views, 3, 3], the rotation from the camera of the photo's first view to each.
        depths: [views], the distance to the subject.
        nearness: [views, side, side], a coarse map of that over the depth of the seed points.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene, self.photos = scene, torch.tensor(photo_numbers(scene))
        self._given = torch.stack([view.camera.world_to_camera.double() for view in scene.views])
        self._firsts = torch.from_numpy(np.unique(self.photos.numpy(), return_index=True)[1])
        firsts = self._firsts[self.photos]
        self.faces = self._given[:, :3, :3] @ self._given[firsts, :3, :3].inverse()
        points = scene.points[:: max(1, len(scene.points) // _SAMPLED_POINTS)].double().numpy()
        depths, maps = zip(
            *(_depths(v.camera, points, scene.extent) for v in scene.views), strict=True
        )
        self.depths = torch.tensor(depths, dtype=torch.float64)[firsts]
        self.nearness = self.depths[:, None, None] * torch.from_numpy(np.stack(maps))

    def pose(self, corrections: Tensor, index: int, camera: Camera) -> Tensor:
        correction = corrections[int(self.photos[index])].cpu()
        motion = _motion(correction, self.depths[index], self.faces[index])
        return motion @ camera.world_to_camera.double()

    def settled_poses(self, corrections: Tensor) -> Tensor:
        """[views, 4, 4]: the refined poses that go with `settled`."""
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
        refined = _motion(corrections[self.photos], self.depths, self.faces) @ self._given
        now, given = (poses.inverse()[:, :3, 3] for poses in (refined, self._given))
        turned = self._given[:, :3, :3].mT @ refined[:, :3, :3]
        turns = (turned[:, None] * _TURNS).sum((2, 3)) / 2
        # Whichever of places and directions has needed less correction is trusted more.
        lever = (given - now).std(0, False).norm() / (turns.std(0, False).norm() + 1e-6)
        middle, lever = now.mean(0), lever.clamp(*(self._scene.extent * each for each in _LEVERS))
        wanted = torch.cat([given - now, lever * turns], 1)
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


def _motion(corrections: Tensor, depths: Tensor, faces: Tensor) -> Tensor:
    turns, shifts = corrections[..., :3].double(), _SHIFT_SHARE * corrections[..., 3:].double()
    keeping_aim = shifts[..., [1, 0, 2]] * shifts.new_tensor([1, -1, 0])
    twists = torch.stack([turns + keeping_aim, shifts * depths[..., None]], -2) @ faces.mT
    return torch.linalg.matrix_exp((twists.flatten(-2)[..., None, None] * _GENERATORS).sum(-3))


def _depths(camera: Camera, points: np.ndarray, otherwise: float) -> tuple[float, np.ndarray]:
    """The median depth of the points in view, and a coarse map of their inverse depth."""
    pose, side = camera.world_to_camera.double().numpy(), constant("NEARNESS_SIDE")
    x, y, z = camera.K.double().numpy() @ (pose[:3, :3] @ points.T + pose[:3, 3:])
    seen = (x > 0) & (x < camera.width * z) & (y > 0) & (y < camera.height * z)
    x, y, z = x[seen], y[seen], z[seen]
    median = float(np.sort(z)[(len(z) - 1) // 2]) if len(z) else otherwise
    cells = (y / z * side / camera.height).astype(int) * side + (
        x / z * side / camera.width
    ).astype(int)
    # Near points hide far ones, so they count for more. An empty cell is at the median.
    nearness = np.minimum(median / z, 4)
    sums, weights = (
        np.bincount(cells, nearness**power, side**2)[: side**2] + 0.1 for power in (2, 1)
    )
    return median, (sums / weights / median).reshape(side, side)
