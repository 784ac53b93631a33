"""splatkit demo"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splatkit.cli.parsing import parse
from splatkit.cli.train import print_result
from splatkit.core.errors import InputError, log
from splatkit.core.terminal import printable


@dataclass(frozen=True)
class Flags:
    """Generate a scene, train it, and say how to look at it."""

    out: Path | None = None
    """The run folder; the photos go into its folder `scene`. By default runs/demo."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    steps: int | None = None
    """By default those of the preset `demo`."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "demo", arguments)
    from splatkit.api.launch import start_run
    from splatkit.kernels.backend import backend_for, choose_device
    from splatkit.scenes.synth import generate_scene
    from splatkit.training.run_folder import RunFolder, default_folder

    folder = RunFolder(flags.out or default_folder("demo"))
    if folder.existing_files():
        raise InputError(folder.path, "already holds a run", "Pass another --out")
    backend_for(choose_device(flags.device))
    scene = folder.path / "scene"
    log.info(f"Ray tracing a still life into {scene}")
    generate_scene("object", scene)
    settings: dict[str, object] = {"scene": scene, "device": flags.device}
    if flags.steps is not None:
        settings["steps"] = flags.steps
    result = start_run(settings, config="demo", out=folder.path)
    print(printable(f"{folder.preview} shows a view that it did not train on."))
    print_result(result)
