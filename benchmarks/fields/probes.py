"""File size against PSNR, for plain hash grids and for learned probes on the same levels."""

import json
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import splatkit
from benchmarks.fields import subjects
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
    grids = _plain(12, 14, 16) + _probed((8, 14), (10, 16))
    return _fitted(bench, "image", photo, grids, (500, 2**14), features=2, resolution=800)


def mosaic(bench):
    """The paper's conditions: the plain tables are far larger than a core's cache."""
    if not (file := bench.work / "small-mosaic.tif").exists():
        subjects.write_mosaic(bench, file, 3000)
    return _fitted(bench, "mosaic", file, _plain(17, 19, 21) + _probed((15, 19)), (400, 2**16))


def _fitted(bench, name, file, grids, on_cpu, **shape):
    def train(grid, out):
        steps, batch = bench.size((10, 2**10), on_cpu, (10_000, 2**18))
        grid, started = GridSettings(**shape, **grid), now(bench.device)
        settings = FitSettings(steps, batch=batch, grid=grid, device=str(bench.device))
        fit("image", file, out, settings, True)
        return now(bench.device) - started

    @cache
    def pixels(domain, in_order):
        """The top rows, or as many pixels from all over."""
        height, width = domain.shape
        count = min(height * width, bench.size(256, 2**19, 2**23))
        numbers = torch.arange(count) if in_order else torch.randint(height * width, (count,))
        points = torch.stack([numbers % width, numbers // width], 1)
        return (points.to(bench.device) + 0.5) / domain.side

    uses = {
        "inference": lambda model: model.field(pixels(model.domain, True)),
        "scattered": lambda model: model.field(pixels(model.domain, False)),
    }
    return _compare(bench, name, grids, train, uses)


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

    grids = _plain(12, 14, 16) + _probed((8, 14), (8, 16), (12, 16))

    def frame(model):
        return splatkit.render(model, model.viewpoints[0])

    return _compare(bench, "lego", grids, train, {"inference": frame})


def _samples(field):
    """In the frame that is timed. A softer surface takes more."""
    camera = field.viewpoints[0]
    rays, gains = field.space.rays(
        camera, torch.arange(camera.width * camera.height, device=field.device)
    )
    sampling, _ = field.sampler.sampling(rays, torch.full_like(gains, 0.5))
    return int(field.march(sampling, with_color=False)[1].sum())


def _compare(bench, name, grids, train, uses):
    """Each probed run is set against the plain curve, read off at its PSNR, if that is on it.

    Each of `uses` is timed on a model that has served for a while, whose probes a CPU has
    resolved, and as the `first` use of a model just loaded.
    """
    runs, folders = [], []
    for grid in grids:
        out = bench.work / "-".join(map(str, [name, *grid.values()]))
        if not (timing := out / "seconds.json").exists():
            timing.write_text(json.dumps(train(grid, out)))
        metrics = json.loads((out / "metrics.json").read_text())
        scores = {key: metrics[key] for key in ("psnr", "model_bytes")}
        runs.append(grid | scores | {"training_seconds": json.loads(timing.read_text())})
        folders.append(out)
    models = [splatkit.load(out, bench.device) for out in folders]
    for run, model in zip(runs, models, strict=True):
        grid = (model.geometry if model.method == "nerf" else model.field).grid
        started, tensors = now(bench.device), grid.struct(10**9).tensors()
        run["resolving_seconds"] = now(bench.device) - started
        run |= {"samples": _samples(model)} if model.method == "nerf" else {}
        run["table_bytes_in_memory"] = sum(tensor.nbytes for tensor in tensors)
    for use, work in uses.items():
        works = [partial(work, model) for model in models]
        works += [lambda model=model, work=work: work(model.to(bench.device)) for model in models]
        timed = best_seconds(bench.device, *works, rounds=bench.size(1, 9, 9))
        for run, warm, cold in zip(runs, timed, timed[len(runs) :], strict=False):
            run |= {f"{use}_seconds": warm, f"first_{use}_seconds": cold}
    plain = sorted((run for run in runs if run["kind"] == "hash"), key=lambda run: run["psnr"])
    scores = [run["psnr"] for run in plain]
    for run in runs:
        if run["kind"] == "probes" and scores[0] <= run["psnr"] <= scores[-1]:
            run["over_plain"] = {
                key: run[key]
                / np.exp(np.interp(run["psnr"], scores, np.log([p[key] for p in plain])))
                for key in run
                if key.endswith(("bytes", "memory", "samples", "seconds"))
                and key != "resolving_seconds"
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
