"""The normal equations of some views, as products that never form a matrix.

A view's loss is taken as a quadratic in the stored values, with gradient Jᵀg and curvature JᵀWJ.
g is the true gradient of L1 + SSIM to each image value, and W its weight from the loss kernel.
Over ranks, each draws one band of the view, and splats travel as they do in a step of Adam.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splatkit.core.table import Table
from splatkit.kernels.backend import Blender, backend_for
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.raster import structs
from splatkit.raster.bands import Band
from splatkit.raster.blend import Blended
from splatkit.raster.buffers import Buffers
from splatkit.raster.jacobian import BlendJacobian, ProjectionJacobian
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings
from splatkit.training.lm.solver import Space

# Below this error, L1's weight stops growing. It is about the noise of a photo.
_ERROR_FLOOR = 0.01


# The band that this rank draws, if any, and how its splats get here unless they all stay.
Portion = tuple[Band | None, Any]


@dataclass(frozen=True, eq=False)
class Problem:
    """One view. `table` has its photo's corrections, and `weight` scales its loss."""

    method: SplatMethod
    table: Table
    sample: Sample
    clock: Clock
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
        self._problem, method, clock = problem, problem.method, problem.clock
        camera = method.camera(problem.table, problem.sample)
        settings = ProjectionSettings(method.sh_degree(clock), method.settings.antialiased)
        count, buffer = len(columns[0]), canvas.buffers
        splats, colors = buffer("splats", count, SPLAT_FLOATS), buffer("colors", count, 3)
        self.rows = ProjectionJacobian(columns, camera, settings, splats, colors)
        self._band, self._route = divide(splats, camera.width, camera.height)
        splats, colors = self._send(splats), self._send(colors)
        self._background = splats.new_tensor(method.background(clock))
        self._loss_weights = splats.new_tensor(method.loss_weights(clock))
        self._pixels = None
        if band := self._band:
            if band.first:
                splats[:, 1] -= band.first
            size = band.last - band.first, camera.width
            frame = buffer("image", *size, 3), buffer("alpha", *size)
            self._pixels = BlendJacobian(splats, colors, self._background, *frame, canvas.blender)

    def add_loss(self, status: Status, outputs: Sequence[Tensor | None] = (None,) * 3) -> None:
        """This rank's share of it. `outputs` are for the gradient, its scratch and the weights."""
        if not (self._band and self._pixels):
            return
        band, problem = self._band, self._problem
        for start, scale in band.windows(problem.weight):
            image, alpha = (
                p[start - band.first :] for p in (self._pixels.image, self._pixels.alpha)
            )
            photo = problem.sample.photo.rows(start, band.last)
            crop, view = (
                replace(problem.sample, photo=photo, first_row=start),
                Blended(image, alpha, None),
            )
            targets = problem.method.corrections.targets(
                problem.table, crop, view, self._background
            )
            d_image, partials, weights = outputs if scale > 0 else (None,) * 3
            given = image, photo, self._background, self._loss_weights, status
            arguments = structs.loss_arguments(
                *given,
                d_image,
                partials,
                targets=targets,
                curvatures=weights,
                error_floor=_ERROR_FLOOR,
                scale=scale,
            )
            backend_for(image.device).photometric_loss(arguments)

    def weights(self, status: Status, scratch: Buffers) -> Tensor | None:
        return self._differentiate(status, scratch)[1] if self._band else None

    def add_gradient_and_diagonal(
        self, gradient: list[Tensor], diagonal: list[Tensor], status: Status, scratch: Buffers
    ) -> Tensor | None:
        """Adds the loss too, and returns the weights."""
        d_image = weights = None
        if self._pixels:
            d_image, weights = self._differentiate(status, scratch)
        self._add_transposed(d_image, gradient, scratch)
        self.rows.add_diagonal(self._curvatures(weights, scratch), diagonal)
        return weights

    def add_blocks(self, blocks: Tensor, share: float, status: Status, scratch: Buffers) -> None:
        curvatures = self._curvatures(self.weights(status, scratch), scratch)
        self.rows.add_blocks(curvatures, blocks, share)

    def add_product(
        self, direction: list[Tensor], weights: Tensor | None, into: list[Tensor], scratch: Buffers
    ) -> None:
        tangents = self._send(self.rows.tangents(direction, scratch))
        change = self._pixels.image_tangents(tangents, weights, scratch) if self._pixels else None
        self._add_transposed(change, into, scratch)

    def _curvatures(self, weights: Tensor | None, scratch: Buffers) -> Tensor:
        curvatures = BlendJacobian.no_curvatures(scratch)
        if self._pixels and weights is not None:
            curvatures = self._pixels.curvatures(weights, scratch)
        return self._send_back(curvatures)

    def _add_transposed(self, d_image: Tensor | None, into: list[Tensor], scratch: Buffers) -> None:
        gradients = BlendJacobian.no_gradients(scratch)
        if self._pixels and d_image is not None:
            gradients = self._pixels.gradients(d_image, None, scratch)
        d_splats, d_colors = map(self._send_back, gradients)
        self.rows.add_gradients(d_splats, d_colors, into)

    def _differentiate(self, status: Status, scratch: Buffers) -> tuple[Tensor, Tensor]:
        """The gradient to the image, and the weights. Margins get zeros."""
        assert self._band and self._pixels
        image, band = self._pixels.image, self._band
        d_image, weights = scratch("d image", *image.shape), scratch("weights", *image.shape)
        partials = scratch("partials", structs.SSIM_PARTIALS, *image.shape)
        self.add_loss(status, (d_image, partials, weights))
        band.clear_margins(d_image)
        band.clear_margins(weights)
        return d_image, weights

    def _send(self, rows: Tensor) -> Tensor:
        return self._route.send(rows) if self._route else rows

    def _send_back(self, rows: Tensor) -> Tensor:
        return self._route.send_back(rows) if self._route else rows


class System:
    """Within `cache_bytes` it keeps views' weights, and then whole drawn views. The others are
    drawn again for each product, to the same bits.
    """

    def __init__(
        self,
        space: Space,
        divide: Callable[[Tensor, int, int], Portion],
        device: torch.device,
        cache_bytes: int,
    ) -> None:
        self._space, self._divide, self._device = space, divide, device
        self._cache_bytes, self._scratch = cache_bytes, Buffers(device)
        self._canvas, self._kept_canvases = Canvas(device), list[Canvas]()
        self._kept_weights = Buffers(device)
        self._problems: Sequence[Problem] = ()
        self._values: list[Tensor] = []
        self._views: list[DrawnView] = []
        self._weights: list[Tensor | None] = []

    @property
    def cached_views(self) -> int:
        return len(self._views)

    def loss(self, problems: Sequence[Problem], values: list[Tensor]) -> float:
        status = Status(self._device)
        for problem in problems:
            DrawnView(problem, values, self._divide, self._canvas).add_loss(status)
        return self._space.team.total(status.loss).item()

    def linearise(
        self, problems: Sequence[Problem], values: list[Tensor], gradient: Tensor, diagonal: Tensor
    ) -> tuple[list[float], Tensor]:
        """Add to both vectors. Returns each view's loss, and each row's weighted count of views."""
        self._problems, self._values, self._views, self._weights = problems, values, [], []
        sums = self._space.columns(gradient), self._space.columns(diagonal)
        status, totals = Status(self._device), []
        seen = torch.zeros(len(values[0]), device=self._device)
        cameras = [problem.sample.camera for problem in problems]
        size = self._space.team.size
        room = self._cache_bytes - sum(12 * each.width * each.height // size for each in cameras)
        for number, problem in enumerate(problems):
            keeps = self._all_have_room(room - self._canvas.nbytes) and number == len(self._views)
            canvas = self._kept_canvas(number) if keeps else self._canvas
            view = DrawnView(problem, values, self._divide, canvas)
            weights = view.add_gradient_and_diagonal(*sums, status, self._scratch)
            if keeps:
                self._views.append(view)
                room -= canvas.nbytes
            self._keep_weights(number, weights)
            seen.add_(view.rows.visible, alpha=problem.weight)
            totals.append(status.loss.clone())
        del self._kept_canvases[len(self._views) :]
        running = self._space.team.total(torch.stack(totals))
        return running.diff(prepend=running.new_zeros(1)).tolist(), seen

    def add_product(self, direction: Tensor, into: Tensor) -> None:
        """JᵀWJ times `direction`, at the values of the latest `linearise`."""
        given, sums = self._space.columns(direction), self._space.columns(into)
        unread = Status(self._device)
        for number, problem in enumerate(self._problems):
            if number < len(self._views):
                view = self._views[number]
            else:
                view = DrawnView(problem, self._values, self._divide, self._canvas)
            weights = self._weights[number]
            if weights is None:
                weights = view.weights(unread, self._scratch)
            view.add_product(given, weights, sums, self._scratch)

    def _all_have_room(self, room: int) -> bool:
        """Drawing is a collective, so the ranks must skip it together."""
        has_size = self._canvas.nbytes > 0
        return not self._space.team.total(torch.tensor(float(room < 0 or not has_size)))

    def _kept_canvas(self, number: int) -> Canvas:
        if number == len(self._kept_canvases):
            self._kept_canvases.append(Canvas(self._device))
        return self._kept_canvases[number]

    def _keep_weights(self, number: int, weights: Tensor | None) -> None:
        held = sum(each.nbytes for each in self._weights if each is not None)
        if weights is not None and held + weights.nbytes <= self._cache_bytes:
            self._weights.append(self._kept_weights(str(number), *weights.shape).copy_(weights))
        else:
            self._weights.append(None)
