"""An elastic model at each size, beside pruning and beside training at that count.

    python benchmarks/elastic.py quality SCENE --downscale 4 --steps 2000 --out DIR > a.jsonl
    python benchmarks/elastic.py plot PLOT.svg a.jsonl b.jsonl
    python benchmarks/elastic.py million DIR/elastic

`quality` reuses the finished runs that DIR holds. Each command uses a GPU where there is one.
"""

import argparse
import dataclasses
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import splatkit
from splatkit.compress.pruning import prune
from splatkit.core import elastic
from splatkit.exporting.views import evenly

PERCENTS = (1, 2, 5, 10, 15, 20, 50, 100)
SERIES = {"elastic": "Elastic", "direct": "Trained at that count", "pruned": "Pruned"}
PRUNING_CAMERAS = 128


def seconds_of(work: Callable[[], object], clock: Callable[[], float], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = clock()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(clock() - started)
    return statistics.median(times)


def quality(options: argparse.Namespace) -> None:
    scene = splatkit.load_scene(options.scene, downscale=options.downscale, eval=True)
    cameras = evenly([view.camera for view in scene.train], PRUNING_CAMERAS)
    shown = [view.camera for view in scene.test]
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    facts: dict[str, Any] = {"scene": options.scene.name}

    def trained(name: str, **settings: Any) -> splatkit.Gaussians:
        folder, started = options.out / name, clock()
        if not (folder / "metrics.json").exists():
            settings |= {"downscale": options.downscale, "steps": options.steps}
            settings.setdefault("max_gaussians", options.max_gaussians)
            splatkit.train(options.scene, out=folder, eval=True, overwrite=True, **settings)
            facts[f"{name}_seconds"] = clock() - started
        return splatkit.load(folder, "auto")

    def psnr(model: splatkit.Gaussians) -> float:
        return round(splatkit.evaluate(model, scene, lpips=False).psnr, 3)

    @torch.no_grad()
    def frame_ms(model: splatkit.Gaussians) -> float:
        return 1000 * seconds_of(lambda: splatkit.render(model, shown), clock, 3) / len(shown)

    ordinary, model = trained("ordinary"), trained("elastic", method="elastic")
    counts = np.geomspace(0.01, 1, options.sweep) * len(model)
    sweep = [psnr(model.at(round(count))) for count in counts]
    least_gain = min(after - before for before, after in itertools.pairwise(sweep))
    print(json.dumps(facts | {"sweep": sweep, "least_gain": least_gain}), flush=True)
    for percent in PERCENTS:
        subset = model.at(percent / 100)
        count = len(subset)
        direct = trained(f"direct-{count}", max_gaussians=count) if percent < 100 else ordinary
        row = {"scene": options.scene.name, "percent": percent, "gaussians": count}
        row |= {"elastic": psnr(subset), "direct": psnr(direct), "direct_gaussians": len(direct)}
        row |= {"pruned": psnr(prune(elastic.ordinary(model), cameras, count))}
        row |= {"bytes": sum(c.nbytes for c in subset.columns().values()), "ms": frame_ms(subset)}
        print(json.dumps(row), flush=True)


def plot(options: argparse.Namespace) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "splatkit"})
    figure = Figure((4 * len(options.results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(options.results), squeeze=False)[0]
    for axes, path in zip(panels, options.results, strict=True):
        first, *rows = map(json.loads, path.read_text().splitlines())
        for key, label in SERIES.items():
            axes.plot(PERCENTS, [row[key] for row in rows], "o-", label=label, markersize=3)
        axes.set(title=first["scene"], xscale="log", xlabel="Kept, %", ylabel="Held-out PSNR, dB")
        axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], map(str, ticks))
        axes.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(options.plot, metadata={"Date": None, "Creator": None})


def million(options: argparse.Namespace) -> None:
    """Copies of a trained model side by side, with their rankings interleaved."""
    model = splatkit.load(options.model, "auto")
    copies = math.ceil(options.gaussians / len(model))
    large = model.map_columns(lambda column: column.repeat_interleave(copies, 0))
    copy = torch.arange(len(large), device=large.device) % copies
    large.means[:, 0] += copy * 4 * model.means[:, 0].std()
    large.extras[elastic.RANK] = (large.extras[elastic.RANK] * copies + copy).int()
    levels = elastic.level_tensors(model)
    shared = {name: model.shared[name].repeat_interleave(copies, 0) for name in levels}
    shared[elastic.TOTAL] = copies * model.shared[elastic.TOTAL]
    large = dataclasses.replace(large, shared=model.shared | shared)
    for share in (0.01, 0.1, 0.5, 1.0):
        seconds = seconds_of(lambda share=share: large.at(share), time.perf_counter)  # type: ignore[misc]
        print(f"model.at({share}): {seconds / len(large) * 1e6:.3f} s per million")
    # Copies would compress better than real rows, so .skz is measured on the model itself.
    with tempfile.TemporaryDirectory() as scratch:
        for whole, suffix in (large, ".safetensors"), (model, ".skz"):
            sizes = []
            for each in (whole, elastic.ordinary(whole)):
                splatkit.save(each, path := Path(scratch, f"model{suffix}"))
                sizes.append(path.stat().st_size)
            print(f"{suffix}, {len(whole):,} Gaussians: {sizes[0]:,} bytes against {sizes[1]:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for function, name in (quality, "scene"), (plot, "plot"), (million, "model"):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument(name, type=Path)
    commands.choices["plot"].add_argument("results", type=Path, nargs="+")
    commands.choices["million"].add_argument("--gaussians", type=int, default=1_000_000)
    command = commands.choices["quality"]
    command.add_argument("--max-gaussians", type=int, default=10_000_000)
    command.add_argument("--downscale", type=float, default=1)
    command.add_argument("--steps", type=int, default=7000)
    command.add_argument("--sweep", type=int, default=41, help="sizes checked for a fall")
    command.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
