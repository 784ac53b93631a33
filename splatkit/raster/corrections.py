"""The kernels of photo corrections.

A camera is corrected before its view is drawn. Colours are corrected in the photo and not in the
render, so the loss compares the scene with a `target` and no gradient passes through a correction.
The kernel that makes the target also sums, over a coarse grid of cells, how it differs from the
render. From those sums a last kernel fits what is left of the photo's colour and pose. Sums add up
over the bands of ranks, and any primitive that draws an image has them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.kernels.status import Status

EXPOSURE, POSE, TONE = "photo_exposure", "photo_pose", "photo_tone"
VIGNETTE = "lens_vignette"
COLORS = EXPOSURE, TONE, VIGNETTE
SUM_FLOATS = constant("MOST_CELLS") ** 2 * constant("CELL_SUMS")


class Rows(NamedTuple):
    """Planes hold the rows from `first` on, of `height`. Those from `top` to `bottom` count."""

    first: int
    top: int
    bottom: int
    height: int


class Corrector:
    """The corrections of all training views, on one device.

    Args:
        views: the bytes of a ViewFacts in each row.
        values: the corrections that are on, by name.
        random_background: whether steps draw over colours that no photo shows.
    """

    def __init__(
        self,
        views: Tensor,
        values: Mapping[str, Tensor],
        random_background: bool = True,
    ) -> None:
        self.has_colors = any(name in values for name in COLORS)
        self.has_cameras = POSE in values
        self._backend, self._status = backend_for(views.device), Status(views.device)
        self._indices = torch.arange(len(views), dtype=torch.int32, device=views.device)
        self._all = Arguments(
            "Corrections",
            views=views,
            exposures=values.get(EXPOSURE),
            poses=values.get(POSE),
            tones=values.get(TONE),
            vignettes=values.get(VIGNETTE),
            photos=len(values.get(EXPOSURE, values.get(POSE, ()))),
            random_background=random_background,
        )

    def index(self, view: int) -> Tensor:
        """As kernels take it."""
        return self._indices[view : view + 1]

    def camera_arguments(self, view: Tensor, given: Tensor, corrected: Tensor) -> Arguments:
        return Arguments(
            "CorrectCameraArguments",
            corrections=self._all,
            view=view,
            given=given,
            corrected=corrected,
        )

    def compare_arguments(
        self,
        view: Tensor,
        planes: tuple[Tensor, Tensor],
        photo: Photo,
        background: Tensor,
        rows: Rows,
        *,
        targets: Tensor | None = None,
        gains: Tensor | None = None,
        sums: Tensor | None = None,
        status: Status | None = None,
    ) -> Arguments:
        """`planes` are the render's image and alpha, and `photo` has the same rows."""
        image, alpha = planes
        return Arguments(
            "CompareArguments",
            corrections=self._all,
            view=view,
            image=image,
            alpha=alpha,
            photo=photo.rgb,
            photo_alpha=photo.alpha,
            mask=photo.mask,
            background=background,
            targets=targets,
            gains=gains,
            sums=sums,
            status=(status or self._status).tensor,
            width=image.shape[1],
            channels=image.shape[2],
            last=rows.first + len(image),
            **rows._asdict(),
        )

    def fit_arguments(
        self,
        view: Tensor,
        size: tuple[int, int],
        sums: Tensor,
        rates: Tensor,
        status: Status | None = None,
    ) -> Arguments:
        """`rates` are the bytes of a CorrectionRates, on the device."""
        return Arguments(
            "FitArguments",
            corrections=self._all,
            view=view,
            sums=sums,
            rates=rates,
            status=(status or self._status).tensor,
            width=size[0],
            height=size[1],
        )

    def compare(
        self,
        view: int,
        planes: tuple[Tensor, Tensor],
        photo: Photo,
        background: Tensor,
        rows: Rows,
        **outputs: Tensor,
    ) -> None:
        """At once, for planes that autograd made. `outputs` are as for `compare_arguments`."""
        image, alpha = (plane.detach().float().contiguous() for plane in planes)
        arguments = self.compare_arguments(
            self.index(view),
            (image, alpha),
            photo,
            background.to(image),
            rows,
            status=None,
            **outputs,
        )
        self._backend.run("compare_photo", arguments)

    def fit(self, view: int, size: tuple[int, int], sums: Tensor, rates: Tensor) -> None:
        self._backend.run(
            "fit_corrections", self.fit_arguments(self.index(view), size, sums, rates)
        )
