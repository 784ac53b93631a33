"""What a capture's place, unit, exposure and pose errors cost, and what the options win back.

python benchmarks/flaws.py [--steps 1500] [--seeds 3] [--only exposure poses place]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import splatkit
from splatkit.scenes.synth import generate_scene

PLACES = [{"shift": (5e6, 5e6, 0)}, {"scale": 1e3}, {"scale": 1e-3}]
FLAWS = {
    "exposure": ({"exposure_stops": 1.0}, {"exposure": True}),
    "poses": ({"pose_noise_degrees": 0.3}, {"refine_poses": True}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--views", type=int, help="by default those of splatkit synth")
    parser.add_argument("--seeds", type=int, default=1, help="each score is the mean of so many")
    parser.add_argument("--only", nargs="+", default=["place", *FLAWS], choices=["place", *FLAWS])
    flags = parser.parse_args()

    def score(scene: Path, splats: dict, seed: int) -> float:
        run = scene.with_name("run")
        settings = {"eval": True, "steps": flags.steps, "splats": splats, "seed": seed}
        splatkit.train(scene, out=run, overwrite=True, downscale=1, **settings)
        return json.loads((run / "metrics.json").read_text())["psnr"]

    def scores(flaw: dict, *options: dict) -> list[float]:
        with tempfile.TemporaryDirectory() as scratch:
            scene = Path(scratch, "scene")
            generate_scene("object", scene, views=flags.views, width=flags.width, **flaw)
            runs = [[score(scene, o, seed) for seed in range(flags.seeds)] for o in ({}, *options)]
        if flags.seeds > 1:
            print("  by seed:", [[round(psnr, 2) for psnr in each] for each in runs])
        return list(map(statistics.fmean, runs))

    (clean,) = scores({})
    print(f"clean: {clean:.2f} dB", flush=True)
    for place in PLACES if "place" in flags.only else ():
        print(f"{place}: {scores(place)[0]:.2f} dB", flush=True)
    for name in sorted(FLAWS.keys() & set(flags.only)):
        flawed, mended = scores(*FLAWS[name])
        share = (mended - flawed) / (clean - flawed)
        print(
            f"{name}: {flawed:.2f} dB, with its option {mended:.2f}: {share:.0%} won back",
            flush=True,
        )


if __name__ == "__main__":
    main()
