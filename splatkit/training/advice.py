"""What to tell the user of a run that cannot go on: why, and the command that can."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from splatkit.core.errors import RunFailed
from splatkit.kernels.backend import choose_device
from splatkit.scenes import Scene
from splatkit.training.config import Config
from splatkit.training.failures import is_of_the_gpu
from splatkit.training.loop import Trainer
from splatkit.training.memory import STEP_BYTES_PER_PIXEL, peak_bytes
from splatkit.training.placement import WORKING_BYTES_PER_ROW

# A row of SH degree 3 with its moments.
_BYTES_PER_ROW = 3 * 4 * 59 + WORKING_BYTES_PER_ROW
_ROWS_KEPT, _FURTHER_DOWNSCALE, _CACHE_KEPT = 0.8, 1.5, 0.25
_MEGABYTE = 10**6


class OutOfMemory(RunFailed):
    """Its text says how to go on with less."""


def to_go_on(out: Path | None, config: Config, flags: Sequence[str] = ()) -> str:
    """`out` is None for a run that is a part of another, whose command the user knows."""
    method = ["--method", config.method] if ":" in config.method and out else []
    words = shlex.join([*(["--out", str(out)] if out else []), "--resume", *method, *flags])
    return f"To go on: splatkit train {words}" if out else f"To go on, add {words}"


def for_less_memory(
    config: Config, scene: Scene, trainer: Trainer, error: BaseException
) -> list[str]:
    """The flags that shrink what takes the most. `scene` has the size that was trained at."""
    if config.offload:
        name = "gpu_memory" if is_of_the_gpu(error) else "host_memory"
        peak = peak_bytes(choose_device(config.device if is_of_the_gpu(error) else "cpu"))
        limit = _ROWS_KEPT * min(peak, config.bytes_of(name) or peak)
        return [f"--{name.replace('_', '-')}", _size(limit)]
    rows, clock = len(trainer.placement), trainer.schedule.next_clock()
    pixels = max(view.camera.width * view.camera.height for view in scene.views)
    for_rows, for_pixels = rows * _BYTES_PER_ROW, pixels * STEP_BYTES_PER_PIXEL
    if config.method == "nerf":
        flags = ["--nerf.batch", str(max(1, config.nerf.batch // 2))]
    elif config.optimizer == "lm" and trainer.optimizer.stride(clock).views > config.batch:
        flags = ["--optimizer", "adam"]
    elif for_rows > for_pixels:
        flags = ["--max-gaussians", str(max(1, int(_ROWS_KEPT * rows)))]
    else:
        flags = ["--downscale", f"{_FURTHER_DOWNSCALE * config.downscale:g}"]
    if (cached := trainer.feed.cache_bytes) > max(_MEGABYTE, 0.1 * (for_rows + for_pixels)):
        flags += ["--photo-cache", _size(_CACHE_KEPT * cached)]
    return flags


def _size(count: float) -> str:
    return f"{max(1, round(count / _MEGABYTE))}MB"
