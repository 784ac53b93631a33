"""Which rows go on to the next level: their global importance, corrected by a small network.

The network is told the share that is asked for. It chooses only among the rows of the level before,
which is what makes the subsets nested.
"""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from splatkit.core.elastic import PREFIX
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table

IMPORTANCE = PREFIX + "importance"
HIDDEN, OUTPUT = PREFIX + "selector.hidden", PREFIX + "selector.output"
_INPUTS, _WIDTH = 8, 16
# The network may move a row's score by this much, in natural logarithms of importance. It sees
# a choice before the survivors have adapted, and with more say it keeps too many large rows.
_LARGEST_CORRECTION = 0.25
_TEMPERATURE = 0.3
# Of two rows whose loss would cost alike, the smaller holds more detail, and survivors can grow.
_DETAIL_POWER = 0.2
_TINY = 1e-20


def initial_weights(generator: torch.Generator) -> dict[str, Tensor]:
    """The output starts at zero, so the first choices are those of importance alone."""
    hidden = torch.randn(_INPUTS, _WIDTH, generator=generator, device=generator.device)
    return {HIDDEN: hidden / math.sqrt(_INPUTS), OUTPUT: hidden.new_zeros(_WIDTH)}


def scores(table: Table, rows: Gaussians, importance: Tensor, share: float) -> Tensor:
    """[N], higher for the rows to keep at `share`. `importance` is a sum of `splat_importance`."""
    guide, inputs = _inputs(rows, importance, share)
    return guide + _correction(table, inputs)


def sampled(
    table: Table,
    rows: Gaussians,
    importance: Tensor,
    share: float,
    count: int,
    generator: torch.Generator,
) -> Gaussians:
    """`count` of `rows`, drawn with Gumbel noise. Their opacities pass gradients to the network."""
    guide, inputs = _inputs(rows, importance, share)
    with torch.no_grad():
        noise = -torch.empty_like(guide).exponential_(generator=generator).log()
        logits = (guide + _correction(table, inputs)) / _TEMPERATURE
        least, kept = (logits + noise).topk(count, sorted=False)
        chances = (logits[kept] - (least.min() if count else 0)).sigmoid()
        slopes = chances * (1 - chances) / _TEMPERATURE
    correction = _correction(table, inputs[kept])
    # The count is fixed, so a row can only gain what others at the margin lose.
    correction = correction - (correction * slopes).sum() / slopes.sum().clamp_min(_TINY)
    rows = rows[kept]
    # Straight through: the mask is 1, and has the gradient of the chance to be kept.
    mask = slopes * (correction - correction.detach())
    logits = rows.opacity_logits.clamp_max(6)
    return dataclasses.replace(rows, opacity_logits=logits + mask / torch.sigmoid(-logits))


def _inputs(rows: Gaussians, importance: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The logarithm of importance, and what the network sees. Neither has a unit of length."""
    coverage, removal = (importance + _TINY).log().unbind(1)
    guide = removal + _DETAIL_POWER * (removal - coverage)
    longest, shortest = rows.log_scales.amax(1), rows.log_scales.amin(1)
    relative = torch.stack([guide, removal - coverage, longest, rows.log_scales.sum(1) / 3], 1)
    if len(relative):
        relative -= relative[:: 1 + len(relative) // 4096].nanmedian(0).values
    others = [(longest - shortest) / 2, 4 * rows.opacities - 2]
    others += [torch.full_like(guide, value) for value in (math.log(share) + 3, 1)]
    inputs = torch.cat([relative, torch.stack(others, 1)], 1)
    return guide, inputs.nan_to_num(0).clamp(-4, 4)


def _correction(table: Table, inputs: Tensor) -> Tensor:
    return _LARGEST_CORRECTION * ((inputs @ table[HIDDEN]).relu() @ table[OUTPUT]).tanh()
