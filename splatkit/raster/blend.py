"""The second stage: splats to an image."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatkit.core.errors import InputError
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import Blender, backend_for
from splatkit.kernels.status import Status
from splatkit.raster import structs
from splatkit.raster.buffers import Buffers
from splatkit.raster.project import Splats

Depth = Literal["expected", "accumulated", "median"]

_MOST_IDLE_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class Blended:
    """`image` is [H, W, C] and the others are [H, W]. `depth` is None unless it was asked for."""

    image: Tensor
    alpha: Tensor
    depth: Tensor | None


# Is given the absolute gradients [N, 2], in the backward pass.
Report = Callable[[Tensor], None]
# Blends the splats that it is given, into planes that are [H, W] or [H, W, C].
Draw = Callable[[Splats, Report | None], Sequence[Tensor]]


class Substitute(Protocol):
    """Blends for a placement that holds only some of a frame's splats, and gives the whole frame.

    Attributes:
        gain: the factor on the gradients that pass through it.
    """

    gain: float

    def __call__(self, splats: Splats, draw: Draw, report: Report | None) -> Sequence[Tensor]: ...


substitute: ContextVar[Substitute | None] = ContextVar("blend", default=None)


def blend(
    splats: Splats,
    *,
    background: Tensor | None = None,
    depth: Depth | None = None,
    absolute_gradients: bool = False,
) -> Blended:
    """Blend any number of feature channels, differentiably in the splats and the background [C].

    Depth is the splats' own, 0 where nothing is drawn: `accumulated` is its sum weighted like a
    feature, `expected` is that over alpha, and `median` is that of the splat that takes alpha past
    one half. With `absolute_gradients`, the backward pass sets `splats.absolute_gradients`.
    """
    keep = absolute_gradients_setter(splats) if absolute_gradients else None
    return blend_reporting(splats, background, depth, keep)


def absolute_gradients_setter(splats: Splats) -> Report:
    # A strong reference would close a cycle through the graph, which only the collector frees.
    owner = weakref.ref(splats)

    def keep(gradients: Tensor) -> None:
        if (alive := owner()) is not None:
            alive.absolute_gradients = gradients

    return keep


def blend_reporting(
    splats: Splats,
    background: Tensor | None,
    depth: Depth | None,
    report_absolute: Report | None,
) -> Blended:
    """`blend`, handing the absolute gradients to a function."""
    image, alpha, *median = blend_planes(splats, background, depth, report_absolute)
    count = splats.features.shape[1]
    if median:
        return Blended(image[..., :count], alpha, median[0])
    return split_depth(image, alpha, count, depth)


def blend_planes(
    splats: Splats, background: Tensor | None, depth: Depth | None, report_absolute: Report | None
) -> Sequence[Tensor]:
    """The image, with any accumulated depth as a last channel; alpha; and any median depth."""
    _check(splats, background, depth)
    return blend_all(splats, partial(_blend_here, background, depth), report_absolute)


def blend_all(splats: Splats, draw: Draw, report: Report | None) -> Sequence[Tensor]:
    """Every primitive blends through here, so that a placement can add the splats it lacks."""
    other = substitute.get()
    return other(splats, draw, report) if other else draw(splats, report)


@contextmanager
def substitute_blending(other: Substitute) -> Iterator[None]:
    token = substitute.set(other)
    try:
        yield
    finally:
        substitute.reset(token)


def splats_of(render: Callable[..., object], *arguments: object) -> Splats:
    """The splats that `render` would blend. It is stopped there, so it draws nothing."""
    try:
        with substitute_blending(_Intercepted()):
            render(*arguments)
    except _Intercepted as found:
        return found.args[0]
    raise TypeError(f"{render} blends nothing")


class _Intercepted(BaseException):
    gain = 1.0

    def __call__(self, splats: Splats, draw: Draw, report: Report | None) -> NoReturn:
        raise _Intercepted(splats)


def _blend_here(
    background: Tensor | None, depth: Depth | None, splats: Splats, report_absolute: Report | None
) -> list[Tensor]:
    device, count = splats.rows.device, splats.features.shape[1]
    rows = structs.aligned_rows(splats.rows.float())
    features = structs.kernel_input("features", splats.features, device)
    summed_depth = depth in ("expected", "accumulated") or count == 0
    if background is not None:
        background = _padded_background(background, count + summed_depth, device)
    size = *[splats.pictures] * (splats.pictures > 1), splats.height, splats.width
    request = _Request(size, splats.order, summed_depth, depth == "median", report_absolute)
    image, alpha, median_splats = _Blend.apply(rows, features, background, request)
    if depth == "median":
        # Pixels that never pass one half hold -1, which picks the appended zero.
        depths = torch.nn.functional.pad(splats.depths, (0, 1))
        return [image, alpha, depths[median_splats.long()]]
    return [image, alpha]


def _padded_background(background: Tensor, channels: int, device: torch.device) -> Tensor:
    """Depth has none. A blocking upload would wait for the frame before."""
    if len(background) < channels:
        background = torch.constant_pad_nd(background, (0, channels - len(background)))
    return background.to(device, torch.float32, non_blocking=background.is_cpu).contiguous()


def split_depth(image: Tensor, alpha: Tensor, count: int, depth: Depth | None) -> Blended:
    """Part a kernel's image into its `count` features and the depth that follows them."""
    if depth is None:
        return Blended(image[..., :count], alpha, None)
    summed = image[..., count]
    return Blended(
        image[..., :count],
        alpha,
        summed / alpha.clamp_min(1e-10) if depth == "expected" else summed,
    )


def blend_whole(
    blender: Blender, arguments: Arguments, status: Status, playback: bool = False
) -> None:
    """Blend, and if the splats did not fit, make room and blend again.

    That is known before they are sorted, so the host goes on while the device blends.
    """
    surfels = arguments.struct_name == "BlendSurfelsArguments"
    frame = arguments.values["frame"] if surfels else arguments
    forward = blender.play if playback else blender.blend_surfels if surfels else blender.blend
    pairs = 0
    while True:
        blender.prepare(frame, pairs, playback)
        blender.count_pairs(frame, status)
        counted = status.read_later()
        forward(arguments)
        if not (report := counted()).overflowed:
            return
        status.clear()
        pairs = report.most_pairs


def _check(splats: Splats, background: Tensor | None, depth: Depth | None) -> None:
    rows, features = splats.rows, splats.features
    if rows.ndim != 2 or rows.shape[1] != structs.SPLAT_FLOATS:
        raise InputError("splats", f"have shape {tuple(rows.shape)}", "Pass the result of project")
    if features.ndim != 2 or len(features) != len(rows):
        remedy = f"Pass one row for each of the {len(rows)} Gaussians"
        raise InputError("features", f"have shape {tuple(features.shape)}", remedy)
    if background is not None and background.shape != features.shape[1:]:
        remedy = f"Pass {features.shape[1]} values, one for each channel"
        raise InputError("background", f"has shape {tuple(background.shape)}", remedy)
    if splats.order is not None and splats.order.shape != (len(rows), 1):
        cause = f"has shape {tuple(splats.order.shape)}"
        raise InputError("order", cause, f"Pass one row for each of the {len(rows)} Gaussians")
    if depth is not None:
        check_depth(depth)


def check_depth(depth: Depth, name: str = "depth") -> None:
    if depth not in ("expected", "accumulated", "median"):
        raise InputError(name, f"{depth!r} is unknown", "Use expected, accumulated or median")


@dataclass(frozen=True)
class _Request:
    size: tuple[int, ...]
    order: Tensor | None
    summed_depth: bool
    median: bool
    report_absolute: Report | None


class Workspace:
    """What one frame at a time is blended in."""

    def __init__(self, device: torch.device) -> None:
        self.blender, self.status = backend_for(device).blender(), Status(device)
        self.buffers = Buffers(device)


class Workspaces:
    """They own large buffers, so a few idle ones are kept for each back end and CUDA stream."""

    def __init__(self) -> None:
        self._idle: dict[object, deque[Workspace]] = {}

    def lend(self, device: torch.device, borrower: object) -> Workspace:
        """One that nobody else uses for as long as `borrower` lives."""
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        idle = self._idle.setdefault((backend_for(device), stream), deque(maxlen=4))
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(device)
        weakref.finalize(borrower, self._take_back, idle, workspace)
        return workspace

    @staticmethod
    def _take_back(idle: deque[Workspace], workspace: Workspace) -> None:
        # Lists only grow, so one giant frame would hold its memory and slow all later ones.
        if workspace.blender.nbytes <= _MOST_IDLE_BYTES:
            idle.append(workspace)


workspaces = Workspaces()


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, features: Tensor, background: Tensor | None, request: _Request
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        size = request.size
        image = rows.new_empty(*size, features.shape[1] + request.summed_depth)
        alpha = rows.new_empty(size)
        median_splats = rows.new_empty(size, dtype=torch.int32) if request.median else None
        arguments = structs.blend_arguments(
            rows, features, background, image, alpha, median_splats, request.order
        )
        # The backward pass needs the lists, so they stay with the graph, which holds the request.
        workspace = workspaces.lend(rows.device, request)
        ctx.blender, ctx.request = workspace.blender, request
        blend_whole(workspace.blender, arguments, workspace.status)
        ctx.save_for_backward(rows, features, background, image, alpha)
        return image, alpha, median_splats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_image: Tensor, d_alpha: Tensor, _: None) -> tuple[Tensor | None, ...]:
        rows, features, background, image, alpha = ctx.saved_tensors
        report_absolute = ctx.request.report_absolute
        d_rows, d_features = torch.empty_like(rows), torch.empty_like(features)
        absolute = rows.new_empty(len(rows), 2) if report_absolute else None
        arguments = Arguments(
            "BlendBackwardArguments",
            forward=structs.blend_arguments(rows, features, background, image, alpha),
            image_gradients=d_image.contiguous(),
            alpha_gradients=d_alpha.contiguous(),
            splat_gradients=d_rows,
            feature_gradients=d_features,
            absolute_gradients=absolute,
        )
        ctx.blender.blend_backward(arguments)
        if report_absolute:
            report_absolute(absolute)
        d_background = None
        if ctx.needs_input_grad[2]:
            d_background = (d_image * (1 - alpha)[..., None]).flatten(0, -2).sum(0)
        return d_rows, d_features, d_background, None
