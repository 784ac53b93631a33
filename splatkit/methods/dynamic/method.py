"""Spacetime Gaussians in the one loop: seed, grow, prune, mask, and tune under the masks."""

from __future__ import annotations

import dataclasses
import math
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.coverage import is_sparse_rig
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Census, Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.dynamic import rows, sampling
from splatkit.methods.dynamic.drawing import ClipFrame, render_clip
from splatkit.methods.dynamic.stereo import SIGHTING_FLOATS, Rig
from splatkit.methods.dynamic.thinning import SHARED, STAGE, WATCHED, Thinning
from splatkit.methods.dynamic.tracking import velocities
from splatkit.methods.splats.densification import SHORTEST_RECOVERY, recovery_between, replicate
from splatkit.methods.splats.method import SplatMethod
from splatkit.methods.splats.seeding import initial_model
from splatkit.raster.importance import splat_importance
from splatkit.raster.render import Frame
from splatkit.raster.spacetime import project_clip

_SIGHTINGS = "clip.sightings"
GROWTH_END = 0.5
_HIDDEN_LOGIT = -100.0
# Durations: of the scene's points, as shares of the clip, and of sightings, in their own spacings.
_LASTING, _MONOCULAR, _SIGHTED = 3.0, 0.3, 1.5
# Seeds from optical flow: their duration in frames, and their count by the root of all pixels.
_FOLLOWED, _FOLLOWED_DENSITY = 2.0, 15
# In frames. A briefer Gaussian could paint one frame alone, and be wrong between the frames.
_BRIEFEST = 1.5
# Rates: of motion and spin against those of position and rotation, and of time in frames.
_MOTION_RATE, _SPIN_RATE, _TIME_RATE, _DURATION_RATE = 0.3, 1.0, 0.02, 0.03
_FEATURE_RATE, _DECODER_RATE = 5e-3, 1e-3
# Keeps the full model's base colours right, since other viewers draw only those.
_BASE_COLOR_WEIGHT = 0.1
# Guided sampling reads several photos, so it is rarer where there are many.
_GUIDED_INTERVAL, _GUIDED_PER_EPOCH, _GUIDED_FROM = 10, 40, 0.1


class DynamicMethod(SplatMethod):
    name = "dynamic"
    unusable_corrections = MappingProxyType(
        {
            "refine_poses": "a frame's pose would take up the scene's motion",
            "local_tone": "a frame's grid would take up changes of light",
            "ignore_passers": "what moves is its subject",
            "vignette": "cameras that stand still cannot tell it from the scene",
        }
    )
    _shrinks_floaters = False

    def __init__(self, setup: Setup) -> None:
        _check(setup)
        growth = setup.settings.growth
        growth = dataclasses.replace(growth, end=min(growth.end, GROWTH_END))
        settings = dataclasses.replace(setup.settings, growth=growth, sh_degree=0)
        super().__init__(dataclasses.replace(setup, settings=settings))
        self._rig = Rig(setup.scene)
        self._thinning = Thinning(setup, self._rig)
        self._is_full = setup.dynamic.model == "full"
        self._is_due = self._prunes = False
        positions = torch.stack([views[0].camera.position for views in self._rig.stands.values()])
        self._middle = positions.mean(0).float().to(setup.device)

    def initial_table(self) -> Table:
        setup = self.setup
        if not (setup.part or setup.region):
            _say_if_few(self._rig)
        generator = torch.Generator().manual_seed(setup.random_seed("clip"))
        table = Table(self._initial_rows(generator))
        if self._is_full:
            table.columns[clip.FEATURES] = torch.cat([table["sh0"], 0 * table["sh0"]], 1)
            table.shared[clip.HIDDEN] = torch.randn(13, 6, generator=generator) / math.sqrt(13)
            table.shared[clip.OUTPUT] = torch.zeros(6, 3)
        table.shared |= self.corrections.initial_tensors(setup.device)
        table.shared[_SIGHTINGS] = torch.zeros(0, SIGHTING_FLOATS)
        table = Table.from_flattened(table.flattened(), setup.device)
        replicate(table, torch.ones(len(table), dtype=torch.int64, device=table.device))
        rows.renew_units(table)
        self._thinning.restart(table)
        return table

    def rates(self, clock: Clock) -> dict[str, float]:
        rates, annealing = super().rates(clock), self._annealing(clock)
        del rates["sh_rest"]
        rates[clip.MOTION] = _MOTION_RATE * rates["means"]
        rates[clip.SPIN] = _SPIN_RATE * rates["quaternions"]
        rates[clip.TIME] = _TIME_RATE * self._rig.frame_time * annealing
        rates[clip.LOG_DURATION] = _DURATION_RATE * annealing
        if self._is_full:
            rates[clip.FEATURES] = _FEATURE_RATE * annealing
            rates |= dict.fromkeys((clip.HIDDEN, clip.OUTPUT), _DECODER_RATE * annealing)
        return rates

    def reserve(self, table: Table) -> None:
        super().reserve(table)
        self._thinning.reserve(table)

    def travel(self, table: Table) -> Tensor:
        return rows.travel(table.columns)

    def supplement(self, table: Table, sample: Sample, clock: Clock, weight: float) -> None:
        """It adds no gradient, but measures what each row is worth, for pruning and the masks."""
        end, stage = self.settings.growth.end, int(table[STAGE])
        progress = (clock.progress - end) / (1 - end)
        if progress < 0 and stage:  # A finished run was given more steps, and grows again.
            self._thinning.restart(table)
        stages_at = self._thinning.stages_at
        self._is_due = stage < len(stages_at) and progress >= stages_at[stage]
        self._prunes = self._thinning.prunes_in(stage) and clock.steps_until(1) >= SHORTEST_RECOVERY
        if progress >= 0 and self._thinning.is_wanted(stage):
            with torch.no_grad():
                splats = project_clip(self._instant(table, sample), sample.camera)
            importance = splat_importance(splats, self.setup.generator("signs", clock.step))
            self._thinning.observe(table, splats, importance, sample.camera)

    def render(self, table: Table, sample: Sample, clock: Clock) -> Frame:
        return render_clip(
            self._instant(table, sample),
            self.camera(table, sample),
            background=self.background(clock),
            absolute_gradients=self.densification.is_active(clock)
            and self.settings.growth.absolute_gradients,
        )

    def loss(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> Tensor:
        if self._guides_at(clock):
            self._sample_errors(table, frame, sample, clock)
        loss = super().loss(table, frame, sample, clock)
        if isinstance(frame, ClipFrame) and frame.decoded is not None:
            loss = loss + _BASE_COLOR_WEIGHT * frame.decoded.abs().mean()
        return loss

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        table[clip.LOG_DURATION].clamp_(min=math.log(_BRIEFEST * self._rig.frame_time))

    def refines_at(self, clock: Clock) -> bool:
        return self._is_due or super().refines_at(clock)

    def recovery_steps(self, clock: Clock) -> int:
        if not self._is_due:
            return super().recovery_steps(clock)
        if not self._prunes:
            return 0
        left = min(clock.steps_until(1), clock.step)
        between = round((self._thinning.stages_at[1] - self._thinning.stages_at[0]) * left)
        return max(SHORTEST_RECOVERY, recovery_between(between, clock))

    def survey(self, table: Table, clock: Clock) -> Tensor:
        return self._thinning.survey(table) if self._is_due else super().survey(table, clock)

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        if self._is_due:
            self._thinning.apply(table, census, self._prunes)
        else:
            # Sightings come first, and growth counts them among the rows that stay.
            staying = int(census.survey.sum())
            room = min(self.densification.limit, census.rows + census.room) - staying
            sightings, survey = table[_SIGHTINGS][: max(0, room)], census.survey.clone()
            table.shared[_SIGHTINGS] = sightings.new_zeros(0, SIGHTING_FLOATS)
            survey[0] += len(sightings)
            ends = census.first, census.first + len(table)
            first, last = (len(sightings) * end // max(1, census.rows) for end in ends)
            super().refine(table, clock, dataclasses.replace(census, survey=survey))
            brief = rows.from_sightings(sightings[first:last], _SIGHTED * self._rig.frame_time)
            rows.append(table, brief)
        rows.renew_units(table)

    @staticmethod
    def model_columns(columns: rows.Columns) -> rows.Columns:
        return rows.per_clip(columns)

    def model(self, table: Table) -> Gaussians:
        whole = Table(dict(table.columns), shared=table.shared | self._shared(table))
        for name in (*SHARED, _SIGHTINGS):
            whole.shared.pop(name, None)
        if not self._thinning.has_masks(table):
            whole.columns.pop(clip.MASK, None)
        return super().model(whole)

    def _instant(self, table: Table, sample: Sample) -> Gaussians:
        """The clip to draw this view of. Rows that are masked out stay, so each has a splat."""
        columns = rows.per_clip(table.columns)
        masks = columns.pop(clip.MASK, None)
        if masks is not None and self._thinning.has_masks(table):
            interval = clip.interval_at(sample.camera.time or 0.0, len(table[WATCHED]))
            logits = columns["opacity_logits"]
            columns["opacity_logits"] = logits.where(clip.active_in(masks, interval), _HIDDEN_LOGIT)
        antialiased = self.settings.antialiased
        return Gaussians.from_columns(columns, shared=self._shared(table), antialiased=antialiased)

    def _initial_rows(self, generator: torch.Generator) -> rows.Columns:
        setup, limit = self.setup, self.densification.limit
        own_limit = len(range(setup.part, limit, setup.parts))
        if setup.initial is not None and clip.is_clip(setup.initial):
            clip.check(model := setup.initial.to("cpu"))
            model = model[model.opacity_logits.argsort(descending=True, stable=True)[:own_limit]]
            shift = torch.from_numpy(np.subtract(model.offset, setup.scene.offset))
            return rows.from_clip(model) | {"means": (model.means + shift).float()}
        brief, count = self._moving_rows(limit // 2, generator)
        still = initial_model(setup, limit - count).to("cpu")
        # With one camera at a time little says what moves, so any point may be brief.
        if len(self._rig.instants) > len(setup.scene.views) / 2 and setup.initial is None:
            lasting = rows.in_time(still, torch.rand(len(still), generator=generator), _MONOCULAR)
        else:
            lasting = rows.in_time(still, torch.full([len(still)], 0.5), _LASTING)
        return {name: torch.cat([column, brief[name]]) for name, column in lasting.items()}

    def _moving_rows(self, most: int, generator: torch.Generator) -> tuple[rows.Columns, int]:
        """This part's seeds on what moves, and the count of all parts'."""
        setup, rig = self.setup, self._rig
        if setup.region:
            sightings, motions, frames = torch.zeros(0, SIGHTING_FLOATS), torch.zeros(0, 3, 3), 1.0
        elif rig.is_one_take:
            from splatkit.methods.dynamic import one_take  # It loads OpenCV.

            pixels = sum(view.camera.width * view.camera.height for view in setup.scene.views)
            most = min(most, round(_FOLLOWED_DENSITY * math.sqrt(pixels)))
            (sightings, motions), frames = one_take.moving_seeds(rig, most, generator), _FOLLOWED
        else:
            sightings = sampling.moving_seeds(rig, generator)
            kept = torch.randperm(len(sightings), generator=generator)[:most]
            motions = torch.nn.functional.pad(velocities(sightings)[kept, None], (0, 0, 0, 2))
            sightings = sightings[kept]
            frames = _SIGHTED * len(rig.instants) / len(sampling.seeding_times(rig))
        own = slice(setup.part, None, setup.parts)
        brief = rows.from_sightings(sightings[own], frames * rig.frame_time, motions[own])
        return brief, len(sightings)

    def _shared(self, table: Table) -> dict[str, Tensor]:
        """The model's. The decoder learns on cameras' positions in extents from their middle."""
        shared = {}
        if seconds := self.setup.scene.seconds:
            shared[clip.SECONDS] = torch.tensor([seconds], device=table.device)
        if self._thinning.has_masks(table):
            shared[clip.INTERVALS] = table[STAGE].new_tensor(
                [len(table[WATCHED])], dtype=torch.int32
            )
        if self._is_full:
            features, origin, direction, bias = table[clip.HIDDEN].split([6, 3, 3, 1])
            origin = origin / self.setup.scene.extent
            shared[clip.HIDDEN] = torch.cat(
                [features, origin, direction, bias - self._middle @ origin]
            )
            shared[clip.OUTPUT] = table[clip.OUTPUT]
        return shared

    def _guides_at(self, clock: Clock) -> bool:
        interval = max(_GUIDED_INTERVAL, len(self.setup.scene.views) // _GUIDED_PER_EPOCH)
        is_growing = clock.progress >= _GUIDED_FROM and self.densification.is_active(clock)
        return self.setup.dynamic.guided and is_growing and clock.reaches(interval)

    @torch.no_grad()
    def _sample_errors(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> None:
        """Every rank has the whole frame, so all note the same sightings for the next round."""
        target = sample.photo.over(frame.rgb.new_tensor(self.background(clock)))
        error, depth = (frame.rgb - target).abs().mean(2), frame.depth * (frame.alpha > 0.5)
        generator = torch.Generator().manual_seed(self.setup.random_seed("guided", clock.step))
        view = self.setup.scene.views[sample.index]
        found = sampling.guided_samples(self._rig, view, error, depth, generator)
        table.shared[_SIGHTINGS] = torch.cat([table[_SIGHTINGS], found.to(table.device)])


def _say_if_few(rig: Rig) -> None:
    if rig.is_one_take:
        log.info(
            "One camera shows each instant from one side only, so how far away moving things are "
            "is a guess. Default paths and the viewer's first view keep to that camera's own way."
        )
    elif is_sparse_rig([view.camera for views in rig.stands.values() for view in views]):
        log.warning(
            f"{len(rig.stands)} cameras are too few, or too far apart, for new views: the clip "
            "will look right only from beside them. Default paths and the viewer's first view "
            "stay there."
        )


def _check(setup: Setup) -> None:
    if not setup.scene.is_clip:
        remedy = "Pass a video, or give every frame a `time`"
        if setup.scene.layout == "video":
            remedy = 'Read it as a clip, with --capture.clip or capture={"clip": True}'
        raise InputError(setup.scene.path, "has no times, which --method dynamic needs", remedy)
    unsupported = {
        "--splats.smoothness": setup.settings.smoothness > 0,
        "--splats.growth.strategy mcmc": setup.settings.growth.strategy == "mcmc",
    }
    for setting, is_asked in unsupported.items():
        if is_asked:
            raise InputError(setting, "cannot go with --method dynamic", "Leave one of them out")
