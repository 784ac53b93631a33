"""Held-out PSNR and time: Adam, Levenberg-Marquardt in less time, and Adam shortened to that time.

    python benchmarks/levenberg_marquardt.py SCENE --config classic --steps 4500

Times are those of the training loop. With OMP_NUM_THREADS=1 they are processor time, which other
work on the machine does not add to; otherwise they are wall time.
"""

import contextlib
import logging
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro

from splatkit.api.launch import start_run


def timed_run(settings: dict[str, Any], presets: list[str]) -> dict[str, float]:
    on_one_core = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    clock, times = time.process_time if on_one_core else time.perf_counter, []

    def watcher(_: Any) -> Any:
        times.append(clock())
        return contextlib.nullcontext(lambda _: times.append(clock()))

    with tempfile.TemporaryDirectory() as out:
        metrics = start_run(settings, config=presets, out=Path(out), watchers=[watcher]).metrics
    scores = {key: metrics[key] for key in ("psnr", "ssim", "gaussians")}
    return scores | {"seconds": times[-1] - times[0]}


def main(
    scene: Path,
    /,
    config: str = "",
    steps: int = 4000,
    share: float = 0.7,
    downscale: float = 4,
    max_gaussians: int = 0,
    seeds: int = 1,
    joint: bool = False,
) -> None:
    """
    Args:
        share: of Adam's steps, that Levenberg-Marquardt gets.
        seeds: each row is the mean of so many runs.
        joint: also run the joint solver, on Adam's whole schedule.
    """
    logging.disable(logging.INFO)
    common = {"scene": scene, "eval": True, "downscale": downscale, "max_gaussians": max_gaussians}

    def row(name: str, **own: Any) -> float:
        presets = [config] * bool(config)
        runs = [timed_run(common | own | {"seed": seed}, presets) for seed in range(seeds)]
        mean = {key: fmean(run[key] for run in runs) for key in runs[0]}
        print(
            f"{name:15} {own['steps']:6,} steps {mean['seconds']:6.1f} s {mean['psnr']:.2f} dB, "
            f"SSIM {mean['ssim']:.4f}, {mean['gaussians']:,.0f} Gaussians",
            flush=True,
        )
        return mean["seconds"]

    print(f"{scene.name}, {config or 'default'}")
    whole, fewer = row("Adam", steps=steps), round(share * steps)
    seconds = row("LM", steps=fewer, optimizer="lm")
    # A shorter run also grows less, so in doubt Adam gets more than its share of the steps.
    row("Shortened Adam", steps=round(max(steps * seconds / whole, 1.1 * fewer)))
    if joint:
        row("Joint LM", steps=steps, optimizer="lm", lm={"joint": True})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
