"""Cameras that are projected in one launch, as the kernels take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatkit.core import optics
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.kernels.arguments import Arguments, constant
from splatkit.raster import structs
from splatkit.raster.structs import ProjectionSettings

# A grid's second axis ends at 65,535, and a panorama is two views.
_MOST_CAMERAS = 2**15 - 1
_MOST_SPLATS = 2**31 - 1


class _View(NamedTuple):
    camera: Camera  # posed as it is in the middle of its readout
    terms: Tensor | None  # [OPTICS_TERMS]
    optics: Arguments | None


class Views:
    """Cameras of one size and lens. A panorama is two views of one picture: the second has the
    splats that reach across its seam.

    Args:
        cap_zoom: given for fisheyes that draw a panorama's poles, so many times as finely.
        only_ahead: draw a fisheye as gsplat does, by its own Jacobian and by z, however wide.

    Attributes:
        has_order: whether splats are sorted by something other than their depth.
    """

    def __init__(
        self, cameras: Sequence[Camera], cap_zoom: float | None = None, only_ahead: bool = False
    ) -> None:
        self.cameras, self.cap_zoom = cameras, cap_zoom
        first = cameras[0]
        self.width, self.height = first.width, first.height
        self.is_plain = all(camera.is_plain for camera in cameras)
        is_panorama = first.lens == "equirectangular"
        self._depth_is_distance, self._only_ahead = is_panorama or bool(cap_zoom), only_ahead
        self.has_order = False
        copies = (False, True) if is_panorama else (False,)
        self._views = [self._view(camera, across) for camera in cameras for across in copies]

    def __len__(self) -> int:
        return len(self._views)

    def check_room(self, rows: int) -> None:
        if len(self.cameras) > _MOST_CAMERAS or rows * len(self) > _MOST_SPLATS:
            cause = f"are too many for one batch of {rows:,} Gaussians"
            raise InputError(f"{len(self.cameras):,} cameras", cause, "Draw fewer at a time")

    def state(
        self, origin: Sequence[float] = (0.0, 0.0, 0.0), pose: np.ndarray | None = None
    ) -> Tensor:
        """On the host, the bytes of each CameraState and then of each Optics.

        The model is stored less `origin`, and stands at `pose`.
        """
        parts = [structs.camera_arguments(view.camera, origin, pose) for view in self._views]
        parts += [view.optics for view in self._views if view.optics]
        return torch.frombuffer(bytearray().join(p.struct for p in parts), dtype=torch.uint8)

    def project_arguments(
        self,
        columns: Sequence[Tensor | None],
        state: Tensor,
        settings: ProjectionSettings,
        splats: Tensor,
        colors: Tensor | None,
        order: Tensor | None,
        view_rows: int,
    ) -> Arguments:
        """The outputs begin at the first view's first splat. `state` is on their device."""
        if self.cap_zoom:
            settings = replace(settings, dilation=settings.dilation * self.cap_zoom**2)
        lenses = None if self.is_plain else state[len(self) * structs.CAMERA_BYTES :]
        batch = structs.Batch(len(self), view_rows, lenses, order)
        camera = self.cameras[0]
        return structs.project_arguments(columns, camera, state, settings, splats, colors, batch)

    def tensors(self) -> list[Tensor | None]:
        """Those of each view that a gradient may reach: its pose, its K and its terms."""
        return [t for v in self._views for t in (v.camera.world_to_camera, v.camera.K, v.terms)]

    def gradient_sums(self, device: torch.device) -> Tensor:
        count = constant("CAMERA_GRADIENTS" if self.is_plain else "REAL_CAMERA_GRADIENTS")
        return torch.zeros(len(self), count, dtype=torch.float64, device=device)

    def gradients(self, sums: Tensor) -> list[Tensor | None]:
        """Those of `tensors`, from the filled `gradient_sums`."""
        found: list[Tensor | None] = []
        first_term = constant("CAMERA_GRADIENTS")
        for view, own in zip(self._views, sums.cpu(), strict=True):
            found += structs.camera_gradients(view.camera, own[:first_term])
            found.append(None if view.terms is None else own[first_term:])
        return found

    def _view(self, camera: Camera, across_seam: bool) -> _View:
        if self.is_plain:
            return _View(camera, None, None)
        pose, motion = optics.halfway(camera)
        terms, field = torch.cat([optics.distortion_terms(camera), motion]), optics.field_of(camera)
        is_wide = optics.sees_around(camera) and not self._only_ahead
        self.has_order |= is_wide and not self._depth_is_distance
        is_as_given = self.cap_zoom or (self._only_ahead and camera.lens == "fisheye")
        gain = None if is_as_given else optics.pinhole_gain(camera)
        learned = [camera.K.requires_grad] * 4
        learned += [camera.has_learned_distortion] * optics.DISTORTION_TERMS
        learned += [motion.requires_grad] * len(motion)
        described = Arguments(
            "Optics",
            terms=terms.tolist(),
            field=field.radius,
            corner_gain=gain or 1.0,
            bends_pinhole=gain is not None,
            readout=optics.readout(camera),
            learned=sum(is_learned << bit for bit, is_learned in enumerate(learned)),
            is_distorted=camera.distortion is not None,
            is_rolling=camera.end_pose is not None,
            across_seam=across_seam,
            sorts_by_distance=is_wide or self._depth_is_distance,
            depth_is_distance=self._depth_is_distance,
        )
        if camera.end_pose is not None:
            camera = camera.replace(world_to_camera=pose, end_pose=None)
        return _View(camera, terms, described)


def check_batch(cameras: Sequence[Camera]) -> None:
    """They must fill one tensor by one kernel. A panorama's K decides how it is cut up."""
    if not cameras:
        raise InputError("cameras", "are none", "Pass at least one")
    first = cameras[0]
    for index, other in enumerate(cameras):
        is_alike = (other.width, other.height, other.lens) == (
            first.width,
            first.height,
            first.lens,
        )
        if not is_alike or (
            first.lens == "equirectangular" and other.K.tolist() != first.K.tolist()
        ):
            cause = f"is {other}, and cannot share a batch with the first, {first}"
            remedy = "Give all one size and lens, and panoramas one K, or draw them one by one"
            raise InputError(f"cameras[{index}]", cause, remedy)
