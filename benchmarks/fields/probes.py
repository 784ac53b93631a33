"""File size against PSNR, for plain hash grids and for learned probes on the same levels."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import splatkit
from benchmarks.fields.clock import best_seconds, now
from splatkit.api.launch import start_run
from splatkit.fields.settings import GridSettings
from splatkit.fitting.run import fit
from splatkit.fitting.settings import FitSettings


def _plain(*log2_rows):
    return [{"kind": "hash", "log2_rows": rows} for rows in log2_rows]


def _probed(*sizes):
    return [{"kind": "probes", "log2_rows": rows, "log2_slots": slots} for rows, slots in sizes]


def image(bench):
    photo = min((bench.data / "bonsai" / "images").iterdir())

    def train(grid, out):
        grid = GridSettings(features=2, resolution=800, **grid)
        steps, batch = bench.size((10, 2**10), (500, 2**14), (10_000, 2**18))
        started = now(bench.device)
        fit(
            "image",
            photo,
            out,
            FitSettings(steps, batch=batch, grid=grid, device=str(bench.device)),
            True,
        )
        return now(bench.device) - started

    pixels = torch.cartesian_prod(torch.arange(533), torch.arange(800)).flip(1).to(bench.device)
    points = (pixels[:: bench.size(100, 1, 1)] + 0.5) / 800
    grids = _plain(12, 14, 16) + _probed((8, 14), (10, 16))
    return _compare(bench, "image", grids, train, lambda model: model.field(points))


def lego(bench):
    def train(grid, out):
        moments = []

        @contextmanager
        def stopwatch(_):
            moments.append(now(bench.device))
            yield lambda progress: None
            moments.append(now(bench.device))

        size = bench.size({"steps": 4}, {"steps": 1200, "downscale": 2}, {"steps": 20_000})
        settings = {"scene": bench.data / "lego", "method": "nerf", "eval": True, **size}
        settings |= {"device": str(bench.device), "nerf": {"grid": {"features": 2, **grid}}}
        start_run(settings, out=out, overwrite=True, watchers=[stopwatch])
        return moments[1] - moments[0]

    grids = _plain(12, 14, 16) + _probed((8, 14), (8, 16))
    return _compare(
        bench, "lego", grids, train, lambda model: splatkit.render(model, model.viewpoints[0])
    )


def _compare(bench, name, grids, train, infer):
    """Each probed run is set against the plain curve, read off at its PSNR, if that is on it."""
    runs, models = [], []
    for grid in grids:
        out = bench.work / "-".join(map(str, [name, *grid.values()]))
        if not (timing := out / "seconds.json").exists():
            timing.write_text(json.dumps(train(grid, out)))
        metrics = json.loads((out / "metrics.json").read_text())
        scores = {key: metrics[key] for key in ("psnr", "model_bytes")}
        runs.append(grid | scores | {"training_seconds": json.loads(timing.read_text())})
        models.append(splatkit.load(out, bench.device))
    timed = best_seconds(
        bench.device,
        *(lambda model=model: infer(model) for model in models),
        rounds=bench.size(1, 7, 7),
    )
    for run, seconds in zip(runs, timed, strict=True):
        run["inference_seconds"] = seconds
    plain = sorted((run for run in runs if run["kind"] == "hash"), key=lambda run: run["psnr"])
    scores = [run["psnr"] for run in plain]
    for run in runs:
        if run["kind"] == "probes" and scores[0] <= run["psnr"] <= scores[-1]:
            run["over_plain"] = {
                key: run[key]
                / np.exp(np.interp(run["psnr"], scores, np.log([p[key] for p in plain])))
                for key in ("model_bytes", "training_seconds", "inference_seconds")
            }
    return runs


def plot(results: dict, path: Path) -> None:
    import matplotlib.pyplot as plt

    names = [name for name in ("probes_image", "probes_lego") if name in results]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(names), figsize=(4 * len(names), 3), squeeze=False, layout="tight"
    )
    for name, axis in zip(names, axes[0], strict=True):
        for kind, label in (("hash", "plain hash grid"), ("probes", "learned probes")):
            points = sorted(
                (r["model_bytes"] / 1000, r["psnr"]) for r in results[name] if r["kind"] == kind
            )
            axis.semilogx(*zip(*points, strict=True), "o-", label=label)
        axis.set(title=name.removeprefix("probes_"), xlabel="File size (kB)", ylabel="PSNR (dB)")
        axis.set_xticks([50, 100, 200, 500, 1000], ["50", "100", "200", "500", "1000"])
        axis.minorticks_off()
        axis.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})
