"""splatkit train"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from splatkit.cli.parsing import given_settings, parse
from splatkit.core.errors import InputError, log
from splatkit.core.terminal import command_line, printable
from splatkit.training.config import Config
from splatkit.viewer.access import DEFAULT_PORT, LOOPBACK, listen

if TYPE_CHECKING:
    from splatkit.training.reporting import Watcher
    from splatkit.training.run import Result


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
    port: int = DEFAULT_PORT
    """The viewer's port, or the first free one after it."""
    host: str = LOOPBACK
    """The address that the viewer listens on. By default only this machine can connect."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "train", arguments)
    from splatkit.api.launch import start_run

    with _watchers(flags) as watchers:
        result = start_run(
            given_settings(flags.settings, arguments),
            config=flags.config,
            out=flags.out,
            resume=flags.resume,
            overwrite=flags.overwrite,
            watchers=watchers,
        )
    if result.rank == 0:
        print_result(result)


@contextmanager
def _watchers(flags: Flags) -> Iterator[list["Watcher"]]:
    """The port is taken first, so that a bad one is refused before photos are read or solved."""
    if not flags.viewer:
        if (flags.host, flags.port) != (LOOPBACK, DEFAULT_PORT):
            raise InputError("--host and --port", "are the viewer's", "Pass --viewer too")
        yield []
        return
    from splatkit.viewer.live import watch

    with listen(flags.host, flags.port) as listener:
        yield [partial(watch, listener, flags.host)]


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
