"""Playback: models whose rows do not change, with little work for the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import Backend, backend_for
from splatkit.raster import spacetime, structs
from splatkit.raster.blend import Depth, Workspaces, blend_whole
from splatkit.raster.pictures import Planes, draw_pictures
from splatkit.raster.project import Splats
from splatkit.raster.render import Frame, batch_frame
from splatkit.raster.views import Views

_ROWS_AT_ONCE = 1 << 18


class Outputs(NamedTuple):
    """From a model's first splat on. Each further view's lie `view_rows` later."""

    splats: Tensor
    colors: Tensor
    order: Tensor | None
    view_rows: int

    def after(self, count: int) -> Outputs:
        order = None if self.order is None else self.order[count:]
        return Outputs(self.splats[count:], self.colors[count:], order, self.view_rows)


class Source(Protocol):
    """A model, made ready to be projected many times."""

    def count(self, views: Views) -> int:
        """How many splats it has in each view."""

    def state(self, views: Views, pose: np.ndarray | None) -> Tensor:
        """On the host, the bytes that tell its kernel of cameras in world coordinates."""

    def project(self, backend: Backend, views: Views, state: Tensor, out: Outputs) -> None: ...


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

    def count(self, views: Views) -> int:
        return len(self._harmonics)

    def state(self, views: Views, pose: np.ndarray | None) -> Tensor:
        return views.state(self._offset, pose)

    def project(self, backend: Backend, views: Views, state: Tensor, out: Outputs) -> None:
        columns = [*self._geometry, None, None]
        project = views.project_arguments(columns, state, self._settings, *out)
        packed = Arguments("ProjectPackedArguments", project=project, harmonics=self._harmonics)
        backend.run("project_packed", packed)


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
    """A lite clip, at the first camera's time. Only the rows that its masks allow are projected.

    Its kernel takes one plain camera. For any others, torch first poses the rows.
    """

    def __init__(self, model: Gaussians) -> None:
        clip.check(model)
        copies = {name: _copy(model.columns()[name]) for name in spacetime.COLUMNS}
        copies["sh_rest"] = _copy(model.sh_rest[:, :0])
        self._model = Gaussians.from_columns(copies, method=model.method)
        self._offset, self._antialiased = model.offset, model.antialiased
        self._columns = [copies[name] for name in spacetime.COLUMNS]
        self._active: list[Tensor | None] = [None]
        if (masks := model.extras.get(clip.MASK)) is not None:
            intervals = range(int(model.shared[clip.INTERVALS]))
            self._active = [clip.active_in(masks, each).nonzero()[:, 0].int() for each in intervals]

    def count(self, views: Views) -> int:
        rows = self._rows(views)
        return len(self._model if rows is None else rows)

    def state(self, views: Views, pose: np.ndarray | None) -> Tensor:
        if _is_one_plain(views):
            return spacetime.moment_state(views.cameras[0], self._offset, pose)
        return views.state(self._offset, pose)

    def project(self, backend: Backend, views: Views, state: Tensor, out: Outputs) -> None:
        camera, rows = views.cameras[0], self._rows(views)
        if _is_one_plain(views):
            splats, colors = (each[: self.count(views)] for each in out[:2])
            given = camera, state, self._antialiased, rows, self._columns, splats, colors
            return backend.run("project_clip", spacetime.clip_arguments(*given))
        posed = clip.posed(self._model if rows is None else self._model[rows], camera.time or 0.0)
        columns = [getattr(posed, name).contiguous() for name in STANDARD_COLUMNS]
        settings = structs.ProjectionSettings(antialiased=self._antialiased)
        return backend.project(views.project_arguments(columns, state, settings, *out))

    def _rows(self, views: Views) -> Tensor | None:
        return self._active[clip.interval_at(views.cameras[0].time or 0.0, len(self._active))]


def _is_one_plain(views: Views) -> bool:
    return views.is_plain and len(views) == 1


def _copy(column: Tensor) -> Tensor:
    return column.detach().to(torch.float32, copy=True).contiguous()


class Playback:
    """Any number of threads may draw at once: each borrows buffers of its own."""

    def __init__(self, background: Tensor) -> None:
        """`background` is [3], float32, and on the models' device."""
        self._background = background
        self._backend, self._workspaces = backend_for(background.device), Workspaces()

    def draw(self, cameras: Sequence[Camera], placed: Sequence[Placed]) -> Tensor:
        """RGB [B, H, W, 3], of cameras that pass `check_batch`."""
        play, background = partial(self._play, placed), self._background
        return draw_pictures(cameras, play, background, background.device).image

    def render(self, cameras: Sequence[Camera], placed: Sequence[Placed], depth: Depth) -> Frame:
        """With depth and alpha. Its features are the shares of all models but the first."""

        def splats_of(views: Views) -> Splats:
            splats = self._project(
                views, placed, lambda _, *shape: self._background.new_empty(shape)
            )
            if len(placed) > 1:
                splats.features = torch.nn.functional.pad(splats.features, (0, len(placed) - 1))
                counts = [source.count(views) for source, _ in placed]
                parts = splats.features.unflatten(0, (len(views), sum(counts))).split(counts, 1)
                for channel, part in enumerate(parts[1:], 3):
                    part[..., channel] = 1
            return splats

        return batch_frame(cameras, splats_of, self._background.device, self._background, depth)

    def _play(self, placed: Sequence[Placed], views: Views) -> Planes:
        size = len(views.cameras), views.height, views.width
        workspace = self._workspaces.lend(self._background.device, views)  # while they live
        splats = self._project(views, placed, workspace.buffers)
        image, alpha = self._background.new_empty(*size, 3), workspace.buffers("alpha", *size)
        frame = structs.blend_arguments(
            splats.rows, splats.features, self._background, image, alpha, order=splats.order
        )
        blend_whole(workspace.blender, frame, workspace.status, playback=True)
        return Planes(image)

    def _project(
        self, views: Views, placed: Sequence[Placed], buffer: Callable[..., Tensor]
    ) -> Splats:
        """In each view, the models' splats follow each other."""
        counts = [source.count(views) for source, _ in placed]
        views.check_room(total := sum(counts))
        rows = buffer("splats", len(views) * total, structs.SPLAT_FLOATS)
        colors = buffer("colors", len(rows), 3)
        order = buffer("order", len(rows), 1) if views.has_order else None
        states = [source.state(views, pose) for source, pose in placed]
        if len(states) == 1:
            sent: Iterable[Tensor] = [states[0].to(rows.device, non_blocking=True)]
        else:
            sent = pad_sequence(states, batch_first=True).to(rows.device, non_blocking=True)
        out = Outputs(rows, colors, order, total)
        for (source, _), state, before in zip(placed, sent, [0, *counts], strict=False):
            out = out.after(before) if before else out
            source.project(self._backend, views, state, out)
        return Splats(rows, colors, views.width, views.height, None, order, len(views.cameras))
