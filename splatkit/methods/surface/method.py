"""The method `surface`, which is also the base of `reflective`."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.method import SplatMethod
from splatkit.methods.splats.seeding import initial_model
from splatkit.methods.surface import shapes
from splatkit.methods.surface.priors import NormalPriors
from splatkit.raster.render import Frame
from splatkit.raster.structs import STANDARD_DILATION
from splatkit.raster.surfels.project import FLAT_LOG_SCALE
from splatkit.raster.surfels.render import SurfelFrame, normal_inconsistency, render_surfels

_DEPTH_SAMPLE_STRIDE = 7
# Distortion beyond this counts by its logarithm, or silhouettes would drag the background forward.
_WIDE_SPREAD = 1e-4


class SurfaceMethod(SplatMethod):
    name = "surface"
    _shrinks_floaters = False
    own_settings: tuple[str, ...] = ("surface",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._priors = NormalPriors(setup) if self.settings.surface.normals else None

    def initial_table(self) -> Table:
        table = super().initial_table()
        columns = table.columns
        if self.setup.initial is None:
            seeds = None
            if self.setup.parts > 1:  # A shard's own seeds are too far apart to show a surface.
                whole = dataclasses.replace(self.setup, part=0, parts=1, device=torch.device("cpu"))
                seeds = initial_model(whole, self.densification.most_seeds).means
            columns["quaternions"] = shapes.facing(shapes.cloud_normals(columns["means"], seeds))
        else:
            columns["log_scales"], columns["quaternions"] = shapes.shortest_axis_last(
                columns["log_scales"], columns["quaternions"]
            )
        columns["log_scales"][:, 2] = FLAT_LOG_SCALE
        return table

    def render(self, table: Table, sample: Sample, clock: Clock) -> SurfelFrame:
        return self._surfels(table, sample, clock, features=None)

    def loss(self, table: Table, frame: Frame, sample: Sample, clock: Clock) -> Tensor:
        assert isinstance(frame, SurfelFrame)
        loss, settings = super().loss(table, frame, sample, clock), self.settings.surface
        weights, typical_depth = _pixel_weights(frame, sample)
        if self._priors:
            errors = self._priors.errors(sample.index, frame.normals.permute(2, 0, 1))
            loss = loss + settings.prior_weight * (errors * weights * frame.alpha.detach()).mean()
        if not (shaping := self._shaping(clock)):
            return loss
        weights = weights * shaping
        if settings.normal_weight:
            errors = normal_inconsistency(frame, sample.camera) * weights[1:-1, 1:-1]
            loss = loss + errors.sum() * (settings.normal_weight / weights.numel())
        if settings.distortion_weight:
            spreads = frame.distortion.clamp_min(0) * (typical_depth.square() / _WIDE_SPREAD)
            spread = _WIDE_SPREAD * (spreads.log1p() * weights).mean()
            loss = loss + settings.distortion_weight * spread
        return loss

    @staticmethod
    def model_columns(columns: dict[str, Tensor]) -> dict[str, Tensor]:
        return columns | {"log_scales": shapes.thinned(columns["log_scales"])}

    def _shaping(self, clock: Clock) -> float:
        """The share of their weights that the normal and distortion losses have."""
        return float(clock.progress >= self.settings.surface.start)

    def _surfels(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        features: Tensor | None,
        dilation: float = STANDARD_DILATION,
    ) -> SurfelFrame:
        return render_surfels(
            Gaussians.from_columns(table.columns, antialiased=self.settings.antialiased),
            self.camera(table, sample),
            background=self.background(clock),
            features=features,
            sh_degree=self.sh_degree(clock),
            absolute_gradients=self.settings.growth.absolute_gradients,
            dilation=dilation,
        )


@torch.no_grad()
def _pixel_weights(frame: Frame, sample: Sample) -> tuple[Tensor, Tensor]:
    """And the view's median depth. Beyond it they fade, as the photos fix depth ever less."""
    depths = frame.depth[::_DEPTH_SAMPLE_STRIDE, ::_DEPTH_SAMPLE_STRIDE]
    typical = torch.where(depths > 0, depths, torch.nan).nanmedian().nan_to_num(1.0)
    weights = (typical / frame.depth.clamp_min(typical)).square_()
    return weights if sample.photo.mask is None else weights * sample.photo.mask / 255, typical
