"""Blending a view whose Gaussians are never all on the device.

They are projected a part at a time, and only their visible splats are kept, at a sixteenth of the
bytes. Where even those are too many, the image is cut into regions that each get every splat that
reaches them. A pixel so blends exactly what it would in memory.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.files import WriteError
from splatkit.core.table import Table
from splatkit.placements.packing import fields_of, unpacked
from splatkit.placements.paged.budget import Budget
from splatkit.placements.placement import WORKING_BYTES_PER_ROW, Drawer
from splatkit.raster.blend import Draw, Report, splats_of, substitute, substitute_blending
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS

T = TypeVar("T")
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
    """`picks` holds, for each part, the indices of its splats that are in `matrix`."""

    picks: dict[int, Tensor]
    matrix: Tensor
    planes: Sequence[Tensor]
    absolute: list[Tensor]


class SplitView:
    """A `Substitute` for `blend` that draws the parts that were added, and not what it is given.

    To train, call `backward` after the loss's, and then `pass_back` for each part. Where ranks
    share the blending, a rank's visible splats must fit on its device.
    """

    gain = 1.0

    def __init__(self, camera: Camera, budget: Budget, folder: Path) -> None:
        """Splats that the device has no room for go to a temporary file in `folder`."""
        self._whole, self._device = Region(0, 0, camera.width, camera.height), budget.device
        self._spool = Spool(budget.splat_bytes // 2, budget.device, folder)
        self._most_splats = budget.splat_bytes // 2 // WORKING_BYTES_PER_ROW
        self._boxes: dict[int, list[float]] = {}
        self._count, self._ranks = 0, substitute.get()
        self._only: _Drawn | None = None

    def close(self) -> None:
        self._spool.close()

    def add_all(self, parts: Iterable[Splats]) -> None:
        for part, splats in enumerate(parts):
            visible = splats.visible.nonzero()[:, 0]
            if len(visible):
                picked = [field.detach().index_select(0, visible) for field in fields_of(splats)]
                rows = self._spool[part] = torch.cat(picked, 1)
                low, high = _extents(rows)
                self._boxes[part] = torch.cat([low.amin(0), high.amax(0)]).tolist()
                self._count += len(rows)

    def __call__(self, splats: Splats, draw: Draw, report: Report | None) -> Sequence[Tensor]:
        """The planes are leaves, whose gradients `backward` takes."""
        self._like, self._blend, self._is_absolute = splats, draw, report is not None
        self.regions = [self._whole] if self._ranks else list(self._cut(self._whole, self._count))
        trains, size = torch.is_grad_enabled(), (self._whole.bottom, self._whole.right)
        self._planes: list[Tensor] = []
        for region in self.regions:
            keeps = trains and len(self.regions) == 1
            drawn = self._draw(region, with_graph=keeps)
            self._planes = self._planes or [p.new_empty(*size, *p.shape[2:]) for p in drawn.planes]
            for whole, plane in zip(self._planes, drawn.planes, strict=True):
                whole[region.pixels] = plane.detach()
            self._only = drawn if keeps else None
            del drawn
        return [plane.requires_grad_(trains) for plane in self._planes]

    def backward(self) -> None:
        for region in self.regions:
            self._backward(region, self._only or self._draw(region, with_graph=True))
        self._only = None

    def pass_back(self, part: int, splats: Splats) -> None:
        """Give a part's splats, projected once more, their gradients."""
        fields, visible = fields_of(splats), splats.visible.nonzero()[:, 0]
        widths = [*(field.shape[1] for field in fields), 2]
        *wholes, absolute = (splats.rows.new_zeros(len(splats.rows), width) for width in widths)
        if (gradients := self._spool.get((part, "gradients"))) is not None:
            for whole, own in zip([*wholes, absolute], gradients.split(widths, 1), strict=True):
                whole.index_copy_(0, visible, own)
        splats.absolute_gradients = absolute if self._is_absolute else None
        pairs = [(f, whole) for f, whole in zip(fields, wholes, strict=True) if f.requires_grad]
        torch.autograd.backward(*zip(*pairs, strict=True))  # type: ignore[arg-type]

    def _backward(self, region: Region, drawn: _Drawn) -> None:
        used = [
            (plane, whole.grad[region.pixels])
            for plane, whole in zip(drawn.planes, self._planes, strict=True)
            if whole.grad is not None
        ]
        if not used:
            return
        torch.autograd.backward([plane for plane, _ in used], [gradient for _, gradient in used])
        assert drawn.matrix.grad is not None
        gradients = torch.cat([drawn.matrix.grad, drawn.absolute[-1]], 1)
        shares = gradients.split([len(picked) for picked in drawn.picks.values()] or [0])
        for (part, picked), share in zip(drawn.picks.items(), shares, strict=False):
            sums = self._spool.get((part, "gradients"))
            if sums is None:
                sums = share.new_zeros(len(self._spool[part]), share.shape[1])
            self._spool[part, "gradients"] = sums.index_add_(0, picked, share)

    def _draw(self, region: Region, with_graph: bool) -> _Drawn:
        width = sum(field.shape[1] for field in fields_of(self._like))
        picks, pieces = {}, [torch.empty(0, width, device=self._device)]
        for part, rows, reaches in self._reaching(region):
            picks[part] = reaches.nonzero()[:, 0]
            pieces.append(rows.index_select(0, picks[part]))
        matrix = torch.cat(pieces).requires_grad_(with_graph)
        del pieces
        size = region.right - region.left, region.bottom - region.top
        splats = unpacked(matrix, self._like, region.left, region.top, *size)
        absolute = [matrix.new_zeros(len(matrix), 2)]
        report = absolute.append if self._is_absolute else None
        ranks, blend = self._ranks, self._blend
        planes = ranks(splats, blend, report) if ranks else blend(splats, report)
        return _Drawn(picks, matrix, planes, absolute)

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


@torch.no_grad()
def draw_in_parts(
    view: SplitView, parts: Iterable[Table], no_rows: Table, drawer: Drawer[T], camera: Camera
) -> T:
    """What `drawer` would make of all `parts` at once. It closes the view."""
    with closing(view):
        view.add_all(splats_of(drawer(part), camera) for part in parts)
        with substitute_blending(view):
            return drawer(no_rows)(camera)


class Spool:
    """Named float32 tensors that stay on the device up to a limit, and beyond it go to a file.

    One may be replaced by another of its shape.
    """

    def __init__(self, most_bytes: int, device: torch.device, folder: Path) -> None:
        self._room, self._device, self._folder = most_bytes, device, folder
        self._kept: dict[object, Tensor] = {}
        self._spilled: dict[object, tuple[int, torch.Size]] = {}
        self._file: IO[bytes] | None = None
        self._end = 0

    def close(self) -> None:
        self._kept.clear()
        if self._file:
            self._file.close()

    def get(self, name: object) -> Tensor | None:
        return self[name] if name in self._kept or name in self._spilled else None

    def __getitem__(self, name: object) -> Tensor:
        if name in self._kept:
            return self._kept[name]
        offset, shape = self._spilled[name]
        tensor = torch.empty(shape)
        assert self._file
        self._file.seek(offset)
        self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        return tensor.to(self._device)

    def __setitem__(self, name: object, tensor: Tensor) -> None:
        if name not in self._kept and name not in self._spilled:
            if tensor.nbytes <= self._room:
                self._room -= tensor.nbytes
            else:
                self._spilled[name] = self._end, tensor.shape
                self._end += tensor.nbytes
        if name not in self._spilled:
            self._kept[name] = tensor
            return
        try:
            if self._file is None:
                folder = self._folder if os.access(self._folder, os.W_OK) else None
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._file.seek(self._spilled[name][0])
            self._file.write(tensor.cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise WriteError(self._folder, error) from error
