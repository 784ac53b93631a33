"""How time and memory grow with the model and the frame."""

import math
from typing import Any

import torch

import splatkit
from benchmarks.speed.bench import Bench
from splatkit.core.memory import peak_bytes

_SIZES = {"1080p": (1920, 1080), "4K": (3840, 2160), "8K": (7680, 4320)}


def wall(count: int, device: torch.device, degree: int = 3) -> splatkit.Gaussians:
    """A wall that fills the view. Gaussians shrink as they multiply, as in a trained scene."""
    generator = torch.Generator(device).manual_seed(0)
    means = torch.rand(count, 3, generator=generator, device=device)
    means.mul_(means.new_tensor([2, 1.125, 0.1])).add_(means.new_tensor([-1, -0.5625, 2]))
    return splatkit.Gaussians(
        means,
        means.new_full((count, 3), math.log(1.5 / math.sqrt(count))),
        torch.randn(count, 4, generator=generator, device=device),
        means.new_zeros(count),
        means.new_zeros(count, 3),
        means.new_zeros(count, (degree + 1) ** 2 - 1, 3),
    )


def facing(bench: Bench, size: str) -> splatkit.Camera:
    width, height = (side // bench.size(1, 20) for side in _SIZES[size])
    K = [[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]
    return splatkit.Camera(torch.eye(4), K, width, height)


def sizes(bench: Bench) -> list[dict[str, Any]]:
    """On the CPU the peak is the process's so far, so take this figure on its own."""
    figures = []
    for count in bench.size((100_000, 1_000_000, 10_000_000), (1000,)):
        model = wall(count, bench.device)
        for size in ("1080p", "4K"):
            if bench.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(bench.device)
            ms = bench.render_ms(model, [facing(bench, size)])
            peak = peak_bytes(bench.device)
            figures.append({"gaussians": count, "frame": size, "ms": ms, "peak_bytes": peak})
    return figures


@torch.no_grad()
def largest(bench: Bench) -> dict[str, Any]:
    """50 million Gaussians on an 8K frame, where the last row must show in the last pixel."""
    model, camera = (
        wall(bench.size(50_000_000, 50_000), bench.device, 0 if bench.device.type == "cpu" else 3),
        facing(bench, "8K"),
    )
    x, y = ((side / 2 - 0.5) / camera.width for side in (camera.width, camera.height))
    model.means[-1] = model.means.new_tensor([x, y, 1])
    model.log_scales[-1], model.opacity_logits[-1], model.sh0[-1, 0] = -6.0, 10.0, 10.0
    began = bench.now()
    frame = splatkit.render(model, camera)
    seconds = bench.now() - began
    rim = camera.height // 10
    corner, inside = frame.rgb[-1, -1].tolist(), frame.alpha[rim:-rim, rim:-rim]
    # A tile that was missed would be empty; chance alone leaves some pixel half covered.
    if corner[0] < 3 or inside.min() < 0.1 or inside.mean() < 0.9:
        raise AssertionError(f"the corner is {corner} and the least alpha {inside.min()}")
    return {"seconds": seconds, "peak_bytes": peak_bytes(bench.device)}


FIGURES: dict[str, Any] = {"sizes": sizes, "largest": largest}
