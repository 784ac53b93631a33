"""splatkit train"""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from splatkit.cli.parsing import given_settings, parse
from splatkit.core.errors import InputError, log
from splatkit.core.reading import require_existing
from splatkit.core.terminal import command_line, printable
from splatkit.training.config import Config
from splatkit.viewer.access import DEFAULT_PORT, LOOPBACK, listen

if TYPE_CHECKING:
    from splatkit.training.run import Result
    from splatkit.viewer.live import LiveViewer, Stay


@dataclass(frozen=True)
class Flags:
    """Train a scene. Flags win over --config, which wins over a resumed run's settings."""

    settings: Annotated[Config, tyro.conf.arg(name="")] = field(default_factory=Config)
    out: Path | None = None
    """The run folder. By default runs/NAME, numbered so as never to replace a run."""
    config: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="PRESET|FILE")
    ] = ()
    """A preset, such as classic or mcmc, or a TOML file, such as a run's config.toml. Repeat it
    to lay one over another."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Go on from the run's checkpoint. More --steps extend a finished run."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the run that --out holds, once the new one is complete."""
    viewer: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show the scene in a browser as it trains."""
    stay: Literal["auto", "yes", "no"] = "auto"
    """Whether the viewer goes on to show the result, until Ctrl-C. With auto it does while a tab
    is open, or in a script while one is being used."""
    port: int = DEFAULT_PORT
    """The viewer's port, or the first free one after it."""
    host: str = LOOPBACK
    """The address that the viewer listens on. By default only this machine can connect."""


BRIEF_HELP = """\
usage: splatkit train --scene PATH [FLAGS]

Turn photos, a video or a posed capture into a scene. Only --scene is needed.

  --scene PATH          photos, a video, or a capture with cameras
  --out DIR             the run folder; by default runs/NAME
  --viewer              watch it train, in a browser
  --eval                hold out every 8th photo, and score on those
  --config PRESET|FILE  fast, quality, surface, classic, mcmc, or a TOML file
  --steps N             the length of the run; or --time-limit SECONDS
  --downscale F         divide the photos' size; 1 keeps it
  --max-gaussians N     the most that the model may grow to
  --method NAME         splats, elastic, dynamic, surface, reflective or nerf
  --init MODEL          start from a model
  --resume              go on with the run in --out; --overwrite replaces it
  --device NAME         auto, cpu, cuda or cuda:N
  --ranks N             train on N GPUs
  --offload DIR         keep the Gaussians on an SSD
  --blocks N            train a survey in parts

--help-all lists every setting, as does docs/reference/settings.md."""


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(BRIEF_HELP)
        return
    arguments = ["--help"] if "--help-all" in arguments else arguments
    flags = parse(Flags, "train", arguments)
    asked = flags.host, flags.port, flags.stay
    if not flags.viewer and asked != (LOOPBACK, DEFAULT_PORT, "auto"):
        raise InputError("--host, --port and --stay", "are the viewer's", "Pass --viewer too")
    # A resumed run may do without its capture, and a launcher's ranks must hear of each other.
    is_launched = {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & os.environ.keys()
    if flags.settings.scene and not (flags.resume or is_launched):
        require_existing(Path(flags.settings.scene))
    from splatkit.api.launch import start_run

    with ExitStack() as stack:
        viewer = None
        if flags.viewer:
            from splatkit.viewer.live import LiveViewer

            # The port is taken first, so that a bad one is refused before photos are solved.
            listener = stack.enter_context(listen(flags.host, flags.port))
            viewer = stack.enter_context(LiveViewer(listener, flags.host))
        result = start_run(
            given_settings(flags.settings, arguments),
            config=flags.config,
            out=flags.out,
            resume=flags.resume,
            overwrite=flags.overwrite,
            watchers=[viewer.watch] if viewer else [],
        )
        if result.rank == 0:
            print_result(result)
        if viewer and flags.stay != "no":
            stay: Stay = "always" if flags.stay == "yes" else "open" if _was_typed() else "used"
            if viewer.is_wanted(stay):
                _show_result(viewer, result, stay)


def _was_typed() -> bool:
    """A shell makes a typed command lead the terminal's foreground. A script leads it itself."""
    if sys.platform == "win32" or not os.isatty(0):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpid()
    except OSError:  # The terminal is not this process's own.
        return False


def _show_result(viewer: "LiveViewer", result: "Result", stay: "Stay") -> None:
    from splatkit.api.inputs import opened, optional_scene_for
    from splatkit.training.held_out import score_lines
    from splatkit.training.signals import stop_requests

    sys.stdout.flush()
    saved = result.folder if result.held is None else result.held
    with stop_requests() as should_stop, ExitStack() as stack:
        try:
            model, _ = stack.enter_context(opened(saved, result.metrics["device"]))
        except (InputError, MemoryError, RuntimeError) as error:  # The run is complete without it.
            log.warning(f"The viewer cannot show the result. {error}")
            return
        scene = optional_scene_for(result.folder, None)
        viewer.show_result(model, scene, score_lines(result.metrics), stay, should_stop)


def print_result(result: "Result") -> None:
    from splatkit.training.held_out import score_lines

    metrics = result.metrics
    count, steps, seconds = (metrics[name] for name in ("gaussians", "steps", "train_seconds"))
    learned = "a radiance field" if count is None else f"{count:,} Gaussians"
    print(f"Trained {learned} in {steps:,} steps and {seconds:.0f} s.")
    if metrics["psnr"] is not None and metrics["lpips"] is None:
        log.info(f"No LPIPS: {metrics['lpips_reason']}.")
    for line in score_lines(metrics):
        print(line)
    if (ply := result.folder / "scene.ply").exists():
        print(printable(f"The scene is {ply}"))
    print(f"To look around in it: {command_line('splatkit', 'view', result.folder)}")
