"""Playing a lite clip with as little work for the host as there can be."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.kernels.backend import Status, backend_for
from splatkit.methods.dynamic.drawing import active_rows
from splatkit.raster import structs
from splatkit.raster.spacetime import COLUMNS, clip_arguments, moment_state

_HEADROOM = 1.25


class ClipPlayer:
    """Draws what `render` draws, without depth or gradients, in buffers that persist.

    On a GPU a frame is one upload and one graph. `like` gives the size and lens of all frames.
    """

    def __init__(self, model: Gaussians, like: Camera) -> None:
        if not clip.is_clip(model) or clip.FEATURES in model.extras:
            raise InputError("ClipPlayer", "needs a lite clip", "Draw others with splatkit.render")
        clip.check(model)
        self._model, self._like, device = model, like, model.device
        self._columns = [model.columns()[name].detach().float().contiguous() for name in COLUMNS]
        self._intervals = int(model.shared[clip.INTERVALS]) if clip.MASK in model.extras else 1
        self._backend, self._status = backend_for(device), Status(device)
        self._blender, self._state = self._backend.blender(), moment_state(like).to(device)
        empty, size = self._columns[0].new_empty, (like.height, like.width)
        self._splats, self._colors = empty(len(model), structs.SPLAT_FLOATS), empty(len(model), 3)
        self._image, self._alpha = empty(*size, 3), empty(size)
        self._background = self._image.new_tensor(model.background)
        self._frames: dict[int, tuple[int, Callable[[], None]]] = {}
        self._make_room(0)

    def draw(self, camera: Camera) -> Tensor:
        """[H, W, 3] at the camera's time. The next call overwrites it."""
        like, time = self._like, camera.time or 0.0
        if (camera.width, camera.height, camera.lens) != (like.width, like.height, like.lens):
            raise InputError("ClipPlayer", f"was made for {like}, not {camera}", "Make another")
        if any(self._model.offset):
            camera = camera.with_origin(self._model.offset)
        self._state.copy_(moment_state(camera), non_blocking=True)
        interval = clip.interval_at(time, self._intervals)
        while True:
            if interval not in self._frames:
                self._frames[interval] = self._captured(time)
            count, replay = self._frames[interval]
            self._blender.prepare(count, like.width, like.height, 3)
            replay()
            if not (report := self._status.read()).overflowed:
                return self._image
            self._make_room(int(_HEADROOM * report.most_pairs))

    def _make_room(self, pairs: int) -> None:
        self._frames.clear()
        self._status.clear()
        self._blender.prepare(len(self._model), self._like.width, self._like.height, 3, pairs)

    def _captured(self, time: float) -> tuple[int, Callable[[], None]]:
        """The count of the splats at `time`, and what draws them."""
        model, rows = self._model, active_rows(self._model, time)
        count = len(model if rows is None else rows)
        splats, colors = self._splats[:count], self._colors[:count]
        project = clip_arguments(
            self._like, self._state, model.antialiased, rows, self._columns, splats, colors
        )
        blend = structs.blend_arguments(splats, colors, self._background, self._image, self._alpha)
        backend, blender, status = self._backend, self._blender, self._status

        def work() -> None:
            backend.run("project_clip", project)
            blender.blend(blend, status)

        blender.prepare(count, self._like.width, self._like.height, 3)
        return count, backend.capture(work)
