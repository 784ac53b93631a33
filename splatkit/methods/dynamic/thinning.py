"""Making a frame cost only what shows in it: pruning and masks, after Yuan et al., "4DGS-1K".

Both go by the error that removing a row would add to a view, which training measures as it draws.
The paper's blending weights would keep large still Gaussians at the cost of small moving ones.
Pruning also divides by what the row costs to draw, since a brief one is in few of the frames.
"""

from __future__ import annotations

import math
from collections import Counter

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

STAGE, WATCHED, GROWN = "clip.stage", "clip.watched", "clip.grown"
_SCORE, _COST, _SEEN = "clip.score", "clip.cost", "clip.seen"
# The shares of the run after growth at which the rounds of pruning and then the masks come.
_PRUNINGS = 10
STAGES_AT = (*torch.linspace(0.07, 0.45, _PRUNINGS).tolist(), 0.8)
# Against the cost of setting up one splat: that of a row that is not drawn, and that of a pixel.
_IDLE_COST, _PIXEL_COST = 0.1, 1 / 220
_FRAMES_PER_INTERVAL = 2
# A row that saves less squared error in every view of an interval, per pixel that there is for each
# row, is left out of that interval.
_LEAST_ERROR = 1e-3
# Judging by fewer views, unless they are all that there are, would lose what the others show.
_VIEWS_TO_PRUNE, _VIEWS_TO_MASK = 100, 60
_EARLIER_SCORES = 0.7
_DROPPED_BITS = 15


class Thinning:
    """`WATCHED` counts the views that were measured in each interval, and `GROWN` the rows."""

    def __init__(self, setup: Setup, rig: Rig) -> None:
        self._settings, self._frame_time = setup.dynamic, rig.frame_time
        self._views = len(setup.scene.views)
        frames = len(rig.instants)
        self.intervals = max(1, min(frames // _FRAMES_PER_INTERVAL, clip.MOST_INTERVALS))
        times = (view.camera.time or 0.0 for view in setup.scene.views)
        self._views_in = Counter(clip.interval_at(time, self.intervals) for time in times)

    def restart(self, table: Table) -> None:
        table.shared[STAGE] = torch.zeros(1, dtype=torch.int64, device=table.device)
        table.shared[GROWN] = table[STAGE].clone()
        table.shared[WATCHED] = table[STAGE].new_zeros(self.intervals)
        for name in (_SCORE, _COST, _SEEN):
            table.state.pop(name, None)

    def reserve(self, table: Table) -> None:
        table.row_state(_SCORE)
        table.row_state(_COST)
        table.columns[clip.MASK] = table.row_state(_SEEN, 4, dtype=torch.uint8).clone()

    def has_masks(self, table: Table) -> bool:
        """The column may be there before it is filled, or be left from before a restart."""
        is_there = self._settings.masks and clip.MASK in table.columns
        return is_there and int(table[STAGE]) == len(STAGES_AT)

    def prunes_in(self, stage: int) -> bool:
        return stage < _PRUNINGS and bool(self._settings.prune)

    def is_wanted(self, stage: int) -> bool:
        """Whether this stage has anything to measure."""
        return self.prunes_in(stage) or (stage == _PRUNINGS and self._settings.masks)

    @torch.no_grad()
    def observe(self, table: Table, splats: Splats, errors: Tensor, camera: Camera) -> None:
        """`errors` [N] are those of removing each of the camera's splats."""
        time = camera.time or 0.0
        table[WATCHED][clip.interval_at(time, self.intervals)] += 1
        if int(table[STAGE]) < _PRUNINGS:
            # A row whose opacity curves sharply in time only flickers.
            rate = 2 * (-2 * table[clip.LOG_DURATION]).exp()
            square = (time - table[clip.TIME]).square() * rate
            curvature = (square - 1) * rate * (-square / 2).exp()
            table.row_state(_SCORE).addcdiv_(errors, 0.5 + 0.5 * curvature.abs().tanh())
            table.row_state(_COST).add_(_costs(splats))
            return
        rows = max(1.0, int(table[GROWN]) * (1 - self._settings.prune))
        shows = errors > _LEAST_ERROR * camera.width * camera.height / rows
        seen = table.row_state(_SEEN, 4, dtype=torch.uint8)
        # A frame also speaks for the times halfway to its neighbours.
        ends = (time + side * 0.5 * self._frame_time for side in (-1, 1))
        first, last = (clip.interval_at(end, self.intervals) for end in ends)
        for interval in range(first, last + 1):
            seen[:, interval // 8] |= shows.byte() << interval % 8

    def survey(self, table: Table) -> Tensor:
        """How many rows have each rank of the score."""
        return torch.bincount(_ranks(table), minlength=1 << 31 - _DROPPED_BITS).double().cpu()

    def apply(self, table: Table, census: Census, may_prune: bool = True) -> None:
        """`may_prune` is false where the model would not have the time to recover."""
        stage = int(table[STAGE])
        if stage == 0:
            table[GROWN].fill_(census.rows)
        if may_prune and self.prunes_in(stage):
            self._prune(table, census, (stage + 1) / _PRUNINGS)
        elif stage == _PRUNINGS and self._settings.masks:
            table.columns[clip.MASK] = self._masks(table)
            table.state.pop(_SEEN, None)
        if stage == _PRUNINGS - 1:
            table.state.pop(_SCORE, None)
            table.state.pop(_COST, None)
            table[WATCHED].zero_()
        table[STAGE].add_(1)

    def _prune(self, table: Table, census: Census, share_done: float) -> None:
        if int(table[WATCHED].sum()) < min(self._views, _VIEWS_TO_PRUNE):
            if share_done == 1:
                log.warning("The run is too short to score its Gaussians, so none are pruned.")
            return
        # The last rounds take the fewest, since their rows are missed the most.
        share_kept = (1 - self._settings.prune) ** (1 - (1 - share_done) ** 2)
        kept = max(1.0, int(table[GROWN]) * share_kept)
        lowest_rank = int((census.survey.flip(0).cumsum(0) >= kept).sum()) - 1
        replicate(table, (_ranks(table) >= lowest_rank).long())
        for name in (_SCORE, _COST):
            table.state[name] *= _EARLIER_SCORES

    def _masks(self, table: Table) -> Tensor:
        """Where too few views were measured, a row is in every interval that its life reaches."""
        masks = table.row_state(_SEEN, 4, dtype=torch.uint8).clone()
        for interval, watched in enumerate(table[WATCHED].tolist()):
            if watched < min(self._views_in[interval] or 1, _VIEWS_TO_MASK):
                gaps = (table[clip.TIME] - (interval + 0.5) / self.intervals).abs()
                alive = gaps - 0.5 / self.intervals < 3 * table[clip.LOG_DURATION].exp()
                masks[:, interval // 8] |= alive.byte() << interval % 8
        return masks


def _costs(splats: Splats) -> Tensor:
    """[N]: what each row adds to the time of this frame."""
    _, _, xx, xy, yy, opacities, _, _ = splats.rows.unbind(1)
    pixels = 2 * math.pi * (opacities / MIN_ALPHA).log() * (xx * yy - xy * xy).rsqrt()
    pixels = pixels.nan_to_num(0).clamp(0, splats.width * splats.height)
    return _IDLE_COST + splats.visible * (1 + _PIXEL_COST * pixels)


def _ranks(table: Table) -> Tensor:
    """The top bits of each row's score for its cost, which its volume in space and time weighs."""
    scores = table.row_state(_SCORE) / table.row_state(_COST)
    volumes = table["log_scales"].sum(1) + table[clip.LOG_DURATION].clamp_max(0)
    if len(volumes):
        large = volumes[:: 1 + len(volumes) // 100_000].nanquantile(0.9)
        scores = scores * (0.1 * (volumes - large).clamp_max(0)).exp()
    return scores.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS
