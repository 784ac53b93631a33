"""The default growth: split the Gaussians that fit worst, early, up to a budget.

The score is AbsGS's (Ye et al., 2024), and the split is along the longest axis, as in Improved-GS
(Deng et al., 2025).
"""

import math

import torch
from torch import Tensor

from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Setup
from splatkit.methods.splats.growth import ScoredGrowth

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


class BudgetGrowth(ScoredGrowth):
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
