"""Densification and pruning: the bases of all rules, and the default rule.

A round has two passes, so that it does the same wherever the rows live: `survey` sums what must be
known of all rows, and `apply` then changes each part of them on its own.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace

import torch
from torch import Tensor

from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.table import Census, Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Setup
from splatkit.methods.splats.growth_kernels import logit, score_rows, spatial_order, split_rows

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
        self.most_seeds = self.limit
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

    # How often one round may double a row, where doubling all once falls short of the target.
    most_splits = 1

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
        counts = scores.new_zeros(_RANKS, dtype=torch.int64)
        return counts.index_add_(0, _ranks(scores), kept.long()).cpu().double()

    def apply(self, table: Table, clock: Clock, census: Census) -> bool:
        at_or_above = census.survey.numpy()[::-1].cumsum()[::-1]
        staying, candidates = int(at_or_above[0]), int(at_or_above[1])
        most = staying + candidates * (2**self.most_splits - 1)
        wanted = min(most, self.target(clock, census.rows)) - census.rows
        added, starved = self.allowance(wanted, census)
        missing = min(most, census.rows + added) - staying

        kept, scores = self.judge(table, clock)
        ranks = _ranks(scores)
        while True:
            grown = kept & (ranks >= max(1, int((at_or_above > missing).sum())))
            sources, further = replicate(table, kept.long() + grown)
            self.divide(table, clock, grown[sources], further)
            if (missing := missing - at_or_above[1]) <= 0:
                break
            kept, ranks, at_or_above = kept[sources], ranks[sources], 2 * at_or_above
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
    order = spatial_order(table["means"])
    sources = order.repeat_interleave(copies[order])
    table.take_rows(sources)
    further = torch.zeros_like(sources, dtype=torch.bool)
    further[1:] = sources[1:] == sources[:-1]
    return sources, further


def _ranks(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS


# A longer run has the time to place more Gaussians.
_SHORT_RUN_STEPS = 4000
_MOST_GROWTH_PER_ROUND = 0.4
# A run of fewer steps catches up only to its share of the budget.
_CATCH_UP_STEPS, _MOST_SPLITS = 500, 6
# The last rounds only replace what was pruned.
_RAMP_SHARE = 0.9
# A round needs to have seen a fair share of the photos.
_SEEN_SHARE = 0.25
# Seeds that fill a cap would leave no room for the splits that put detail where it is needed.
_SEEDS_SHARE = 0.6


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
        self._unlimited = round(self.settings.density * math.sqrt(pixels))
        self.budget = min(self.limit, self._unlimited)
        self.most_splits = _MOST_SPLITS if self.settings.catch_up else 1
        is_brief = 0 < setup.steps < _CATCH_UP_STEPS
        fills_budget = self.settings.catch_up and self.settings.end and not is_brief
        if fills_budget and self.budget == self.limit and setup.initial is None:
            self.most_seeds = math.ceil(_SEEDS_SHARE * self.limit)

    def judge(self, table: Table, clock: Clock) -> tuple[Tensor, Tensor]:
        scores = score_rows(table, table.row_state(STATISTICS, 2), self.settings)
        return scores >= 0, scores

    def target(self, clock: Clock, rows: int) -> int:
        """Evenly from the present count to the budget, over the rounds that are left."""
        budget = self._budget_of_run(clock.length)
        share_per_round = max(1e-9, clock.progress * self.interval / clock.step)
        share_left = _RAMP_SHARE * self.settings.end - clock.progress
        rounds = max(1.0, share_left / share_per_round + 1)
        even = rows + round(min((budget - rows) / rounds, _MOST_GROWTH_PER_ROUND * rows))
        if not self.settings.catch_up:
            return even
        # At least the factor that gets there if every round has it.
        aim = budget * min(1.0, clock.length / _CATCH_UP_STEPS)
        rounds = max(1, math.floor((self.settings.end - clock.progress) / share_per_round + 0.5))
        return max(even, round(rows * (aim / max(1, rows)) ** (1 / rounds)))

    def _budget_of_run(self, steps: int) -> int:
        caution = self.setup.settings.caution(len(self.setup.scene.views), steps)
        longer = max(1.0, steps / _SHORT_RUN_STEPS)
        return min(self.limit, round(self._unlimited * math.sqrt(longer / caution)))

    def divide(self, table: Table, clock: Clock, grown: Tensor, further: Tensor) -> None:
        split_rows(table, grown.float().sub_(further.float(), alpha=2), self.settings)
        table.reset_state(grown)
