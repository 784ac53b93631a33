"""Levenberg-Marquardt on one view at a time, with one block of JᵀWJ for each Gaussian.

A step costs about as much as one of Adam, and takes its place from the first step to the last. The
blocks change slowly, so only an occasional view is drawn again to measure them. The solve itself is
in `cuda/math/block_step.h`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import CURVATURE, Table
from splatkit.kernels.arguments import constant
from splatkit.kernels.status import Status
from splatkit.methods import settings
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement, Rates
from splatkit.raster.buffers import Buffers
from splatkit.raster.project import Splats
from splatkit.raster.stages import MISSED_STEPS, Projection
from splatkit.training.adam import Adam
from splatkit.training.additions import Additions
from splatkit.training.lm.system import Canvas, DrawnView, Problem
from splatkit.training.step import Step, StepView

BLOCK_FLOATS, BLOCK_REACH = constant("BLOCK_FLOATS"), constant("BLOCK_REACH")
MEAN_BASES = "sh_rest.mean_bases"

# Curvature holds back the values that would overshoot, so the others may exceed the recipe's rates.
_RATE_FACTORS = dict(zip(STANDARD_COLUMNS, (2.8, 1.0, 1.2, 3.4, 3.8, 2.3), strict=True))
_BOLD_MEANS = 0.45
# The share of a whole Gauss-Newton step. Neighbours overlap, and all step at once on a single view.
_STEP_LENGTH = 0.15
# Steps shrink from this share of the run on, to this share of their length, so that the noise of
# single views averages out. A recipe that cools its own rates further is left to do so.
_COOL_FROM, _FINAL_SHARE = 0.62, 0.015
# Steps between the views that are measured, and the least share that one has in the running mean.
_MEASURE_EVERY, _LEAST_SHARE = 40, 0.08
# A mean's rate follows this power of its Gaussian's size over the typical size, within a bound on
# the factor's logarithm.
_REACH_POWER, _MOST_REACH = 0.5, 1.5


class Damping(Adam):
    """Adam's second moments and rates, as the damping. Any other column learns by Adam itself."""

    def __init__(self, device: torch.device, recipe: settings.Rates) -> None:
        super().__init__(device, True, recipe.betas)
        self._recipe_cools = recipe.final_share < 1
        # Timid rates guard against overshooting, as the curvature does here. So a recipe's are
        # taken halfway to the default's.
        usual, own = vars(settings.Rates()), vars(recipe)
        self._factors = {
            name: own[name] and factor * math.sqrt(usual[name] / own[name])
            for name, factor in _RATE_FACTORS.items()
        }
        if self._recipe_cools:  # Its means are already as bold as fine, glossy detail allows.
            self._factors["means"] *= _BOLD_MEANS

    def begin(self, given: dict[str, float], clock: Clock, views: int) -> Rates:
        cooled = max(0.0, (clock.progress - _COOL_FROM) / (1 - _COOL_FROM))
        share = 1 - (1 - _FINAL_SHARE) * cooled
        self.curvature_weight = 1 / (_STEP_LENGTH * share)
        # There is no momentum whose bias to correct.
        common = (1 - self._betas[0] ** clock.step) * (1 if self._recipe_cools else share)
        own = {name: given.get(name, 0) * factor * common for name, factor in self._factors.items()}
        return super().begin(given | own, clock, views)

    def state_of(self, table: Table) -> list[Tensor]:
        """As `Stages.solve` takes it."""
        if MISSED_STEPS in table.state or "means.first" in table.state:  # Adam began this run.
            self.retire(table, self._done, keep=[f"{n}.second" for n in STANDARD_COLUMNS[:-1]])
        seconds = [table.state_of(name, "second") for name in STANDARD_COLUMNS[:-1]]
        mean_bases = table.row_state(MEAN_BASES, table["sh_rest"].shape[1])
        return [*seconds, table.row_state(CURVATURE, BLOCK_FLOATS), mean_bases]


class BlockStep(Step):
    """The plain fused step, with another update."""

    def __init__(
        self, method: SplatMethod, placement: Placement, additions: Additions | None = None
    ) -> None:
        super().__init__(method, placement, 1, additions)
        device = placement.table.device
        self.adam = Damping(device, method.settings.rates)
        self._canvas, self._scratch = Canvas(device), Buffers(device)

    def __call__(self, batch: Sequence[Sample], clock: Clock) -> None:
        super().__call__(batch, clock)
        # The loop waits for the device at most of these steps anyway.
        count = _measured_by(clock.step)
        if count > _measured_by(clock.step - 1) and not self.is_void():
            self.measure(batch[0], clock, max(_LEAST_SHARE, 1 / count))

    @torch.no_grad()
    def measure(self, sample: Sample, clock: Clock, share: float) -> None:
        """Give this view that share in the blocks. Every rank calls this."""
        table, method = self.placement.table, self.method
        blocks = table.row_state(CURVATURE, BLOCK_FLOATS)
        problem = Problem(method, table, method.passers.masked(table, sample), clock, 1.0)
        columns = [table[name] for name in STANDARD_COLUMNS]
        view = DrawnView(problem, columns, self.placement.divide, self._canvas)
        view.add_blocks(blocks, share, Status(table.device), self._scratch)

        sizes = table["log_scales"].amax(1).nan_to_num_(0, 0, 0)
        typical = self.placement.team.total(sizes.sum(dtype=torch.float64)) / len(self.placement)
        reach = sizes.sub_(typical.to(sizes)).mul_(_REACH_POWER)
        blocks[:, BLOCK_REACH] = reach.clamp_(-_MOST_REACH, _MOST_REACH)

    def release(self) -> None:
        super().release()
        self._canvas = Canvas(self._scratch.device)
        self._scratch.clear()

    def _backward(self, view: StepView, rows: Table, splats: Splats, is_first: bool) -> None:
        assert isinstance(splats, Projection)
        statistics = self.method.densification.statistics(rows, view.clock)
        self.stages.solve(splats, view.camera, self.adam.state_of(rows), statistics)


def _measured_by(step: int) -> int:
    """How many views: those of steps 1, 2, 4 and so on at first, and then one in every so many."""
    return min(step, _MEASURE_EVERY).bit_length() + step // _MEASURE_EVERY
