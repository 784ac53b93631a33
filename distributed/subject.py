"""The trained model and the views that the benchmarks here measure."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch

import splatkit
from splatkit.kernels.backend import choose_device
from splatkit.methods.context import Sample, Setup
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.scenes import load_scene


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("model", type=Path, help="a model that was trained on the scene")
    flags.add_argument("scene", type=Path)
    flags.add_argument("--downscale", type=float, default=1.0)
    flags.add_argument("--device", default="auto")
    return flags


def load(
    flags: argparse.Namespace, views: int, device: torch.device | None = None
) -> tuple[SplatMethod, list[Sample]]:
    """The default method, starting from the model, and views from all over the capture."""
    device = device or choose_device(flags.device)
    scene = load_scene(flags.scene).downscaled(flags.downscale)
    setup = Setup(scene, SplatSettings(sh_interval=0), device, initial=splatkit.load(flags.model))
    indices = [number * len(scene.views) // views for number in range(views)]
    samples = [Sample(i, scene.views[i].camera, scene.views[i].read().to(device)) for i in indices]
    return SplatMethod(setup), samples


def milliseconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The least of a few runs. On the CPU it is processor time, so use one thread."""
    clock, times = time.perf_counter if device.type == "cuda" else time.process_time, []
    for _ in range(repeats):
        started = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(clock() - started)
    return 1000 * min(times)
