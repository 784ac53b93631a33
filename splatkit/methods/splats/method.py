"""The method `splats`, which is also the base for methods that add to it."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import log
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.table import Table
from splatkit.kernels.backend import Status
from splatkit.methods.context import Census, Clock, Sample, Setup
from splatkit.methods.splats import smoothness
from splatkit.methods.splats.budget import BudgetGrowth
from splatkit.methods.splats.classic import ClassicGrowth
from splatkit.methods.splats.corrections import PhotoCorrections, depth_loss
from splatkit.methods.splats.growth import Growth
from splatkit.methods.splats.mcmc import McmcGrowth
from splatkit.methods.splats.poses import settled
from splatkit.methods.splats.seeding import initial_model
from splatkit.methods.splats.veils import shrink_veils
from splatkit.raster.blend import Blended
from splatkit.raster.loss import photometric_loss
from splatkit.raster.project import Splats
from splatkit.raster.render import Frame, render_view
from splatkit.raster.step import StepPlan
from splatkit.raster.structs import ProjectionSettings

_STRATEGIES = {"budget": BudgetGrowth, "classic": ClassicGrowth, "mcmc": McmcGrowth, "none": Growth}


class SplatMethod:
    """To make a new method, subclass this and give it a `name`.

    Add columns in `initial_table` and their rates in `rates`; they grow, are pruned and are saved
    with their rows. A subclass that overrides `render` or `loss` trains through autograd, on the
    same kernels; otherwise the optimiser may run the whole step fused.
    """

    name = "splats"
    # Turn this off where rows meet anywhere but in `blend`, as neighbours or along traced rays.
    splits_over_ranks = True
    # The groups of settings that only some methods read, and that this one does.
    own_settings: tuple[str, ...] = ()
    _shrinks_veils = True

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings = setup, setup.settings
        self.settings.refuse_unread(self.own_settings, self.name)
        self._growth = _STRATEGIES[self.settings.growth.strategy](setup)
        self._corrections = PhotoCorrections(setup)
        self._warned_of_memory = False

    def initial_table(self) -> Table:
        columns = initial_model(self.setup, self._growth.limit).columns()
        return Table(columns, shared=self._corrections.initial_tensors(self.setup.device))

    def rates(self, clock: Clock) -> dict[str, float]:
        """The learning rate of every tensor that is learned."""
        given, annealing = self.settings.rates, self._annealing(clock)
        rates = {name: getattr(given, name) * annealing for name in STANDARD_COLUMNS}
        if self._growth.follows_reset(clock):  # At a run's final rates they would stay faint.
            rates["opacity_logits"] = given.opacity_logits
        rates["sh_rest"] /= max(1, given.sh_rest_photos / max(1, len(self.setup.scene.views)))
        rates["means"] = given.means * self.setup.scene.extent * given.means_decay**clock.progress
        return rates | self._corrections.rates(clock)

    def render(self, table: Table, sample: Sample, clock: Clock) -> Frame:
        model = Gaussians.from_columns(table.columns, antialiased=self.settings.antialiased)
        return render_view(
            model,
            self._corrections.camera(table, sample),
            background=self.background(clock),
            sh_degree=self.sh_degree(clock),
            absolute_gradients=self.settings.growth.absolute_gradients,
        )

    def loss(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> Tensor:
        settings = self.settings
        loss = self._image_loss(table, sample, clock, Blended(frame.rgb, frame.alpha, frame.depth))
        rows = max(1, len(table) + table.rows_elsewhere)
        counted = slice(None) if settings.penalize_unseen else frame.splats.visible
        if settings.opacity_penalty:
            opacities = table["opacity_logits"][counted].sigmoid()
            loss = loss + settings.opacity_penalty * opacities.sum() / rows
        if settings.scale_penalty:
            scales = table["log_scales"][counted].exp()
            mean_scale = scales.sum() / (3 * rows * self.setup.scene.extent)
            loss = loss + settings.scale_penalty * mean_scale
        return loss

    def backward(self, table: Table, sample: Sample, clock: Clock, weight: float) -> Tensor:
        """Add `weight` times this view's gradients to the table's tensors, and return its loss."""
        frame = self.render(table, sample, clock)
        statistics = self._growth.statistics(table, clock)
        if statistics is not None:
            frame.splats.rows.retain_grad()
        loss = self.loss(table, frame, sample, clock)
        (loss * weight).backward()
        if statistics is not None:
            _add_statistics(statistics, frame.splats, weight)
        return loss.detach()

    @property
    def is_fusable(self) -> bool:
        hooks = ("render", "loss", "backward")
        return all(getattr(type(self), name) is getattr(SplatMethod, name) for name in hooks)

    def plan(self, table: Table, sample: Sample, clock: Clock) -> StepPlan:
        """What `backward` does, described for the fused step."""
        settings, rows = self.settings, max(1, len(table) + table.rows_elsewhere)
        statistics = self._growth.statistics(table, clock)
        with_depth = bool(settings.depth_weight) and sample.photo.depth is not None
        is_plain = not (with_depth or self._corrections.names)
        return StepPlan(
            camera=self._corrections.camera(table, sample),
            photo=sample.photo,
            projection=ProjectionSettings(self.sh_degree(clock), settings.antialiased),
            background=self.background(clock),
            ssim_weight=settings.ssim_weight,
            statistics=statistics,
            absolute=statistics is not None and settings.growth.absolute_gradients,
            opacity_penalty=settings.opacity_penalty / rows,
            scale_penalty=settings.scale_penalty / (3 * rows * self.setup.scene.extent),
            penalize_unseen=settings.penalize_unseen,
            image_loss=None if is_plain else partial(self._image_loss, table, sample, clock),
            with_depth=with_depth,
            as_recorded=partial(self._exposed, table, sample, clock) if settings.exposure else None,
        )

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        if isinstance(self._growth, McmcGrowth):
            means_rate = self.rates(clock)["means"] * math.sqrt(clock.batch)
            self._growth.perturb(table, clock, means_rate, status)

    def refines_at(self, clock: Clock) -> bool:
        return self._growth.is_due(clock) or self._smooths_at(clock)

    def recovery_steps(self, clock: Clock) -> int:
        """How long the model needs to get over the round that follows this step."""
        return self._growth.recovery_steps(clock)

    def survey(self, table: Table, clock: Clock) -> Tensor:
        """What `refine` must know of all rows, as float64 on the host that adds up over parts."""
        return (
            torch.zeros(0).double()
            if self._smooths_at(clock)
            else self._growth.survey(table, clock)
        )

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        """Grow and prune these rows, which may be a part of all."""
        if self._smooths_at(clock):
            smoothness.smooth(table, self.settings.smoothness * self._annealing(clock))
            return
        table.state.pop(smoothness.GRID_ORDER, None)
        if self._growth.apply(table, clock, census) and not self._warned_of_memory:
            self._warned_of_memory, most = True, census.rows + census.room
            log.warning(
                f"Memory is nearly full, so growth stops at {most:,} Gaussians. "
                "A larger --downscale or a smaller --photo-cache leaves room for more, and "
                "--offload DIR keeps them on a disk."
            )
        if self._shrinks_veils and (clearance := self.settings.growth.clearance):
            shrink_veils(table["means"], table["log_scales"], self._camera_positions, clearance)

    def thin(self, table: Table, count: int) -> None:
        """Keep the `count` most opaque rows, for a run that is resumed with a lower limit."""
        order = table["opacity_logits"].nan_to_num(-math.inf).argsort(descending=True, stable=True)
        table.state.pop(smoothness.GRID_ORDER, None)
        table.take_rows(order[:count].sort().values)

    def model(self, table: Table) -> Gaussians:
        """The model that is scored and saved."""
        model = Gaussians.from_columns(
            table.columns,
            shared={n: t for n, t in table.shared.items() if n not in self._corrections.names},
            antialiased=self.settings.antialiased,
            offset=self.setup.scene.offset,
            background=self.settings.background,
            method=self.name,
        )
        return settled(model, self.way_back(table))

    def way_back(self, table: Table) -> Tensor | None:
        """[4, 4]: the similarity that undoes the scene's drift under refined poses."""
        return self._corrections.way_back(table)

    def attachments(self, table: Table) -> dict[str, Any]:
        """Further results, as JSON by file name."""
        return self._corrections.attachments(table)

    def sh_degree(self, clock: Clock) -> int:
        settings = self.settings
        if settings.sh_interval == 0:
            return settings.sh_degree
        return min(settings.sh_degree, (clock.step - 1) // settings.sh_interval)

    def background(self, clock: Clock) -> Sequence[float]:
        """Against changing colours, only the right opacity can match a photo."""
        solid = self.settings.solid and not any(self.settings.background)
        if clock.is_scoring or not (solid or self.setup.scene.has_alpha):
            return self.settings.background
        draw = random.Random(self.setup.random_seed("background", clock.step))
        return draw.random(), draw.random(), draw.random()

    def _image_loss(self, table: Table, sample: Sample, clock: Clock, view: Blended) -> Tensor:
        settings, background = self.settings, torch.tensor(self.background(clock))
        rgb = self._exposed(table, sample, clock, view.image, view.alpha)
        loss = photometric_loss(
            rgb, sample.photo, ssim_weight=settings.ssim_weight, background=background
        )
        if settings.depth_weight and view.depth is not None:
            loss = loss + settings.depth_weight * depth_loss(view.depth, sample)
        return loss

    def _exposed(
        self, table: Table, sample: Sample, clock: Clock, rgb: Tensor, alpha: Tensor
    ) -> Tensor:
        background = torch.tensor(self.background(clock))
        return self._corrections.exposed(table, sample, rgb, alpha, background)

    @cached_property
    def _camera_positions(self) -> Tensor:
        positions = torch.stack([view.camera.position for view in self.setup.scene.views])
        return positions.float().to(self.setup.device)

    def _annealing(self, clock: Clock) -> float:
        """1 for the first half of the run, then falling evenly to the rates' `final_share`."""
        return 1 - (1 - self.settings.rates.final_share) * max(0.0, 2 * clock.progress - 1)

    def _smooths_at(self, clock: Clock) -> bool:
        on_beat = self.settings.smoothness > 0 and clock.reaches(smoothness.INTERVAL)
        return on_beat and not self._growth.is_active(clock)


def _add_statistics(statistics: Tensor, splats: Splats, weight: float) -> None:
    gradients = splats.absolute_gradients
    if gradients is None and splats.rows.grad is not None:
        gradients = splats.rows.grad[:, :2]
    if gradients is not None:
        half_size = gradients.new_tensor([splats.width / 2, splats.height / 2])
        statistics[:, 0] += (gradients * half_size).norm(dim=1).nan_to_num(0, 0) / weight
        statistics[:, 1] += splats.visible
