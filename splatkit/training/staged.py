"""A fusable method's gradients without autograd, in three stages: project, draw, project back.

A batch needs its gradients stored, and a placement may draw somewhere else than it projects.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.photo import Photo
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.methods.context import Clock, Sample
from splatkit.raster import structs
from splatkit.raster.band import Band, BandPass
from splatkit.raster.buffers import Buffers
from splatkit.raster.step import AdamTensors, StepPlan
from splatkit.raster.structs import SPLAT_FLOATS
from splatkit.training.gradients import LocalGradients
from splatkit.training.protocols import FusableMethod, Method
from splatkit.training.team import Route

# Projecting needs no photo, and a rank that draws none of a view must not have to decode it.
NO_PHOTO = Photo(torch.zeros(0, 0, 3, dtype=torch.uint8))

# The band that this rank draws, if any, and how its splats get here unless they all stay.
Portion = tuple[Band | None, Route | None]


@dataclass(frozen=True, eq=False)
class Projected:
    """A view of the table's rows. `plan` lacks the photo."""

    sample: Sample
    plan: StepPlan
    arguments: Arguments

    @property
    def visible(self) -> Tensor:
        return self.arguments.values["splats"][:, constant("SPLAT_OPACITY")] > 0

    @property
    def gradient_widths(self) -> list[int]:
        return [SPLAT_FLOATS, 3, *[2] * self.plan.absolute]


class StagedGradients(LocalGradients):
    def __init__(self, method: Method, device: torch.device) -> None:
        super().__init__(method, device)
        self.is_staged = isinstance(method, FusableMethod) and method.is_fusable
        self._backend, self._band_pass = backend_for(device), BandPass(device)
        self.buffers = Buffers(device)

    def store(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        self.supplement(table, batch, clock)
        if not self.is_staged:
            super().store(table, batch, clock)
            return
        sums = [self.buffers(name, *table[name].shape) for name in STANDARD_COLUMNS]
        penalized = torch.ones(len(table), device=table.device)
        for number, (view, gradients) in enumerate(self.splat_gradients(table, batch, clock)):
            d_camera = self._camera_gradients(view)
            arguments = Arguments(
                "ProjectBackwardArguments",
                forward=view.arguments,
                splat_gradients=gradients[0],
                color_gradients=gradients[1],
                gradients=structs.gaussian_columns(sums),
                camera_gradients=d_camera,
                accumulate=number > 0,
            )
            self._backend.project_backward(arguments)
            _pass_to_pose(view, d_camera)
            _add_statistics(view, gradients, len(batch))
            if not view.plan.penalize_unseen:
                penalized = view.visible / len(batch) + (penalized if number else 0)
        for name, gradient in zip(STANDARD_COLUMNS, sums, strict=True):
            table[name].grad = gradient if table[name].requires_grad else None
        _add_penalties(table, view.plan, penalized)
        self.count(len(batch))

    def release(self) -> None:
        super().release()
        self.buffers.clear()

    def divide(self, splats: Tensor, width: int, height: int) -> Portion:
        """Share out one view, given this rank's splats [N, 8]."""
        return Band.whole(height), None

    def splat_gradients(
        self, table: Table, batch: Sequence[Sample], clock: Clock
    ) -> Iterator[tuple[Projected, list[Tensor]]]:
        """Each view, with `BandPass`'s gradients of the batch's mean loss for all its splats."""
        buffer, count = self.buffers, len(table)
        for sample in batch:
            splats = [buffer("splats", count, SPLAT_FLOATS), buffer("colors", count, 3)]
            view = self.project(table, sample, clock, splats)
            gradients = [buffer(f"gradients {n}", count, n) for n in view.gradient_widths]
            self.draw(table, sample, clock, splats, Band.whole(sample.camera.height), gradients)
            yield view, gradients

    def project(
        self, table: Table, sample: Sample, clock: Clock, splats: list[Tensor]
    ) -> Projected:
        """Fill `splats`: rows [N, 8] and colours [N, 3]."""
        plan = self._plan(table, sample, clock, NO_PHOTO)
        state = structs.camera_state(plan.camera).to(table.device, non_blocking=True)
        columns = [table[name] for name in STANDARD_COLUMNS]
        arguments = structs.project_arguments(columns, plan.camera, state, plan.projection, *splats)
        self._backend.project(arguments)
        return Projected(sample, plan, arguments)

    def draw(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        splats: list[Tensor],
        band: Band,
        gradients: list[Tensor],
    ) -> None:
        def plan_for(photo: Photo) -> StepPlan:
            return self._plan(table, sample, clock, photo)

        self._band_pass.run(splats, band, sample.photo, plan_for, 1 / clock.batch, gradients)

    def update(
        self, view: Projected, gradients: list[Tensor], tensors: AdamTensors, state: Arguments
    ) -> None:
        """The last stage with Adam inside it, for a batch of one."""
        d_camera, device = self._camera_gradients(view), gradients[0].device
        arguments = Arguments(
            "UpdateArguments",
            forward=view.arguments,
            splat_gradients=gradients[0],
            color_gradients=gradients[1],
            absolute_gradients=gradients[2] if view.plan.absolute else None,
            camera_gradients=d_camera,
            first_moments=structs.gaussian_columns(tensors.first_moments),
            second_moments=structs.gaussian_columns(tensors.second_moments),
            missed_steps=tensors.missed_steps,
            statistics=view.plan.statistics,
            step=state.to_tensor().to(device, non_blocking=True),
            status=self._band_pass.status.tensor,
        )
        self._backend.update(arguments)
        _pass_to_pose(view, d_camera)
        self.count(1)

    def count(self, views: int) -> None:
        """Note that a batch is done, and the loss of all that was drawn for it."""
        self.status.loss.add_(self._band_pass.status.loss, alpha=views)
        self._band_pass.status.clear()
        self._stored_views += views

    def _plan(self, table: Table, sample: Sample, clock: Clock, photo: Photo) -> StepPlan:
        return self._fusable.plan(table, dataclasses.replace(sample, photo=photo), clock)

    def _camera_gradients(self, view: Projected) -> Tensor | None:
        if not view.plan.camera.world_to_camera.requires_grad:
            return None
        return self.status.tensor.new_zeros(constant("CAMERA_GRADIENTS"))


def _pass_to_pose(view: Projected, d_camera: Tensor | None) -> None:
    if d_camera is not None:
        pose = view.plan.camera.world_to_camera
        pose.backward(structs.pose_gradient(pose, d_camera))


def _add_statistics(view: Projected, gradients: list[Tensor], views: int) -> None:
    """As of each view on its own, so that thresholds keep their meaning in a batch."""
    plan = view.plan
    if plan.statistics is not None:
        on_screen = gradients[2] if plan.absolute else gradients[0]
        x = on_screen[:, 0] * (views * plan.camera.width / 2)
        y = on_screen[:, 1] * (views * plan.camera.height / 2)
        plan.statistics[:, 0] += x.square_().addcmul_(y, y).sqrt_().nan_to_num_(0, 0)
        plan.statistics[:, 1] += view.visible


@torch.no_grad()
def _add_penalties(table: Table, plan: StepPlan, shares: Tensor) -> None:
    """`shares` [N] is the share of the batch's views in which each row is penalised."""
    logits, log_scales = table["opacity_logits"], table["log_scales"]
    if plan.opacity_penalty and logits.grad is not None:
        opacities = logits.sigmoid()
        logits.grad.addcmul_(opacities * (1 - opacities), shares, value=plan.opacity_penalty)
    if plan.scale_penalty and log_scales.grad is not None:
        log_scales.grad.addcmul_(log_scales.exp(), shares[:, None], value=plan.scale_penalty)
