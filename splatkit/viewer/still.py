"""Showing models that do not change."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import merge
from splatkit.exporting.options import PageOptions
from splatkit.kernels.backend import describe_device
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.scenes import Scene
from splatkit.viewer.access import Listener
from splatkit.viewer.exhibits import Exhibit, Mode, models_of
from splatkit.viewer.photos import held_out_views
from splatkit.viewer.site import Site
from splatkit.viewer.text import brief
from splatkit.viewer.web_server import WebServer

_POLL_SECONDS = 0.1


def show(
    listener: Listener,
    bound_host: str,
    exhibits: Sequence[Exhibit],
    *,
    scene: Scene | None,
    mode: Mode,
    device: torch.device,
    on_ready: Callable[[], None],
    should_stop: Callable[[], bool],
    page: PageOptions | None = None,
) -> None:
    """Serve until `should_stop`. Behind the browser's page, the server view starts on demand."""
    with ExitStack() as stack:
        if mode == "server":
            model = merge(models_of(exhibits)).to(device)
            web = stack.enter_context(WebServer(listener, bound_host))
            _serve_frames(web, model, exhibits, scene, on_ready, should_stop)
            return
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="splatkit-view-")))
        site = Site(exhibits, scene, scratch, page)
        web = stack.enter_context(WebServer(listener, bound_host, site.find))
        web.stores = site.stores
        web.other_sites = [exhibit.site for exhibit in exhibits if exhibit.site]
        on_ready()
        while not (web.frames_wanted.wait(_POLL_SECONDS) or should_stop()):
            pass
        if not should_stop() and (chosen := _on_device(web, exhibits, device)) is not None:
            note = f"A browser asks for the server view; drawing with {describe_device(device)}."
            _serve_frames(web, chosen, exhibits, scene, lambda: log.info(note), should_stop)
        while not should_stop():
            time.sleep(_POLL_SECONDS)


def show_on_server(
    listener: Listener,
    bound_host: str,
    path: Path,
    renderer: Renderer,
    *,
    facts: dict[str, str],
    scene: Scene | None,
    on_ready: Callable[[], None],
    should_stop: Callable[[], bool],
) -> None:
    """As `show`, for a model that only the server can draw: paged, in blocks, or a field."""
    from splatkit.viewer.server_view import ServerView

    with WebServer(listener, bound_host) as web:
        held_out = held_out_views(path, scene) if scene else []
        with ServerView(lambda: renderer, [path], scene, held_out) as view:
            view.show_facts(
                {"Model": str(path), **facts, "Drawn by": describe_device(renderer.device)}
            )
            web.offer(view.server.frame_source)
            on_ready()
            while not should_stop():
                view.serve()


def _on_device(
    web: WebServer, exhibits: Sequence[Exhibit], device: torch.device
) -> Gaussians | None:
    """Where the server view cannot start, its page says why, and the browser's own goes on."""
    if not (models := models_of(exhibits)):
        web.offer("The server draws only splat models, and splatkit view was given none.")
        return None
    try:
        return merge(models).to(device)
    except (MemoryError, RuntimeError) as error:
        web.offer(f"The server cannot hold the model ({brief(error)}). Try --device cpu.")
        return None


def _serve_frames(
    web: WebServer,
    model: Gaussians,
    exhibits: Sequence[Exhibit],
    scene: Scene | None,
    on_ready: Callable[[], None],
    should_stop: Callable[[], bool],
) -> None:
    from splatkit.viewer.export_button import Exporter
    from splatkit.viewer.server_view import ServerView

    shown = [exhibit for exhibit in exhibits if exhibit.model is not None]
    sources, renderer = [exhibit.path for exhibit in shown], renderer_for(model)
    # The scene is that of the first run folder, if there is one.
    owner = next(filter(Path.is_dir, sources), sources[0])
    held_out = held_out_views(owner, scene) if scene else []
    with (
        ServerView(lambda: renderer, sources, scene, held_out) as view,
        closing(Exporter(view.server.gui, view.folder)) as exporter,
    ):
        stem = f"{shown[0].name.partition('.')[0]}-export"
        view.on_click(exporter.button, lambda client: exporter.export(lambda: model, stem, client))
        facts = {
            "Model": ", ".join(map(str, sources)),
            "Gaussians": f"{len(model):,}",
            "Drawn by": describe_device(model.device),
        }
        view.show_facts(facts)
        web.offer(view.server.frame_source)
        on_ready()
        while not should_stop():
            view.serve()
