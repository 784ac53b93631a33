"""Any primitive's splats as one matrix, so that they can travel and be cut up.

Its first SPLAT_FLOATS columns are splat rows that enclose what is drawn.
"""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.raster.project import Splats
from splatkit.raster.surfels.project import Surfels


def fields_of(splats: Splats) -> list[Tensor]:
    """The matrix's columns, in groups."""
    if isinstance(splats, Surfels):
        return [splats.outlines, splats.rows, splats.planes, splats.features.float()]
    order = [] if splats.order is None else [splats.order]
    return [splats.rows.float(), *order, splats.features.float()]


def unpacked(matrix: Tensor, like: Splats, left: int, top: int, width: int, height: int) -> Splats:
    """The splats as a window of the image sees them, differentiably."""
    *shapes, features = matrix.split([field.shape[1] for field in fields_of(like)], 1)
    corner = torch.nn.functional.pad(matrix.new_tensor([left, top]), (0, shapes[0].shape[1] - 2))
    first, features = (shapes[0] - corner).contiguous(), features.contiguous()
    if not isinstance(like, Surfels):
        order = None if like.order is None else shapes[1].detach().contiguous()
        return Splats(first, features, width, height, order=order)
    rows, planes = (shapes[1] - corner).contiguous(), shapes[2].contiguous()
    return Surfels(rows, features, width, height, planes=planes, outlines=first.detach())
