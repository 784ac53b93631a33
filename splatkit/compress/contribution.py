"""What each Gaussian does for the pictures, measured with the rasterizer's backward pass.

The gradient of a picture weighted by random signs has, as its expected square, the sum over pixels
of the squared derivatives. So one pass for each view gives the diagonal of the Gauss-Newton matrix.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import SH_C0
from splatkit.raster.blend import blend
from splatkit.raster.project import project, project_columns
from splatkit.raster.structs import ProjectionSettings

Posing = Callable[[Gaussians, int], Gaussians]
_GEOMETRY = ("means", "log_scales", "quaternions", "opacity_logits")
# A more opaque Gaussian reaches the rasterizer's cap on alpha, where it has no gradient.
_LARGEST_LOGIT = 6.0
# Alpha counts a little, or what has the background's colour would seem to be of no use.
_ALPHA_WEIGHT = 0.5
# The quantile of coverage that is well shown, and the least share of that which a row counts as.
_WELL_SHOWN, _LEAST_SHOWN, _MOST_LIFT = 0.9, 1 / 16, 1e6


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """For each row, the mean squared pixel error that a change of 1 would add, to second order.

    Attributes:
        position: [N], along one axis.
        log_scales: [N, 3].
        rotation: [N], along one direction on the sphere of unit quaternions.
        opacity: [N], of alpha.
        color: [N], of one channel of one SH coefficient.
        importance: [N], the error that removing the row would add.
    """

    position: Tensor
    log_scales: Tensor
    rotation: Tensor
    opacity: Tensor
    color: Tensor
    importance: Tensor

    def __getitem__(self, rows: Tensor | slice) -> Sensitivity:
        return Sensitivity(*(column[rows] for column in vars(self).values()))

    def to(self, device: torch.device | str) -> Sensitivity:
        return Sensitivity(*(column.to(device) for column in vars(self).values()))

    def mixed(self, other: Sensitivity, share: float) -> Sensitivity:
        """With `share` of `other`, which is a measurement of the same rows."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Sensitivity(*(own.lerp(theirs, share) for own, theirs in pairs))

    def evened(self, model: Gaussians) -> Sensitivity:
        """As if no row had been shown far less than others, which made-up cameras do by chance.

        `color` sums a row's squared blending weights, so it tells how often, from how near and
        through how much the row was seen. One that never showed stays at zero.
        """
        shown = (self.color / model.opacities.detach().square()).nan_to_num(0, 0)
        least = _LEAST_SHOWN * shown.kthvalue(math.ceil(_WELL_SHOWN * len(shown))).values
        lift = (least / shown).nan_to_num(1, 1).clamp(1, _MOST_LIFT)
        columns = vars(self).values()
        return Sensitivity(*(c * (lift if c.ndim == 1 else lift[:, None]) for c in columns))


def measure_sensitivity(
    model: Gaussians, cameras: Sequence[Camera], posing: Posing | None = None
) -> Sensitivity:
    """Averaged over `cameras`, which are in world coordinates. A row that none sees gets zeros.

    Args:
        posing: for a model that changes from view to view, as in time: given the model and a
            camera's index, the same rows as that camera sees them, differentiably.
    """
    model = model.map_columns(Tensor.detach)
    logits = model.opacity_logits.clamp_max(_LARGEST_LOGIT)
    model = dataclasses.replace(model, opacity_logits=logits)
    leaves = [getattr(model, name).requires_grad_() for name in _GEOMETRY]
    sums = [torch.zeros_like(column) for column in (*leaves, model.sh0)]
    signs = _Signs(model.device)
    for index, camera in enumerate(cameras):
        with torch.enable_grad():
            posed = model if posing is None else posing(model, index)
            gradients = _probe(posed, camera, leaves, signs)
        weight = 1 / (3 * camera.width * camera.height * len(cameras))
        for total, gradient in zip(sums, gradients, strict=True):
            total.addcmul_(gradient, gradient, value=weight)
    means, log_scales, quaternions, by_logit, colors = sums
    with torch.no_grad():
        importance = by_logit / (1 - model.opacities).square()
        columns = [
            means.mean(1),
            log_scales,
            quaternions.sum(1) / 3 * model.quaternions.square().sum(1),
            importance / model.opacities.square(),
            colors.mean(1) * SH_C0**2,
            importance,
        ]
    return Sensitivity(*(column.nan_to_num(0, 1e30) for column in columns))


def coverage(model: Gaussians, camera: Camera) -> Tensor:
    """[N]: each Gaussian's blending weights, summed over the camera's pixels."""
    return shared_out(model, camera, model.means.new_ones(camera.height, camera.width, 1))[:, 0]


def shared_out(model: Gaussians, camera: Camera, image: Tensor) -> Tensor:
    """[N, C]: the pixels of `image` [H, W, C], summed by each Gaussian's blending weights."""
    with torch.no_grad():
        splats = project(model, camera, sh_degree=0)
    # That sum is the gradient by the Gaussian's features.
    splats.features = features = image.new_zeros(len(model), image.shape[2], requires_grad=True)
    with torch.enable_grad():
        # Given `image` as the output's gradient, torch would import sympy, in half a second.
        return torch.autograd.grad((blend(splats).image * image).sum(), features)[0]


class _Signs:
    """Random signs, the same on every device. Each request starts elsewhere in one pool."""

    _SPARE = 1 << 16

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._pool = torch.zeros(0, device=device)

    def like(self, tensor: Tensor) -> Tensor:
        count = tensor.numel()
        if len(self._pool) < count + self._SPARE:
            bits = torch.randint(2, (count + self._SPARE,), generator=self._generator)
            self._pool = (2 * bits - 1).to(self._pool)
        start = 4 * int(torch.randint(self._SPARE // 4, (), generator=self._generator))
        return self._pool[start : start + count].view(tensor.shape)


def _probe(
    model: Gaussians, camera: Camera, leaves: list[Tensor], signs: _Signs
) -> tuple[Tensor, ...]:
    """Gradients of the leaves and of the colours. Those of the harmonics are never formed."""
    with torch.no_grad():
        colors = project(model, camera).features
    # Wildly bright rows would make all that overlaps them seem as important as they are.
    colors = colors.clamp_max(2).requires_grad_()
    geometry = [getattr(model, name) for name in _GEOMETRY]
    local = camera.with_origin(model.offset) if any(model.offset) else camera
    splats = project_columns(geometry, local, ProjectionSettings(0, model.antialiased))
    splats.features = colors
    out = blend(splats, background=torch.tensor(model.background))
    weights = signs.like(out.image), _ALPHA_WEIGHT * signs.like(out.alpha)
    return torch.autograd.grad(
        (out.image, out.alpha), [*leaves, colors], weights, materialize_grads=True
    )
