"""Making a frame cost only what shows in it: pruning and masks, after Yuan et al., "4DGS-1K".

Both go by a row's *worth*: the error that removing it would add to a view, over what it costs to
draw there, at the height of its life. Training measures both as it draws. Pruning removes the rows
of least worth. The error of a row that fades falls with the square of its opacity, and the masks
leave it out of the intervals in which it has become worth less than the rows that were pruned.

The paper sums blending weights over time, and favours steady rows. That cuts the brief ones first,
though what moves has most of the error, and a masked row costs nothing while it is away.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.table import Census, Table
from splatkit.methods.context import Setup
from splatkit.methods.dynamic.stereo import Rig
from splatkit.methods.splats.densification import replicate
from splatkit.raster.project import Splats
from splatkit.raster.reference import MIN_ALPHA

STAGE, WATCHED, GROWN, KEPT = SHARED = "clip.stage", "clip.watched", "clip.grown", "clip.kept"
_SCORE, _COST = "clip.score", "clip.cost"
# In shares of the run after growth: from the first round of pruning to the last, and to the masks.
_PRUNINGS, _PRUNING_SPAN, _MASKS_AFTER = 10, 0.38, 0.45
# The error that a blending weight of 1 stands for. On a plain wall each row could go, since the
# next has the same colour, but not all of them.
_WEIGHT_ERROR = 2e-3
# A brief row trains in few steps, so others are slow to take its place. Its worth is divided by
# its duration to this power.
_BRIEF_FAVOUR = 0.2
# Against the cost of setting up one splat: that of a row that is not drawn, and that of a pixel.
_IDLE_COST, _PIXEL_COST = 0.1, 1 / 700
# The masks' bar: this share of the worth that a tenth of the rows fall below.
_MASK_BAR, _LOW_ROWS = 0.25, 0.1
# Judging by fewer views, unless they are all that there are, would lose what the others show.
_FEWEST_VIEWS = 100
_EARLIER_SCORES = 0.85
_DROPPED_BITS = 15
_RANKS = 1 << 31 - _DROPPED_BITS


class Thinning:
    """`WATCHED` counts the views that were measured in each interval, `GROWN` the rows before
    pruning, and `KEPT` those that are to be left.
    """

    def __init__(self, setup: Setup, rig: Rig) -> None:
        self._settings, self._views = setup.dynamic, len(setup.scene.views)
        self._intervals = min(len(rig.instants), clip.MOST_INTERVALS)
        shares = *torch.linspace(0, _PRUNING_SPAN, _PRUNINGS).tolist(), _MASKS_AFTER
        self.stages_at = [setup.dynamic.prune_from + share for share in shares]

    def restart(self, table: Table) -> None:
        table.shared[STAGE] = torch.zeros(1, dtype=torch.int64, device=table.device)
        table.shared |= {name: table[STAGE].clone() for name in (GROWN, KEPT)}
        table.shared[WATCHED] = table[STAGE].new_zeros(self._intervals)
        for name in (_SCORE, _COST):
            table.state.pop(name, None)

    def reserve(self, table: Table) -> None:
        table.row_state(_SCORE)
        table.row_state(_COST)
        table.columns[clip.MASK] = _no_masks(table)

    def has_masks(self, table: Table) -> bool:
        """The column may be there before it is filled, or be left from before a restart."""
        is_there = self._settings.masks and clip.MASK in table.columns
        return is_there and int(table[STAGE]) == len(self.stages_at)

    def prunes_in(self, stage: int) -> bool:
        return stage < _PRUNINGS and bool(self._settings.prune)

    def is_wanted(self, stage: int) -> bool:
        """Whether this stage has anything to measure."""
        return self.prunes_in(stage) or (stage <= _PRUNINGS and self._settings.masks)

    @torch.no_grad()
    def observe(self, table: Table, splats: Splats, importance: Tensor, camera: Camera) -> None:
        """`importance` [N, 2] is `splat_importance` of the camera's splats."""
        time = camera.time or 0.0
        table[WATCHED][clip.interval_at(time, len(table[WATCHED]))] += 1
        table.row_state(_SCORE).add_(importance[:, 1]).add_(importance[:, 0], alpha=_WEIGHT_ERROR)
        table.row_state(_COST).addcmul_(_costs(splats), _error_share(table, time, time))

    def survey(self, table: Table) -> Tensor:
        """For each rank of worth, how many rows have it, and then the sum of their scores."""
        ranks, scores = _ranks(table).cpu(), table.row_state(_SCORE).cpu().double()
        return torch.cat([ranks.bincount(each, _RANKS).double() for each in (None, scores)])

    def apply(self, table: Table, census: Census, may_prune: bool = True) -> None:
        """`may_prune` is false where the model would not have the time to recover."""
        stage, (counts, scores) = int(table[STAGE]), census.survey.chunk(2)
        is_measured = int(table[WATCHED].sum()) >= min(self._views, _FEWEST_VIEWS)
        if stage == 0:
            table[GROWN].fill_(census.rows)
        if may_prune and self.prunes_in(stage):
            if is_measured:
                self._prune(table, counts, scores, (stage + 1) / _PRUNINGS)
            elif stage == _PRUNINGS - 1:
                log.warning("The run is too short to score its Gaussians, so none are pruned.")
        if stage == _PRUNINGS:
            if self._settings.masks:
                low = _rank_of(counts, (1 - _LOW_ROWS) * census.rows) if is_measured else 0
                _mask(table, _MASK_BAR * _worth_of(low))
            for name in (_SCORE, _COST):
                table.state.pop(name, None)
        table[STAGE].add_(1)

    def _prune(self, table: Table, counts: Tensor, scores: Tensor, share_done: float) -> None:
        settings, grown = self._settings, int(table[GROWN])
        kept = table.shared.setdefault(KEPT, torch.zeros_like(table[GROWN]))
        if not kept:
            needed = counts[scores.cumsum(0) > (settings.prune_limit + 1e-9) * scores.sum()].sum()
            kept.fill_(max(1, round(grown * (1 - settings.prune)), int(needed)))
        # The last rounds take the fewest, since their rows are missed the most.
        count = grown * (int(kept) / grown) ** (1 - (1 - share_done) ** 2)
        replicate(table, (_ranks(table) >= _rank_of(counts, count)).long())
        for name in (_SCORE, _COST):
            table.state[name] *= _EARLIER_SCORES


def _mask(table: Table, bar: float) -> None:
    """Leave each row out where it is worth less than `bar`, but not at the height of its life."""
    masks, intervals = _no_masks(table), len(table[WATCHED])
    least = (bar / _worth(table)).nan_to_num(0).clamp_max(0.5 * _error_share(table, 0, 1))
    least = least.maximum((MIN_ALPHA / table["opacity_logits"].sigmoid()).square())
    for interval in range(intervals):
        shows = _error_share(table, interval / intervals, (interval + 1) / intervals) >= least
        masks[:, interval // 8] |= shows.byte() << interval % 8
    table.columns[clip.MASK] = masks
    # Rows that show together lie together, and are read faster.
    table.take_rows(masks.view(torch.int32)[:, 0].argsort(stable=True))


def _no_masks(table: Table) -> Tensor:
    return table["means"].new_zeros(len(table), 4, dtype=torch.uint8)


def _error_share(table: Table, first: float, last: float) -> Tensor:
    """[N]: the most that each row matters between two times, as a share of that at its centre."""
    away = table[clip.TIME] - table[clip.TIME].clamp(first, last)
    return (-2 * (away / table[clip.LOG_DURATION].exp()).square()).clamp_min(-60).exp()


def _costs(splats: Splats) -> Tensor:
    """[N]: what each row adds to the time of this frame."""
    _, _, xx, xy, yy, opacities, _, _ = splats.rows.unbind(1)
    pixels = 2 * math.pi * (opacities / MIN_ALPHA).log() * (xx * yy - xy * xy).rsqrt()
    pixels = pixels.nan_to_num(0).clamp(0, splats.width * splats.height)
    return _IDLE_COST + splats.visible * (1 + _PIXEL_COST * pixels)


def _worth(table: Table) -> Tensor:
    """[N], at each row's own time."""
    briefness = (-_BRIEF_FAVOUR * table[clip.LOG_DURATION].clamp_max(0)).exp()
    return (briefness * table.row_state(_SCORE) / table.row_state(_COST)).nan_to_num(0)


def _ranks(table: Table) -> Tensor:
    """The top bits of each row's worth within the clip, which sort as that does."""
    worth = _worth(table) * _error_share(table, 0, 1)
    return worth.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS


def _worth_of(rank: int) -> float:
    return float(torch.tensor(rank << _DROPPED_BITS, dtype=torch.int32).view(torch.float32))


def _rank_of(counts: Tensor, count: float) -> int:
    """The highest rank that `count` of all rows reach."""
    return int((counts.flip(0).cumsum(0) >= count).sum()) - 1
