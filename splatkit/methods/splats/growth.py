"""What every strategy for adding and removing Gaussians has in common.

A round has two passes, so that it does the same wherever the rows live: `survey` sums what must be
known of all rows, and `apply` then changes each part of them on its own.
"""

import sys

import torch
from torch import Tensor

from splatkit.core.geometry import morton_order
from splatkit.core.table import Table
from splatkit.methods.context import Census, Clock, Setup
from splatkit.methods.splats.seeding import logit

STATISTICS = "screen_gradients"
# A score's rank is the top of its float32 bits, which tells scores apart to 0.4%.
_DROPPED_BITS = 15
_RANKS = 1 << (31 - _DROPPED_BITS)
# The steps that it takes to get over a round, at least and at most.
SHORTEST_RECOVERY, _LONGEST_RECOVERY = 20, 200


class Growth:
    """The strategy that changes nothing, and the base of the others."""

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
        return recovery_between(self.interval, clock) if self.is_due(clock) else 0

    def follows_reset(self, clock: Clock) -> bool:
        """Whether the opacities are on their way back from one."""
        return False

    def statistics(self, table: Table, clock: Clock) -> Tensor | None:
        """[N, 2]: each row's summed screen-space gradient and its count of views, while needed."""
        return None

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


class ScoredGrowth(Growth):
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


def _ranks(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0).abs().view(torch.int32) >> _DROPPED_BITS
