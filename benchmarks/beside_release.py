"""The default recipe beside another version's: scores, and the CPU time to reach its score.

    python benchmarks/beside_release.py CAPTURE:DOWNSCALE ... --beside PYTHON --runs FOLDER

Each run is a whole `splatkit train --eval` on one thread, from its imports to its scores. The time
to the other version's score at `--steps` is interpolated between two lengths of ours. Its model is
drawn through a vignette fitted to the training photos, where that scores higher. Runs that FOLDER
holds are not repeated, so empty FOLDER/this after a change.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

import splatkit
from splatkit.core.vignette import Vignette, relative_focal
from splatkit.methods.drawing import renderer_for
from splatkit.scenes import Scene
from splatkit.scenes.scene import world_camera
from splatkit.training.evaluation import evaluate

_LONGER = 1.4
_RUNGS = 4
_VIGNETTE_PHOTOS = 24


class Result(NamedTuple):
    seconds: float
    psnr: float
    ply_psnr: float


def train(python: str, capture: Path, folder: Path, **flags: float) -> Result:
    """Runs of another Python than this one get a vignette."""
    out = folder / "-".join([capture.name, *(f"{name}{value:g}" for name, value in flags.items())])
    record = out / "result.json"
    if not record.exists():
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        command = [python, "-m", "splatkit", "train", "--scene", str(capture), "--out", str(out)]
        command += ["--eval", "--overwrite", "--device", "cpu", *words]
        folder.mkdir(parents=True, exist_ok=True)
        before, environment = os.times(), os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        metrics = json.loads((out / "metrics.json").read_text())
        psnr = plain = metrics["psnr"]
        if folder.name == "other":
            scene = splatkit.load_scene(capture, downscale=flags["downscale"], eval=True)
            psnr = max(psnr, with_vignette(splatkit.load(out), scene))
        record.write_text(json.dumps([seconds, psnr, metrics.get("ply_psnr") or plain]))
    return Result(*json.loads(record.read_text()))


@torch.no_grad()
def with_vignette(model: splatkit.Gaussians, scene: Scene) -> float:
    """The held-out PSNR through the vignette that fits the training photos best."""
    (views, held_out), renderer = scene.split(True), renderer_for(model)
    terms, errors = [], []
    for view in views[:: max(1, len(views) // _VIGNETTE_PHOTOS)]:
        drawn, size = renderer.draw(world_camera(scene, view)).rgb, view.camera
        shapes = [Vignette(1, *one).gains(size.width, size.height) for one in ((1, 0), (0, 1))]
        terms.append(torch.stack([(drawn * shape.log()).flatten() for shape in shapes], 1))
        errors.append((view.read().over(torch.zeros(3)) - drawn).flatten())
    fit = torch.linalg.lstsq(torch.cat(terms), torch.cat(errors)[:, None]).solution[:, 0]
    lens = Vignette(relative_focal(size.K, size.width, size.height), *fit.tolist())
    return evaluate(model, scene, held_out, perceptual=False, vignettes=[lens])["psnr"]


def seconds_to(psnr: float, capture: Path, folder: Path, steps: int, downscale: float) -> str:
    """Shortens or lengthens the run until two lengths lie on both sides of `psnr`."""
    results = []
    for _ in range(_RUNGS):
        results.append(train(sys.executable, capture, folder, downscale=downscale, steps=steps))
        if len({result.psnr >= psnr for result in results}) == 2:
            seconds, scores, _ = zip(*sorted(results[-2:], key=lambda r: r.psnr), strict=True)
            return f"{np.interp(psnr, scores, seconds):.1f}"
        steps = round(steps / _LONGER if results[-1].psnr >= psnr else steps * _LONGER)
    return f"{'under' if results[-1].psnr >= psnr else 'over'} {results[-1].seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("captures", nargs="+", metavar="CAPTURE:DOWNSCALE")
    parser.add_argument("--beside", metavar="PYTHON", required=True)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, help="of the runs at default lengths")
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    this, other = (options.runs.absolute() / name for name in ("this", "other"))
    print("| Capture | Other | This | ply_psnr | Other, long | Its CPU s | Ours to that |")
    print("|---" * 7 + "|")
    for word in options.captures:
        path, _, factor = word.rpartition(":")
        capture, downscale = Path(path).absolute(), float(factor)
        theirs, ours = (
            [train(python, capture, folder, downscale=downscale, seed=seed) for seed in seeds]
            for python, folder in ((options.beside, other), (sys.executable, this))
            for seeds in [range(options.seeds)]
        )
        long = train(options.beside, capture, other, downscale=downscale, steps=options.steps)
        scores = (
            fmean(result.psnr for result in theirs),
            fmean(result.psnr for result in ours),
            fmean(result.ply_psnr for result in ours),
            long.psnr,
        )
        seconds = seconds_to(long.psnr, capture, this, round(0.3 * options.steps), downscale)
        cells = capture.name, *(f"{score:.2f}" for score in scores), f"{long.seconds:.1f}", seconds
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
