"""Playback: models whose rows do not change, with little work for the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.raster import spacetime, structs
from splatkit.raster.blend import Depth, Workspaces, blend_whole
from splatkit.raster.project import Splats
from splatkit.raster.render import Frame, blended_frame

_ROWS_AT_ONCE = 1 << 18


class Source(Protocol):
    """A model, made ready to be projected many times."""

    def count(self, camera: Camera) -> int:
        """How many splats it has for this camera."""

    def state(self, camera: Camera, pose: np.ndarray | None) -> Tensor:
        """On the host, the bytes that tell its kernel of a camera in world coordinates."""

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments]:
        """The operation that fills `splats` and `colors`, and its arguments."""


Placed = tuple[Source, np.ndarray | None]  # with its 4x4 pose, unless it stands as it is


class StillSource:
    """Geometry stays as it is, so splats and their order are those of `render`."""

    def __init__(self, model: Gaussians) -> None:
        self._offset = model.offset
        self._settings = structs.ProjectionSettings(model.sh_degree, model.antialiased)
        columns = model.means, model.log_scales, model.quaternions, model.opacity_logits
        self._geometry = [_copy(column) for column in columns]
        self._harmonics, is_finite = _packed_harmonics(model)
        self._geometry[-1].masked_fill_(~is_finite, -torch.inf)

    def count(self, camera: Camera) -> int:
        return len(self._harmonics)

    def state(self, camera: Camera, pose: np.ndarray | None) -> Tensor:
        return structs.camera_state(camera, self._offset, pose)

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments]:
        columns = [*self._geometry, None, None]
        project = structs.project_arguments(columns, camera, state, self._settings, splats, colors)
        packed = Arguments("ProjectPackedArguments", project=project, harmonics=self._harmonics)
        return "project_packed", packed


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
    """A lite clip. Only the rows that its masks allow at the camera's time are projected."""

    def __init__(self, model: Gaussians) -> None:
        clip.check(model)
        self._offset, self._antialiased = model.offset, model.antialiased
        self._columns = [_copy(model.columns()[name]) for name in spacetime.COLUMNS]
        self._active: list[Tensor | None] = [None]
        if (masks := model.extras.get(clip.MASK)) is not None:
            intervals = range(int(model.shared[clip.INTERVALS]))
            self._active = [clip.active_in(masks, each).nonzero()[:, 0].int() for each in intervals]

    def count(self, camera: Camera) -> int:
        rows = self._rows(camera)
        return len(self._columns[0] if rows is None else rows)

    def state(self, camera: Camera, pose: np.ndarray | None) -> Tensor:
        return spacetime.moment_state(camera, self._offset, pose)

    def projection(
        self, camera: Camera, state: Tensor, splats: Tensor, colors: Tensor
    ) -> tuple[str, Arguments]:
        return "project_clip", spacetime.clip_arguments(
            camera, state, self._antialiased, self._rows(camera), self._columns, splats, colors
        )

    def _rows(self, camera: Camera) -> Tensor | None:
        return self._active[clip.interval_at(camera.time or 0.0, len(self._active))]


def _copy(column: Tensor) -> Tensor:
    return column.detach().to(torch.float32, copy=True).contiguous()


class Playback:
    """Any number of threads may draw at once: each borrows buffers of its own."""

    def __init__(self, background: Tensor) -> None:
        """`background` is [3], float32, and on the models' device."""
        self._background = background
        self._backend, self._workspaces = backend_for(background.device), Workspaces()

    def draw(self, camera: Camera, placed: Sequence[Placed]) -> Tensor:
        """RGB [H, W, 3]."""
        size, states = (camera.height, camera.width), self._states(camera, placed)
        workspace = self._workspaces.lend(states.device, states)  # until this call ends
        buffer, counts = workspace.buffers, [source.count(camera) for source, _ in placed]
        splats = buffer("splats", sum(counts), structs.SPLAT_FLOATS)
        colors = buffer("colors", sum(counts), 3)
        self._project(camera, placed, states, counts, splats, colors)
        image = self._background.new_empty(*size, 3)
        frame = structs.blend_arguments(
            splats, colors, self._background, image, buffer("alpha", *size)
        )
        blend_whole(workspace.blender, frame, workspace.status, playback=True)
        return image

    def render(self, camera: Camera, placed: Sequence[Placed], depth: Depth) -> Frame:
        """With depth and alpha. Its features are the shares of all models but the first."""
        counts = [source.count(camera) for source, _ in placed]
        rows = self._background.new_empty(sum(counts), structs.SPLAT_FLOATS)
        colors = self._background.new_empty(sum(counts), 3)
        self._project(camera, placed, self._states(camera, placed), counts, rows, colors)
        features = torch.nn.functional.pad(colors, (0, len(placed) - 1))
        for channel, part in enumerate(features.split(counts)[1:], 3):
            part[:, channel] = 1
        splats = Splats(rows, features, camera.width, camera.height)
        return blended_frame(splats, self._background, depth)

    def _states(self, camera: Camera, placed: Sequence[Placed]) -> Tensor:
        """A row for each model, sent to the device at once."""
        states = [source.state(camera, pose) for source, pose in placed]
        table = states[0][None] if len(states) == 1 else pad_sequence(states, batch_first=True)
        return table.to(self._background.device, non_blocking=True)

    def _project(
        self,
        camera: Camera,
        placed: Sequence[Placed],
        states: Tensor,
        counts: list[int],
        splats: Tensor,
        colors: Tensor,
    ) -> None:
        parts = zip(placed, states, splats.split(counts), colors.split(counts), strict=True)
        for (source, _), *own in parts:
            self._backend.run(*source.projection(camera, *own))
