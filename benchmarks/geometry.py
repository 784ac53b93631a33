"""What stereo seeds, the sky and the clearing of floaters give, in scores and in true shape.

    python benchmarks/geometry.py ../shared/data/caliterra --survey
    python benchmarks/geometry.py ../shared/data/lund_street --steps 800 --width 300
    python benchmarks/geometry.py ../shared/data/fern --steps 3000 7000 --rows default

Row `off` has all three turned off, and no depth maps. Row `uncorrected` has them, and no photo
corrections. With --survey, every fifth solved point is kept out of the run, and these are measured,
in shares of the flight height:

- hanging: how much of a 90° picture, straight down from twice the flight height, is covered by what
  lies above half of the flight height.
- spill: from four times that height, the model's area on ground that lies a twentieth of the flight
  height outside every photo, over the area that the photos show.
- height: the error of the height map at the points kept out, with no ceiling below the cameras.
"""

import argparse
import json
import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import binary_dilation

import splatkit
from splatkit.core.images import write_png
from splatkit.exporting.geotiff import map_frame
from splatkit.exporting.maps import write_map
from splatkit.exporting.options import MapOptions
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.methods.settings import WITHOUT_CORRECTIONS
from splatkit.scenes import Scene
from splatkit.scenes.stereo.partners import to_picture

OFF = {"stereo_seeds": 0, "find_sky": False, "clear_floaters": False}
ROWS = {"off": OFF, "uncorrected": WITHOUT_CORRECTIONS, "default": {}}
SIDE = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("captures", nargs="+", type=Path)
    parser.add_argument("--steps", nargs="+", type=int, default=[0], help="0: the run's own choice")
    parser.add_argument("--width", type=int, default=300, help="of the photos' longer side")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=["off", "default"])
    parser.add_argument("--survey", action="store_true")
    parser.add_argument("--pictures", type=Path, help="a folder for a survey's views from above")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    logging.getLogger("splatkit").setLevel(logging.ERROR)
    for capture in options.captures:
        for row in options.rows:
            scene = splatkit.load_scene(
                capture, eval=True, capture={"depths": "off"} if row == "off" else {}
            )
            camera = scene.views[0].camera
            scene = scene.downscaled(max(1, max(camera.width, camera.height) / options.width))
            for steps in options.steps:
                print(f"{capture.name}, {row}: {measured(scene, row, steps, options)}", flush=True)


def measured(scene: Scene, row: str, steps: int, options: argparse.Namespace) -> str:
    checks = scene.points[::5].double().numpy() + scene.offset
    if options.survey:
        kept = torch.arange(len(scene.points)) % 5 > 0
        scene = replace(scene, points=scene.points[kept], colors=scene.colors[kept])
    with tempfile.TemporaryDirectory() as folder:
        splats = ROWS[row]
        run = Path(folder, "run")
        model = splatkit.train(scene, out=run, steps=steps, splats=splats, device=options.device)
        metrics = json.loads((run / "metrics.json").read_text())
        text = (
            f"{metrics['steps']} steps, {len(model):,} Gaussians, {metrics['psnr']:.2f} dB, "
            f"SSIM {metrics['ssim']:.3f}, fitted {metrics['fitted_psnr']:.2f}"
        )
        if options.survey:
            picture = options.pictures and options.pictures / f"{scene.path.name}-{row}.png"
            text += surveyed(renderer_for(model), scene, checks, Path(folder, "map.tif"), picture)
    return text


def surveyed(
    model: Renderer, scene: Scene, checks: np.ndarray, path: Path, picture: Path | None
) -> str:
    cameras = [view.camera for view in scene.train]
    frame = map_frame(scene.georeference, model.framing(cameras), cameras, MapOptions())
    places = frame.placed(np.array([camera.position.tolist() for camera in cameras]))
    ground = np.append(places[:, :2].mean(0), np.median(frame.placed(checks)[:, 2]))
    flight = np.median(places[:, 2]) - ground[2]

    def from_above(heights: float) -> splatkit.Camera:
        eye = frame.to_model @ [*ground[:2], ground[2] + heights * flight, 1]
        turn = np.diag([1.0, -1, -1]) @ frame.axes
        lens = [[SIDE / 2, 0, SIDE / 2], [0, SIDE / 2, SIDE / 2], [0, 0, 1]]
        return splatkit.Camera(np.column_stack([turn, -turn @ eye[:3]]), lens, SIDE, SIDE)

    hanging = model.draw(from_above(2).replace(far=1.5 * flight / frame.scale)).alpha.mean()
    whole = model.draw(from_above(4))
    south, east = (np.indices((SIDE, SIDE)).reshape(2, -1) + 0.5 - SIDE / 2) * 8 * flight / SIDE
    level = np.stack([ground[0] + east, ground[1] - south, 0 * east + ground[2], 0 * east + 1])
    is_shown = np.zeros(SIDE * SIDE, bool)
    for x, y, z in (matrix @ frame.to_model @ level for matrix in to_picture(cameras)):
        is_shown |= np.maximum(abs(x), abs(y)) < z
    is_near = binary_dilation(is_shown.reshape(SIDE, SIDE), iterations=math.ceil(SIDE / 8 / 20))
    spill = whole.alpha.cpu().numpy()[~is_near].sum() / is_shown.sum()
    if picture:
        picture.parent.mkdir(parents=True, exist_ok=True)
        write_png(picture, torch.cat([model.draw(from_above(2)).as_bytes(), whole.as_bytes()], 1))

    chosen = MapOptions(heights=True, floor=ground[2] - flight, ceiling=ground[2] + flight)
    error = write_map(path, model, cameras, scene.georeference, chosen, checks)["height_error"]
    return (
        f"; hanging {hanging:.2%}, spill {spill:.1%}, height {error['median'] / flight:.2%} in the "
        f"median and {error['90%'] / flight:.2%} at nine in ten of {error['points']:,} points"
    )


if __name__ == "__main__":
    main()
