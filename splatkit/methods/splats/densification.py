"""Densification and pruning: the bases of all rules, the default rule, and a limit on floaters.

A round has two passes, so that it does the same wherever the rows live: `survey` sums what must be
known of all rows, and `apply` then changes each part of them on its own.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace

import torch
from torch import Tensor

from splatkit.core.geometry import morton_order, quaternion_to_matrix
from splatkit.core.table import Census, Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Setup

STATISTICS = "screen_gradients"
SPLIT_SHRINK = 1.6
# A score's rank is the top of its float32 bits, which tells scores apart to 0.4%.
_DROPPED_BITS = 15
_RANKS = 1 << (31 - _DROPPED_BITS)
# The steps that it takes to get over a round, at least and at most.
SHORTEST_RECOVERY, _LONGEST_RECOVERY = 20, 200


class Densification:
    """The rule that changes nothing, and the base of the others."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings = setup, setup.settings.growth
        self.limit = setup.max_gaussians or sys.maxsize
        self.interval = self.settings.interval

    def is_active(self, clock: Clock) -> bool:
        return self.settings.strategy != "none" and clock.progress < self.settings.end

    def is_due(self, clock: Clock) -> bool:
        on_beat = clock.step > self.settings.warm_up and clock.reaches(self.interval)
        return on_beat and self.is_active(clock) and can_recover(clock, self.interval)

    def recovery_steps(self, clock: Clock) -> int:
        """How long the model needs to get over what `apply` does at this step."""
        steps = recovery_between(self.interval, clock) if self.is_due(clock) else 0
        # A rule with a beat of its own must get over each round before its next, or never stop.
        gaps = range(clock.batch, steps + 1, clock.batch)
        due = (gap for gap in gaps if self.is_due(replace(clock, step=clock.step + gap)))
        return next(due, steps + clock.batch) - clock.batch

    def follows_reset(self, clock: Clock) -> bool:
        """Whether the opacities are on their way back from one."""
        return False

    def statistics(self, table: Table, clock: Clock) -> Tensor | None:
        """[N, 2]: each row's summed screen-space gradient and its count of views, while needed."""
        return None

    def reserve(self, table: Table) -> None:
        """Create all the state that this rule will keep for each row. Paging asks for it."""
        self.statistics(table, Clock(1, 0.0))

    def after_update(self, table: Table, clock: Clock, means_rate: float, status: Status) -> None:
        """A change to make after every update. Only MCMC's kernel needs `status`."""

    def survey(self, table: Table, clock: Clock) -> Tensor:
        return torch.zeros(0, dtype=torch.float64)

    def apply(self, table: Table, clock: Clock, census: Census) -> bool:
        """One round. Returns whether it would have added more rows than memory holds."""
        return False

    def allowance(self, wanted: int, census: Census) -> tuple[int, bool]:
        """How many of `wanted` rows may be added, and whether it is memory that holds them back."""
        within_limit = max(0, min(wanted, self.limit - census.rows))
        return min(within_limit, census.room), within_limit > census.room

    def alive(self, table: Table) -> Tensor:
        total = table["means"].sum(1) + table["log_scales"].sum(1) + table["opacity_logits"]
        return total.isfinite() & (table["opacity_logits"] > logit(self.settings.min_opacity))


class ScoredDensification(Densification):
    """Removes some rows, and makes two of those with the highest screen-space gradients."""

    def judge(self, table: Table, clock: Clock) -> tuple[Tensor, Tensor]:
        """Which rows stay, and their scores. Only rows with a positive score may grow."""
        raise NotImplementedError

    def target(self, clock: Clock, rows: int) -> int:
        """The most rows that this round should end with."""
        return sys.maxsize

    def divide(self, table: Table, clock: Clock, grown: Tensor, further: Tensor) -> None:
        """Part the pairs of copies that `grown` marks. `further` marks the second of each."""
        raise NotImplementedError

    def split(self, table: Table, clock: Clock, picked: Tensor) -> None:
        """As Kerbl et al. do: move each picked row to a sample of itself, and shrink it."""
        scales = table["log_scales"][picked].exp()
        generator = self.setup.generator("split", clock.step, table.part)
        steps = scales * torch.randn(scales.shape, generator=generator, device=scales.device)
        rotations = quaternion_to_matrix(table["quaternions"][picked])
        table["means"][picked] += (rotations * steps[:, None]).sum(2)
        table["log_scales"][picked] -= math.log(SPLIT_SHRINK)

    def statistics(self, table: Table, clock: Clock) -> Tensor | None:
        return table.row_state(STATISTICS, 2) if self.is_active(clock) else None

    def mean_gradients(self, table: Table) -> Tensor:
        sums, views = table.row_state(STATISTICS, 2).unbind(1)
        return sums / views.clamp_min(1)

    def survey(self, table: Table, clock: Clock) -> Tensor:
        """How many of the rows that stay have each rank."""
        kept, scores = self.judge(table, clock)
        return torch.bincount(_ranks(scores[kept]), minlength=_RANKS).double().cpu()

    def apply(self, table: Table, clock: Clock, census: Census) -> bool:
        at_or_above = census.survey.flip(0).cumsum(0).flip(0)
        staying, candidates = int(at_or_above[0]), int(at_or_above[1])
        wanted = min(staying + candidates, self.target(clock, census.rows)) - census.rows
        added, starved = self.allowance(wanted, census)
        lowest_rank = max(1, int((at_or_above > census.rows + added - staying).sum()))

        kept, scores = self.judge(table, clock)
        grown = kept & (_ranks(scores) >= lowest_rank)
        sources, further = replicate(table, kept.long() + grown)
        self.divide(table, clock, grown[sources], further)
        table.state[STATISTICS].zero_()
        return starved


def recovery_between(interval: int, clock: Clock, most: int = _LONGEST_RECOVERY) -> int:
    """It is over before the next of such rounds, so that a run can be stopped between any two."""
    return max(0, min(most, 3 * interval // 4, interval - 2 * (clock.batch - 1)))


def can_recover(clock: Clock, interval: int) -> bool:
    """Whether the run is long enough for one more of the rounds that come at this interval."""
    return clock.steps_until(1) >= max(SHORTEST_RECOVERY, recovery_between(interval, clock))


def replicate(table: Table, copies: Tensor) -> tuple[Tensor, Tensor]:
    """Replace each row by `copies` of it (0 removes it), and restore spatial order on the way.

    Returns, for each new row, the old row it came from and whether it is a further copy.
    """
    order = morton_order(table["means"])
    sources = order.repeat_interleave(copies[order])
    table.take_rows(sources)
    further = torch.zeros_like(sources, dtype=torch.bool)
    further[1:] = sources[1:] == sources[:-1]
    return sources, further


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _ranks(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS


# A longer run has the time to place more Gaussians.
_SHORT_RUN_STEPS = 4000
_MOST_GROWTH_PER_ROUND = 0.4
# The last rounds only replace what was pruned.
_RAMP_SHARE = 0.9
# A round needs to have seen a fair share of the photos.
_SEEN_SHARE = 0.25
# The halves stand this many standard deviations from the centre, and keep the pair's variance.
_OFFSET = 0.75
_OTHER_AXES = 0.9
_OPACITY_KEPT = 0.8


class BudgetedDensification(ScoredDensification):
    """The default: split the Gaussians that fit worst, early, up to a budget.

    The score is AbsGS's (Ye et al., 2024), and the split is along the longest axis, as in
    Improved-GS (Deng et al., 2025).
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        views = setup.scene.views
        self.interval = max(self.interval, round(_SEEN_SHARE * len(views)))
        pixels = sum(view.camera.width * view.camera.height for view in views)
        self.budget = min(self.limit, round(self.settings.density * math.sqrt(pixels)))

    def judge(self, table: Table, clock: Clock) -> tuple[Tensor, Tensor]:
        return self.alive(table), self.mean_gradients(table)

    def _budget_of_run(self, clock: Clock) -> int:
        """Under a time limit, the run's steps are an estimate from its pace so far."""
        steps = round((clock.step - clock.batch) / clock.progress) if clock.progress else 0
        longer = max(1.0, steps / _SHORT_RUN_STEPS)
        return min(self.limit, round(self.budget * math.sqrt(longer)))

    def target(self, clock: Clock, rows: int) -> int:
        """Evenly from the present count to the budget, over the rounds that are left."""
        share_per_round = clock.progress * self.interval / clock.step
        share_left = _RAMP_SHARE * self.settings.end - clock.progress
        rounds = max(1.0, share_left / max(share_per_round, 1e-9) + 1)
        even_share = (self._budget_of_run(clock) - rows) / rounds
        return rows + round(min(even_share, _MOST_GROWTH_PER_ROUND * rows))

    def divide(self, table: Table, clock: Clock, grown: Tensor, further: Tensor) -> None:
        rows = grown.nonzero()[:, 0]
        log_scales = table["log_scales"][rows]
        longest = torch.nn.functional.one_hot(log_scales.argmax(1), 3).bool()
        sides = torch.where(further[rows], _OFFSET, -_OFFSET)[:, None]
        steps = sides * log_scales.exp() * longest
        rotations = quaternion_to_matrix(table["quaternions"][rows])
        table["means"][rows] += (rotations * steps[:, None]).sum(2)
        shrink = torch.where(longest, math.sqrt(1 - _OFFSET**2), _OTHER_AXES)
        table["log_scales"][rows] = log_scales + shrink.log()
        opacities = _OPACITY_KEPT * table["opacity_logits"][rows].sigmoid()
        table["opacity_logits"][rows] = opacities.logit()
        table.reset_state(grown)


# Rows are in spatial order, so the first of a run speaks for the others, to within their spread.
_RUN = 64
_PAIRS_AT_ONCE = 1 << 20


def shrink_floaters(means: Tensor, log_scales: Tensor, cameras: Tensor, clearance: float) -> None:
    """Limit scales, in place, to the distance to the nearest of `cameras` over `clearance`.

    A Gaussian that stands beside a camera, and is about as large as it is distant, is smeared over
    the whole picture although its centre is far outside it. Training uses such floaters to tint
    single photos. They spoil other views, and viewers that cull by the centre leave them out.
    """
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
