"""Size against quality. Every figure is what `splatkit export --json` measures on its file.

    python benchmarks/compression.py sizes MODEL SCENE --photos 1MB --no-photos 2MB --formats spz
    python benchmarks/compression.py speed MODEL SCENE OTHER_PYTHON [--with-photos] [--split 8]
    python benchmarks/compression.py plot RESULTS.jsonl PLOT.svg
    python benchmarks/compression.py decode FILE.skz
    python benchmarks/compression.py smoothness SCENE --downscale 4 --steps 3000 --weights 0 0.3

`sizes` and `smoothness` print one JSON object for each file, and use a GPU where there is one.
`speed` times the whole command on one thread, in another version and then in this at the same size.
"""

import argparse
import contextlib
import io
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import splatkit
from splatkit.cli.main import main as splatkit_main
from splatkit.core.geometry import quaternion_to_matrix

SERIES = {True: ".skz, with photos", False: ".skz, no photos"}


def run(*words: object) -> dict[str, Any]:
    started, output = time.process_time(), io.StringIO()
    with contextlib.redirect_stdout(output):
        if status := splatkit_main([*map(str, words), "--json"]):
            raise SystemExit(status)
    return json.loads(output.getvalue()) | {"cpu_seconds": time.process_time() - started}


def sizes(options: argparse.Namespace) -> None:
    scene = ["--scene", options.scene]
    scene += ["--downscale", options.downscale] if options.downscale else []
    # A run folder would bring its photos along.
    bare = options.model / "scene.ply" if options.model.is_dir() else options.model
    jobs = [(SERIES[True], f"photos-{size}.skz", size, True) for size in options.photos]
    jobs += [(SERIES[False], f"no-photos-{size}.skz", size, False) for size in options.no_photos]
    jobs += [(f".{suffix}", f"model.{suffix}", "default", False) for suffix in options.formats]
    for series, name, size, with_photos in jobs:
        flags = [] if size == "default" else ["--size", size]
        if name.endswith(".skz") and options.steps is not None:
            flags += ["--steps", options.steps]
        path, rows = options.out / name, []
        for seed in range(options.seeds):
            with (
                patch("splatkit.compress.contribution._SEED", seed),
                patch("splatkit.exporting.tuning._SEED", seed),
            ):
                if with_photos:
                    rows.append(run("export", options.model, path, *scene, *flags))
                else:
                    rows.append(run("export", bare, path, *flags) | scores_of(path, scene))
        kept = ("bytes", "ratio", "gaussians", "psnr", "psnr_before", "ssim", "seconds")
        row = {
            key: rows[0][key] and statistics.mean(each[key] for each in rows)
            for key in (*kept, "cpu_seconds")
        }
        row["psnr_by_seed"] = [each["psnr"] for each in rows]
        print(json.dumps({"series": series, "size": size, **row}), flush=True)


def scores_of(path: Path, scene: list[object]) -> dict[str, float]:
    scores = run("eval", path, *scene, "--no-lpips")
    return {"psnr": scores["psnr"], "ssim": scores["ssim"]}


def speed(options: argparse.Namespace) -> None:
    model, scene = options.model.absolute(), ["--scene", options.scene.absolute()]
    if options.split > 1:
        model = options.out / "split.ply"
        splatkit.save(split(splatkit.load(options.model), options.split), model)
    flags = [
        *scene * options.with_photos,
        *["--steps", options.steps] * (options.steps is not None),
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    size, first = options.size, None
    for version, python in ("other", options.python.absolute()), ("this", sys.executable):
        path, started = options.out / f"{version}.skz", children_seconds()
        words = [python, "-m", "splatkit", "export", model, path, *flags]
        words += ["--size", size] if size else []
        subprocess.run(
            [*map(str, words)], env=environment, cwd=options.out, check=True, capture_output=True
        )
        seconds, stored = children_seconds() - started, path.stat().st_size
        size, first = f"{stored}B", first or seconds
        row = {"version": version, "cpu_seconds": seconds, "of_other": seconds / first}
        print(json.dumps(row | {"bytes": stored} | scores_of(path, scene)), flush=True)


def children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def split(model: splatkit.Gaussians, parts: int) -> splatkit.Gaussians:
    """A larger model of the same scene: each Gaussian as smaller ones, at random within it."""
    model = model[torch.arange(len(model)).repeat(parts)]
    offsets = torch.randn(len(model), 3, 1, generator=torch.Generator().manual_seed(0))
    axes = quaternion_to_matrix(model.quaternions) * model.scales[:, None]
    model.means += 0.7 * (axes @ offsets)[..., 0]
    model.log_scales -= math.log(parts) / 3
    return model


def plot(options: argparse.Namespace) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    rows.sort(key=lambda row: row["bytes"])
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "splatkit"})
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="MB", ylabel="Held-out PSNR, dB")
    for series in dict.fromkeys(row["series"] for row in rows):
        points = [(row["bytes"] / 1e6, row["psnr"]) for row in rows if row["series"] == series]
        style = "o-" if series in SERIES.values() else "s"
        axes.plot(*zip(*points, strict=True), style, label=series)
    if before := next((row["psnr_before"] for row in rows if row["psnr_before"]), None):
        axes.axhline(before, color="grey", linestyle="--", label="uncompressed")
    low, high = axes.get_xlim()
    ticks = [m * 10.0**e for e in range(-3, 4) for m in (1, 2, 5) if low <= m * 10.0**e <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(options.plot, metadata={"Date": None, "Creator": None})


def decode(options: argparse.Namespace) -> None:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        count = len(splatkit.load(options.file))
        times.append(time.perf_counter() - started)
    seconds = statistics.median(times)
    print(f"{count:,} Gaussians in {seconds:.2f} s: {seconds / count * 1e6:.2f} s per million")


def smoothness(options: argparse.Namespace) -> None:
    settings = {"eval": True, "downscale": options.downscale or 1, "steps": options.steps}
    for weight in options.weights:
        folder, started = options.out / f"smoothness-{weight}", time.process_time()
        splats = {"smoothness": weight}
        splatkit.train(options.scene, out=folder, overwrite=True, splats=splats, **settings)
        row = {"smoothness": weight, "train_cpu_seconds": time.process_time() - started}
        row["train_seconds"] = json.loads((folder / "metrics.json").read_text())["train_seconds"]
        facts = run("export", folder, folder / "scene.sog")
        row |= {key: facts[key] for key in ("gaussians", "bytes", "psnr_before", "psnr")}
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    paths = {sizes: "model scene", plot: "results plot", decode: "file", smoothness: "scene"}
    paths[speed] = "model scene python"
    for function, names in paths.items():
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function, out=None)
        for name in names.split():
            command.add_argument(name, type=Path)
        if function in (sizes, smoothness):
            command.add_argument("--downscale", type=float, default=0)
        if function in (sizes, smoothness, speed):
            command.add_argument("--steps", type=int, default=0 if function is smoothness else None)
            command.add_argument("--out", type=Path, help="keep the files in this folder")
    for flag in ("--photos", "--no-photos"):
        commands.choices["sizes"].add_argument(flag, nargs="+", default=[], metavar="SIZE|default")
    commands.choices["sizes"].add_argument("--formats", nargs="+", default=[], metavar="SUFFIX")
    commands.choices["sizes"].add_argument("--seeds", type=int, default=1, help="take the mean")
    commands.choices["speed"].add_argument("--with-photos", action="store_true")
    commands.choices["speed"].add_argument("--size", help="by default, the other version's choice")
    commands.choices["speed"].add_argument("--split", type=int, default=1, metavar="PARTS")
    commands.choices["smoothness"].add_argument(
        "--weights", nargs="+", type=float, default=[0, 0.3]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.out = (options.out or Path(scratch)).absolute()
        options.function(options)


if __name__ == "__main__":
    main()
