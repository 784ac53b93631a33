"""Scoring a model on photos. Renders are clamped and rounded to 8 bits."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import psnr, to_bytes
from splatkit.core.photo import Photo
from splatkit.fields.radiance import RadianceField
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.raster.loss import photometric_loss
from splatkit.scenes import PhotoCache, Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.training.perceptual import Lpips

_METRICS = ("psnr", "ssim", "lpips", "lpips_normalized")
_CACHE_BYTES = 256 * 2**20


@torch.no_grad()
def evaluate(
    model: Gaussians | RadianceField | Renderer,
    scene: Scene,
    views: Sequence[View],
    *,
    background: Vector | None = None,
    perceptual: bool = True,
) -> dict[str, Any]:
    """The mean of each metric, or None where it was not measured, and what it was measured on.

    A photo weighs by the share of its pixels that count, and `per_view` has each one's scores.
    Whether the model has trained on them is the caller's affair: see `held_out.score_held_out`.
    """
    renderer = renderer_for(model)
    color = background or renderer.background
    lpips = Lpips(renderer.device) if views and perceptual else None
    scores: dict[str, dict[str, float]] = {}
    sizes: Counter[str] = Counter()
    with PhotoCache(views, _CACHE_BYTES, renderer.device) as cache:
        cache.prefetch(range(len(views)))
        for index, view in enumerate(views):
            try:
                photo = cache.get(index)
            except InputError as error:
                log.warning(f"Scoring without {error.subject}: {error.cause}.")
                continue
            if photo.mask is None or photo.mask.any():
                image = to_bytes(renderer.draw(world_camera(scene, view), background).rgb) / 255
                scores[view.name] = score_image(image, photo, image.new_tensor(color), lpips)
                sizes[f"{view.camera.width}x{view.camera.height}"] += 1
    each = list(scores.values())
    weights = [one.pop("weight") for one in each]
    measured = [name for name in _METRICS if each and all(name in one for one in each)]
    means = {name: statistics.fmean([one[name] for one in each], weights) for name in measured}
    reason = lpips.unavailable if lpips else "no photos were held out" if perceptual else None
    return {
        **dict.fromkeys(_METRICS),
        **means,
        "lpips_reason": reason,
        "test_images": len(scores),
        "test_sizes": dict(sizes.most_common()),
        "background": [float(value) for value in color],
        "per_view": scores,
    }


def conditions(scores: dict[str, Any]) -> str:
    """What `evaluate`'s scores can be compared under, such as `800x533, on black`."""
    sizes, color = list(scores["test_sizes"]), tuple(scores["background"])
    names = {(0, 0, 0): "black", (1, 1, 1): "white"}
    others = f" and {len(sizes) - 1} other size{'s' * (len(sizes) > 2)}" * (len(sizes) > 1)
    return f"{sizes[0]}{others}, on {names.get(color, ' '.join(f'{part:g}' for part in color))}"


def score_image(
    image: Tensor, photo: Photo, background: Tensor, lpips: Lpips | None = None
) -> dict[str, float]:
    """Masked pixels count neither for the model nor against it."""
    weights = torch.ones_like(image[..., :1]) if photo.mask is None else photo.mask[..., None] / 255
    target, counted = photo.over(background), weights.mean().item()
    error = ((image - target).square() * weights).mean().item() / counted
    dissimilarity = photometric_loss(image, photo, ssim_weight=1, background=background).item()
    scores = {
        "psnr": psnr(error),
        "ssim": 1 - dissimilarity / counted,
        "weight": counted,
    }
    distances = lpips.scores(image * weights, target * weights) if lpips else {}
    return scores | {name: distance / counted for name, distance in distances.items()}
