"""splatkit view"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from splatkit.cli.parsing import given_settings, parse
from splatkit.core.errors import InputError, log
from splatkit.core.reading import require_existing
from splatkit.exporting.options import PageOptions
from splatkit.scenes.options import SceneOptions
from splatkit.viewer.access import DEFAULT_PORT, LOOPBACK, announce, is_remote, listen, open_browser

if TYPE_CHECKING:
    from splatkit.methods.drawing import Renderer
    from splatkit.scenes import Scene
    from splatkit.viewer.exhibits import Exhibit


@dataclass(frozen=True)
class Flags:
    """Look around in a model, in a browser."""

    models: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="MODEL")] = ()
    """Run folders, model files, streamed scenes, glTF meshes and ONNX graphs, shown together. Files
    may be given by their URLs."""
    mode: Literal["auto", "browser", "stream", "server"] = "auto"
    """Who draws: the browser, from the whole model or from streamed levels of detail, or this
    machine, which sends it pictures."""
    scene: Path | None = None
    """The capture whose cameras to offer. A run folder knows its own."""
    port: int = DEFAULT_PORT
    """This port, or the first free one after it."""
    host: str = LOOPBACK
    """The address to listen on. By default only this machine can connect."""
    device: str = "auto"
    """What draws the server's pictures."""
    open: bool = True
    """Open the page in this machine's browser, if it has a screen."""
    page: Annotated[PageOptions, tyro.conf.arg(name="")] = field(default_factory=PageOptions)
    capture: SceneOptions = field(default_factory=SceneOptions)

    @property
    def paths(self) -> list[Path]:
        return [Path(name) for name in self.models if not _is_url(name)]


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "view", arguments)
    require_existing(*flags.paths)
    with listen(flags.host, flags.port) as listener:
        from splatkit.kernels.backend import choose_device
        from splatkit.training.signals import stop_requests
        from splatkit.viewer.exhibits import choose_mode
        from splatkit.viewer.still import show, show_on_server

        def on_ready() -> None:
            announce(listener)
            log.info("Ctrl-C stops the viewer.")
            if flags.open:
                open_browser(listener)

        device = choose_device(flags.device)
        streamed = [path for path in flags.paths if _is_streamed_unloaded(path, flags)]
        if (found := _server_only(flags, streamed)) is not None:
            model, facts = found
            _note_unused(flags.page)
            scene = _scene(flags, arguments)
            with stop_requests() as should_stop:
                show_on_server(
                    listener,
                    flags.host,
                    flags.paths[0],
                    model,
                    facts=facts,
                    scene=scene,
                    on_ready=on_ready,
                    should_stop=should_stop,
                )
            return
        scene = _scene(flags, arguments)
        exhibits = _exhibits(flags, streamed, is_remote(listener))
        asked = None if flags.mode in ("auto", "stream") else flags.mode
        choice = choose_mode(exhibits, asked, is_remote(listener))
        log.info("%s", choice)
        if choice.mode == "server":
            _note_unused(flags.page)
        with stop_requests() as should_stop:
            show(
                listener,
                flags.host,
                exhibits,
                scene=scene,
                mode=choice.mode,
                device=device,
                page=flags.page,
                on_ready=on_ready,
                should_stop=should_stop,
            )


def _note_unused(page: PageOptions) -> None:
    if page != PageOptions():
        log.warning("The server view does without --title, --background and --start-view.")


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _exhibits(flags: Flags, unloaded: Sequence[Path], is_remote: bool) -> list[Exhibit]:
    from splatkit.api.exports import export
    from splatkit.viewer import exhibits as showing
    from splatkit.viewer.streams import streamed_copy

    def opened(name: str) -> Exhibit:
        if _is_url(name):
            return showing.linked_exhibit(name)
        path = Path(name)
        return showing.Exhibit(path, None, None) if path in unloaded else showing.open_exhibit(path)

    exhibits = [opened(name) for name in flags.models]
    chosen = [each for each in exhibits if each.path in unloaded]
    if flags.mode == "auto":
        chosen += showing.too_large_to_send(exhibits, is_remote)
    if flags.mode == "stream":
        for exhibit in exhibits:
            if exhibit.model is not None and not showing.can_be_streamed(exhibit.model):
                cause = "is of a kind that has no levels of detail"
                raise InputError(exhibit.path, cause, "Leave out --mode")
        chosen += [each for each in exhibits if each.model is not None]
    write = partial(export, device=flags.device, steps=0)
    return [
        each.streamed_from(streamed_copy(each.path, write)) if each in chosen else each
        for each in exhibits
    ]


def _is_streamed_unloaded(path: Path, flags: Flags) -> bool:
    """Whether it is too large to load, and is to be streamed. Only headers are read."""
    import torch

    from splatkit.api.inputs import open_unloaded
    from splatkit.blocks.model import BlockedModel
    from splatkit.formats.dispatch import is_field, rows_in_parts
    from splatkit.training.paged.selection import FileModel
    from splatkit.viewer import exhibits

    is_readable_in_parts = path.is_dir() or path.suffix.lower() in (".ply", ".safetensors")
    if flags.mode in ("browser", "server") or not is_readable_in_parts or is_field(path):
        return False
    model = open_unloaded(path, cpu := torch.device("cpu"))
    if model is None or isinstance(model, BlockedModel):
        rows = rows_in_parts(path) if model is None or model.is_splats else 0
        is_large = rows > exhibits.MOST_IN_BROWSER
        return is_large and exhibits.can_be_streamed(FileModel(path, rows, cpu).empty)
    with closing(model):
        # The server draws a paged model only alone.
        is_asked = flags.mode == "stream" or len(flags.models) > 1
        is_large = len(model) > exhibits.MOST_IN_BROWSER
        return (is_asked or is_large) and exhibits.can_be_streamed(model.empty)


def _server_only(flags: Flags, streamed: Sequence[Path]) -> tuple[Renderer, dict[str, str]] | None:
    """A model that the browser's page cannot draw, and what to say of it."""
    from splatkit.api.inputs import open_unloaded, open_viewable
    from splatkit.blocks.model import BlockedModel
    from splatkit.formats.dispatch import is_field
    from splatkit.kernels.backend import choose_device
    from splatkit.methods.drawing import renderer_for

    is_alone = flags.mode in ("auto", "server") and len(flags.models) == 1
    alone = "so only the server can draw it, and only alone"
    for path in (path for path in flags.paths if path not in streamed):
        if is_field(path):
            if not is_alone:
                remedy = "View it so, or train splats with it as --init"
                raise InputError(path, f"is a neural field, {alone}", remedy)
            renderer = renderer_for(open_viewable(path, flags.device))
            log.info("Drawing on the server, since the model is a radiance field.")
            return renderer, {}
        model = open_unloaded(path, choose_device(flags.device))
        if isinstance(model, BlockedModel):
            if is_alone:
                log.info("Drawing on the server, which loads the blocks that are in view.")
                return model, {"Blocks": str(len(model.manifest.folders))}
            if not model.is_splats:
                raise InputError(path, f"is a field in blocks, {alone}", "View it so")
        elif model is not None:
            if not is_alone:
                model.close()
                remedy = "View it so, pass --mode stream, or export a part with --crop or --keep"
                raise InputError(path, f"is paged from a disk, {alone}", remedy)
            log.info("Drawing on the server, since the model is paged from its store.")
            return model, {"Gaussians": f"{len(model):,}"}
    return None


def _scene(flags: Flags, arguments: Sequence[str]) -> Scene | None:
    """A run is often copied without its photos, and can be looked at all the same."""
    from splatkit.api.inputs import capture_for, scene_for

    own = ("scene.ply", "model.safetensors")
    folders = (path.parent if path.name in own else path for path in flags.paths)
    run = next((path for path in folders if (path / "config.toml").is_file()), None)
    if flags.scene is None and run is None:
        return None
    try:
        model = run or next(iter(flags.paths), None)
        capture = given_settings(flags.capture, arguments, "capture.")
        return scene_for(model, flags.scene, 1, capture_for(model, flags.scene, capture))
    except InputError as error:
        if flags.scene is not None:
            raise
        log.warning(f"Showing no cameras, since {error.subject} {error.cause}. --scene names them.")
        return None
