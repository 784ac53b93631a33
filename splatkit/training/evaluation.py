"""Scoring a model on photos. Renders are clamped and rounded to 8 bits."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.photo import Photo
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import render_field
from splatkit.methods.drawing import draw_model
from splatkit.raster.loss import photometric_loss
from splatkit.scenes import PhotoCache, Scene, View
from splatkit.training.perceptual import Lpips

_METRICS = ("psnr", "ssim", "lpips", "lpips_normalized")
_CACHE_BYTES = 256 * 2**20
_SMALLEST_ERROR = 1e-10  # so that a perfect image scores 100 dB, which JSON can hold


def world_camera(scene: Scene, view: View) -> Camera:
    return view.camera.with_origin(np.negative(scene.offset)) if any(scene.offset) else view.camera


@torch.no_grad()
def render_bytes(
    model: Gaussians | RadianceField, camera: Camera, background: Sequence[float] | None = None
) -> Tensor:
    """[H, W, 3] uint8, as a viewer would show it."""
    draw: Any = draw_model if isinstance(model, Gaussians) else render_field
    return to_bytes(draw(model, camera, background=background).rgb)


def to_bytes(rgb: Tensor) -> Tensor:
    return rgb.clamp(0, 1).mul_(255).round_().byte()


@dataclass(frozen=True, eq=False)
class Drawing:
    """A model that need not be in memory. `draw` does what `render_bytes` does."""

    draw: Callable[[Camera], Tensor]
    background: Sequence[float]
    device: torch.device

    @classmethod
    def of(
        cls, model: Gaussians | RadianceField, background: Sequence[float] | None = None
    ) -> Drawing:
        color = background or model.background
        return cls(partial(render_bytes, model, background=color), color, model.device)


@torch.no_grad()
def evaluate(
    model: Gaussians | RadianceField | Drawing,
    scene: Scene,
    views: Sequence[View],
    *,
    perceptual: bool = True,
) -> dict[str, Any]:
    """The mean of each metric, or None where it was not measured, and what it was measured on.

    A photo weighs by the share of its pixels that count. Whether the model has trained on them is
    the caller's affair: see `held_out.score_held_out`.
    """
    model = model if isinstance(model, Drawing) else Drawing.of(model)
    lpips = Lpips(model.device) if views and perceptual else None
    scores: list[dict[str, float]] = []
    sizes: Counter[str] = Counter()
    with PhotoCache(views, _CACHE_BYTES, model.device) as cache:
        cache.prefetch(range(len(views)))
        for index, view in enumerate(views):
            try:
                photo = cache.get(index)
            except InputError as error:
                log.warning(f"Scoring without {error.subject}: {error.cause}.")
                continue
            if photo.mask is None or photo.mask.any():
                image = model.draw(world_camera(scene, view)) / 255
                scores.append(_score(image, photo, image.new_tensor(model.background), lpips))
                sizes[f"{view.camera.width}x{view.camera.height}"] += 1
    measured = [name for name in _METRICS if scores and all(name in each for each in scores)]
    weights = [each["weight"] for each in scores]
    means = {name: statistics.fmean([each[name] for each in scores], weights) for name in measured}
    reason = lpips.unavailable if lpips else "no photos were held out" if perceptual else None
    return {
        **dict.fromkeys(_METRICS),
        **means,
        "lpips_reason": reason,
        "test_images": len(scores),
        "test_sizes": dict(sizes.most_common()),
        "background": [float(value) for value in model.background],
    }


def conditions(scores: dict[str, Any]) -> str:
    """What `evaluate`'s scores can be compared under, such as `800x533, on black`."""
    sizes, color = list(scores["test_sizes"]), tuple(scores["background"])
    names = {(0, 0, 0): "black", (1, 1, 1): "white"}
    others = f" and {len(sizes) - 1} other size{'s' * (len(sizes) > 2)}" * (len(sizes) > 1)
    return f"{sizes[0]}{others}, on {names.get(color, ' '.join(f'{part:g}' for part in color))}"


def _score(
    image: Tensor, photo: Photo, background: Tensor, lpips: Lpips | None
) -> dict[str, float]:
    """Masked pixels count neither for the model nor against it."""
    weights = torch.ones_like(image[..., :1]) if photo.mask is None else photo.mask[..., None] / 255
    target, counted = photo.over(background), weights.mean().item()
    error = ((image - target).square() * weights).mean().item() / counted
    dissimilarity = photometric_loss(image, photo, ssim_weight=1, background=background).item()
    scores = {
        "psnr": -10 * math.log10(max(error, _SMALLEST_ERROR)),
        "ssim": 1 - dissimilarity / counted,
        "weight": counted,
    }
    distances = lpips.scores(image * weights, target * weights) if lpips else {}
    return scores | {name: distance / counted for name, distance in distances.items()}
