"""One view's loss as a quadratic in the stored values: gradient Jᵀg, and curvature JᵀWJ.

g is the true gradient of L1 + SSIM to each image value, and W its weight from the loss kernel.
Over ranks, each draws one band of the view, and splats travel as they do in a step of Adam.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.photo import Photo
from splatkit.kernels.backend import Blender, Status, backend_for
from splatkit.methods.context import Sample
from splatkit.raster import structs
from splatkit.raster.band import Band
from splatkit.raster.buffers import Buffers
from splatkit.raster.jacobian import BlendJacobian, ProjectionJacobian
from splatkit.raster.step import StepPlan
from splatkit.raster.structs import SPLAT_FLOATS
from splatkit.training.staged import NO_PHOTO, Portion

# Below this error, L1's weight stops growing. It is about the noise of a photo.
_ERROR_FLOOR = 0.01


@dataclass(frozen=True, eq=False)
class Problem:
    """`plan_for` describes the view, given some rows of its photo. `weight` scales its loss."""

    sample: Sample
    plan_for: Callable[[Photo], StepPlan]
    weight: float


class Canvas:
    """The memory that one drawn view takes."""

    def __init__(self, device: torch.device) -> None:
        self.buffers: Buffers = Buffers(device)
        self.blender: Blender = backend_for(device).blender()

    @property
    def nbytes(self) -> int:
        return self.buffers.nbytes + self.blender.nbytes


class DrawnView:
    """It is valid until its canvas is drawn on again. Every rank makes the same calls."""

    def __init__(
        self,
        problem: Problem,
        columns: Sequence[Tensor],
        divide: Callable[[Tensor, int, int], Portion],
        canvas: Canvas,
    ) -> None:
        self._problem, self.plan = problem, problem.plan_for(NO_PHOTO)
        camera, count, buffer = self.plan.camera, len(columns[0]), canvas.buffers
        splats, colors = buffer("splats", count, SPLAT_FLOATS), buffer("colors", count, 3)
        self.rows = ProjectionJacobian(columns, camera, self.plan.projection, splats, colors)
        self._band, self._route = divide(splats, camera.width, camera.height)
        splats, colors = self._send(splats), self._send(colors)
        self._background = splats.new_tensor(self.plan.background)
        self._pixels = None
        if band := self._band:
            if band.first:
                splats[:, 1] -= band.first
            size = band.last - band.first, camera.width
            frame = buffer("image", *size, 3), buffer("alpha", *size)
            self._pixels = BlendJacobian(splats, colors, self._background, *frame, canvas.blender)

    def add_loss(self, status: Status) -> None:
        """This rank's share of it."""
        if self._band:
            self._add_rows(self._band.first, status)
            self._subtract_overlap(status)

    def weights(self, status: Status, scratch: Buffers) -> Tensor | None:
        return self._differentiate(status, scratch)[2] if self._band else None

    def add_gradient_and_diagonal(
        self, gradient: list[Tensor], diagonal: list[Tensor], status: Status, scratch: Buffers
    ) -> Tensor | None:
        """Adds the loss too, and returns the weights."""
        d_image = d_alpha = weights = None
        if self._pixels:
            d_image, d_alpha, weights = self._differentiate(status, scratch)
            self._subtract_overlap(status)
        self._add_transposed(d_image, d_alpha, gradient, scratch)
        curvatures = BlendJacobian.no_curvatures(scratch)
        if self._pixels and weights is not None:
            curvatures = self._pixels.curvatures(weights, scratch)
        self.rows.add_diagonal(self._send_back(curvatures), diagonal)
        return weights

    def add_product(
        self, direction: list[Tensor], weights: Tensor | None, into: list[Tensor], scratch: Buffers
    ) -> None:
        tangents = self._send(self.rows.tangents(direction, scratch))
        change = self._pixels.image_tangents(tangents, weights, scratch) if self._pixels else None
        self._add_transposed(change, None, into, scratch)

    def _add_transposed(
        self, d_image: Tensor | None, d_alpha: Tensor | None, into: list[Tensor], scratch: Buffers
    ) -> None:
        gradients = BlendJacobian.no_gradients(scratch)
        if self._pixels and d_image is not None:
            gradients = self._pixels.gradients(d_image, d_alpha, scratch)
        d_splats, d_colors = map(self._send_back, gradients)
        self.rows.add_gradients(d_splats, d_colors, into)

    def _differentiate(
        self, status: Status, scratch: Buffers
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The gradients to the image and to alpha, and the weights. Margins get zeros."""
        assert self._band and self._pixels
        image, alpha, band = self._pixels.image, self._pixels.alpha, self._band
        d_image, weights = scratch("d image", *image.shape), scratch("weights", *image.shape)
        partials, d_alpha = scratch("partials", structs.SSIM_PARTIALS, *image.shape), None
        self._add_rows(band.first, status, 1, (d_image, partials, weights))
        if as_recorded := self._plan_of(band.first).as_recorded:
            leaves = [plane.detach().requires_grad_() for plane in (image, alpha)]
            with torch.enable_grad():
                recorded = as_recorded(*leaves)
                gains = torch.autograd.grad(recorded.sum(), leaves[0], retain_graph=True)[0]
            d_image, d_alpha = torch.autograd.grad(recorded, leaves, d_image, allow_unused=True)
            weights.mul_(gains.square())
        for plane in (d_image, d_alpha, weights):
            if plane is not None:
                band.clear_margins(plane)
        return d_image, d_alpha, weights

    def _subtract_overlap(self, status: Status) -> None:
        if self._band and self._band.shared_from < self._band.last:
            self._add_rows(self._band.shared_from, status, -1)

    def _add_rows(
        self, start: int, status: Status, sign: int = 1, outputs: Sequence[Tensor | None] = ()
    ) -> None:
        """Add the loss of the band's rows from `start` on, as if they were a whole image."""
        assert self._band and self._pixels
        plan, skipped = self._plan_of(start), start - self._band.first
        image, alpha = self._pixels.image[skipped:], self._pixels.alpha[skipped:]
        image = plan.as_recorded(image, alpha) if plan.as_recorded else image
        d_image, partials, weights = outputs or (None, None, None)
        arguments = structs.loss_arguments(
            image,
            plan.photo,
            self._background,
            plan.ssim_weight,
            status,
            d_image,
            partials,
            curvatures=weights,
            error_floor=_ERROR_FLOOR,
            scale=sign * self._problem.weight * len(image) / self._band.height,
        )
        backend_for(image.device).photometric_loss(arguments)

    def _plan_of(self, start: int) -> StepPlan:
        band: Band | None = self._band
        assert band
        return self._problem.plan_for(self._problem.sample.photo.rows(start, band.last))

    def _send(self, rows: Tensor) -> Tensor:
        return self._route.send(rows) if self._route else rows

    def _send_back(self, rows: Tensor) -> Tensor:
        return self._route.send_back(rows) if self._route else rows
