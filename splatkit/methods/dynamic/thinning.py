"""Making a frame cost only what shows in it: pruning and masks, after Yuan et al., "4DGS-1K".

Both go by the error that removing a row would add to a view, which training measures as it draws.
The paper's blending weights would keep large still Gaussians at the cost of small moving ones.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.table import Table
from splatkit.methods.context import Census, Setup
from splatkit.methods.dynamic.stereo import Rig
from splatkit.methods.splats.growth import replicate

STAGE, WATCHED, GROWN = "clip.stage", "clip.watched", "clip.grown"
_SCORE, _SEEN = "clip.score", "clip.seen"
# The shares of the run after growth at which the rounds of pruning and then the masks come.
STAGES_AT = (0.1, 0.19, 0.28, 0.37, 0.65)
_PRUNINGS = len(STAGES_AT) - 1
_FRAMES_PER_INTERVAL = 2
# A row that saves less squared error in every view of an interval, per pixel that there is for each
# row, is left out of that interval.
_LEAST_ERROR = 1e-3
# Judging by fewer views, unless they are all that there are, would lose what the others show.
_VIEWS_TO_PRUNE, _VIEWS_TO_MASK = 100, 60
_EARLIER_SCORES = 0.5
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
        table.columns.pop(clip.MASK, None)
        for name in (_SCORE, _SEEN):
            table.state.pop(name, None)

    def is_wanted(self, stage: int) -> bool:
        """Whether this stage has anything to measure."""
        settings = self._settings
        return bool(settings.prune) if stage < _PRUNINGS else stage == _PRUNINGS and settings.masks

    @torch.no_grad()
    def observe(self, table: Table, errors: Tensor, camera: Camera) -> None:
        """`errors` [N] are those of removing each row from the camera's view."""
        time = camera.time or 0.0
        table[WATCHED][clip.interval_at(time, self.intervals)] += 1
        if int(table[STAGE]) < _PRUNINGS:
            # A row whose opacity curves sharply in time only flickers.
            rate = 2 * (-2 * table[clip.LOG_DURATION]).exp()
            square = (time - table[clip.TIME]).square() * rate
            curvature = (square - 1) * rate * (-square / 2).exp()
            table.row_state(_SCORE).addcdiv_(errors, 0.5 + 0.5 * curvature.abs().tanh())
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

    def apply(self, table: Table, census: Census) -> None:
        stage = int(table[STAGE])
        if stage == 0:
            table[GROWN].fill_(census.rows)
        if stage < _PRUNINGS and self._settings.prune:
            self._prune(table, census, (stage + 1) / _PRUNINGS)
        elif stage == _PRUNINGS and self._settings.masks:
            table.columns[clip.MASK] = self._masks(table)
            table.state.pop(_SEEN, None)
        if stage == _PRUNINGS - 1:
            table.state.pop(_SCORE, None)
            table[WATCHED].zero_()
        table[STAGE].add_(1)

    def _prune(self, table: Table, census: Census, share_done: float) -> None:
        if int(table[WATCHED].sum()) < min(self._views, _VIEWS_TO_PRUNE):
            if share_done == 1:
                log.warning("The run is too short to score its Gaussians, so none are pruned.")
            return
        kept = max(1.0, int(table[GROWN]) * (1 - self._settings.prune) ** share_done)
        lowest_rank = int((census.survey.flip(0).cumsum(0) >= kept).sum()) - 1
        replicate(table, (_ranks(table) >= lowest_rank).long())
        table.state[_SCORE] *= _EARLIER_SCORES

    def _masks(self, table: Table) -> Tensor:
        """Where too few views were measured, a row is in every interval that its life reaches."""
        masks = table.row_state(_SEEN, 4, dtype=torch.uint8).clone()
        for interval, watched in enumerate(table[WATCHED].tolist()):
            if watched < min(self._views_in[interval] or 1, _VIEWS_TO_MASK):
                gaps = (table[clip.TIME] - (interval + 0.5) / self.intervals).abs()
                alive = gaps - 0.5 / self.intervals < 3 * table[clip.LOG_DURATION].exp()
                masks[:, interval // 8] |= alive.byte() << interval % 8
        return masks


def _ranks(table: Table) -> Tensor:
    """The top bits of each row's score, which its volume in space and time weighs."""
    scores = table.row_state(_SCORE)
    volumes = table["log_scales"].sum(1) + table[clip.LOG_DURATION].clamp_max(0)
    if len(volumes):
        large = volumes[:: 1 + len(volumes) // 100_000].nanquantile(0.9)
        scores = scores * (0.1 * (volumes - large).clamp_max(0)).exp()
    return scores.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS
