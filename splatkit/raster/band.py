"""Drawing a band of an image's rows, with its exact share of the whole image's loss and gradients.

SSIM looks 5 rows away, so a pixel's gradient depends on the image within 10. A band draws that
margin too, and keeps the gradients of its own rows. For the value, take S(X) as the loss summed
over rows X as if they were a whole image: S(A) + S(B) - S(A and B) = S(A or B) wherever A and B
overlap by 10 rows, since no window then meets both cuts. Each band subtracts its overlap with the
next, and the same sum gives the gradients of whatever else the loss learns, such as exposure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import Status, backend_for
from splatkit.raster import structs
from splatkit.raster.blend import Depth, blend_whole, split_depth
from splatkit.raster.buffers import Buffers
from splatkit.raster.step import StepPlan

LOSS_MARGIN = 10


@dataclass(frozen=True)
class Margins:
    """How far beyond its own rows a band is drawn.

    Attributes:
        tile_height: drawing starts where one of the whole image's tiles does, to round alike.
    """

    rows: int
    tile_height: int

    def above(self, row: int) -> int:
        return max(0, row - self.rows) // self.tile_height * self.tile_height

    def band(self, top: int, bottom: int, height: int) -> Band:
        last = min(height, bottom + self.rows)
        shared_from = last if bottom == height else self.above(bottom)
        return Band(top, bottom, self.above(top), last, shared_from, height)


@dataclass(frozen=True)
class Band:
    """Ranges include their start and not their end.

    Attributes:
        top, bottom: its own rows.
        first, last: the rows that it draws.
        shared_from: the first row that the next band draws; `last` where there is none.
        height: of the whole image.
    """

    top: int
    bottom: int
    first: int
    last: int
    shared_from: int
    height: int

    @classmethod
    def whole(cls, height: int) -> Band:
        return cls(0, height, 0, height, height, height)

    @property
    def own_rows(self) -> slice:
        """Among those that it draws."""
        return slice(self.top - self.first, self.bottom - self.first)

    def clear_margins(self, plane: Tensor) -> None:
        plane[: self.own_rows.start].zero_()
        plane[self.own_rows.stop :].zero_()


class BandPass:
    """Blend, loss and their backward pass without autograd. Losses add up in `status`."""

    def __init__(self, device: torch.device) -> None:
        self._backend, self._buffers = backend_for(device), Buffers(device)
        self._blender, self._blend_status = self._backend.blender(), Status(device)
        self.status = Status(device)

    def run(
        self,
        splats: list[Tensor],
        band: Band,
        photo: Photo,
        plan_for: Callable[[Photo], StepPlan],
        weight: float,
        gradients: list[Tensor],
    ) -> None:
        """Overwrite `gradients` with those of `weight` times the band's share of the loss.

        Args:
            splats: rows [M, 8], which are moved up to the band in place, and colours [M, 3].
            photo: the whole photo.
            plan_for: the view's plan, given some rows of its photo in place of all.
            gradients: to the rows, to the colours and, if there is a third, absolute ones [M, 2].
        """
        (rows, colors), plan = splats, plan_for(photo.rows(band.first, band.last))
        if band.first:
            rows[:, 1] -= band.first
        size = plan.photo.rgb.shape[:2]
        image = self._buffers("image", *size, 3 + plan.with_depth)
        background = torch.tensor([*plan.background, 0.0]).to(rows.device, non_blocking=True)
        blend = structs.blend_arguments(
            rows, colors, background, image, self._buffers("alpha", *size)
        )
        blend_whole(self._blender, blend, self._blend_status)

        per_row = weight / band.height
        add_loss = self._plain_loss if plan.image_loss is None else self._custom_loss
        d_image, d_alpha = add_loss(blend, 0, plan, per_row, True)
        if band.shared_from < band.last:
            overlap = plan_for(photo.rows(band.shared_from, band.last))
            add_loss(blend, band.shared_from - band.first, overlap, -per_row, False)
        for plane in (d_image, d_alpha):
            if plane is not None:
                band.clear_margins(plane)

        arguments = Arguments(
            "BlendBackwardArguments",
            forward=blend,
            image_gradients=d_image,
            alpha_gradients=d_alpha,
            splat_gradients=gradients[0],
            feature_gradients=gradients[1],
            absolute_gradients=gradients[2] if len(gradients) > 2 else None,
        )
        self._blender.blend_backward(arguments)

    def _plain_loss(
        self, blend: Arguments, start: int, plan: StepPlan, per_row: float, differentiate: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        image, background = blend.values["image"][start:], blend.values["background"]
        d_image = partials = None
        if differentiate:
            d_image = self._buffers("image gradients", *image.shape)
            partials = self._buffers("partials", structs.SSIM_PARTIALS, *image.shape)
        arguments = structs.loss_arguments(
            image,
            plan.photo,
            background,
            plan.ssim_weight,
            self.status,
            d_image,
            partials,
            scale=per_row * len(image),
        )
        self._backend.photometric_loss(arguments)
        return d_image, None

    def _custom_loss(
        self, blend: Arguments, start: int, plan: StepPlan, per_row: float, differentiate: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        assert plan.image_loss is not None
        image, alpha = (
            blend.values[name][start:].detach().requires_grad_(differentiate)
            for name in ("image", "alpha")
        )
        depth: Depth | None = "expected" if plan.with_depth else None
        loss = plan.image_loss(split_depth(image, alpha, 3, depth)) * (per_row * len(image))
        self.status.loss.add_(loss.detach())
        if loss.requires_grad:
            loss.backward()
        d_image = torch.zeros_like(image) if image.grad is None else image.grad.contiguous()
        return d_image, None if alpha.grad is None else alpha.grad.contiguous()
