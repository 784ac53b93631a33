"""The figures of the SIMD kernels."""

from typing import Any

import torch

import splatkit
from benchmarks.speed.bench import Bench
from benchmarks.speed.profile import profile_step

_MODEL = "models/bonsai-120k.ply"


def step(bench: Bench) -> dict[str, float]:
    return {"ms": min(bench.step_ms("bonsai", downscale=4) for _ in range(3))}


def render(bench: Bench) -> dict[str, float]:
    model, scene = splatkit.load(bench.data / _MODEL), bench.scene("bonsai")
    psnr = splatkit.evaluate(model, scene, lpips=False).psnr
    return {"ms": bench.render_ms(model, bench.held_out_cameras("bonsai")), "psnr": psnr}


def player(bench: Bench) -> dict[str, float]:
    return bench.playback(splatkit.load(bench.data / _MODEL), bench.held_out_cameras("bonsai"))


def threads(bench: Bench) -> dict[int, dict[str, float]]:
    """Past the number of cores, this shows what idle threads cost."""
    model, cameras = splatkit.load(bench.data / _MODEL), bench.held_out_cameras("bonsai")[::6]
    before, figures = torch.get_num_threads(), {}
    for count in bench.size((1, 2, 4, 8, 16), (1, 2)):
        torch.set_num_threads(count)
        figures[count] = {
            "step_ms": bench.step_ms("bonsai", downscale=4),
            "render_ms": bench.render_ms(model, cameras),
        }
    torch.set_num_threads(before)
    return figures


FIGURES: dict[str, Any] = {
    "step": step,
    "render": render,
    "player": player,
    "launch": lambda bench: {"seconds": bench.launch_seconds("bonsai")},
    "profile": lambda bench: profile_step(bench, "bonsai", bench.data / _MODEL),
    "one_minute": lambda bench: bench.quality("bonsai", downscale=4, time_limit=60),
    "classic": lambda bench: bench.quality("bonsai", "classic", downscale=4, steps=3000),
    "threads": threads,
}
