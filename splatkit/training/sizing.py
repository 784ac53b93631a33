"""Choosing the size and length of a run where the user has not."""

import dataclasses
import math

import torch

from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.scenes import Scene
from splatkit.training.config import Config

# None of this may depend on the number of threads, or runs would not repeat across machines.
_CPU_PIXELS = 120_000
_CPU_STEPS = 4000
_CPU_GAUSSIANS = 300_000
_CPU_FIELD_STEPS, _GPU_FIELD_STEPS = 6000, 20_000
# The photos of a small capture overlap, so each further one adds less to learn. A survey's do not.
_CPU_STEPS_PER_ROOT_PHOTO, _GPU_STEPS_PER_ROOT_PHOTO = 400, 750
_LEAST_STEPS_PER_PHOTO = 25


def sized(config: Config, scene: Scene, device: torch.device) -> Config:
    """`config` with its downscale set, and its steps unless a time limit stands in for them."""
    if config.method == "nerf":
        return _sized_field(config, scene, device.type != "cpu")
    if config.steps or config.time_limit:
        return dataclasses.replace(config, downscale=config.downscale or 1.0)
    photos = len(scene.views)
    per_root = _CPU_STEPS_PER_ROOT_PHOTO if device.type == "cpu" else _GPU_STEPS_PER_ROOT_PHOTO
    wanted = max(per_root * math.sqrt(photos), _LEAST_STEPS_PER_PHOTO * photos)
    if device.type != "cpu":
        steps = math.ceil(config.effort * wanted)
        return dataclasses.replace(config, steps=steps, downscale=config.downscale or 1.0)

    steps = math.ceil(config.effort * min(wanted, _CPU_STEPS))
    limit = config.max_gaussians or _CPU_GAUSSIANS
    downscale = _cpu_downscale(config, scene, f", --steps {steps} and --max-gaussians {limit}")
    return dataclasses.replace(config, steps=steps, downscale=downscale, max_gaussians=limit)


def _sized_field(config: Config, scene: Scene, on_gpu: bool) -> Config:
    steps, downscale = config.steps, config.downscale or 1.0
    if not (steps or config.time_limit):
        steps = math.ceil(config.effort * (_GPU_FIELD_STEPS if on_gpu else _CPU_FIELD_STEPS))
        downscale = downscale if on_gpu else _cpu_downscale(config, scene, f" and --steps {steps}")
    typical = _typical_camera(scene)
    side = math.sqrt(typical.width * typical.height) / downscale
    nerf = config.nerf.sized(scene.has_alpha, side, on_gpu)
    return dataclasses.replace(config, steps=steps, downscale=downscale, nerf=nerf)


def _typical_camera(scene: Scene) -> Camera:
    cameras = sorted((view.camera for view in scene.views), key=lambda c: c.width * c.height)
    return cameras[len(cameras) // 2]


def _cpu_downscale(config: Config, scene: Scene, other_choices: str) -> float:
    """Also tells the user what was chosen."""
    typical = _typical_camera(scene)
    fitting = math.ceil(2 * math.sqrt(typical.width * typical.height / _CPU_PIXELS)) / 2
    downscale = config.downscale or max(1.0, fitting)
    log.info(
        f"To end in minutes on the CPU, this run uses --downscale {downscale:g} "
        f"({round(typical.width / downscale)}x{round(typical.height / downscale)})"
        f"{other_choices}. Pass those flags to choose otherwise."
    )
    return downscale


def with_method(config: Config, scene: Scene) -> Config:
    """`config` with its method named."""
    if config.method != "auto":
        return config
    if scene.is_clip:
        log.info("The frames have times, so the method is dynamic. --method splats ignores them.")
    return dataclasses.replace(config, method="dynamic" if scene.is_clip else "splats")
