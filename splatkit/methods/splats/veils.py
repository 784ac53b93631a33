"""Keeping Gaussians from reaching the cameras.

One that stands beside a camera, and is about as large as it is distant, is smeared over the whole
picture although its centre is far outside it. Training uses such veils to tint single photos. They
then spoil other views, and the many viewers that cull by the centre leave them out.
"""

import torch
from torch import Tensor

# Rows are in spatial order, so the first of a run speaks for the others, to within their spread.
_RUN = 64
_PAIRS_AT_ONCE = 1 << 20


def shrink_veils(means: Tensor, log_scales: Tensor, cameras: Tensor, clearance: float) -> None:
    """Limit scales, in place, to the distance to the nearest of `cameras` over `clearance`."""
    leaders = means[::_RUN]
    run = torch.arange(len(means), device=means.device) // _RUN
    at_least = _distances(leaders, cameras)[run] - (means - leaders[run]).norm(dim=1)
    rows = (clearance * log_scales.amax(1).exp() > at_least).nonzero()[:, 0]
    largest = (_distances(means[rows], cameras) / clearance).clamp_min(1e-30).log()
    log_scales[rows] = log_scales[rows].minimum(largest[:, None])


def _distances(points: Tensor, cameras: Tensor) -> Tensor:
    """By differences, since a matrix product would round a row by the company it is in."""
    parts = points.split(max(1, _PAIRS_AT_ONCE // len(cameras)))
    return torch.cat([_least_square(part, cameras) for part in parts]).sqrt()


def _least_square(points: Tensor, cameras: Tensor) -> Tensor:
    x, y, z = ((points[:, axis, None] - cameras[:, axis]).square_() for axis in range(3))
    return x.add_(y).add_(z).amin(1)
