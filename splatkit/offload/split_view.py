"""Blending a view whose Gaussians are never all on the device.

They are projected a part at a time, and only their visible splats are kept, at a sixteenth of the
bytes. Where even those are too many, the image is cut into regions that each get every splat that
reaches them. A pixel so blends exactly what it would in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.offload.budget import Budget
from splatkit.offload.spool import Spool
from splatkit.raster.blend import Blended, Depth, blend
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS
from splatkit.training.placement import WORKING_BYTES_PER_ROW

# A splat's gradient, its colour's, and the absolute gradient of its position.
GRADIENT_WIDTHS = (SPLAT_FLOATS, 3, 2)
_RADIUS = SPLAT_FLOATS - 1
_SMALLEST_SIDE = 4
# A cut is pointless where both halves keep this share of the splats.
_FUTILE_SHARE = 0.9


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def pixels(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def halves(self) -> tuple[Region, Region]:
        if self.right - self.left >= self.bottom - self.top:
            middle = (self.left + self.right) // 2
            return self._replace(right=middle), self._replace(left=middle)
        middle = (self.top + self.bottom) // 2
        return self._replace(bottom=middle), self._replace(top=middle)


@dataclass(frozen=True, eq=False)
class _Drawn:
    """`picks` holds, for each part, the indices of its splats that are in `splats`."""

    picks: dict[int, Tensor]
    splats: Splats
    planes: list[Tensor]


class PartedView(Protocol):
    """Call `add_all`, then `blend`; to train, then `backward` and `gradients`."""

    def add_all(self, parts: Iterable[Splats]) -> None: ...

    def blend(
        self, background: Tensor, depth: Depth | None, trains: bool = False, absolute: bool = False
    ) -> Blended: ...

    def backward(self) -> None: ...

    def gradients(self, part: int) -> Tensor | None: ...

    def close(self) -> None: ...


class SplitView:
    def __init__(self, camera: Camera, budget: Budget, folder: Path) -> None:
        """Splats that the device has no room for go to a temporary file in `folder`."""
        self._whole, self._device = Region(0, 0, camera.width, camera.height), budget.device
        self._spool = Spool(budget.splat_bytes // 2, budget.device, folder)
        self._most_splats = budget.splat_bytes // 2 // WORKING_BYTES_PER_ROW
        self._boxes: dict[int, list[float]] = {}
        self._count = 0
        self._only: _Drawn | None = None

    def close(self) -> None:
        self._spool.close()

    def add_all(self, parts: Iterable[Splats]) -> None:
        for part, splats in enumerate(parts):
            visible = splats.visible.nonzero()[:, 0]
            if len(visible):
                planes = splats.rows, splats.features
                rows = self._spool[part] = torch.cat(
                    [p.index_select(0, visible) for p in planes], 1
                )
                low, high = _extents(rows)
                self._boxes[part] = torch.cat([low.amin(0), high.amax(0)]).tolist()
                self._count += len(rows)

    def blend(
        self, background: Tensor, depth: Depth | None, trains: bool = False, absolute: bool = False
    ) -> Blended:
        """With `trains`, the planes are leaves, whose gradients `backward` takes."""
        self._options = background, depth, absolute
        self.regions = list(self._cut(self._whole, self._count))
        size = self._whole.bottom, self._whole.right
        shapes = [(*size, 3), size, *[size] * (depth is not None)]
        self._planes = [torch.empty(shape, device=self._device) for shape in shapes]
        for region in self.regions:
            keeps = trains and len(self.regions) == 1
            drawn = self._draw(region, with_graph=keeps)
            for whole, plane in zip(self._planes, drawn.planes, strict=True):
                whole[region.pixels] = plane.detach()
            self._only = drawn if keeps else None
            del drawn
        image, alpha, *depths = (plane.requires_grad_(trains) for plane in self._planes)
        return Blended(image, alpha, depths[0] if depths else None)

    def backward(self) -> None:
        for region in self.regions:
            self._backward(region, self._only or self._draw(region, with_graph=True))
        self._only = None

    def gradients(self, part: int) -> Tensor | None:
        """Side by side as in GRADIENT_WIDTHS, for each visible splat of a part that has any."""
        return self._spool.get((part, "gradients"))

    def _backward(self, region: Region, drawn: _Drawn) -> None:
        used = [
            (plane, whole.grad[region.pixels])
            for plane, whole in zip(drawn.planes, self._planes, strict=True)
            if whole.grad is not None
        ]
        if not (used and drawn.picks):
            return
        torch.autograd.backward([plane for plane, _ in used], [gradient for _, gradient in used])
        splats, absolute = drawn.splats, drawn.splats.absolute_gradients
        assert splats.rows.grad is not None and splats.features.grad is not None
        absolute = splats.rows.new_zeros(len(splats.rows), 2) if absolute is None else absolute
        gradients = torch.cat([splats.rows.grad, splats.features.grad, absolute], 1)
        shares = gradients.split([len(picked) for picked in drawn.picks.values()])
        for (part, picked), share in zip(drawn.picks.items(), shares, strict=True):
            sums = self.gradients(part)
            if sums is None:
                sums = share.new_zeros(len(self._spool[part]), sum(GRADIENT_WIDTHS))
            self._spool[part, "gradients"] = sums.index_add_(0, picked, share)

    def _draw(self, region: Region, with_graph: bool) -> _Drawn:
        picks, pieces = {}, [torch.empty(0, SPLAT_FLOATS + 3, device=self._device)]
        for part, rows, reaches in self._reaching(region):
            picks[part] = reaches.nonzero()[:, 0]
            pieces.append(rows.index_select(0, picks[part]))
        rows = torch.cat([piece[:, :SPLAT_FLOATS] for piece in pieces])
        colors = torch.cat([piece[:, SPLAT_FLOATS:] for piece in pieces])
        del pieces
        rows[:, :2] -= rows.new_tensor(region[:2])
        size = region.right - region.left, region.bottom - region.top
        splats = Splats(rows.requires_grad_(with_graph), colors.requires_grad_(with_graph), *size)
        background, depth, absolute = self._options
        view = blend(splats, background=background, depth=depth, absolute_gradients=absolute)
        planes = [plane for plane in (view.image, view.alpha, view.depth) if plane is not None]
        return _Drawn(picks, splats, planes)

    def _reaching(self, region: Region) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each nearby part, its splats, and a mask of those that may touch the region."""
        first, last = torch.tensor(region, device=self._device).view(2, 2)
        for part, (left, top, right, bottom) in self._boxes.items():
            if max(left - region.right, region.left - right) <= 0 and (
                max(top - region.bottom, region.top - bottom) <= 0
            ):
                rows = self._spool[part]
                low, high = _extents(rows)
                yield part, rows, ((low <= last) & (high >= first)).all(1)

    def _cut(self, region: Region, count: int) -> Iterator[Region]:
        longer_side = max(region.right - region.left, region.bottom - region.top)
        if count > self._most_splats and longer_side > _SMALLEST_SIDE:
            halves = region.halves()
            counts = [sum(int(mask.sum()) for *_, mask in self._reaching(half)) for half in halves]
            if min(counts) < _FUTILE_SHARE * count:
                for half, inside in zip(halves, counts, strict=True):
                    yield from self._cut(half, inside)
                return
        yield region


def _extents(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high corner of each splat on screen."""
    radius = rows[:, _RADIUS, None]
    return rows[:, :2] - radius, rows[:, :2] + radius
