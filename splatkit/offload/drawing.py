"""Drawing and reading paged rows, within the same limits as training them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.offload.directory import Directory, Frustum
from splatkit.offload.pager import Pager
from splatkit.offload.split_view import PartedView
from splatkit.raster.blend import Blended, Depth
from splatkit.raster.project import Splats, project


@torch.no_grad()
def draw_into(
    view: PartedView,
    stores: Iterable[tuple[Pager, Directory]],
    finish: Callable[[Table], Gaussians],
    camera: Camera,
    background: Sequence[float] | None = None,
    depth: Depth | None = None,
) -> Blended:
    """The view of a camera in world coordinates. No block may be on the device."""
    empties: list[Gaussians] = []

    def projected() -> Iterator[Splats]:
        for pager, directory in stores:
            empties.append(finish(pager.layout.empty_table(0, pager.budget.device, False)))
            needed = directory.visible(Frustum(camera.with_origin(empties[0].offset)))
            for table in pager.padded_tables(pager.in_parts(directory.blocks[needed])):
                yield project(finish(Table(table.columns)), camera)

    view.add_all(projected())
    color = empties[0].background if background is None else background
    return view.blend(torch.tensor(color, dtype=torch.float32, device=empties[0].device), depth)
