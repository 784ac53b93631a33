"""Where a training step's time goes, and the least that each stage could take.

A stage's floor is the larger of its bytes over the measured bandwidth of a copy, and its operations
over the measured rate of a float32 matrix product.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import splatkit
from benchmarks.speed.bench import Bench
from splatkit.extend import project
from splatkit.kernels.backend import backend_for, substitute_backend
from splatkit.raster import reference

_STEPS = 40
_SAMPLED_PIXELS = 24
_STAGES = ("project", "blend", "photometric_loss", "blend_backward", "update")


def profile_step(bench: Bench, scene: str, model: Path) -> dict[str, Any]:
    def run() -> None:
        bench.train(scene, init=model, steps=_STEPS, splats={"growth": {"strategy": "none"}})

    kernels = _gpu_kernels(run) if bench.device.type == "cuda" else _cpu_stages(run)
    bytes_per_ms, operations_per_ms = _peaks(bench)
    work = _work(splatkit.load(model, bench.device), bench.held_out_cameras(scene)[::8])
    floors = {
        stage: {
            "bytes": size,
            "operations": operations,
            "ms": max(size / bytes_per_ms, operations / operations_per_ms),
        }
        for stage, (size, operations) in work.items()
    }
    return {"ms_per_call": kernels, "floors": floors}


def _gpu_kernels(run: Callable[[], None]) -> dict[str, dict[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return {
        event.key: {"ms": event.device_time_total / event.count / 1e3, "calls": event.count}
        for event in events
        if event.count >= _STEPS and event.device_time_total
    }


def _cpu_stages(run: Callable[[], None]) -> dict[str, dict[str, float]]:
    """On the CPU, `blend` includes sorting."""
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()

    class Timed:
        def __init__(self, inner: Any) -> None:
            self._inner = inner

        def blender(self) -> "Timed":
            return Timed(self._inner.blender())

        def __getattr__(self, name: str) -> Any:
            def timed(*arguments: Any) -> None:
                began = time.perf_counter()
                getattr(self._inner, name)(*arguments)
                if calls["update"] < _STEPS:
                    seconds[name] += time.perf_counter() - began
                    calls[name] += 1

            return timed if name in _STAGES else getattr(self._inner, name)

    with substitute_backend("cpu", Timed(backend_for(torch.device("cpu")))):
        run()
    return {name: {"ms": seconds[name] / calls[name] * 1e3, "calls": calls[name]} for name in calls}


def _peaks(bench: Bench) -> tuple[float, float]:
    source = torch.ones(bench.size(2**26, 2**16), device=bench.device)
    target, side = torch.zeros_like(source), bench.size(8192 if source.is_cuda else 1024, 64)
    square = source[: side * side].view(side, side)
    copying = bench.mean_ms(target.copy_, [source] * 3)
    return 2 * source.nbytes / copying, 2 * side**3 / bench.mean_ms(square.matmul, [square] * 3)


@torch.no_grad()
def _work(model: splatkit.Gaussians, cameras: list[splatkit.Camera]) -> dict[str, list[float]]:
    """Each stage's bytes and operations, counting only (pixel, splat) pairs that are blended."""
    projected = [project(model, camera) for camera in cameras]
    rows, pixels = len(model), cameras[0].width * cameras[0].height
    visible = statistics.fmean(int(splats.visible.sum()) for splats in projected)
    pairs = pixels * statistics.fmean(map(_blended_per_pixel, projected))
    rest = 4 * model.sh_rest[0].numel()
    return {
        "project": [44 * rows + (12 + rest + 44) * visible, 400 * visible],
        # Each visible splat is read, and has at least one key written, sorted and read again.
        "sort": [(32 + 4 * 8) * visible, 0],
        "blend": [44 * visible + 16 * pixels, 20 * pairs],
        # Eight blurs of 2 x 11 taps for each channel.
        "photometric_loss": [27 * pixels, 3 * 8 * 44 * pixels],
        "blend_backward": [88 * visible + 28 * pixels, 50 * pairs],
        # A value and its two moments are read and written.
        "update": [6 * (56 * rows + rest * visible) + 44 * visible, 12 * 59 * visible],
    }


def _blended_per_pixel(splats: Any) -> float:
    rows, generator = splats.rows[splats.visible].cpu(), torch.Generator().manual_seed(0)
    size = torch.tensor([splats.width, splats.height])
    counts = []
    for corner in torch.rand(_SAMPLED_PIXELS, 2, generator=generator) * size:
        moved = torch.cat([rows[:, :2] - corner, rows[:, 2:]], 1)
        counts.append(int(reference.blend_weights(moved, 1, 1).count_nonzero()))
    return statistics.fmean(counts)
