"""Check the cameras that a capture loads with: do features triangulated with them reproject?

    python benchmarks/reprojection.py SCENE [SCENE ...] [--disturb DEGREES]

Exits with 1 if a scene's median error is above the limit. `--disturb` turns every camera by that
angle first, to show what wrong cameras score.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from splatkit import View, load_scene
from splatkit.scenes.sfm import triangulate

LIMIT_PIXELS = 1.5


def disturbed(view: View, degrees: float, random: np.random.Generator) -> View:
    axis, turn = random.normal(size=3), np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), True).as_matrix()
    pose = turn @ view.camera.world_to_camera.numpy()
    return replace(view, camera=view.camera.replace(world_to_camera=pose))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--disturb", type=float, default=0.0, metavar="DEGREES")
    arguments = parser.parse_args()
    print("| Scene | Layout | Photos | Points | Median px | 90% px | CPU s |")
    print("|---" * 7 + "|")
    passed = True
    for path in arguments.scenes:
        started, random = time.process_time(), np.random.default_rng(0)
        scene = load_scene(path)
        views = scene.views
        if arguments.disturb:
            views = [disturbed(view, arguments.disturb, random) for view in views]
        errors = triangulate(views)[2]
        median, most = np.percentile(errors, [50, 90]) if len(errors) else (np.inf, np.inf)
        passed &= bool(median <= LIMIT_PIXELS)
        print(
            f"| {path.name} | {scene.layout} | {len(views)} | {len(errors):,} | {median:.2f} "
            f"| {most:.2f} | {time.process_time() - started:.0f} |",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
