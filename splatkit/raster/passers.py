"""The kernels that find passers-by in training photos, and keep them out of the gradient.

A large error alone does not tell a passer-by: fine detail, highlights and places that few photos
show have one too, and would never be learned if they were ignored. So a photo is compared with its
render in small patches, and a patch is suspect only where three things hold:

- its mean colour is further off than is typical of that photo, which detail does not cause;
- photo and render hardly correlate around it, which glare and exposure do not cause;
- other photos that see the point drawn there have the render's colour, and not this photo's.

A passer-by is a cluster of blatant suspects, with the milder ones that adjoin it. Where several
other photos have blatant ones too, less evidence is enough: so a still scene loses next to nothing,
and a crowded one is cleared. The verdict needs the whole photo, so it counts from the photo's next
visit on. Sums add up over the bands of ranks.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.backend import backend_for
from splatkit.kernels.status import Status
from splatkit.raster import structs
from splatkit.raster.corrections import Rows

Launch = Callable[[], None]
PATCH_SUMS, MOST_WITNESSES = constant("PATCH_SUMS"), constant("MOST_WITNESSES")
PATCH_BYTES = ctypes.sizeof(struct_type("Patch"))
_LEAST_PATCH_SIDE = 4


def grid_shape(camera: Camera) -> tuple[int, int]:
    """How many patches lie across a photo, and how many down it."""
    most = constant("MOST_PATCHES")
    side = max(_LEAST_PATCH_SIDE, math.sqrt(camera.width * camera.height / most))
    across, down = (min(max(1, int(each / side)), most) for each in (camera.width, camera.height))
    return across, down


def projection(camera: Camera) -> np.ndarray:
    """[4, 4]: from the world to (x * depth, y * depth, depth, 1), with x and y from 0 to 1."""
    matrix = camera.world_to_camera.detach().double().numpy().copy()
    matrix[:3] = camera.K.detach().numpy() @ matrix[:3] / [[camera.width], [camera.height], [1]]
    return matrix


def patch_grid(camera: Camera, witnesses: Sequence[int]) -> Tensor:
    """The bytes of a PatchGrid."""
    across, down = grid_shape(camera)
    from_world = projection(camera) * [[across], [down], [1], [1]]
    return Arguments(
        "PatchGrid",
        from_world=from_world[:3].ravel(),
        to_world=np.linalg.inv(from_world)[:3].ravel(),
        across=across,
        down=down,
        witnesses=[*witnesses, *[-1] * (MOST_WITNESSES - len(witnesses))],
    ).to_tensor()


class Patches:
    """The patches of all training views, on one device.

    A view is given as its number where a method acts at once, and as `Stages.view_index` or
    `index` gives it where it makes arguments for a stage.

    Args:
        grids: the bytes of a PatchGrid in each row.
        memory: [views, patches, PATCH_BYTES], zero before the first inspection.
        crowding: [views], likewise.
    """

    def __init__(self, grids: Tensor, memory: Tensor, crowding: Tensor) -> None:
        self.grids, self.memory, self.crowding = grids, memory, crowding
        self._backend, self._status = backend_for(memory.device), Status(memory.device)
        self._indices = torch.arange(len(grids), dtype=torch.int32, device=memory.device)

    @property
    def verdicts(self) -> Tensor:
        """[views, patches]: 0 where a patch is trained on."""
        return self.memory[..., struct_type("Patch").verdict.offset]

    def index(self, view: int) -> Tensor:
        return self._indices[view : view + 1]

    def new_sums(self, views: int) -> Tensor:
        return self.memory.new_zeros(views, self.memory.shape[1], PATCH_SUMS, dtype=torch.float32)

    def summing(
        self,
        view: Tensor,
        planes: tuple[Tensor, Tensor],
        photo: Photo,
        background: Tensor,
        targets: Tensor | None,
        rows: Rows,
        sums: Tensor,
        status: Status | None = None,
    ) -> Launch:
        """`planes` are the image, with the blended depth as its fourth channel, and its alpha."""
        image, alpha = planes
        given: tuple[Any, ...] = image, photo, background, None, status or self._status, None, None
        loss = structs.loss_arguments(*given, targets=targets)
        fields = {"loss": loss, "alpha": alpha, "sums": sums, **rows._asdict()}
        return self._launch("sum_patches", "SumPatchesArguments", view, status, fields)

    def judging(self, view: Tensor, sums: Tensor, status: Status | None = None) -> Launch:
        """Give the view new verdicts, from the sums of all its rows."""
        return self._launch("judge_patches", "JudgePatchesArguments", view, status, {"sums": sums})

    def ignoring(self, view: Tensor, d_image: Tensor, d_alpha: Tensor | None, rows: Rows) -> Launch:
        """Zero the gradients of the pixels that are on or beside a passer-by."""
        count, width, channels = d_image.shape
        fields = {"image_gradients": d_image, "alpha_gradients": d_alpha, "first": rows.first}
        fields |= {"width": width, "height": rows.height, "channels": channels, "rows": count}
        return self._launch("ignore_passers", "IgnorePassersArguments", view, None, fields)

    def without_passers(self, view: int, rows: Rows, gradient: Tensor) -> Tensor:
        """A copy of a plane's gradient, as `ignoring` leaves it."""
        copy = gradient.clone(memory_format=torch.contiguous_format)
        self.ignoring(self.index(view), torch.atleast_3d(copy), None, rows)()
        return copy

    def _launch(
        self, kernel: str, struct: str, view: Tensor, status: Status | None, fields: dict[str, Any]
    ) -> Launch:
        patches = Arguments(
            "Patches",
            grids=self.grids,
            all=self.memory,
            crowding=self.crowding,
            view=view,
            status=(status or self._status).tensor,
            stride=self.memory.shape[1],
        )
        return partial(self._backend.run, kernel, Arguments(struct, patches=patches, **fields))
