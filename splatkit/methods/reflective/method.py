"""The method `reflective`."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.harmonics import SH_C0
from splatkit.core.table import Census, Table
from splatkit.core.transforms import LIGHT_DIRECTIONS
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.reflective.environment import SH_DEGREE, Environment
from splatkit.methods.reflective.highlights import dark_lights, finishes, with_highlights
from splatkit.methods.reflective.parts import (
    BLEND,
    DILATION,
    ENVIRONMENT,
    GLOSS,
    LIGHT_COLORS,
    LIGHT_SHARPNESS,
    as_shared,
    environment_columns,
)
from splatkit.methods.reflective.shading import LEAST_BLEND, with_reflections
from splatkit.methods.splats.corrections import settled
from splatkit.methods.splats.densification import can_recover, logit, recovery_between
from splatkit.methods.surface import shapes
from splatkit.methods.surface.method import SurfaceMethod
from splatkit.raster.render import Frame
from splatkit.raster.surfels.render import SurfelFrame

_BLEND_RATE = 0.05
# It keeps surfaces that gain nothing from a reflection from costing rays.
_BLEND_PENALTY = 0.001
# The share of the other pixels that is traced too, or a low blend weight could never rise.
_EXPLORED_SHARE = 0.1
# The environment starts late and far from its answer, so its means and colours learn faster.
_ENVIRONMENT_SPEED = 2
_HARMONICS_START = 0.25
_LAST_SHAPING = 0.1
_HIGHLIGHT_RATES = {
    GLOSS: 0.03,
    LIGHT_DIRECTIONS: 0.005,
    LIGHT_SHARPNESS: 0.02,
    LIGHT_COLORS: 0.006,
}
# Propagation enlarges surfels whose blend weight is above the first, and disturbs those below the
# second.
_REFLECTIVE, _DIFFUSE = 0.1, 0.05
_SPREAD, _SABOTAGE = 1.5, 0.4
_SIDES, _SIDE_INTERVAL = "seen_from_the_front", 5


class ReflectiveMethod(SurfaceMethod):
    name = "reflective"
    own_settings = ("surface", "reflections")
    unpageable = "its environment is seeded from all rows at once, and any ray may reach all of it"
    unusable_corrections = MappingProxyType({"ignore_passers": "reflections would pass for them"})

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reflections, self._environment = self.settings.reflections, Environment(setup)

    def initial_table(self) -> Table:
        table = super().initial_table()
        none = Gaussians.from_columns(table.columns)[:0].with_sh_degree(SH_DEGREE)
        self._environment.put(table, Table(none.map_columns(Tensor.clone).columns()))
        table.columns[BLEND] = torch.full_like(
            table["opacity_logits"], logit(self._reflections.initial_blend)
        )
        if self._reflections.lights:
            table.columns[GLOSS] = torch.ones_like(table[BLEND])
            table.shared |= dark_lights(self._reflections.lights, table.device)
        return table

    def rates(self, clock: Clock) -> dict[str, float]:
        rates = super().rates(clock)
        rates |= {ENVIRONMENT + name: rates[name] for name in STANDARD_COLUMNS}
        rates[ENVIRONMENT + "means"] *= _ENVIRONMENT_SPEED
        rates[ENVIRONMENT + "sh0"] *= _ENVIRONMENT_SPEED
        rates[BLEND] = _BLEND_RATE * self._annealing(clock)
        if self._reflections.lights:
            rates |= {
                name: rate * self._annealing(clock) for name, rate in _HIGHLIGHT_RATES.items()
            }
        return rates

    def render(self, table: Table, sample: Sample, clock: Clock) -> SurfelFrame:
        features = table[BLEND].sigmoid()[:, None]
        if shines := self._reflections.lights and clock.progress >= _HARMONICS_START:
            features = torch.cat([features, finishes(Gaussians.from_columns(table.columns))], 1)
        frame = self._surfels(table, sample, clock, features, self._reflections.dilation)
        camera, background = self.camera(table, sample), torch.tensor(self.background(clock))
        shown = frame.alpha > 0
        if sample.photo.mask is not None:
            shown &= sample.photo.mask > 0
        if shines:
            frame = with_highlights(
                frame, camera, background, shown, table.shared, ignore_exposure=True
            )
        if not _has_environment(table):
            return frame
        traced = frame.features[..., 0] > LEAST_BLEND
        if self.densification.is_active(clock):
            draws = torch.rand(
                traced.shape,
                generator=self.setup.generator("rays", clock.step),
                device=table.device,
            )
            traced |= (draws < _EXPLORED_SHARE) & (frame.alpha > 0.5)
        tracer = partial(self._trace, table)
        return with_reflections(frame, camera, background, traced & shown, tracer)

    def loss(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> Tensor:
        if clock.reaches(_SIDE_INTERVAL) and frame.splats.features.requires_grad:
            frame.splats.features.register_hook(partial(_count_sides, table, sample))
        loss = super().loss(table, frame, sample, clock)
        return loss + _BLEND_PENALTY * _has_environment(table) * frame.features.mean()

    def model(self, table: Table) -> Gaussians:
        """Normals point to the side from which each surfel was seen most."""
        model = super().model(table)
        backwards = table.row_state(_SIDES)[:, None] < 0
        quaternions = torch.where(
            backwards, shapes.turned_over(model.quaternions), model.quaternions
        )
        environment = Gaussians.from_columns(environment_columns(table.shared))
        environment.log_scales = shapes.thinned(environment.log_scales)
        environment = settled(environment, self.way_back(table))
        shared = model.shared | as_shared(environment.columns())
        shared[DILATION] = model.means.new_tensor([self._reflections.dilation])
        return dataclasses.replace(model, quaternions=quaternions, shared=shared)

    def sh_degree(self, clock: Clock) -> int:
        """Harmonics would explain reflections away before those are found."""
        return super().sh_degree(clock) * (clock.progress >= _HARMONICS_START)

    def refines_at(self, clock: Clock) -> bool:
        on_beat = clock.reaches(self._environment.interval)
        return super().refines_at(clock) or on_beat or self._propagates_at(clock)

    def recovery_steps(self, clock: Clock) -> int:
        spread = recovery_between(self._reflections.propagation_interval, clock)
        growths = super().recovery_steps(clock), self._environment.recovery_steps(clock)
        return max(*growths, spread * self._propagates_at(clock))

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        before = len(table)
        if super().refines_at(clock):
            super().refine(table, clock, census)
        if _has_environment(table):
            self._environment.refine(table, clock, max(0, census.room - (len(table) - before)))
            if self._propagates_at(clock):
                self._propagate(table, clock)
        elif len(table) and clock.progress >= self._reflections.start:
            seeds = self._environment.seeded(Gaussians.from_columns(table.columns), clock)
            self._environment.put(table, Table(seeds.columns()))

    def _shaping(self, clock: Clock) -> float:
        """Once reflections are found they hold the normals, and elsewhere only colour matters."""
        found = clock.progress >= self._reflections.propagation_end
        return super()._shaping(clock) * (_LAST_SHAPING if found else 1)

    def _trace(self, table: Table, origins: Tensor, directions: Tensor) -> Tensor:
        if self._reflections.detach_rays:
            origins, directions = origins.detach(), directions.detach()
        return self._environment.trace(table, origins, directions)

    def _propagates_at(self, clock: Clock) -> bool:
        settings = self._reflections
        on_beat = settings.propagation_interval and clock.reaches(settings.propagation_interval)
        is_early = clock.progress < settings.propagation_end
        return bool(on_beat) and is_early and can_recover(clock, settings.propagation_interval)

    def _propagate(self, table: Table, clock: Clock) -> None:
        """A surfel that has found its normal passes it on to the pixels around it. The colours of
        the others are disturbed, so that none settles on a painted reflection."""
        blends = table[BLEND].sigmoid()
        reflective = blends >= _REFLECTIVE
        table["log_scales"][reflective, :2] += math.log(_SPREAD)
        generator = self.setup.generator("sabotage", clock.step, table.part)
        noise = torch.empty_like(table["sh0"]).uniform_(-_SABOTAGE, _SABOTAGE, generator=generator)
        table["sh0"].add_(noise * (blends <= _DIFFUSE)[:, None])


def _has_environment(table: Table) -> bool:
    return len(table[ENVIRONMENT + "means"]) > 0


@torch.no_grad()
def _count_sides(table: Table, sample: Sample, d_features: Tensor) -> None:
    """A surfel's colour gets a gradient as far as the view shows it."""
    to_camera = sample.camera.position.to(d_features) - table["means"]
    sides = (shapes.normals_of(table["quaternions"]) * to_camera).sum(1).sign()
    shown = SH_C0 * d_features[:, :3].abs().sum(1)
    table.row_state(_SIDES).add_((sides * shown).nan_to_num())
