"""A Gaussian, but for its position, as a row of values, and how finely each row is stored."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import quaternion_product
from splatkit.formats.skz.positions import usable_exponents
from splatkit.formats.skz.row import (
    COLORS,
    OPACITY,
    OPPONENT_AXES,
    ROTATION,
    SCALES,
    from_values,
    value_count,
)

OPPONENTS = torch.from_numpy(OPPONENT_AXES)
_SCALE_STEP, _ROTATION_STEP, _OPACITY_STEP, _COLOR_STEP = 1 / 16, 1 / 128, 1 / 128, 1 / 32
_ELONGATIONS = 4
_STEPS_PER_DEVIATION = 8


def to_values(model: Gaussians) -> Tensor:
    """[N, value_count]. The quaternions must have length 1."""
    quaternions = model.quaternions.where(model.quaternions[:, :1] >= 0, -model.quaternions)
    rotation = quaternions[:, 1:] / (1 + quaternions[:, :1])
    colors = torch.cat([model.sh0[:, None], model.sh_rest], 1) @ OPPONENTS.T.to(model.device)
    return torch.cat([model.log_scales, rotation, model.opacities[:, None], colors.flatten(1)], 1)


def with_sorted_axes(model: Gaussians) -> Gaussians:
    """The same ellipsoids, longest axis first and turned least: 4.6 bits less to store for each.

    A method's own tensors may refer to the axes, so a model that has any stays as it is.
    """
    if model.extras or model.shared:
        return model
    scales, quaternions = model.log_scales.clone(), model.quaternions
    for first, second in ((0, 1), (1, 2), (0, 1)):
        quarter_turn = quaternions.new_zeros(4)
        quarter_turn[[0, 4 - first - second]] = math.sqrt(0.5)
        swap = (scales[:, first] < scales[:, second])[:, None]
        quaternions = quaternion_product(quaternions, quarter_turn).where(swap, quaternions)
        scales[:, [first, second]] = scales[:, [second, first]].where(
            swap, scales[:, [first, second]]
        )
    half_turns = torch.eye(4, device=model.device)[quaternions.abs().argmax(1)]
    quaternions = quaternion_product(quaternions, half_turns)
    return dataclasses.replace(model, log_scales=scales, quaternions=quaternions)


@dataclass(frozen=True, eq=False)
class Precision:
    """Value j of a row of class k is stored as centres[k, j] plus a multiple of steps[k, j].

    Attributes:
        classes: [N] int64, below 256.
        exponents: [N] int64. A position is stored as the centre of its cube of side 2^exponent.
        degrees: [K] int64, each class's SH degree.
        centres, steps: [K, values] float32. Centres of the higher harmonics are best left at 0.
    """

    classes: Tensor
    exponents: Tensor
    degrees: Tensor
    centres: Tensor
    steps: Tensor

    def __getitem__(self, rows: Tensor | slice) -> Precision:
        return dataclasses.replace(self, classes=self.classes[rows], exponents=self.exponents[rows])

    def to(self, device: torch.device | str) -> Precision:
        return Precision(*(tensor.to(device) for tensor in vars(self).values()))

    def rounded(self, model: Gaussians) -> Gaussians:
        """The model as its file decodes, in its own order. Its quaternions must have length 1."""
        centres, steps = self.centres[self.classes], self.steps[self.classes]
        values = (to_values(model) - centres).div_(steps).round_().mul_(steps).add_(centres)
        stored = value_count(0) + 3 * self.degrees * (self.degrees + 2)
        values *= torch.arange(values.shape[1], device=model.device) < stored[self.classes, None]
        usable = usable_exponents(model.means.cpu().numpy(), self.exponents.cpu().numpy())
        sides = torch.from_numpy(usable).to(model.device).double().exp2()[:, None]
        means = (((model.means / sides).floor() + 0.5) * sides).float()
        columns: dict[str, Any] = from_values(values) | {"means": means}
        return dataclasses.replace(model, **columns)


def plain_precision(model: Gaussians) -> Precision:
    """Steps too fine to see, for a model of which nothing is known but its values."""
    values = to_values(model)
    degrees = torch.zeros(len(model), dtype=torch.int64)
    for degree in range(1, model.sh_degree + 1):
        band = values[:, value_count(degree - 1) : value_count(degree)]
        degrees[band.abs().amax(1) >= _COLOR_STEP / 2] = degree
    _, middle, longest = (model.log_scales.sort(1).values / math.log(2)).unbind(1)
    # The longer a needle, the farther a small turn moves its ends.
    elongations = (longest - middle).long().clamp(0, _ELONGATIONS - 1)
    kinds, classes = (degrees * _ELONGATIONS + elongations).unique(return_inverse=True)
    steps = torch.full((len(kinds), values.shape[1]), _COLOR_STEP)
    steps[:, SCALES], steps[:, OPACITY] = _SCALE_STEP, _OPACITY_STEP
    steps[:, ROTATION] = _ROTATION_STEP * 0.5 ** (kinds[:, None] % _ELONGATIONS / 2)
    # A large Gaussian may be a flat one, whose place matters as much as its neighbours'.
    width = middle.maximum(longest - _ELONGATIONS)
    exponents = (width.clamp_max(width.median() + 2) - math.log2(_STEPS_PER_DEVIATION)).round()
    centres = class_centres(values, classes, len(kinds))
    return Precision(classes, exponents.long(), kinds // _ELONGATIONS, centres, steps)


def class_centres(values: Tensor, classes: Tensor, count: int) -> Tensor:
    """Medians, which no wild row can move; 0 for rotations and the higher harmonics."""
    centres = values.new_zeros(count, values.shape[1])
    base = COLORS.start + 3
    sizes = classes.bincount(minlength=count).tolist()
    for index, members in enumerate(values[:, :base][classes.argsort()].split(sizes)):
        if len(members):
            centres[index, :base] = members.median(0).values
    centres[:, ROTATION] = 0
    # Short decimals keep the header small. Huge centres would swallow the other rows' values.
    return centres.clamp(-100, 100).round(decimals=2)
