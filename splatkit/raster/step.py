"""A whole training step without autograd: project, blend, loss, backward and Adam.

It works in buffers that persist and reads nothing back, so on a GPU it replays as one graph. What
changes from step to step travels in one small upload, and the photo in another.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.backend import Report, Status, backend_for
from splatkit.raster import structs
from splatkit.raster.blend import Blended, Depth, blend_whole, split_depth
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings

_MOST_PIPELINES = 64
_HEADROOM = 1.25


@dataclass(frozen=True, eq=False)
class StepPlan:
    """One step on one view, as a method describes it.

    Attributes:
        statistics: [N, 2] or None. Visible rows add their screen-space gradient, and 1.
        absolute: whether that is the absolute gradient.
        opacity_penalty, scale_penalty: gradients added to every opacity and scale.
        penalize_unseen: whether rows that are out of view get those too.
        image_loss: a loss on the rendered view, in place of L1 + SSIM. It and the camera's pose go
            through autograd, and may depend on anything but the Gaussians' columns.
        with_depth: whether `image_loss` gets the expected depth.
        as_recorded: of RGB and alpha, what `image_loss` compares with the photo, where that is not
            the RGB itself. Each value may depend only on its own.
    """

    camera: Camera
    photo: Photo
    projection: ProjectionSettings
    background: Sequence[float]
    ssim_weight: float
    statistics: Tensor | None = None
    absolute: bool = False
    opacity_penalty: float = 0.0
    scale_penalty: float = 0.0
    penalize_unseen: bool = True
    image_loss: Callable[[Blended], Tensor] | None = None
    with_depth: bool = False
    as_recorded: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class AdamTensors:
    """Each list is in the order of STANDARD_COLUMNS."""

    values: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    missed_steps: Tensor

    def all(self) -> list[Tensor]:
        return [*self.values, *self.first_moments, *self.second_moments, self.missed_steps]


@dataclass(eq=False)
class _Pipeline:
    """The arguments of each kernel, for one shape of step."""

    project: Arguments
    blend: Arguments
    loss: Arguments
    blend_backward: Arguments
    update: Arguments
    replay: Callable[[], None] | None = None


class FusedStep:
    """If a view needs more (tile, splat) pairs than there is room for, that step and all later ones
    do nothing until `settle` has made room. The caller then repeats them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, backend_for(device)
        self._blender = self._backend.blender()
        self.status = Status(device)
        self._render_status = Status(device)
        self._buffers: dict[str, Tensor] = {}
        self._pipelines: dict[object, _Pipeline] = {}
        self._tensors: list[Tensor | None] = []
        self._pairs = 0
        sizes = [16, *(ctypes.sizeof(struct_type(name)) for name in ("CameraState", "StepState"))]
        self._upload = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        background, self._camera_state, self._step_state = self._upload.split(sizes)
        self._background = background.view(torch.float32)

    def run(self, plan: StepPlan, tensors: AdamTensors, step_state: Arguments) -> None:
        pipeline = self._pipeline(plan, tensors)
        background = torch.tensor([*plan.background, 0], dtype=torch.float32).view(torch.uint8)
        parts = [background, structs.camera_state(plan.camera), step_state.to_tensor()]
        self._upload.copy_(torch.cat(parts), non_blocking=True)
        if plan.image_loss is not None:
            self._run_with_autograd_loss(pipeline, plan, plan.image_loss)
            return
        planes = {"photo": plan.photo.rgb, "photo_alpha": plan.photo.alpha, "mask": plan.photo.mask}
        for name, plane in planes.items():
            if plane is not None:
                pipeline.loss.values[name].copy_(plane, non_blocking=True)
        if pipeline.replay is None:
            pipeline.replay = self._capture(pipeline)
        pipeline.replay()

    def settle(self) -> Report:
        """Wait for the steps since the last call, and say how many of them were completed."""
        report = self.status.read()
        self.status.clear()
        self._pairs = max(self._pairs, report.most_pairs)
        if report.overflowed:
            self._pipelines.clear()
        return report

    def release(self) -> None:
        """Let go of the model's tensors, before they are replaced."""
        self._pipelines.clear()
        self._tensors = []

    def _capture(self, pipeline: _Pipeline) -> Callable[[], None]:
        backend, blender, status = self._backend, self._blender, self.status
        project, blend, loss = pipeline.project, pipeline.blend, pipeline.loss
        blend_backward, update = pipeline.blend_backward, pipeline.update

        def work() -> None:
            backend.project(project)
            blender.count_pairs(blend, status)
            blender.blend(blend)
            backend.photometric_loss(loss)
            blender.blend_backward(blend_backward)
            backend.update(update)

        blender.prepare(blend, self._pairs)
        is_kept = any(kept is pipeline for kept in self._pipelines.values())
        return backend.capture(work) if is_kept else work

    def _run_with_autograd_loss(
        self, pipeline: _Pipeline, plan: StepPlan, image_loss: Callable[[Blended], Tensor]
    ) -> None:
        self._backend.project(pipeline.project)
        blend_whole(self._blender, pipeline.blend, self._render_status)
        leaves = {
            name: pipeline.blend.values[name].detach().requires_grad_()
            for name in ("image", "alpha")
        }
        depth: Depth | None = "expected" if plan.with_depth else None
        loss = image_loss(split_depth(leaves["image"], leaves["alpha"], 3, depth))
        loss.backward()
        self.status.loss.add_(loss.detach())
        for name, leaf in leaves.items():
            gradients = pipeline.blend_backward.values[f"{name}_gradients"]
            gradients.zero_() if leaf.grad is None else gradients.copy_(leaf.grad)
        self._blender.blend_backward(pipeline.blend_backward)
        camera_gradients = pipeline.update.values["camera_gradients"]
        if camera_gradients is not None:
            camera_gradients.zero_()
        self._backend.update(pipeline.update)
        if camera_gradients is not None:
            pose = plan.camera.world_to_camera
            pose.backward(structs.pose_gradient(pose, camera_gradients))

    def _pipeline(self, plan: StepPlan, tensors: AdamTensors) -> _Pipeline:
        current = [*tensors.all(), plan.statistics]
        if list(map(id, current)) != list(map(id, self._tensors)):
            self.release()
            self._tensors = current
        camera, photo = plan.camera, plan.photo
        shape = (
            (camera.width, camera.height, camera.lens, camera.world_to_camera.requires_grad),
            (photo.alpha is None, photo.mask is None, plan.image_loss is None),
            (plan.projection, plan.ssim_weight, plan.absolute, plan.with_depth),
        )
        if shape not in self._pipelines:
            pipeline = self._build(plan, tensors)
            # Where every photo has a size of its own, a graph would cost more than it saves.
            if len(self._pipelines) >= _MOST_PIPELINES:
                return pipeline
            self._pipelines[shape] = pipeline
        return self._pipelines[shape]

    def _build(self, plan: StepPlan, tensors: AdamTensors) -> _Pipeline:
        camera, count, buffer = plan.camera, len(tensors.missed_steps), self._buffer
        size, custom = (camera.height, camera.width), plan.image_loss is not None
        image = buffer("image", *size, 3 + plan.with_depth)
        splats, colors = buffer("splats", count, SPLAT_FLOATS), buffer("colors", count, 3)
        project = structs.project_arguments(
            tensors.values, camera, self._camera_state, plan.projection, splats, colors
        )
        blend = structs.blend_arguments(
            splats, colors, self._background, image, buffer("alpha", *size)
        )
        planes: dict[str, Any] = {
            name: None
            if plane is None
            else buffer(f"photo {name}", *plane.shape, dtype=torch.uint8)
            for name, plane in (
                ("rgb", plan.photo.rgb),
                ("alpha", plan.photo.alpha),
                ("mask", plan.photo.mask),
            )
        }
        d_image = buffer("image gradients", *image.shape)
        partials = buffer("partials", structs.SSIM_PARTIALS, *size, 3)
        loss = structs.loss_arguments(
            image,
            Photo(**planes),
            self._background,
            plan.ssim_weight,
            self.status,
            d_image,
            partials,
        )
        d_splats = buffer("splat gradients", count, SPLAT_FLOATS)
        d_colors = buffer("color gradients", count, 3)
        absolute = buffer("absolute gradients", count, 2) if plan.absolute else None
        blend_backward = Arguments(
            "BlendBackwardArguments",
            forward=blend,
            image_gradients=d_image,
            alpha_gradients=buffer("alpha gradients", *size) if custom else None,
            splat_gradients=d_splats,
            feature_gradients=d_colors,
            absolute_gradients=absolute,
        )
        d_camera = None
        if custom and camera.world_to_camera.requires_grad:
            d_camera = buffer("camera gradients", constant("CAMERA_GRADIENTS"), dtype=torch.float64)
        update = Arguments(
            "UpdateArguments",
            forward=project,
            splat_gradients=d_splats,
            color_gradients=d_colors,
            absolute_gradients=absolute,
            camera_gradients=d_camera,
            first_moments=structs.gaussian_columns(tensors.first_moments),
            second_moments=structs.gaussian_columns(tensors.second_moments),
            missed_steps=tensors.missed_steps,
            statistics=plan.statistics,
            step=self._step_state,
            status=self.status.tensor,
        )
        return _Pipeline(project, blend, loss, blend_backward, update)

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Steps of all shapes share one allocation per name."""
        count = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._pipelines.clear()
            headroom = 1 if self._buffers.pop(name, None) is None else _HEADROOM
            self._buffers[name] = torch.empty(
                int(count * headroom), dtype=dtype, device=self._device
            )
        return self._buffers[name][:count].view(shape)
