"""Held-out PSNR against time: Adam, Levenberg-Marquardt, and Adam shortened to the same time.

    python benchmarks/levenberg_marquardt.py run SCENE WORK --config classic --steps 9000
    python benchmarks/levenberg_marquardt.py plot WORK OUT.svg

Both optimisers take the same steps until growth ends, so those run once. Each run has a process of
its own, and is kept in WORK. With OMP_NUM_THREADS=1 the clock is processor time, which other work
on the machine does not add to; otherwise it is wall time.
"""

import contextlib
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import tyro

import splatkit
from splatkit.api.launch import start_run
from splatkit.extend import photometric_loss
from splatkit.training.evaluation import evaluate
from splatkit.training.request import resolve

Curve = dict[str, Any]
_POINTS = 6


def traced(settings: dict[str, Any], config: list[str], out: Path, fork: float) -> Curve:
    """Scores as it goes, off the clock. At the share `fork` of the run, it saves the model."""
    on_one_core = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    marks = sorted({fork, *(n / _POINTS for n in range(1, _POINTS + 1))})
    points: list[dict[str, float]] = []
    began = time.process_time()

    def watcher(run: Any) -> Any:
        def note(progress: Any) -> None:
            nonlocal began
            if progress.fraction < marks[0]:
                return
            paused = time.process_time()
            model = run.model()
            if is_fork := marks[0] <= fork <= progress.fraction:
                splatkit.save(model, out / "fork.safetensors")
            marks[:] = [mark for mark in marks if mark > progress.fraction]
            psnr = evaluate(model, run.scene, run.test_views, perceptual=False)["psnr"]
            seconds = paused - began if on_one_core else progress.seconds
            points.append(
                {"seconds": seconds, "psnr": psnr, "loss": progress.loss, "fork": is_fork}
            )
            began += time.process_time() - paused

        return contextlib.nullcontext(note)

    metrics = start_run(
        settings, config=config, out=out, overwrite=True, watchers=[watcher]
    ).metrics
    return {"points": points} | {
        key: metrics[key] for key in ("gaussians", "steps", "peak_memory_bytes")
    }


def kept(out: Path, settings: dict[str, Any], config: list[str], fork: float = 2.0) -> Curve:
    if not (stored := out / "curve.json").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            stored.write_text(
                json.dumps(fresh.submit(traced, settings, config, out, fork).result())
            )
    return json.loads(stored.read_text())


def run(
    scene: Path,
    work: Path,
    /,
    config: str = "",
    steps: int = 4000,
    downscale: float = 4,
    max_gaussians: int = 10_000_000,
) -> None:
    folder, presets = work / f"{scene.name}, {config or 'default'}", [config] * bool(config)
    settings = {"scene": scene, "eval": True, "downscale": downscale, "steps": steps}
    settings["max_gaussians"] = max_gaussians
    growth_end = resolve(settings, presets, folder).config.splats.growth.end
    adam = kept(folder / "adam", settings, presets, growth_end)
    fork = next(point for point in adam["points"] if point["fork"])
    start = {"optimizer": "lm", "init": folder / "adam" / "fork.safetensors"}
    start["steps"] = round(steps * (1 - growth_end))
    lm = kept(folder / "lm", settings | start, presets)
    seconds = fork["seconds"] + lm["points"][-1]["seconds"]
    fewer = round(steps * seconds / adam["points"][-1]["seconds"])
    short = kept(folder / "short", settings | {"steps": fewer}, presets)
    print(f"{folder.name}: growth ends at {fork}")
    for name, curve, before in (
        ("Adam", adam, 0),
        ("LM", lm, fork["seconds"]),
        ("Shortened Adam", short, 0),
    ):
        end, megabytes = curve["points"][-1], curve["peak_memory_bytes"] / 1e6
        print(
            f"{name:15} {before + end['seconds']:6.0f} s {end['psnr']:.2f} dB, "
            f"loss {end['loss']:.4f}, {curve['gaussians']:,} Gaussians, {megabytes:.0f} MB"
        )
    before, after = (
        training_loss(path, scene, downscale)
        for path in (start["init"], folder / "lm" / "model.safetensors")
    )
    print(f"Over all training photos, LM takes the loss from {before:.4f} to {after:.4f}.")


def training_loss(path: Path, scene: Path, downscale: float) -> float:
    model = splatkit.load(path, device="auto")
    losses = [
        photometric_loss(
            splatkit.render(model, view.camera).rgb, view.read().to(model.device)
        ).item()
        for view in splatkit.load_scene(scene, downscale=downscale, eval=True).train
    ]
    return sum(losses) / len(losses)


def plot(work: Path, out: Path, /) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    folders = sorted(path.parents[1] for path in work.glob("*/short/curve.json"))
    figure, panels = plt.subplots(1, len(folders), figsize=(3 * len(folders), 3), squeeze=False)
    for folder, panel in zip(folders, panels[0], strict=True):
        adam, lm, short = (
            json.loads((folder / name / "curve.json").read_text())["points"]
            for name in ("adam", "lm", "short")
        )
        fork = next(point for point in adam if point["fork"])
        lm = [fork, *(point | {"seconds": fork["seconds"] + point["seconds"]} for point in lm)]
        for label, points in (("Adam", adam), ("then LM", lm), ("Adam, shortened", short)):
            panel.plot(
                *zip(*((p["seconds"], p["psnr"]) for p in points), strict=True), ".-", label=label
            )
        panel.set(title=folder.name, xlabel="seconds")
        panel.set_ylim(bottom=fork["psnr"] - 1)
    panels[0, 0].set_ylabel("held-out PSNR, dB")
    panels[0, 0].legend()
    figure.tight_layout()
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run, "plot": plot}, description=__doc__)
