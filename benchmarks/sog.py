"""The CPU time, size and loss of a SOG, by this splatkit and by others. One JSON object a line.

    python benchmarks/sog.py file MODEL.ply --scene SCENE --beside OTHER/.venv/bin/python
    python benchmarks/sog.py chunks --rows 131072 --sh-degree 0

`file` writes MODEL from Python and by the whole command, each in a new process. Whoever wrote a
file, this splatkit scores it: against renders of MODEL from the scene's held-out cameras, and
against their photos. `chunks` writes and reads the chunks of a streamed scene.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import splatkit
from splatkit.core.geometry import morton_order
from splatkit.core.images import psnr
from splatkit.formats.sog.writer import write_sog_chunk
from splatkit.raster.checks import sample_model
from splatkit.raster.render import render_view

FROM_PYTHON = """
import pathlib, sys, time
from splatkit.formats import read_model, write_sog
model, began = read_model(pathlib.Path(sys.argv[1])), time.process_time()
write_sog(model, pathlib.Path(sys.argv[2]))
print(time.process_time() - began)
"""


def run(*words: object, folder: Path) -> tuple[str, float]:
    """What a program printed, and its CPU seconds. In `folder`, it imports its own splatkit."""
    began = sum(os.times()[2:4])
    done = subprocess.run([*map(str, words)], cwd=folder, capture_output=True, check=True)
    return done.stdout.decode(), sum(os.times()[2:4]) - began


def file(options: argparse.Namespace, folder: Path) -> None:
    source, path = options.model.resolve(), folder / "model.sog"
    model = splatkit.load(source)
    scene = splatkit.load_scene(options.scene, downscale=options.downscale, eval=True)
    for python in (*options.beside, Path(sys.executable)):
        python = python.absolute()
        command = run(python, "-m", "splatkit", "export", source, path, folder=folder)[1]
        writing = float(run(python, "-c", FROM_PYTHON, source, path, folder=folder)[0])
        written, errors = splatkit.load(path), []
        for view in scene.test:
            old, new = (render_view(m, view.camera).rgb.clamp(0, 1) for m in (model, written))
            errors.append(psnr((old - new).square().mean().item()))
        row = {"python": str(python), "write_sog_seconds": writing, "command_seconds": command}
        row |= {"bytes": path.stat().st_size, "psnr_on_renders": sum(errors) / len(errors)}
        print(
            json.dumps(
                row | {"psnr_on_photos": splatkit.evaluate(written, scene, lpips=False).psnr}
            )
        )


def chunks(options: argparse.Namespace, folder: Path) -> None:
    model = sample_model(options.rows, options.sh_degree)
    model = model[morton_order(model.means)]
    row = {"rows": len(model), "bytes": write_sog_chunk(model, folder)}
    for name, work in (
        ("write", lambda: write_sog_chunk(model, folder)),
        ("read", lambda: splatkit.load(folder / "meta.json")),
    ):
        began = time.process_time()
        for _ in range(options.repeats):
            work()
        seconds = (time.process_time() - began) / options.repeats
        row[f"{name}_seconds_per_million"] = seconds / len(model) * 1e6
    print(json.dumps(row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("file")
    command.set_defaults(function=file)
    command.add_argument("model", type=Path)
    command.add_argument("--scene", type=Path, required=True)
    command.add_argument("--downscale", type=float, default=1)
    command.add_argument("--beside", type=Path, nargs="+", default=[], metavar="PYTHON")
    command = commands.add_parser("chunks")
    command.set_defaults(function=chunks)
    for flag, default in (("--rows", 1 << 17), ("--sh-degree", 0), ("--repeats", 4)):
        command.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        options.function(options, Path(folder))


if __name__ == "__main__":
    main()
