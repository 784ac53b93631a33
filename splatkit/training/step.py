"""The training step. There is one, for every splat method and every placement:

    rows in view -> project -> blend -> photo corrections -> losses -> backward -> update

The method says what each stage computes, and the placement carries rows, splats and gradients from
one stage to the next. The loop densifies between steps.

Fusion is a property of a stage. Plain Gaussians project and blend by bare kernels, and anything
else through autograd, which calls the same kernels. Photo corrections, L1 + SSIM and the depth loss
are kernels too, and other losses run under autograd on the frame alone. With one view and no
penalty of the user's, Adam runs inside the backward pass. Where all stages are kernels, a GPU
replays the step as one graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.corrections import fits, rows_of
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.raster.bands import Band
from splatkit.raster.blend import Blended, blend, splats_of
from splatkit.raster.corrections import EXPOSURE, POSE, SUM_FLOATS
from splatkit.raster.project import Splats
from splatkit.raster.render import Frame
from splatkit.raster.stages import Canvas, Projection, Stages, Visit
from splatkit.raster.structs import ProjectionSettings
from splatkit.training.adam import Adam
from splatkit.training.additions import Additions, DepthWanted
from splatkit.training.lookout import Lookout
from splatkit.training.loop import Outcome, Stepper, Stride


@dataclass(frozen=True, eq=False)
class StepView:
    """One view of one step. `weight` scales its loss.

    `camera` is the method's, unless a kernel is to correct it. `visit` is for its corrections.
    """

    sample: Sample
    clock: Clock
    camera: Camera
    weight: float
    visit: Visit | None = None


class Step(Stepper):
    """
    Attributes:
        is_plain: whether the method leaves `render` and `loss` to the step's own stages.
        needs_whole_frames: whether some loss cannot be shared out in bands.
    """

    method: SplatMethod

    def __init__(
        self,
        method: SplatMethod,
        placement: Placement,
        batch: int = 1,
        additions: Additions | None = None,
    ) -> None:
        self.method, self.placement, self._batch = method, placement, batch
        self._user = user = additions or Additions()
        self._supplement = getattr(method, "supplement", None)
        self.is_plain = not method.overrides("render", "loss")
        self.needs_whole_frames = bool(user.losses) or not self.is_plain
        has_penalties = user.penalties or method.overrides("penalty")
        is_fused = self.is_plain and batch == 1 and not has_penalties
        self.adam = Adam(placement.table.device, is_fused, method.settings.rates.betas)
        self.stages = Stages(placement.table.device)
        self._lookout = Lookout(method, placement, self.stages)
        self._loss_is_kernels = not method.overrides("image_loss")
        self._camera_is_kernel = self.is_plain and not method.overrides("camera")
        fused = {EXPOSURE: self.is_plain and self._loss_is_kernels, POSE: self._camera_is_kernel}
        method.corrections.applied.update(name for name, is_fused in fused.items() if is_fused)
        self._sums = torch.zeros(batch, SUM_FLOATS, device=placement.table.device)
        self._slots = self._sums.unbind()
        # Work on the host cannot be made void, so a step that has some waits for the device.
        self._runs_python = user.losses or self._supplement or method.acts_after_update
        # A rank that drew again on its own would leave the others waiting.
        self._user_reads_depth = bool(user.losses) and placement.team.size > 1
        self._in_view = torch.zeros(0)  # For each row, the share of the batch's views that show it.
        self._steps = self._unwaited = 0
        self._loss: float | Tensor = 0.0
        self._is_void, self._waits = False, True

    def __call__(self, batch: Sequence[Sample], clock: Clock) -> None:
        method, placement, adam = self.method, self.placement, self.adam
        rates = adam.begin(method.rates(clock), clock, len(batch))
        waits = self._waits = not self._is_all_kernels()
        if self._is_void or (waits and self.is_void()):
            return
        shared = adam.track_shared(placement.table)
        views = self.views_of(batch, clock)
        self._lookout.begin(batch, clock, waits)
        cameras = [method.camera(placement.table, sample) for sample in batch if placement.culls]
        with placement.resident(cameras, rates):
            adam.track_columns(placement.table, standard=False)
            if self._supplement:
                with placement.rows_in_view() as rows, placement.whole_frames():
                    for view in views:
                        self._supplement(rows, view.sample, clock, view.weight * placement.share)
            penalties = method.penalty_weights(len(placement))
            state = adam.step_state(*penalties, method.dropout(clock), method.settings)
            fitting = method.correction_rates(clock) if views[0].visit else None
            self.stages.begin(
                method.background(clock), method.loss_weights(clock), state, waits, fitting
            )

            # The placement calls `project` and `draw`, wherever it has rows and splats.
            for view, rows, splats in placement.carry(views, self):
                self._backward(view, rows, splats, is_first=view is views[0])
                if view is views[-1]:
                    self._update(view, rows)

            placement.sum_gradients(shared)
            adam.update_shared(placement.table)
            if waits:
                self._fit_corrections(views)
                self._lookout.judge()
        if waits:
            self._steps += len(batch)
        else:
            self._unwaited += 1

    def project(self, view: StepView, rows: Table, out: Sequence[Tensor] | None = None) -> Splats:
        """The first stage alone, for a placement that blends elsewhere. It may fill `out`."""
        self.adam.track_columns(rows)
        if self.is_plain:
            splats: Splats = self._project(view, rows, out=out)
            splats.rows.requires_grad_(out is None)
            splats.features.requires_grad_(out is None)
            return splats
        return _retaining(splats_of(self.method.render, rows, view.sample, view.clock))

    def draw(
        self, view: StepView, rows: Table, band: Band | None, splats: Splats | None = None
    ) -> Splats:
        """Blend, correct, take the losses, and go back as far as the splats, which it returns.

        Args:
            band: None where the placement stands in for `blend`, and gives the whole frame.
            splats: those to blend, where they are not the projection of `rows`.
        """
        self.adam.track_columns(rows)
        drawn = self._blend(view, rows, band, splats)
        try:
            loss = sum(self._losses(view, rows, drawn))
        except DepthWanted:  # Blending it costs time, so that waits until a loss reads it.
            self._user_reads_depth = True
            return self.draw(view, rows, band)
        self._learn_from(loss, view)
        if isinstance(drawn, Canvas):
            self.stages.blend_backward(drawn, self.wants_absolute(view, rows))
        return drawn.splats

    def wants_absolute(self, view: StepView, rows: Table) -> bool:
        """Whether densification needs each pixel's absolute gradient, summed for each splat."""
        is_counting = self.method.densification.statistics(rows, view.clock) is not None
        return is_counting and self.method.settings.growth.absolute_gradients

    def views_of(self, batch: Sequence[Sample], clock: Clock) -> list[StepView]:
        method, table, views = self.method, self.placement.table, []
        corrector = method.corrections.corrector(table)
        for slot, sample in enumerate(batch):
            camera = sample.camera if self._camera_is_kernel else method.camera(table, sample)
            visit = Visit(corrector, sample.index, self._slots[slot]) if corrector else None
            views.append(StepView(sample, clock, camera, 1 / len(batch), visit))
        return views

    def _project(
        self, view: StepView, rows: Table, keep: bool = False, out: Sequence[Tensor] | None = None
    ) -> Projection:
        method, columns = self.method, [rows[name] for name in STANDARD_COLUMNS]
        settings = ProjectionSettings(method.sh_degree(view.clock), method.settings.antialiased)
        moves = view.visit and view.visit.corrector.has_cameras and self._camera_is_kernel
        corrector = view.visit.corrector if view.visit and moves else None
        index = view.sample.index
        splats = self.stages.project(columns, view.camera, settings, keep, out, index, corrector)
        # A hole that dropout leaves must not be taken for a passer-by.
        if self.adam.is_fused and method.dropout(view.clock) and not self._lookout.inspects:
            self.stages.drop(splats)
        return splats

    def _blend(
        self, view: StepView, rows: Table, band: Band | None, splats: Splats | None
    ) -> Canvas | Frame:
        """A canvas is the work of bare kernels, and a frame that of autograd."""
        method = self.method
        if not self.is_plain:
            frame = method.render(self._as_if_all(rows), view.sample, view.clock)
            _retaining(frame.splats)
            return frame
        with_depth = self._user_reads_depth or method.compares_depth(view.sample)
        with_depth |= self._lookout.inspects
        if band:
            return self.stages.blend(splats or self._project(view, rows, True), band, with_depth)
        splats = self.project(view, rows)
        planes = blend(
            splats,
            background=torch.tensor(method.background(view.clock)),
            depth="expected" if with_depth else None,
            absolute_gradients=self.wants_absolute(view, rows),
        )
        return _frame_of(planes, splats)

    def _losses(
        self, view: StepView, rows: Table, drawn: Canvas | Frame
    ) -> Iterator[Tensor | float]:
        """The weighted terms. A band has its share of the method's, and a frame has all of them."""
        method, sample, clock = self.method, view.sample, view.clock
        if isinstance(drawn, Frame):
            frame, weight = drawn, view.weight * self.placement.share
            self._compare(view, frame)
            self._lookout.inspect(sample, clock, frame)
            self._lookout.guard(sample, frame)
            if self.is_plain:
                yield weight * method.image_loss(rows, sample, clock, _planes_of(frame))
            else:
                yield weight * method.loss(self._as_if_all(rows), frame, sample, clock)
        else:
            self._queue_losses(view, drawn)
            yield self.stages.wait()
            if self._loss_is_kernels and not self._user.losses:
                return
            frame, weight = _frame_of(drawn.for_autograd(), drawn.splats), view.weight
            self._lookout.guard(sample, frame, drawn.band.first)
            for start, share in () if self._loss_is_kernels else drawn.band.windows(weight):
                photo = sample.photo.rows(start, drawn.band.last)
                crop = replace(sample, photo=photo, first_row=start)
                planes = _planes_of(frame, start - drawn.band.first, is_detached=share < 0)
                yield share * method.image_loss(rows, crop, clock, planes)
        if self._user.losses:
            background = torch.tensor(method.background(clock))
            rgb = method.corrections.as_recorded(rows, sample, _planes_of(frame), background)
            frame = replace(frame, rgb=rgb)
            yield weight * self._user.loss(method, sample, clock, frame, self.placement.team)

    def _queue_losses(self, view: StepView, canvas: Canvas) -> None:
        """The kernels between the blend and its backward pass."""
        method, stages = self.method, self.stages
        photo = stages.hold(canvas, view.sample.photo)
        targets = stages.compare(canvas, photo, view.visit) if view.visit else None
        if self._loss_is_kernels:
            stages.photometric_loss(canvas, photo, view.weight, targets)
            if method.compares_depth(view.sample):
                stages.depth_loss(canvas, photo, view.weight * method.settings.depth_weight)
        self._lookout.queue(view.sample, canvas, photo, targets)
        if view.visit and not self._waits:
            stages.fit(canvas, view.visit)

    def _compare(self, view: StepView, frame: Frame) -> None:
        """For the corrections' sums. Every rank has the whole frame, and one is enough."""
        sample, visit = view.sample, view.visit
        if visit and not self.placement.team.rank and fits(sample, frame.rgb):
            background = torch.tensor(self.method.background(view.clock))
            given = (frame.rgb, frame.alpha), sample.photo, background, rows_of(sample)
            visit.corrector.compare(visit.view, *given, sums=visit.sums)

    def _fit_corrections(self, views: Sequence[StepView]) -> None:
        """In a step that waits: once for each photo, from the sums of all ranks."""
        if not (visits := {view.sample.index: view for view in views if view.visit}):
            return
        self._sums.copy_(self.placement.team.total(self._sums))
        rates = self.method.correction_rates(views[0].clock).to_tensor().to(self._sums.device)
        for view in visits.values():
            assert view.visit
            size = view.sample.camera.width, view.sample.camera.height
            view.visit.corrector.fit(view.visit.view, size, view.visit.sums, rates)
        self._sums.zero_()

    def _backward(self, view: StepView, rows: Table, splats: Splats, is_first: bool) -> None:
        """From the splats to the rows. Autograd has done that for all but plain Gaussians."""
        statistics = self.method.densification.statistics(rows, view.clock)
        if self.adam.is_fused:
            assert isinstance(splats, Projection)
            self.stages.update(splats, view.camera, self.adam.state_of(rows), statistics)
            return
        if isinstance(splats, Projection):
            sums = self.stages.project_backward(splats, view.camera, adds=not is_first)
            for name, gradient in zip(STANDARD_COLUMNS, sums, strict=True):
                rows[name].grad = gradient if rows[name].requires_grad else None
        if statistics is not None:
            _add_statistics(statistics, splats, view.weight)
        self._in_view = view.weight * splats.visible + (0 if is_first else self._in_view)

    def _update(self, view: StepView, rows: Table) -> None:
        """After the last view, for these rows. Fused Adam has done the standard columns."""
        method = self.method
        if not self.adam.is_fused:
            # The method's own penalties are in its `loss`, where that was given these rows.
            if self.is_plain or rows is not self.placement.table:
                _backward_if_any(method.penalty(rows, self._in_view))
            if self._user.penalties:
                penalty = self._user.penalty(method, rows, self._in_view)
                self._learn_from(penalty / len(self.placement), view)
        self.adam.update_columns(rows)
        method.after_update(rows, view.clock, self.stages.status)

    def _is_all_kernels(self) -> bool:
        """Then no step needs the host to wait for it, since the device can void all of it."""
        if not (self.placement.holds_all and self.adam.is_fused) or self.adam.stored:
            return False
        return self._loss_is_kernels and not self._runs_python

    def _as_if_all(self, rows: Table) -> Table:
        """Each rank weighs a method's `loss` by its share, so a mean over its own rows is right."""
        return replace(rows, rows_elsewhere=self.placement.own_rows - len(rows))

    def _learn_from(self, weighted: Tensor | float, view: StepView) -> None:
        """Pass a loss's gradients back, and add it to what `settle` reports."""
        if isinstance(weighted, Tensor):
            _backward_if_any(weighted)
            # On a rank without rows, a mean over them is NaN.
            weighted = (
                weighted.detach() if self.placement.own_rows else weighted.detach().nan_to_num()
            )
        self._loss = self._loss + weighted / view.weight

    def is_void(self) -> bool:
        """Whether a step since `settle` was void. All that follow it then are too."""
        if self._unwaited:
            report = self.stages.settle()
            self._is_void |= report.completed_steps < self._unwaited
            self._steps, self._loss = self._steps + report.completed_steps, self._loss + report.loss
            self._unwaited = 0
        return self._is_void

    def settle(self) -> Outcome:
        self.is_void()
        outcome = Outcome(self._steps, float(self._loss))
        self._steps, self._loss, self._is_void = 0, 0.0, False
        return outcome

    def stride(self, clock: Clock) -> Stride:
        return Stride(self._batch, self._batch)

    def release(self) -> None:
        # A round is a run's peak of memory, and a GPU's allocator gives buffers back at no cost.
        on_gpu = self.placement.table.device.type == "cuda"
        self.stages.release(buffers=on_gpu or not self.placement.holds_all)

    def up_to_date(self, table: Table, steps: int) -> Table:
        return self.adam.up_to_date(table, steps)

    def state(self) -> dict[str, Any]:
        return self.adam.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.adam.restore(state)


def _frame_of(planes: Blended, splats: Splats) -> Frame:
    """Its depth is None where none was blended."""
    depth: Any = planes.depth
    return Frame(planes.image, planes.alpha, depth, planes.alpha[..., None][..., :0], splats)


def _planes_of(frame: Frame, start: int = 0, is_detached: bool = False) -> Blended:
    """From the row `start` on."""
    planes: list[Any] = [frame.rgb, frame.alpha, frame.depth]
    cut = [p if p is None or not start else p[start:] for p in planes]
    return Blended(*(p.detach() if is_detached and p is not None else p for p in cut))


def _retaining(splats: Splats) -> Splats:
    if splats.rows.requires_grad:
        splats.rows.retain_grad()
    return splats


def _backward_if_any(loss: Tensor) -> None:
    if loss.requires_grad:
        loss.backward()


def _add_statistics(statistics: Tensor, splats: Splats, weight: float) -> None:
    """As of each view on its own, so that thresholds keep their meaning in a batch."""
    gradients = splats.absolute_gradients
    gradients = splats.rows.grad if gradients is None else gradients
    if gradients is not None:
        x = gradients[:, 0] * (splats.width / 2 / weight)
        y = gradients[:, 1] * (splats.height / 2 / weight)
        statistics[:, 0] += x.square_().addcmul_(y, y).sqrt_().nan_to_num_(0, 0)
        statistics[:, 1] += splats.visible
