"""From bare photos or a video to the first training step: CPU time, photos placed, and PSNR.

    python benchmarks/solving.py CAPTURE [CAPTURE ...] [--beside PYTHON] [--steps 1500]

Each capture is solved into an empty cache by `splatkit train --steps 1`, whose CPU time counts
with all its threads. `--beside` names the Python of another version, which then does the same.
The PSNR is this version's for both, trained on each one's solve, so that only the cameras differ.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import splatkit


def solve(python: str, capture: Path, folder: Path) -> float:
    """Leaves the solve in folder/solve.colmap, and returns the CPU seconds to the first step."""
    environment = os.environ | {"SPLATKIT_CACHE": str(folder / "cache")}

    def run(*words: object) -> None:
        command = [python, "-m", "splatkit", *map(str, words)]
        subprocess.run(command, env=environment, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    before = os.times()
    run("train", "--scene", capture, "--out", folder / "first", "--steps", 1, "--device", "cpu")
    after = os.times()
    run("export", capture, folder / "solve.colmap")
    return sum(after[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("captures", nargs="+", type=Path)
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--width", type=int, default=250, help="The longer side to train at.")
    arguments = parser.parse_args()
    pythons = {"this": sys.executable} | ({"other": arguments.beside} if arguments.beside else {})
    print("| Capture | Version | CPU s | Placed | PSNR |\n|---|---|---|---|---|")
    for capture in arguments.captures:
        for version, python in pythons.items():
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                seconds = solve(python, capture.absolute(), folder)
                camera = splatkit.load_scene(posed := folder / "solve.colmap").views[0].camera
                downscale = max(1, max(camera.width, camera.height) / arguments.width)
                scene = splatkit.load_scene(posed, downscale=downscale, eval=True)
                model = splatkit.train(scene, out=folder / "run", steps=arguments.steps)
                psnr = splatkit.evaluate(model, scene, lpips=False).psnr
            cells = capture.name, version, f"{seconds:.0f}", len(scene.views), f"{psnr:.2f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
