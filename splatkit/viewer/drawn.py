"""Showing a model that only the server can draw: one paged from a disk, or a radiance field."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing
from splatkit.products.drawable import Drawable
from splatkit.scenes import Scene
from splatkit.viewer.ports import Listener
from splatkit.viewer.server_view import ServerView
from splatkit.viewer.subject import Rendering
from splatkit.viewer.web_server import WebServer


class DrawableSubject:
    """`model` is asked anew for each picture, since training may change it."""

    extra_views = ()

    def __init__(self, model: Callable[[], Drawable]) -> None:
        self._model = model

    def framing(self, cameras: Sequence[Camera]) -> Framing:
        return self._model().framing(cameras)

    def render(self, camera: Camera, extra_view: str | None = None) -> Rendering:
        return self._model().draw(camera)


def show_drawable(
    listener: Listener,
    bound_host: str,
    path: Path,
    model: Drawable,
    *,
    facts: dict[str, str],
    scene: Scene | None,
    on_ready: Callable[[], None],
    should_stop: Callable[[], bool],
) -> None:
    """Serve until `should_stop`."""
    with WebServer(listener, bound_host) as web:
        name, subject = path.resolve().name, DrawableSubject(lambda: model)
        view = ServerView(subject, name=name, folder=path, source=path, scene=scene)
        with closing(view):
            view.show_facts({"Model": str(path), **facts})
            web.offer(view.server.frame_source)
            on_ready()
            while not should_stop():
                view.serve()
