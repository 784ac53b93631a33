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

from splatkit.compress.harmonics import DIRECTION_CELLS, direction_cells
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import SH_C0
from splatkit.raster.blend import blend
from splatkit.raster.project import Splats, project, project_columns
from splatkit.raster.structs import ProjectionSettings

Posing = Callable[[Gaussians, int], Gaussians]
_GEOMETRY = ("means", "log_scales", "quaternions", "opacity_logits")
# A more opaque Gaussian reaches the rasterizer's cap on alpha, where it has no gradient.
_LARGEST_LOGIT = 6.0
# Alpha counts a little, or what has the background's colour would seem to be of no use.
_ALPHA_WEIGHT = 0.5
# The quantile of coverage that is well shown, and the least share of that which a row counts as.
_WELL_SHOWN, _LEAST_SHOWN, _MOST_LIFT = 0.9, 1 / 16, 1e6
# The share of a row's views that may come from where no made-up camera stands.
_UNGUESSED_SHARE = 0.3
# The pixels probed for each row, by all cameras together. A small model counts as a larger one.
_PIXELS_PER_ROW, _LEAST_ROWS = 50, 60_000
_SEED = 0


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
        directions: [N, DIRECTION_CELLS] bfloat16, `color` by the direction that it is seen from.
    """

    position: Tensor
    log_scales: Tensor
    rotation: Tensor
    opacity: Tensor
    color: Tensor
    importance: Tensor
    directions: Tensor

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
        shares = self.directions + _UNGUESSED_SHARE * self.directions.mean(1, keepdim=True)
        columns = (vars(self) | {"directions": shares}).values()
        return Sensitivity(*((c.t() * lift.to(c)).t() for c in columns))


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
    sums = [torch.zeros_like(column) for column in (*leaves, logits)]
    directions = model.means.new_zeros(len(model), DIRECTION_CELLS, dtype=torch.bfloat16)
    pixels = sum(camera.width * camera.height for camera in cameras)
    spacing = math.sqrt(max(1, pixels / _PIXELS_PER_ROW / max(len(model), _LEAST_ROWS)))
    signs = _Signs(model.device)
    for index, camera in enumerate(cameras):
        with torch.enable_grad():
            posed = model if posing is None else posing(model, index)
            gradients, weight = _probe(posed, camera, leaves, signs, spacing)
        weight /= len(cameras)
        for total, gradient in zip(sums[:-1], gradients[:-1], strict=True):
            total.addcmul_(gradient, gradient, value=weight)
        by_color = gradients[-1].square_() @ model.sh0.new_full((3,), weight * SH_C0**2 / 3)
        sums[-1] += by_color
        if model.sh_degree:
            _add_directions(directions, by_color, posed, camera)
    means, log_scales, quaternions, by_logit, colors = sums
    with torch.no_grad():
        importance = by_logit / (1 - model.opacities).square()
        columns = [
            means.mean(1),
            log_scales,
            quaternions.sum(1) / 3 * model.quaternions.square().sum(1),
            importance / model.opacities.square(),
            colors,
            importance,
            directions,
        ]
    return Sensitivity(*(column.nan_to_num(0, 1e30) for column in columns))


def _add_directions(directions: Tensor, weights: Tensor, model: Gaussians, camera: Camera) -> None:
    rows = weights.nonzero()[:, 0]
    position = camera.with_origin(model.offset).position.to(weights)
    cells = direction_cells(model.means.detach().index_select(0, rows) - position)
    added = weights.index_select(0, rows).to(directions)
    directions.view(-1).index_add_(0, cells.add_(rows, alpha=DIRECTION_CELLS), added)


def sampled(splats: Splats, spacing: float) -> Splats:
    """As a picture with pixels `spacing` apart has them. A smaller camera would blur them more."""
    if spacing == 1:
        return splats
    width, height = (math.ceil(side / spacing) for side in (splats.width, splats.height))
    x, y = splats.width / width, splats.height / height
    factors = splats.rows.new_tensor([1 / x, 1 / y, x * x, x * y, y * y, 1, 1, 1 / min(x, y)])
    return dataclasses.replace(splats, rows=splats.rows * factors, width=width, height=height)


def coverage(model: Gaussians, camera: Camera) -> Tensor:
    """[N]: each Gaussian's blending weights, summed over the camera's pixels."""
    return shared_out(model, camera, model.means.new_ones(camera.height, camera.width, 1))[:, 0]


def shared_out(model: Gaussians, camera: Camera, image: Tensor, spacing: float = 1) -> Tensor:
    """[N, C]: the pixels of `image` [H, W, C], summed by each Gaussian's blending weights.

    C is 3 at most. The weights are looked up `spacing` pixels apart.
    """
    with torch.no_grad():
        splats = sampled(_project_geometry(model, camera), spacing)
    if spacing > 1:
        size, planes = (splats.height, splats.width), image.permute(2, 0, 1)
        planes = torch.nn.functional.adaptive_avg_pool2d(planes, size)
        image = planes.permute(1, 2, 0) * (camera.width * camera.height / math.prod(size))
    # That sum is the gradient by the Gaussian's features. The kernels are fastest with three.
    splats.features = features = image.new_zeros(len(model), 3, requires_grad=True)
    with torch.enable_grad():
        # Given `image` as the output's gradient, torch would import sympy, in half a second.
        total = (blend(splats).image[..., : image.shape[2]] * image).sum()
        return torch.autograd.grad(total, features)[0][:, : image.shape[2]]


class _Signs:
    """Random signs, the same on every device. Each request starts elsewhere in one pool."""

    _SPARE = 1 << 16

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(_SEED)
        self._pool = torch.zeros(0, device=device)

    def like(self, tensor: Tensor) -> Tensor:
        count = tensor.numel()
        if len(self._pool) < count + self._SPARE:
            bits = torch.randint(2, (count + self._SPARE,), generator=self._generator)
            self._pool = (2 * bits - 1).to(self._pool)
        start = 4 * int(torch.randint(self._SPARE // 4, (), generator=self._generator))
        return self._pool[start : start + count].view(tensor.shape)


def _probe(
    model: Gaussians, camera: Camera, leaves: list[Tensor], signs: _Signs, spacing: float
) -> tuple[tuple[Tensor, ...], float]:
    """Gradients of the leaves and of the colours, and one over the count of values probed."""
    with torch.no_grad():
        colors = project(model, camera).features
    splats = sampled(_project_geometry(model, camera), spacing)
    # Wildly bright rows would make all that overlaps them seem as important as they are.
    splats.features = colors.clamp_max_(2).requires_grad_()
    out = blend(splats, background=torch.tensor(model.background))
    by_image, by_alpha = (p.flatten().dot(signs.like(p).flatten()) for p in (out.image, out.alpha))
    total = by_image + _ALPHA_WEIGHT * by_alpha
    gradients = torch.autograd.grad(total, [*leaves, colors], materialize_grads=True)
    return gradients, 1 / out.image.numel()


def _project_geometry(model: Gaussians, camera: Camera) -> Splats:
    """Without colours, so that the gradients of the harmonics are never formed."""
    geometry = [getattr(model, name) for name in _GEOMETRY]
    local = camera.with_origin(model.offset) if any(model.offset) else camera
    return project_columns(geometry, local, ProjectionSettings(0, model.antialiased))
