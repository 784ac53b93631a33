"""A view whose splats come in parts, on every rank."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.distributed.ranks import Ranks
from splatkit.distributed.whole_frames import whole_frames
from splatkit.offload.split_view import GRADIENT_WIDTHS
from splatkit.raster.blend import Blended, Depth, blend
from splatkit.raster.project import Splats


class PooledView:
    """Every rank gets the whole frame. A rank's visible splats must fit on its device."""

    def __init__(self, ranks: Ranks, camera: Camera) -> None:
        self._ranks, self._size = ranks, (camera.width, camera.height)

    def add_all(self, parts: Iterable[Splats]) -> None:
        rows, colors = ([torch.empty(0, n, device=self._ranks.device)] for n in GRADIENT_WIDTHS[:2])
        for splats in parts:
            visible = splats.visible.nonzero()[:, 0]
            rows.append(splats.rows.index_select(0, visible))
            colors.append(splats.features.index_select(0, visible))
        self._counts = [len(part) for part in rows[1:]]
        self._splats = Splats(torch.cat(rows), torch.cat(colors), *self._size)

    def blend(
        self, background: Tensor, depth: Depth | None, trains: bool = False, absolute: bool = False
    ) -> Blended:
        splats = self._splats
        splats.rows.requires_grad_(trains)
        splats.features.requires_grad_(trains)
        with whole_frames(self._ranks):
            return blend(splats, background=background, depth=depth, absolute_gradients=absolute)

    def backward(self) -> None:
        splats, absolute = self._splats, self._splats.absolute_gradients
        assert splats.rows.grad is not None and splats.features.grad is not None
        absolute = splats.rows.new_zeros(len(splats.rows), 2) if absolute is None else absolute
        together = torch.cat([splats.rows.grad, splats.features.grad, absolute], 1)
        self._gradients = together.split(self._counts) if self._counts else ()

    def gradients(self, part: int) -> Tensor | None:
        return self._gradients[part]

    def close(self) -> None:
        vars(self).pop("_splats", None)
