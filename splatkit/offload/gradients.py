"""One step on paged rows: the ordinary fused one where the view fits, and else a part at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import Status, backend_for
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.offload.layout import MOMENTS
from splatkit.offload.placement import Paged
from splatkit.offload.refusals import refusal
from splatkit.offload.split_view import GRADIENT_WIDTHS, PartedView
from splatkit.raster import structs
from splatkit.raster.blend import Depth
from splatkit.raster.loss import photometric_loss
from splatkit.raster.project import Splats
from splatkit.raster.step import AdamTensors, FusedStep, StepPlan
from splatkit.training.adam import MISSED_STEPS
from splatkit.training.protocols import Outcome, SupplementedMethod


class PagedGradients:
    """Each step is complete when `fuse` returns, since a block must know its steps as it leaves."""

    def __init__(self, method: SplatMethod, placement: Paged) -> None:
        self._method, self._placement, self._pager = method, placement, placement.pager
        self._device = self._pager.budget.device
        self._backend, self.status = backend_for(self._device), Status(self._device)
        self._fused: FusedStep | None = None
        self._steps, self._loss = 0, 0.0
        placement.let_go = self.release

    def fuse(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        tensors: AdamTensors,
        state: Callable[[StepPlan], Arguments],
    ) -> None:
        if isinstance(self._method, SupplementedMethod):
            self._supplement(sample, clock)
        plan = self._method.plan(table, sample, clock)
        step = state(plan)
        if self._placement.is_split:
            self._loss += self._split_step(plan, step, sample, clock) / self._placement.team.size
        else:
            self._loss += self._whole_step(table, sample, clock, plan, tensors, step)
            self._pager.history.record(step.values["rates"], self._method.rates(clock))
        self._steps += 1

    def store(self, table: Table, batch: Sequence[Sample], clock: Clock) -> None:
        raise TypeError("paged rows train only by the fused step")

    def settle(self) -> Outcome:
        outcome, self._steps, self._loss = Outcome(self._steps, self._loss), 0, 0.0
        return outcome

    def release(self) -> None:
        """Its buffers go too, since whatever comes next needs their memory."""
        self._fused = None

    def _supplement(self, sample: Sample, clock: Clock, weight: float = 1.0) -> None:
        """It gets a copy of the rows, so whatever it did to them would be lost."""
        assert isinstance(self._method, SupplementedMethod)
        rows = self._placement.rows_in_view()
        columns = dict(rows.columns)
        versions = [column._version for column in columns.values()]
        self._method.supplement(rows, sample, clock, weight)
        if (
            rows.state
            or list(map(id, rows.columns.values())) != list(map(id, columns.values()))
            or [column._version for column in columns.values()] != versions
        ):
            raise refusal(self._method, "its `supplement` changes rows or their state")

    def _whole_step(
        self,
        table: Table,
        sample: Sample,
        clock: Clock,
        plan: StepPlan,
        tensors: AdamTensors,
        step: Arguments,
    ) -> float:
        fused = self._fused = self._fused or FusedStep(self._device)
        # A GPU computes while the host looks ahead. On the CPU only the I/O threads can.
        if self._device.type == "cpu":
            self._placement.look_ahead()
        fused.run(plan, tensors, step)
        if self._device.type != "cpu":
            self._placement.look_ahead()
        while not (report := fused.settle()).completed_steps:
            fused.run(plan, tensors, step)
        return report.loss

    def _split_step(self, plan: StepPlan, step: Arguments, sample: Sample, clock: Clock) -> float:
        """Project every part, blend, and go back through the parts to update them."""
        pager, camera, device = self._pager, plan.camera, self._device
        parts = self._placement.parts_in_view()
        camera_state = structs.camera_state(camera).to(device)
        step_state = step.to_tensor().to(device)
        pose_sums = None
        if camera.world_to_camera.requires_grad:
            pose_sums = camera_state.new_zeros(constant("CAMERA_GRADIENTS"), dtype=torch.float64)

        with closing(self._placement.view_of(camera)) as view:
            view.add_all(
                self._project(table, plan, camera_state)[0]
                for table in pager.padded_tables([blocks for _, blocks in parts])
            )
            loss = _loss_and_gradients(view, plan, device)

            # Backwards, so that the parts still in the cache come first.
            numbers = range(len(parts))[::-1]
            after = pager.history.copy()
            after.record(step.values["rates"], self._method.rates(clock))
            stream = pager.stream([parts[number][1] for number in numbers], changing=True)
            for number, slots in zip(numbers, stream, strict=True):
                indices, blocks = parts[number]
                table = self._placement.with_shared(slots.first(len(blocks)))
                statistics = self._method.plan(table, sample, clock).statistics
                splats, forward = self._project(table, plan, camera_state)
                gradients = _scattered(view.gradients(number), splats)
                self._update(table, forward, gradients, plan, statistics, pose_sums, step_state)
                saved = pager.save(blocks, slots, np.arange(len(blocks)), after)
                self._placement.directory.replace(indices, saved)
            pager.history = after
        if pose_sums is not None:
            pose_sums = self._placement.team.total(pose_sums)
            camera.world_to_camera.backward(
                structs.pose_gradient(camera.world_to_camera, pose_sums)
            )
        return loss

    def _project(self, table: Table, plan: StepPlan, state: Tensor) -> tuple[Splats, Arguments]:
        columns, camera = [table[name] for name in STANDARD_COLUMNS], plan.camera
        rows, colors = (columns[0].new_empty(len(table), n) for n in GRADIENT_WIDTHS[:2])
        arguments = structs.project_arguments(columns, camera, state, plan.projection, rows, colors)
        self._backend.project(arguments)
        return Splats(rows, colors, camera.width, camera.height), arguments

    def _update(
        self,
        table: Table,
        forward: Arguments,
        gradients: list[Tensor],
        plan: StepPlan,
        statistics: Tensor | None,
        pose_sums: Tensor | None,
        step_state: Tensor,
    ) -> None:
        first, second = (
            structs.gaussian_columns([table.state_of(name, kind) for name in STANDARD_COLUMNS])
            for kind in MOMENTS
        )
        arguments = Arguments(
            "UpdateArguments",
            forward=forward,
            splat_gradients=gradients[0],
            color_gradients=gradients[1],
            absolute_gradients=gradients[2] if plan.absolute else None,
            camera_gradients=pose_sums,
            first_moments=first,
            second_moments=second,
            missed_steps=table.state[MISSED_STEPS],
            statistics=statistics,
            step=step_state,
            status=self.status.tensor,
        )
        self._backend.update(arguments)


def _loss_and_gradients(view: PartedView, plan: StepPlan, device: torch.device) -> float:
    background = torch.tensor(plan.background, dtype=torch.float32, device=device)
    depth: Depth | None = "expected" if plan.with_depth else None
    drawn = view.blend(background, depth, trains=True, absolute=plan.absolute)
    if plan.image_loss is None:
        weight = plan.ssim_weight
        loss = photometric_loss(drawn.image, plan.photo, ssim_weight=weight, background=background)
    else:
        loss = plan.image_loss(drawn)
    loss.backward()
    view.backward()
    return loss.item()


def _scattered(gradients: Tensor | None, splats: Splats) -> list[Tensor]:
    """From the visible splats to all."""
    wholes = [splats.rows.new_zeros(len(splats.rows), width) for width in GRADIENT_WIDTHS]
    if gradients is not None:
        visible = splats.visible.nonzero()[:, 0]
        for whole, own in zip(wholes, gradients.split(list(GRADIENT_WIDTHS), 1), strict=True):
            whole.index_copy_(0, visible, own)
    return wholes
