"""Playback: colours alone, of a model that does not change, with little work for the host."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import Status, backend_for
from splatkit.raster import spacetime, structs

_ROWS_AT_ONCE = 1 << 18


class Source(Protocol):
    """A model, made ready to be projected many times."""

    count: int

    def state(self, camera: Camera) -> Tensor:
        """On the host, the bytes that tell its kernel of the camera."""

    def part(self, camera: Camera) -> Hashable:
        """The same for all cameras that `projection` gives the same rows for."""

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments, int]:
        """The operation that fills `splats` and `colors`, its arguments, and how many it fills."""


class StillSource:
    """Geometry stays as it is, so splats and their order are those of `render`."""

    def __init__(self, model: Gaussians) -> None:
        self.count = len(model)
        self._settings = structs.ProjectionSettings(model.sh_degree, model.antialiased)
        columns = model.means, model.log_scales, model.quaternions, model.opacity_logits
        self._geometry = [_copy(column) for column in columns]
        self._harmonics, is_finite = _packed_harmonics(model)
        self._geometry[-1].masked_fill_(~is_finite, -torch.inf)

    def state(self, camera: Camera) -> Tensor:
        return structs.camera_state(camera)

    def part(self, camera: Camera) -> None:
        return None

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments, int]:
        columns = [*self._geometry, None, None]
        project = structs.project_arguments(columns, camera, state, self._settings, splats, colors)
        packed = Arguments("ProjectPackedArguments", project=project, harmonics=self._harmonics)
        return "project_packed", packed, self.count


def _packed_harmonics(model: Gaussians) -> tuple[Tensor, Tensor]:
    """Each row's harmonics as pairs of halves, and whether they were all finite."""
    used, step = 3 * (model.sh_degree + 1) ** 2, 2 * constant("PACKED_ALIGNMENT")
    halves = model.means.new_zeros(len(model), -(-used // step) * step, dtype=torch.float16)
    is_finite = model.means.new_empty(len(model), dtype=torch.bool)
    largest = torch.finfo(torch.float16).max
    for first in range(0, len(model), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values = torch.cat([model.sh0[rows], model.sh_rest[rows].flatten(1)], 1).detach().float()
        is_finite[rows] = values.sum(1).isfinite()
        halves[rows, :used] = values.nan_to_num_(0).clamp_(-largest, largest)
    return halves.view(torch.int32), is_finite


class ClipSource:
    """A lite clip. Each interval of its masks has rows, and so a graph, of its own."""

    def __init__(self, model: Gaussians) -> None:
        clip.check(model)
        self.count, self._antialiased = len(model), model.antialiased
        self._columns = [_copy(model.columns()[name]) for name in spacetime.COLUMNS]
        masks = model.extras.get(clip.MASK)
        self._masks = None if masks is None else masks.clone()
        self._intervals = 1 if masks is None else int(model.shared[clip.INTERVALS])

    def state(self, camera: Camera) -> Tensor:
        return spacetime.moment_state(camera)

    def part(self, camera: Camera) -> int:
        return clip.interval_at(camera.time or 0.0, self._intervals)

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments, int]:
        rows, count = None, self.count
        if self._masks is not None:
            rows = clip.active_in(self._masks, self.part(camera)).nonzero()[:, 0].int()
            count = len(rows)
        arguments = spacetime.clip_arguments(
            camera, state, self._antialiased, rows, self._columns, splats[:count], colors[:count]
        )
        return "project_clip", arguments, count


def _copy(column: Tensor) -> Tensor:
    return column.detach().to(torch.float32, copy=True).contiguous()


class Playback:
    """On a GPU a frame is one upload and one graph. A change of size or lens makes a new graph."""

    def __init__(self, source: Source, background: Tensor) -> None:
        """`background` is [3], float32, and on the model's device."""
        self._source, self._background, device = source, background, background.device
        self._backend, self._status = backend_for(device), Status(device)
        self._blender = self._backend.blender()
        self._splats = background.new_empty(source.count, structs.SPLAT_FLOATS)
        self._colors = background.new_empty(source.count, 3)
        self._shape: tuple[int, int, str] | None = None
        self._frames: dict[Hashable, tuple[int, Callable[[], None]]] = {}

    def draw(self, camera: Camera) -> Tensor:
        """RGB, in a buffer that the next call overwrites."""
        state, part = self._source.state(camera), self._source.part(camera)
        if (shape := (camera.height, camera.width, camera.lens)) != self._shape:
            self._shape = None  # until all is there, in case memory runs out
            self._image = self._colors.new_empty(*shape[:2], 3)
            self._alpha = self._colors.new_empty(shape[:2])
            self._state = torch.empty_like(state, device=self._image.device)
            self._make_room(camera, 0)
            self._shape = shape
        self._state.copy_(state, non_blocking=True)
        while True:
            if part not in self._frames:
                self._frames[part] = self._captured(camera)
            count, replay = self._frames[part]
            self._blender.prepare(count, camera.width, camera.height, 3)
            replay()
            if not (report := self._status.read()).overflowed:
                return self._image
            self._make_room(camera, report.most_pairs)

    def _make_room(self, camera: Camera, pairs: int) -> None:
        self._frames.clear()
        self._status.clear()
        self._blender.prepare(self._source.count, camera.width, camera.height, 3, pairs)

    def _captured(self, camera: Camera) -> tuple[int, Callable[[], None]]:
        name, project, count = self._source.projection(
            camera, self._state, self._splats, self._colors
        )
        blend = structs.blend_arguments(
            self._splats[:count], self._colors[:count], self._background, self._image, self._alpha
        )
        backend, blender, status = self._backend, self._blender, self._status

        def work() -> None:
            backend.run(name, project)
            blender.play(blend, status)

        blender.prepare(count, camera.width, camera.height, 3)
        return count, backend.capture(work)
