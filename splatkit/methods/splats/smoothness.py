"""The smoothness loss of Self-Organizing Gaussians (Morgenstern et al., 2024).

The Gaussians are sorted into a grid, and each one's rotation and opacity are drawn towards those
around it, which makes SOG's images smaller. The loss is Huber(a - blur(a)). It is descended apart
from Adam, as AdamW treats weight decay, so that steps stay fused.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize, pad

from splatkit.core.table import GRID_ORDER, Table
from splatkit.formats.sog.grid_sort import grid_sort

INTERVAL = 20
_WEIGHTS = {"quaternions": 10 / 11, "opacity_logits": 1 / 11}
_BLUR_RADIUS, _BLUR_SIGMA = 2, 3.0


def smooth(table: Table, rate: float) -> None:
    """One step of descent. The grid is sorted on first use; drop GRID_ORDER when rows change."""
    if len(table) < 2:
        return
    width = math.ceil(math.sqrt(len(table)))
    if GRID_ORDER not in table.state:
        # The contraction that SOG stores positions in.
        means = table["means"].nan_to_num(0, 0, 0)
        table.state[GRID_ORDER] = grid_sort(
            means.sign() * means.abs().log1p(), width, radius=2, passes=8
        )
    order = table.state[GRID_ORDER]

    # q and -q are one rotation, and the moment turns over with its quaternion.
    signs = torch.where(table["quaternions"][:, :1] < 0, -1.0, 1.0)
    table["quaternions"].copy_(normalize(table["quaternions"]) * signs)
    table.state_of("quaternions", "first").mul_(signs)
    for name, weight in _WEIGHTS.items():
        values = table[name].view(len(table), -1)
        cells = values[order]
        slopes = (cells - _blurred(cells, width)).nan_to_num(0).clamp(-1, 1)
        values[order] -= rate * weight * slopes


def _blurred(cells: Tensor, width: int) -> Tensor:
    """Cells [N, C] fill a grid row by row. Places beyond them, and bad cells, carry no weight."""
    taps = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1).to(cells)
    taps = torch.exp(-(taps**2) / (2 * _BLUR_SIGMA**2))
    counted = pad(cells, (0, 1), value=1).where(cells.isfinite().all(1, keepdim=True), 0)
    planes = pad(counted, (0, 0, 0, -len(cells) % width)).T
    grid = planes.reshape(1, len(planes), -1, width)
    window = torch.outer(taps, taps).expand(len(planes), 1, -1, -1)
    sums = (
        conv2d(grid, window, padding=_BLUR_RADIUS, groups=len(planes))
        .flatten(2)[0, :, : len(cells)]
        .T
    )
    return sums[:, :-1] / sums[:, -1:]
