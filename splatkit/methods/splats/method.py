"""The method `splats`, which is also the base for methods that add to it."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.table import GRID_ORDER, Census, Table
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Method, Sample, Setup
from splatkit.methods.splats import smoothness
from splatkit.methods.splats.classic import ClassicDensification
from splatkit.methods.splats.corrections import NAMES, PhotoCorrections, settled
from splatkit.methods.splats.densification import (
    BudgetedDensification,
    Densification,
)
from splatkit.methods.splats.floaters import Floaters, clears_late
from splatkit.methods.splats.mcmc import McmcDensification
from splatkit.methods.splats.passers import Passers
from splatkit.methods.splats.seeding import initial_model
from splatkit.raster.blend import Blended
from splatkit.raster.loss import depth_loss, weighted_loss
from splatkit.raster.render import Frame, render_view
from splatkit.raster.structs import LossWeights
from splatkit.scenes.measures import usual_distance

_RULES = {
    "budget": BudgetedDensification,
    "classic": ClassicDensification,
    "mcmc": McmcDensification,
    "none": Densification,
}
# The share of the run over which dropout sets in.
_DROPOUT_RAMP = 1 / 3


class SplatMethod(Method):
    """A choice of primitive (`render`), photo corrections, losses and densification.

    To make a new method, subclass this and give it a `name`. Add columns in `initial_table` and
    their rates in `rates`; they are split, pruned and saved with their rows. With a `render` or
    `loss` of its own it trains through autograd, on the same kernels.
    """

    name = "splats"
    # Turn this off where rows meet anywhere but in `blend`, as neighbours or along traced rays.
    splits_over_ranks = True
    # Why it cannot go with --offload, if it cannot.
    unpageable = ""
    # The groups of settings that only some methods read, and that this one does.
    own_settings: tuple[str, ...] = ()
    # The settings of photo corrections that it runs without, and why.
    unusable_corrections: Mapping[str, str] = {}
    _shrinks_floaters = True

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings = setup, setup.settings
        self.settings.refuse_unread(self.own_settings, self.name)
        rule = setup.densification or _RULES[self.settings.growth.strategy]
        self.densification: Densification = rule(setup)
        self.corrections = PhotoCorrections(setup, self.unusable_corrections)
        ignores = self.settings.ignore_passers and "ignore_passers" not in self.unusable_corrections
        self.passers = Passers(setup, ignores)
        self._warned_of_memory = False
        self._caution = 1.0  # Of the present step, which `rates` begins.
        if hasattr(self, "backward"):
            remedy = "Override loss, or add gradients in supplement"
            raise InputError(f"The method {self.name}", "has a backward, which is no hook", remedy)

    def overrides(self, *hooks: str) -> bool:
        return any(getattr(type(self), h, None) is not getattr(SplatMethod, h, None) for h in hooks)

    def initial_table(self) -> Table:
        columns = initial_model(self.setup, self.densification.most_seeds).columns()
        return Table(columns, shared=self.corrections.initial_tensors(self.setup.device))

    def rates(self, clock: Clock) -> dict[str, float]:
        given, annealing = self.settings.rates, self._annealing(clock)
        rates = {name: getattr(given, name) * annealing for name in STANDARD_COLUMNS}
        if self.densification.follows_reset(clock):  # At a run's final rates they would stay faint.
            rates["opacity_logits"] = given.opacity_logits
        photos = len(self.setup.scene.views)
        self._caution = self.settings.caution(photos, clock.length)
        rates["sh_rest"] /= max(1, given.sh_rest_photos / max(1, photos)) * self._caution
        rates["means"] = self._means_rate(clock)
        return rates

    def correction_rates(self, clock: Clock) -> Arguments:
        return self.corrections.rates(clock, self.densification.follows_reset(clock))

    def camera(self, table: Table, sample: Sample) -> Camera:
        """The photo's camera, with its pose corrected."""
        return self.corrections.camera(table, sample)

    def render(self, table: Table, sample: Sample, clock: Clock) -> Frame:
        model = Gaussians.from_columns(table.columns, antialiased=self.settings.antialiased)
        return render_view(
            model,
            self.camera(table, sample),
            background=self.background(clock),
            sh_degree=self.sh_degree(clock),
            absolute_gradients=self.settings.growth.absolute_gradients,
        )

    def loss(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> Tensor:
        loss = self.image_loss(table, sample, clock, Blended(frame.rgb, frame.alpha, frame.depth))
        return loss + self.penalty(table, frame.splats.visible)

    def image_loss(self, table: Table, sample: Sample, clock: Clock, view: Blended) -> Tensor:
        """The terms of `loss` that are means over pixels, so that a band can take its share."""
        settings, background = self.settings, torch.tensor(self.background(clock))
        targets = self.corrections.targets(table, sample, view, background)
        loss = weighted_loss(
            view.image, sample.photo, self.loss_weights(clock), background, targets
        )
        if view.depth is not None and self.compares_depth(sample):
            loss = loss + settings.depth_weight * depth_loss(view.depth, sample.photo)
        return loss

    def loss_weights(self, clock: Clock) -> LossWeights:
        settings = self.settings
        return LossWeights(1 - settings.ssim_weight, settings.ssim_weight, settings.squared_weight)

    def compares_depth(self, sample: Sample) -> bool:
        return bool(self.settings.depth_weight) and sample.photo.depth is not None

    def dropout(self, clock: Clock) -> float:
        """The share of the Gaussians that this step leaves out, if it is fused."""
        ramp = min(1.0, clock.progress / _DROPOUT_RAMP)
        return self.settings.dropout * (1 - 1 / self._caution) * ramp

    def penalty_weights(self, rows: int) -> tuple[float, float]:
        """Of each opacity and of each scale, in a model of so many rows."""
        settings, rows, extent = self.settings, max(1, rows), self.setup.scene.extent
        by_opacity = settings.opacity_penalty * self._caution / rows
        return by_opacity, settings.scale_penalty / (3 * rows * extent)

    def penalty(self, table: Table, in_view: Tensor) -> Tensor:
        """The terms of `loss` that are sums over rows. `in_view` [N] is a mask, or shares."""
        by_opacity, by_scale = self.penalty_weights(len(table) + table.rows_elsewhere)
        terms = by_opacity * table["opacity_logits"].sigmoid()
        if by_scale:
            terms = terms + by_scale * table["log_scales"].exp().sum(1)
        if not self.settings.penalize_unseen:
            terms = torch.where(in_view > 0, terms * in_view, 0)
        return terms.sum()

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        means_rate = self._means_rate(clock) * math.sqrt(clock.batch)
        self.densification.after_update(table, clock, means_rate, status)

    @property
    def acts_after_update(self) -> bool:
        """Other than through MCMC's kernel, which itself sees whether the step was void."""
        known = Densification.after_update, McmcDensification.after_update
        return self.overrides("after_update") or type(self.densification).after_update not in known

    def reserve(self, table: Table) -> None:
        """Create every column and state that rows get later on. Paging must know them at once."""
        self.densification.reserve(table)

    def travel(self, table: Table) -> Tensor | None:
        """[N]: how far from its mean each row may be drawn, where rows move."""
        return None

    def refines_at(self, clock: Clock) -> bool:
        return self.densification.is_due(clock) or self._tidies_at(clock)

    def recovery_steps(self, clock: Clock) -> int:
        return self.densification.recovery_steps(clock)

    def survey(self, table: Table, clock: Clock) -> Tensor:
        return (
            torch.zeros(0).double()
            if self._tidies_at(clock)
            else self.densification.survey(table, clock)
        )

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        if self._tidies_at(clock):
            if self._clears_at(clock):
                self._floaters.clear(table)
            if self._smooths_at(clock):
                smoothness.smooth(table, self.settings.smoothness * self._annealing(clock))
            return
        table.state.pop(GRID_ORDER, None)
        if self.densification.apply(table, clock, census) and not self._warned_of_memory:
            self._warned_of_memory, most = True, census.rows + census.room
            log.warning(
                f"Memory is nearly full, so growth stops at {most:,} Gaussians. "
                "A larger --downscale or a smaller --photo-cache leaves room for more, and "
                "--offload DIR keeps them on a disk."
            )
        if self._shrinks_floaters and self.settings.growth.clearance:
            self._floaters.clear(table)

    def thin(self, table: Table, count: int) -> None:
        """Keep the `count` most opaque rows, for a run that is resumed with a lower limit."""
        order = table["opacity_logits"].nan_to_num(-math.inf).argsort(descending=True, stable=True)
        table.state.pop(GRID_ORDER, None)
        table.take_rows(order[:count].sort().values)

    def model(self, table: Table) -> Gaussians:
        model = Gaussians.from_columns(
            self.model_columns(table.columns),
            shared={n: t for n, t in table.shared.items() if n not in NAMES},
            vignettes=self.corrections.vignettes(table),
            antialiased=self.settings.antialiased,
            offset=self.setup.scene.offset,
            background=self.settings.background,
            method=self.name,
        )
        return settled(model, self.way_back(table))

    @staticmethod
    def model_columns(columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """The table's columns as a model has them, differentiably."""
        return columns

    def way_back(self, table: Table) -> Tensor | None:
        """[4, 4]: the similarity that undoes the scene's drift under refined poses."""
        return self.corrections.way_back(table)

    def attachments(self, table: Table) -> dict[str, Any]:
        return self.corrections.attachments(table)

    def report(self, table: Table) -> dict[str, Any]:
        return {"corrections": self.corrections.report(table), **self.passers.report(table)}

    def sh_degree(self, clock: Clock) -> int:
        settings = self.settings
        if settings.sh_interval == 0:
            return settings.sh_degree
        return min(settings.sh_degree, (clock.step - 1) // settings.sh_interval)

    def background(self, clock: Clock) -> Sequence[float]:
        if clock.is_scoring or not self.setup.has_random_background:
            return self.settings.background
        draw = random.Random(self.setup.random_seed("background", clock.step))
        return draw.random(), draw.random(), draw.random()

    @cached_property
    def _floaters(self) -> Floaters:
        return Floaters(self.setup)

    @cached_property
    def _means_unit(self) -> float:
        scene, reach = self.setup.scene, self.settings.rates.means_reach
        distance = reach and usual_distance([view.camera for view in scene.views], scene.points)
        return min(scene.extent, reach * distance or math.inf)

    def _means_rate(self, clock: Clock) -> float:
        given = self.settings.rates
        return given.means * self._means_unit * given.means_decay**clock.progress

    def _annealing(self, clock: Clock) -> float:
        """1 until the rates' `cool_from`, then falling evenly to their `final_share`."""
        given = self.settings.rates
        cooled = max(0.0, (clock.progress - given.cool_from) / (1 - given.cool_from))
        return 1 - (1 - given.final_share) * cooled

    def _tidies_at(self, clock: Clock) -> bool:
        """A round after growth, which keeps every row."""
        return self._smooths_at(clock) or self._clears_at(clock)

    def _clears_at(self, clock: Clock) -> bool:
        is_due = self._shrinks_floaters and clears_late(self.settings, clock)
        return is_due and not (
            self.densification.is_active(clock) or self.densification.is_due(clock)
        )

    def _smooths_at(self, clock: Clock) -> bool:
        on_beat = self.settings.smoothness > 0 and clock.reaches(smoothness.INTERVAL)
        return on_beat and not self.densification.is_active(clock)
