"""splatkit view"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from splatkit.cli.parsing import given_settings, parse
from splatkit.core.errors import InputError, log
from splatkit.scenes.options import SceneOptions
from splatkit.viewer.access import DEFAULT_PORT, LOOPBACK, announce, is_remote, listen, open_browser

if TYPE_CHECKING:
    from splatkit.methods.drawing import Renderer
    from splatkit.scenes import Scene


@dataclass(frozen=True)
class Flags:
    """Look around in a model, in a browser."""

    models: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="MODEL")] = ()
    """Run folders, model files, glTF meshes and ONNX graphs, shown together."""
    mode: Literal["auto", "browser", "server"] = "auto"
    """Who draws: the browser, from the whole model, or this machine, which sends it pictures."""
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
    capture: SceneOptions = field(default_factory=SceneOptions)


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "view", arguments)
    with listen(flags.host, flags.port) as listener:
        from splatkit.kernels.backend import choose_device
        from splatkit.training.signals import stop_requests
        from splatkit.viewer.exhibits import choose_mode, open_exhibit
        from splatkit.viewer.still import show, show_on_server

        def on_ready() -> None:
            announce(listener)
            log.info("Ctrl-C stops the viewer.")
            if flags.open:
                open_browser(listener)

        device = choose_device(flags.device)
        if (found := _server_only(flags)) is not None:
            model, facts = found
            scene = _scene(flags, arguments)
            with stop_requests() as should_stop:
                show_on_server(
                    listener,
                    flags.host,
                    flags.models[0],
                    model,
                    facts=facts,
                    scene=scene,
                    on_ready=on_ready,
                    should_stop=should_stop,
                )
            return
        exhibits = [open_exhibit(path) for path in flags.models]
        scene = _scene(flags, arguments)
        asked = None if flags.mode == "auto" else flags.mode
        choice = choose_mode(exhibits, asked, is_remote(listener))
        log.info("%s", choice)
        with stop_requests() as should_stop:
            show(
                listener,
                flags.host,
                exhibits,
                scene=scene,
                mode=choice.mode,
                device=device,
                on_ready=on_ready,
                should_stop=should_stop,
            )


def _server_only(flags: Flags) -> tuple[Renderer, dict[str, str]] | None:
    """A model that the browser's page cannot draw, and what to say of it."""
    from splatkit.api.inputs import open_unloaded, open_viewable
    from splatkit.blocks.model import BlockedModel
    from splatkit.formats.dispatch import is_field
    from splatkit.kernels.backend import choose_device
    from splatkit.methods.drawing import renderer_for

    is_alone = flags.mode != "browser" and len(flags.models) == 1
    alone = "so only the server can draw it, and only alone"
    for path in flags.models:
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
                remedy = "View it so, or export a part with --crop or --keep"
                raise InputError(path, f"is paged from a disk, {alone}", remedy)
            log.info("Drawing on the server, since the model is paged from its store.")
            return model, {"Gaussians": f"{len(model):,}"}
    return None


def _scene(flags: Flags, arguments: Sequence[str]) -> Scene | None:
    """A run is often copied without its photos, and can be looked at all the same."""
    from splatkit.api.inputs import scene_for

    run = next((path for path in flags.models if (path / "config.toml").is_file()), None)
    if flags.scene is None and run is None:
        return None
    try:
        return scene_for(run, flags.scene, 1, given_settings(flags.capture, arguments, "capture."))
    except InputError as error:
        if flags.scene is not None:
            raise
        log.warning(f"Showing no cameras, since {error.subject} {error.cause}. --scene names them.")
        return None
