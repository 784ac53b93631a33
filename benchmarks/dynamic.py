"""Clips: what each part of the method gives, the frame rate, and the memory for frames.

    splatkit synth dynamic SCENE
    python benchmarks/dynamic.py ablation SCENE --steps 3000 --out DIR
    python benchmarks/dynamic.py pruning SCENE --steps 3000 --out DIR
    python benchmarks/dynamic.py video VIDEO --out DIR
    python benchmarks/dynamic.py speed DIR/lite
    python benchmarks/dynamic.py fit SCENE --downscale 2 --steps 3000 --out DIR
    python benchmarks/dynamic.py memory --out DIR

Each prints JSON lines, reuses the finished runs that DIR holds, and uses a GPU where there is one.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import splatkit
from splatkit.api.launch import start_run
from splatkit.exporting.paths import at_size
from splatkit.methods.drawing import renderer_for
from splatkit.methods.dynamic.method import GROWTH_END
from splatkit.methods.settings import DynamicSettings
from splatkit.scenes import Scene, load_scene
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.evaluation import evaluate
from splatkit.training.loop import Progress, Trainer
from splatkit.training.reporting import LiveRun

RUNS: dict[str, dict[str, Any]] = {
    "lite": {},
    "neither": {"dynamic": {"prune": 0, "masks": False}},
    "unmasked": {"dynamic": {"masks": False}},
    "unpruned": {"dynamic": {"prune": 0}},
    "lighter": {"dynamic": {"prune": 0.65}},
    "unguided": {"dynamic": {"guided": False}},
    "full": {"dynamic": {"model": "full"}},
    "static": {"method": "splats"},
}
# These are the same run until growth ends, so they go on from one checkpoint.
GROWN_ALIKE = ("lite", "neither", "unmasked", "unpruned", "lighter")
CLOCK = time.perf_counter if torch.cuda.is_available() else time.process_time
PASSES = 8
Draw = Callable[[splatkit.Camera], object]


def trained(options: argparse.Namespace, name: str, **settings: Any) -> splatkit.Gaussians:
    out, grown = options.out / name, options.out / "grown"

    def watcher(live: LiveRun) -> AbstractContextManager[Callable[[Progress], None]]:
        def watch(progress: Progress) -> None:
            is_last = 0 <= GROWTH_END * options.steps - progress.step < Trainer.settle_interval
            if is_last and name in GROWN_ALIKE and not grown.exists():
                live.save()
                shutil.copytree(out, grown)

        return nullcontext(watch)

    if not (out / "metrics.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        if resume := name in GROWN_ALIKE and grown.exists():
            shutil.copytree(grown, out)
            settings["dynamic"] = vars(DynamicSettings()) | settings.get("dynamic", {})
        settings |= {"scene": options.scene, "steps": options.steps, "downscale": options.downscale}
        settings["max_gaussians"] = options.max_gaussians
        started = CLOCK()
        start_run(settings, out=out, resume=resume, watchers=[watcher])
        print(json.dumps({"run": name, "resumed": resume, "seconds": CLOCK() - started}))
    return splatkit.load(out, "auto")


@torch.no_grad()
def frame_ms(draws: dict[str, Draw], cameras: Sequence[splatkit.Camera]) -> dict[str, float]:
    """The best pass of each. They take turns, so that the machine's load weighs on all alike."""
    best = dict.fromkeys(draws, math.inf)
    for name, draw in [*draws.items()] * PASSES:
        started = CLOCK()
        for camera in cameras:
            draw(camera)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best[name] = min(best[name], 1000 * (CLOCK() - started) / len(cameras))
    return best


def scores(model: splatkit.Gaussians, scene: Scene, split: str) -> dict[str, float]:
    """PSNR by frame, and over all pixels of all frames in which something moves."""
    views = [view for view in scene.views if view.split == split]
    errors = []
    for view in views:
        moving = Image.open(scene.path / view.name.replace("images/", "moving/", 1))
        mask = np.array(moving.resize((view.camera.width, view.camera.height))) > 127
        error = (
            renderer_for(model).draw(view.camera).as_bytes() / 255 - view.read().rgb / 255
        ).square()
        errors.append(error[torch.from_numpy(mask)])
    return {
        split: evaluate(model, scene, views, perceptual=False)["psnr"],
        f"{split}_moving": -10 * math.log10(torch.cat(errors).mean()),
    }


def ablation(options: argparse.Namespace) -> None:
    scene = load_scene(options.scene).downscaled(options.downscale)
    cameras = [view.camera for view in scene.split(True)[1]]
    draws: dict[str, Draw] = {}
    for name in options.runs:
        model = trained(options, name, eval=True, **RUNS[name])
        splatkit.save(model, packed := options.out / f"{name}.skz")
        row = scores(model, scene, "test") | scores(model, scene, "val")
        row["skz"] = scores(splatkit.load(packed), scene, "test")["test"]
        draws[name] = partial(splatkit.render, model)
        if name not in ("full", "static"):
            draws[f"{name} player"] = splatkit.Player(model).draw
        facts = {"run": name, "gaussians": len(model), "skz_bytes": packed.stat().st_size}
        facts["bytes"] = (options.out / name / "model.safetensors").stat().st_size
        print(json.dumps(facts | {key: round(x, 2) for key, x in row.items()}), flush=True)
    print(json.dumps({"ms": {name: round(x, 2) for name, x in frame_ms(draws, cameras).items()}}))


def pruning(options: argparse.Namespace) -> None:
    """The default against the same run with neither pruning nor masks, by the same renderers."""
    scene = load_scene(options.scene).downscaled(options.downscale)
    cameras, rows = [view.camera for view in scene.split(True)[1]], []
    for seed in range(options.seeds):
        own = argparse.Namespace(**vars(options) | {"out": options.out / f"seed-{seed}"})
        models = [trained(own, n, eval=True, seed=seed, **RUNS[n]) for n in ("neither", "lite")]
        before, after = (scores(m, scene, "test") | scores(m, scene, "val") for m in models)
        row = {"psnr_before": before["test"], "psnr": after["test"]}
        row |= {f"{name}_loss": before[name] - after[name] for name in before}
        row |= {"gaussians_before": len(models[0]), "gaussians": len(models[1])}
        for name, draws in {
            "player": [splatkit.Player(model).draw for model in models],
            "render": [partial(splatkit.render, model) for model in models],
        }.items():
            slow, fast = frame_ms(dict(zip("ab", draws, strict=True)), cameras).values()
            row |= {f"{name}_ms_before": slow, f"{name}_ms": fast, f"{name}_speedup": slow / fast}
        rows.append(row)
        print(json.dumps({"seed": seed} | {k: round(x, 2) for k, x in row.items()}), flush=True)
    means = {key: round(float(np.mean([row[key] for row in rows])), 2) for key in rows[0]}
    print(json.dumps({"seeds": options.seeds} | means))


def video(options: argparse.Namespace) -> None:
    """One camera's video as a clip and as a still scene, with the same frames held out."""
    for method in ("dynamic", "splats"):
        trained(options, method, eval=True, method=method, capture={"clip": True})
        metrics = json.loads((options.out / method / "metrics.json").read_text())
        shown = "psnr", "ssim", "test_images", "gaussians"
        print(json.dumps({"method": method} | {key: metrics[key] for key in shown}), flush=True)


def fit(options: argparse.Namespace) -> None:
    scene, model = load_scene(options.scene).downscaled(options.downscale), trained(options, "fit")
    psnr = evaluate(model, scene, scene.views, perceptual=False)["psnr"]
    print(json.dumps({"training_psnr": psnr, "gaussians": len(model)}))


def speed(options: argparse.Namespace) -> None:
    """A trained clip whose Gaussians are divided until it has enough, a quarter in each frame."""
    model = splatkit.load(options.run, "auto")
    capture = tomllib.loads((options.run / "config.toml").read_text("utf-8"))["scene"]
    cameras = [view.camera for view in splatkit.load_scene(capture, eval=True).test]
    alive = min(len(model.at_time(camera.time or 0)) for camera in cameras)
    copies = math.ceil(options.gaussians / min(len(model), 4 * alive))
    large = model.map_columns(lambda column: column.repeat_interleave(copies, 0))
    noise = torch.randn(len(large), 3, generator=torch.Generator().manual_seed(0))
    large.means += noise.to(large.device) * large.scales.median(1, keepdim=True).values
    large.log_scales -= math.log(copies) / 2
    for size in [options.size, (7680, 4320)][: 1 + torch.cuda.is_available()]:
        sized = [at_size(camera, *size) for camera in cameras]
        row = {"size": size, "gaussians": len(large), "least_alive": alive * copies}
        draws: dict[str, Draw] = {
            "player_fps": splatkit.Player(large).draw,
            "render_fps": partial(splatkit.render, large),
        }
        row |= {name: 1000 / ms for name, ms in frame_ms(draws, sized).items()}
        print(json.dumps(row), flush=True)


def memory(options: argparse.Namespace) -> None:
    """Each run has a process of its own, and goes through all of the longer clip's frames."""
    size = ["--steps", options.steps, "--downscale", 1, "--max-gaussians", 2000]
    for frames in options.frames:
        scene, run = options.out / f"clip-{frames}", options.out / f"run-{frames}"
        if not scene.exists():
            generate_clip(scene, views=4, frames=frames, width=options.width)
        if not (run / "metrics.json").exists():
            words = [sys.executable, "-m", "splatkit", "train", "--scene", scene, "--out", run]
            subprocess.run([*map(str, words + size)], check=True, stdout=sys.stderr)
        peak = json.loads((run / "metrics.json").read_text())["peak_memory_bytes"]
        decoded = sum(view.nbytes for view in load_scene(scene).views)
        print(json.dumps({"frames": frames, "decoded_bytes": decoded, "peak_memory_bytes": peak}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for function in (ablation, pruning, video, fit, speed, memory):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function in (ablation, pruning, video, fit):
            command.add_argument("scene", type=Path)
            command.add_argument("--steps", type=int, default=3000)
            command.add_argument("--downscale", type=float, default=1)
            command.add_argument("--max-gaussians", type=int, default=10_000_000)
        if function is not speed:
            command.add_argument("--out", type=Path, required=True)
    command = commands.choices["speed"]
    command.add_argument("run", type=Path)
    command.add_argument("--gaussians", type=int, default=600_000)
    command.add_argument("--size", type=int, nargs=2, default=(1352, 1014))
    command = commands.choices["memory"]
    command.add_argument("--frames", type=int, nargs="+", default=(40, 400))
    command.add_argument("--steps", type=int, default=2000)
    command.add_argument("--width", type=int, default=160)
    commands.choices["ablation"].add_argument("--runs", nargs="+", choices=RUNS, default=[*RUNS])
    commands.choices["pruning"].add_argument("--seeds", type=int, default=3)
    commands.choices["video"].set_defaults(steps=0, downscale=0, max_gaussians=0)  # As `train`.
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
