"""The kernels of a training step, a stage at a time and without autograd.

A stage only queues its kernels, and `flush` runs the queue. Where a step comes again on the same
tensors, their arguments are not built again, and on a GPU each flush is one graph. What changes
from step to step travels in one small upload, and the photo in another.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.backend import backend_for
from splatkit.kernels.status import Report, Status
from splatkit.raster import structs
from splatkit.raster.bands import Band
from splatkit.raster.blend import Blended, split_depth
from splatkit.raster.buffers import Buffers
from splatkit.raster.corrections import Corrector, Rows
from splatkit.raster.project import Splats
from splatkit.raster.structs import SPLAT_FLOATS, LossWeights, ProjectionSettings

T = TypeVar("T")
Launch = Callable[[], None]

# Adam's, on which the closed forms for rows that have missed steps depend.
EPSILON = 1e-15
MISSED_STEPS = "sh_rest.missed_steps"
# Where every photo has a size of its own, graphs would cost more than they save.
_MOST_KEPT_STAGES = 64 * 10
# The start of a step's upload: the background, the LossWeights and the view's index.
_HEADER = struct.Struct("3f4x3fi")


@dataclass(eq=False, kw_only=True)
class Projection(Splats):
    """Its gradients are in `rows.grad`, `features.grad` and `absolute_gradients`."""

    arguments: Arguments
    is_kept: bool


class Visit(NamedTuple):
    """A training view that has corrections, and where its cells' sums go."""

    corrector: Corrector
    view: int
    sums: Tensor


@dataclass(eq=False)
class Canvas:
    """A band as it was blended. `image` has the summed depth as a fourth channel on request."""

    splats: Splats
    band: Band
    arguments: Arguments
    image: Tensor
    alpha: Tensor
    d_image: Tensor
    is_kept: bool
    has_gradient: bool = False
    d_alpha: Tensor | None = None
    leaves: tuple[Tensor, Tensor] | None = None

    @property
    def has_depth(self) -> bool:
        return self.arguments.values["with_depth"] > 0

    def for_autograd(self) -> Blended:
        """Once it is drawn. `Stages.blend_backward` takes whatever gradients these planes get."""
        self.leaves = self.image.detach().requires_grad_(), self.alpha.detach().requires_grad_()
        if self.has_depth:
            return split_depth(*self.leaves, 3, "expected")
        return Blended(*self.leaves, None)


class Stages:
    """A view may need more (tile, splat) pairs than there is room for. A step that waits then makes
    room and blends again. One that does not wait is void, as are all later ones, until `settle`.

    Attributes:
        status: that of the present step.
        view_index: int32 [1], that of the latest projection's view among the training views.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, backend_for(device)
        self._blender, self._pairs = self._backend.blender(), 0
        self._unwaited, self._waited = Status(device), Status(device)
        self.status = self._unwaited
        self._buffers, self._sums = Buffers(device), Buffers(device)
        self._built: dict[Hashable, tuple[Any, Launch]] = {}
        self._graphs: dict[tuple[Launch, ...], Launch] = {}
        self._queue: list[Launch] = []
        self._columns: Sequence[Tensor] = ()
        self._blending: Arguments | None = None
        self._is_kept = False
        structs_sent = "CameraState", "StepState", "CorrectionRates"
        sizes = [_HEADER.size, *(ctypes.sizeof(struct_type(name)) for name in structs_sent)]
        self._upload = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        header, self._camera_state, self._step_state, self._correction_rates = self._upload.split(
            sizes
        )
        self.background, self._loss_weights = header.view(torch.float32).split(4)
        self.view_index = header.view(torch.int32)[-1:]
        self._step_bytes, self._rate_bytes = bytes(sizes[2]), bytes(sizes[3])
        self._d_camera = self.status.tensor.new_zeros(constant("CAMERA_GRADIENTS"))

    def begin(
        self,
        background: Sequence[float],
        weights: LossWeights,
        state: Arguments | None,
        waits: bool,
        rates: Arguments | None = None,
    ) -> None:
        """Begin a step. `state` is the StepState that `update` needs, and `rates` are for `fit`."""
        self.status, self._queue = self._waited if waits else self._unwaited, []
        self._of_loss = *background, *weights
        self._step_bytes = self._step_bytes if state is None else bytes(state.struct)
        self._rate_bytes = self._rate_bytes if rates is None else bytes(rates.struct)

    def project(
        self,
        columns: Sequence[Tensor],
        camera: Camera,
        settings: ProjectionSettings,
        keep: bool = False,
        out: Sequence[Tensor] | None = None,
        view: int = 0,
        corrector: Corrector | None = None,
    ) -> Projection:
        """With `keep`, the next projection overwrites this one. Without, it runs at once.

        A `corrector` corrects the camera as that of the training view `view`.
        """
        header, given = _HEADER.pack(*self._of_loss, view), structs.camera_arguments(camera).struct
        sent = bytearray().join([header, given, self._step_bytes, self._rate_bytes])
        self._upload.copy_(torch.frombuffer(sent, dtype=torch.uint8), non_blocking=True)
        if keep and list(map(id, columns)) != list(map(id, self._columns)):
            self.release()
            self._columns = columns
        key = camera.width, camera.height, camera.lens, settings, self.status, corrector
        keep = keep and (key in self._built or len(self._built) < _MOST_KEPT_STAGES)

        def build() -> tuple[Projection, Launch]:
            rows, colors = out or self._per_row("splats", len(columns[0]), (SPLAT_FLOATS, 3), keep)
            state = self._camera_state if keep and not corrector else self._camera_state.clone()
            arguments = structs.project_arguments(columns, camera, state, settings, rows, colors)
            size = camera.width, camera.height
            splats = Projection(rows, colors, *size, arguments=arguments, is_kept=keep)
            launches = [partial(self._backend.project, arguments)]
            if corrector:
                moving = corrector.camera_arguments(self.view_index, self._camera_state, state)
                launches.insert(0, partial(self._backend.run, "correct_camera", moving))
            return splats, partial(run_all, launches)

        splats = self.add(key, keep, build)
        if not keep:
            self.flush()
        return splats

    def drop(self, splats: Projection) -> None:
        """Leave out the share of the splats that the StepState names."""

        def build() -> tuple[None, Launch]:
            given = {"splats": splats.rows, "step": self._step_state, "count": len(splats.rows)}
            arguments = Arguments("DropArguments", **given)
            return None, partial(self._backend.run, "drop_splats", arguments)

        self.add((splats, "drop"), splats.is_kept, build)
        if not splats.is_kept:
            self.flush()

    def blend(self, splats: Splats, band: Band, with_depth: bool) -> Canvas:
        """It moves the splats up to the band, in place."""
        keep, blender = isinstance(splats, Projection) and splats.is_kept, self._blender
        if band.first:
            splats.rows[:, 1] -= band.first

        def build() -> tuple[Canvas, Launch]:
            size, status = (band.last - band.first, splats.width), self.status
            image, d_image = (self._buffer(n, *size, 3 + with_depth) for n in ("image", "d image"))
            alpha = self._buffer("alpha", *size)
            inputs = splats.rows, splats.features, self.background
            arguments = structs.blend_arguments(*inputs, image, alpha)

            def launch() -> None:
                blender.count_pairs(arguments, status)
                blender.blend(arguments)

            return Canvas(splats, band, arguments, image, alpha, d_image, keep), launch

        canvas = self.add((splats, with_depth), keep, build)
        canvas.has_gradient, canvas.d_alpha, canvas.leaves = False, None, None
        self._blending = canvas.arguments
        return canvas

    def hold(self, canvas: Canvas, photo: Photo) -> Photo:
        """The photo where the canvas's stages read it: in fixed buffers, if they are kept."""
        if not canvas.is_kept:
            return photo
        planes = photo.rgb, photo.alpha, photo.mask, photo.depth if canvas.has_depth else None
        key = canvas, *(plane is None for plane in planes)
        if key not in self._built:
            buffers: list[Any] = [
                p if p is None else self._buffer(f"photo {n}", *p.shape, dtype=p.dtype)
                for n, p in enumerate(planes)
            ]
            self._built[key] = Photo(*buffers), _nothing
        held: Photo = self._built[key][0]
        for buffer, plane in zip(vars(held).values(), planes, strict=True):
            if plane is not None:
                buffer.copy_(plane, non_blocking=True)
        return held

    def compare(self, canvas: Canvas, photo: Photo, visit: Visit) -> Tensor | None:
        """Fill the visit's sums. Returns the band's targets, where colours are corrected."""
        band, corrector = canvas.band, visit.corrector

        def build() -> tuple[Tensor | None, Launch]:
            size = canvas.alpha.shape
            targets = self._buffer("targets", *size, 3) if corrector.has_colors else None
            arguments = corrector.compare_arguments(
                self.view_index if canvas.is_kept else corrector.index(visit.view),
                (canvas.image, canvas.alpha),
                photo.rows(band.first, band.last),
                self.background,
                Rows(band.first, band.top, band.bottom, band.height),
                targets=targets,
                sums=visit.sums,
                status=self.status,
            )
            return targets, partial(self._backend.run, "compare_photo", arguments)

        return self.add((canvas, photo, corrector, id(visit.sums)), canvas.is_kept, build)

    def fit(self, canvas: Canvas, visit: Visit) -> None:
        """Learn from the sums of a canvas that is the whole view, in a step that does not wait."""

        def build() -> tuple[None, Launch]:
            size = canvas.splats.width, canvas.band.height
            given = self.view_index, size, visit.sums, self._correction_rates, self.status
            arguments = visit.corrector.fit_arguments(*given)
            return None, partial(self._backend.run, "fit_corrections", arguments)

        self.add((canvas, visit.corrector, "fit"), canvas.is_kept, build)

    def photometric_loss(
        self, canvas: Canvas, photo: Photo, weight: float, targets: Tensor | None = None
    ) -> Arguments:
        """Add the band's share of `weight` times the loss to the status, with its gradient.

        Returns the LossArguments that make the gradient.
        """
        band = canvas.band

        def build() -> tuple[Arguments, Launch]:
            partials = self._buffer("partials", structs.SSIM_PARTIALS, *canvas.alpha.shape, 3)
            windows = [
                structs.loss_arguments(
                    canvas.image[start - band.first :],
                    photo.rows(start, band.last),
                    self.background,
                    self._loss_weights,
                    self.status,
                    *((None, None) if scale < 0 else (canvas.d_image, partials)),
                    targets=None if targets is None else targets[start - band.first :],
                    scale=scale,
                )
                for start, scale in band.windows(weight)
            ]
            launches = [partial(self._backend.photometric_loss, each) for each in windows]
            return windows[0], partial(run_all, launches)

        canvas.has_gradient = True
        return self.add((canvas, photo, id(targets), weight), canvas.is_kept, build)

    def depth_loss(self, canvas: Canvas, photo: Photo, weight: float) -> None:
        """As `photometric_loss`, of the depth. It comes after that, which clears this channel."""
        band, rows = canvas.band, canvas.band.own_rows

        def build() -> tuple[Tensor, Launch]:
            d_alpha, own = (
                self._buffer("d alpha", *canvas.alpha.shape),
                photo.rows(band.top, band.bottom),
            )
            arguments = Arguments(
                "DepthLossArguments",
                image=canvas.image[rows],
                alpha=canvas.alpha[rows],
                depth=own.depth,
                mask=own.mask,
                image_gradients=canvas.d_image[rows],
                alpha_gradients=d_alpha[rows],
                status=self.status.tensor,
                count=d_alpha[rows].numel(),
                weight=weight / (band.height * canvas.splats.width),
            )
            return d_alpha, partial(self._backend.run, "depth_loss", arguments)

        canvas.d_alpha = self.add((canvas, photo, "depth", weight), canvas.is_kept, build)

    def wait(self) -> float:
        """In a step that waits, complete all that is queued, and return the loss that it adds."""
        if self.status is self._unwaited:
            return 0.0
        launches = self._queue
        while True:
            self._make_room()
            self.flush()
            report = self.status.read()
            self.status.clear()
            if not report.overflowed:
                return report.loss
            self._pairs, self._queue = max(self._pairs, report.most_pairs), launches

    def blend_backward(self, canvas: Canvas, absolute: bool) -> None:
        """Give the canvas's splats their gradients."""
        splats, keep, d_alpha = canvas.splats, canvas.is_kept, canvas.d_alpha
        if canvas.leaves:
            d_image, more = (leaf.grad for leaf in canvas.leaves)
            if not canvas.has_gradient:
                canvas.d_image.zero_() if d_image is None else canvas.d_image.copy_(d_image)
            elif d_image is not None:
                canvas.d_image.add_(d_image)
            if more is not None and d_alpha is not None:
                d_alpha.add_(more)
            elif more is not None:
                d_alpha = self._buffer("d alpha", *more.shape).copy_(more)
            canvas.leaves = None
        if not canvas.band.is_whole:
            for plane in (canvas.d_image, *([] if d_alpha is None else [d_alpha])):
                canvas.band.clear_margins(plane)

        def build() -> tuple[list[Tensor], Launch]:
            widths = SPLAT_FLOATS, 3, *[2] * absolute
            gradients = self._per_row("gradients", len(splats.rows), widths, keep)
            arguments = Arguments(
                "BlendBackwardArguments",
                forward=canvas.arguments,
                image_gradients=canvas.d_image,
                alpha_gradients=d_alpha,
                splat_gradients=gradients[0],
                feature_gradients=gradients[1],
                absolute_gradients=gradients[2] if absolute else None,
            )
            return gradients, partial(self._blender.blend_backward, arguments)

        splats.set_gradients(*self.add((canvas, absolute, d_alpha is None), keep, build))
        if not keep:
            self.flush()

    def project_backward(self, splats: Projection, camera: Camera, adds: bool) -> list[Tensor]:
        """The columns' gradients, which it `adds` to those of the call before, and the camera's."""

        def build() -> tuple[list[Tensor], Launch]:
            columns = splats.arguments.values["gaussians"].values
            sums = [self._sums(name, *column.shape) for name, column in columns.items()]
            arguments = Arguments(
                "ProjectBackwardArguments",
                **self._backward_inputs(splats, camera),
                gradients=structs.gaussian_columns(sums),
                accumulate=adds,
            )
            return sums, partial(self._backend.project_backward, arguments)

        sums = self.add((splats, _is_learned(camera), adds), splats.is_kept, build)
        self._flush_into(camera)
        return sums

    def update(
        self, splats: Projection, camera: Camera, state: Sequence[Tensor], statistics: Tensor | None
    ) -> None:
        """`project_backward` with Adam inside it, so that the gradients never reach memory.

        Args:
            state: the columns' first moments, then their second moments, then MISSED_STEPS.
            statistics: [N, 2]. Visible rows add their screen-space gradient, and 1.
        """

        def build() -> tuple[None, Launch]:
            arguments = Arguments(
                "UpdateArguments",
                **self._backward_inputs(splats, camera),
                absolute_gradients=splats.absolute_gradients,
                first_moments=structs.gaussian_columns(state[:6]),
                second_moments=structs.gaussian_columns(state[6:12]),
                missed_steps=state[12],
                statistics=statistics,
                step=self._step_state,
                status=self.status.tensor,
            )
            return None, partial(self._backend.update, arguments)

        key = splats, _is_learned(camera), id(statistics), *map(id, state)
        self.add(key, splats.is_kept, build)
        self._flush_into(camera)

    def solve(
        self, splats: Projection, camera: Camera, state: Sequence[Tensor], statistics: Tensor | None
    ) -> None:
        """As `update`, with a step of Levenberg-Marquardt on each Gaussian's own block.

        Args:
            state: the second moments of all columns but the last, the blocks and the mean bases.
        """

        def build() -> tuple[None, Launch]:
            arguments = Arguments(
                "BlockStepArguments",
                **self._backward_inputs(splats, camera),
                absolute_gradients=splats.absolute_gradients,
                second_moments=structs.gaussian_columns([*state[:5], None]),
                blocks=state[5],
                mean_bases=state[6],
                statistics=statistics,
                step=self._step_state,
                status=self.status.tensor,
            )
            return None, partial(self._backend.run, "block_step", arguments)

        key = splats, _is_learned(camera), id(statistics), *map(id, state)
        self.add(key, splats.is_kept, build)
        self._flush_into(camera)

    def flush(self) -> None:
        launches, self._queue = tuple(self._queue), []
        if (graph := self._graphs.get(launches)) is None:
            self._make_room()
            graph = partial(run_all, launches)
            if self._is_kept:
                graph = self._graphs[launches] = self._backend.capture(graph)
        graph()

    def settle(self) -> Report:
        """Wait for the steps that did not, and say how many of them were completed."""
        report = self._unwaited.read()
        self._unwaited.clear()
        self._pairs = max(self._pairs, report.most_pairs)
        if report.overflowed:
            self._graphs.clear()
        return report

    def release(self, buffers: bool = False) -> None:
        """Let go of the model's tensors, before they are replaced, and on request of all memory."""
        self._built, self._graphs, self._columns, self._blending = {}, {}, (), None
        self._sums.clear()
        if buffers:
            self._buffers.clear()
            self._blender = self._backend.blender()

    def add(self, key: Hashable, keep: bool, build: Callable[[], tuple[T, Launch]]) -> T:
        """Queue a stage and return its result. One that is kept is built once for each key."""
        found = self._built.get(key) if keep else None
        result, launch = found = found or build()
        if keep:
            self._built[key] = found
        self._is_kept = keep
        self._queue.append(launch)
        return result

    def _make_room(self) -> None:
        """Lay the tile lists out for the latest blend. All graphs must use the same memory."""
        if self._blending is not None:
            before = self._blender.nbytes
            self._blender.prepare(self._blending, self._pairs)
            if self._blender.nbytes != before:
                self._graphs.clear()

    def _backward_inputs(self, splats: Projection, camera: Camera) -> dict[str, Any]:
        return {
            "forward": splats.arguments,
            "splat_gradients": splats.rows.grad,
            "color_gradients": splats.features.grad,
            "camera_gradients": self._d_camera if _is_learned(camera) else None,
        }

    def _flush_into(self, camera: Camera) -> None:
        self.flush()
        if _is_learned(camera):
            gradients = structs.camera_gradients(camera, self._d_camera)
            for matrix, gradient in zip((camera.world_to_camera, camera.K), gradients, strict=True):
                if matrix.requires_grad:  # Several parts of the rows may share its graph.
                    matrix.backward(gradient, retain_graph=True)
            self._d_camera.zero_()

    def _per_row(self, name: str, count: int, widths: Sequence[int], keep: bool) -> list[Tensor]:
        if keep:
            return [self._buffer(f"{name} {width}", count, width) for width in widths]
        return [self.background.new_empty(count, width) for width in widths]

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Steps of all shapes share one allocation per name."""
        if self._buffers.outgrows(name, *shape):
            self._built, self._graphs = {}, {}
        return self._buffers(name, *shape, dtype=dtype)


def _nothing() -> None:
    pass


def run_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()


def _is_learned(camera: Camera) -> bool:
    return camera.world_to_camera.requires_grad or camera.K.requires_grad
